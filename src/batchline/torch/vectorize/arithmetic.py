"""Rules for elementwise operators.

Only operations with one right answer are here: integer arithmetic, comparisons, and the four that
IEEE 754 rounds exactly. Powers, roots and the like may differ in the last bit between a library's
vector and scalar code.
"""

import operator
from dataclasses import replace
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from batchline.torch.vectorize import outside, runs, runtime, texts
from batchline.torch.vectorize.conversions import (
    become,
    cast,
    dense,
    ragged,
    reshaped,
    size_in_bytes,
    terms_of,
)
from batchline.torch.vectorize.program import INDEX, Program
from batchline.torch.vectorize.values import (
    INT64,
    NUMBERS,
    NUMPY_ARRAYS,
    PYTHON_NUMBERS,
    ArrayRows,
    Call,
    Declined,
    RaggedRows,
    Value,
    dtype_of,
    example_of,
    is_constant,
    shape_of,
    type_of,
    wrap,
)

_HALF_RANGE = 1 << 62


def calculates(program: Program, call: Call) -> Value:
    """The rule for `+`, `-`, `*`, `/`, and for `//` and `%` on integers."""
    if is_constant(call.args):
        return wrap(call.example())
    if call.function is operator.add and {type(arg) for arg in call.args} in ({tuple}, {list}):
        return call.args[0] + call.args[1]
    is_path = call.function is operator.truediv and type_of(call.args[0]) is PosixPath
    if is_path or (call.function is operator.add and all(map(texts.is_text, call.args))):
        return texts.treats(program, call)
    if call.function is operator.add and {*map(type_of, call.args)} == {list}:
        return _join_lists(program, call)
    left, right = operands = _operands(program, call)
    example = call.example()
    dtype = dtype_of(example)
    if dtype.kind == "b" or dtype == np.float16:
        raise Declined(f"arithmetic in {dtype} differs between libraries")
    if call.function in (operator.floordiv, operator.mod) and dtype.kind == "f":
        raise Declined("// and % on floats differ between libraries")
    if call.function is operator.truediv and type_of(right) is torch.Tensor is not type_of(left):
        raise Declined("torch divides a number by a tensor in two roundings")
    if call.function in (operator.truediv, operator.floordiv, operator.mod):
        program.traps |= isinstance(right, ArrayRows) or not right
        if type(example) in PYTHON_NUMBERS and isinstance(right, ArrayRows):
            program.step("{}({}.all(), {})", runtime.require, right, "a divisor is zero")
    # Comparing the index gives a bool that, unless it is Python's, is no number to calculate with.
    truths = [dtype_of(example_of(operand)).kind == "b" for operand in operands]
    as_truths = all(truths) or (any(truths) and call.function is operator.sub)
    is_index = _follows_index(call, is_safe=dtype == INT64 and not as_truths)
    if dtype.kind != "f" and not shape_of(example):
        result = become(program, _integer(program, call.function, operands), example)
        return replace(result, is_index=is_index)
    program.traps |= dtype.kind == "f"
    return _elementwise(program, call.function, operands, dtype, example)


def _join_lists(program: Program, call: Call) -> RaggedRows:
    """As in `[start] + ids + [end]`."""
    args = outside.settled(program, call.args)
    example = operator.add(*example_of(args))
    if {*map(type, example)} != {int}:
        raise Declined("lists are joined that hold something other than ints")
    parts = [
        program.step("{}([{}] * len(v0), int)", runs.of_lists, part)
        if is_constant(part)
        else ragged(program, part)
        for part in args
    ]
    return RaggedRows(example, program.step("{}.followed_by({})", *parts), INT64)


def compares(program: Program, call: Call) -> Value:
    """The rule for `==`, `<` and their kin."""
    args = outside.settled(program, call.args)
    if is_constant(args):
        return replace(call, args=args).example()
    if call.args[0] is INDEX and call.function is operator.lt and _is_zero(call.args[1]):
        program.step("{}(v0, 0)", runtime.not_negative())  # so that `if index < 0:` is settled
        return False
    operands = _operands(program, call)
    common = dtype_of(operator.add(*example_of(call.args)))
    if common == np.float16:
        raise Declined("comparisons in float16 differ between libraries")
    is_index = _follows_index(call, is_safe=common.kind in "iu")
    result = _elementwise(program, call.function, operands, common, call.example())
    return replace(result, is_index=is_index and not result.shape)


def negates(program: Program, call: Call) -> Value:
    """The rule for unary minus."""
    if is_constant(call.args):
        return wrap(call.example())
    program.insist_on_types(*call.args)
    rows = dense(program, call.args[0])
    example = call.example()
    _follows_index(call, is_safe=rows.dtype.kind != "b")
    if rows.dtype.kind != "f" and not rows.shape:
        result = become(program, _integer(program, operator.mul, [rows, -1]), example)
        return replace(result, is_index=rows.is_index)
    return ArrayRows(example, program.step("-{}", rows, optional=True, work=size_in_bytes(example)))


def folds(program: Program, call: Call) -> Value:
    """The rule for a pure function that is allowed on constants only."""
    args = outside.settled(program, call.args)
    if not is_constant((*args, *call.options.values())):
        raise Declined(f"{call.function.__name__} is allowed on constants only")
    return wrap(replace(call, args=args).example())


def _follows_index(call: Call, *, is_safe: bool) -> bool:
    """Whether an operand has the index's type, which is refused where that could show."""
    follows = any(isinstance(arg, ArrayRows) and arg.is_index for arg in call.args)
    if follows and not is_safe:
        raise Declined("the result depends on whether the index is an int; int() would settle it")
    return follows


def _is_zero(value: Value) -> bool:
    return type(value) is int and value == 0


def _operands(program: Program, call: Call) -> list[Value]:
    program.insist_on_types(*call.args)
    left, right = map(type_of, call.args)
    if (right is torch.Tensor and left not in PYTHON_NUMBERS | {right}) or (
        left is torch.Tensor and right in NUMPY_ARRAYS
    ):
        raise Declined("an operator mixes NumPy and torch")
    operands: list[Value] = [
        arg if type(arg) in NUMBERS else dense(program, arg) for arg in call.args
    ]
    if any(type(arg) in (int, np.int64) and abs(int(arg)) > 1 << 53 for arg in operands):
        raise Declined("a constant is too large to calculate with exactly")
    return operands


def _elementwise(
    program: Program, function: Any, operands: list[Value], dtype: np.dtype[Any], example: Any
) -> ArrayRows:
    """Casts both sides first, as the real operation does, so batching cannot change promotion."""
    axes, sides = len(shape_of(example)), []
    for operand in operands:
        if isinstance(operand, ArrayRows):
            aligned = np.empty((1,) * (axes - len(operand.shape)) + operand.shape, dtype)
            sides.append(reshaped(program, cast(program, operand, dtype), aligned))
        else:
            sides.append(_operand(program, operand, dtype))
    return ArrayRows(
        example, program.step("{}({}, {})", function, *sides, work=size_in_bytes(example))
    )


def _operand(program: Program, number: Any, dtype: np.dtype[Any]) -> Any:
    """A constant as an array: the same one each time, so that repeated steps are recognised."""
    number = number if type(number) in PYTHON_NUMBERS else number.item()
    return program.once((repr(number), dtype), lambda: np.array(number, dtype))


def _integer(program: Program, function: Any, operands: list[Value]) -> ArrayRows:
    """Arithmetic on single integers, which must not overflow, since Python's own cannot."""
    sides = [cast(program, x, INT64) if isinstance(x, ArrayRows) else int(x) for x in operands]
    factors = [abs(side) for side in sides if type(side) is int]
    limit = _HALF_RANGE - 1
    if function is operator.mul:
        limit = _HALF_RANGE // max(1, factors[0]) if factors else 1 << 31
    checks = [
        program.step("{}({})", runtime.within(limit), side, optional=True)
        for side in sides
        if isinstance(side, ArrayRows)
    ]
    arrays = [
        side if isinstance(side, ArrayRows) else _operand(program, side, INT64) for side in sides
    ]
    can_fail = function in (operator.floordiv, operator.mod)
    template = "{}({}, {})  # after" + " {}" * len(checks)
    name = program.step(template, function, *arrays, *checks, optional=not can_fail)
    return ArrayRows(0, name, terms=_terms(function, *sides))


def _terms(function: Any, left: Value, right: Value) -> dict[str, int] | None:
    if function in (operator.add, operator.sub):
        a, b = terms_of(left), terms_of(right)
        return {name: function(a.get(name, 0), b.get(name, 0)) for name in a | b}
    if function is operator.mul and int in (type(left), type(right)):
        factor, other = (left, right) if type(left) is int else (right, left)
        return {name: factor * old for name, old in terms_of(other).items()}
    return None


def distance(start: Value, stop: Value) -> int:
    """`stop - start`, if that is provably the same for every sample."""
    difference = _terms(operator.sub, stop, start) or {}
    if any(factor for name, factor in difference.items() if name):
        raise Declined("a slice's length may differ between samples")
    return difference.get("", 0)
