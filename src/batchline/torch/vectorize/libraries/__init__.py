"""Summaries: what a library's call does, said for a whole batch. One file a library.

A file is named after the package that it describes, and is imported only once that package's code
has been met, so it may import the package. It has some of these tables:

- `SUMMARIES`: a rule for each function, by its qualified name. A method's rule gets the receiver
  as its first argument.
- `STAND_INS`: for a function, or its name, one that does the same, only sooner. It is for calls
  that cannot be batched. Under "Class.method", it is given the receiver first, and must
  cope with any. Some pass on what is `unfinished`.
- `PLAIN_VERSIONS`: by qualified name, a function that does the same in a way that can be followed.
- `KEEPERS`: by a class's qualified name, a function that gives the `Keeper` for such examples.
- `TRANSPARENT`: the names of plain functions whose steps are to be followed like the user's own.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import cache, reduce
from importlib import import_module
from types import FunctionType
from typing import Any

from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import Call, Value


def summary_of(function: Any) -> Callable[[Program, Call], Value] | None:
    return _look_up("SUMMARIES", function)  # type: ignore[no-any-return]


def stand_in_for(function: Any) -> Callable[..., Any] | None:
    package = _package_of(function)
    pairs = _table(package, "STAND_INS").items() if package else ()
    by_name = (
        _look_up("STAND_INS", function) if package and "." not in function.__qualname__ else None
    )
    return next((ours for theirs, ours in pairs if theirs is function), by_name)


def stand_in_for_method(kind: type, name: str) -> Callable[..., Any] | None:
    package = _package_of(kind)
    return _table(package, "STAND_INS").get(f"{kind.__name__}.{name}") if package else None


def plain_version_of(function: Any) -> Callable[..., Any] | None:
    return _look_up("PLAIN_VERSIONS", function)  # type: ignore[no-any-return]


def keeper_of(kind: type) -> Any:
    package = _package_of(kind)
    return _table(package, "KEEPERS").get(kind.__qualname__) if package else None


def is_transparent(function: Any) -> bool:
    return str(function.__module__).startswith(__name__) or bool(_look_up("TRANSPARENT", function))


def _look_up(table: str, function: Any) -> Any:
    is_function = type(function).__name__ in ("function", "cython_function_or_method")
    if not (is_function and (package := _package_of(function))):
        return None
    entries, name = _table(package, table), function.__qualname__
    owner = sys.modules.get(function.__module__)
    if name not in entries or reduce(_member, name.split("."), owner) is not function:
        return None
    return entries[name] if isinstance(entries, dict) else True


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _package_of(function: Any) -> str | None:
    """A patch may have taken over a function's name, but not the place where it was written."""
    if type(function) is FunctionType:
        module = function.__globals__.get("__name__")
    else:
        is_named = inspect.isroutine(function) or isinstance(function, type)
        module = function.__module__ if is_named else None
    package = str(module).partition(".")[0]
    return package if package in _packages() else None


def _table(package: str, name: str) -> Any:
    return getattr(import_module(f"{__name__}.{package}"), name, {})


@cache
def _packages() -> frozenset[str]:
    return frozenset(module.name for module in pkgutil.iter_modules(__path__))
