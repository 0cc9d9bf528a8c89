"""The steps of an epoch, and how they are dealt to ranks. Nothing here touches data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchline.kernels import Indices

_BLOCK_ROWS = 8192  # orders are computed, and their steps made, this many rows at a time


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


class Task(NamedTuple):
    """One rank's batch of one step, before it is made.

    Attributes:
        keys: What the dataset is asked for. None for a stream.
        positions: Each row's offset in the epoch's unsharded order.
        num_real, number: As in `Step`.
        cursor: Where the loader stands once the batch is delivered. None after the epoch's last.
        digest: Of a stream's rows up to `cursor`.
        expected: The dataset's blocks that should now be fetched, for this step and later ones.
    """

    keys: Any = None
    positions: Sequence[int] = ()
    num_real: int = 0
    number: int = 0
    cursor: int | None = 0
    digest: str | None = None
    expected: Indices | None = None

    def step(self, epoch: int) -> Step:
        """What the user is told of it."""
        indices: Any = None
        if self.keys is not None:
            rows = as_rows(self.keys)
            indices = key_list(self.keys) if rows is None else rows.copy()
        return Step(epoch, self.number, indices, self.num_real)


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


class Batching(NamedTuple):
    """How an order is cut into steps: `size` rows, or one whole batch, to each rank."""

    size: int = 1
    shard: Shard = Shard()
    drop_last: bool = False

    @property
    def stride(self) -> int:
        """How far one step moves the cursor."""
        return self.size * self.shard.world_size

    def steps(self, total: int) -> int:
        return total // self.stride if self.drop_last else -(-total // self.stride)


class Given:
    """A batch of keys from a foreign sampler that is not a list. The dataset gets it unchanged."""

    def __init__(self, keys: Any) -> None:
        self.keys = keys

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


Keys: TypeAlias = Indices | list[Any] | Given


def own_keys(batch: Any) -> list[Any] | Given:
    """A foreign sampler's batch, with a list of its own if it came as one."""
    return list(batch) if type(batch) is list or not hasattr(batch, "__len__") else Given(batch)


def key_list(keys: Keys) -> list[Any]:
    """A task's keys, as the dataset's `__getitem__` should get them."""
    return keys.tolist() if type(keys) is np.ndarray else list(keys)


def as_rows(keys: Keys) -> Indices | None:
    """A task's keys as an int64 array, or None if they are anything but integers."""
    try:
        rows = np.asarray(keys.keys if type(keys) is Given else keys)
    except (RuntimeError, TypeError, ValueError):
        return None
    are_integers = rows.dtype in (np.int64, np.int_)  # which differ on Windows before NumPy 2
    return rows.astype(np.int64, copy=False) if are_integers and rows.ndim == 1 else None


def row_tasks(
    keys_at: Callable[[Indices], Any], total: int, cursor: int, batching: Batching
) -> Iterator[Task]:
    """One rank's steps from position `cursor` of an order of `total` rows, dealt in turn."""
    stride, (rank, world_size) = batching.stride, batching.shard
    whole_steps_end = total - (total - cursor) % stride
    end = whole_steps_end if batching.drop_last else total
    span = max(1, _BLOCK_ROWS // stride) * stride

    def blocks() -> Iterator[Iterable[Task]]:
        for start in range(cursor, whole_steps_end, span):
            stop = min(start + span, whole_steps_end)
            yield block(
                keys_at(np.arange(start + rank, stop, world_size, dtype=np.int64)),
                start,
                end,
                batching,
            )
        if whole_steps_end < end:
            last, num_real = batching.shard.deal(whole_steps_end, end)
            number = -(-whole_steps_end // stride)
            yield [Task(keys_at(np.array(last, np.int64)), last, num_real, number, None)]

    return chain.from_iterable(blocks())


def block(keys: Indices | list[Any], start: int, end: int, batching: Batching) -> Iterator[Task]:
    """The whole steps from position `start` in which this rank gets `keys`. `end` ends the epoch.

    No Python code runs for a step, which would cost a small batch a tenth of its time.
    """
    size, (rank, world_size), stride = batching.size, batching.shard, batching.stride
    stops = range(start + stride, start + len(keys) * world_size + 1, stride)
    if isinstance(keys, list):
        batches: Iterable[Any] = [keys[at : at + size] for at in range(0, len(keys), size)]
    else:
        batches = keys.reshape(-1, size)
    positions = map(range, count(start + rank, stride), stops, repeat(world_size))
    cursors = chain(stops[:-1], [None]) if stops and stops[-1] == end else stops
    numbers = count(-(-start // stride))
    fields = zip(batches, positions, repeat(size), numbers, cursors, repeat(None), repeat(None))
    return map(tuple.__new__, repeat(Task), fields)


def batch_tasks(
    batch: Callable[[int], Keys], offsets: Indices, cursor: int, batching: Batching
) -> Iterator[Task]:
    """One rank's steps from batch number `cursor`, with whole batches dealt in turn."""
    total, world_size = len(offsets) - 1, batching.shard.world_size
    end = total - (total - cursor) % world_size if batching.drop_last else total
    for number, first in enumerate(range(cursor, end, world_size), -(-cursor // world_size)):
        stop = min(first + world_size, end)
        (chosen,), real = batching.shard.deal(first, stop)
        positions = range(offsets[chosen], offsets[chosen + 1])
        cursor_after = stop if stop < end else None
        yield Task(batch(chosen), positions, real * len(positions), number, cursor_after)


def numbered_tasks(batches: Iterable[Keys]) -> Iterator[Task]:
    """Tasks for batches of keys that come from elsewhere, in a run that cannot be resumed."""
    position = 0
    for number, keys in enumerate(batches):
        size = len(keys)
        yield Task(keys, range(position, position + size), size, number, number + 1)
        position += size
