"""Documents packed into rows of one length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from batchline.errors import warn, whole_number
from batchline.kernels import Indices, Store, best_fit, checked_rows
from batchline.labels import label_codes
from batchline.sources.base import Source, Work
from batchline.sources.buffer import Buffer
from batchline.sources.ragged import Ragged
from batchline.sources.series import IGNORED, as_ids, fill_spans, steps_of
from batchline.tensors import is_tensor

_SCAN_TOKENS = 1 << 20


class Packs(NamedTuple):
    """A batch of packed rows. Each field is int64, of shape (batch, length).

    Attributes:
        values: The tokens, then padding.
        targets: Each token's successor in its document, or that successor's label. -100 at a
            document's end and on padding.
        positions: Counts from 0 in each segment. 0 on padding.
        segments: Counts the documents of a row from 1. 0 on padding.
    """

    values: Any
    targets: Any
    positions: Any
    segments: Any

    def to(self, device: Any, *, non_blocking: bool = False) -> "Packs":
        """The same tensors on `device`."""
        if not is_tensor(self.values):
            raise TypeError("Packs.to needs tensors: use batchline.torch.DataLoader to get them")
        return Packs(*(field.to(device, non_blocking=non_blocking) for field in self))


class Packed(Source):
    """Documents laid end to end in rows of `length` tokens, batched as `Packs`.

    Every token is delivered exactly once. Only the plan is made here: tokens stay where they are.

    Args:
        documents: A `Ragged`, a list of lists of ids, or one flat array, which may be mapped.
        length: Tokens in a row.
        labels: In the form of `documents`, and not shifted: for each token its own id, or -100 if
            predicting it should add no loss. `targets` are then taken from these.
        split: True keeps the order, and continues a document in the next row, so only the last row
            is padded. False keeps documents whole, and packs them by best fit, longest first.
        pad_value: What fills the rest of a row's `values`.
        end_token: For a flat array: the id that closes each document, which takes one pass over
            the array to find. Without it the array is one document.

    Examples:
        >>> packs = Packed([[1, 2, 3], [4, 5, 6]], 4).take([0, 1])
        >>> packs.values.tolist(), packs.targets.tolist()
        ([[1, 2, 3, 4], [5, 6, 0, 0]], [[2, 3, -100, 5], [6, -100, -100, -100]])
        >>> packs.positions.tolist(), packs.segments.tolist()
        ([[0, 1, 2, 0], [0, 1, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])

    It packs once: `len()` is fixed, and a loader shuffles rows, not the documents within them.
    """

    _labels: tuple[Buffer, Indices] | None = None  # with each document's start

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        labels: Any = None,
        split: bool = True,
        pad_value: int = 0,
        end_token: int | None = None,
    ) -> None:
        self.length = whole_number("length", length)
        self.pad_value = whole_number("pad_value", pad_value, minimum=-(1 << 63))
        self._tokens, starts, sizes = _documents("documents", documents, end_token)
        if not split and (sizes > length).any():
            number = int((sizes > length).argmax())
            raise ValueError(
                f"document {number} has {sizes[number]:,} tokens, too many for length={length}. "
                f"Use split=True, or cut documents short with Ragged(..., max_length={length})."
            )
        kept = np.flatnonzero(sizes)
        # Think of the rows as one long line. Each document lies there from its begin to its end.
        if split:
            self._ends = np.cumsum(sizes[kept], dtype=np.int64)
        else:
            order, self._ends = _fitted(sizes[kept], self.length)
            kept = kept[order]
        self._starts, self._begins = starts[kept], self._ends - sizes[kept]
        if labels is not None:
            ids, places = _labels_for(labels, starts, sizes, is_flat=end_token is not None)
            self._labels = ids, places[kept]
        self._size = -(-int(self._ends.max(initial=0)) // self.length)

    def __len__(self) -> int:
        return self._size

    @property
    def padding_share(self) -> float:
        """The part of all rows that is padding, from 0 to 1."""
        room = self._size * self.length
        return 1 - int((self._ends - self._begins).sum()) / room if room else 0.0

    def take(self, indices: Indices) -> Packs:
        lefts = checked_rows(indices, self._size) * self.length
        firsts = self._ends.searchsorted(lefts, "right")
        counts = self._begins.searchsorted(lefts + self.length) - firsts

        # From here on, arrays have one entry for each piece of a document in the batch.
        rows = np.repeat(np.arange(len(lefts)), counts)
        ranks = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        documents, left = firsts[rows] + ranks, lefts[rows]
        begins, ends = self._begins[documents], self._ends[documents]
        cut = np.maximum(left - begins, 0)
        sizes = np.minimum(ends, left + self.length) - begins - cut
        starts = self._starts[documents] + cut
        places = rows * self.length + begins + cut - left
        finished = ends <= left + self.length

        shape, tokens = (len(lefts), self.length), self._tokens.store
        values = fill_spans(tokens, starts, sizes, places, shape, self.pad_value)
        labels, label_starts = self._labels or (self._tokens, self._starts)
        successors = label_starts[documents] + cut + 1
        targets = fill_spans(labels.store, successors, sizes - finished, places, shape, IGNORED)
        ramp = Store([np.arange(self.length, dtype=np.int64)])
        positions = fill_spans(ramp, np.zeros_like(starts), sizes, places, shape, 0)
        numbers = Store([np.repeat(ranks + 1, sizes)])
        segments = fill_spans(numbers, np.cumsum(sizes) - sizes, sizes, places, shape, 0)
        return Packs(*map(self._tokens.finish, (values, targets, positions, segments)))

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} of {len(self):,} rows of {self.length}, "
            f"{self.padding_share:.2%} padding>"
        )

    def _row_settings(self) -> list[str]:
        return [f"Packed(length={self.length})"]

    def _work(self) -> Work:
        return Work.GATHER


def _documents(name: str, documents: Any, end_token: int | None) -> tuple[Buffer, Indices, Indices]:
    """The tokens, with each document's start and size."""
    if hasattr(documents, "to_pylist"):  # from Arrow, whose items are boxed
        documents = np.asarray(documents)
    if _is_nested(documents):
        documents = Ragged(documents)
    tokens = as_ids(name, steps_of(name, documents))
    if isinstance(documents, Ragged):
        if end_token is not None:
            raise ValueError("end_token divides one flat array, but these are documents already")
        return tokens, *documents._spans(np.arange(len(documents)))
    bounds = [np.zeros(1, np.int64)]
    if end_token is not None:
        end_token = whole_number("end_token", end_token, minimum=0)
        for start in range(0, len(tokens), _SCAN_TOKENS):
            block = tokens.store.windows([start], min(_SCAN_TOKENS, len(tokens) - start))
            bounds.append(np.flatnonzero(block == end_token) + start + 1)
        if len(tokens) and sum(map(len, bounds)) == 1:
            warn(
                f"end_token={end_token} is not among the tokens, so they make one document. Check "
                "the id, and the dtype with which the file was mapped."
            )
    offsets = np.concatenate([*bounds, [len(tokens)]])
    return tokens, offsets[:-1], np.diff(offsets)


def _labels_for(
    labels: Any, starts: Indices, sizes: Indices, is_flat: bool
) -> tuple[Buffer, Indices]:
    """The labels of documents with these starts and sizes, and where each one's begin."""
    ids, places, counts = _documents("labels", labels, None)
    if is_flat and len(counts) == 1:  # they are divided where the tokens are
        if counts[0] != sizes.sum():
            raise ValueError(f"there are {sizes.sum():,} tokens, but {counts[0]:,} labels")
        return ids, places[0] + starts
    if len(counts) != len(sizes):
        raise ValueError(
            f"there are {len(sizes):,} documents, but labels for {len(counts):,}. Give labels in "
            "the form of the documents."
        )
    if (counts != sizes).any():
        number = int((counts != sizes).argmax())
        raise ValueError(
            f"document {number} has {sizes[number]:,} tokens, but {counts[number]:,} labels. Give "
            "each token a label, -100 for no loss, and both columns the same max_length."
        )
    return ids, places


def _is_nested(documents: Any) -> bool:
    if isinstance(documents, Source | str | bytes):
        return False
    if isinstance(documents, Sequence):
        return len(documents) == 0 or np.ndim(documents[0]) > 0
    if hasattr(documents, "ndim"):
        return bool(documents.ndim > 1 or documents.dtype == object)
    return hasattr(documents, "__iter__")


def _fitted(sizes: Indices, length: int) -> tuple[Indices, Indices]:
    """The documents in the order in which best fit lays them out, and where each then ends."""
    longest_first = np.argsort(-sizes, kind="stable")
    bins = np.empty_like(sizes)
    bins[longest_first] = best_fit(sizes[longest_first], length)
    rows = label_codes("rows", bins)  # by first document, or an epoch would go from long to short
    order = np.argsort(rows, kind="stable")
    filled = np.bincount(rows, sizes).astype(np.int64)
    padding_before = np.cumsum(length - filled) - (length - filled)
    return order, np.cumsum(sizes[order]) + padding_before[rows[order]]
