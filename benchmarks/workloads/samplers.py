"""Planning an epoch of 10M rows, and the padding that length buckets leave.

A sampler's time runs from its construction to its first batch, by when the whole epoch is planned.
Lengths are 3 to 512, labels name 500,000 identities, and weights are uniform random numbers.
Padding is measured on OLID's 13,240 training tweets (Zampieri et al., 2019), split at white space.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch.utils import data

import batchline as bl
from benchmarks.harness import OURS, race, record, shared

ROWS, BATCH_SIZE = 10_000_000, 64
Sampler = Iterable[list[int]]


def plan(make: Callable[[], Sampler]) -> int:
    batch = next(iter(make()))
    assert 0 <= min(batch) <= max(batch) < ROWS
    return 1


def stock_weighted(weights: np.ndarray, replacement: bool) -> Sampler:
    rows = data.WeightedRandomSampler(torch.from_numpy(weights), ROWS, replacement)
    return data.BatchSampler(rows, BATCH_SIZE, drop_last=False)


def planning() -> None:
    generator = np.random.default_rng(0)
    lengths, weights = generator.integers(3, 513, ROWS), generator.random(ROWS)
    labels = generator.integers(500_000, size=ROWS)
    weighted = partial(bl.WeightedSampler, weights, BATCH_SIZE)
    works = {
        "BucketSampler": {OURS: partial(bl.BucketSampler, lengths, max_tokens=8192)},
        "IdentitySampler": {
            OURS: partial(
                bl.IdentitySampler, labels, identities_per_batch=16, samples_per_identity=4
            )
        },
        "WeightedSampler": {OURS: weighted, "torch": partial(stock_weighted, weights, True)},
        "WeightedSampler without replacement": {
            OURS: partial(weighted, replacement=False),
            "torch": partial(stock_weighted, weights, False),
        },
    }
    for work, makers in works.items():
        times = race({name: partial(plan, make) for name, make in makers.items()}, "s", rounds=3)
        record(f"{work}, planning 10M rows", "s", times, at_most=3)


def padding() -> None:
    text = shared("data/olid/olid-training-v1.0.tsv").read_text(encoding="utf-8")
    lines = text.rstrip("\n").split("\n")[1:]
    lengths = np.array([len(line.split("\t")[1].split()) for line in lines])

    def percent(sampler: Sampler) -> float:
        batches = list(sampler)
        assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
        padded = sum(len(rows) * lengths[rows].max() for rows in batches)
        return float(100 * (1 - lengths.sum() / padded))

    shuffled = data.RandomSampler(lines, generator=torch.Generator().manual_seed(0))
    figures = {
        OURS: percent(bl.BucketSampler(lengths, max_batch_size=BATCH_SIZE, seed=0)),
        "torch": percent(data.BatchSampler(shuffled, BATCH_SIZE, drop_last=False)),
    }
    record("Padding in batches of 64 OLID tweets", "%", figures, at_most=5)


if __name__ == "__main__":
    planning()
    padding()
