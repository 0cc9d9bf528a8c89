"""From building a shuffling loader to its first batch of 32: of an epoch, and after a resume.

Row `i` of the dataset is `i`, so it takes no memory. A resume loads a state from the middle of the
epoch. Memory is the growth of a forked process's peak resident size. Both are measured after a
small run, so imports on first use are not counted. torch cannot resume. torch and torchdata are
left out at 1,000M rows, where their list of indices would need 40 GB.
"""

import multiprocessing
import resource
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grain
import psutil
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from batchline.torch import DataLoader
from benchmarks.harness import OURS, race, record

BATCH_SIZE = 32
Start = Callable[[], Iterator[Any]]

warnings.filterwarnings("ignore", module="torchdata")  # it calls deprecated parts of torch


class Numbers(data.Dataset):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> int:
        return index


def ours(rows: int, step: int | None = None) -> Iterator[Any]:
    loader = DataLoader(Numbers(rows), BATCH_SIZE, shuffle=True, seed=0)
    if step is not None:
        loader.load_state_dict({**loader.state_dict(), "cursor": step * BATCH_SIZE})
    return iter(loader)


def by_grain(rows: int, step: int | None = None) -> Iterator[Any]:
    shuffled = grain.MapDataset.source(Numbers(rows)).shuffle(0)
    batched = shuffled.batch(BATCH_SIZE, batch_fn=torch.tensor)
    batches = iter(batched.to_iter_dataset(grain.ReadOptions(0, 0)))
    if step is not None:
        batches.set_state({**batches.get_state(), "next_index": step})
    return batches


def by_torch(rows: int, kind: Any = data.DataLoader, state: Any = None) -> Iterator[Any]:
    loader = kind(Numbers(rows), BATCH_SIZE, True, generator=torch.Generator().manual_seed(0))
    if state is not None:
        loader.load_state_dict(state)
    return iter(loader)


def torchdata_resume(rows: int, step: int) -> Start:
    """Its state cannot be written down: the loader has to get there."""
    batches = by_torch(rows, StatefulDataLoader)
    for _ in range(step):
        next(batches)
    return partial(by_torch, rows, StatefulDataLoader, batches.state_dict())


def check(rows: int = 640, step: int = 10) -> None:
    """Each contender shuffles every row, and resumes at the batch that it would have come to."""
    for start, resume in [
        (partial(ours, rows), partial(ours, rows, step)),
        (partial(by_grain, rows), partial(by_grain, rows, step)),
        (partial(by_torch, rows, StatefulDataLoader), torchdata_resume(rows, step)),
    ]:
        whole = torch.cat(list(start())).tolist()
        assert whole != sorted(whole) == list(range(rows))
        assert torch.cat(list(resume())).tolist() == whole[step * BATCH_SIZE :]


def first_batch(start: Start) -> int:
    assert len(next(start())) == BATCH_SIZE
    return 1


def megabytes(start: Start) -> float:
    def measure() -> None:
        torch.set_num_threads(1)  # its thread pool does not survive a fork
        check()  # brings the libraries' code into this process
        before = psutil.Process().memory_info().rss
        first_batch(start)
        results.put((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6)

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    process = context.Process(target=measure, daemon=True)
    process.start()
    growth = results.get(timeout=30)
    process.join()
    return max(growth, 0.0)


def run(work: str, starts: dict[str, Start]) -> None:
    times = race(
        {name: partial(first_batch, start) for name, start in starts.items()}, "ms", patience_s=0.5
    )
    record(f"{work}: time", "ms", times, at_most=10)
    memory = {name: megabytes(start) for name, start in starts.items()}
    record(f"{work}: memory", "MB", memory, at_most=10)


def main() -> None:
    check()
    for size, rows in {"10M": 10**7, "1,000M": 10**9}.items():
        middle = rows // BATCH_SIZE // 2
        fresh = {OURS: partial(ours, rows), "Grain": partial(by_grain, rows)}
        resumed = {name: partial(start, middle) for name, start in fresh.items()}
        if rows <= 10**7:
            fresh["torch"] = partial(by_torch, rows)
            fresh["torchdata"] = partial(by_torch, rows, StatefulDataLoader)
            resumed["torchdata"] = torchdata_resume(rows, middle)
        run(f"First batch of {size} shuffled rows", fresh)
        run(f"First batch after a resume, {size} rows", resumed)


if __name__ == "__main__":
    main()
