"""Running a summary for one sample, where an opaque step needs its result at once.

That pays for a tokenizer, whose own code for one text takes several times as long as ours.
"""

import ast
from collections.abc import Collection
from typing import Any

import numpy as np

from batchline.torch.vectorize import outside, syntax
from batchline.torch.vectorize.conversions import objects
from batchline.torch.vectorize.delivery import Delivery
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.trace import Op, Shortcut, Trace, Variables, is_as_expected
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import Declined, Record, example_of

_ONE_ROW = np.zeros(1, np.int64)


def for_one(op: Op, guesses: Lookahead, example: Variables) -> tuple[Shortcut, Program]:
    """A way round `op`, which is right while the guards of the program hold."""
    trace, program = guesses.trace, Program(ragged=True, closed=True)
    outside.guard_modes(program)
    values, conditions, texts = {}, [], list[str]()
    for name in (name for name in op.reads if name not in trace.objects):
        if guesses.is_fixed(name):
            values[name] = guesses.value(name)
            conditions.append(is_as_expected(name, trace.hold(example_of(values[name]))))
        elif type(example[name]) is str:
            values[name] = objects(program, example[name], f"given[{len(texts)}]")
            texts.append(name)
    if not (texts and Lookahead(trace, program, values).attempt(op)):
        raise Declined("it is no summary of a call on texts")
    if isinstance(value := values[op.left], Record):  # whose items are all that we can make
        if not _is_taken_apart(op.left, value.fields, trace):
            raise Declined("more than the items of a record may be used")
        fields = Delivery(program).of_each(value.fields)
        made = program.code("[*map({}, {})]", type(value.example), fields)
    else:
        made = Delivery(program).of_each(value)
    run = program.finish(made, limited=False)

    def attempt(*given: Any) -> Any:
        try:
            return run(_ONE_ROW, True, [[text] for text in given])
        except Exception:
            return None

    conditions.append(f"(found := {trace.hold(attempt)}({', '.join(texts)}))")
    return Shortcut(" and ".join(conditions), "found[0]"), program


def _is_taken_apart(name: str, keys: Collection[str], trace: Trace) -> bool:
    return trace.result != name and all(
        _is_taken_apart(op.left, keys, trace)
        if op.expression == name and len(op.targets) == 1
        else _only_items(name, op.node, keys, trace.objects)
        for op in trace.ops
    )


def _only_items(name: str, tree: ast.AST, keys: Collection[str], held: dict[str, Any]) -> bool:
    """Whether all that is asked of the mapping `name` is its items, by their keys."""

    def is_harmless(use: ast.AST, node: ast.Name) -> bool:
        match use:
            case ast.Subscript(slice=ast.Constant(value=key)):
                return type(key) is str
            case ast.Subscript(slice=ast.Name(id=key)):
                return type(held.get(key)) is str
            case ast.Attribute(attr=attribute):
                return attribute in keys or attribute in ("items", "keys", "values")
            case ast.Call(func=ast.Name(id=callee)) if syntax.is_excerpt(held.get(callee)):
                inner = syntax.definition_of(held[callee])
                return _only_items(inner.args.args[use.args.index(node)].arg, inner, keys, {})
        return isinstance(use, ast.keyword) and use.arg is None

    return all(
        is_harmless(use, node)
        for use in ast.walk(tree)
        for node in ast.iter_child_nodes(use)
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
    )
