"""Which rows form each step of an epoch, for one rank. Nothing here touches data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchline.kernels import Indices

Task: TypeAlias = tuple[Any, Sequence[int], int, int, int | None]
"""One batch to make: (keys, positions, num_real, number, cursor).

`keys` go to the dataset, and `positions` are their offsets in the epoch's unsharded order. `cursor`
is where the loader stands once the batch is delivered: None after the epoch's last. It is a bare
tuple because a named one would cost a small batch a tenth of its time.
"""

_BLOCK_ROWS = 4096  # orders are computed this many rows at a time


class Step(NamedTuple):
    """Where a batch stands in the run. `return_step=True` yields one with each batch.

    Attributes:
        epoch: From 0.
        number: The step within the epoch, from 0.
        indices: The dataset index of each row: an int64 array, or a list of other keys. None for
            a stream.
        num_real: How many rows count. Any after them are fillers that keep the ranks in step.
    """

    epoch: int
    number: int
    indices: Any
    num_real: int


class Shard(NamedTuple):
    """One process's place among those that share an epoch."""

    rank: int = 0
    world_size: int = 1

    def deal(self, start: int, stop: int) -> tuple[Sequence[int], int]:
        """This rank's positions in a step over `range(start, stop)`, and how many are real.

        A rank that would be shorter than another repeats a position at its end.
        """
        real = range(start + self.rank, stop, self.world_size)
        if len(real) * self.world_size >= stop - start:
            return real, len(real)
        return [*real, real[0] if real else start + self.rank % (stop - start)], len(real)

    def steps(self, count: int, size: int, drop_last: bool) -> int:
        """How many steps it takes to deal out `count` things, `size` to a rank."""
        step = size * self.world_size
        return count // step if drop_last else -(-count // step)


class Epoch(NamedTuple):
    """What a worker needs to know about the epoch that a task belongs to.

    Attributes:
        key: All of the epoch's randomness follows from it.
        serial: Tells this pass from an earlier one over the same epoch.
        spares: Keys to try for a filler, when every row of a batch was skipped.
        number, cursor, shard: Which epoch it is, where to start and whose share to keep. Only
            streams need these, as they plan while they read.
    """

    key: int
    serial: int = 0
    spares: Sequence[Any] = ()
    number: int = 0
    cursor: int = 0
    shard: Shard = Shard()


class Given:
    """A batch of keys from a foreign sampler that is not a list. The dataset gets it unchanged."""

    def __init__(self, keys: Any) -> None:
        self.keys = keys

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


def own_keys(batch: Any) -> list[Any] | Given:
    """A foreign sampler's batch, in a form that is safe to keep while the sampler goes on."""
    return list(batch) if type(batch) is list or not hasattr(batch, "__len__") else Given(batch)


def key_list(keys: Any) -> list[Any]:
    """A task's keys, as the dataset's `__getitem__` should get them."""
    return keys.tolist() if type(keys) is np.ndarray else list(keys)


def as_rows(keys: Any) -> Indices | None:
    """A task's keys as an int64 array, or None if they are anything but integers."""
    try:
        rows = np.asarray(keys.keys if type(keys) is Given else keys)
    except (RuntimeError, TypeError, ValueError):
        return None
    return rows if rows.dtype == np.int64 and rows.ndim == 1 else None


def row_tasks(
    order: Callable[[Indices], Any],
    total: int,
    cursor: int,
    size: int,
    shard: Shard,
    drop_last: bool,
) -> Iterator[Task]:
    """Steps of `size` rows a rank, from position `cursor` of an order of `total` rows."""
    rank, world_size = shard
    step = size * world_size
    number = -(-cursor // step)
    whole_steps_end = total - (total - cursor) % step
    end = whole_steps_end if drop_last else total
    while cursor < whole_steps_end:
        block_end = min(cursor + max(1, _BLOCK_ROWS // step) * step, whole_steps_end)
        keys = order(np.arange(cursor + rank, block_end, world_size))
        for first in range(0, len(keys), size):
            positions = range(cursor + rank, cursor + step, world_size)
            cursor += step
            yield (
                keys[first : first + size],
                positions,
                size,
                number,
                cursor if cursor < end else None,
            )
            number += 1
    if cursor < end:
        last, num_real = shard.deal(cursor, end)
        yield order(np.array(last)), last, num_real, number, None


def batch_tasks(
    batch: Callable[[int], Any], offsets: Indices, cursor: int, shard: Shard, drop_last: bool
) -> Iterator[Task]:
    """Steps of one whole batch a rank, from batch number `cursor`."""
    total, world_size = len(offsets) - 1, shard.world_size
    end = total - (total - cursor) % world_size if drop_last else total
    for number, first in enumerate(range(cursor, end, world_size), -(-cursor // world_size)):
        stop = min(first + world_size, end)
        (chosen,), real = shard.deal(first, stop)
        positions = range(offsets[chosen], offsets[chosen + 1])
        yield batch(chosen), positions, real * len(positions), number, stop if stop < end else None


def numbered_tasks(batches: Iterable[Any]) -> Iterator[Task]:
    """Tasks for batches of keys that come from elsewhere, in a run that cannot be resumed."""
    position = 0
    for number, keys in enumerate(batches):
        size = len(keys)
        yield keys, range(position, position + size), size, number, number + 1
        position += size
