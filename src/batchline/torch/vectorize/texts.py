"""Rules for strings. Nothing can edit one, so the real operation is run on each, in one step."""

from functools import partial
from typing import Any

from batchline.torch.vectorize import outside
from batchline.torch.vectorize.conversions import objects
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    Call,
    Declined,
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


def is_text(value: Value) -> bool:
    return type_of(value) is str


def treats(program: Program, call: Call) -> Value:
    """The rule for a pure function of strings and lists of words."""
    args = outside.settled(program, call.args)
    if not is_constant([*call.options.values()]):
        raise Declined("an option is not a constant")
    if is_constant(args):
        return wrap(Call(call.function, args, call.options).example())
    columns = [_column(program, arg) for arg in args]
    example = call.function(*example_of(args), **call.options)
    function = partial(call.function, **call.options) if call.options else call.function
    return objects(program, example, "[*map({}" + ", {}" * len(args) + ")]", function, *columns)


def _column(program: Program, value: Value) -> Any:
    if is_constant(value):
        return program.code("[{}] * len(v0)", value)
    if isinstance(value, ObjectRows) and (is_text(value) or _are_words(value.example)):
        return value
    raise Declined(f"text is made of {describe(value)}")


def _are_words(example: Any) -> bool:
    return type(example) is list and {*map(type, example)} == {str}
