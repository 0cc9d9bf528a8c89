"""A stored file as one that pyarrow can read, which fetches only what is asked of it."""

import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from batchline.blocks import StorageError
from batchline.storage.stores import Entry, LocalStore, Store

GAP_BYTES = 64 << 10
"""Ranges that are this near each other are fetched as one."""


class RangedFile(io.RawIOBase):
    """It counts the bytes that it has `fetched`, and its `retries`.

    With `in_place`, a local file is mapped instead.
    """

    def __init__(self, store: Store, entry: Entry, in_place: bool = False) -> None:
        self.entry, self.url, self.size = entry, entry.url, entry.size
        self.fetched = self.retries = 0
        self.ahead = 0
        """The least to fetch at a time, for going through the file from its start."""
        self._store, self._position = store, 0
        self._held: list[tuple[int, Any]] = []
        if in_place and isinstance(store, LocalStore):
            self._held = [(0, pa.py_buffer(store.map(entry)))]

    def range(self, start: int, stop: int) -> Any:
        """These bytes as an Arrow buffer, or as many of them as the file has."""
        if start >= (stop := min(stop, self.size)):
            return pa.py_buffer(b"")
        for first, data in self._held:
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        if not self.ahead:
            return self._fetch(start, stop)
        first, data = self._held[0] if self._held else (start, pa.py_buffer(b""))
        kept = data[start - first :] if first <= start < first + len(data) else b""
        data = self._fetch(start + len(kept), min(max(stop, start + self.ahead), self.size))
        self._held = [(start, pa.py_buffer(b"".join([kept, data])) if len(kept) else data)]
        return self.range(start, stop)

    def hold(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch what is about to be read, in as few requests as make sense."""
        joined: list[list[int]] = []
        for start, stop in sorted(ranges):
            if joined and start - joined[-1][1] <= GAP_BYTES:
                joined[-1][1] = max(stop, joined[-1][1])
            else:
                joined.append([start, stop])
        self._held += [(start, self.range(start, stop)) for start, stop in joined]

    def _fetch(self, start: int, stop: int) -> Any:
        if start < 0:
            raise ValueError(f"it points to byte {start}")
        data = pa.py_buffer(self._store.read(self.entry, start, stop, self._count_retry))
        self.fetched += len(data)
        if len(data) != stop - start:
            raise StorageError(
                f"{self.url} gave {len(data):,} bytes where {stop - start:,} were asked for. "
                "Check that it is whole, and that its server answers range requests."
            )
        return data

    def _count_retry(self) -> None:
        self.retries += 1

    def read(self, size: int = -1) -> Any:
        data = self.range(self._position, self.size if size < 0 else self._position + size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
