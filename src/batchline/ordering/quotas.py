"""Which source each position of a mixture belongs to.

The sources are the leaves of a tree. Of the first `n` rows that reach a fork, its lighter side gets
`n` times its share, rounded. A leaf's error is its forks' roundings, each scaled by the leaf's
share of that side. The tree is Huffman's, whose weights grow at least as Fibonacci's numbers do, so
that sum is under 1.7 rows for any number of sources.

Each stage of a schedule has a tree of its own. Its forks round up or down in whichever way evens
out the errors that earlier stages have left, so that these do not add up.

Shares and errors are integers, in units of 2**-64.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchline.kernels import Indices

_ONE = 1 << 64


class Usage(NamedTuple):
    """How much of a source a mixture has delivered. At one lap, each row has come once."""

    rows: int
    laps: float


class _Fork(NamedTuple):
    """Two sides, each a fork or a source's number. `bias` is added before rounding down."""

    light: "_Fork | int"
    heavy: "_Fork | int"
    share: int
    bias: int

    def lights(self, start: int, stop: int) -> Indices:
        """How many of its first `n` rows are the light side's, for `n` from `start` to `stop`."""
        whole, part = divmod(start * self.share + self.bias, _ONE)
        parts = np.arange(stop - start + 1, dtype=np.uint64) * np.uint64(self.share)
        parts += np.uint64(part)  # they wrap around at each whole row
        return np.append(whole, parts[1:] < parts[:-1]).cumsum(dtype=np.int64)


class _Side(NamedTuple):
    """Some sources, with the sums of their weights and of their errors. `name` breaks ties."""

    weight: int
    name: str
    error: int
    sources: int
    tree: _Fork | int


class _Stage(NamedTuple):
    start: int
    tree: _Fork | int
    drawn: list[int]  # from each source, before it


class Quotas:
    """A mixture's schedule. A later stage, or a later source, changes nothing before it.

    Args:
        names: The sources, whose places here are their numbers.
        weights: By each stage's first position, rising from 0: positive weights by name.
    """

    def __init__(self, names: Sequence[str], weights: Mapping[int, Mapping[str, int]]) -> None:
        self.names, self.weights = names, weights
        self._stages: list[_Stage] = []
        due = dict.fromkeys(names, 0)
        for start, stage in weights.items():
            drawn = [0] * len(names)
            if self._stages:
                drawn, before = self.counts(start), self._stages[-1].start
                total = sum(weights[before].values())
                for name, weight in weights[before].items():
                    due[name] += (start - before) * weight * _ONE // total
            leaves = [
                _Side(stage[name], name, drawn[number] * _ONE - due[name], 1, number)
                for number, name in enumerate(names)
                if name in stage
            ]
            self._stages.append(_Stage(start, _tree(leaves), drawn))

    def counts(self, position: int) -> list[int]:
        """How many of the rows before `position` are each source's."""
        stage = self._stages[self._stage_at(position)]
        counts = list(stage.drawn)
        for source, count, _ in _deal(stage.tree, position - stage.start, np.arange(0)):
            counts[source] += count
        return counts

    def draws(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """For each of these positions, its source, and how many rows that has given before."""
        sources, draws = np.empty((2, stop - start), np.int64)
        stages = self._stages[self._stage_at(start) : self._stage_at(stop - 1) + 1]
        for stage, end in zip(stages, [*(x.start for x in stages[1:]), stop], strict=True):
            first = max(start, stage.start)
            places = np.arange(first - start, end - start)
            for source, count, own in _deal(stage.tree, first - stage.start, places):
                sources[own] = source
                draws[own] = np.arange(len(own), dtype=np.int64) + stage.drawn[source] + count
        return sources, draws

    def _stage_at(self, position: int) -> int:
        return bisect_right(self._stages, position, key=lambda stage: stage.start) - 1


def _tree(sides: list[_Side]) -> _Fork | int:
    heapq.heapify(sides)
    while len(sides) > 1:
        light, heavy = heapq.heappop(sides), heapq.heappop(sides)
        weight, error = light.weight + heavy.weight, light.error + heavy.error
        sources = light.sources + heavy.sources
        excess = light.error - error * light.sources // sources
        bias = min(max(_ONE // 2 - excess, 0), _ONE - 1)
        fork = _Fork(light.tree, heavy.tree, light.weight * _ONE // weight, bias)
        heapq.heappush(sides, _Side(weight, light.name, error, sources, fork))
    return sides[0].tree


def _deal(tree: _Fork | int, count: int, places: Indices) -> Iterator[tuple[int, int, Indices]]:
    """Each source, its part of the tree's first `count` rows, and which of the next are its."""
    if isinstance(tree, int):
        yield tree, count, places
        return
    lights = tree.lights(count, count + len(places))
    is_light, before = lights[1:] > lights[:-1], lights.item(0)
    yield from _deal(tree.light, before, places[is_light])
    yield from _deal(tree.heavy, count - before, places[~is_light])
