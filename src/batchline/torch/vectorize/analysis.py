"""What calls, attributes and conditions mean: a rule, the user's own function, or a refusal."""

import inspect
import operator
import sys
from collections import ChainMap
from types import FunctionType
from typing import Any

import numpy as np

from batchline.torch.vectorize import (
    columns,
    containers,
    frames,
    libraries,
    outside,
    rules,
    runtime,
    syntax,
)
from batchline.torch.vectorize.conversions import dense, objects
from batchline.torch.vectorize.indexing import item
from batchline.torch.vectorize.interpreter import Interpreter, locate
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    NUMBERS,
    Call,
    Closure,
    Declined,
    Fixed,
    Foreign,
    Lazy,
    ObjectRows,
    Record,
    Spread,
    Super,
    Value,
    Varying,
    Whole,
    describe,
    is_constant,
    is_namedtuple,
    type_of,
    wrap,
)

_MAX_NODES = 2_000
_MAX_DEPTH = 12
# A library's function may read state that differs in a worker, as `get_worker_info` does.
_LIBRARIES = sys.stdlib_module_names | {"batchline", "numpy", "pandas", "torch"}
_PLAIN_MODULES = {"torch.utils.data.dataset"}
_SPECIAL_METHODS = {id(operator.getitem): "__getitem__", id(len): "__len__"}


class Analysis:
    """The analysis of one pipeline, which writes one program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._nodes = self._depth = 0

    def spend(self) -> None:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise Declined("it takes too many steps")

    def call(self, function: Value, /, *args: Value, **options: Value) -> Value:
        if isinstance(function, Closure):
            return function.apply(*args, **options)
        if not isinstance(function, Fixed):
            raise Declined(f"it calls {describe(function)}")
        target = function.example
        if any(isinstance(arg, Spread) for arg in args) and target is not zip:
            raise Declined("the samples are given to a function as its arguments")
        if id(target) in _SPECIAL_METHODS and args:
            owner = outside.unwrapped(self.program, args[0])
            args = (owner, *args[1:])
            if target is operator.getitem and frames.is_pandas(owner):
                return frames.index(self.program, *args)
            if isinstance(owner, Fixed) and not self.is_data(owner):
                special = outside.method(self.program, owner.example, _SPECIAL_METHODS[id(target)])
                found = self.call(special, *args[1:], **options)
                return _as_length(found) if target is len else found
        if (target is np.array or target is np.asarray) and args and frames.is_pandas(args[0]):
            return frames.converts(self.program, Call(target, args, options))
        call = Call(target, args, options)
        if summary := libraries.summary_of(target):
            return summary(self.program, call)
        if own := self._own_rule(call):
            return own
        rule = rules.for_function(target)
        if target is map or ((rule or columns.for_operation(target)) and columns.concern(call)):
            return self._on_batch(target, call)
        if rule:
            return rule(self.program, call)
        if wrapped := callee(self.program, target):
            inner, first, defaults = wrapped
            return self.call(Fixed(inner), *map(wrap, first), *args, **_wrapped(defaults) | options)
        if type(target) is FunctionType:
            return self._inline(target, args, options)
        if is_namedtuple(target):
            given = dict(zip(target._fields, args, strict=False)) | options
            if len(given) == len(args) + len(options) == len(target._fields):
                return target(*args, **options)
        raise Declined(f"it calls {_name(target)}, which is not known to be pure")

    def call_method(self, owner: Value, name: str, /, *args: Value, **options: Value) -> Value:
        owner = outside.unwrapped(self.program, owner)
        if not self.is_data(owner):
            return self.call(self.attribute(owner, name), *args, **options)

        def method(receiver: Any, /, *args: Any, **options: Any) -> Any:
            return getattr(receiver, name)(*args, **options)

        method.__name__ = f".{name}()"
        if columns.concern(call := Call(method, (owner, *args), options)):
            return self._on_batch(method.__name__, call)
        if own := self._own_rule(call):
            return own
        rule = rules.for_member(method.__name__)
        if frames.is_pandas(owner):
            rule = frames.converts if name in ("to_numpy", "astype") else None
        elif type_of(owner) not in ARRAYS | NUMBERS and name == "copy":
            rule = containers.copies
        if rule is None or is_namedtuple(type_of(owner)):
            raise Declined(f"it calls .{name}(), which is not known to be pure and elementwise")
        return rule(self.program, call)

    def _own_rule(self, call: Call) -> Value | None:
        first = call.args[0] if call.args else None
        return first.apply(self.program, call) if isinstance(first, Foreign) else None

    def _on_batch(self, operation: Any, call: Call) -> Value:
        if (rule := columns.for_operation(operation)) is None:
            name = operation if isinstance(operation, str) else _name(operation)
            raise Declined(f"it uses {name} on the batch, which is not supported")
        return rule(self, call)

    def attribute(self, owner: Value, name: str) -> Value:
        kind = type_of(owner)
        if isinstance(owner, Super):
            return outside.method(self.program, owner.owner, name, owner.after)
        if isinstance(owner, Whole):
            return self._on_batch(f".{name}", Call(operator.attrgetter(name), (owner,)))
        if isinstance(owner, Record) and name in owner.fields and not hasattr(kind, name):
            return owner.fields[name]
        if frames.is_pandas(owner):
            return frames.attribute(self.program, owner, name)
        if is_namedtuple(kind) and name in kind._fields:  # type: ignore[attr-defined]
            return item(self.program, owner, kind._fields.index(name))  # type: ignore[attr-defined]
        if isinstance(owner, ObjectRows) and kind not in ARRAYS | NUMBERS:
            example = outside.field(self.program, owner.example, name)
            return objects(
                self.program, example, "[*map({}, {})]", operator.attrgetter(name), owner
            )
        if self.is_data(owner):
            rule = rules.for_member(f".{name}")
            if rule is None or kind not in ARRAYS | NUMBERS:
                raise Declined(f"the attribute .{name} of {describe(owner)} is not supported")
            return rule(self.program, Call(operator.attrgetter(name), (owner,)))
        if type(outside.in_class(kind, name)) is property:
            outside.require_plain_lookup(kind)
            return self.call(outside.method(self.program, owner.example, name))
        computes = libraries.summary_of(outside.in_class(kind, "__getattr__"))
        if computes and name not in vars(owner.example) and not hasattr(kind, name):
            return computes(self.program, Call(getattr, (owner, name)))
        found = outside.attribute(self.program, owner.example, name)
        if found is outside.MISSING:
            raise Declined(f"{kind.__name__} has no attribute {name}")
        return found

    def truth(self, value: Value, *, is_check: bool) -> bool:
        if isinstance(value, Varying):
            if not is_check or frames.is_pandas(value):
                raise Declined("it branches on a value of the sample")
            rows = dense(self.program, value)
            template = "{}({}.all(), {})" if rows.example else "{}(not {}.any(), {})"
            self.program.step(template, runtime.require, rows, "a check fails")
            return bool(rows.example)
        if isinstance(value, Lazy | Whole):
            raise Declined("it branches on an iterator, or on the batch")
        if not isinstance(value, Fixed):
            return bool(value)
        if outside.is_sequence(value) or outside.is_dict(value):
            return bool(outside.length(self.program, value.example))
        kind = type_of(value)
        if all(outside.in_class(kind, name) is outside.MISSING for name in ("__bool__", "__len__")):
            return True
        raise Declined(f"it branches on the contents of {describe(value)}")

    def is_data(self, value: Value) -> bool:
        """Whether rules say what can be done with `value`, as opposed to its class's own code."""
        return (
            not isinstance(value, Fixed | Super)
            or type_of(value) in ARRAYS
            or outside.is_sequence(value)
            or outside.is_dict(value)
            or frames.is_pandas(value)
        )

    def _inline(self, function: FunctionType, args: tuple[Value, ...], options: Any) -> Value:
        code = function.__code__
        if is_foundation(function):
            raise Declined(f"it calls {_name(function)}, which is not known to be pure")
        if self._depth == _MAX_DEPTH:
            raise Declined("its calls nest too deeply")
        self.program.guard("{}.__code__ is {}", function, code)
        self._depth += 1
        try:
            body = syntax.definition_of(function).body
            names = ChainMap(self._bind(function, args, options))
            return (Interpreter(self, function, names).run(body) or (None,))[0]
        except Exception as error:
            raise locate(error, code.co_filename, code.co_firstlineno) from None
        finally:
            self._depth -= 1

    def _bind(self, function: FunctionType, args: tuple[Value, ...], options: Any) -> Any:
        code = function.__code__
        if len(args) == code.co_argcount and not (options or code.co_kwonlyargcount):
            return dict(zip(code.co_varnames, args, strict=False))
        given, defaults = outside.bind(self.program, function, args, options)
        return _wrapped(defaults) | given


def callee(program: Program, target: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """As `outside.callee`. A library's function may also pass its call on to a plainer version."""
    if plain := libraries.plain_version_of(target):
        return plain, (), {}
    return outside.callee(program, target)


def is_foundation(function: FunctionType) -> bool:
    """Whether it belongs to a library whose code is never followed."""
    module = str(function.__globals__.get("__name__"))
    is_plain = module in _PLAIN_MODULES or libraries.is_transparent(function)
    return module.partition(".")[0] in _LIBRARIES and not is_plain


def _wrapped(things: dict[str, Any]) -> dict[str, Value]:
    return {name: wrap(thing) for name, thing in things.items()}


def _as_length(value: Value) -> int:
    """What `len` makes of the result of `__len__`."""
    if not is_constant(value) or operator.index(value) < 0:
        raise Declined("__len__ does not return a fixed size")
    return operator.index(value)


def _name(function: Any) -> str:
    is_named = inspect.isroutine(function) or isinstance(function, type)
    return str(function.__name__) if is_named else describe(Fixed(function))


def explained(reason: Exception | str, dataset: Any) -> str:
    """Why a dataset is declined, with a file and a line."""
    error = Declined(reason) if isinstance(reason, str) else reason
    method = outside.in_class(type(dataset), "__getitem__")
    if type(method) is FunctionType:
        error = locate(error, method.__code__.co_filename, method.__code__.co_firstlineno)
    return str(error) if isinstance(error, Declined) else repr(error)
