"""Finding the attributes that a sample's opaque steps may assign, by their names."""

import ast
import dis
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from batchline.introspection import attributes_of, is_library_file
from batchline.torch.vectorize.outside import in_class
from batchline.torch.vectorize.pipeline.trace import Trace

_MAX_OBJECTS = 200


def attributes_set(trace: Trace, dataset: Any) -> set[str]:
    """Those assigned in the trace, or in any of the user's functions that its names lead to."""
    nodes = [x for op in trace.ops for x in ast.walk(op.node) if isinstance(x, ast.Attribute)]
    assigned = {node.attr for node in nodes if isinstance(node.ctx, ast.Store)}
    names = {"__call__", *(node.attr for node in nodes)}
    reached = {id(x): x for x in (dataset, *trace.objects.values())}
    scopes = [x for x in trace.objects.values() if type(x) is dict and "__name__" in x]
    names |= {x for x in trace.objects.values() if type(x) is str}
    seen: set[FunctionType] = set()
    while len(reached) < _MAX_OBJECTS + len(trace.objects):
        before = len(reached), len(names)
        for thing in [*reached.values()]:
            if type(thing) is FunctionType and thing not in seen and _is_users(thing):
                seen.add(thing)
                scopes.append(thing.__globals__)
                for step in _instructions(thing.__code__):
                    if step.opcode in dis.hasname:
                        names.add(step.argval)
                    if step.opname == "STORE_ATTR":
                        assigned.add(step.argval)
            reached.update((id(x), x) for x in _named_parts(thing, names))
        reached.update((id(x[name]), x[name]) for x in scopes for name in names & x.keys())
        if before == (len(reached), len(names)):
            break
    return assigned


def _is_users(function: FunctionType) -> bool:
    return not is_library_file(function.__code__.co_filename)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _instructions(inner)


def _named_parts(thing: Any, names: set[str]) -> list[Any]:
    if type(thing) is MethodType:
        return [thing.__func__, thing.__self__]
    if type(thing) in (partial, property, staticmethod):
        return [getattr(thing, "func", None) or getattr(thing, "fget", None) or thing.__func__]
    if type(thing).__module__ == "builtins":
        return []
    own = attributes_of(thing)
    return [own[name] if name in own else in_class(type(thing), name) for name in names]
