"""The contract between the engine and an executor."""

import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeAlias

from batchline.errors import annotate
from batchline.kernels import Array

GRACE_S = 2.0
"""How long a worker that is told to stop may take to finish what it is doing."""

Outcome: TypeAlias = Callable[[], Any]
"""Returns a worker's answer or raises its error. Called at most once, at delivery."""

Allocate: TypeAlias = Callable[[int], Array | None]
"""Lends that many bytes that the current answer can be sent from without a copy, if it can."""


class Seat(NamedTuple):
    """Which worker this is, and where it runs."""

    worker: int
    count: int  # type: ignore[assignment]
    own_process: bool
    forked: bool = False
    allocate: Allocate | None = None


class Job(Protocol):
    def start(self, seat: Seat) -> Callable[[Any], Any]:
        """Called once in each worker. Returns the function that answers its messages."""


class Lost(NamedTuple):
    """A worker has died. `cause` is a sentence without its full stop; `details` may follow it."""

    worker: int
    cause: str
    details: str = ""


class Executor(ABC):
    """`size` workers that each answer their messages in order."""

    def __init__(self, size: int) -> None:
        self.size, self.closed = size, False
        self.ticket: Callable[[], int] = count().__next__
        """Gives a number that no earlier message has had."""

    @abstractmethod
    def submit(self, worker: int, ticket: int, message: Any) -> None:
        """Send a message without waiting. A worker that was `Lost` is started anew for it."""

    @abstractmethod
    def receive(self, timeout: float) -> list[tuple[int, Outcome] | Lost]:
        """Wait up to `timeout` seconds for answers, by ticket, and deaths. May return none."""

    @abstractmethod
    def stack(self, worker: int) -> str:
        """Where a worker is in its code."""

    @abstractmethod
    def close(self, wait: bool = True) -> None:
        """Stop the workers, after a moment's grace if `wait`. Dropping the executor does too."""


def started(job: Job, seat: Seat) -> Callable[[Any], Any]:
    """`job.start(seat)`. If that fails, a function that answers every message with its error."""
    try:
        return job.start(seat)
    except Exception as error:
        failure = Failure(error, "While the worker was starting")

    def fail(message: Any) -> Any:
        raise failure.rebuild()

    return fail


class Failure:
    """An exception in a form that always survives pickling, with its traceback as text."""

    def __init__(self, error: BaseException, where: str = "") -> None:
        self._kind = type(error).__module__, type(error).__qualname__
        self._text = "".join(traceback.format_exception(error)).rstrip()
        self._where = where
        try:
            self._pickled = pickle.dumps(error)
        except Exception:
            self._pickled = b""

    def rebuild(self) -> BaseException:
        """An exception of the same type, if one can be made. With `where`, it has the traceback."""
        context = f"{self._where}:\n{self._text}" if self._where else self._text
        try:
            error: BaseException = pickle.loads(self._pickled)
        except Exception:
            return self._from_message(context) or RuntimeError(context)
        if isinstance(error, StopIteration):  # it would end the caller's loop without a word
            return RuntimeError(context)
        if not self._where:
            return error
        vars(error).pop("__notes__", None)  # the traceback shows them
        annotate(error, context)
        if context in str(error):
            return error
        # Its message is made from other things, such as a key. Let the message say it all, as
        # logs keep little else, but only if no details are lost by that.
        if len(error.args) <= 1 and list(vars(error)) == ["__notes__"]:
            return self._from_message(context) or error
        return error

    def _from_message(self, message: str) -> BaseException | None:
        for kind in _subclasses(BaseException):  # finds classes that pickle cannot, as local ones
            if (kind.__module__, kind.__qualname__) == self._kind:
                try:
                    return kind(_Verbatim(message))
                except Exception:
                    return None
        return None


class _Verbatim(str):
    """KeyError shows its argument's repr, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def _subclasses(kind: type[BaseException]) -> Iterator[type[BaseException]]:
    for subclass in reversed(kind.__subclasses__()):  # of two with one name, the newer
        yield subclass
        yield from _subclasses(subclass)


def raising(error: BaseException) -> Outcome:
    """The outcome that raises `error`."""
    errors = [error]

    def outcome() -> Any:
        raise errors.pop()  # keeping it would tie the traceback's frames into a cycle

    return outcome
