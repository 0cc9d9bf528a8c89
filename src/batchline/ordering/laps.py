"""One pass over a source: which row each draw gives, and which blocks to fetch by then."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchline.blocks import Blocks, check_room
from batchline.kernels import Array, Indices, permute
from batchline.seeding import derive_key, permutation

MAX_RUNS = 64
_OPEN_BYTES = 1 << 30  # as stored
_AHEAD_BYTES, _AHEAD_BLOCKS = 256 << 20, 32  # of a pass that is not shuffled
_MIRRORED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint16)


def mirrored(numbers: Indices) -> Array:
    """The low 16 bits of each, in reverse. Consecutive numbers are spread evenly by this."""
    spread: Array = _MIRRORED_BYTES[numbers & 255] << 8 | _MIRRORED_BYTES[numbers >> 8 & 255]
    return spread


def groups(labels: Indices) -> Iterator[tuple[int, Indices]]:
    """Each label, with the places that have it, both in rising order."""
    places = np.argsort(labels, kind="stable")
    for members in np.split(places, np.flatnonzero(np.diff(labels[places])) + 1):
        yield labels.item(members[0]), members


class Hint(NamedTuple):
    """Blocks to ask for when the reader comes to `place`, among the draws that it has named."""

    place: int
    is_ahead: bool
    numbers: Indices


class Lap(ABC):
    """A permutation of a source's rows. It has one reader, and remembers what that was told."""

    @abstractmethod
    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        """The rows of these draws, which count from the lap's start, and rise from call to call."""


class Shuffled(Lap):
    """Rows that are all at hand, in any order."""

    def __init__(self, size: int, key: int) -> None:
        self._size, self._key = size, key

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        return permute(self._size, self._key, draws), []


class InOrder(Lap):
    """Rows as they are stored. Blocks are fetched as far ahead as `share` of the cache allows."""

    def __init__(self, blocks: Blocks | None, share: float = 1.0) -> None:
        self._numbers = np.flatnonzero(blocks.counts if blocks else [])
        self._ends = blocks.counts[self._numbers].cumsum() if blocks else self._numbers
        self._depth = _depth(blocks, share) if blocks else 0
        self._told = range(0)

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        hints = []
        for block, members in groups(self._ends.searchsorted(draws, "right")):
            start = self._told.stop if block in self._told else block
            self._told = range(block, block + self._depth)
            if len(numbers := self._numbers[start : self._told.stop]):
                hints.append(Hint(members.item(0), False, numbers))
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
    """How widely a shuffle by blocks reads: in `runs` places, `window` blocks in each."""

    runs: int
    window: int

    @classmethod
    def of(cls, blocks: Blocks, max_runs: int = MAX_RUNS) -> "Spread":
        """It follows from the files alone: no order may depend on the ranks or on the cache."""
        sizes = blocks.stored_sizes[blocks.counts > 0]
        affordable = max(_OPEN_BYTES * len(sizes) // max(int(sizes.sum()), 1), 4)
        if len(sizes) <= min(affordable, 7):
            return cls(1, max(len(sizes), 1))
        opened = min(2 * max_runs, max(len(sizes) // 4, 16), len(sizes), affordable)
        runs = min(max_runs, 1 << opened.bit_length() - 1)
        return cls(runs, opened // runs)

    def room(self, blocks: Blocks, share: float) -> float:
        """The bytes of the open windows and the next ones, for this share of the ranks."""
        runs = min(self.runs, int(self.runs * share) + 2)  # a neighbour shares the one at each end
        return 2 * runs * self.window * typical_size(blocks)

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
        bounds = np.append(0, ((self._edges[-1] - turns + runs - 1) // runs).cumsum())
        self._starts, self._run_ends = bounds[np.argsort(turns)], set(bounds.tolist())
        cuts = np.sort(np.append(self._edges[:: spread.window], bounds), kind="stable")
        self._cuts = cuts[np.diff(cuts, prepend=-1) > 0]
        self._told = np.zeros(len(self._cuts), bool)

    def read(self, draws: Indices) -> tuple[Indices, list[Hint]]:
        runs, hints = len(self._starts), list[Hint]()
        places = self._starts[draws % runs] + draws // runs
        for window, members in groups(self._cuts.searchsorted(places, "right") - 1):
            start, stop = self._cuts[window : window + 2].tolist()
            key = derive_key(self._key, start)
            places[members] = start + permute(stop - start, key, places[members] - start)
            # A turn early, so that at the start all open windows come before any that follow.
            place = max(members.item(0) - runs, 0)
            for later in range(window, window + (1 if stop in self._run_ends else 2)):
                if not self._told[later]:
                    self._told[later] = True
                    hints.append(Hint(place, later > window, self._blocks_in(later)))
        return places + self._shifts[self._edges.searchsorted(places, "right") - 1], hints

    def _blocks_in(self, window: int) -> Indices:
        start, stop = self._cuts[window : window + 2]
        first = self._edges.searchsorted(start, "right") - 1
        return self._numbers[first : self._edges.searchsorted(stop)]
