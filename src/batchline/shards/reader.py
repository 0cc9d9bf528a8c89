"""One process's reading of some shards: which blocks it has open, and which it has asked for."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import numpy as np

from batchline.blocks import StorageError, Transfers
from batchline.kernels import Gather, Indices, checked_rows
from batchline.ranks import ranks_here
from batchline.shards.layout import Layout
from batchline.shards.leaves import Leaf, nested
from batchline.sources.base import Source, gather_of
from batchline.sources.table import Table
from batchline.storage.jobs import Jobs

MAX_OPEN = 1024
"""Data with no more blocks than this stays open, if the cache holds it with ease."""
RECENT_ROWS = 1024
_CLOSED = 1 << 62
_TRIES = 4
_NO_ROWS = np.empty(0, np.int64)


class TooWide(Exception):
    """Some `rows` lie in more blocks than the cache holds. Those of each of `turns` do not."""

    def __init__(self, rows: Indices, turns: Indices) -> None:
        self.rows, self.turns = rows, turns


class Window:
    """Some open blocks, as one table. It never changes, so threads may share it."""

    def __init__(self, layout: Layout, blocks: dict[int, list[list[Any]]]) -> None:
        self.blocks = dict(sorted(blocks.items()))
        self._leaves: list[Leaf] = layout.leaves
        self._columns: dict[int, Source] = {}
        numbers = np.fromiter(self.blocks, np.int64, len(blocks))
        counts, stops = layout.counts[numbers], layout.ends[numbers]
        self.is_whole = len(blocks) == len(layout.counts)
        # Even stretches lie between open blocks, and send their rows far out of range.
        self._edges = np.column_stack([stops - counts, stops]).ravel()
        self._shifts = np.full(len(self._edges) + 1, _CLOSED)
        self._shifts[0] = -_CLOSED  # so that no negative number is sent into range
        self._shifts[1::2] = counts.cumsum() - stops

    def places(self, rows: Indices) -> Indices:
        """Where these rows are in the table. One that is not here is far outside it."""
        places: Indices = self._shifts.take(self._edges.searchsorted(rows, "right"))
        places += rows
        return places

    def column(self, leaf: int) -> Source:
        if leaf not in self._columns:
            parts = [part for block in self.blocks.values() for part in block[leaf]]
            self._columns[leaf] = self._leaves[leaf].join(parts)
        return self._columns[leaf]

    @cached_property
    def table(self) -> Table:
        return Table(nested(self._leaves, self.column))

    @cached_property
    def gather(self) -> Gather | None:
        return gather_of(self.table, tensors=False)


class Reader:
    """Opens the blocks that rows lie in, and closes those that have not been read for a while."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._jobs, self._opening = layout, Jobs(), threading.Lock()
        self._window = Window(layout, {})
        self._recent = deque[Indices](maxlen=RECENT_ROWS)
        self._rows_until_closing = 0
        self._expected: dict[int, None] = {}
        self._unread: set[int] = set()
        self._tally = _Tally(len(layout.counts))
        self._failure: tuple[int, float, StorageError] | None = None
        self._room = layout.cache.capacity() * 2 // 3 // ranks_here()  # for what is mapped
        few = len(layout.counts) <= MAX_OPEN and layout.sizes.sum() <= self._room
        self._kept: dict[int, Any] | None = {} if few else None
        weakref.finalize(self, self._jobs.cancel)

    @property
    def transfers(self) -> Transfers:
        return self._tally.total

    def take(self, indices: Any, leaf: int | None = None) -> Any:
        """The batch of one column, or of all. May raise `TooWide`."""
        window = self._window
        if window.blocks and type(indices) is np.ndarray and indices.dtype == np.int64:
            try:
                return self._take(window, indices, leaf)
            except IndexError:
                pass
        rows = checked_rows(indices, self._layout.rows)
        if not len(rows):  # needs no block, so that sources can be compared before any is fetched
            leaves = self._layout.leaves
            if leaf is not None:
                return leaves[leaf].empty().take(rows)
            return Table(nested(leaves, lambda number: leaves[number].empty())).take(rows)
        del window  # so that its finished blocks close before others open
        numbers, homes = np.unique(self._layout.blocks_of(rows), return_inverse=True)
        sizes = self._layout.sizes[numbers]
        if len(numbers) > 1 and sizes.sum() > self._room:
            turns = np.unique(sizes.cumsum() // (self._room // 2 + 1), return_inverse=True)[1]
            if turns[-1]:
                raise TooWide(rows, turns[homes])
        return self._take(self._open(rows), rows, leaf)

    def row(self, index: int, leaf: int) -> Any:
        rows, window = checked_rows([index], self._layout.rows), self._window
        if not 0 <= window.places(rows)[0] < _CLOSED:
            del window
            window = self._open(rows)
        self._note(rows)
        return window.column(leaf)[window.places(rows)[0]]

    def expect(self, numbers: Indices) -> None:
        layout, ahead = self._layout, numbers.tolist()
        self._expected.update(dict.fromkeys(ahead))
        while len(self._expected) > MAX_OPEN:  # it may be workers that read them
            del self._expected[next(iter(self._expected))]
        if not layout.is_in_place:
            for number in ahead:
                if number not in (self._kept or self._window.blocks):
                    self._fetch_ahead(number)

    def _fetch_ahead(self, number: int) -> None:
        fetch = self._layout.fetch(number)
        if fetch.cache.has(fetch.name):  # quicker to see here than to start a thread
            self._tally.was_cached[number] = True
        else:
            self._submit(number, urgent=False)

    def _take(self, window: Window, rows: Indices, leaf: int | None) -> Any:
        if not window.is_whole:
            self._note(rows)
            rows = window.places(rows)
        if leaf is not None:
            return window.column(leaf).take(rows)
        batch = window.gather and window.gather.take(rows)
        return window.table.take(rows) if batch is None else batch

    def _note(self, rows: Indices) -> None:
        """Finished blocks close, so that their disk can be freed: soon after others have opened."""
        self._recent.append(rows if len(rows) <= RECENT_ROWS else rows[-RECENT_ROWS:].copy())
        self._rows_until_closing -= len(rows)
        is_due = self._rows_until_closing < 0 or len(self._recent) == RECENT_ROWS
        if is_due and self._kept is None and self._opening.acquire(blocking=False):
            try:
                self._close_all_but(())
                held = self._layout.counts[[*self._window.blocks]].sum()
                self._rows_until_closing = max(self._telling_rows(), int(held) // 8)
            finally:
                self._opening.release()

    def _open(self, rows: Indices) -> Window:
        """A window that has these rows."""
        layout = self._layout
        needed = dict.fromkeys(layout.blocks_of(rows).tolist())
        with self._opening:
            self._close_all_but(needed)
            known = self._kept or self._window.blocks
            opened: dict[int, Any] = {n: known.get(n) or layout.open(n) for n in needed}
            blocks = self._window.blocks | opened
            if absent := [number for number, block in blocks.items() if block is None]:
                blocks |= self._wait_for(absent)
            self._add_expected(blocks, known)
            if self._kept is not None:
                self._kept |= blocks
                blocks = self._kept if len(self._kept) == len(layout.counts) else blocks
            self._window = window = Window(layout, blocks)
            self._rows_until_closing = self._telling_rows()
        return window

    def _close_all_but(self, needed: Collection[int]) -> None:
        """If there is room, those stay too that were read lately, or have yet to be read."""
        before, layout = self._window.blocks, self._layout
        rows = np.concatenate([_NO_ROWS, *self._recent])
        self._recent = deque([rows[-RECENT_ROWS:]], RECENT_ROWS)
        homes, unread = layout.blocks_of(rows), np.fromiter(self._unread, np.int64)
        self._unread -= {*unread[np.isin(unread, homes)].tolist(), *needed}
        read = dict.fromkeys(homes[::-1][: self._telling_rows()].tolist())
        blocks = {number: before[number] for number in needed if number in before}
        room = self._room - int(layout.sizes[[*needed]].sum())
        for number in (*read, *self._unread):
            if number in before and number not in blocks:
                if (room := room - layout.sizes.item(number)) < 0:
                    break
                blocks[number] = before[number]
        self._unread &= blocks.keys()
        if len(blocks) < len(before):
            self._window = Window(layout, blocks)

    def _telling_rows(self) -> int:
        """So many rows touch every block still in use. The more are read, the rarer each is."""
        return min(8 * len(self._window.blocks.keys() - self._unread), RECENT_ROWS)

    def _add_expected(self, blocks: dict[int, Any], known: dict[int, Any]) -> None:
        """Joining the blocks takes longer than many batches, so do it for the next ones too."""
        layout = self._layout
        room = self._room * 3 // 4 - int(layout.sizes[[*blocks]].sum())  # other workers may lag
        for number in [*self._expected]:
            if number not in blocks:
                room -= layout.sizes.item(number)
                if room < 0 or len(self._unread) >= 128 or self._jobs.has(number):
                    break
                try:
                    block = known.get(number) or layout.open(number)
                except StorageError:  # the read that needs it will say so
                    block = None
                if block is not None:
                    blocks[number] = block
                    self._unread.add(number)
            self._expected.pop(number, None)

    def _wait_for(self, numbers: list[int]) -> dict[int, Any]:
        started, blocks = time.monotonic(), {}
        # The loader reads a failed batch once more, which should not take minutes again.
        if self._failure and self._failure[0] in numbers and started < self._failure[1]:
            raise self._failure[2]
        outcomes = {number: self._submit(number, urgent=True) for number in numbers}
        try:
            for number, outcome in outcomes.items():
                blocks[number] = self._opened(number, outcome)
        except StorageError as error:
            now = time.monotonic()
            self._failure = (number, now + 1, error) if now - started > 2 else None
            raise
        finally:
            self._tally.add(Transfers(waits=1, wait_seconds=time.monotonic() - started))
        return blocks

    def _opened(self, number: int, outcome: Future[None]) -> Any:
        for _ in range(_TRIES):
            outcome.result()
            if (block := self._layout.open(number)) is not None:
                return block
            outcome = self._submit(number, urgent=True)
        raise StorageError(
            f"a block of {self._layout.fetch(number).entry.url} was evicted {_TRIES} times before "
            f"it could be read. Raise cache_limit= for all who use {self._layout.cache.folder}, "
            "and see that its disk has that much room."
        )

    def _submit(self, number: int, urgent: bool) -> Future[None]:
        job: Callable[[], None] = partial(_fetch, self._layout, self._tally, number)
        return self._jobs.submit(number, job, self._layout.sizes.item(number), urgent)


class _Tally:
    def __init__(self, blocks: int) -> None:
        self.total, self._lock = Transfers(), threading.Lock()
        self.was_cached = np.zeros(blocks, bool)

    def add(self, more: Transfers) -> None:
        with self._lock:
            self.total = self.total.plus(more)


def _fetch(layout: Layout, tally: _Tally, number: int) -> None:
    fetch = layout.fetch(number)
    if not fetch.cache.has(fetch.name):
        cost = fetch.store.run(fetch.run, background=True)
        tally.add(cost._replace(refetches=cost.blocks * int(tally.was_cached[number])))
    tally.was_cached[number] = True
