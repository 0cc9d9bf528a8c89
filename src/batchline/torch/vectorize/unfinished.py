"""Results that stand-ins pass to each other in a cheaper form than the real one."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Unfinished:
    """Stands for an object. While a trace's conditions hold, its one reader is a stand-in.

    Once one fails, any code may read it, so it can still be finished after it has been read.
    """

    def finished(self) -> Any:
        raise NotImplementedError


def finished(thing: Any) -> Any:
    return thing.finished() if issubclass(type(thing), Unfinished) else thing


def passes_on(stand_in: Function) -> Function:
    """Marks a stand-in that may give something unfinished. That for a method also takes it."""
    vars(stand_in)["passes_on"] = True
    return stand_in
