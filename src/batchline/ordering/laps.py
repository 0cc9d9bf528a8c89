"""One pass over a source: which row each draw gives, and which blocks to fetch by then."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from batchline.blocks import Blocks, check_room
from batchline.kernels import Array, Indices, permute
from batchline.seeding import derive_key, permutation

MAX_RUNS = 128
_OPEN_BYTES = 1 << 30  # as stored
_AHEAD_BYTES, _AHEAD_BLOCKS = 256 << 20, 32  # of a pass that is not shuffled
_MIRRORED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint16)


def mirrored(numbers: Indices) -> Array:
    """The low 16 bits of each, in reverse. Consecutive numbers are spread evenly by this."""
    spread: Array = _mirrors().take(numbers & 0xFFFF)
    return spread


@cache
def _mirrors() -> Array:
    return (_MIRRORED_BYTES[:, None] | _MIRRORED_BYTES << 8).ravel()


def stretches(rising: Indices, cuts: Indices) -> Iterator[tuple[int, slice]]:
    """For each gap between two `cuts` that holds some of `rising`: its number, and which."""
    stop = 0
    while stop < len(rising):
        number = int(cuts.searchsorted(rising[stop], "right")) - 1
        start, stop = stop, int(rising.searchsorted(cuts[number + 1]))
        yield number, slice(start, stop)


class Hint(NamedTuple):
    """Blocks to ask for when the reader comes to a draw. Those that it needs now go first."""

    is_ahead: bool
    draw: int
    numbers: Indices


class Lap(ABC):
    """A permutation of a source's rows. It has one reader, and remembers what that was told."""

    @abstractmethod
    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        """The rows of these draws, which count from the lap's start, and only ever rise."""


class AtHand(Lap):
    """Rows that need no fetching. With a key, they are shuffled fully."""

    def __init__(self, size: int, key: int | None) -> None:
        self._size, self._key = size, key

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        return draws if self._key is None else permute(self._size, self._key, draws), []


class InOrder(Lap):
    """Rows as they are stored. Blocks are fetched as far ahead as `share` of the cache allows."""

    def __init__(self, blocks: Blocks, share: float = 1.0) -> None:
        self._numbers = np.flatnonzero(blocks.counts)
        self._edges = np.append(0, blocks.counts[self._numbers].cumsum())
        self._depth, self._told = _depth(blocks, share), range(0)

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        hints = []
        for block, part in stretches(draws, self._edges):
            goes_on = block in self._told
            start = self._told.stop if goes_on else block
            depth = self._depth if goes_on or not self._told else 2  # it may leap again
            self._told = range(block, block + depth)
            if len(numbers := self._numbers[start : self._told.stop]):
                hints.append(Hint(False, draws.item(part.start), numbers))
        return draws, hints


def _depth(blocks: Blocks, share: float) -> int:
    """How many blocks to keep coming, the open one included."""
    size = max(typical_size(blocks), 1)
    depth = min(int(_AHEAD_BYTES / size), _AHEAD_BLOCKS)
    while depth > 2:
        try:  # twice over, since finished blocks were used later than those that wait
            check_room([(blocks, 2 * depth * size / share)])
            return depth
        except ValueError:
            depth //= 2
    return 2


def typical_size(blocks: Blocks) -> float:
    """The bytes in the cache of the block that the average row lies in."""
    return float(np.average(blocks.sizes, weights=blocks.counts)) if blocks.counts.any() else 0.0


class Spread(NamedTuple):
    """How widely a shuffle by blocks reads: in `runs` places, `window` blocks in each.

    For as many open blocks, more runs mix as well as wider windows, and go round more machines.
    So only a handful of blocks, which can be shuffled fully, get a window of several.
    """

    runs: int
    window: int

    @classmethod
    def of(cls, blocks: Blocks, max_runs: int = MAX_RUNS) -> "Spread":
        """It follows from the files alone: no order may depend on the ranks or on the cache."""
        sizes = blocks.stored_sizes[blocks.counts > 0]
        affordable = max(_OPEN_BYTES * len(sizes) // max(int(sizes.sum()), 1), 4)
        if len(sizes) <= min(affordable, 7):
            return cls(1, max(len(sizes), 1))
        opened = min(max_runs, max(len(sizes) // 4, 16), len(sizes), affordable)
        return cls(1 << opened.bit_length() - 1, 1)

    def room(self, blocks: Blocks, share: float) -> float:
        """The bytes of the closing, open and next windows, for this share of the ranks."""
        runs = min(self.runs, int(self.runs * share) + 2)  # a neighbour shares the one at each end
        return 3 * runs * self.window * typical_size(blocks)

    def __str__(self) -> str:
        return f"{self.runs} runs, windows of {self.window}"


class Runs(Lap):
    """Rows that are fetched by the block, shuffled so that few blocks are open at a time.

    The blocks are permuted, laid end to end and cut into equal runs. Draws take the runs in turn,
    in the order of their mirrored numbers. Within a run, each window's rows are permuted.

    Args:
        first: The source's draws before this lap. The turns go on from there.
    """

    def __init__(self, blocks: Blocks, spread: Spread, key: int, first: int) -> None:
        numbers, runs = np.flatnonzero(blocks.counts), spread.runs
        self._key, self._numbers = key, numbers[permutation(len(numbers), key)]
        counts = blocks.counts[self._numbers]
        self._edges = np.append(0, counts.cumsum())
        self._shifts = blocks.counts.cumsum()[self._numbers] - self._edges[1:]  # place to row

        turns = np.argsort(mirrored(np.arange(runs) + first % runs))  # the first draw of each run
        self._bounds = np.append(0, ((self._edges[-1] - turns + runs - 1) // runs).cumsum())
        self._runs_in_turn = np.argsort(turns).astype(np.uint8)
        cuts = np.sort(np.append(self._edges[:: spread.window], self._bounds), kind="stable")
        self._cuts = cuts[np.diff(cuts, prepend=-1) > 0]
        self._run_ends, self._told = set(self._bounds.tolist()), np.zeros(len(self._cuts), bool)
        self._open: dict[int, _Window] = {}

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        count, rows, hints = len(self._runs_in_turn), np.empty_like(draws), list[Hint]()
        runs = self._runs_in_turn.take(draws & count - 1)
        by_place = np.argsort(runs, kind="stable")
        places = (self._bounds.take(runs) + draws // count).take(by_place)
        for number, part in stretches(places, self._cuts):
            if (window := self._open.get(number)) is None:
                self._open.pop(number - 1, None)
                window = self._open[number] = self._window(number)
                # A turn early, so that at the start the open windows come before all others.
                hints += self._hints(number, window, draws.item(by_place[part.start]) - count)
            rows[by_place[part]] = window.rows(places[part])
        return rows, hints

    def _hints(self, number: int, window: "_Window", draw: int) -> Iterator[Hint]:
        for later in range(number, number + (1 if window.stop in self._run_ends else 2)):
            if not self._told[later]:
                self._told[later] = True
                yield Hint(later > number, draw, self._numbers[self._blocks_in(later)])

    def _blocks_in(self, number: int) -> slice:
        first = self._edges.searchsorted(self._cuts[number], "right") - 1
        return slice(first, self._edges.searchsorted(self._cuts[number + 1]))

    def _window(self, number: int) -> "_Window":
        start, stop = self._cuts[number : number + 2].tolist()
        own, key = self._blocks_in(number), derive_key(self._key, start)
        return _Window(start, stop, key, self._edges[own], self._shifts[own])


class _Window(NamedTuple):
    """The places from `start` to `stop`, and where each of their blocks begins."""

    start: int
    stop: int
    key: int
    edges: Indices
    shifts: Indices

    def rows(self, places: Indices) -> Indices:
        places = permute(self.stop - self.start, self.key, places - self.start)
        if len(self.edges) == 1:
            places += self.start + self.shifts.item(0)
            return places
        places += self.start
        return places + self.shifts.take(self.edges.searchsorted(places, "right") - 1)
