"""Columns of text or bytes, and of Python values that are stored as bytes."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.kernels import Array, Indices, Sequences
from batchline.sources.base import Column, Work
from batchline.sources.buffer import Buffer
from batchline.sources.mapped import by_reference


class Strings(Column):
    """Strings in flat buffers, batched as a list.

    No Python object is kept for a row, so a forked worker that reads them copies no memory.
    `offsets` has one array for each chunk of `text`. Rows where `present` is false read as None.
    """

    def __init__(
        self,
        text: Buffer,
        offsets: list[Array],
        binary: bool = False,
        present: Column | None = None,
    ) -> None:
        self.text, self.offsets, self.binary, self.present = text, offsets, binary, present
        self._sequences = Sequences(text.store, offsets)

    @classmethod
    def from_list(cls, items: Sequence[Any], present: Column | None = None) -> "Strings":
        """A column of `items`, which are all `str` or all `bytes`."""
        binary = len(items) > 0 and isinstance(items[0], bytes)
        encoded = items if binary else [item.encode("utf-8", "surrogatepass") for item in items]
        offsets = np.zeros(len(items) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, encoded), np.int64, len(items)), out=offsets[1:])
        return cls(Buffer([np.frombuffer(b"".join(encoded), np.uint8)]), [offsets], binary, present)

    def __len__(self) -> int:
        return len(self._sequences)

    def take(self, indices: Indices) -> list[Any]:
        batch = self._sequences.strings(indices, not self.binary)
        if self.present is not None:
            for row in np.flatnonzero(~self.present.take(indices)):
                batch[row] = None
        return batch

    def _work(self) -> Work:
        return Work.GATHER

    def __reduce__(self) -> tuple[Any, ...]:
        return Strings, (self.text, by_reference(self.offsets), self.binary, self.present)


class Pickled(Column):
    """Python values, such as lists of words. Each batch is a list of fresh copies."""

    def __init__(self, stored: Strings) -> None:
        self._stored = stored

    @classmethod
    def from_list(cls, items: Sequence[Any]) -> "Pickled":
        return cls(Strings.from_list([pickle.dumps(_plain(item)) for item in items]))

    def __len__(self) -> int:
        return len(self._stored)

    def take(self, indices: Indices) -> list[Any]:
        return list(map(pickle.loads, self._stored.take(indices)))

    def _work(self) -> Work:
        return Work.GATHER


def _plain(item: Any) -> Any:
    """pandas and pyarrow hand over a row's words as an array."""
    return item.tolist() if isinstance(item, np.ndarray) and item.dtype.kind in "OUST" else item
