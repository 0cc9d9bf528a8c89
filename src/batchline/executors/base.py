"""The contract between the engine and an executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeAlias

from batchline.errors import Failure
from batchline.kernels import Array

GRACE_S = 2.0
"""How long a worker that is told to stop may take to finish what it is doing."""

Outcome: TypeAlias = Callable[[], Any]
"""Returns a worker's answer or raises its error. Called at most once, at delivery."""

Allocate: TypeAlias = Callable[[int], Array | None]
"""Lends that many bytes that the current answer can be sent from without a copy, if it can."""


class WorkerContext(NamedTuple):
    """Which worker this is, where it runs, and how many cores are its own."""

    worker: int
    count: int  # type: ignore[assignment]
    own_process: bool
    forked: bool = False
    allocate: Allocate | None = None
    cores: int = 1


class Job(Protocol):
    def start(self, context: WorkerContext) -> Callable[[Any], Any]:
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


class Launcher(ABC):
    """What `executor=` takes besides a name: a description of workers elsewhere."""

    @abstractmethod
    def launch(self, job: Job, size: int) -> Executor:
        """Called by the loader, to start `size` workers."""


def started(job: Job, context: WorkerContext) -> Callable[[Any], Any]:
    """`job.start(context)`. If that fails, a function that answers every message with its error."""
    try:
        return job.start(context)
    except Exception as error:
        failure = Failure(error, "While the worker was starting")

    def fail(message: Any) -> Any:
        raise failure.rebuild()

    return fail


def raising(error: BaseException) -> Outcome:
    """The outcome that raises `error`."""
    errors = [error]

    def outcome() -> Any:
        raise errors.pop()  # keeping it would tie the traceback's frames into a cycle

    return outcome
