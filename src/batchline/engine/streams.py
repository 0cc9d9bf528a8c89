"""Datasets without indices: readers and iterables, which are planned as they are read."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count, islice, repeat
from typing import Any

import numpy as np

from batchline.engine.fetch import Fetcher, Noted, noted
from batchline.engine.plans import Task
from batchline.kernels import permute
from batchline.seeding import PrivateGlobals, Scope, derive_key
from batchline.sources.base import Work

REQUEST: Task = (None, (), 0, 0, 0)
"""The task that asks a stream for its next batch."""


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` is read from start to end, and not by index."""
    if _is_torch_stream(dataset):
        return True
    if hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"):
        return False
    return callable(dataset) or isinstance(dataset, Iterable)


class Reader:
    """Stands for a reader or a plain iterable, where a front end needs a class around it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return open_stream(self.stream)

    def __len__(self) -> int:
        return len(self.stream)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)


def is_running(dataset: Any) -> bool:
    """Whether `dataset` is an iterator, which reading uses up. A torch dataset starts afresh."""
    if isinstance(dataset, Reader):
        dataset = dataset.stream
    return isinstance(dataset, Iterator) and not _is_torch_stream(dataset)


def _is_torch_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))


def open_stream(dataset: Any) -> Iterator[Any]:
    """A pass over an iterable, or over what a reader returns."""
    return iter(dataset if isinstance(dataset, Iterable) else dataset())


@dataclass
class StreamFetcher(Fetcher):
    """Answers each request with the stream's next batch, and the task that it turned out to be.

    Attributes:
        whole: False where each worker reads a copy of its own, as torch has it. Otherwise this is
            the rank's only reader: it shards, resumes, and reads one row ahead to see the end.
    """

    size: int = 1
    drop_last: bool = False
    shuffle_buffer: int = 0
    whole: bool = True

    def _look_at_dataset(self) -> None:
        self.wrapped, self.declined = None, "a stream has no indices"
        self._position, self._ahead = 0, list[Any]()
        self._read_scope = Scope(derive_key(self._epoch.key, "stream"), [0])
        # The stream's own run of random numbers must not depend on how it is cut into batches.
        self._read_globals: AbstractContextManager[Any] = (
            PrivateGlobals(self._read_scope) if self._seeds else nullcontext()
        )
        self._broken, self._postponed = False, list[Exception]()
        with self._read_scope, self._read_globals:
            if self.seeded and hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self._epoch.number)
            # Through `next`, since `iter` restarts a dataset that is its own iterator.
            self._samples: Iterator[Any] = map(next, repeat(open_stream(self.dataset)))
        if self.shuffle_buffer:
            self._samples = _shuffled(self._samples, self.shuffle_buffer, self._epoch.key)

    @property
    def work(self) -> Work:
        # With our own collation nothing runs outside `_read`, which looks after the generators.
        return Work.DECODE if self.collates_itself else Work.USER

    def _load(self, task: Task) -> Noted:
        shard = self._epoch.shard
        step = self.size * shard.world_size
        if self._position < self._epoch.cursor:
            self._replay()
        start = self._position
        rows = self._read(step)
        self._position += len(rows)
        if not rows or (self.drop_last and len(rows) < step):
            return Noted(ended=True, task=(None, range(self._position), 0, 0, None))
        positions, num_real = shard.deal(start, self._position)
        samples = rows if shard.world_size == 1 else [rows[at - start] for at in positions]
        with self.scope(positions) as scope:
            result = noted(self.collate(samples, positions, scope))
        is_last = self.whole and self.seeded and not self._has_rows(step if self.drop_last else 1)
        cursor = None if is_last else self._position
        result.task = None, positions, num_real, -(-start // step), cursor
        return result

    def _has_rows(self, size: int) -> bool:
        """Reads ahead, so that the last batch's state can mean the next epoch."""
        try:
            self._ahead = self._read(size)
        except Exception as error:
            self._postponed.append(error)
            return True
        return len(self._ahead) == size

    def _read(self, size: int) -> list[Any]:
        if self._postponed:
            raise self._postponed.pop()
        if self._broken:
            raise RuntimeError(
                "This stream raised an error earlier in the epoch, and cannot go on from there. "
                "Start a new epoch, or load a saved state."
            )
        rows, self._ahead = self._ahead, []
        try:
            with self._read_scope, self._read_globals:
                rows.extend(islice(self._samples, size - len(rows)))
        except Exception as error:
            self._broken = self.whole
            error.add_note(f"While reading row {self._position + len(rows)} of the stream.")
            raise
        if len(rows) < size:
            self._samples = iter(())  # some iterators start over once they have ended
        return rows

    def _replay(self) -> None:
        while missing := self._epoch.cursor - self._position:
            found = len(self._read(min(missing, 256)))
            if not found:
                raise ValueError(
                    f"cannot resume: the state was saved after {self._epoch.cursor:,} rows, but "
                    f"the stream has {self._position:,}. Load it with the same data."
                )
            self._position += found


class Transformer(Fetcher):
    """Applies only the transform, to a batch that comes as its task's keys."""

    def _look_at_dataset(self) -> None:
        self.wrapped = self.declined = None

    def _load(self, task: Task) -> Any:
        return task[0]


def _shuffled(samples: Iterator[Any], size: int, key: int) -> Iterator[Any]:
    """`samples` through a buffer: each newcomer takes the place of a random one, which leaves."""
    key = derive_key(key, "shuffle buffer")
    buffer = list(islice(samples, size))
    slots = (
        slot
        for first in count(0, 1024)
        for slot in (permute(1 << 62, key, np.arange(first, first + 1024)) % size).tolist()
    )
    for sample, slot in zip(samples if len(buffer) == size else (), slots, strict=False):
        yield buffer[slot]
        buffer[slot] = sample
    for slot in permute(len(buffer), key, np.arange(len(buffer))).tolist():
        yield buffer[slot]
