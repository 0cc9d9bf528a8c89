"""The contract of data that is fetched a block at a time: what an order may know and ask of it."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence, Sized
from itertools import chain
from typing import NamedTuple

import numpy as np

from batchline.kernels import Indices


class StorageError(OSError):
    """Stored data has changed, is short or missing, or cannot be fetched or kept.

    No sample is to blame, so `on_error="skip"` does not skip it.
    """


class Transfers(NamedTuple):
    """What fetching blocks has cost.

    Attributes:
        bytes: Fetched from where the data is stored.
        blocks: How many were fetched.
        refetches: How many of those had been fetched before, and were evicted or damaged since.
        retries: Requests that were made again after a fault.
        waits: How often a read had to wait for its block.
        wait_seconds: For how long, in all.
    """

    bytes: int = 0
    blocks: int = 0
    refetches: int = 0
    retries: int = 0
    waits: int = 0
    wait_seconds: float = 0.0

    def plus(self, other: "Transfers") -> "Transfers":
        return Transfers(*map(operator.add, self, other))

    def minus(self, other: "Transfers") -> "Transfers":
        return Transfers(*map(operator.sub, self, other))


class Blocks(ABC):
    """How a source's rows lie in blocks. A source's `_stored_blocks()` gives one, or None.

    All columns of one dataset give the same object. Reading a row must work whether or not its
    block was expected.

    Attributes:
        counts: The rows in each block, which may be 0. Rows are numbered block after block.
        sizes: The bytes that each takes in the cache, or a fair guess. 0 if it is read in place.
            The order does not depend on them.
        stored_sizes: The bytes of each where it is stored, with all its columns. The order depends
            on them, so they follow from the files alone.
        digest: Of the files' relative names and sizes, and of `counts`. A state must match it, so
            it is the same for a copy of the data elsewhere, and in every release.
        cache: Equal for blocks that share a cache, such as its folder.
    """

    counts: Indices
    sizes: Indices
    stored_sizes: Indices
    digest: str
    cache: Hashable = None

    @abstractmethod
    def expect(self, numbers: Indices) -> None:
        """These blocks will soon be read on this machine, earliest first. Returns at once.

        Calls add up. Some of the blocks may be cached already, or on their way. A fault is not
        raised here, but by the read that needs the block.
        """

    @abstractmethod
    def check_room(self, needed: int) -> None:
        """Raise a ValueError that says what to do, unless the cache may hold `needed` bytes."""

    @abstractmethod
    def transfers(self) -> Transfers:
        """The running totals of this process, with what it has had fetched ahead.

        It is called for each batch, so it is cheap. The loader takes differences, and adds up its
        workers'.
        """

    def origins(self) -> list["Blocks"]:
        """The stored datasets whose blocks these are, each once."""
        return [self]


class _Derived(Blocks):
    """Blocks that stand for those of other datasets."""

    def __init__(self, sources: Iterable[Blocks]) -> None:
        self._origins = list({id(x): x for source in sources for x in source.origins()}.values())

    def origins(self) -> list[Blocks]:
        return self._origins

    def check_room(self, needed: int) -> None:
        check_room([(self, needed)])

    def transfers(self) -> Transfers:
        totals = (origin.transfers() for origin in self._origins)
        return Transfers(*map(sum, zip(*totals, strict=True)))


class Selected(_Derived):
    """The blocks of a view. Each is a stretch of its rows that lie in one block of the whole."""

    def __init__(self, whole: Blocks, rows: Indices) -> None:
        super().__init__([whole])
        homes = whole.counts.cumsum().searchsorted(rows, "right")
        firsts = np.flatnonzero(np.append(len(rows) > 0, homes[1:] != homes[:-1]))
        self._whole, self._numbers = whole, homes[firsts]
        self.counts = np.diff(firsts, append=len(rows))
        self.sizes = whole.sizes[self._numbers]
        self.stored_sizes = whole.stored_sizes[self._numbers]
        self.digest = _digest([whole.digest], self._numbers, self.counts)

    def expect(self, numbers: Indices) -> None:
        self._whole.expect(self._numbers[numbers])


class Chained(_Derived):
    """The blocks of datasets end to end. One that has none counts as a block that is in place.

    Attributes:
        parts: Each dataset's own.
        starts: The number of each dataset's first block.
    """

    def __init__(self, parts: Sequence[Blocks | None], lengths: Sequence[int]) -> None:
        super().__init__(filter(None, parts))
        columns = [
            (part.counts, part.sizes, part.stored_sizes) if part else ([length], [0], [0])
            for part, length in zip(parts, lengths, strict=True)
        ]
        self.counts, self.sizes, self.stored_sizes = np.concatenate(columns, 1, dtype=np.int64)
        self.parts, self.starts = parts, np.cumsum([0, *(len(x[0]) for x in columns)])
        self.digest = _digest([part.digest if part else "" for part in parts], self.counts)

    def expect(self, numbers: Indices) -> None:
        owners = self.starts.searchsorted(numbers, "right") - 1
        for owner in dict.fromkeys(owners.tolist()):
            if part := self.parts[owner]:
                part.expect(numbers[owners == owner] - self.starts[owner])


class Aligned(_Derived):
    """Datasets side by side, row for row. The blocks are those of the largest, which costs most."""

    def __init__(self, parts: Sequence[Blocks]) -> None:
        super().__init__(parts)
        *others, lead = sorted(parts, key=lambda part: (part.stored_sizes.sum(), part.digest))
        self._lead, self._others = lead, [(part, part.counts.cumsum()) for part in others]
        self.counts, self.stored_sizes = lead.counts, lead.stored_sizes
        self._ends = self.counts.cumsum()
        row_size = sum(int(part.sizes.sum()) for part in others) / max(self.counts.sum(), 1)
        self.sizes = lead.sizes + np.ceil(self.counts * row_size).astype(np.int64)
        self.digest = _digest(sorted(part.digest for part in parts))

    def expect(self, numbers: Indices) -> None:
        self._lead.expect(numbers)
        stops = self._ends[numbers]
        for part, ends in self._others:
            firsts, lasts = ends.searchsorted([stops - self.counts[numbers], stops - 1], "right")
            own = dict.fromkeys(chain.from_iterable(map(range, firsts, lasts + 1)))
            part.expect(np.array([number for number in own if part.counts[number]], np.int64))


def aligned(parts: Iterable[Blocks | None]) -> Blocks | None:
    distinct = {(part.digest, *part.origins()): part for part in parts if part}
    return (
        Aligned([*distinct.values()]) if len(distinct) > 1 else next(iter(distinct.values()), None)
    )


def selected(whole: Blocks | None, rows: Indices | None) -> Blocks | None:
    return whole if whole is None or rows is None else Selected(whole, rows)


def chained(parts: Sequence[Blocks | None], datasets: Iterable[Sized]) -> Chained | None:
    return Chained(parts, [*map(len, datasets)]) if any(parts) else None


def check_room(needs: Iterable[tuple[Blocks, float]]) -> None:
    """Raise unless each cache has room for these bytes of all the datasets that share it."""
    by_origin: dict[Blocks, float] = {}
    for blocks, needed in needs:
        totals = {origin: int(origin.sizes.sum()) for origin in blocks.origins()}
        for origin, total in totals.items():
            share = needed * total / (sum(totals.values()) or 1)
            by_origin[origin] = min(by_origin.get(origin, 0) + share, total)
    by_cache = Counter[Hashable]()
    for origin, needed in by_origin.items():
        by_cache[origin.cache] += round(needed)
    for origin, needed in by_origin.items():
        if needed:
            origin.check_room(by_cache[origin.cache])


def _digest(digests: list[str], *arrays: Indices) -> str:
    running = hashlib.sha256("/".join(digests).encode())
    for array in arrays:
        running.update(array.astype("<i8").tobytes())
    return running.hexdigest()[:32]
