"""Tokenizing 26,480 tweets (OLID, twice over) into a file, and a shuffled, padded epoch after that.

Both libraries start from a table in memory, call the same function on batches of up to about 1,000
texts, and write its ids and the labels to an Arrow file. Each runs alone and with two workers. The
function is BERT's tokenizer, whose own time is shown too, or else one that costs next to nothing,
which leaves each library's own work. In the epoch, Hugging Face datasets pads batches of 64 with
`DataCollatorWithPadding` in torch's loader, as its guides do. `mapped_table` has quicker ways.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import torch
from transformers import AutoTokenizer, DataCollatorWithPadding

import batchline as bl
from batchline.torch import DataLoader
from benchmarks.harness import epoch, race, record, shared

PIECE, BATCH_SIZE = 1000, 64
Function = Callable[[Any], dict[str, Any]]


def writers(frame: pd.DataFrame, function: Function, folder: Path) -> dict[str, Callable[[], Any]]:
    """Each contender, which returns its file, opened."""
    table, dataset = bl.Table.from_arrow(frame), datasets.Dataset.from_pandas(frame)

    def ours(workers: int) -> bl.Table:
        mapped = table.map(function)
        source = DataLoader(mapped, PIECE, num_workers=workers) if workers else mapped
        bl.write(source, folder / "ours.arrow")
        return bl.read(folder / "ours.arrow")

    def theirs(workers: int | None) -> datasets.Dataset:
        return dataset.map(
            function,
            batched=True,
            remove_columns=["text"],
            num_proc=workers,
            cache_file_name=str(folder / "theirs.arrow"),
            load_from_cache_file=False,
        )

    return {
        "batchline: no workers": lambda: ours(0),
        "batchline: 2 workers": lambda: ours(2),
        "Hugging Face datasets: no workers": lambda: theirs(None),
        "Hugging Face datasets: 2 workers": lambda: theirs(2),
    }


def compare(work: str, frame: pd.DataFrame, function: Function, folder: Path) -> None:
    contenders, columns = writers(frame, function, folder), frame.to_dict("list")
    expected = function(columns)
    for write in contenders.values():
        written = write()
        assert list(map(list, written["input_ids"])) == expected["input_ids"]
        assert list(written["label"]) == expected["label"]

    def alone() -> int:
        for start in range(0, len(frame), PIECE):
            function({name: rows[start : start + PIECE] for name, rows in columns.items()})
        return len(frame)

    timed = {name: lambda write=write: len(write()) for name, write in contenders.items()}
    times = race(timed | {"the function alone": alone}, rounds=5)
    record(work, "µs a row", times, speedups={"Hugging Face datasets": 1.5})


def main() -> None:
    datasets.disable_progress_bars()
    tweets = pd.read_csv(shared("data/olid") / "olid-training-v1.0.tsv", sep="\t")
    labels = (tweets["subtask_a"] == "OFF").astype(int)
    frame = pd.concat([pd.DataFrame({"text": tweets["tweet"], "label": labels})] * 2)
    frame = frame.reset_index(drop=True)
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")

    def as_bytes(batch: Any) -> dict[str, Any]:
        return {"input_ids": [list(x.encode()) for x in batch["text"]], "label": batch["label"]}

    def tokenize(batch: Any) -> dict[str, Any]:
        return {"input_ids": tokenizer(batch["text"])["input_ids"], "label": batch["label"]}

    with tempfile.TemporaryDirectory() as name:
        compare("Writing texts as their bytes", frame, as_bytes, Path(name))
        compare("Writing texts tokenized for BERT", frame, tokenize, Path(name))
        write = writers(frame, tokenize, Path(name))
        table, dataset = (
            write["batchline: no workers"](),
            write["Hugging Face datasets: no workers"](),
        )
        collate = DataCollatorWithPadding(tokenizer)

        def stock(**options: Any) -> Any:
            return torch.utils.data.DataLoader(dataset, BATCH_SIZE, collate_fn=collate, **options)

        for ours, theirs in zip(DataLoader(table, BATCH_SIZE), stock(), strict=True):
            assert torch.equal(ours["input_ids"].values, theirs["input_ids"])
            assert torch.equal(ours["input_ids"].mask.long(), theirs["attention_mask"])
            assert torch.equal(ours["label"], theirs["labels"])
        loaders = {
            "batchline": DataLoader(table, BATCH_SIZE, shuffle=True, seed=0),
            "Hugging Face datasets: no workers": stock(shuffle=True),
            "Hugging Face datasets: 2 workers": stock(
                shuffle=True, num_workers=2, persistent_workers=True
            ),
        }
        times = race({name: epoch(loader) for name, loader in loaders.items()}, rounds=5)
        speedups = {"Hugging Face datasets": 20}
        record("An epoch of the tokenized file", "µs a batch", times, speedups=speedups)


if __name__ == "__main__":
    main()
