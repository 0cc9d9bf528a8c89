"""Reading what lies outside the method, without running its code, and guarding what was read."""

import inspect
from collections import OrderedDict, namedtuple
from collections.abc import Sequence
from enum import EnumType
from functools import partial
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch.overrides import has_torch_function

from batchline.introspection import is_unpatched
from batchline.kernels import Array
from batchline.tensors import is_plain_tensor
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    NUMPY_ARRAYS,
    Declined,
    Fixed,
    ObjectRows,
    Record,
    Value,
    describe,
    dtype_of,
    example_of,
    is_constant,
    is_namedtuple,
    type_of,
    wrap,
)

MISSING: Any = object()
MAX_PARTS = 256  # of a container that is taken apart, since each part costs a guard or a step

_PLAIN_LOOKUPS = [
    vars(kind).get("__getattribute__") for kind in (object, tuple, ModuleType, SimpleNamespace)
]
_FIELDS = (MemberDescriptorType, type(vars(namedtuple("Pair", "first"))["first"]))
_MODULE_CALL = torch.nn.Module._wrapped_call_impl
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_DICT_WRAPPERS = {"collections.UserDict", "transformers.tokenization_utils_base.BatchEncoding"}


def in_class(kind: type, name: str, after: type | None = None) -> Any:
    """What `kind` or a base defines as `name`, else MISSING. `after` is as for `super`."""
    bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    return next((vars(base)[name] for base in bases if name in vars(base)), MISSING)


def guard_modes(program: Program) -> None:
    """The global settings that decide what torch's functions make."""
    in_mode = has_torch_function((None,))
    program.guard("{}((None,)) is {}", has_torch_function, in_mode)
    if in_mode:
        raise Declined("a torch function mode, such as a default device, is active")
    program.guard("{}() is {}", torch.get_default_dtype, torch.get_default_dtype())


def variable(program: Program, function: FunctionType, name: str) -> Value:
    """A name that `function` takes from its closure, its module or the builtins."""
    if name in function.__code__.co_freevars and function.__closure__:
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        program.binding("{}.cell_contents is {}", cell, cell.cell_contents)
        return wrap(cell.cell_contents)
    for scope in (function.__globals__, getattr(function, "__builtins__")):  # noqa: B009
        if name in scope:
            program.binding("{}[{}] is {}", scope, name, scope[name])
            return wrap(scope[name])
        program.binding("{} not in {}", name, scope)
    raise Declined(f"the name {name} is not defined")


def method(program: Program, owner: Any, name: str, after: type | None = None) -> Fixed:
    """A Python method of `owner`'s class, such as `__getitem__` or a property's getter."""
    found = in_class(type(owner), name, after)
    function: Any = found.fget if type(found) is property else found
    if type(function).__name__ not in ("function", "cython_function_or_method"):
        raise Declined(f"{type(owner).__name__}.{name} is not a method written in Python")
    if after:
        program.binding("{}({}, {}, {}) is {}", in_class, type(owner), name, after, found)
    else:
        program.binding(f"type({{}}).{name} is {{}}", owner, found)
    return Fixed(MethodType(function, owner))


def callee(program: Program, target: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """What a method, a partial or a callable object passes its call on to, and with what."""
    if type(target) is MethodType:
        return target.__func__, (target.__self__,), {}
    if type(target) is partial:
        keywords = {key: target.keywords[key] for key in keys(program, target.keywords)}
        for key in keywords:
            item(program, target.keywords, key)
        return target.func, target.args, keywords
    if in_class(type(target), "__call__") is _MODULE_CALL:
        return _forward(program, target), (), {}
    if type(in_class(type(target), "__call__")) is FunctionType:
        return method(program, target, "__call__").example, (), {}
    return None


def hooks_of(module: Any) -> list[Any]:
    """The dicts of all those that a call of an `nn.Module` would run."""
    hooks = [getattr(module, name) for name in _HOOKS]
    return hooks + [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]


def _forward(program: Program, module: Any) -> Any:
    """What calling an `nn.Module` comes to, while there are no hooks."""
    hooks = hooks_of(module)
    if any(hooks) or module._compiled_call_impl or not is_unpatched(type(module), "_call_impl"):
        raise Declined("a module has hooks, or is compiled")
    for registered in hooks:
        program.guard("not {}", registered)
    program.binding("type({}).__call__ is {}", module, _MODULE_CALL)
    return example_of(attribute(program, module, "forward"))


def bind(
    program: Program, function: FunctionType, args: Sequence[Any], options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of a call by their names, and the defaults of those that it leaves out."""
    if vars(function).keys() & {"__signature__", "__partialmethod__"}:
        raise Declined(f"{function.__name__} claims a signature other than its own")
    program.guard("{}.__defaults__ is {}", function, function.__defaults__)
    for name in function.__kwdefaults__ or ():
        item(program, function.__kwdefaults__, name)
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        given = signature.bind(*args, **options).arguments
    except TypeError:
        raise Declined("a function is given arguments in a way that is not supported") from None
    left = (each for name, each in signature.parameters.items() if name not in given)
    return given, {each.name: each.default for each in left if each.default is not each.empty}


def require_plain_lookup(kind: type) -> None:
    if in_class(kind, "__getattribute__") not in _PLAIN_LOOKUPS:
        raise Declined(f"{kind.__name__} has its own way to look up attributes")


def _require_stored(kind: type, name: str) -> None:
    inherited = type(in_class(kind, name))
    is_computed = in_class(inherited, "__get__") is not MISSING
    if is_computed and inherited not in (FunctionType, staticmethod, *_FIELDS):
        raise Declined(f"{kind.__name__}.{name} is computed by a {inherited.__name__}")


def field(program: Program, record: Any, name: str) -> Any:
    """An attribute that every instance of `record`'s class can give without running code."""
    kind = type(record)
    require_plain_lookup(kind)
    _require_stored(kind, name)
    if in_class(kind, "__getattr__") is not MISSING or issubclass(kind, ModuleType):
        raise Declined(f"{kind.__name__} has its own way to look up attributes")
    program.guard("{}({}, {}) is {}", in_class, kind, name, in_class(kind, name))
    return getattr(record, name)


def attribute(program: Program, owner: Any, name: str) -> Value:
    """A stored attribute or a bound method, or MISSING if there is none."""
    kind = type(owner)
    if kind is EnumType and name in owner.__members__:
        return wrap(owner[name])
    if kind is type and in_class(type, name) is MISSING:  # a class that holds settings
        _require_stored(owner, name)
    else:
        require_plain_lookup(kind)
        _require_stored(kind, name)
    if issubclass(kind, ModuleType) and name not in vars(owner):
        raise Declined(f"a module would have to compute {name}")
    try:
        found = in_class(kind, "__getattribute__")(owner, name)
    except AttributeError:
        if in_class(kind, "__getattr__") is not MISSING:
            raise Declined(f"{name} is left to {kind.__name__}.__getattr__") from None
        program.binding("not hasattr({}, {})", owner, name)
        return MISSING
    same = "==" if type(found) is MethodType else "is"
    if not name.isidentifier():
        raise Declined(f"{name!r} is not an ordinary attribute name")
    program.binding(f"{{}}.{name} {same} {{}}", owner, found)
    return wrap(found)


def is_dict(value: Value) -> bool:
    return type_of(value) in (dict, OrderedDict)


def is_sequence(value: Value) -> bool:
    return type_of(value) in (list, tuple) or is_namedtuple(type_of(value))


def unwrapped(program: Program, value: Value) -> Value:
    """The dict inside a `UserDict` or a tokenizer's output. Any other value is left alone."""
    if isinstance(value, Record):
        return value.fields
    kind = type_of(value)
    is_wrapper = f"{kind.__module__}.{kind.__name__}" in _DICT_WRAPPERS
    if is_wrapper and isinstance(value, ObjectRows) and type(value.example.data) is dict:
        return ObjectRows(value.example.data, program.step("[e.data for e in {}]", value))
    if is_wrapper and isinstance(value, Fixed):
        inner = attribute(program, value.example, "data")
        if is_dict(inner) and all(type(key) is str for key in keys(program, inner.example)):
            return inner
    return value


def item(program: Program, container: Any, key: Any) -> Value:
    """One item of a dict, a list or a tuple."""
    found = container[key]
    program.binding("{}[{}] is {}", container, key, found)
    return wrap(found)


def length(program: Program, container: Any) -> int:
    program.guard("len({}) == {}", container, len(container))
    return len(container)


def items(program: Program, sequence: Any) -> list[Value]:
    """All the items of a short list or tuple."""
    check_size(length(program, sequence))
    if type(sequence) is not list:
        return [wrap(part) for part in sequence]
    return [item(program, sequence, place) for place in range(len(sequence))]


def keys(program: Program, mapping: Any) -> list[Value]:
    """All the keys of a small dict, in order."""
    check_size(len(mapping))
    found = list(mapping)
    if not is_constant(found):
        raise Declined("a dict's keys are not plain constants")
    program.guard("[*{}] == {}", mapping, found)
    return found


def check_size(parts: int) -> None:
    if parts > MAX_PARTS:
        raise Declined(f"it goes through {parts:,} items one by one")


def memory(program: Program, store: Fixed) -> Array:
    """An array over the very memory of an array or a tensor, so that edits show in it."""
    require_open(program)
    program.stores.append(store.example)
    found: Array = program.once(id(store.example), lambda: _memory(program, store.example))
    return found


def require_open(program: Program) -> None:
    if program.closed:
        raise Declined("it reads data that other steps may edit")


def _memory(program: Program, store: Any) -> Array:
    if type(store) in NUMPY_ARRAYS:
        facts = "{0}.shape == {1} and {0}.strides == {2} and {0}.dtype is {3}"
        program.guard(facts, store, store.shape, store.strides, store.dtype)
        return np.asarray(store)
    if type(store) is not torch.Tensor:
        raise Declined(f"{describe(store)} is not a plain array or a plain tensor")
    require_plain(store)
    dtype_of(store)
    program.guard(
        "{0}.data_ptr() == {1} and {0}.shape == {2} and {0}.stride() == {3}"
        " and {0}.dtype is {4} and not {0}.requires_grad",
        *(store, store.data_ptr(), store.shape, store.stride(), store.dtype),
    )
    return np.from_dlpack(store)  # unlike .numpy(), this leaves the tensor resizable


def require_plain(tensor: torch.Tensor) -> None:
    if not (is_plain_tensor(tensor) and tensor.is_cpu):
        raise Declined("a tensor is sparse, requires a gradient or is not on the CPU")


def settled(program: Program, value: Value) -> Value:
    """`value` with short lists, tuples and slices from outside replaced by their parts."""
    if type(value) in (tuple, list):
        return type(value)(settled(program, part) for part in value)
    if isinstance(value, Fixed):
        thing = value.example
        if type(thing) in (tuple, list):
            return settled(program, type(thing)(items(program, thing)))
        if type(thing) is torch.Size:
            return tuple(thing)
        if type(thing) is slice and is_constant(thing):
            return thing
    return value
