"""Summaries: what a library's call does, said for a whole batch. One file a library.

A file is named after the package that it describes, and is imported only once that package's code
has been met, so it may import the package. It has some of these tables:

- `SUMMARIES`: a rule for each function, by its qualified name. A method's rule gets the receiver
  as its first argument.
- `STAND_INS`: for a function, one that does the same for a single sample, only sooner.
- `TRANSPARENT`: the names of plain functions whose steps are to be followed like the user's own.
"""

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
    return _look_up("STAND_INS", function)  # type: ignore[no-any-return]


def is_transparent(function: Any) -> bool:
    return bool(_look_up("TRANSPARENT", function))


def _look_up(table: str, function: Any) -> Any:
    if type(function).__name__ not in ("function", "cython_function_or_method"):
        return None
    package = str(function.__module__).partition(".")[0]
    if package not in _packages():
        return None
    entries, name = (
        getattr(import_module(f"{__name__}.{package}"), table, ()),
        function.__qualname__,
    )
    if name not in entries or not _is_the_librarys(function, package):
        return None
    return entries[name] if isinstance(entries, dict) else True


def _is_the_librarys(function: Any, package: str) -> bool:
    """A patch may have taken over the name, but not the place where its code was written."""
    is_python = type(function) is FunctionType
    if is_python and str(function.__globals__.get("__name__")).partition(".")[0] != package:
        return False
    owner = sys.modules.get(function.__module__)
    return (
        reduce(lambda x, name: getattr(x, name, None), function.__qualname__.split("."), owner)
        is function
    )


@cache
def _packages() -> frozenset[str]:
    return frozenset(module.name for module in pkgutil.iter_modules(__path__))
