"""A function's syntax tree, shown to be the code that is really loaded."""

import __future__

import ast
import dis
import inspect
import linecache
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from batchline.torch.vectorize.values import Declined

_UNUSUAL = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
# The compiler calls `a.b()` in one of two ways, by whether it saw `a` imported in the same file.
_FILLERS = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}


_WRITTEN: WeakKeyDictionary[FunctionType, ast.FunctionDef] = WeakKeyDictionary()


def definition_of(function: FunctionType) -> ast.FunctionDef:
    return _WRITTEN.get(function) or definition(function.__code__)


def is_excerpt(thing: Any) -> bool:
    return type(thing) is FunctionType and thing in _WRITTEN


def excerpt(
    function: FunctionType, names: list[str], body: list[ast.stmt], unbound: set[str]
) -> FunctionType:
    """A function of `names` that runs some statements of `function`, as they would run in it.

    `unbound` are names of its own that have no value yet, and must not be taken for global ones.
    """
    code = function.__code__
    tree: Any = ast.parse(f"def _excerpt({', '.join(names)}): pass").body[0]
    declarations = ast.parse("\n".join(f"{name}: object" for name in sorted(unbound))).body
    tree.body = [*declarations, *body]
    tree = ast.fix_missing_locations(ast.copy_location(tree, body[0]))
    made = _compile(tree, code).replace(co_name=code.co_name, co_qualname=code.co_qualname)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in made.co_freevars)
    part = FunctionType(made, function.__globals__, closure=closure)
    _WRITTEN[part] = tree
    return part


def definition(code: CodeType) -> ast.FunctionDef:
    """The definition that compiles to `code`, with the line numbers of its file.

    A lambda is given as a `def`, and `super()` with the arguments that it stands for.
    """
    found = _definition(code, code.co_filename)
    if isinstance(found, str):
        raise Declined(f"{code.co_qualname} {found}")
    return found


@lru_cache(maxsize=512)
def _definition(code: CodeType, filename: str) -> ast.FunctionDef | str:
    if code.co_flags & _UNUSUAL:
        return "is a generator, or takes *args or **kwargs"
    linecache.checkcache(filename)
    lines = linecache.getlines(filename)[code.co_firstlineno - 1 :]  # notebooks put cells here too
    if not lines:
        return "has no source available"
    try:
        for tree in _lambdas(code) if code.co_name == "<lambda>" else [_parse(lines, code)]:
            if _behaviour(_compile(tree, code)) == _behaviour(code):
                return _with_explicit_super(tree, code)
    except Exception:  # an edited file can hold anything at that line
        pass
    return "differs from its source file, which may have been edited since it was imported"


def _parse(lines: list[str], code: CodeType) -> ast.FunctionDef:
    text = "".join(inspect.getblock(lines))
    indented = text[0] in " \t"
    tree: Any = ast.parse("if 1:\n" + text if indented else text).body[0]
    function: ast.FunctionDef = tree.body[0] if indented else tree
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2].lstrip("_")
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute) and node.attr[:2] == "__" and node.attr[-2:] != "__":
            node.attr = f"_{owner}{node.attr}"
    return ast.increment_lineno(function, code.co_firstlineno - 1 - indented)


def _lambdas(code: CodeType) -> Iterator[ast.FunctionDef]:
    """Those that start on the same line as `code`. Only the whole file is sure to parse."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            tree: Any = ast.parse("def _lambda(): return").body[0]
            tree.args, tree.body[0].value = node.args, node.body
            ast.copy_location(tree.body[0], node)
            yield ast.copy_location(tree, node)


def _with_explicit_super(tree: ast.FunctionDef, code: CodeType) -> ast.FunctionDef:
    if "__class__" in code.co_freevars and code.co_argcount:
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Name(id="super"), args=[]):
                    names = (
                        ast.Name(name, ast.Load()) for name in ("__class__", code.co_varnames[0])
                    )
                    node.args = [ast.copy_location(name, node) for name in names]
    return tree


def _compile(function: ast.FunctionDef, like: CodeType) -> CodeType:
    module: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}): global {function.name}")
    if function.name in like.co_freevars:  # else its own name, if it uses that, is a global one
        module.body[0].body = []
    module.body[0].body.append(function)
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    for name in ("outer", function.name):
        [code] = [c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name]
    return code


def _behaviour(code: CodeType) -> list[Any]:
    """All that decides what `code` does."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    offsets = [each.offset for each in instructions]
    facts: list[Any] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    for each in instructions:
        argument = each.argval
        if each.opcode in dis.hasjrel:
            argument = bisect_left(offsets, argument)
        elif each.opcode in dis.hasconst and each.arg is not None:
            constant = code.co_consts[each.arg]
            argument = _behaviour(constant) if isinstance(constant, CodeType) else repr(constant)
        facts.append((_SYNONYMS.get(each.opname, each.opname), argument))
    return facts
