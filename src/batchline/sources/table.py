"""Columns of equal length, batched together."""

import copy
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, Self

import numpy as np

from batchline.errors import annotate
from batchline.kernels import Indices, Store
from batchline.sources.base import Source, Work, selected_rows, takes_batches
from batchline.sources.dense import dense_column
from batchline.sources.strings import Strings
from batchline.structure import rebuild
from batchline.tensors import is_tensor, loaded_torch


class Table(Source):
    """Columns of equal length. A batch has the structure that the columns were given in.

    Args:
        columns: A dict or a tuple of columns, or a nesting of them. A column is an array or a
            tensor (never copied), a list of numbers or strings, or any `Source`.

    Examples:
        >>> table = Table({"x": [0.5, 1.5, 2.5], "name": ["a", "b", "c"]})
        >>> table.take([2, 0])
        {'x': array([2.5, 0.5]), 'name': ['c', 'a']}
        >>> table.select([1, 2])["name"].tolist()
        ['b', 'c']
    """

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
        return cls(columns) if rows is None else cls(columns).select(rows)

    def __len__(self) -> int:
        return self._size

    @property
    def column_names(self) -> list[Any]:
        """The names of the columns, or their positions in a table made from a tuple."""
        return list(self._columns)

    def take(self, indices: Indices) -> Any:
        if self._rows is not None:
            indices = self._stored_rows(indices)
        batch = {}
        try:
            for name, column in self._columns.items():
                batch[name] = column.take(indices)
        except Exception as error:
            annotate(error, f"(in column {name!r})")
            raise
        return batch if self._form is None else rebuild(self._form, [*batch.values()])

    def __getitem__(self, key: Any) -> Any:
        """A column by its name, or a row by its number."""
        if isinstance(key, str):
            return self._column(key)
        if not hasattr(key, "__index__") or getattr(key, "ndim", 0):
            raise TypeError(
                f"a Table is indexed by a column's name or a row's number, not by "
                f"{type(key).__name__}. For several rows, use select() or take()."
            )
        index = int(self._stored_rows([operator.index(key)])[0])
        row = {name: column[index] for name, column in self._columns.items()}
        return row if self._form is None else rebuild(self._form, [*row.values()])

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def with_columns(self, columns: Mapping[Any, Any]) -> "Table":
        """A table with these columns added, or replaced where the name is taken."""
        return Table({**dict(self._named_columns()), **columns})

    def drop(self, *names: Any) -> "Table":
        """A table without these columns."""
        for name in names:
            self._column(name)
        return Table({name: data for name, data in self._named_columns() if name not in names})

    def select(self, indices: Any) -> Self:
        view = copy.copy(self)
        view._rows = self._stored_rows(selected_rows(indices, len(self)))
        view._size = len(view._rows)
        return view

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} rows, columns {self.column_names}>"

    def _column(self, name: Any) -> Source:
        if name not in self._columns:
            raise KeyError(f"there is no column {name!r}; the columns are {self.column_names}")
        column = self._columns[name]
        return column if self._rows is None else column.select(self._rows)

    def _named_columns(self) -> Iterator[tuple[Any, Source]]:
        if self._form is not None:
            raise TypeError("this table's columns have no names: make it from a dict")
        return ((name, self._column(name)) for name in self._columns)

    def _stored_rows(self, indices: Any) -> Any:
        return indices if self._rows is None else Store([self._rows]).take(indices)

    def _work(self) -> Work:
        return max(column._work() for column in self._columns.values())

    def _overlap(self) -> int:
        return max(column._overlap() for column in self._columns.values())

    def _check_loader(self, **settings: Any) -> None:
        for column in self._columns.values():
            column._check_loader(**settings)


def _named_column(name: Any, data: Any) -> Source:
    try:
        return as_column(data)
    except (TypeError, ValueError) as error:
        raise type(error)(f"column {name!r}: {error}") from None


def as_column(data: Any) -> Source:
    """`data` as a source. Arrays and tensors are used in place; lists are packed once."""
    if isinstance(data, Source):
        if not takes_batches(data):
            raise TypeError(f"{type(data).__name__} overrides __getitem__ but not take")
        return data
    if isinstance(data, Mapping) or (isinstance(data, tuple) and not _is_scalar(data[:1])):
        return Table(data)
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: call .filled() on it")
    if not is_tensor(data) and hasattr(data, "__array__"):
        data = np.asanyarray(data)
    if getattr(data, "ndim", None) == 0 or isinstance(data, str | bytes):
        raise TypeError(f"a single value has no rows: {data!r}")
    if is_tensor(data) or (isinstance(data, np.ndarray) and data.dtype.kind not in "OUST"):
        return dense_column(data)
    if not isinstance(data, Sequence | np.ndarray):
        raise TypeError(f"expected an array, a tensor, a list or a Source, not {type(data)}")
    return _packed(data.tolist() if isinstance(data, np.ndarray) else data)


def _is_scalar(items: tuple[Any, ...]) -> bool:
    return all(isinstance(item, Number | str | bytes) for item in items)


def _packed(items: Sequence[Any]) -> Source:
    kinds = set(map(type, items))
    if any(issubclass(kind, str | bytes | os.PathLike) for kind in kinds):
        return _packed_text(items, kinds)
    try:
        tensors = len(items) > 0 and is_tensor(items[0])
        packed = loaded_torch().stack(list(items)) if tensors else np.array(items)
    except (RuntimeError, ValueError):
        for row, item in enumerate(items):
            if _shape(item) != _shape(items[0]):
                raise ValueError(
                    f"row {row} has shape {_shape(item)}, but row 0 has {_shape(items[0])}. "
                    "Wrap sequences of varying length in Ragged."
                ) from None
        raise
    if not tensors and (packed.dtype.kind in "OUS" or (kinds == {int} and packed.dtype == float)):
        row = next((row for row, item in enumerate(items) if np.array(item).dtype.kind != "i"), 0)
        row = next((row for row, item in enumerate(items) if np.array(item).dtype == object), row)
        raise TypeError(f"row {row} holds {items[row]!r}, which no numeric dtype can")
    return dense_column(packed)


def _shape(item: Any) -> tuple[int, ...]:
    if isinstance(item, list | tuple):
        return (len(item), *(_shape(item[0]) if item else ()))
    return tuple(getattr(item, "shape", ()))


def _packed_text(items: Sequence[Any], kinds: set[type]) -> Strings:
    if kinds in ({str}, {bytes}):
        return Strings.from_list(items)
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    kind = str if any(isinstance(item, str) for item in items) else bytes
    for row, item in enumerate(items):
        if not isinstance(item, kind | None):
            raise TypeError(f"row {row} holds {item!r}, among rows of {kind.__name__}")
    present = np.array([item is not None for item in items])
    return Strings.from_list(
        [item or kind() for item in items], None if present.all() else dense_column(present)
    )
