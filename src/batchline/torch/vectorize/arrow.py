"""Arrow columns as stores. Their chunks are read where they lie, and nothing can edit them."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchline.kernels import Array, Sequences, Store
from batchline.torch.vectorize import runtime
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.runs import Runs
from batchline.torch.vectorize.values import (
    INT64,
    ArrayRows,
    ObjectRows,
    RaggedRows,
    Unread,
    Value,
)

_MAX_UNPACKED = 1 << 26  # booleans, which are bits in Arrow and have to be copied


def read(program: Program, column: Any, rows: ArrayRows) -> Value:
    """Rows of numbers, flat lists of numbers, or strings. None for other types, or with nulls."""
    kind, chunks = column.type, [chunk for chunk in column.chunks if len(chunk)]
    if column.null_count or not chunks:
        return None
    if types.is_string(kind) or types.is_large_string(kind):
        text = Store([np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in chunks])
        strings = Sequences(text, [*map(_offsets, chunks)]).strings
        return ObjectRows("", program.step("{}({}, True)", strings, rows, optional=True))
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    numbers = _numbers([chunk.values for chunk in chunks] if is_list else chunks)
    if numbers is None:
        return None
    dtype = INT64 if numbers[0].dtype.kind in "iu" else numbers[0].dtype
    store = Store(numbers, widen=numbers[0].dtype != dtype)
    if not is_list:
        return ArrayRows(dtype.type(0), program.step("{}({})", store.take, rows, optional=True))
    sequences = Sequences(store, [*map(_offsets, chunks)])
    name = program.step("{}(*{}({}))", Runs, sequences.join, rows, optional=True)
    return RaggedRows([], name, dtype)


def read_objects(program: Program, column: Any, rows: ArrayRows, example: Any) -> Value:
    """Any other column, value by value. A null in place of one is irregular."""
    if example is None or isinstance(column.type, pa.BaseExtensionType):
        return Unread(example)
    template = "{}([{}[e].as_py() for e in {}.tolist()], {})"
    parts = runtime.alike, column, rows, frozenset({type(example)})
    return ObjectRows(example, program.step(template, *parts, optional=True))


def _numbers(chunks: list[Any]) -> list[Array] | None:
    kind = chunks[0].type
    if types.is_boolean(kind):
        is_fit = sum(map(len, chunks)) <= _MAX_UNPACKED
    else:
        is_fit = types.is_integer(kind) or types.is_floating(kind)
    if not is_fit or kind in (pa.uint64(), pa.float16()) or any(x.null_count for x in chunks):
        return None
    return [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]


def _offsets(chunk: Any) -> Array:
    kind, first, stop = chunk.type, chunk.offset, chunk.offset + len(chunk) + 1
    if types.is_fixed_size_list(kind):
        return np.arange(first, stop, dtype=np.int64) * kind.list_size  # type: ignore[no-any-return]
    is_wide = types.is_large_list(kind) or types.is_large_string(kind)
    return np.frombuffer(chunk.buffers()[1], np.int64 if is_wide else np.int32, stop)[first:]
