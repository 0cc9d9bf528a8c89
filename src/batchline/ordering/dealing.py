"""Dealing a step's rows so that each rank keeps to its own runs, and so to its own blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count, repeat
from typing import NamedTuple, TypeAlias

import numpy as np

from batchline.kernels import Array, Indices
from batchline.order import Plan
from batchline.ordering.laps import MAX_RUNS, Hint, Lap, mirrored, stretches
from batchline.ordering.quotas import Quotas
from batchline.steps import Batching, Task

_OWN_ROWS, _ALL_ROWS = 1 << 15, 1 << 17  # the most that are planned at a time

_Steps: TypeAlias = tuple[Indices, Iterable[Sequence[int]], list[Indices | None]]
"""For each of some steps: one rank's keys, their positions, and the blocks to expect."""


class Strand(NamedTuple):
    """One source's rows, lap after lap without end.

    Attributes:
        lap: Makes the lap of this number.
        first_row, first_block: The dataset's numbers for the source's first.
    """

    size: int
    lap: Callable[[int], Lap]
    first_row: int = 0
    first_block: int = 0

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        """As a lap's, in the dataset's numbers."""
        rows, hints = np.empty_like(draws), list[Hint]()
        laps = np.arange(draws[0] // self.size, draws[-1] // self.size + 2)
        for offset, part in stretches(draws, laps * self.size):
            before = laps.item(offset) * self.size
            rows[part], more = self.lap(laps.item(offset)).read(draws[part] - before)
            hints += (Hint(x.is_ahead, x.draw + before, x.numbers + self.first_block) for x in more)
        return rows + self.first_row, hints


@dataclass
class StrandPlan(Plan):
    """`count` positions of a mixture, from `first` on. A source on its own is a mixture of one.

    A step's rows are sorted by their mirrored draw numbers, which is by run, and each rank gets a
    stretch of them. So it keeps to the same runs, and gets its share of every source.
    """

    count: int
    first: int
    quotas: Quotas
    strands: Sequence[Strand]

    def tasks(self, cursor: int, batching: Batching) -> Iterator[Task]:
        return chain.from_iterable(self._spans(cursor, batching))

    def _spans(self, cursor: int, batching: Batching) -> Iterator[Iterable[Task]]:
        size, shard, stride = batching.size, batching.shard, batching.stride
        strands = [strand._replace(lap=lru_cache(1)(strand.lap)) for strand in self.strands]
        whole_steps_end = self.count - (self.count - cursor) % stride
        end = whole_steps_end if batching.drop_last else self.count
        span = max(min(_OWN_ROWS // size, _ALL_ROWS // stride), 1) * stride
        own = slice(shard.rank * size, (shard.rank + 1) * size)
        for start in range(cursor, whole_steps_end, span):
            stop = min(start + span, whole_steps_end)
            keys, positions, expected = self._steps(strands, start, stop, stride, own)
            cursors = [*range(start + stride, stop, stride), stop if stop < end else None]
            numbers = count(-(-start // stride))
            fields = zip(keys, positions, repeat(size), numbers, cursors, repeat(None), expected)
            yield map(tuple.__new__, repeat(Task), fields)  # so that no Python runs for a step
        if whole_steps_end < end:
            yield [self._last_task(strands, whole_steps_end, batching)]

    def _last_task(self, strands: list[Strand], start: int, batching: Batching) -> Task:
        """A step that is short of rows. The shard says how many each rank gets, and of filler."""
        shard, stop = batching.shard, self.count
        dealt, real = shard.deal(start, stop)
        before = sum(shard._replace(rank=rank).deal(start, stop)[1] for rank in range(shard.rank))
        own = slice(before, before + real) if real else slice(-1, None)
        (keys,), (positions,), (expected,) = self._steps(strands, start, stop, stop - start, own)
        filled = [*range(real), *[0] * (len(dealt) - real)]
        number = -(-start // batching.stride)
        return Task(
            keys[filled], [positions[x] for x in filled], real, number, None, None, expected
        )

    def _steps(
        self, strands: list[Strand], start: int, stop: int, stride: int, own: slice
    ) -> _Steps:
        """The `own` stretch of each step from `start` to `stop`."""
        sources, draws = self.quotas.draws(self.first + start, self.first + stop)
        firsts, size = range(start, stop, stride), len(range(stride)[own])
        positions: Iterable[Sequence[int]] = map(range, firsts, count(start + stride, stride))
        if size < stride:
            ranked = np.argsort(self._turns(sources, draws).reshape(-1, stride), kind="stable")
            chosen = np.sort(ranked[:, own]) + np.arange(0, stop - start, stride)[:, None]
            sources, draws = sources.take(chosen.ravel()), draws.take(chosen.ravel())
            positions = (start + chosen).tolist()
        keys, hints = np.empty_like(draws), defaultdict[int, list[Hint]](list)
        for source in np.flatnonzero(np.bincount(sources)).tolist():
            members = np.flatnonzero(sources == source)
            keys[members], more = strands[source].read(own_draws := draws.take(members))
            for hint in more:
                hints[members.item(own_draws.searchsorted(hint.draw)) // size].append(hint)
        expected: list[Indices | None] = [None] * len(firsts)
        for step, some in hints.items():
            some.sort(key=lambda hint: (hint.is_ahead, hint.draw))
            expected[step] = np.concatenate([hint.numbers for hint in some])
        return keys.reshape(-1, size), positions, expected

    def _turns(self, sources: Indices, draws: Indices) -> Array:
        """What a step's rows are sorted by."""
        if len(self.strands) == 1:
            return mirrored(draws)
        # Sources of equal weight are always at the same draw. Set apart, they spread over the
        # ranks. Ties that remain are settled by lot, or one rank would win them all. A rank's
        # stretch moves a little from step to step, so it had best end in the middle of a run.
        places = np.argsort(np.argsort(self.quotas.names))
        staggers = ((places * MAX_RUNS // len(places) + 0.5) / MAX_RUNS * 2**16).astype(np.uint16)
        lots = (draws * (2 * places + 1)[sources]).astype(np.uint32) * np.uint32(0x9E3779B9) >> 28
        turns: Array = (mirrored(draws) & 0xFFF0 | lots.astype(np.uint16)) + staggers[sources]
        return turns
