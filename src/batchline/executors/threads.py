"""Workers as threads, for work that releases the GIL."""

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from batchline.executors.base import (
    GRACE_S,
    Executor,
    Job,
    Lost,
    Outcome,
    WorkerContext,
    raising,
    started,
)
from batchline.tensors import loaded_torch

FOLLOWED_DEVICES = ("cuda", "xpu")
"""The kinds of device whose current one the threads take from the caller."""


class Threads(Executor):
    """Daemon threads. One that is stuck cannot be killed, and is left behind at `close`.

    The constructor returns once each has started its job. torch keeps a current device and stream
    for each thread, so these take over the caller's, at the start and whenever those change.
    """

    def __init__(self, job: Job, size: int, name: str = "worker") -> None:
        super().__init__(size)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(size)]
        self._answers: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        stopping, ready = threading.Event(), threading.Semaphore(0)
        self._threads = [
            threading.Thread(
                target=_serve,
                args=(
                    job,
                    WorkerContext(worker, size, own_process=False),
                    _current_device(),
                    inbox,
                    self._answers,
                    stopping,
                    ready,
                ),
                name=f"batchline-{name}-{worker}",
                daemon=True,
            )
            for worker, inbox in enumerate(self._inboxes)
        ]
        self._stop = weakref.finalize(self, _stop, self._threads, self._inboxes, stopping, GRACE_S)
        for thread in self._threads:
            thread.start()
            ready.acquire()

    def submit(self, worker: int, ticket: int, message: Any) -> None:
        self._inboxes[worker].put((ticket, message, _current_device()))

    def receive(self, timeout: float) -> list[tuple[int, Outcome] | Lost]:
        try:
            return [self._answers.get(timeout=timeout)]
        except Empty:
            return []

    def stack(self, worker: int) -> str:
        return stack_of(self._threads[worker])

    def close(self, wait: bool = True) -> None:
        self.closed = True
        if registered := self._stop.detach():
            _stop(*registered[2][:-1], GRACE_S if wait else 0)  # type: ignore[call-arg]


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)).rstrip() if frame else "(it has ended)"


class _Device(NamedTuple):
    """A thread's current device and stream. `module` is `torch.cuda`, or its like."""

    module: Any
    number: int
    stream: Any

    def make_current(self) -> None:
        if self.module.current_device() != self.number:  # setting one opens a context on it
            self.module.set_device(self.number)
        self.module.set_stream(self.stream)


def _current_device() -> _Device | None:
    """None if the program uses none yet. Asking further would start one, and spoil later forks."""
    for kind in FOLLOWED_DEVICES:
        module = getattr(loaded_torch(), kind, None)
        if module is not None and module.is_initialized():
            return _Device(module, module.current_device(), module.current_stream())
    return None


class _OnDevice(NamedTuple):
    job: Job
    device: _Device | None

    def start(self, context: WorkerContext) -> Callable[[Any], Any]:
        if self.device:
            self.device.make_current()
        return self.job.start(context)


def _serve(
    job: Job,
    context: WorkerContext,
    device: _Device | None,
    inbox: SimpleQueue[Any],
    answers: SimpleQueue[Any],
    stopping: threading.Event,
    ready: threading.Semaphore,
) -> None:
    try:
        answer = started(_OnDevice(job, device), context)
    finally:
        ready.release()
    while (letter := inbox.get()) and not stopping.is_set():
        ticket, message, callers = letter
        try:
            if callers and callers != device:  # otherwise one that the job has set stands
                callers.make_current()
                device = callers
            answers.put((ticket, [answer(message)].pop))
        except BaseException as error:
            answers.put((ticket, raising(error)))


def _stop(
    threads: list[threading.Thread],
    inboxes: list[SimpleQueue[Any]],
    stopping: threading.Event,
    grace: float,
) -> None:
    stopping.set()
    for inbox in inboxes:
        inbox.put(None)
    deadline = time.monotonic() + grace
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
