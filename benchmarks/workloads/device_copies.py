"""Shuffled batches of a TensorDataset, delivered on a CUDA device. Skipped without one.

batchline has `device="cuda"`. torch has `pin_memory=True`, and the loop moves each tensor with
`non_blocking=True`. Each is tried without workers and with them. The loop sums every tensor on the
device, and an epoch ends when the device is idle. The figures are for the whole way from dataset to
device, so they include what batchline saves in gathering.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils import data

from batchline.torch import DataLoader
from benchmarks.harness import race, record

Batches = Callable[[], Iterator[Any]]


def moved_by_hand(loader: data.DataLoader[Any], device: str) -> Iterator[Any]:
    for batch in loader:
        yield [tensor.to(device, non_blocking=True) for tensor in batch]


def make_loaders(dataset: data.TensorDataset, batch_size: int, device: str) -> dict[str, Batches]:
    loaders: dict[str, Batches] = {}
    for workers in (0, 2, 8):
        options = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
        ours = DataLoader(dataset, batch_size, seed=0, device=device, **options)
        theirs = data.DataLoader(dataset, batch_size, pin_memory=True, **options)
        loaders[f"batchline: {workers} workers"] = ours.__iter__
        loaders[f"torch: {workers} workers"] = partial(moved_by_hand, theirs, device)
    return loaders


def check(name: str, batches: Batches, dataset: data.TensorDataset, device: str) -> None:
    """Every row arrives once, on the device. A batch ends with its row numbers."""
    seen = []
    for batch in batches():
        rows = batch[-1].cpu()
        seen += rows.tolist()
        expected = [tensor.to(device) for tensor in dataset[rows]]
        torch.testing.assert_close(list(batch), expected, rtol=0, atol=0, msg=f"{name} differs")
    assert sorted(seen) == list(range(len(dataset))), f"{name} gave the wrong rows"


def consume(batches: Batches) -> int:
    count = 0
    for batch in batches():
        count += 1
        for tensor in batch:
            tensor.sum()
    torch.cuda.synchronize()
    return count


def run(work: str, columns: list[torch.Tensor], target: float, device: str = "cuda") -> None:
    dataset = data.TensorDataset(*columns, torch.arange(len(columns[0])))
    loaders = make_loaders(dataset, 32, device)
    for name, batches in loaders.items():
        check(name, batches, dataset, device)
    figures = race({name: partial(consume, batches) for name, batches in loaders.items()})
    record(work, "µs a batch", figures, speedups={"torch": target})


def main() -> None:
    if not torch.cuda.is_available():
        print("skipped: there is no CUDA device")
        return
    small = [torch.randn(20_000, 10, 5), torch.rand(20_000, 10) > 0.5]
    run("To the GPU, (10, 5) samples", small, target=5)
    run("To the GPU, 3 × 224 × 224 floats", [torch.randn(2048, 3, 224, 224)], target=1.5)


if __name__ == "__main__":
    main()
