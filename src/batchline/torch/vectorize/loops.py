"""Loops over the samples of a batch, whose body is analysed once and stands for every round.

That is right only if no round leaves anything for the next, other than one new item in each of
some lists that began empty and that it does not read.
"""

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import Declined, Each, Spread, Value, parts_in


def resolved(value: Value) -> Value:
    """A list that a loop has filled holds only `*each`, by which all its names find that out."""
    is_filled = type(value) is list and value and type(value[0]) is Spread
    return value[0].each if is_filled else value


def require_lasting(value: Value) -> None:
    """An iterator over the samples is analysed as if it were used at once, and only once."""
    if isinstance(value, Each) and not value.kind:
        raise Declined("an iterator over the samples is given a name")


class Contents:
    """What the lists and dicts that the method has built hold at one moment."""

    def __init__(self, values: Iterable[Value]) -> None:
        parts = [*parts_in([*values])]
        self._saved = [(part, part.copy()) for part in parts if type(part) in (list, dict)]
        self._orders = [(part, part.order) for part in parts if isinstance(part, Each)]

    def changed(self) -> Iterator[tuple[Any, Any]]:
        """Each container that holds something else by now, with what it held."""
        return ((now, then) for now, then in self._saved if _identities(now) != _identities(then))

    def restore(self) -> None:
        for now, then in self._saved:
            now.clear()
            (now.update if type(now) is dict else now.extend)(then)
        for each, order in self._orders:
            each.order = order


def _identities(container: Any) -> list[Any]:
    if type(container) is dict:
        return [(key, id(part)) for key, part in container.items()]
    return [*map(id, container)]


@contextmanager
def one_round(
    program: Program, each: Each, outer: Iterable[Value], *, may_fill: bool = False
) -> Iterator[None]:
    """Around the analysis of a loop's body, which can reach the values `outer`."""
    if program.in_sample:
        raise Declined("one loop over the samples is inside another")
    before, program.in_sample = Contents(outer), True
    yield
    program.in_sample = False
    for now, then in [*before.changed()]:
        if not (may_fill and type(now) is list and (len(then), len(now)) == (0, 1)):
            raise Declined("a loop over the samples carries something from one to the next")
        now[0] = Spread(Each(now[0], list, each.order))


def assigned_in(node: ast.For) -> set[str]:
    """The names that a loop assigns, once it is shown not to read the lists that it fills."""
    nodes = [inner for part in (node.target, *node.body) for inner in ast.walk(part)]
    attributes = (inner for inner in nodes if isinstance(inner, ast.Attribute))
    filled = [_root(inner.value) for inner in attributes if inner.attr == "append"]
    names = [inner for inner in nodes if isinstance(inner, ast.Name)]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    outer = {getattr(root, "id", None) for root in filled} - assigned
    if any(name.id in outer and name not in filled for name in names):
        raise Declined("a loop over the samples reads a list that it fills")
    if node.orelse or any(isinstance(inner, ast.Return) for inner in nodes):
        raise Declined("a loop over the samples returns, or has an `else`")
    return assigned


def _root(node: ast.expr) -> ast.expr:
    return _root(node.value) if isinstance(node, ast.Subscript) else node
