"""Reading and mapping samples on threads that never outlast, or hang, their consumer."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, NamedTuple

_PATIENCE_SECONDS = 5  # for a thread that is stuck in the user's code; it ends when that returns


class _Stop(NamedTuple):
    """A thread's last word: the error that ended it, or None if the samples ran out."""

    error: BaseException | None


def in_background(
    samples: Generator[Any, None, None],
    function: Callable[[Any], Any],
    threads: int,
    size: int,
    order: bool,
) -> Generator[Any, None, None]:
    """`function` of each sample, with at most `size + threads` begun ahead, or any number for 0."""
    results: SimpleQueue[tuple[int, Any]] = SimpleQueue()
    permits: SimpleQueue[None] = SimpleQueue()  # unlike a semaphore, safe to use in a finaliser
    numbers, reading, stopping = itertools.count(), threading.Lock(), False

    def work() -> None:
        error = None
        try:
            while True:
                with reading:
                    number = next(numbers)
                    if size and number >= size + threads:
                        permits.get()  # each delivered result gives one
                    sample = _Stop if stopping else next(samples, _Stop)
                if sample is _Stop:
                    break
                results.put((number, function(sample)))
        except BaseException as raised:
            error = raised
        results.put((number, _Stop(error)))
        with reading:
            samples.close()

    workers = []
    try:
        for _ in range(threads):
            workers.append(threading.Thread(target=work, name="batchline-reader", daemon=True))
            workers[-1].start()
        early: dict[int, Any] = {}
        running = threads
        for turn in itertools.count():
            while turn not in early:
                number, result = results.get()
                early[number if order else turn] = result
            result = early.pop(turn)
            if type(result) is not _Stop:
                if size:
                    permits.put(None)
                yield result
            elif result.error is not None:
                raise result.error
            elif not (running := running - 1):
                return
    finally:
        stopping = True
        for _ in workers:
            permits.put(None)
        _join(workers)


def _join(workers: list[threading.Thread]) -> None:
    if sys.is_finalizing():  # daemon threads no longer run
        return
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for worker in workers:
        if worker.is_alive() and worker is not threading.current_thread():
            worker.join(max(deadline - time.monotonic(), 0))
