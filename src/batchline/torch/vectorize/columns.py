"""Rules for what a `collate_fn` does with the samples as a whole.

Each is given the analysis, since some call the user's functions, and a call with an `Each` or a
`Whole` among its arguments.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch

from batchline.torch.vectorize import containers, conversions, loops, outside, runtime
from batchline.torch.vectorize.conversions import cast, cast_runs, dense, ragged
from batchline.torch.vectorize.delivery import Delivery
from batchline.torch.vectorize.indexing import item as item_of
from batchline.torch.vectorize.interpreter import Semantics
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    TENSOR_CLASSES,
    Call,
    Declined,
    Each,
    Lazy,
    ObjectRows,
    Record,
    Spread,
    Unread,
    Value,
    Varying,
    Whole,
    describe,
    dtype_of,
    example_of,
    is_constant,
    parts_in,
    type_of,
)

Rule: TypeAlias = Callable[[Semantics, Call], Value]

_METHODS = (  # of tensors and arrays, which edit nothing
    "long int float double bool clone contiguous t transpose permute unsqueeze squeeze view "
    "reshape flatten size ne eq sum masked_fill astype"
)


def concern(call: Call) -> bool:
    """Whether these rules apply."""
    arguments = parts_in([call.args, call.options])
    return any(isinstance(part, Each | Whole) for part in arguments)


def in_order(program: Program, rows: Any, each: Each) -> Code:
    """The array `rows`, in the order in which `each` has the samples."""
    return (
        program.code("{}[{}]", rows, Code(each.order)) if each.order else program.code("{}", rows)
    )


def samples_of(value: Value) -> Each:
    if not (isinstance(value, Each) and value.kind):
        raise Declined(f"{describe(value)} is used as a list of the samples")
    return value


def _iterable(value: Value) -> Each:
    if not isinstance(value, Each):
        raise Declined(f"{describe(value)} is mixed with a list of the samples")
    return value


def _zips(semantics: Semantics, call: Call) -> Value:
    match call.args:
        case [Spread(each)]:
            parts = containers.iterate(semantics.program, each.item)
            return Lazy(iter([Each(part, tuple, each.order) for part in parts]))
    if not any(isinstance(arg, Each) for arg in call.args):
        return containers.loops(semantics.program, call)
    sources = [*map(_iterable, call.args)]
    if len({each.order for each in sources}) > 1:
        raise Declined("it zips samples that are sorted in different ways")
    return Each(tuple(each.item for each in sources), None, sources[0].order)


def _collects(semantics: Semantics, call: Call) -> Value:
    [source] = call.args
    if not isinstance(source, Each):
        return containers.loops(semantics.program, call)
    return replace(source, kind=call.function)  # type: ignore[arg-type]


def maps(semantics: Semantics, call: Call) -> Value:
    function, source = call.args
    if not isinstance(source, Each):
        parts = containers.iterate(semantics.program, source)
        return Lazy(semantics.call(function, loops.resolved(part)) for part in parts)
    with loops.one_round(semantics.program, source, call.args):
        return Each(semantics.call(function, source.item), None, source.order)


def _sorts(semantics: Semantics, call: Call) -> Value:
    program, [source] = semantics.program, call.args
    each, options = _iterable(source), dict(call.options)
    function, reverse = options.pop("key", None), options.pop("reverse", False)
    key = each.item if function is None else maps(semantics, Call(map, (function, each))).item
    if options or type_of(key) is not int or type(reverse) is not bool:
        raise Declined("the samples are sorted by something other than an int")
    keys = in_order(program, dense(program, key), each)
    order = program.step(
        "(~{}).argsort(kind='stable')" if reverse else "{}.argsort(kind='stable')", keys
    )
    if each.order:
        order = program.step("{}[{}]", Code(each.order), order)
    if call.function is sorted:
        return Each(each.item, list, order)
    if each.kind is not list:
        raise Declined("it sorts a tuple in place")
    each.order = order
    return None


def _counts(semantics: Semantics, call: Call) -> Value:
    [value] = call.args
    if isinstance(value, Whole):
        return _repeats(semantics, call)
    if not isinstance(value, Each):
        return containers.counts(semantics.program, call)
    samples_of(value)
    return Whole(semantics.program.step("len(v0)"))


def _reduces(semantics: Semantics, call: Call) -> Value:
    if not isinstance(call.args[0], Each):
        return _repeats(semantics, call)
    program, [each] = semantics.program, call.args
    if call.options or type_of(each.item) is not int:
        raise Declined(f"{call.function.__name__} is given something other than ints")
    program.insist_on_types(each.item)
    return Whole(program.step("{}({}.tolist())", call.function, dense(program, each.item)))


def _indexes(semantics: Semantics, call: Call) -> Value:
    """`batch[0]` is good for its keys and its types, which every sample has."""
    store, key = call.args
    if isinstance(store, Whole):
        return _repeats(semantics, call)
    if not isinstance(store, Each):
        return item_of(semantics.program, store, key)
    if type(key) is not int or key not in (0, -1):
        raise Declined("it picks out some of the samples")
    return _outline(semantics.program, samples_of(store).item)


def _outline(program: Program, value: Value) -> Value:
    if isinstance(value, Record):
        return replace(value, fields=_outline(program, value.fields))
    if type_of(value) is dict:
        fields = containers.as_dict(program, value).items()
        return {key: _outline(program, part) for key, part in fields}
    if type_of(value) is tuple:
        return tuple(_outline(program, part) for part in containers.iterate(program, value))
    program.insist_on_types(value)
    return value if is_constant(value) else Unread(example_of(value), is_typed=True)


def _as_call_on_two(program: Program, call: Call) -> tuple[Each, Any]:
    """The samples that a function is given, and what it makes of two like the first."""
    call = conversions.with_constant_options(program, call)
    conversions.require_cpu(call)
    each = samples_of(call.args[0])
    assert each.kind is not None
    return each, replace(call, args=(each.kind([each.item] * 2), *call.args[1:])).example()


def _deliver(program: Program, array: Code, example: Any) -> Whole:
    if type(example) is torch.Tensor:
        return program.whole("{}({}.copy())", torch.from_numpy, array)
    return program.whole("{}.copy()", array)


def stacked(program: Program, each: Each, example: Any) -> Whole:
    """The samples along a new first axis, in the type and dtype of `example`."""
    item, dtype = outside.settled(program, each.item), dtype_of(example)
    if conversions.may_be_ragged(program, item):
        runs = cast_runs(program, ragged(program, item), dtype, singly=type_of(item) is list)
        if np.shape(runs.example) != tuple(example.shape[1:]):
            raise Declined("stacking changes the shape of the samples")
        program.step("{}({}.width, {})", runtime.require, runs, "the samples are empty")
        array = program.code("{}.even()", runs)
    else:
        if type_of(item) in (list, tuple):
            item = conversions.converts(program, Call(np.array, (item, dtype)))
        rows = cast(program, dense(program, item), dtype, singly=True)
        shape = tuple(example.shape[1:])
        array = program.code(
            "{}" if shape == rows.shape else "{}.reshape(len(v0), *{})", rows, shape
        )
    return _deliver(program, in_order(program, array, each), example)


def _converts(semantics: Semantics, call: Call) -> Value:
    if not isinstance(call.args[0], Each):
        return _repeats(semantics, call)
    program, item = semantics.program, call.args[0].item
    if isinstance(item, ObjectRows) and type_of(item) in ARRAYS:
        return as_written(program, call)
    return stacked(program, *_as_call_on_two(program, call))


def _joins(semantics: Semantics, call: Call) -> Value:
    if not isinstance(call.args[0], Each):
        return _repeats(semantics, call)
    program, item = semantics.program, call.args[0].item
    if isinstance(item, ObjectRows):
        return as_written(program, call)
    axes = [*call.args[1:], *(call.options.get(name, 0) for name in ("dim", "axis"))]
    if call.options.keys() - {"dim", "axis"} or any(type(x) is not int or x for x in axes):
        raise Declined("the samples are joined along an axis other than the first")
    each, example = _as_call_on_two(program, call)
    if call.function.__name__ == "stack":
        return stacked(program, each, example)
    runs = ragged(program, item)
    if runs.dtype != dtype_of(example) or type_of(item) not in ARRAYS:
        raise Declined("what is joined is not an array")
    return _deliver(
        program, program.code("{}.joined()", runs_in_order(program, runs, each)), example
    )


def runs_in_order(program: Program, runs: Value, each: Each) -> Value:
    return program.step("{}.take({})", runs, Code(each.order)) if each.order else runs


def as_written(program: Program, call: Call) -> Whole:
    """Where the samples are real objects, there is nothing quicker than the real call."""
    conversions.require_cpu(call := conversions.with_constant_options(program, call))
    each = samples_of(call.args[0])
    return really(program, replace(call, args=(Whole(Delivery(program).of(each)), *call.args[1:])))


def _repeats(semantics: Semantics, call: Call) -> Whole:
    """An operation on what the batch has one of, which the program does as it is written."""
    program = semantics.program
    outside.require_open(program)
    arguments = [*parts_in([call.args, call.options])]
    if program.in_sample or any(isinstance(part, Each | Varying) for part in arguments):
        raise Declined("it mixes single samples with the batch")
    if "out" in call.options or any(_may_be_device(part) for part in arguments):
        raise Declined("the batch is moved to a device, or written into another tensor")
    return really(program, call)


def _may_be_device(part: Value) -> bool:
    return type(part) in (str, torch.device)


def really(program: Program, call: Call) -> Whole:
    delivery = Delivery(program)
    options = delivery.of(call.options)
    return program.whole("{}(*{}, **{})", call.function, delivery.of(call.args), options)


def _passes_on(rule: Callable[[Program, Call], Value]) -> Rule:
    return lambda semantics, call: rule(semantics.program, call)


def _of(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


_TABLE: dict[Rule, list[Any]] = {
    _zips: [zip],
    _collects: [list, tuple],
    maps: [map],
    _sorts: [sorted, ".sort()"],
    _counts: [len],
    _reduces: [max, min, sum],
    _indexes: [operator.getitem],
    _converts: [torch.tensor, torch.as_tensor, np.array, np.asarray, *TENSOR_CLASSES],
    _joins: [torch.stack, torch.cat, np.stack, np.concatenate],
    _repeats: [
        *_of(operator, "add sub mul truediv floordiv neg eq ne lt le gt ge"),
        *_of(torch, "from_numpy ones_like zeros_like zeros ones arange"),
        *(f".{name}()" for name in _METHODS.split()),
        ".T",
        ".shape",
    ],
    _passes_on(containers.builds_dict): [dict],
    _passes_on(containers.views_dict): [".items()", ".keys()", ".values()"],
    _passes_on(containers.appends): [".append()"],
    _passes_on(containers.updates): [".update()"],
    _passes_on(containers.gets): [".get()", ".pop()"],
    _passes_on(containers.contains): [operator.contains],
    _passes_on(containers.checks_type): [isinstance],
}
_RULES = {
    operation if isinstance(operation, str) else id(operation): rule
    for rule, operations in _TABLE.items()
    for operation in operations
}


def for_operation(operation: Any) -> Rule | None:
    """The rule for a function, or for a member as `rules` names it."""
    return _RULES.get(operation if isinstance(operation, str) else id(operation))
