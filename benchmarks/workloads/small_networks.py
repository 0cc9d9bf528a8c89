"""Whole training runs of small networks, with only the loader's import changed.

Each is three epochs of SGD at batch 64 on one thread, without workers, from a new loader, so
analysis is included. Both must end at the same weights. The MNIST-style run has a perceptron with
128 hidden units, and the CIFAR-style run two convolutions.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import data as stock

from batchline.torch import DataLoader
from benchmarks.harness import race, record, shared
from benchmarks.pipelines import PIPELINES, Data


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 156))


def convolutions() -> nn.Module:
    first, second = nn.Conv2d(3, 16, 3, stride=2), nn.Conv2d(16, 32, 3, stride=2)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(1568, 5))


def train(kind: Any, dataset: Any, network: Callable[[], nn.Module], ends: list[Any]) -> int:
    torch.manual_seed(0)
    model, loader = network(), kind(dataset, 64, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    ends.append(nn.utils.parameters_to_vector(model.parameters()))
    return 1


def main(scratch: Path) -> None:
    torch.set_num_threads(1)
    data = Data(shared, str, scratch, 3200)
    for name, network in (("mnist", perceptron), ("cifar", convolutions)):
        ends: list[Any] = []
        run = partial(
            train, dataset=PIPELINES[name].make(data)["dataset"], network=network, ends=ends
        )
        kinds = {"batchline": DataLoader, "torch": stock.DataLoader}
        figures = race({title: partial(run, kind) for title, kind in kinds.items()}, "s", rounds=3)
        assert all(torch.equal(end, ends[0]) for end in ends)
        record(f"A {name.upper()}-style training run", "s", figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
