"""Hugging Face datasets, read straight from their Arrow tables."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batchline.introspection import is_unpatched
from batchline.kernels import Store
from batchline.torch.vectorize import arrow, columns, outside, runtime
from batchline.torch.vectorize.conversions import become, cast_runs
from batchline.torch.vectorize.indexing import integers
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    NUMBERS,
    ArrayRows,
    Call,
    Declined,
    Each,
    Fixed,
    ObjectRows,
    RaggedRows,
    Unread,
    Value,
    dtype_of,
    example_of,
    type_of,
)

_READING = "__getitem__", "__getitems__", "_getitem"
_SETTINGS = "_data _indices _info _format_type _format_columns _format_kwargs _output_all_columns"


def _row(program: Program, call: Call) -> Value:
    data, key = call.args
    return _fields(program, data, key, lambda data, row: data[row])


def _rows(program: Program, call: Call) -> Each:
    """The formats treat a batch's numbers in other ways than a single row's."""
    data, keys = call.args[0], columns.samples_of(call.args[1])
    row = _fields(program, data, keys.item, lambda data, row: data.__getitems__([row])[0])
    return replace(keys, item=row, kind=list)


def _fields(program: Program, dataset: Value, key: Value, read: Any) -> dict[str, Value]:
    if not isinstance(dataset, Fixed) or type_of(key) not in (int, np.int64):
        raise Declined("a Hugging Face dataset is indexed by something other than a row's number")
    data = dataset.example
    _guard(program, data)
    rows = integers(program, key)
    if data._indices is not None:
        chunks = [chunk.to_numpy().view(np.int64) for chunk in data._indices.column(0).chunks]
        rows = ArrayRows(0, program.step("{}({})", Store(chunks).take, rows))
    elif not data.column_names:
        raise Declined("a Hugging Face dataset has no columns")
    else:
        program.step("{}({})", runtime.within(len(data)), rows)
    formatted = data._format_columns if data._format_type else ()
    fields = {}
    for name, example in read(data, example_of(key)).items():
        column = data._data.column(name)
        if formatted is None or name in formatted:
            fields[name] = _formatted(program, arrow.read(program, column, rows), example)
        else:
            fields[name] = _plain(program, column, rows, example)
    program.note("rows of a Hugging Face dataset", timeless=True)
    return fields


def _guard(program: Program, data: Any) -> None:
    kind = type(data)
    if (
        not is_unpatched(kind, *_READING)
        or vars(data).keys() & {*_READING}
        or any(getattr(kind, name).__qualname__ != f"Dataset.{name}" for name in _READING)
    ):
        raise Declined("a Hugging Face dataset reads its rows in a way of its own")
    for name in _READING:
        outside.method(program, data, name)
    for name in _SETTINGS.split():
        outside.attribute(program, data, name)
    outside.attribute(program, data._data, "table")
    if data._format_columns is not None:
        outside.items(program, data._format_columns)
    if data._format_type == "custom":
        raise Declined("a Hugging Face dataset has a transform")
    if data._format_type not in (None, "torch", "numpy") or outside.length(
        program, data._format_kwargs or {}
    ):
        raise Declined(f"a Hugging Face dataset has the format {data._format_type}, or options")
    features = outside.attribute(program, data._info, "features").example
    wanted = data._format_columns
    if wanted is None or data._output_all_columns:
        wanted = data.column_names
    if any(features._column_requires_decoding.get(name, True) for name in wanted):
        raise Declined("a Hugging Face dataset decodes a column, such as one of images")


def _plain(program: Program, column: Any, rows: ArrayRows, example: Any) -> Value:
    """A column as Python's objects, which is what Arrow itself makes of it."""
    found = arrow.read(program, column, rows)
    if found is None:
        return arrow.read_objects(program, column, rows, example)
    if isinstance(found, RaggedRows):
        dtype = np.dtype({"b": bool, "f": float}.get(found.dtype.kind, int))
        return replace(cast_runs(program, found, dtype), example=example)
    return (
        become(program, found, example)
        if isinstance(found, ArrayRows)
        else replace(found, example=example)
    )


def _formatted(program: Program, found: Value, example: Any) -> Value:
    kind = type(example)
    if found is None or kind not in ARRAYS | NUMBERS | {str, np.str_}:
        return Unread(example)
    if isinstance(found, RaggedRows):
        return replace(cast_runs(program, found, dtype_of(example)), example=example)
    if kind is np.str_:
        return ObjectRows(example, program.step("[*{}({})]", np.array, found, optional=True))
    if not isinstance(found, ArrayRows):
        return replace(found, example=example)
    if kind is not torch.Tensor and found.dtype.kind == "f":  # a NaN can change the others' type
        program.step("{}({}, -{}, {})", runtime.between, found, np.inf, np.inf)
    return become(program, found, example)


SUMMARIES = {"Dataset.__getitem__": _row, "Dataset.__getitems__": _rows}
