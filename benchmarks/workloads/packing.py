"""Packing whole documents into rows of 2,048 tokens. Their lengths are log-normal, median 150.

`Packed` only plans when it is made, and that is timed on a million documents. Grain's packers copy
as they go, so the comparison is on 20,000 documents, from the documents to a whole epoch of tokens,
positions and segments. Grain is streaming: it sees only as many rows at once as it has bins.
"""

from collections.abc import Callable, Iterable
from functools import partial

import grain
import numpy as np

import batchline as bl
from batchline.numpy import DataLoader
from benchmarks.harness import race, record

LENGTH, MANY, FEW = 2048, 1_000_000, 20_000
Rows = Iterable[tuple[np.ndarray, np.ndarray]]  # tokens and segments


def make_documents(count: int) -> bl.Ragged:
    """Each document repeats one token, its own number, so that a check can tell them apart."""
    sizes = np.random.default_rng(0).lognormal(np.log(150), 1, count).clip(1, LENGTH).astype(int)
    tokens = np.repeat(np.arange(count).astype(np.uint16), sizes)
    return bl.Ragged.from_flat(tokens, np.concatenate([[0], np.cumsum(sizes)]))


def by_batchline(documents: bl.Ragged) -> Rows:
    loader = DataLoader(bl.Packed(documents, LENGTH, split=False), batch_size=8)
    return ((packs.values, packs.segments) for packs in loader)


def by_grain(kind: type, bins: int, documents: list[dict[str, np.ndarray]]) -> Rows:
    source = grain.MapDataset.source(documents).to_iter_dataset(grain.ReadOptions(0, 0))
    packed = kind(source, length_struct={"x": LENGTH}, num_packing_bins=bins, shuffle_bins=False)
    return ((row["x"][None], row["x_segment_ids"][None]) for row in packed)


def checked_padding(rows: Rows, documents: bl.Ragged) -> float:
    """The percentage of padding, once it is clear that every document is there, in one piece."""
    tokens, segments = map(np.concatenate, zip(*rows, strict=True))
    assert np.array_equal(np.bincount(tokens[segments > 0]), documents.lengths)
    assert segments.max(axis=1).sum() == len(documents)
    return 100 * float((segments == 0).mean())


def once(rows: Callable[[], Iterable[object]]) -> int:
    for _ in rows():
        pass
    return 1


def main() -> None:
    many = make_documents(MANY)
    plan = partial(bl.Packed, many, LENGTH, split=False)
    work = "Best-fit packing of 1M documents into rows of 2,048"
    record(work, "s", race({"batchline": partial(once, lambda: [plan()])}, "s"), at_most=3)
    padding = 100 * (1 - many.lengths.sum() / (len(plan()) * LENGTH))
    record(f"{work}: padding", "%", {"batchline": float(padding)}, at_most=2)

    few = make_documents(FEW)
    rows = [{"x": document} for document in few]
    contenders: dict[str, Callable[[], Rows]] = {"batchline": partial(by_batchline, few)}
    for name, kind in {
        "first fit": grain.experimental.FirstFitPackIterDataset,
        "best fit": grain.experimental.BestFitPackIterDataset,
    }.items():
        for bins in (32, 1024):
            contenders[f"Grain: {name}, {bins} bins"] = partial(by_grain, kind, bins, rows)
    paddings = {name: checked_padding(pack(), few) for name, pack in contenders.items()}
    times = race({name: partial(once, pack) for name, pack in contenders.items()}, "ms", rounds=3)
    record("Packing and reading 20k documents", "ms", times, speedups={"Grain": 1})
    record("Packing 20k documents: padding", "%", paddings)


if __name__ == "__main__":
    main()
