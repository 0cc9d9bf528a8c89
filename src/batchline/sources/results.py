"""Making columns of what a map's function returns.

A column is padded or not by what it is, never by whether the lengths in one batch differ, so every
batch has the same structure.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchline.errors import annotate
from batchline.kernels import Indices
from batchline.sources.base import Source
from batchline.sources.collate import fields_of
from batchline.sources.columns import are_objects, column_of, first_value
from batchline.sources.layout import Layout, Path, Taken, seen_padding
from batchline.sources.merging import unpadded
from batchline.sources.ragged import Ragged
from batchline.sources.strings import Pickled
from batchline.sources.table import Table, as_column, holds_columns
from batchline.structure import Padded, keyed_children, leaves, map_leaves, rebuild
from batchline.tensors import has_axes


class Results:
    """The columns of one batch: its structure, with a source or a `Padded` for each.

    Args:
        count: The rows that each must have.
        ragged: `map`'s option.
        given: What the function is about to be given.
        example: Gives a row of the column at a path that is not an empty list, or None.

    Attributes:
        layouts: Of each padded column.
        examples: For later batches' `example`.
    """

    def __init__(
        self,
        count: int,
        ragged: Mapping[Any, Any],
        given: Taken,
        example: Callable[[Path], Any],
    ) -> None:
        self._count, self._ragged, self._example = count, ragged, example
        self._given, self._before = given, given.columns()
        self._names: list[Any] = []
        self.layouts: dict[Path, Layout] = {}
        self.examples: dict[Path, Any] = {}

    def of_batch(self, batch: Any) -> Any:
        if batch is None:
            raise TypeError("the function returned None. A map's function returns the new batch.")
        return self._checked(self._of_batch(batch, ()))

    def of_rows(self, rows: list[Any]) -> Any:
        if any(row is None for row in rows):
            raise TypeError(
                "the function returned None. A map's function returns the new row; to leave rows "
                "out, use filter."
            )
        return self._checked(self._of_rows(rows, ()))

    def _of_batch(self, value: Any, path: Path) -> Any:
        is_record = holds_columns(value) or dataclasses.is_dataclass(value)
        if isinstance(value, Padded | Source) or not is_record:
            return self._column(value, path, stacks=False)
        fields = keyed_children(value) or {}
        return _like(value, [self._of_batch(item, (*path, key)) for key, item in fields.items()])

    def _of_rows(self, values: list[Any], path: Path) -> Any:
        is_column = isinstance(values[0], list) or self._is_untouched(values, path)
        if is_column or (fields := fields_of(values)) is None:
            return self._column(values, path, stacks=hasattr(self._before.get(path), "dtype"))
        keys = fields if isinstance(values[0], Mapping) else range(len(fields))
        named = zip(keys, fields.values(), strict=True)
        return _like(values[0], [self._of_rows(items, (*path, key)) for key, items in named])

    def _column(self, value: Any, path: Path, stacks: bool) -> Source | Padded:
        self._names.append(name := path[-1] if path else None)
        try:
            column = self._converted(value, path, self._ragged.get(name), stacks)
            count = len(column.lengths if isinstance(column, Padded) else column)
            if count != self._count:
                raise ValueError(
                    f"{count:,} rows were returned for a batch of {self._count:,}. A map keeps "
                    "each row: to leave some out, use filter. Return several columns as a dict or "
                    "a tuple, and pass rows=True for a function of one row."
                )
        except (TypeError, ValueError) as error:
            annotate(error, f"(in {f'column {name!r} of ' if path else ''}the function's result)")
            raise
        if isinstance(column, Source):
            self.layouts[path] = column._layout(())
        return column

    def _converted(self, value: Any, path: Path, options: Any, stacks: bool) -> Source | Padded:
        if options is False:
            if isinstance(value, Padded):
                raise TypeError("ragged= says False for a column that is Padded already")
            return as_column(value)
        if isinstance(value, Padded):
            if options is not None:
                return unpadded(value, self._inherited(path) | options)
            given = next((at for at, column in self._before.items() if column is value), None)
            self.layouts[path] = None if given is None else self._given.source._layout(given)
            return value
        if options is not None:
            return Ragged(value, **self._inherited(path) | options)
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
            value = value.tolist()
        if not isinstance(value, list) or not value:
            return as_column(value)
        first = next((item for item in value if item is not None), None)
        if not (isinstance(first, list | tuple) or has_axes(first)):
            stays = self._is_untouched(value, path) and set(map(type, value)) != {str}
            return Pickled.from_list(value) if stays else column_of(value)
        if self._is_untouched(value, path) or are_objects(value):
            self._note(value, path)
            return Pickled.from_list(value)
        return self._stacked(value) if stacks else self._padded(value, path)

    def _stacked(self, rows: list[Any]) -> Source:
        try:
            return column_of(rows)
        except ValueError as error:
            annotate(error, "In a map, name such a column in ragged=, with {} for no options.")
            raise

    def _padded(self, rows: list[Any], path: Path) -> Source:
        if first_value(rows) is not None:
            self._note(rows, path)
        elif (example := self._example(path)) is not None:  # empty lists show no kind and no dtype
            if are_objects([example]):
                return Pickled.from_list(rows)
            return Ragged([*rows, example], **self._inherited(path)).select(range(len(rows)))
        return Ragged(rows, **self._inherited(path))

    def _note(self, rows: list[Any], path: Path) -> None:
        for row in rows:
            if isinstance(row, list | tuple) and first_value(row[:1]) is not None:
                self.examples[path] = row[:1]
                return

    def _inherited(self, path: Path) -> dict[str, Any]:
        """How the given column of that name is padded."""
        if not isinstance(before := self._before.get(path), Padded):
            return {}
        layout = self._given.source._layout(path)
        return layout if isinstance(layout, dict) else seen_padding(before) or {}

    def _is_untouched(self, values: list[Any], path: Path) -> bool:
        """Whether these are the items of a list that was given, which then stays a list."""
        before = self._before.get(path)
        return isinstance(before, list) and all(map(operator.is_, before, values))

    def _checked(self, columns: Any) -> Any:
        for name in self._ragged:
            if name not in self._names:
                raise ValueError(f"ragged= names {name!r}, but the columns are {self._names}")
        return columns


def _like(container: Any, columns: list[Any]) -> Any:
    """A tokenizer's own kind of mapping would not survive the trip from a worker."""
    if isinstance(container, Mapping):
        return dict(zip(container, columns, strict=True))
    return rebuild(container, columns)


def checked_ragged(ragged: Any) -> dict[Any, Any]:
    for name, options in (ragged := dict(ragged or {})).items():
        if options is not False and not isinstance(options, Mapping):
            raise TypeError(
                "ragged= takes a dict of options, or False, for each column, as in "
                f"ragged={{'labels': {{'pad_value': -100}}}}. For {name!r} it has {options!r}."
            )
    return {name: options and dict(options) for name, options in ragged.items()}


def taken(columns: Any, rows: Indices) -> Any:
    """A batch of these columns, in fresh memory."""

    def take(column: Any) -> Any:
        if isinstance(column, Padded):
            return Padded(*(part[rows] for part in column))
        return column.take(rows)

    return map_leaves(take, columns, (Padded, Source))


def stored(columns: Any, layout: Callable[[Path], Layout], path: Path = ()) -> Source:
    """These columns as one source, without their padding."""
    if isinstance(columns, Padded):
        known = layout(path)
        return unpadded(columns, known if isinstance(known, dict) else seen_padding(columns) or {})
    if isinstance(columns, Source):
        return columns
    fields = keyed_children(columns) or {}
    return Table(_like(columns, [stored(x, layout, (*path, key)) for key, x in fields.items()]))


def size_of(batch: Any) -> int:
    """About how many bytes a batch holds."""
    size = 0
    for leaf in leaves(batch, list):
        if isinstance(leaf, list):  # judged by its first row, which is quick
            size += len(leaf) * size_of(tuple(leaf[:1]))
        else:
            size += len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8)
    return size
