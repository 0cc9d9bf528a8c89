"""Arrow has several layouts for the same values. This file reduces them to the plainest."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchline.kernels import Array

JSON = pa.json_(pa.large_string())
"""The type of values that share no other. They are stored as text, and batch decoded."""

PART_BYTES = 16 << 20
PART_ROWS = 1 << 20


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_json(kind: Any) -> bool:
    return isinstance(kind, pa.JsonType)


def is_list(kind: Any) -> bool:
    """Whether rows of this type are lists of varying length, one after another."""
    return bool(types.is_list(kind) or types.is_large_list(kind))


def is_list_view(kind: Any) -> bool:
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def is_coded(kind: Any) -> bool:
    """Whether this type stores a repeated value only once."""
    return bool(types.is_dictionary(kind) or types.is_run_end_encoded(kind))


def holds(kind: Any, test: Callable[[Any], bool]) -> bool:
    """Whether `test` is true of a type, or of one nested in it."""
    return test(kind) or any(holds(kind.field(n).type, test) for n in range(kind.num_fields))


def as_dictionary(array: Any) -> Any:
    """An array that `is_coded`, as a dictionary of values and an index for each row."""
    if types.is_dictionary(array.type):
        return array
    rows = np.arange(array.offset, array.offset + len(array))
    runs = array.run_ends.to_numpy().searchsorted(rows, "right")
    return pa.DictionaryArray.from_arrays(runs, array.values)


def lists_of(items: Any, lengths: Array | list[int], mask: Any = None) -> Any:
    """`items` cut into lists of these `lengths`. `mask` is true for a missing list."""
    offsets = np.append(0, np.cumsum(lengths, dtype=np.int64))
    return pa.LargeListArray.from_arrays(offsets, items, mask=mask)


def fixed_lists_of(items: Any, rows: int, width: int, present: Any = None) -> Any:
    """`items` cut into lists of one `width`. `present` is false for a missing list."""
    bits = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.list_(items.type, width), rows, [bits], children=[items])


def with_items(lists: Any, change: Callable[[Any], Any]) -> Any:
    """Lists of any layout, with `change` applied to the array of all their items."""
    if types.is_fixed_size_list(lists.type):
        rows, width = len(lists), lists.type.list_size
        items = change(lists.values.slice(lists.offset * width, rows * width))
        return fixed_lists_of(items, rows, width, lists.is_valid() if lists.null_count else None)
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    return lists_of(change(lists.flatten()), lengths, lists.is_null())


def plain(array: Any) -> Any:
    """The same values without views, dictionaries or runs, and with 64-bit offsets.

    Arrow's own casts get list views wrong, and in some versions crash on lists of tensors.
    """
    kind = array.type
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([plain(chunk) for chunk in array.chunks or [pa.nulls(0, kind)]])
    if is_json(kind):
        return pa.ExtensionArray.from_storage(JSON, plain(array.storage))
    if is_coded(kind):
        array = as_dictionary(array)
        return plain(array.dictionary).take(array.indices)
    if types.is_string(kind) or types.is_string_view(kind):
        return array.cast(pa.large_string())
    if types.is_binary(kind) or types.is_binary_view(kind):
        return array.cast(pa.large_binary())
    if is_list(kind) or is_list_view(kind) or types.is_fixed_size_list(kind):
        return with_items(array, plain)
    if types.is_struct(kind) and kind.num_fields:
        parts = [plain(array.field(number)) for number in range(kind.num_fields)]
        fields = [field.with_type(part.type) for field, part in zip(kind, parts, strict=True)]
        return pa.StructArray.from_arrays(parts, fields=fields, mask=array.is_null())
    return array


def plain_type(kind: Any) -> Any:
    return plain(pa.nulls(0, kind)).type


def plain_parts(table: Any) -> Iterator[Any]:
    """A table as at least one `plain` table, each small however tightly the whole is packed."""
    count = -(-len(table) // PART_ROWS)
    if count <= 1:
        size = sum(plain_size(chunk) for column in table.columns for chunk in column.chunks)
        count = min(size // (2 * PART_BYTES) * 2, len(table))
    if count > 1:
        step = -(-len(table) // count)
        for start in range(0, len(table), step):
            yield from plain_parts(table.slice(start, step))
    else:
        columns = [*map(plain, table.columns)]
        fields = [f.with_type(column.type) for f, column in zip(table.schema, columns, strict=True)]
        yield pa.Table.from_arrays(columns, schema=pa.schema(fields))


def plain_size(array: Any) -> int:
    """About how many bytes `plain` would give."""
    kind, size = array.type, 8 * len(array)
    if not size or isinstance(kind, pa.BaseExtensionType):
        return size and plain_size(array.storage)
    if is_coded(kind):
        array = as_dictionary(array)
        entries = plain(array.dictionary)
        if entries.type not in (pa.large_string(), pa.large_binary()):
            return size + len(array) * plain_size(entries) // max(len(entries), 1)
        lengths = np.diff(np.frombuffer(entries.buffers()[1], np.int64)[entries.offset :])
        return size + int(lengths[array.indices.drop_null().to_numpy()].sum())
    if types.is_string_view(kind) or types.is_binary_view(kind):  # each view starts with its length
        lengths = np.frombuffer(array.buffers()[1], np.int32)[4 * array.offset :: 4]
        return size + int(lengths[: len(array)].sum(dtype=np.int64))
    if is_list_view(kind):
        items = int(array.sizes.to_numpy().sum(dtype=np.int64))
        return size + items * plain_size(array.values) // max(len(array.values), 1)
    if is_list(kind) or types.is_fixed_size_list(kind):
        return size + plain_size(array.flatten())
    if types.is_struct(kind):
        return sum(plain_size(array.field(number)) for number in range(kind.num_fields))
    return size if types.is_null(kind) else int(array.nbytes)
