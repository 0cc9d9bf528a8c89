"""What the statements of a function do with its names."""

import ast
import re
from collections.abc import Iterable, Iterator
from types import FunctionType

from batchline.torch.vectorize import syntax
from batchline.torch.vectorize.values import Declined

_SEE_THE_FRAME = {
    "locals",
    "vars",
    "eval",
    "exec",
    "dir",
    "breakpoint",
    "_getframe",
    "currentframe",
}
_BIND_IN_OTHER_WAYS = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Global, ast.Nonlocal),
    *(ast.NamedExpr, ast.Match),
)
_WRITING = re.compile(r"[wax][bt+]*|r[bt]?\+[bt]?")
_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)


def separable_body(function: FunctionType) -> list[ast.stmt]:
    """Its statements, if they do the same when each gets a frame of its own."""
    body = syntax.definition_of(function).body
    nodes = [*_walk(body)]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    deletes = any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del) for node in nodes)
    if used & _SEE_THE_FRAME or deletes or contains(body, *_BIND_IN_OTHER_WAYS):
        raise Declined(f"{function.__name__} defines, deletes or looks up names in its own way")
    # A closure that is kept for later would not see that a name has been given another value.
    consumed = {id(arg) for node in nodes if isinstance(node, ast.Call) for arg in node.args}
    consumed |= {id(node.value) for node in nodes if isinstance(node, ast.keyword)}
    for node in nodes:
        is_kept = isinstance(node, ast.Lambda | ast.GeneratorExp) and id(node) not in consumed
        if is_kept and mentioned([node]) & assigned(body):
            raise Declined(f"{function.__name__} keeps a closure")
    closed = {id(node.context_expr) for node in nodes if isinstance(node, ast.withitem)}
    if any(_writes(node) and id(node) not in closed for node in nodes):
        raise Declined(f"{function.__name__} may count on a file being closed once it is let go")
    return body


def mentioned(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name)}


def needed(nodes: Iterable[ast.AST]) -> set[str]:
    """The names whose present values these may read. Loops often use one name for their own."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign):
            names |= mentioned([node])
        elif isinstance(node, ast.For):
            names |= needed([node.target, node.iter, *node.orelse])
            names |= needed(node.body) - assigned([node.target])
        elif len(loops := getattr(node, "generators", [])) == 1:
            inner = needed(ast.iter_child_nodes(node)) - assigned([loops[0].target])
            names |= inner | needed([loops[0].iter])
        else:
            names |= needed(ast.iter_child_nodes(node))
    return names


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """The function's own names that these may assign."""
    return {*_stores(nodes)}


def surely_assigned(statements: Iterable[ast.stmt]) -> set[str] | None:
    """Those that they have assigned whenever they come to their end. None if they never do."""
    names: set[str] = set()
    for node in statements:
        more: set[str] | None = set()
        if isinstance(node, ast.Raise):
            return None
        if isinstance(node, ast.Assign | ast.Import | ast.ImportFrom):
            more = assigned([node])
        elif isinstance(node, ast.With) and all(_opens(item.context_expr) for item in node.items):
            more = surely_assigned(node.body)
        elif isinstance(node, ast.If | ast.Try):
            ways = [node.body, node.orelse]
            if isinstance(node, ast.Try):
                ways = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
            ends = [end for way in ways if (end := surely_assigned(way)) is not None]
            more = set.intersection(*ends) if ends else None
        if more is None:
            return None
        names |= more
    return names


def _writes(node: ast.AST) -> bool:
    modes = (getattr(inner, "value", None) for inner in ast.walk(node))
    return _opens(node) and any(type(x) is str and _WRITING.fullmatch(x) for x in modes)


def _opens(node: ast.AST) -> bool:
    """Whether this is a file, and so no context manager that swallows errors."""
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("open", "File"))


def contains(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _walk(nodes))


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _stores(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif not isinstance(node, _SCOPES):
            yield from _stores(ast.iter_child_nodes(node))
