"""Shuffled, padded batches of 64 from a mapped table of 200,000 token sequences and labels.

Rows hold 10 to 200 int32 tokens. Hugging Face datasets maps its own saved copy, and fetches each
batch in one call: as tensors or arrays that are then padded, or as an Arrow table that NumPy pads
without a loop. The in-memory table is a Ragged over NumPy arrays. Every contender delivers tokens,
lengths, a mask and labels as tensors. The files are in the page cache.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

import batchline as bl
from batchline.torch import DataLoader
from benchmarks.harness import race, record

ROWS, BATCH_SIZE = 200_000, 64
Batch = dict[str, Any]


def from_rows(batch: Batch) -> Batch:
    rows = [torch.as_tensor(row, dtype=torch.int32) for row in batch["tokens"]]
    values, lengths = pad_sequence(rows, batch_first=True), torch.tensor([*map(len, rows)])
    mask = torch.arange(values.shape[1]) < lengths[:, None]
    return {"tokens": bl.Padded(values, lengths, mask), "label": torch.as_tensor(batch["label"])}


def from_arrow(batch: pa.Table) -> Batch:
    rows = batch["tokens"].combine_chunks()
    lengths = np.diff(rows.offsets.to_numpy()).astype(np.int64)
    mask = np.arange(lengths.max()) < lengths[:, None]
    values = np.zeros(mask.shape, np.int32)
    values[mask] = rows.flatten().to_numpy()
    tokens = bl.Padded(*map(torch.from_numpy, (values, lengths, mask)))
    return {"tokens": tokens, "label": torch.tensor(batch["label"].to_numpy())}


def fetching(dataset: datasets.Dataset, pad: Callable[[Any], Batch]) -> Iterator[Batch]:
    while True:
        for rows in torch.randperm(ROWS).split(BATCH_SIZE):
            yield pad(dataset[rows.tolist()])


def some_of(batches: Iterable[Batch], count: int) -> Callable[[], int]:
    return lambda: sum(1 for _ in islice(batches, count))


def main() -> None:
    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(rng.integers(10, 201, ROWS))])
    tokens, labels = rng.integers(50_000, size=offsets[-1], dtype=np.int32), np.arange(ROWS)
    in_memory = bl.Table({"tokens": bl.Ragged.from_flat(tokens, offsets), "label": labels})
    with tempfile.TemporaryDirectory() as folder:
        bl.write(in_memory, Path(folder, "tokens.arrow"))
        mapped = bl.read(Path(folder, "tokens.arrow"))
        arrow = pa.table({"tokens": pa.ListArray.from_arrays(offsets, tokens), "label": labels})
        datasets.Dataset(arrow).save_to_disk(Path(folder, "saved"))
        saved = datasets.load_from_disk(Path(folder, "saved"))

        contenders = {}
        for name, table in {"batchline": mapped, "in-memory table": in_memory}.items():
            batches = DataLoader(table, BATCH_SIZE, shuffle=True, seed=0).cycle()
            contenders[name] = batches, ROWS // BATCH_SIZE
        for form, pad in {"torch": from_rows, "numpy": from_rows, "arrow": from_arrow}.items():
            batches = fetching(saved.with_format(form), pad)
            contenders[f"Hugging Face datasets: {form} format"] = batches, 200
        for batches, _ in contenders.values():
            for batch in islice(batches, 20):
                rows = [tokens[offsets[row] : offsets[row + 1]] for row in batch["label"]]
                expected = from_rows({"tokens": rows, "label": batch["label"]})
                torch.testing.assert_close(batch, expected, rtol=0, atol=0)

        record(
            "Padded batches of 64 from a mapped token table",
            "µs a batch",
            race({name: some_of(*contender) for name, contender in contenders.items()}),
            speedups={"Hugging Face datasets": 20, "in-memory table": 0.5},
        )


if __name__ == "__main__":
    main()
