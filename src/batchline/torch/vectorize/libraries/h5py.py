"""Rows of HDF5 datasets."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import h5py
import numpy as np

from batchline.kernels import Array
from batchline.torch.vectorize import outside, runtime
from batchline.torch.vectorize.checks import identical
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
    take = (_in_file(data) if timeless else None) or partial(_one_by_one, data)
    rows = integers(program, first)
    program.step("{}({})", runtime.within(len(data)), rows)
    name = program.step("{}({} % {})", take, rows, len(data), work=size_in_bytes(row) // 16)
    program.note("h5py rows", heavy=True, timeless=timeless)
    if not rest:
        return ArrayRows(row, name)
    return ArrayRows(example, item(program, ArrayRows(row, name), tuple(rest)).name, owner=name)


def _one_by_one(data: Any, rows: Array) -> Array:
    """h5py takes longer for a list of rows than for each, since it visits every chunk between."""
    return np.array([data[row] for row in rows.tolist()])


def _in_file(data: Any) -> Callable[[Array], Array] | None:
    """A function that reads rows past h5py, if they lie in the file just as they do in memory."""
    if not hasattr(os, "pread"):
        return None
    file, offset = data.file, data.id.get_offset()
    is_plain = data.id.get_type() == h5py.h5t.py_create(data.dtype) and not data.external
    if file.driver != "sec2" or offset is None or data.id.get_storage_size() != data.nbytes:
        return None
    descriptor, dtype, shape = file.id.get_vfd_handle(), data.dtype, data.shape[1:]
    size = data.nbytes // len(data)

    def take(rows: Array) -> Array:
        found = bytearray().join(
            [os.pread(descriptor, size, offset + size * x) for x in rows.tolist()]
        )
        return np.frombuffer(found, dtype).reshape(len(rows), *shape)

    ends = np.array([0, len(data) - 1])
    return take if is_plain and identical(take(ends), _one_by_one(data, ends)) else None


SUMMARIES = {"Group.__getitem__": _member, "Dataset.__getitem__": _rows}
