"""Spreading a batch's images over threads."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from batchline.kernels import usable_cores

_MOST_THREADS = 16  # more would queue for the GIL, which each image needs for a moment


def default_threads() -> int:
    """One for each core that this process may use, up to a limit."""
    return min(usable_cores(), _MOST_THREADS)


def spread(job: Callable[[int], None], count: int, threads: int) -> None:
    """Call `job` for each number below `count`, on this thread and up to `threads - 1` others.

    The caller works too and never waits for a thread to become free, so calls may overlap or nest.
    If jobs fail, the error of the lowest number is raised, however the threads were timed.
    """
    waiting = deque(range(count))
    errors: dict[int, BaseException] = {}

    def work() -> None:
        while not errors:
            try:
                number = waiting.popleft()
            except IndexError:
                return
            try:
                job(number)
            except BaseException as error:
                errors[number] = error

    assistants: list[Future[None]] = []
    with suppress(RuntimeError):  # no thread can start, as while Python exits
        for _ in range(min(threads, count) - 1):
            assistants.append(_pool(threads - 1).submit(work))
    work()
    for assistant in assistants:
        if not assistant.cancel():
            assistant.result()
    if errors:
        interrupts = [error for error in errors.values() if not isinstance(error, Exception)]
        raise interrupts[0] if interrupts else errors[min(errors)]


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="batchline-images")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits no threads
