"""The columns of open blocks, joined so that the kernel gathers from all of them in one call."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchline.errors import warn
from batchline.kernels import Array, Indices
from batchline.shards.contents import Contents
from batchline.sources.arrow import table_columns, unwrapped
from batchline.sources.arrow_columns import Objects
from batchline.sources.arrow_types import holds, is_json, plain, with_items
from batchline.sources.base import Column, Source, Work
from batchline.sources.buffer import Buffer
from batchline.sources.dense import Dense
from batchline.sources.ragged import Ragged
from batchline.sources.strings import Strings

Path = tuple[str, ...]
"""A column's name, and those of the fields that lead into its structs."""


class Misfit(Exception):
    """A block has a gap that the index could not foresee."""


class Leaf:
    """A column that is no struct. This kind batches as a list of Python values.

    A `part` is what it keeps of one record batch, and `join` makes one source of many.
    """

    padding: dict[str, Any] | None = None
    """The options of `Ragged`, if it batches as one."""

    def __init__(self, path: Path, field: Any) -> None:
        self.path, self._field = path, field

    def part(self, array: Any) -> Any:
        array.validate(full=True)
        return array

    def join(self, parts: Sequence[Any]) -> Source:
        column = Objects(list(parts))
        column._checked.update(range(len(parts)))
        return column

    def empty(self) -> Source:
        """The column without a row."""
        return self.join([self.part(pa.nulls(0, self._field.type))])

    def array_in(self, batch: Any) -> Any:
        array = _bare(batch.column(self.path[0]))
        for name in self.path[1:]:
            array = _bare(array.flatten()[array.type.get_field_index(name)])
        return array

    def _read(self, array: Any) -> Any:
        """What a table makes of `array`."""
        return _column_of(self._field, array)


class _Numbers(Leaf):
    def __init__(self, path: Path, field: Any, stored: Any, dtype: Any) -> None:
        super().__init__(path, field)
        self._stored, self._dtype = stored, dtype
        self._is_plain = types.is_integer(field.type) or types.is_floating(field.type)

    def part(self, array: Any) -> Array:
        if self._is_plain and not array.null_count:
            return self._as_stored(array.to_numpy())
        if isinstance(column := self._read(array), Objects):
            raise Misfit
        return self._as_stored(
            column.buffer.chunks[0] if type(column) is Dense else np.array(column)
        )

    def join(self, parts: Sequence[Any]) -> Source:
        return Dense(Buffer(parts, self._dtype))

    def _as_stored(self, values: Array) -> Array:
        if values.dtype.kind == "f" != self._stored.kind:
            raise Misfit
        return values.astype(self._stored, copy=False)


class _Lists(_Numbers):
    padding: dict[str, Any]

    def __init__(self, path: Path, field: Any, stored: Any, empty: Ragged) -> None:
        super().__init__(path, field, stored, stored)
        self.padding = empty._layout(())

    def part(self, array: Any) -> Any:
        if array.null_count:
            warn(f"Column {self.path[-1]!r} lacks a list in some of its rows. They read as empty.")
            lists = with_items(array, lambda items: items)
            array = type(lists).from_arrays(lists.offsets, lists.values)
        if not isinstance(column := self._read(array), Ragged):
            raise Misfit
        return self._as_stored(column._values.chunks[0]), column._offsets[0]

    def join(self, parts: Sequence[Any]) -> Source:
        values, offsets = zip(*parts, strict=True)
        return Ragged._from_chunks(Buffer(values), [*offsets], **self.padding)


class _Text(Leaf):
    def __init__(self, path: Path, field: Any) -> None:
        super().__init__(path, field)
        kind = getattr(field.type, "storage_type", field.type)
        self._width = np.int64 if kind in (pa.large_string(), pa.large_binary()) else np.int32
        self._binary = kind in (pa.binary(), pa.large_binary())

    def part(self, array: Any) -> Any:
        _, offsets, text = array.buffers()
        ends = np.frombuffer(offsets or bytes(8), self._width, array.offset + len(array) + 1)
        present = np.array(array.is_valid()) if array.null_count else None
        return np.frombuffer(text or b"", np.uint8), ends[array.offset :], present

    def join(self, parts: Sequence[Any]) -> Source:
        texts, offsets, known = zip(*parts, strict=True)
        present = None
        if any(some is not None for some in known):
            pairs = zip(offsets, known, strict=True)
            masks = [_all_true(len(ends) - 1) if some is None else some for ends, some in pairs]
            present = Dense(Buffer(masks))
        column = Strings(Buffer(texts), [*offsets], self._binary, present)
        return _Parsed(column) if is_json(self._field.type) else column


class _Parsed(Column):
    def __init__(self, texts: Strings) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def take(self, indices: Indices) -> list[Any]:
        return [text if text is None else json.loads(text) for text in self._texts.take(indices)]

    def __getitem__(self, index: Any) -> Any:
        return self.take(np.array([index]))[0]

    def _work(self) -> Work:
        return Work.GATHER


def leaves_of(schema: Any, contents: Contents, widens: bool) -> Iterator[Leaf]:
    """Each column as a table of all the rows would batch it, going by the index alone."""

    def within(path: Path, field: Any) -> Iterator[Leaf]:
        field = field.with_type(_bare(pa.nulls(0, field.type)).type)
        empty = _column_of(field, pa.nulls(0, field.type))
        if isinstance(empty, dict):
            for child in field.type:
                yield from within((*path, child.name), child)
        elif isinstance(empty, Strings) or is_json(field.type):
            yield _Text(path, field)
        elif isinstance(empty, Objects):
            yield Leaf(path, field)
        else:
            yield numbers(path, field, empty)

    def numbers(path: Path, field: Any, empty: Any) -> Leaf:
        names = [".".join(path[: depth + 1]) for depth in range(len(path))]
        batch = empty.take(np.arange(0))
        dtype = (batch.values if isinstance(empty, Ragged) else batch).dtype
        if dtype.kind in "biu" and contents.gaps.intersection(names):
            if names[-1] in contents.huge or holds(field.type, types.is_null):
                return Leaf(path, field)
            dtype = np.dtype(np.float64)
        if isinstance(empty, Ragged):
            return _Lists(path, field, dtype, empty)
        return _Numbers(path, field, dtype, np.int64 if widens and dtype.kind in "iu" else dtype)

    for field in schema:
        yield from within((field.name,), field)


def nested(leaves: Sequence[Leaf], column: Callable[[int], Any]) -> dict[str, Any]:
    """`column` of each leaf's number, in dicts as the structs are nested."""
    whole: dict[str, Any] = {}
    for number, leaf in enumerate(leaves):
        inner = whole
        for name in leaf.path[:-1]:
            inner = inner.setdefault(name, {})
        inner[leaf.path[-1]] = column(number)
    return whole


def _bare(array: Any) -> Any:
    """An extension's storage. Only there can a block still have views or dictionaries."""
    return plain(unwrapped(array)) if isinstance(array, pa.ExtensionArray) else array


def _column_of(field: Any, array: Any) -> Any:
    schema = pa.schema([field.with_type(array.type)])
    return table_columns(pa.Table.from_arrays([array], schema=schema))[field.name]


def _all_true(count: int) -> Array:
    return np.ndarray(count, bool, b"\1", 0, (0,))
