"""Rules that move numbers about without changing them.

These need no knowledge of the operation. They run it once on arrays that hold each element's own
position, and the result says where every element goes.
"""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from batchline.torch.vectorize import outside, runtime
from batchline.torch.vectorize.conversions import (
    cast,
    dense,
    may_be_ragged,
    ragged,
    reshaped,
    side_by_side,
    size_in_bytes,
    with_constant_options,
)
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    NUMPY_NUMBERS,
    ArrayRows,
    Call,
    Declined,
    Fixed,
    OneRow,
    RaggedRows,
    Value,
    Varying,
    describe,
    dtype_of,
    type_of,
)

_FLATTENING = {"squeeze", "flatten", "ravel", "view", "reshape"}
_MAX_ELEMENTS = 1 << 20  # of a sample whose elements are numbered


def rearranges(program: Program, call: Call) -> Value:
    """The rule for an operation that picks elements of one array by position alone."""
    call = _with_positional_options(program, call)
    if isinstance(call.args[0], OneRow):
        return _only_row(program, call)
    rows = _array(program, call.args[0])
    moved = replace(call, args=(Fixed(_positions(rows, 0)), *call.args[1:])).example()
    return _pick(program, rows, moved, call.example())


def _only_row(program: Program, call: Call) -> Value:
    row, name = call.args[0].row, call.function.__name__.strip(".()")
    sizes = {*call.args[1:], *call.options.values()}
    if name not in _FLATTENING or sizes - {0, -1} or call.example().shape != row.example.shape:
        raise Declined("an array whose length varies is rearranged")
    program.step("{}(({}.lengths > 1).all(), {})", runtime.require, row, "a row is one number")
    return row


def views(program: Program, call: Call) -> Value:
    """The rule for `.view()`, which rearranges, but fails on some layouts."""
    rows = rearranges(program, call)
    for samples in program.stacked:
        program.step("{}({}, {})", runtime.strided, samples, runtime.strides_of(samples.example))
    return rows


def joins(program: Program, call: Call) -> Value:
    """The rule for an operation that picks elements of a list of arrays by position alone."""
    call = _with_positional_options(program, call)
    if type(call.args[0]) not in (list, tuple):
        raise Declined("what is joined is not a list or a tuple built in the method")
    if any(may_be_ragged(program, part) for part in call.args[0]) and _is_end_to_end(call):
        return _end_to_end(program, call)
    parts = [_array(program, part) for part in call.args[0]]
    example = call.example()
    firsts = np.cumsum([0, *(prod(part.shape) for part in parts)]).tolist()
    numbered = [Fixed(_positions(part, first)) for part, first in zip(parts, firsts, strict=False)]
    moved = replace(call, args=(numbered, *call.args[1:])).example()
    joined = side_by_side(program, [cast(program, part, dtype_of(example)) for part in parts])
    return _pick(program, joined, moved, example)


def _is_end_to_end(call: Call) -> bool:
    axes = [*call.args[1:], *call.options.values()]
    return call.function in (torch.cat, np.concatenate) and axes in ([], [0])


def _end_to_end(program: Program, call: Call) -> RaggedRows:
    example = call.example()
    first, *others = parts = [ragged(program, part) for part in call.args[0]]
    if {(x.dtype, x.example.shape[1:]) for x in parts} != {(dtype_of(example), example.shape[1:])}:
        raise Declined("sequences of different dtypes or shapes are joined")
    name = Code(first.name)
    for other in others:
        name = program.step("{}.followed_by({})", name, other, work=size_in_bytes(example))
    return RaggedRows(example, name, first.dtype)


def measures(program: Program, call: Call) -> Value:
    """The rule for an operation that looks at an array's shape or dtype, and at no element."""
    call = with_constant_options(program, call)
    if isinstance(call.args[0], Fixed):
        outside.memory(program, call.args[0])
    elif may_be_ragged(program, call.args[0]):
        return _measure_runs(program, call)
    elif isinstance(call.args[0], Varying):
        dense(program, call.args[0])
    found = call.example()
    return tuple(found) if isinstance(found, tuple) else found


def _measure_runs(program: Program, call: Call) -> Value:
    """Tries the operation on a longer example too. What follows the length is the length."""
    rows = ragged(program, call.args[0])
    example, count = rows.example, len(rows.example)
    shape = (count + 1, *example.shape[1:])
    longer = (
        example.new_empty(shape)
        if type(example) is torch.Tensor
        else np.empty_like(example, shape=shape)
    )

    def measure(found: Any, other: Any) -> Value:
        if isinstance(found, tuple):
            return tuple(map(measure, found, other))
        if found == other:
            return found
        if (found, other) != (count, count + 1):
            raise Declined("it counts the elements of an array whose length varies")
        return ArrayRows(count, program.step("{}.lengths.copy()", rows))

    return measure(call.example(), replace(call, args=(Fixed(longer), *call.args[1:])).example())


def _with_positional_options(program: Program, call: Call) -> Call:
    """Refuses such options as `order="K"` and `view(dtype)`, which look at memory."""
    call = with_constant_options(program, call)
    for option in (*call.args[1:], *call.options.values()):
        if isinstance(option, str | Fixed | torch.dtype | np.dtype):
            raise Declined("an array is rearranged with an option that is not a size or an axis")
    return call


def _array(program: Program, value: Value) -> ArrayRows:
    if type_of(value) not in ARRAYS | NUMPY_NUMBERS:
        raise Declined(f"{describe(value)} is rearranged like an array")
    rows = dense(program, value)
    if prod(rows.shape) > _MAX_ELEMENTS:
        raise Declined("it rearranges a large array, which is faster sample by sample")
    return rows


def _positions(rows: ArrayRows, first: int) -> Any:
    numbers = np.arange(first, first + prod(rows.shape)).reshape(rows.shape)
    return torch.from_numpy(numbers) if type(rows.example) is torch.Tensor else numbers


def _pick(program: Program, rows: ArrayRows, moved: Any, example: Any) -> ArrayRows:
    if dtype_of(example) != rows.dtype:
        raise Declined("rearranging an array changes its dtype")
    places, count = np.asarray(moved).ravel(), prod(rows.shape)
    start = int(places[0]) if len(places) else 0
    is_run = np.array_equal(places, np.arange(start, start + len(places)))
    if is_run and len(places) == count:
        return reshaped(program, rows, example)
    flat = reshaped(program, rows, np.empty(count, rows.dtype))
    work = size_in_bytes(example)
    if is_run:
        run = slice(start, start + len(places))
        name = program.step("{}[:, {}].copy()", flat, run, optional=True, work=work)
    else:
        work = len(places) * 8  # single elements cost the same whatever their size
        name = program.step("{}.take({}, 1)", flat, places, optional=True, work=work)
    return reshaped(program, ArrayRows(np.empty(len(places), rows.dtype), name), example)
