"""Reading a stream into batches, wherever that happens."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice, repeat
from typing import Any

import numpy as np

from batchline.diagnostics.stopwatch import READING
from batchline.engine.fetch import Fetcher
from batchline.engine.result import Reading, Result, result_of
from batchline.engine.streams import NO_INDICES, open_stream
from batchline.introspection import fingerprint
from batchline.kernels import permute
from batchline.seeding import PrivateGlobals, RngContext, derive_key
from batchline.snapshots import copied
from batchline.sources.base import Work
from batchline.steps import Task

_ITEMS_HASHED = 16  # of each array or list in a row: enough to tell it from another row


class StreamFetcher(Fetcher):
    """Answers each request with the stream's next batch, and the task that it turned out to be.

    Seeded, it is the rank's only reader: it shards, catches up with the request's cursor, and reads
    one row ahead to see the end.
    """

    def _look_at_dataset(self) -> None:
        epoch, key = self.epoch, derive_key(self.epoch.key, "stream")
        self.wrapped, self.declined = None, NO_INDICES
        self._position, self._ahead, self._fingerprint = 0, list[Any](), fingerprint(_ITEMS_HASHED)
        self._broken, self._postponed, self._digest = False, list[Exception](), self._digest_now()
        # The stream's own run of random numbers must not depend on how it is cut into batches.
        self._reading: AbstractContextManager[object] = (
            PrivateGlobals(key) if self._seeds else RngContext(key)
        )
        with self._reading:
            self.recipe.audience.hear(epoch.announcement._replace(key=None), again=epoch.seeded)
            # Through `next`, since `iter` restarts a dataset that is its own iterator.
            self._samples: Iterator[Any] = map(next, repeat(open_stream(self.recipe.dataset)))
        if epoch.shuffle_buffer:
            self._samples = _shuffled(map(copied, self._samples), epoch.shuffle_buffer, epoch.key)
        if epoch.seeded:
            self._samples = map(self._fingerprint.add, self._samples)
        if epoch.batching.size == 1 < epoch.batching.stride:  # the other ranks' rows come between
            self._samples = map(copied, self._samples)

    @property
    def work(self) -> Work:
        # With our own collation nothing runs outside `_read`, which looks after the generators.
        return Work.DECODE if self.collates_itself else Work.USER

    def _load(self, task: Task) -> Result:
        with self._reading if self.collates_itself else nullcontext():
            if self.epoch.seeded and self._position < (task.cursor or 0):
                self._catch_up(task.cursor or 0)
            return self._next_batch()

    def _next_batch(self) -> Result:
        batching, start, before = self.epoch.batching, self._position, self._digest
        rows = self._read(stride := batching.stride)
        self._position += len(rows)
        self._digest = self._digest_now()
        reading = Reading(start, self._position, before)
        if not rows or (batching.drop_last and len(rows) < stride):
            return Result(ended=True, reading=reading)
        positions, num_real = batching.shard.deal(start, self._position)
        samples = rows if stride == batching.size else [rows[at - start] for at in positions]
        with self.context(positions) as context:
            result = result_of(self.collate(samples, positions, context))
        cursor: int | None = self._position
        if self.epoch.seeded:
            if not (self.collates_itself and self.recipe.batched):
                result.batch = copied(result.batch)  # reading on may refill what it holds
            if not self._has_rows(stride if batching.drop_last else 1):
                cursor = None
        result.task = Task(None, positions, num_real, -(-start // stride), cursor, self._digest)
        result.reading = reading
        return result

    def _digest_now(self) -> str | None:
        return f"{self._fingerprint.value:016x}" if self.epoch.seeded else None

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
        self._probe.enter(READING)
        rows, self._ahead = self._ahead, []
        try:
            with self._reading:
                rows.extend(islice(self._samples, size - len(rows)))
        except Exception as error:
            self._broken = self.recipe.read_once
            error.add_note(f"While reading row {self._position + len(rows)} of the stream.")
            raise
        if len(rows) < size:
            self._samples = iter(())  # some iterators start over once they have ended
        return rows

    def _catch_up(self, cursor: int) -> None:
        """Discard the rows before `cursor`, or all that there are."""
        while found := len(self._read(min(cursor - self._position, 256))):
            self._position += found
        self._digest = self._digest_now()


class Transformer(Fetcher):
    """Applies only the transform, to a batch that comes as its task's keys."""

    def _look_at_dataset(self) -> None:
        self.wrapped = self.declined = None

    def fetch(self, task: Task) -> Any:
        """It times the batches that their reader has timed."""
        result: Any = task.keys
        if not result.making:
            return self._transformed(result, task)
        self._probe.resume(result.making)
        self._transformed(result, task)
        result.making = self._probe.stop(result.batch)
        return result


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
