"""Sources end to end, for `concat` and `ConcatDataset`."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import numpy as np

from batchline.blocks import Blocks, chained
from batchline.kernels import Indices, checked_rows
from batchline.seeding import context_for, row_contexts
from batchline.sources.base import Column, ColumnView, Source, View, Work, as_original, reads_like
from batchline.sources.buffer import Buffer
from batchline.sources.composed import Declined, Picked, Stacked
from batchline.sources.dense import Dense
from batchline.sources.layout import Layout, Path, Taken
from batchline.sources.merging import merge
from batchline.sources.ragged import Ragged
from batchline.sources.strings import Strings
from batchline.sources.table import Table, as_column
from batchline.structure import rebuild


def concat(sources: Iterable[Any]) -> Any:
    """The rows of `sources`, one after another. Nothing is copied. Tables give a `Table`.

    The sources must agree in their columns, and in each column's dtype, shape and padding.

    Examples:
        >>> concat([Table({"word": ["a", "b"]}), Table({"word": ["c"]})])["word"].tolist()
        ['a', 'b', 'c']
    """
    if isinstance(sources, Source | dict):
        raise TypeError("concat takes a list of sources, as in concat([first, second])")
    parts = [as_column(source) for source in sources]
    if not parts:
        raise ValueError("concat needs at least one source")
    parts = [part for part in parts if len(part)] or parts[:1]  # no rows, so any dtype
    tried = [_trial(part) for part in parts if len(part) and part._work() is Work.GATHER]
    if tried:  # fail now, and not in the first batch that draws on two
        merge(tried, np.arange(sum(len(piece.indices) for piece in tried)))
    if all(isinstance(part, Table) and reads_like(part, Table) for part in parts):
        return _joined_tables(parts)  # type: ignore[arg-type]
    return join(parts)


def _trial(part: Source) -> Taken:
    """Its first row, or none where that would have to be fetched."""
    return Taken(part, np.zeros(1 if part._stored_blocks() is None else 0, np.int64))


def _joined_tables(tables: Sequence[Table]) -> Table:
    first = tables[0]
    for number, table in enumerate(tables):
        if set(table.column_names) != set(first.column_names):
            raise TypeError(
                f"the sources differ: table {number} has the columns {table.column_names}, but the "
                f"first has {first.column_names}. Make them alike with drop and with_columns."
            )
    columns = {name: join([t._column(name) for t in tables]) for name in first.column_names}
    return Table(columns if first._form is None else rebuild(first._form, [*columns.values()]))


def join(parts: Sequence[Source], singly: bool = False) -> Source:
    """The rows of `parts`, in turn. Where they are alike, a column still takes one gather."""
    if len(parts) == 1:
        return parts[0]
    try:
        bases, selections = zip(*map(_without_views, parts), strict=True)
    except (IndexError, TypeError) as error:
        raise Declined(f"a Subset's indices are not all row numbers: {error}") from None
    whole = _fused(bases, singly)
    if whole is None:
        are_columns = all(isinstance(part, Column) for part in parts)
        return (MergedColumn if are_columns else Merged)(parts, singly)
    if all(rows is None for rows in selections):
        return whole
    sizes = [_stored_size(base) for base in bases]
    rows = [
        start + (np.arange(size, dtype=np.int64) if rows is None else rows)
        for start, size, rows in zip(accumulate([0, *sizes[:-1]]), sizes, selections, strict=True)
    ]
    joined: Source = as_original(whole.select(np.concatenate(rows)))
    return joined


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


def _fused(bases: Sequence[Any], singly: bool) -> Source | None:
    """One source over the stored rows of all `bases`, if they are of one kind."""
    first = bases[0]
    if any(_kind(base) != _kind(first) for base in bases):
        return None
    if type(first) is Dense:
        return Dense(_chained([base.buffer for base in bases]))
    if type(first) is Strings and all(base.present is None for base in bases):
        offsets = [offsets for base in bases for offsets in base.offsets]
        return Strings(_chained([base.text for base in bases]), offsets, first.binary)
    if type(first) is Ragged:
        return Ragged._from_chunks(
            _chained([base._values for base in bases]),
            [offsets for base in bases for offsets in base._offsets],
            max_length=first._limit,
            **first._layout(()),
        )
    if type(first) is Table:
        columns = {name: join([b._columns[name] for b in bases], singly) for name in first._columns}
        return Table(columns if first._form is None else rebuild(first._form, [*columns.values()]))
    if type(first) is Stacked and all(len(set(map(len, b.columns.values()))) == 1 for b in bases):
        columns = {name: join([b.columns[name] for b in bases], singly) for name in first.columns}
        return Stacked(columns, first.container)
    return None


def _kind(source: Any) -> tuple[Any, ...]:
    """Equal for sources that can be fused."""
    if type(source) is Dense:
        return Dense, _storage(source.buffer)
    if type(source) is Strings:
        return Strings, source.binary
    if type(source) is Ragged:
        return Ragged, _storage(source._values), source._limit, repr(source._layout(()))
    if type(source) is Table:
        return Table, type(source._form), set(source._columns)
    if type(source) is Stacked:
        return Stacked, source.container, list(source.columns)
    return ()


def _storage(buffer: Buffer) -> tuple[Any, ...]:
    return buffer.chunks[0].dtype, buffer.dtype, buffer.tensor_dtype, buffer.row_shape


def _chained(buffers: list[Buffer]) -> Buffer:
    chunks = [chunk for buffer in buffers for chunk in buffer.chunks]
    return Buffer(chunks, buffers[0].dtype, buffers[0].tensor_dtype)


class Merged(Source):
    """Unlike sources end to end: each gives its own rows, and the pieces are put in order.

    With `singly`, parts that may draw random numbers are asked for one row at a time, in the
    batch's order, as torch would ask them.
    """

    def __init__(self, parts: Sequence[Source], singly: bool = False) -> None:
        self._parts, self._singly = parts, singly
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> Any:
        rows = checked_rows(indices, len(self))
        if not len(rows):
            return self._parts[0].take(rows)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        rows = rows - self._starts[owners]
        contexts = None if self._work() is Work.GATHER else row_contexts(len(rows))
        singly = contexts is not None and self._singly
        keys = np.arange(len(rows)) if singly else owners
        order = np.argsort(keys, kind="stable")
        pieces = []
        for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            own = [contexts[place] for place in places] if contexts else []
            with nullcontext() if not own else own[0] if singly else context_for(own):
                pieces.append(Taken(self._parts[owners[places[0]]], rows[places]))
        return merge(pieces, np.argsort(order))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):  # a column, if the parts have columns
            return join([part[index] for part in self._parts])
        return super().__getitem__(index)

    @property
    def lengths(self) -> Indices:
        """The length of each row, if the parts have `lengths`."""
        return np.concatenate([part.lengths for part in self._parts])  # type: ignore[attr-defined]

    def _work(self) -> Work:
        return max(part._work() for part in self._parts)

    def _layout(self, path: Path) -> Layout:
        first, *rest = (part._layout(path) for part in self._parts)
        return first if all(repr(layout) == repr(first) for layout in rest) else None

    def _stored_blocks(self) -> Blocks | None:
        return chained([part._stored_blocks() for part in self._parts], self._parts)

    def _series_numbers(self) -> Indices | None:
        found = [numbers for part in self._parts if (numbers := part._series_numbers()) is not None]
        if len(found) < len(self._parts):
            return None
        return np.concatenate([numbers * len(found) + part for part, numbers in enumerate(found)])

    def _overlap(self) -> int:
        return max(part._overlap() for part in self._parts)

    def _row_settings(self) -> list[str]:
        return [text for part in self._parts for text in part._row_settings()]

    def _check_loader(self, **settings: Any) -> None:
        for part in self._parts:
            part._check_loader(**settings)


class MergedColumn(Merged, Column):
    """Unlike columns end to end."""

    _work = Merged._work
