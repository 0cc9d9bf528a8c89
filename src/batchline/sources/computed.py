"""Running the user's functions over a source: `map` and `filter`."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from batchline.blocks import Blocks
from batchline.errors import annotate
from batchline.kernels import Array, Indices, checked_rows
from batchline.ordering.laps import InOrder
from batchline.seeding import aside
from batchline.sources.base import Source, batch_source, blocks_in, not_comparable
from batchline.sources.composed import for_each_row
from batchline.sources.joined import join
from batchline.sources.layout import Holds, Layout, Path, Taken
from batchline.sources.results import Results, checked_ragged, size_of, stored, taken
from batchline.sources.table import Table
from batchline.structure import Padded, is_text, map_leaves

_PIECE_BYTES, PIECE_ROWS = 16 << 20, 1024
_LOOKED_AT = 256  # rows, for one that shows what a column of empty lists is made of
_BLOCKS_LOOKED_AT = 4  # where each has to be fetched

Piece = TypeVar("Piece")


class Mapped(Source):
    """What a function makes of another source, row for row."""

    __eq__, __hash__ = not_comparable, object.__hash__

    def __init__(self, source: Source, function: Any, rows: bool, ragged: Any) -> None:
        self._source, self._function, self._by_row = batch_source(source), function, rows
        self._whole = self._source  # where a view, too, looks for examples
        self._ragged = checked_ragged(ragged)
        self._layouts: dict[Path, Layout] = {}  # of the latest batch
        self._examples: dict[Path, Any] = {}
        _check_callable("map", function)

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: Indices) -> Any:
        rows = checked_rows(indices, len(self))
        if len(rows):
            return taken(self._columns(Taken(self._source, rows)), np.arange(len(rows)))
        first = checked_rows([0], len(self._whole))  # only a row shows the structure
        return taken(self._columns(Taken(self._source if len(self) else self._whole, first)), rows)

    def select(self, indices: Any) -> "Mapped":
        view = copy.copy(self)
        view._source = self._source.select(indices)
        return view

    def computed(self, rows: Indices) -> tuple[Source, int]:
        """These rows as a source in memory, without padding. And about how many bytes that took."""
        given = Taken(self._source, rows)
        size, columns = size_of(given.batch), self._columns(given)
        size += len(rows) * size_of(taken(columns, np.zeros(1, np.int64)))
        return stored(columns, self._layout), size

    def _columns(self, given: Taken, looks_around: bool = True) -> Any:
        """The batch's structure, with a source or a `Padded` in place of each column."""
        rows = given.indices
        example = self._example if looks_around else self._examples.get
        results = Results(len(rows), self._ragged, given, example)
        if self._by_row:
            columns = results.of_rows(for_each_row(self._function, given.rows(), rows))
        else:
            columns = results.of_batch(self._function(_with_texts(given.batch)))
        self._layouts.update(results.layouts)
        self._examples.update(results.examples)
        return columns

    def __getitem__(self, index: Any) -> Any:
        """A row by its number, or a column by its name, which is computed now and kept."""
        if not isinstance(index, str):
            return super().__getitem__(index)

        def piece(rows: Indices) -> tuple[Source, int]:
            table, size = self.computed(rows)
            if not isinstance(table, Table):
                raise KeyError(f"there is no column {index!r}: the function returns no dict")
            return table[index], size

        if not len(self):
            raise ValueError("a map of no rows has no columns")
        return join(list(in_pieces(self, piece)))

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f"<map of {name} over {self._source!r}>"

    def _example(self, path: Path) -> Any:
        if path not in self._examples:
            for row in _looked_at(self._whole):
                with aside(), suppress(Exception):  # a bad row raises in its own batch
                    self._columns(Taken(self._whole, row[None]), looks_around=False)
                if path in self._examples:
                    break
        return self._examples.setdefault(path, None)

    def _layout(self, path: Path) -> Layout:
        if path in self._layouts:
            return self._layouts[path]
        given = self._source._layout(path)  # all its batches may have been made by workers
        options = self._ragged.get(path[-1] if path else None) or {}
        return (given if isinstance(given, dict) else {}) | options or Holds.ROWS

    def _origin(self) -> Indices | None:
        return self._source._origin()

    def _overlap(self) -> int:
        return self._source._overlap()

    def _series_numbers(self) -> Indices | None:
        return self._source._series_numbers()

    def _row_settings(self) -> list[str]:
        return self._source._row_settings()

    def _stored_blocks(self) -> Blocks | None:
        return self._source._stored_blocks()

    def _check_loader(self, **settings: Any) -> None:
        self._source._check_loader(**settings)


def _looked_at(source: Source) -> Indices:
    """Rows from all over `source`, or from all over a few of its blocks."""

    def spread(size: int, most: int) -> Indices:
        return np.linspace(0, size - 1, min(size, most), dtype=np.int64)

    if not ((blocks := blocks_in(source)) and blocks.sizes.any()):
        return spread(len(source), _LOOKED_AT)
    counts = blocks.counts[blocks.counts > 0]
    starts, chosen = counts.cumsum() - counts, spread(len(counts), _BLOCKS_LOOKED_AT)
    return np.concatenate(
        [starts[block] + spread(counts[block], _LOOKED_AT // len(chosen)) for block in chosen]
    )


def accepted(source: Source, predicate: Callable[[Any], Any], by_row: bool) -> Array:
    """For each row, whether `predicate` accepts it."""
    _check_callable("filter", predicate)
    batch_source(source)

    def truth(row: Any) -> bool:
        return operator.truth(predicate(row))

    def piece(rows: Indices) -> tuple[Array, int]:
        given = Taken(source, rows)
        size = size_of(given.batch)
        if by_row:
            return np.array(for_each_row(truth, given.rows(), rows)), size
        mask = np.array(answer := predicate(_with_texts(given.batch)))
        if mask.dtype != bool or mask.shape != rows.shape:
            raise TypeError(
                f"the predicate must return a boolean for each of a batch's {len(rows)} rows, not "
                f"{answer!r:.60}. To judge one row at a time, pass rows=True."
            )
        return mask, size

    return np.concatenate([np.zeros(0, bool), *in_pieces(source, piece)])


def in_pieces(
    source: Source, make: Callable[[Indices], tuple[Piece, int]], most: int = PIECE_ROWS
) -> Iterator[Piece]:
    """What `make` gives for each run of rows. It also tells their bytes, which size the next."""
    start, count, size, blocks = 0, 16, len(source), blocks_in(source)
    ahead = blocks and InOrder(blocks)
    while start < size:
        rows = np.arange(start, end := min(start + count, size))
        if blocks and ahead:
            for hint in ahead.read(rows)[1]:
                blocks.expect(hint.numbers)
        try:
            piece, used = make(rows)
        except Exception as error:
            annotate(error, f"(while reading rows {start:,} to {end - 1:,})")
            raise
        yield piece
        start, count = end, min(count * _PIECE_BYTES // (used + 1) + 1, 4 * count, most)


class Texts(list[Any]):
    """A batch's strings. A plain list would make `batch["part"] == "test"` a single False."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str | bytes | None):
            return np.array([text == other for text in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str | bytes | None) else super().__ne__(other)


def _with_texts(batch: Any) -> Any:
    return map_leaves(lambda x: Texts(x) if is_text(x) else x, batch, (list, Padded))


def _check_callable(method: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"{method} takes a function, not {type(function).__name__}. To choose rows by a mask, "
            "use select(mask)."
        )
