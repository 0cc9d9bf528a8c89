"""Sources end to end, for `ConcatDataset`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from batchline.kernels import Indices, checked_rows
from batchline.seeding import row_contexts
from batchline.sources.base import ColumnView, Source, View, Work
from batchline.sources.buffer import Buffer
from batchline.sources.composed import Declined, Picked, Stacked
from batchline.sources.dense import Dense
from batchline.sources.ragged import Ragged
from batchline.sources.table import Table
from batchline.structure import Padded, children, is_text, rebuild
from batchline.tensors import is_tensor, loaded_torch


def join(parts: Sequence[Source]) -> Source:
    """The rows of `parts`, in turn. Where they are alike, a column still takes one gather."""
    if len(parts) == 1:
        return parts[0]
    try:
        bases, selections = zip(*map(_without_views, parts), strict=True)
    except (IndexError, TypeError) as error:
        raise Declined(f"a Subset's indices are not all row numbers: {error}") from None
    whole = _fused(bases)
    if whole is None:
        return Merged(parts)
    if all(rows is None for rows in selections):
        return whole
    sizes = [_stored_size(base) for base in bases]
    rows = [
        start + (np.arange(size, dtype=np.int64) if rows is None else rows)
        for start, size, rows in zip(accumulate([0, *sizes[:-1]]), sizes, selections, strict=True)
    ]
    return View(whole, np.concatenate(rows))


def _without_views(source: Any) -> tuple[Any, Indices | None]:
    """What is under a stack of views, and which of its stored rows they select."""
    if type(source) is Picked:
        below, rows = source.source, source.rows(np.arange(len(source)))
    elif type(source) in (View, ColumnView):
        below, rows = source._source, source._rows
    else:
        return source, source._rows if type(source) in (Table, Ragged) else None
    base, inner = _without_views(below)
    rows = checked_rows(rows, len(below))
    return base, rows if inner is None else inner[rows]


def _stored_size(base: Any) -> int:
    if type(base) is Table:
        return len(next(iter(base._columns.values())))
    return len(base._sequences if type(base) is Ragged else base)


def _fused(bases: Sequence[Any]) -> Source | None:
    """One source over the stored rows of all `bases`, if they are of one kind."""
    first = bases[0]
    if any(_kind(base) != _kind(first) for base in bases):
        return None
    if type(first) is Dense:
        return Dense(_chained([base.buffer for base in bases]))
    if type(first) is Ragged:
        whole = Ragged._from_chunks(
            _chained([base._values for base in bases]),
            [offsets for base in bases for offsets in base._offsets],
        )
        whole._fill, whole._limit, whole._left = first._fill, first._limit, first._left
        return whole
    if type(first) is Table:
        columns = {name: join([base._columns[name] for base in bases]) for name in first._columns}
        return Table(columns if first._form is None else rebuild(first._form, [*columns.values()]))
    if type(first) is Stacked and all(len(set(map(len, b.columns.values()))) == 1 for b in bases):
        columns = {name: join([base.columns[name] for base in bases]) for name in first.columns}
        return Stacked(columns, first.container)
    return None


def _kind(source: Any) -> tuple[Any, ...]:
    """Equal for sources that can be fused."""
    if type(source) is Dense:
        return Dense, _layout(source.buffer)
    if type(source) is Ragged:
        return Ragged, _layout(source._values), source._fill, source._limit, source._left
    if type(source) is Table:
        return Table, type(source._form), set(source._columns)
    if type(source) is Stacked:
        return Stacked, source.container, list(source.columns)
    return ()


def _layout(buffer: Buffer) -> tuple[Any, ...]:
    return buffer.chunks[0].dtype, buffer.dtype, buffer.tensor_dtype, buffer.row_shape


def _chained(buffers: list[Buffer]) -> Buffer:
    chunks = [chunk for buffer in buffers for chunk in buffer.chunks]
    return Buffer(chunks, buffers[0].dtype, buffers[0].tensor_dtype)


class Merged(Source):
    """Unlike sources end to end: each gives its own rows, and the pieces are put in order."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> Any:
        rows = checked_rows(indices, len(self))
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        rows = rows - self._starts[owners]
        if self._work() is not Work.GATHER:  # each row's randomness is keyed by its own position
            return self._take_singly(owners, rows)
        pieces = [self._parts[part].take(rows[owners == part]) for part in np.unique(owners)]
        return _merge(pieces, np.argsort(np.argsort(owners, kind="stable")))

    def _take_singly(self, owners: Indices, rows: Indices) -> Any:
        pieces = []
        for number, context in enumerate(row_contexts(len(rows))):
            with context:
                pieces.append(self._parts[owners[number]].take(rows[number : number + 1]))
        return _merge(pieces, np.arange(len(rows)))

    def _work(self) -> Work:
        return max(part._work() for part in self._parts)


def _merge(pieces: list[Any], order: Indices) -> Any:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if isinstance(first, Padded) or any(_form(piece) != _form(first) for piece in pieces):
        raise TypeError(
            "the parts of this ConcatDataset differ in their fields, dtypes, shapes or padding. "
            "Make them alike, or pass a collate_fn."
        )
    if is_tensor(first):
        return loaded_torch().cat(pieces)[order]
    if isinstance(first, np.ndarray):
        return np.concatenate(pieces)[order]
    if is_text(list(first) if type(first) is tuple else first):
        texts = [text for piece in pieces for text in piece]
        return type(first)(texts[row] for row in order)
    fields = zip(*(children(piece) or () for piece in pieces), strict=True)
    return rebuild(first, [_merge(list(field), order) for field in fields])


def _form(piece: Any) -> tuple[Any, ...]:
    if hasattr(piece, "dtype"):
        return piece.dtype, piece.shape[1:], piece.device
    return type(piece), list(piece) if hasattr(piece, "keys") else None
