"""Arrow data as columns, left where it is: in memory, or in a mapped file."""

import json
import math
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchline.errors import warn
from batchline.kernels import Array, Indices
from batchline.sources.arrow_columns import Bits, Coded, Mappings, Nullable, Objects
from batchline.sources.arrow_types import (
    as_dictionary,
    fixed_lists_of,
    is_coded,
    is_json,
    is_list,
    is_list_view,
    plain,
    plain_type,
    with_items,
)
from batchline.sources.base import Source
from batchline.sources.buffer import Buffer
from batchline.sources.dense import Dense
from batchline.sources.exact import EXACT_IN_FLOAT
from batchline.sources.ragged import Ragged
from batchline.sources.strings import Strings

PADDING_KEY = b"batchline.padding"
"""In a list field's metadata: its `pad_value` and `side`, as JSON."""

Columns: TypeAlias = dict[str, "Source | Columns"]
"""What a `Table` is made of. A struct is a dict of its fields."""

_TEXT = (pa.string(), pa.large_string())
_BINARY = (pa.binary(), pa.large_binary())


def columns_of(data: Any) -> tuple[Columns, Indices | None]:
    """The columns of a table, a frame or a Hugging Face dataset, and the rows that it selects."""
    rows = None
    if _is_a(data, "datasets", "Dataset"):
        if data.format["type"] == "custom":
            warn("This dataset's transform is not applied. Pass it as batch_transform= instead.")
        if data._indices is not None:  # shuffle, filter and select leave `.data` as it was
            rows = data._indices.column(0).to_numpy().astype(np.int64)
        data = data.data.table
    elif _is_a(data, "pandas", "DataFrame"):
        named = any(name is not None for name in data.index.names)
        data = pa.Table.from_pandas(data, preserve_index=named)
    elif not is_arrow(data):
        raise TypeError(
            "expected a pyarrow table, a pandas or Polars frame, or one split of a Hugging Face "
            f"dataset, not {type(data).__name__}"
        )
    return table_columns(data if isinstance(data, pa.Table) else pa.table(data)), rows


def is_arrow(data: Any) -> bool:
    """Whether `columns_of` takes `data`."""
    return hasattr(data, "__arrow_c_stream__") or _is_a(data, "datasets", "Dataset")


def _is_a(data: Any, module: str, name: str) -> bool:
    """Imports nothing: whoever has such an object has imported its module."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def table_columns(
    table: Any, files: list[Array] | None = None, ragged: Mapping[str, Any] | None = None
) -> Columns:
    """The columns of a pyarrow table.

    Args:
        table: Its chunks are used in place.
        files: Mapped files that the chunks may lie in.
        ragged: For some columns, options of `Ragged`.
    """
    for name, count in Counter(table.column_names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}. Rename all but one.")
    mappings, ragged, columns = Mappings(files or ()), ragged or {}, {}
    lacking: list[tuple[str, int]] = []
    for field, data in zip(table.schema, table.columns, strict=True):
        chunks = [chunk for chunk in data.chunks if len(chunk)] or [pa.nulls(0, field.type)]
        columns[field.name] = _column(field, chunks, mappings, ragged.get(field.name, {}), lacking)
    for name in ragged:
        if not isinstance(columns.get(name), Ragged):
            raise ValueError(f"ragged= names {name!r}, which is not a column of lists of numbers")
    if lacking:
        (name, count), *others = lacking
        more = f", and {len(others):,} more columns lack some" * bool(others)
        warn(f"Column {name!r} lacks a list in {count:,} of its rows{more}. They read as empty.")
    return columns


def _column(
    field: Any, chunks: list[Any], mappings: Mappings, options: Any, lacking: list[tuple[str, int]]
) -> Source | Columns:
    """One column. The name and the number of gaps of each `Ragged` with any go into `lacking`."""
    kind = chunks[0].type
    if is_coded(kind) and plain_type(kind) in _TEXT + _BINARY:
        return _coded([*map(as_dictionary, chunks)], mappings)
    if not mappings and (types.is_string_view(kind) or types.is_binary_view(kind)):
        chunks = [*map(plain, chunks)]  # a mapped file's text is never copied
    chunks = [*map(unwrapped, chunks)]
    kind = chunks[0].type
    if kind in _TEXT + _BINARY:
        return _strings(chunks, mappings)
    if types.is_struct(kind) and 0 < kind.num_fields == len({child.name for child in kind}):
        parts = zip(kind, zip(*(chunk.flatten() for chunk in chunks), strict=True), strict=True)
        return {child.name: _column(child, [*data], mappings, {}, lacking) for child, data in parts}
    column = (
        _ragged(field, chunks, mappings, options) if is_list(kind) else _dense(chunks, mappings)
    )
    if isinstance(column, Ragged) and (count := sum(chunk.null_count for chunk in chunks)):
        lacking.append((field.name, count))
    return Objects(chunks, mappings) if column is None else column


def unwrapped(chunk: Any) -> Any:
    """`chunk`, with its outermost level in a layout that the kernel reads, if there is one."""
    kind = chunk.type
    if is_coded(kind) and plain_type(kind) not in _TEXT + _BINARY:
        return unwrapped(plain(chunk))
    if is_list_view(kind):
        return with_items(chunk, lambda items: items)
    if not isinstance(kind, pa.BaseExtensionType) or is_json(kind):
        return chunk
    if kind == pa.bool8():
        return chunk.storage.cast(pa.bool_())
    shape = getattr(kind, "shape", None)  # Arrow's tensors, and Hugging Face's arrays
    if getattr(kind, "permutation", None) not in (None, list(range(len(shape or ())))):
        raise TypeError(f"the axes of {kind} are permuted. Store it in C order.")
    if shape and None not in shape:
        return _shaped(chunk.storage, shape)
    return unwrapped(chunk.storage)


def _shaped(storage: Any, shape: list[int]) -> Any:
    """The storage of tensors, flat or nested, with a fixed-size list for each axis."""
    rows, size, values = len(storage), math.prod(shape), storage
    present = storage.is_valid().to_numpy(zero_copy_only=False) if storage.null_count else None
    if types.is_fixed_size_list(storage.type) and storage.type.list_size == size:
        values = storage.values.slice(storage.offset * size, rows * size)
    while is_list(values.type) or types.is_fixed_size_list(values.type):
        values = values.flatten()
    if present is not None and len(values) == present.sum() * size:  # a missing row has no values
        held = present.repeat(size)
        values = values.take(pa.array(held.cumsum() - 1, mask=~held))
    if len(values) != rows * size:
        return storage
    for axis in reversed(range(len(shape))):
        count = rows * math.prod(shape[:axis])
        values = fixed_lists_of(values, count, shape[axis], None if axis else present)
    return values


def _strings(chunks: list[Any], mappings: Mappings) -> Strings:
    text = Buffer([mappings.view(chunk.buffers()[2]) for chunk in chunks])
    offsets = [_offsets(chunk, mappings) for chunk in chunks]
    return Strings(text, offsets, chunks[0].type in _BINARY, _present(chunks, mappings))


def _coded(chunks: list[Any], mappings: Mappings) -> Coded:
    # The chunks of a file mostly share one dictionary, which then serves them all.
    places = [_place(chunk.dictionary) for chunk in chunks]
    distinct = dict(zip(places, (chunk.dictionary for chunk in chunks), strict=True))
    parts = [part if part.type in _TEXT + _BINARY else plain(part) for part in distinct.values()]
    ends = dict(zip(distinct, np.cumsum([*map(len, parts)]), strict=True))
    spans = np.array([(ends[place] - len(distinct[place]), ends[place]) for place in places])
    codes = [chunk.indices for chunk in chunks]
    stored = Buffer([_numbers(part, part.type.to_pandas_dtype(), mappings) for part in codes])
    return Coded(_strings(parts, mappings), stored, spans, _present(codes, mappings))


def _place(array: Any) -> tuple[Any, ...]:
    return array.offset, len(array), *(part.address for part in array.buffers() if part)


def _dense(chunks: list[Any], mappings: Mappings) -> Source | None:
    present = _present(chunks, mappings)
    if present is not None and not all(map(_fits_float, chunks)):
        return None
    values: Source
    if types.is_boolean(chunks[0].type):
        values = _bits(chunks, 1, mappings)
    elif (buffer := _buffer(chunks, mappings)) is not None:
        values = Dense(buffer)
    else:
        return None
    return values if present is None else Nullable(values, present)


def _ragged(field: Any, chunks: list[Any], mappings: Mappings, options: Any) -> Source | None:
    # A missing row may still span some values, and so may the rows outside a slice.
    if any(chunk.null_count for chunk in chunks):
        chunks = [with_items(chunk, lambda items: items) for chunk in chunks]
    offsets = [_offsets(chunk, mappings) for chunk in chunks]
    steps = [chunk.values[at[0] : at[-1]] for chunk, at in zip(chunks, offsets, strict=True)]
    offsets = [at - at[0] if at[0] else at for at in offsets]
    if types.is_null(steps[0].type) and not any(map(len, steps)):
        steps = [part.cast(pa.int64()) for part in steps]
    options = _stored_padding(field) | dict(options)
    values = _buffer(steps, mappings, inner=True)
    if values is None or values.dtype.kind in "mM":
        return None
    if (dtype := options.pop("dtype", None)) is not None:
        if not np.can_cast(values.dtype, dtype):
            raise ValueError(
                f"column {field.name!r} holds {values.dtype}, which {np.dtype(dtype)} may not "
                f"hold. Convert it with types={{{field.name!r}: list[numpy.{np.dtype(dtype)}]}}."
            )
        values = Buffer(values.chunks, dtype)
    return Ragged._from_chunks(values, offsets, **options)


def _stored_padding(field: Any) -> dict[str, Any]:
    stored = json.loads((field.metadata or {}).get(PADDING_KEY, "{}"))
    return {"pad_value": stored.get("pad_value", 0), "side": stored.get("side", "right")}


def pad_alike(ours: Any, theirs: Any, chosen: Mapping[str, Any]) -> bool:
    """Whether `theirs` asks for no other padding than `ours`, the `chosen` options aside."""
    if types.is_struct(ours.type) and types.is_struct(theirs.type):
        known = {child.name: child for child in theirs.type}
        return all(pad_alike(child, known.get(child.name, child), {}) for child in ours.type)
    if PADDING_KEY not in (theirs.metadata or {}):
        return True
    first, second = (_stored_padding(field) for field in (ours, theirs))
    values = first["pad_value"], second["pad_value"]  # one may be rounded to float32
    same_value = "pad_value" in chosen or np.allclose(*values, rtol=1e-7, atol=0, equal_nan=True)
    return same_value and ("side" in chosen or first["side"] == second["side"])


def _buffer(chunks: list[Any], mappings: Mappings, inner: bool = False) -> Buffer | None:
    """The values of `chunks`, or None unless they are numbers or times, all of one shape.

    Gaps in the outermost level are the caller's concern, unless that level is itself `inner`.
    """
    shape: list[int] = []
    leaves = [*map(unwrapped, chunks)]
    while is_list(leaves[0].type) or types.is_fixed_size_list(leaves[0].type):
        if (width := _width(leaves, mappings)) is None:
            return None
        if (inner or shape) and any(_lacks_lists(chunk, len(shape)) for chunk in chunks):
            return None
        shape.append(width)
        leaves = [unwrapped(_items(leaf, width, mappings)) for leaf in leaves]
    kind = leaves[0].type
    if (dtype := _dtype(kind)) is None:
        return None
    gaps = bool(inner or shape) and any(leaf.null_count for leaf in leaves)
    if gaps and not all(map(_fits_float, leaves)):
        return None
    if gaps or types.is_boolean(kind):
        dtype = np.dtype(np.float64) if gaps and dtype.kind in "biu" else dtype
        arrays = [leaf.to_numpy(zero_copy_only=False).astype(dtype, copy=False) for leaf in leaves]
    else:
        held = dtype if kind.byte_width == dtype.itemsize else np.int32
        arrays = [_numbers(leaf, held, mappings) for leaf in leaves]
    pairs = zip(arrays, chunks, strict=True)
    return Buffer([array.reshape(len(chunk), *shape) for array, chunk in pairs], dtype)


def _numbers(chunk: Any, dtype: Any, mappings: Mappings) -> Array:
    return mappings.view(chunk.buffers()[1], dtype)[chunk.offset : chunk.offset + len(chunk)]


def _lacks_lists(chunk: Any, depth: int) -> bool:
    """Whether a list is missing `depth` levels down. What lies under a missing row is no list."""
    for _ in range(depth):
        chunk = unwrapped(chunk).flatten()
    return bool(unwrapped(chunk).null_count)


def _width(chunks: list[Any], mappings: Mappings) -> int | None:
    """The length that all these lists share, if they do."""
    if types.is_fixed_size_list(chunks[0].type):
        return int(chunks[0].type.list_size)
    widths = set()
    for chunk in filter(len, chunks):
        lengths = np.diff(_offsets(chunk, mappings))
        widths |= {int(lengths.min()), int(lengths.max())}
    return widths.pop() if len(widths) == 1 else None


def _items(chunk: Any, width: int, mappings: Mappings) -> Any:
    """The items of lists of one `width`. A chunk's `values` ignore how it was sliced."""
    first = _offsets(chunk, mappings)[0] if is_list(chunk.type) else chunk.offset * width
    return chunk.values.slice(first, len(chunk) * width)


def _offsets(chunk: Any, mappings: Mappings) -> Array:
    if not len(chunk):
        return np.zeros(1, np.int64)
    wide = types.is_large_list(chunk.type) or chunk.type in (_TEXT[1], _BINARY[1])
    offsets = mappings.view(chunk.buffers()[1], np.int64 if wide else np.int32)
    return offsets[chunk.offset : chunk.offset + len(chunk) + 1]


def _dtype(kind: Any) -> np.dtype[Any] | None:
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype())  # type: ignore[no-any-return]
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("datetime64[D]" if types.is_date32(kind) else "datetime64[ms]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    return None


def _fits_float(chunk: Any) -> bool:
    """Whether float64, which has NaN for a gap, holds these values exactly."""
    while types.is_fixed_size_list(chunk.type):
        chunk = unwrapped(chunk.flatten())
    if chunk.type not in (pa.int64(), pa.uint64()):
        return True
    import pyarrow.compute as pc

    return all(abs(end or 0) <= EXACT_IN_FLOAT for end in pc.min_max(chunk).as_py().values())


def _present(chunks: list[Any], mappings: Mappings) -> Bits | None:
    return _bits(chunks, 0, mappings) if any(chunk.null_count for chunk in chunks) else None


def _bits(chunks: list[Any], number: int, mappings: Mappings) -> Bits:
    """Buffer `number` of each chunk, as booleans. Arrow leaves out one that is all true."""
    packed = [
        np.full((chunk.offset + len(chunk)) // 8 + 1, 255, np.uint8)
        if (buffer := chunk.buffers()[number]) is None
        else mappings.view(buffer)
        for chunk in chunks
    ]
    return Bits(Buffer(packed), [chunk.offset for chunk in chunks], [*map(len, chunks)])
