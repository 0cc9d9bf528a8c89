"""Whether memory and file descriptors grow while workers run.

Over 200 epochs on two workers, the figures are the growth from epoch 20 to the last, summed over
the main process and its workers, with workers that last and with new ones each epoch. Batches are 1
MB, so they travel through shared memory. Memory is proportional set size, which counts a shared
page once.

For the strings, one forked worker reads 1M paths in a shuffled epoch, and the figure is the growth
of the memory that it alone holds, from its first batch to its last. torch's worker reads them from
a Python list, whose pages it copies by changing reference counts.
"""

import gc
from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch.utils import data

import batchline as bl
from batchline.torch import DataLoader
from benchmarks.harness import OURS, record

EPOCHS, WARM_UP, STRINGS = 200, 20, 1_000_000


class Frames(data.Dataset):
    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((8192,), float(index))


def usage() -> tuple[float, int]:
    """The megabytes and descriptors that this process and its children hold."""
    gc.collect()
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return (
        sum(process.memory_full_info().pss for process in processes) / 1e6,
        sum(process.num_fds() for process in processes),
    )


def many_epochs(persistent: bool) -> None:
    options = {"num_workers": 2, "persistent_workers": persistent, "vectorize": False}
    with DataLoader(Frames(), 32, shuffle=True, **options) as loader:
        for epoch in range(EPOCHS):
            if epoch == WARM_UP:
                memory_before, descriptors_before = usage()
            assert sum(int(batch[:, -1].sum()) for batch in loader) == sum(range(256))
        memory, descriptors = usage()
    work = f"200 epochs, {'lasting' if persistent else 'new'} workers"
    record(f"{work}: memory gained", "MB", {OURS: memory - memory_before}, at_most=5)
    record(
        f"{work}: descriptors gained",
        "descriptors",
        {OURS: descriptors - descriptors_before},
        at_most=0,
    )


def worker_growth(loader: Iterable[Any], paths: list[str]) -> float:
    others = set(psutil.Process().children())
    batches = iter(loader)
    (first,) = next(batches)
    (worker,) = (
        child
        for child in set(psutil.Process().children()) - others
        if child.cmdline() == psutil.Process().cmdline()  # forked, unlike a resource tracker
    )
    before = worker.memory_full_info().uss
    assert all(path == paths[int(path[-11:-4])] for path in first)
    assert len(first) + sum(len(batch) for (batch,) in batches) == STRINGS
    return (worker.memory_full_info().uss - before) / 1e6


def strings() -> None:
    paths = [f"/data/images/train/class_{row % 1000:04}/{row:07}.jpg" for row in range(STRINGS)]
    options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
    options |= {"batch_size": 256, "multiprocessing_context": "fork"}
    with DataLoader(bl.Table((paths,)), executor="processes", **options) as loader:
        figures = {OURS: worker_growth(loader, paths)}
    figures["torch"] = worker_growth(data.DataLoader(data.StackDataset(paths), **options), paths)
    record("A worker's growth while reading 1M strings", "MB", figures, at_most=10)


if __name__ == "__main__":
    many_epochs(persistent=True)
    many_epochs(persistent=False)
    strings()
