"""The rule for `store[key]`, which turns indexing into gathers."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from batchline.kernels import Array, Store, lookup
from batchline.torch.vectorize import outside, runtime
from batchline.torch.vectorize.arithmetic import distance
from batchline.torch.vectorize.conversions import cast, dense, objects, reshaped
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.shapes import rearranges
from batchline.torch.vectorize.values import (
    ARRAYS,
    INT64,
    NUMBERS,
    NUMPY_ARRAYS,
    PYTHON_NUMBERS,
    TEXTS,
    ArrayRows,
    Call,
    Declined,
    Fixed,
    Foreign,
    ObjectRows,
    OneRow,
    RaggedRows,
    Unread,
    Value,
    describe,
    dtype_of,
    example_of,
    is_constant,
    type_of,
    wrap,
)

ALL = slice(None)


@dataclass(frozen=True)
class Pick:
    """A varying part of a key: one row from each start, or a window of `length` rows."""

    starts: ArrayRows
    length: int | None = None


def indexes(program: Program, call: Call) -> Value:
    """The rule for subscripts."""
    store, key = call.args[0], outside.settled(program, call.args[1])
    if isinstance(store, Fixed) and type_of(store) in ARRAYS:
        return _from_array(program, store, key)
    if isinstance(store, RaggedRows):
        return _from_runs(program, store, key)
    if isinstance(store, ArrayRows | Foreign):
        return _from_rows(program, dense(program, store), key)
    if isinstance(store, OneRow) and type(key) is int and key == 0:
        return store.row
    if isinstance(store, Unread | OneRow):
        raise Declined(f"it indexes {describe(store)} that cannot be read for a whole batch")
    if is_constant(key) and not isinstance(store, ObjectRows):
        return _constant_item(program, store, key)
    if is_constant(store) or isinstance(store, Fixed | ObjectRows):
        return each(program, store, key)
    raise Declined("a container built in the method is indexed by a value of the sample")


def _from_runs(program: Program, rows: RaggedRows, key: Value) -> Value:
    bounds = (key.start or 0, key.stop) if type(key) is slice and key.step is None else ()
    if bounds and {*map(type, bounds)} <= {int, type(None)} and bounds[0] >= 0:
        name = program.step("{}.cut({}, {})", rows, *bounds)
        return replace(rows, example=rows.example[key], name=name)
    if type_of(rows) is list:
        return each(program, listed(program, rows), key)
    return _from_rows(program, dense(program, rows), key)


def listed(program: Program, rows: RaggedRows) -> ObjectRows:
    """Lists of numbers, as the real objects."""
    if not {*map(type, rows.example)} <= PYTHON_NUMBERS:
        raise Declined("a list holds NumPy's numbers")
    return ObjectRows(rows.example, program.step("{}.lists()", rows))


def _constant_item(program: Program, store: Value, key: Any) -> Value:
    if not isinstance(store, Fixed):
        return store[key]
    if outside.is_sequence(store) and type(key) is slice:
        parts = outside.items(program, store.example)[key]
        return parts if type_of(store) is list else tuple(parts)
    if outside.is_sequence(store) or outside.is_dict(store):
        return outside.item(program, store.example, key)
    raise Declined(f"{describe(store)} has its own way of indexing")


def each(program: Program, store: Value, key: Value) -> Value:
    """Indexes Python objects one by one, as the method does. That is exact by construction."""
    kind, is_dict = type_of(store), outside.is_dict(store)
    if not (is_dict or outside.is_sequence(store) or kind in ARRAYS | TEXTS | {range}):
        raise Declined(f"{describe(store)} has its own way of indexing")
    if isinstance(store, Fixed):
        outside.require_open(program)
    if is_dict and type_of(key) is torch.Tensor:
        raise Declined("a dict is indexed by a tensor")
    columns: list[Code] = []
    holder = (
        _element(program, store, columns) if isinstance(store, ObjectRows) else example_of(store)
    )
    element = _key_code(program, key, columns, is_dict)
    example = example_of(store)[example_of(key)]
    names = ", ".join(f"e{place}" for place in range(len(columns)))
    source = columns[0] if len(columns) == 1 else f"zip({', '.join(columns)})"
    found = objects(program, example, f"[{{}}[{{}}] for {names} in {source}]", holder, element)
    if kind is list and isinstance(store, Fixed) and type(example) is int:
        program.supersede(found.name)
        packed = program.step("{}({}, {})", lookup, holder, integers(program, key))
        return replace(found, packed=packed)
    return found


def _element(program: Program, value: Value, columns: list[Code]) -> Code:
    """Adds a list to those that a comprehension runs over, and names its current element."""
    if isinstance(value, ObjectRows):
        columns.append(Code(value.name))
    else:
        columns.append(program.step("{}.tolist()", value, optional=True))
    return Code(f"e{len(columns) - 1}")


def _key_code(program: Program, key: Value, columns: list[Code], is_dict: bool) -> Code:
    if is_constant(key):
        return program.code("{}", key)
    if type(key) is tuple and not is_dict:
        return Code("".join(f"{_key_code(program, part, columns, False)}, " for part in key))
    if type(key) is slice:
        bounds = key.start, key.stop, key.step
        return Code(":".join(_key_code(program, bound, columns, False) for bound in bounds))
    if isinstance(key, ObjectRows) and (type_of(key) is int or (is_dict and type_of(key) in TEXTS)):
        return _element(program, key, columns)
    return _element(program, integers(program, key), columns)


def integers(program: Program, key: Value, *, single: bool = True) -> ArrayRows:
    """A key as int64. Booleans and torch's uint8 are masks, not positions."""
    rows = dense(program, key)
    is_mask = type(rows.example) is torch.Tensor and rows.dtype == np.uint8
    if rows.dtype.kind not in "iu" or is_mask or (single and rows.shape):
        raise Declined("an index is not a single integer")
    return cast(program, rows, INT64)


def pick(program: Program, part: Value) -> Pick:
    if type(part) is not slice:
        return Pick(integers(program, part))
    if part.start is None or part.stop is None or not (part.step is None or _is_one(part.step)):
        raise Declined("a slice that varies must have a start and a stop, and no step")
    start = integers(program, part.start)
    length = distance(start, integers(program, part.stop))
    if length <= 0:
        raise Declined("a slice that varies is empty")
    return Pick(start, length)


def _is_one(step: Value) -> bool:
    return type(step) is int and step == 1


def _parts(key: Value) -> tuple[Value, ...]:
    return key if type(key) is tuple else (key,)


def _is_integer(part: Value) -> bool:
    example = example_of(part)
    is_single = type(example) in NUMBERS or (type(example) in ARRAYS and not example.ndim)
    return is_single and dtype_of(example).kind in "iu"


def _is_basic(part: Value) -> bool:
    return part is None or part is ... or type(part) is slice or _is_integer(part)


def _from_rows(program: Program, rows: ArrayRows, key: Value) -> Value:
    if rows.origin and rows.shape and all(map(_is_basic, _parts(key))):
        store, first = rows.origin  # `store[i][key]` reads only `store[i, key]`
        program.supersede(rows.name)
        part = _gather(program, store, (*first, *_parts(key)))
        return replace(part, example=rows.example[example_of(key)])
    if not is_constant(key):
        raise Declined("a computed array is indexed by a value of the sample")
    return rearranges(program, Call(lambda array: array[key], (rows,)))


def _from_array(program: Program, store: Fixed, key: Value) -> Value:
    memory, parts = outside.memory(program, store), _parts(key)
    if is_constant(key):
        if not (type(key) is str or all(map(_is_basic, parts))):
            raise Declined("a whole store is indexed by a list or a mask")
        found = store.example[key]
        if type(found) in ARRAYS and memory.dtype.kind != "O":
            return wrap(found)  # a view, in which edits show
        cell = dense(program, Fixed(memory[(*parts, ...)]))
        return replace(cell, example=found)
    if memory.dtype.kind in "OSU" and memory.ndim == 1:
        return each(program, store, key)
    if len(parts) == 2 and type(parts[1]) is list and is_constant(parts[1]):
        if not _is_basic(parts[0]):
            raise Declined("an index pairs an array with a list")
        rest = (ALL, parts[1]) if type(parts[0]) is slice else (parts[1],)
        return _from_rows(program, _from_array(program, store, parts[0]), rest)
    if type_of(key) in ARRAYS and key.example.ndim:
        return _look_up(program, store, key)
    if type(key) is slice and is_constant(key.step) and key.step is not None and key.step > 1:
        window = _gather(program, store, (slice(key.start, key.stop),))
        return _from_rows(program, window, slice(None, None, key.step))
    return _gather(program, store, parts)


def _look_up(program: Program, store: Fixed, key: Value) -> ArrayRows:
    """`store[array of integers]`."""
    if type_of(store) in NUMPY_ARRAYS and type_of(key) is torch.Tensor:
        raise Declined("an array is indexed by a tensor")
    if type_of(store) is torch.Tensor and dtype_of(key.example) == np.uint8:
        raise Declined("torch takes an index of uint8 for a mask")
    rows, example = integers(program, key, single=False), store.example[key.example]
    take = Store([outside.memory(program, store)]).take
    name = program.step("{}({}.ravel()).reshape(len(v0), *{})", take, rows, tuple(example.shape))
    dtype_of(example)
    return ArrayRows(example, name)


def _gather(program: Program, store: Fixed, parts: tuple[Value, ...]) -> ArrayRows:
    """Applies the constant parts of a key to the store as a view, and gathers from that view."""
    memory = outside.memory(program, store)
    dtype_of(memory)
    if not all(map(_is_basic, parts)):
        raise Declined("an index mixes a value of the sample with a list, an array or a mask")
    picks: dict[int, Pick] = {}  # by axis of the view
    axis = 0
    for part in parts:
        if part is ...:
            axis += memory.ndim - sum(p is not None and p is not ... for p in parts)
        elif not is_constant(part):
            picks[axis] = pick(program, part)
            axis += 1
        elif not _is_integer(part):
            axis += 1
    example = store.example[example_of(parts)]
    view = memory[tuple(part if is_constant(part) else ALL for part in parts)]
    rows = gather(program, view, picks)
    if rows.shape != tuple(example.shape):
        raise Declined("the first sample's window runs off the end")
    origin = (store, parts) if all(map(_is_integer, parts)) else None
    return replace(reshaped(program, rows, example), origin=origin)


def gather(program: Program, view: Array, picks: dict[int, Pick]) -> ArrayRows:
    """Picks along some axes of `view`. A window that starts or ends outside it raises."""
    first = picks.get(0)
    if first and len(picks) == 1:
        shape = view.shape[1:]
        if first.length is None:
            name = program.step("{}({})", Store([view]).take, first.starts)
        else:
            shape = (first.length, *shape)
            name = program.step("{}({}, {})", Store([view]).windows, first.starts, first.length)
        return ArrayRows(np.broadcast_to(view.dtype.type(0), shape), name)

    # A window is one row of a view that holds every window. Picked axes then go to the front.
    fronts, rest = list(picks), []
    for axis in range(view.ndim):
        if axis not in picks:
            rest.append(axis)
        elif length := picks[axis].length:
            program.step("{}({}, 0)", runtime.not_negative(), picks[axis].starts)
            rest.append(view.ndim)
            view = sliding_window_view(view, length, axis)
    view = view.transpose(fronts + rest)
    starts = [picks[axis].starts for axis in fronts]
    if len(starts) == 1:
        return gather(program, view, {0: Pick(starts[0])})
    template = "{}({}[" + "{}, " * len(starts) + "])"
    name = program.step(template, np.ascontiguousarray, view, *starts)
    return ArrayRows(np.broadcast_to(view.dtype.type(0), view.shape[len(starts) :]), name)


def item(program: Program, store: Value, key: Value) -> Value:
    return indexes(program, Call(operator.getitem, (store, key)))
