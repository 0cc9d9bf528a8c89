"""What the workloads that race whole loaders share."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import datasets
import grain
import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler
from torchdata import nodes

from benchmarks.harness import epoch, race

Loaders = dict[str, Iterable[Any]]
Gather = Callable[[Any], Any]
LIBRARIES = ("torchdata", "Grain", "tensordict", "Hugging Face datasets")

datasets.disable_progress_bars()
warnings.filterwarnings("ignore", module="torchdata")  # it calls deprecated parts of torch


class Epochs:
    """A loader made of a function, which gets the epoch's number and returns its batches."""

    def __init__(self, batches: Callable[[int], Iterable[Any]]) -> None:
        self.batches, self.number = batches, 0

    def __iter__(self) -> Iterator[Any]:
        self.number += 1
        return iter(self.batches(self.number))


def race_epochs(loaders: Mapping[str, Iterable[Any]], **options: Any) -> dict[str, float]:
    return race({name: epoch(loader) for name, loader in loaders.items()}, **options)


def stock_loaders(name: str, kind: Any, dataset: Any, batch_size: int, **options: Any) -> Loaders:
    """torch's loader, or one that takes its arguments, without workers and with two."""
    return {
        f"{name}: no workers": kind(dataset, batch_size, shuffle=True, **options),
        f"{name}: 2 workers": kind(
            dataset, batch_size, shuffle=True, num_workers=2, persistent_workers=True, **options
        ),
    }


def gathering_loaders(gather: Gather, rows: int, batch_size: int) -> Loaders:
    """Loaders that only choose rows, and leave each batch to a hand-written NumPy `gather`."""

    def by_hand(number: int) -> Iterator[Any]:
        order = np.random.default_rng(number).permutation(rows)
        return (gather(order[start : start + batch_size]) for start in range(0, rows, batch_size))

    def by_grain(number: int) -> Iterable[Any]:
        order = grain.MapDataset.range(rows).shuffle(number).batch(batch_size, batch_fn=np.array)
        return order.map(gather).to_iter_dataset(grain.ReadOptions(0, 0))

    indices = nodes.SamplerWrapper(BatchSampler(RandomSampler(range(rows)), batch_size, False))
    return {
        "torchdata: nodes, NumPy gather": nodes.Loader(
            nodes.Mapper(indices, lambda batch: gather(np.array(batch)))
        ),
        "Grain: NumPy gather": Epochs(by_grain),
        "NumPy loop": Epochs(by_hand),
    }


def shuffled_indices(rows: int, batch_size: int) -> tuple[torch.Tensor, ...]:
    return torch.randperm(rows).split(batch_size)


def check_epochs(loaders: Loaders, expected: Gather, rows: int, batch_size: int) -> None:
    """Each loader gives every row once, shuffled, as tensors. A batch ends with its row numbers."""
    for name, loader in loaders.items():
        seen, batches = [], 0
        for batch in loader:
            seen += batch[-1].tolist()
            batches += 1
            torch.testing.assert_close(
                list(batch), list(expected(batch[-1])), rtol=0, atol=0, msg=f"{name} differs"
            )
        assert batches == -(-rows // batch_size), f"{name} gave {batches} batches"
        assert seen != sorted(seen) == list(range(rows)), f"{name} gave the wrong rows"
