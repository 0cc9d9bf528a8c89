"""Two Ray actors, one on each node of a local two-node cluster, beside two local processes.

Both nodes are this machine, so Ray brings no more cores here: the figures show what it costs, not
what a real cluster gains. Each is a seeded, shuffled epoch in batches of 32, on workers that are
kept between epochs. The cluster runs in a network namespace that has only loopback.
"""

import os
import sys
import zlib
from typing import Any

import numpy as np
import pytest

import batchline as bl
from batchline.numpy import DataLoader
from benchmarks.harness import epoch, race, record
from tests.executors.ray_cluster import LAUNCHED, launch, two_nodes


class Samples:
    """Ready-made arrays. Compressing `work` bytes for each stands in for decoding."""

    def __init__(self, rows: int, shape: tuple[int, ...], work: int) -> None:
        generator = np.random.default_rng(0)
        self.rows, self.pool = rows, generator.random((16, *shape), np.float32)
        self.work = generator.integers(0, 16, work, np.uint8).tobytes()

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[Any, int]:
        if self.work:
            zlib.compress(self.work)
        return self.pool[index % len(self.pool)], index


def run(work: str, dataset: Samples) -> None:
    options: dict[str, Any] = {"seed": 0, "num_workers": 2, "persistent_workers": True}
    with (
        DataLoader(dataset, 32, True, executor=bl.RayExecutor(), **options) as actors,
        DataLoader(dataset, 32, True, executor="processes", **options) as processes,
    ):
        for ours, theirs in zip(actors, processes, strict=True):
            np.testing.assert_equal(ours, theirs)
        contenders = {"batchline: Ray": epoch(actors), "local processes": epoch(processes)}
        record(work, "ms a batch", race(contenders, unit="ms", rounds=5))


def main() -> None:
    if LAUNCHED not in os.environ:
        try:
            result = launch("-m", __spec__.name, check=False)
        except pytest.skip.Exception as reason:
            print(f"skipped: {reason}")
            return
        print(result.stdout, result.stderr if result.returncode else "", end="")
        sys.exit(result.returncode)
    with two_nodes():
        run("Ray, (10, 5) samples", Samples(8192, (10, 5), work=0))
        run("Ray, costly 3 × 64 × 64 floats", Samples(1024, (3, 64, 64), work=50_000))
        run("Ray, 3 × 224 × 224 floats", Samples(512, (3, 224, 224), work=0))


if __name__ == "__main__":
    main()
