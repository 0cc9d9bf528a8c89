"""Dealing a step's rows so that each rank keeps to its own runs, and so to its own blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from batchline.kernels import Indices
from batchline.order import Plan
from batchline.ordering.laps import MAX_RUNS, Hint, Lap, groups, mirrored
from batchline.ordering.quotas import Quotas
from batchline.steps import Batching, Task

_OWN_ROWS, _ALL_ROWS = 1 << 13, 1 << 17  # the most that are planned at a time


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
        rows, hints = np.empty_like(draws), []
        for number, members in groups(draws // self.size):
            rows[members], more = self.lap(number).read(draws[members] - number * self.size)
            for place, is_ahead, numbers in more:
                hints.append(Hint(members.item(place), is_ahead, numbers + self.first_block))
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
        size, shard, stride = batching.size, batching.shard, batching.stride
        strands = [strand._replace(lap=lru_cache(1)(strand.lap)) for strand in self.strands]
        whole_steps_end = self.count - (self.count - cursor) % stride
        end = whole_steps_end if batching.drop_last else self.count
        span = max(min(_OWN_ROWS // size, _ALL_ROWS // stride), 1) * stride
        own = slice(shard.rank * size, (shard.rank + 1) * size)
        for start in range(cursor, whole_steps_end, span):
            steps = self._steps(strands, start, min(start + span, whole_steps_end), stride, own)
            for step, (keys, positions, expected) in enumerate(steps):
                number, stop = -(-start // stride) + step, start + (step + 1) * stride
                after = stop if stop < end else None
                yield Task(keys, positions, size, number, after, None, expected)
        if whole_steps_end < end:
            yield self._last_task(strands, whole_steps_end, batching)

    def _last_task(self, strands: list[Strand], start: int, batching: Batching) -> Task:
        """A step that is short of rows. The shard says how many each rank gets, and of filler."""
        shard, stop = batching.shard, self.count
        dealt, real = shard.deal(start, stop)
        before = sum(shard._replace(rank=rank).deal(start, stop)[1] for rank in range(shard.rank))
        own = slice(before, before + real) if real else slice(-1, None)
        ((keys, positions, expected),) = self._steps(strands, start, stop, stop - start, own)
        filled = [*range(real), *[0] * (len(dealt) - real)]
        number = -(-start // batching.stride)
        return Task(
            keys[filled], [positions[x] for x in filled], real, number, None, None, expected
        )

    def _steps(
        self, strands: list[Strand], start: int, stop: int, stride: int, own: slice
    ) -> Iterator[tuple[Indices, list[int], Indices | None]]:
        """The keys, the positions and the blocks to expect, of the `own` stretch of each step."""
        sources, draws = self.quotas.draws(self.first + start, self.first + stop)
        chosen = np.arange(stop - start, dtype=np.int64).reshape(-1, stride)
        if len(range(stride)[own]) < stride:
            turns = (mirrored(draws) + self._staggers()[sources]).reshape(-1, stride)
            chosen = chosen[:, :1] + np.sort(np.argsort(turns, kind="stable")[:, own])
        sources, draws = sources[chosen.ravel()], draws[chosen.ravel()]
        keys, hints = np.empty_like(draws), defaultdict[int, list[Hint]](list)
        for source, members in groups(sources):
            keys[members], more = strands[source].read(draws[members])
            for hint in more:
                place = members.item(hint.place)
                hints[place // chosen.shape[1]].append(hint._replace(place=place))
        expected = (_by_urgency(hints[x]) if x in hints else None for x in range(len(chosen)))
        return zip(keys.reshape(chosen.shape), (start + chosen).tolist(), expected, strict=True)

    def _staggers(self) -> Indices:
        """Sources of equal weight are at the same draw. Apart by whole runs, they do not tie."""
        places = np.argsort(np.argsort(self.quotas.names))
        return (places * MAX_RUNS // len(places) * ((1 << 16) // MAX_RUNS)).astype(np.uint16)


def _by_urgency(hints: list[Hint]) -> Indices:
    hints.sort(key=lambda hint: (hint.is_ahead, hint.place))
    return np.concatenate([hint.numbers for hint in hints])
