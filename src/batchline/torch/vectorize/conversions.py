"""Rules that change what holds the numbers, or their dtype."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch

from batchline.sources.exact import EXACT_IN_FLOAT
from batchline.torch.vectorize import outside, runs, runtime
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    INT64,
    NUMBERS,
    NUMPY_ARRAYS,
    TENSOR_CLASSES,
    TEXTS,
    ArrayRows,
    Call,
    Declined,
    Fixed,
    Foreign,
    ObjectRows,
    RaggedRows,
    Unread,
    Value,
    describe,
    dtype_of,
    example_of,
    is_constant,
    shape_of,
    type_of,
    wrap,
)

_RAGGED_COST = 4  # sequences are joined, spread out and padded, and most are shorter than that
_SEQUENCES = (list, tuple)
_TYPES = [*NUMBERS, *TENSOR_CLASSES]


def size_in_bytes(example: Any) -> int:
    return prod(shape_of(example)) * dtype_of(example).itemsize


def objects(program: Program, example: Any, template: str, *parts: Any) -> ObjectRows:
    """The list that a step makes, checked to hold nothing but the example's type."""
    made = program.code(template, *parts)
    program.stores.append(example)
    kinds = program.once(type(example), lambda: frozenset({type(example)}))
    return ObjectRows(example, program.step("{}({}, {})", runtime.alike, made, kinds))


def dense(program: Program, value: Value) -> ArrayRows:
    """Any number, array or tensor, with one row for each sample."""
    if isinstance(value, ArrayRows):
        return value
    if isinstance(value, Foreign):
        return value.rows(program)
    if isinstance(value, ObjectRows) and value.packed:
        return ArrayRows(value.example, value.packed)
    if program.uneven and may_be_ragged(program, value):
        raise Declined("it treats sequences of varying length in a way that is not supported")
    if isinstance(value, RaggedRows) and type_of(value) in ARRAYS:
        return ArrayRows(value.example, program.step("{}.even({})", value, len(value.example)))
    if isinstance(value, Unread):
        raise Declined(f"it uses {describe(value)} that cannot be read for a whole batch")
    example = value.example if isinstance(value, Fixed | ObjectRows) else value
    dtype, shape, work = dtype_of(example), shape_of(example), size_in_bytes(example)
    if not isinstance(value, ObjectRows):
        one = outside.memory(program, value) if isinstance(value, Fixed) else np.array(value, dtype)
        name = program.step("{}.repeat(len(v0), 0)", one[None], optional=True, work=work)
    elif type(example) is torch.Tensor:
        outside.require_plain(example)
        parts = runtime.stack_tensors, value, example.dtype, shape
        name = program.step("{}({}, {}, {})", *parts, work=work)
    elif type(example) in NUMPY_ARRAYS:
        name = program.step("{}({}, {}, {})", runtime.stack_arrays, value, dtype, shape, work=work)
    else:
        name = program.step("{}({}, {})", np.array, value, dtype)
    if isinstance(value, ObjectRows) and len(shape) > 1:
        program.stacked.append(value)
    return ArrayRows(example, name)


def ragged(program: Program, value: Value) -> RaggedRows:
    """Any flat list of numbers, or array or tensor with axes, with a sequence for each sample."""
    if isinstance(value, RaggedRows):
        return value
    example = example_of(value)
    if type(example) is list and isinstance(value, ObjectRows):
        kinds = set(map(type, example))
        if len(kinds) != 1 or not kinds <= NUMBERS:
            raise Declined("a stored list is empty, or does not hold numbers of one type")
        name = program.step("{}({}, {})", runs.of_lists, value, *kinds)
        return RaggedRows(example, name, np.dtype(kinds.pop()))
    dtype, shape = dtype_of(example), shape_of(example)
    if not shape:
        raise Declined("a number is used as a sequence")
    if not isinstance(value, ObjectRows):
        name = program.step("{}({})", runs.of_rows, dense(program, value))
    elif type(example) is torch.Tensor:
        outside.require_plain(example)
        parts: Any = runs.of_tensors, value, example.dtype, shape[1:]
        name = program.step("{}({}, {}, {})", *parts, work=_RAGGED_COST * size_in_bytes(example))
    else:
        parts = runs.of_arrays, value, dtype, shape[1:]
        name = program.step("{}({}, {}, {})", *parts, work=_RAGGED_COST * size_in_bytes(example))
    return RaggedRows(example, name, dtype)


def may_be_ragged(program: Program, value: Value) -> bool:
    if isinstance(value, ObjectRows) and program.ragged:
        example = value.example
        if type(example) is list:
            return bool(example) and type(example[0]) in NUMBERS
        return type(example) in ARRAYS and bool(example.ndim)
    return isinstance(value, RaggedRows)


def cast_runs(
    program: Program, rows: RaggedRows, dtype: np.dtype[Any], *, singly: bool = False
) -> RaggedRows:
    """As `cast`. The example is left as it is."""
    if rows.dtype == dtype:
        return rows
    values = ArrayRows(np.empty(1, rows.dtype), program.step("{}.values", rows))
    made = cast(program, values, dtype, singly=singly)
    return RaggedRows(rows.example, program.step("{}({}, *{}[1:])", runs.Runs, made, rows), dtype)


def _convert_runs(program: Program, call: Call) -> RaggedRows:
    rows, example = ragged(program, call.args[0]), call.example()
    is_list = type(rows.example) is list
    if is_list:  # an empty one becomes an array of floats
        program.step("{}({}.lengths.all(), {})", runtime.require, rows, "a list is empty")
    if shape_of(example) != np.shape(rows.example) or not len(example):
        raise Declined("a conversion changes a sequence's shape, or the first one is empty")
    return replace(cast_runs(program, rows, dtype_of(example), singly=is_list), example=example)


def cast(
    program: Program, rows: ArrayRows, dtype: np.dtype[Any], *, singly: bool = False
) -> ArrayRows:
    """`rows` in another dtype, as NumPy values, wherever Python, NumPy and torch agree on them.

    `singly` says that the real code converts numbers one by one, which is by way of a double.
    """
    source = rows.dtype
    if source == dtype:
        return rows
    if dtype == np.float16 and source != np.float32:
        raise Declined(f"libraries round {source} to float16 in different ways")
    flat = "{}({}.ravel())" if rows.shape else "{}({})"
    if dtype.kind == "i" and source.kind in "iu" and not np.can_cast(source, dtype):
        program.step(flat, runtime.within(-np.iinfo(dtype).min), rows)
    elif dtype.kind in "iu" and not np.can_cast(source, dtype):
        limits = np.iinfo(dtype)
        program.step("{}({}, {}, {})", runtime.between, rows, limits.min, limits.max)
    elif source == INT64 and dtype.kind == "f" and (singly or not rows.shape):
        program.step(flat, runtime.within(EXACT_IN_FLOAT), rows)
    elif np.float16 in (source, dtype):
        program.step("{}({}, -{}, {})", runtime.between, rows, np.inf, np.inf)  # no NaN
    program.traps |= source.kind == "f" and dtype.itemsize < source.itemsize
    example = np.empty(rows.shape, dtype)
    name = program.step(
        "{}.astype({})", rows, dtype, optional=dtype.kind != "f", work=example.nbytes
    )
    is_same_integer = source.kind in "iu" and dtype.kind in "iu"
    return ArrayRows(example, name, terms=terms_of(rows) if is_same_integer else None)


def terms_of(integer: Value) -> dict[str, int]:
    return (
        (integer.terms or {integer.name: 1})
        if isinstance(integer, ArrayRows)
        else {"": int(integer)}
    )


def reshaped(program: Program, rows: ArrayRows, example: Any) -> ArrayRows:
    """The numbers of `rows`, in order, standing for `example`, which has their dtype."""
    shape = shape_of(example)
    if shape == rows.shape:
        return replace(rows, example=example, origin=None, is_index=False)
    name = program.step("{}.reshape(len(v0), *{})", rows, shape, optional=True)
    return ArrayRows(example, name, owner=rows.owner or rows.name)


def become(program: Program, rows: ArrayRows, example: Any) -> ArrayRows:
    """The numbers of `rows` in the type, dtype and shape of `example`."""
    if prod(shape_of(example)) != prod(rows.shape):
        raise Declined("a conversion changes the number of elements")
    return reshaped(program, cast(program, rows, dtype_of(example)), example)


def with_constant_options(program: Program, call: Call) -> Call:
    """`call`, whose arguments after the first are shown to be constants or types of number."""
    args = [outside.settled(program, arg) for arg in call.args[1:]]
    options = {name: outside.settled(program, arg) for name, arg in call.options.items()}
    for arg in (*args, *options.values()):
        is_type = isinstance(arg, Fixed) and any(arg.example is kind for kind in _TYPES)
        if not (is_type or is_constant(arg)):
            raise Declined(f"an option is {describe(arg)} that is not a constant")
    if not call.args or "out" in options:
        raise Declined("the data must be the first argument, and there can be no out=")
    return Call(call.function, (call.args[0], *args), options)


def converts(program: Program, call: Call) -> Value:
    """The rule for an operation that keeps each number, in whatever type and dtype it chooses."""
    call = with_constant_options(program, call)
    require_cpu(call)
    source = outside.settled(program, call.args[0])
    call = replace(call, args=(source, *call.args[1:]))
    if is_constant(source):
        return wrap(call.example())
    if (
        isinstance(source, ObjectRows)
        and type_of(source) in TEXTS
        and call.function in (int, float)
    ):
        if call.args[1:] or call.options:
            raise Declined("text is parsed with options")
        return objects(program, call.example(), "[*map({}, {})]", call.function, source)
    if type_of(source) is not torch.Tensor and call.function not in NUMBERS:
        program.note("conversion to arrays and tensors")
    if may_be_ragged(program, source) and call.function not in NUMBERS:
        return _convert_runs(program, call)
    if type_of(source) in _SEQUENCES and call.function is not bool:
        return _from_sequence(program, call)
    rows = dense(program, source)
    return become(program, rows, call.example())


def constructs(program: Program, call: Call) -> Value:
    """The rule for `torch.FloatTensor` and its kin, which take a number to mean a size."""
    source = call.args[0] if len(call.args) == 1 else None
    is_array = type_of(source) in ARRAYS and source.example.ndim  # type: ignore[union-attr]
    if not (is_array or type_of(source) is list):
        raise Declined("a tensor class is given what may be a size, not a list or an array")
    return converts(program, call)


def creates(program: Program, call: Call) -> Value:
    """The rule for a function of constants alone, such as `torch.ones`."""
    call = with_constant_options(program, replace(call, args=(None, *call.args)))
    require_cpu(call)
    return wrap(replace(call, args=call.args[1:]).example())


def fills(program: Program, call: Call) -> Value:
    """The rule for `ones_like` and `zeros_like`."""
    call = with_constant_options(program, call)
    require_cpu(call)
    if call.args[1:] or call.options.keys() - {"dtype"}:
        raise Declined("an array is made like another, with options other than its dtype")
    source, example = call.args[0], call.example()
    fill = int(call.function.__name__ == "ones_like")
    if not may_be_ragged(program, source):
        dense(program, source)
        return wrap(example)
    rows = _convert_runs(program, call)
    return replace(rows, name=program.step("{}.filled({})", rows, fill))


def require_cpu(call: Call) -> None:
    """Checked before the operation is tried, since starting a GPU would break forked workers."""
    places = [call.options["device"]] if call.options.get("device") is not None else []
    if call.function is torch.as_tensor or type_of(call.args[0]) is torch.Tensor:
        places += [arg for arg in call.args[1:] if type(arg) in (str, int, torch.device)]
    if any(str(place) != "cpu" for place in places):
        raise Declined("a sample is moved to another device")
    if call.options.get("pin_memory") or call.options.get("requires_grad"):
        raise Declined("a sample is pinned, or requires a gradient")


def _from_sequence(program: Program, call: Call) -> ArrayRows:
    source = call.args[0]
    leaves = _leaves(source)
    parts = [
        from_lists(program, leaf) if type_of(leaf) in _SEQUENCES else dense(program, leaf)
        for leaf in leaves
    ]
    example = call.example()
    dtype = dtype_of(example)
    parts = [cast(program, part, dtype, singly=True) for part in parts]
    return become(program, side_by_side(program, parts), example)


def _leaves(value: Value) -> list[Value]:
    if type(value) in _SEQUENCES:
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def from_lists(program: Program, lists: Value) -> ArrayRows:
    """Stored lists of numbers. All leaves must be of one type, which settles the dtype."""
    if isinstance(lists, RaggedRows) and lists.example:
        name = program.step("{}.even({})", lists, len(lists.example))
        return ArrayRows(np.array(lists.example, lists.dtype), name)
    if not isinstance(lists, ObjectRows):
        raise Declined(f"{describe(lists)} cannot be made an array for a whole batch")
    kinds = frozenset(map(type, _leaves(lists.example)))
    if len(kinds) != 1 or not kinds <= NUMBERS:
        names = " and ".join(sorted(kind.__name__ for kind in kinds)) or "nothing"
        raise Declined(f"a stored list holds {names}, not numbers of one type")
    example: Any = np.array(lists.example, *kinds)
    parts = runtime.stack_lists, lists, example.shape, kinds, example.dtype
    return ArrayRows(example, program.step("{}({}, {}, {}, {})", *parts))


def side_by_side(program: Program, parts: list[ArrayRows]) -> ArrayRows:
    """Parts of one dtype, flattened and joined."""
    if len(parts) == 1:
        return parts[0]
    flat = [reshaped(program, part, np.empty(prod(part.shape), part.dtype)) for part in parts]
    example = np.concatenate([part.example for part in flat])
    template = "{}((" + "{}, " * len(flat) + "), 1)"
    return ArrayRows(example, program.step(template, np.concatenate, *flat, work=example.nbytes))
