"""Shuffled epochs of a dataset with no fast path, without workers.

Its `__getitem__` counts its calls, so it has to run for every sample, as user code with side
effects does. It returns a (10, 5) tensor, a NumPy array and a label. torchdata and Grain collate
with torch's function. tensordict and Hugging Face datasets store rows and do not run such a
dataset, so they are absent.
"""

from collections.abc import Iterable
from typing import Any

import grain
import numpy as np
import torch
from torch.utils import data
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from batchline.torch import DataLoader
from benchmarks.harness import record
from benchmarks.workloads import _loading as loading

ROWS, BATCH_SIZE = 20_000, 32


class Counting(data.Dataset):
    def __init__(self, rows: int) -> None:
        self.x, self.z, self.calls = torch.randn(rows, 10, 5), np.random.rand(rows, 4), 0

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, np.ndarray, int]:
        self.calls += 1
        return self.x[index], self.z[index], index


def make_loaders(dataset: Counting) -> loading.Loaders:
    def gather(indices: Any) -> Any:
        return data.default_collate([dataset[index] for index in indices])

    def by_grain(number: int) -> Iterable[Any]:
        samples = grain.MapDataset.source(dataset).shuffle(number)
        batches = samples.batch(BATCH_SIZE, batch_fn=data.default_collate)
        return batches.to_iter_dataset(grain.ReadOptions(0, 0))

    indices = data.BatchSampler(data.RandomSampler(dataset), BATCH_SIZE, drop_last=False)
    return {
        "batchline": DataLoader(dataset, BATCH_SIZE, shuffle=True),
        "torch": data.DataLoader(dataset, BATCH_SIZE, shuffle=True),
        "torchdata: StatefulDataLoader": StatefulDataLoader(dataset, BATCH_SIZE, shuffle=True),
        "torchdata: nodes": nodes.Loader(nodes.Mapper(nodes.SamplerWrapper(indices), gather)),
        "Grain": loading.Epochs(by_grain),
    }


def main() -> None:
    small = Counting(500)
    loaders = make_loaders(small)
    loading.check_epochs(
        loaders,
        lambda rows: (small.x[rows], torch.from_numpy(small.z)[rows], rows),
        500,
        BATCH_SIZE,
    )
    assert small.calls >= 500 * len(loaders), "a loader did not fetch every sample"
    record(
        "A dataset with no fast path, no workers, batch 32",
        "µs a batch",
        loading.race_epochs(make_loaders(Counting(ROWS)), rounds=11),
        speedups={"torch": 1, "torchdata": 1, "Grain": 1},
    )


if __name__ == "__main__":
    main()
