"""Shuffled epochs of per-sample Python datasets, on two workers, in batches of 32.

Every loader keeps its order, and keeps its workers between epochs if it can; SPDL's processes
cannot. batchline runs with `vectorize=False`, so that its workers really call `__getitem__`. The
samples are ready-made, which leaves the cost of fetching, collating and transport: the more work a
real `__getitem__` does, the less any of this matters.
"""

import atexit
from functools import partial
from typing import Any

import spdl.dataloader
import torch
from torch.utils import data
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from batchline.torch import DataLoader
from benchmarks.harness import record
from benchmarks.workloads import _loading as loading

BATCH_SIZE, WORKERS = 32, 2


class Samples(data.Dataset):
    """`rows` samples, drawn from a pool of `distinct` tensors, each with two labels."""

    def __init__(self, rows: int, distinct: int, shape: tuple[int, ...]) -> None:
        self.rows, self.pool = rows, torch.randn(distinct, *shape)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: Any) -> tuple[torch.Tensor, Any, Any]:
        return self.pool[index % len(self.pool)], index % 10, index


def fetch(dataset: Samples, indices: list[int]) -> Any:
    return data.default_collate([dataset[index] for index in indices])


def make_loaders(dataset: Samples) -> loading.Loaders:
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": WORKERS}
    lasting = {**options, "persistent_workers": True}
    indices = data.BatchSampler(data.RandomSampler(dataset), BATCH_SIZE, drop_last=False)
    on_threads = nodes.ParallelMapper(
        nodes.SamplerWrapper(indices), partial(fetch, dataset), WORKERS
    )
    on_processes = spdl.dataloader.get_pytorch_dataloader(dataset, in_order=True, **options)
    atexit.register(on_processes._shmem.unlink)  # SPDL leaves its copy of the dataset behind
    return {
        "batchline": DataLoader(dataset, vectorize=False, **lasting),
        "torch": data.DataLoader(dataset, **lasting),
        "torch without workers": data.DataLoader(dataset, BATCH_SIZE, shuffle=True),
        "torchdata: processes": StatefulDataLoader(dataset, **lasting),
        "torchdata: threads": nodes.Loader(on_threads),
        "SPDL: processes": on_processes,
        "SPDL: threads": spdl.dataloader.DataLoader(
            indices, preprocessor=partial(fetch, dataset), num_threads=WORKERS, output_order="input"
        ),
    }


def run(work: str, rows: int, distinct: int, shape: tuple[int, ...], target: float) -> None:
    small = Samples(100, 50, shape)
    loading.check_epochs(make_loaders(small), small.__getitem__, len(small), BATCH_SIZE)
    loaders = make_loaders(Samples(rows, distinct, shape))
    for loader in loaders.values():
        next(iter(loader))  # starts the workers that last
    figures = loading.race_epochs(loaders, rounds=5)
    record(work, "µs a batch", figures, speedups={"torch": target})


def main() -> None:
    run("Two workers, (10, 5) samples", 20_000, 20_000, (10, 5), target=5)
    run("Two workers, 3 × 224 × 224 floats", 2048, 128, (3, 224, 224), target=3)


if __name__ == "__main__":
    main()
