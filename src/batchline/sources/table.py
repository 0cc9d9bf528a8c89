"""Columns of equal length, batched together."""

import operator
import os
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, Self

import numpy as np

from batchline.blocks import Blocks, aligned, selected
from batchline.errors import annotate
from batchline.kernels import Gather, Indices, Store
from batchline.sources.base import (
    Source,
    Work,
    as_original,
    batch_source,
    grouped,
    narrowed,
    of_rows,
    reads_like,
    selected_rows,
)
from batchline.sources.columns import column_of
from batchline.sources.layout import Layout, Path
from batchline.structure import rebuild
from batchline.tensors import has_axes


class Table(Source):
    """Columns of equal length. A batch has the structure that the columns were given in.

    Args:
        columns: A dict or a tuple of columns, or a nesting of them. A column is an array or a
            tensor (never copied), anything that NumPy can read (a pandas Series, a JAX or Paddle
            array), a list of numbers or strings, or any `Source`. A list of anything else, such as
            lists of words or of dicts, batches as a list of copies.

    Examples:
        >>> table = Table({"x": [0.5, 1.5, 2.5], "name": ["a", "b", "c"]})
        >>> table.take([2, 0])
        {'x': array([2.5, 0.5]), 'name': ['c', 'a']}
        >>> table.select([1, 2])["name"].tolist()
        ['b', 'c']
    """

    _indices: Indices | None = None  # as `_rows`, but they outlast a change of columns

    def __init__(self, columns: Mapping[Any, Any] | tuple[Any, ...]) -> None:
        if not isinstance(columns, Mapping | tuple):
            raise TypeError(
                f"a Table takes a dict or a tuple of columns, not {type(columns).__name__}. "
                "For a data frame or an Arrow table, use Table.from_arrow."
            )
        if not columns:
            raise ValueError("a Table needs at least one column")
        named = columns.items() if isinstance(columns, Mapping) else enumerate(columns)
        self._columns = {name: _named_column(name, data) for name, data in named}
        # Stands for the container that a batch comes in; None for a dict.
        self._form = None if isinstance(columns, Mapping) else rebuild(columns, [*self._columns])
        self._rows: Indices | None = None  # set in a view
        (first, self._size), *rest = ((name, len(data)) for name, data in self._columns.items())
        for name, size in rest:
            if size != self._size:
                raise ValueError(
                    f"column {name!r} has {size:,} rows, but column {first!r} has {self._size:,}. "
                    "All columns must be equally long."
                )

    @classmethod
    def from_arrow(cls, data: Any) -> "Table":
        """A table over a pyarrow table, a pandas or Polars frame, or a Hugging Face dataset."""
        from batchline.sources.arrow import columns_of

        columns, rows = columns_of(data)
        return cls(columns) if rows is None else as_original(cls(columns).select(rows))

    def __len__(self) -> int:
        return self._size

    @property
    def column_names(self) -> list[Any]:
        """The names of the columns, or their positions in a table made from a tuple."""
        return list(self._columns)

    def take(self, indices: Indices) -> Any:
        if self._rows is not None:
            indices = self._stored_rows(indices)
        return self._take_stored(indices)

    def _take_stored(self, indices: Indices) -> Any:
        batch = {}
        try:
            for name, column in self._columns.items():
                batch[name] = column.take(indices)
        except Exception as error:
            annotate(error, f"(in column {name!r})")
            raise
        if type(self._form) is tuple:
            return (*batch.values(),)
        return batch if self._form is None else rebuild(self._form, [*batch.values()])

    def __getitem__(self, key: Any) -> Any:
        """A column by its name, a row by its number, or a view by a boolean mask."""
        if isinstance(key, str):
            return self._column(key)
        if type(key) is not int and (several := self._several(key)) is not None:
            return several
        if not hasattr(key, "__index__") or has_axes(key):
            raise TypeError(
                f"a Table is indexed by a column's name, a row's number or a mask, not by "
                f"{type(key).__name__}. For several rows, use select() or take()."
            )
        index = int(self._stored_rows([operator.index(key)])[0])
        row = {}
        try:
            for name, column in self._columns.items():
                row[name] = column[index]
        except Exception as error:
            annotate(error, f"(in column {name!r})")
            raise
        return row if self._form is None else rebuild(self._form, [*row.values()])

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def with_columns(self, columns: Mapping[Any, Any]) -> "Table":
        """A table with these columns added, or replaced where the name is taken."""
        return self._of_columns({**dict(self._named_columns()), **columns})

    def drop(self, *names: Any) -> "Table":
        """A table without these columns."""
        for name in names:
            self._column(name)
        return self._of_columns({n: data for n, data in self._named_columns() if n not in names})

    def select(self, indices: Any) -> Self:
        if not reads_like(self, Table):
            # The override may keep data of its own, so it must go on seeing its own row numbers.
            return super().select(indices)  # type: ignore[return-value]
        rows = selected_rows(indices, len(self))
        view: Self = narrowed(self, rows)
        view._size = len(rows)
        return view

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} rows, columns {self.column_names}>"

    def _column(self, name: Any) -> Source:
        if name not in self._columns:
            raise KeyError(f"there is no column {name!r}; the columns are {self.column_names}")
        column = self._columns[name]
        return column if self._rows is None else column.select(self._rows)

    def _of_columns(self, columns: Mapping[Any, Any]) -> "Table":
        table = Table(columns)
        table._indices = self._indices if len(table) == len(self) else None
        return table

    def _named_columns(self) -> Iterator[tuple[Any, Source]]:
        if self._form is not None:
            raise TypeError("this table's columns have no names: make it from a dict")
        return ((name, self._column(name)) for name in self._columns)

    def _stored_rows(self, indices: Any) -> Any:
        return indices if self._rows is None else Store([self._rows]).take(indices)

    def _work(self) -> Work:
        return max(column._work() for column in self._columns.values())

    def _gather(self, tensors: bool) -> Gather | None:
        kind = dict if self._form is None else type(self._form)
        gather = grouped(self._columns, kind, tensors) if kind in (dict, tuple) else None
        return of_rows(gather, self._rows)

    def _layout(self, path: Path) -> Layout:
        if not (path and path[0] in self._columns and reads_like(self, Table)):
            return None
        return self._columns[path[0]]._layout(path[1:])

    def _origin(self) -> Indices | None:
        return self._indices

    def _stored_blocks(self) -> Blocks | None:
        return selected(aligned(x._stored_blocks() for x in self._columns.values()), self._rows)

    def _overlap(self) -> int:
        return max(column._overlap() for column in self._columns.values())

    def _series_numbers(self) -> Indices | None:
        for column in self._columns.values():
            if (numbers := column._series_numbers()) is not None:
                return numbers if self._rows is None else numbers[self._rows]
        return None

    def _row_settings(self) -> list[str]:
        return [text for column in self._columns.values() for text in column._row_settings()]

    def _check_loader(self, **settings: Any) -> None:
        settings["sequential"] &= self._rows is None
        for column in self._columns.values():
            column._check_loader(**settings)


def _named_column(name: Any, data: Any) -> Source:
    try:
        return as_column(data)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"column {name!r}: {error}") from None


def as_column(data: Any) -> Source:
    """`data` as a source. Arrays and tensors are used in place; lists are packed once."""
    if isinstance(data, Source):
        return batch_source(data)
    return Table(data) if holds_columns(data) else column_of(data)


def holds_columns(data: Any) -> bool:
    """Whether `data` is several columns. A tuple may also be one, of values."""
    if not (isinstance(data, tuple) and data):
        return isinstance(data, Mapping)
    return not isinstance(data[0], Number | np.generic | str | bytes | os.PathLike | None)
