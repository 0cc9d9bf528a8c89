"""Rules for Python's own containers and builtins."""

import operator
from collections.abc import Iterator, KeysView, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batchline.torch.vectorize import frames, outside, runtime
from batchline.torch.vectorize.conversions import dense, may_be_ragged, objects, ragged
from batchline.torch.vectorize.indexing import item
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    TEXTS,
    ArrayRows,
    Call,
    Closure,
    Declined,
    Each,
    Fixed,
    Lazy,
    ObjectRows,
    RaggedRows,
    Super,
    Unread,
    Value,
    Varying,
    Whole,
    describe,
    example_of,
    is_constant,
    type_of,
)


def iterate(program: Program, value: Value) -> Iterator[Value]:
    """What a loop over `value` would give, which must be the same number for every sample."""
    value = outside.unwrapped(program, value)
    if isinstance(value, Lazy):
        return iter(value.values)
    if not isinstance(value, Fixed | ObjectRows | ArrayRows):
        if isinstance(value, Varying | Each | Whole):
            what = "a pandas object" if frames.is_pandas(value) else describe(value)
            raise Declined(f"it loops over {what}")
        return iter(value)  # type: ignore[no-any-return]
    if outside.is_dict(value):
        return iter(as_dict(program, value))
    if outside.is_sequence(value) and isinstance(value, Fixed):
        return iter(outside.items(program, value.example))
    if outside.is_sequence(value):
        program.step("{}({}, {})", runtime.sized, value, len(value.example))
    elif type_of(value) not in ARRAYS:
        raise Declined(f"it loops over {describe(value)}")
    elif isinstance(value, ObjectRows):
        value = dense(program, value)
    outside.check_size(len(value.example))
    return iter([item(program, value, place) for place in range(len(value.example))])


def as_dict(program: Program, value: Value) -> dict[Any, Value]:
    """A dict of values: the method's own, or else a new one with the same items."""
    value = outside.unwrapped(program, value)
    if type(value) is dict:
        return value
    if not outside.is_dict(value) or isinstance(value, Unread):
        raise Declined(f"{describe(value)} is used like a dict")
    if isinstance(value, Fixed):
        keys = outside.keys(program, value.example)
    else:
        keys = list(value.example)
        outside.check_size(len(keys))
        if not is_constant(keys):
            raise Declined("a dict's keys are not plain constants")
        program.step("{}({}, {})", runtime.keyed, value, keys)
    return {key: item(program, value, key) for key in keys}


def constant_key(key: Value) -> Any:
    if not is_constant(key):
        raise Declined("a dict's key is not a constant")
    return key


def loops(program: Program, call: Call) -> Value:
    """The rule for `tuple`, `list`, `zip` and `enumerate`, which only pass values along."""
    count = len(call.args) if call.function is zip else 1
    if not is_constant((*call.args[count:], *call.options.values())):
        raise Declined("an option is not a constant")
    sources = [iterate(program, arg) for arg in call.args[:count]]
    made = call.function(*sources, *call.args[count:], **call.options)
    return made if type(made) in (tuple, list) else Lazy(made)


def builds_dict(program: Program, call: Call) -> Value:
    """The rule for `dict(...)`."""
    made = {}
    if call.args:
        [source] = [outside.unwrapped(program, arg) for arg in call.args]
        if outside.is_dict(source):
            made.update(as_dict(program, source))
        else:
            pairs = (iterate(program, pair) for pair in iterate(program, source))
            made.update((constant_key(key), value) for key, value in pairs)
    return made | call.options


def views_dict(program: Program, call: Call) -> Value:
    """The rule for `.items()`, `.keys()` and `.values()`."""
    return Lazy(call.function(as_dict(program, call.args[0]), *call.args[1:], **call.options))


def appends(program: Program, call: Call) -> Value:
    """The rule for `.append()`, on a list that the method built."""
    if type(call.args[0]) is not list:
        raise Declined("it appends to a list that outlives the call")
    return call.function(*call.args, **call.options)


def updates(program: Program, call: Call) -> Value:
    """The rule for `.update()`, on a dict that the method built."""
    if type(call.args[0]) is not dict:
        raise Declined("it updates a dict that outlives the call")
    call.args[0].update(builds_dict(program, Call(dict, call.args[1:], call.options)))
    return None


def contains(program: Program, call: Call) -> bool:
    """The rule for `in`."""
    container, key = outside.unwrapped(program, call.args[0]), call.args[1]
    if is_constant(key) and isinstance(container, Fixed) and outside.is_dict(container):
        program.guard("({} in {}) is {}", key, container.example, key in container.example)
        return key in container.example
    if isinstance(container, ObjectRows) and outside.is_dict(container):
        container = as_dict(program, container)
    elif isinstance(container, Lazy):
        container = [*container.values] if isinstance(container.values, KeysView) else container
    container = outside.settled(program, container)
    if not (is_constant(key) and (type(container) is dict or is_constant(container))):
        raise Declined("`in` depends on a value of the sample")
    return key in container


def counts(program: Program, call: Call) -> Value:
    """The rule for `len`."""
    [value] = [outside.unwrapped(program, arg) for arg in call.args]
    if frames.is_pandas(value):
        return frames.length(program, value)
    if isinstance(value, RaggedRows) or (
        may_be_ragged(program, value) and type_of(value) is torch.Tensor
    ):
        return ArrayRows(
            len(value.example), program.step("{}.lengths.copy()", ragged(program, value))
        )
    if not isinstance(value, Fixed | ObjectRows | ArrayRows):
        return len(value)
    if not (
        type_of(value) in ARRAYS | TEXTS or outside.is_sequence(value) or outside.is_dict(value)
    ):
        raise Declined(f"it takes the length of {describe(value)}")
    if isinstance(value, ObjectRows):
        return objects(program, len(value.example), "[*map(len, {})]", value)
    return (
        outside.length(program, value.example) if isinstance(value, Fixed) else len(value.example)
    )


def checks_type(program: Program, call: Call) -> bool:
    """The rule for `isinstance` and `torch.is_tensor`. Every value has one exact type."""
    value, *rest = call.args
    program.insist_on_types(value)
    wanted = torch.Tensor if call.function is torch.is_tensor else outside.settled(program, *rest)
    kinds = example_of(wanted if type(wanted) is tuple else (wanted,))
    if isinstance(value, Each) and value.kind:
        value = value.kind()
    if isinstance(value, Lazy | Each | Whole | Closure) or not all(map(_is_plain_class, kinds)):
        raise Declined("isinstance is given an iterator, or a class with its own idea of instances")
    answer = issubclass(type_of(value), kinds)
    if isinstance(value, ArrayRows) and value.is_index:
        if answer != issubclass(np.int64, kinds):
            raise Declined("it asks whether the index is an int, which depends on the sampler")
        if answer != issubclass(torch.Tensor, kinds) and not program.unwrapping:
            raise Declined("it asks whether the index is a tensor, which depends on the sampler")
    return answer


def _is_plain_class(kind: Any) -> bool:
    return type(kind) in (type, type(torch.Tensor)) or kind is Mapping


def checks_callable(program: Program, call: Call) -> bool:
    """The rule for `callable`."""
    return callable(*example_of(call.args))


def inherits(program: Program, call: Call) -> Super:
    """The rule for `super`, to which `syntax` has given its arguments."""
    after, owner = call.args
    if not (isinstance(after, Fixed) and isinstance(owner, Fixed)):
        raise Declined("super is given a value of the sample")
    return Super(after.example, owner.example)


def gets(program: Program, call: Call) -> Value:
    """The rule for `.get()` and `.pop()`, with a constant key."""
    mapping = call.args[0]
    if call.function.__name__ == ".pop()" and type(mapping) is not dict:
        raise Declined("it pops from something other than a dict that it built")
    key, *default = call.args[1:]
    if isinstance(mapping, Fixed) and outside.is_dict(mapping):
        is_there = contains(program, Call(operator.contains, (mapping, key)))
        return item(program, mapping, key) if is_there else (*default, None)[0]
    return call.function(as_dict(program, mapping), constant_key(key), *default)


def looks_up(program: Program, call: Call) -> Value:
    """The rule for `getattr` and `hasattr`."""
    owner, name, *default = call.args
    if not isinstance(owner, Fixed) or type(name) is not str:
        raise Declined(f"{call.function.__name__} depends on a value of the sample")
    found = outside.attribute(program, owner.example, name)
    if call.function is hasattr:
        return found is not outside.MISSING
    return default[0] if found is outside.MISSING else found


def copies(program: Program, call: Call) -> Value:
    """The rule for `.copy()` on a dict or a list, after which the method may edit it."""
    [value] = call.args
    if isinstance(value, RaggedRows):
        return replace(value, example=value.example.copy())
    if type_of(value) not in (dict, list):
        raise Declined(f"it copies {describe(value)}")
    return dict(as_dict(program, value)) if outside.is_dict(value) else [*iterate(program, value)]
