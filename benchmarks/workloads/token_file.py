"""Random windows of 1,024 tokens from a mapped 2 GB file of uint16, as int64 inputs and targets.

The usual loop draws 32 starts, widens a slice of the np.memmap for each, and stacks them, once for
the inputs and once for the targets. The NumPy loop indexes a sliding-window view instead. batchline
runs a shuffled loader over all billion windows. The file is in the page cache. Memory is the growth
of the process's private pages while it makes the loader and takes 2,000 batches.
"""

import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.lib.stride_tricks import sliding_window_view

import batchline as bl
from batchline.torch import DataLoader
from benchmarks.harness import race, record

TOKENS, LENGTH, BATCH_SIZE, BATCHES = 1_000_000_000, 1024, 32, 2000
Pair = tuple[torch.Tensor, torch.Tensor]


def write_tokens(path: Path) -> np.memmap:
    block = np.random.default_rng(0).integers(50_257, size=TOKENS // 100, dtype=np.uint16)
    with path.open("wb") as file:
        for number in range(100):
            (block + number).tofile(file)
    tokens = np.memmap(path, np.uint16, "r")
    tokens[::2048].sum()  # maps every page, so that no contender pays for it
    return tokens


def make_loader(tokens: np.memmap, **options: bool) -> DataLoader:
    windows = bl.Windows(tokens[:-1], LENGTH, targets=tokens[1:])
    return DataLoader(windows, BATCH_SIZE, shuffle=True, seed=0, **options)


def stack_of_slices(tokens: np.memmap, starts: np.ndarray) -> Pair:
    def stack(shift: int) -> torch.Tensor:
        rows = [tokens[at : at + LENGTH].astype(np.int64) for at in (starts + shift).tolist()]
        return torch.stack([torch.from_numpy(row) for row in rows])

    return stack(0), stack(1)


def index_view(view: np.ndarray, starts: np.ndarray) -> Pair:
    rows = view[starts]
    inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def at_random(gather: Callable[[np.ndarray], Pair]) -> Iterator[Pair]:
    generator = np.random.default_rng(0)
    while True:
        yield gather(generator.integers(TOKENS - LENGTH, size=BATCH_SIZE))


def some_of(batches: Iterator[Pair]) -> Callable[[], int]:
    return lambda: sum(1 for _ in islice(batches, BATCHES))


def private_megabytes() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tokens = write_tokens(Path(folder, "tokens.bin"))
        before = private_megabytes()
        ours = some_of(iter(make_loader(tokens)))
        ours()
        growth = max(private_megabytes() - before, 0)

        view = sliding_window_view(np.asarray(tokens), LENGTH + 1)
        for batch, step in islice(make_loader(tokens, return_step=True), 20):
            starts = np.asarray(step.indices)
            torch.testing.assert_close(batch, stack_of_slices(tokens, starts), rtol=0, atol=0)
            torch.testing.assert_close(batch, index_view(view, starts), rtol=0, atol=0)

        contenders = {
            "batchline": ours,
            "stack of slices": some_of(at_random(lambda starts: stack_of_slices(tokens, starts))),
            "NumPy loop": some_of(at_random(lambda starts: index_view(view, starts))),
        }
        work = "Random 1,024-token windows of a mapped 2 GB file"
        record(f"{work}, batch 32", "µs a batch", race(contenders), speedups={"stack of slices": 3})
        record(f"{work}: private memory", "MB", {"batchline": growth}, at_most=10)


if __name__ == "__main__":
    main()
