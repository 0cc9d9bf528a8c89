"""Rules for strings. Nothing can edit one, so the real operation is run on each, in one step."""

from functools import partial
from pathlib import PosixPath
from typing import Any

import numpy as np

from batchline.torch.vectorize import outside
from batchline.torch.vectorize.conversions import objects
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    NUMBERS,
    PYTHON_NUMBERS,
    ArrayRows,
    Call,
    Declined,
    Fixed,
    ObjectRows,
    Value,
    describe,
    example_of,
    is_constant,
    type_of,
    wrap,
)

METHODS = (
    "lower upper casefold strip lstrip rstrip split replace join format zfill startswith endswith"
)


_PLAIN = NUMBERS | {str, np.str_, PosixPath}


def is_text(value: Value) -> bool:
    return type_of(value) is str


def treats(program: Program, call: Call) -> Value:
    """The rule for a pure function of strings, paths and lists of words."""
    args = outside.settled(program, call.args)
    if not is_constant([*call.options.values()]):
        raise Declined("an option is not a constant")
    args = tuple(arg.example if _is_fixed_path(arg) else arg for arg in args)
    if is_constant(args):
        return wrap(Call(call.function, args, call.options).example())
    columns = [_column(program, arg, call.function is format) for arg in args]
    example = call.function(*example_of(args), **call.options)
    function = partial(call.function, **call.options) if call.options else call.function
    return objects(program, example, "[*map({}" + ", {}" * len(args) + ")]", function, *columns)


def _is_fixed_path(value: Value) -> bool:
    return isinstance(value, Fixed) and type_of(value) is PosixPath


def _column(program: Program, value: Value, is_format: bool) -> Any:
    if is_constant(value) or type(value) is PosixPath:
        return program.code("[{}] * len(v0)", value)
    if isinstance(value, ObjectRows) and (type_of(value) in _PLAIN or _are_words(value.example)):
        return value
    if isinstance(value, ArrayRows) and type_of(value) in NUMBERS and is_format:
        return program.code("{}.tolist()" if type_of(value) in PYTHON_NUMBERS else "{}", value)
    raise Declined(f"text is made of {describe(value)}")


def _are_words(example: Any) -> bool:
    return type(example) is list and {*map(type, example)} == {str}
