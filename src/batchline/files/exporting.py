"""A table's rows as pyarrow tables, a few megabytes at a time."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchline.errors import annotate
from batchline.kernels import Array, Indices
from batchline.sources.arrow import PADDING_KEY, is_arrow
from batchline.sources.arrow_columns import Coded, Nullable, Objects
from batchline.sources.arrow_types import fixed_lists_of, lists_of, plain, plain_parts
from batchline.sources.base import ColumnView, View
from batchline.sources.ragged import Ragged
from batchline.sources.strings import Strings
from batchline.sources.table import Table
from batchline.tensors import is_tensor, to_array

SLICE_BYTES = 4 << 20
MAX_SLICE_ROWS = 1 << 16


def arrow_tables(data: Any) -> Iterator[Any]:
    """The rows of Arrow data, of a list of it, or of a table that `Storable` has made."""
    if isinstance(data, Table):
        yield from _slices(data)
    elif isinstance(data, pa.Table):
        yield data
    elif isinstance(data, pa.RecordBatchReader):
        yield data.schema.empty_table()
        for batch in data:
            yield from _copies(pa.table(batch))
    elif is_arrow(data):
        yield from _slices(Table.from_arrow(data))
    elif isinstance(data, list):
        for part in data:
            yield from _copies(part) if isinstance(part, pa.Table) else arrow_tables(part)
    else:
        raise TypeError(
            f"write takes a Table and then a path, not {type(data).__name__}. Give columns their "
            "names with Table({'name': column})."
        )


def _copies(table: Any) -> Iterator[Any]:
    """Parts wait to be written, and their maker may meanwhile refill the arrays under them."""
    for part in plain_parts(table):
        yield pa.table([pa.concat_arrays(data.chunks) for data in part.columns], schema=part.schema)


def _slices(table: Table) -> Iterator[Any]:
    start, count = 0, 16
    while start < len(table) or not start:
        piece = _columns(table, np.arange(start, min(start + count, len(table))))
        yield pa.table(pa.RecordBatch.from_struct_array(piece))
        start += count
        count = min(count * SLICE_BYTES // (piece.nbytes + 1) + 1, 4 * count, MAX_SLICE_ROWS)


def _columns(table: Table, rows: Indices) -> Any:
    if not all(isinstance(name, str) for name in table.column_names):
        raise TypeError("a file's columns need names: make the table from a dict with str keys")
    rows, fields, arrays = table._stored_rows(rows), [], []
    for name, column in table._columns.items():
        try:
            arrays.append(_values(column, rows))
        except (TypeError, ValueError, NotImplementedError) as error:
            annotate(error, f"(in column {name!r})")
            raise
        fields.append(pa.field(name, arrays[-1].type, metadata=_padding(column)))
    return pa.StructArray.from_arrays(arrays, fields=fields)


def _values(source: Any, rows: Indices) -> Any:
    """Some rows of a column. Our own kinds are taken apart, so that they read back as they were."""
    kind = type(source)
    if kind in (View, ColumnView):
        return _values(source._source, source._lookup(rows))
    if kind is Table:
        return _columns(source, rows)
    if kind is Ragged:
        return _unpadded(source, rows)
    if kind in (Strings, Coded):
        return pa.array(source.take(rows), "large_binary" if source.binary else "large_string")
    if kind is Nullable:
        return _array(source.values.take(rows), ~source.present.take(rows))
    if kind is Objects:
        return plain(pa.concat_arrays(source.runs(rows)))
    return _array(source.take(rows))


def _unpadded(source: Ragged, rows: Indices) -> Any:
    starts, lengths = source._spans(rows)
    values = source._values
    steps = np.empty((lengths.sum(), *values.row_shape), values.gathered_dtype)
    values.store.copy_spans(starts, lengths, np.cumsum(lengths) - lengths, steps)
    return lists_of(_array(values.finish(steps)), lengths)


def _array(values: Any, missing: Array | None = None) -> Any:
    """An array or a tensor as Arrow values, with a fixed-size list for each further axis."""
    values = to_array(values) if is_tensor(values) else np.asarray(values)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind in "mM":
        values = _in_arrow_unit(values)
    if values.ndim == 1:
        if missing is not None and values.dtype.kind in "mM":
            missing = missing | np.isnat(values)
        return pa.array(values, mask=missing)
    rows, width, *rest = values.shape
    items = _array(values.reshape(rows * width, *rest))
    return fixed_lists_of(items, rows, width, None if missing is None else ~missing)


def _in_arrow_unit(times: Array) -> Array:
    """Arrow has days for dates, else seconds and finer, and no multiples of them."""
    unit, kind = np.datetime_data(times.dtype)[0], times.dtype.kind
    if unit in ("Y", "M", "W", "D", "h", "m"):
        unit = "D" if kind == "M" and unit.isupper() else "s"
    return times.astype(f"{kind}8[{unit}]", casting="safe", copy=False)


def _padding(column: Any) -> dict[bytes, str] | None:
    if not isinstance(column, Ragged):
        return None
    pad_value = np.frombuffer(column._fill, column._values.dtype).item()
    side = "left" if column._left else "right"
    return {PADDING_KEY: json.dumps({"pad_value": pad_value, "side": side})}
