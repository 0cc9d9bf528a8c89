"""Rows of HDF5 datasets, read in one call."""

from typing import Any

import h5py
import numpy as np

from batchline.kernels import Array, checked_rows
from batchline.torch.vectorize import outside
from batchline.torch.vectorize.conversions import size_in_bytes
from batchline.torch.vectorize.indexing import integers, item
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ArrayRows,
    Call,
    Declined,
    Fixed,
    Value,
    dtype_of,
    example_of,
    is_constant,
    type_of,
)


def _member(program: Program, call: Call) -> Fixed:
    group, name = example_of(call.args)
    if type(call.args[1]) is not str or type(group) not in (h5py.File, h5py.Group):
        raise Declined("a member of an HDF5 file is chosen by a value of the sample")
    member = group[name]
    if _is_read_only(group):
        program.guard("{}.id.valid", group)
        program.note("h5py rows", heavy=True, timeless=True)
    else:
        outside.require_open(program)
        program.guard("{}[{}] == {}", group, name, member)
    return Fixed(member)


def _is_read_only(node: Any) -> bool:
    file = node.file
    return bool(file.mode == "r" and not file.swmr_mode)


def _rows(program: Program, call: Call) -> Value:
    data, key = call.args[0].example, outside.settled(program, call.args[1])
    first, *rest = key if type(key) is tuple else [key]
    if type(data) is not h5py.Dataset or is_constant(first) or not is_constant(rest):
        raise Declined("an HDF5 dataset is indexed by something other than a row's number")
    if type_of(first) not in (int, np.int64) or any(type(part) is list for part in rest):
        raise Declined("an HDF5 dataset is indexed by a slice, an array or a list")
    if not (timeless := _is_read_only(data)):
        outside.require_open(program)
    example, row = call.example(), data[example_of(first)]
    dtype_of(row)
    program.guard("{0}.id.valid and {0}.shape == {1}", data, data.shape)
    parts = _take, data, len(data), integers(program, first)
    rows = ArrayRows(row, program.step("{}({}, {}, {})", *parts, work=size_in_bytes(row) // 16))
    program.note("h5py rows", heavy=True, timeless=timeless)
    if not rest:
        return rows
    return ArrayRows(example, item(program, rows, tuple(rest)).name, owner=rows.name)


def _take(data: Any, count: int, rows: Array) -> Array:
    wanted, places = np.unique(checked_rows(rows, count), return_inverse=True)
    return data[wanted][places]  # type: ignore[no-any-return]


SUMMARIES = {"Group.__getitem__": _member, "Dataset.__getitem__": _rows}
