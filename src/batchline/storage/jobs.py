"""Running jobs side by side: urgent ones first, and no more than fit in memory."""

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

THREADS = 32
MEMORY_BYTES = 512 << 20
"""What the running jobs may handle together. One that is larger runs alone."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Job(NamedTuple):
    function: Callable[[], Any]
    size: int
    outcome: Future[Any]


class Jobs:
    """A queue whose threads exist only while it has work."""

    def __init__(self) -> None:
        self._unfinished: dict[Hashable, _Job] = {}
        self._running: set[Hashable] = set()
        self._queue: list[tuple[bool, int, Hashable]] = []
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._threads = self._load = 0

    def submit(
        self, name: Hashable, function: Callable[[], Any], size: int, urgent: bool
    ) -> Future[Any]:
        """The outcome of the unfinished job of this `name`, or else of `function`."""
        with self._lock:
            is_new = name not in self._unfinished
            if is_new:
                self._unfinished[name] = _Job(function, size, Future())
            if is_new or urgent:
                heapq.heappush(self._queue, (not urgent, next(self._numbers), name))
                self._add_thread()
            return self._unfinished[name].outcome

    def has(self, name: Hashable) -> bool:
        return name in self._unfinished

    def cancel(self) -> None:
        """Forget the jobs that have not begun. It takes no lock, so a finaliser may call it."""
        self._queue = []

    def _add_thread(self) -> None:
        if self._threads < THREADS and (name := self._next()) is not None:
            self._threads += 1
            threading.Thread(target=self._work, args=[name], name="batchline", daemon=True).start()

    def _next(self) -> Hashable:
        """Takes the first job off the queue, if it fits. Else None."""
        queue = self._queue
        while queue:
            name = queue[0][2]
            waits = name in self._unfinished and name not in self._running
            if waits and self._load and self._load + self._unfinished[name].size > MEMORY_BYTES:
                break
            heapq.heappop(queue)
            if waits:
                self._running.add(name)
                self._load += self._unfinished[name].size
                return name
        return None

    def _work(self, name: Hashable) -> None:
        while name is not None:
            job, result, failure = self._unfinished[name], None, None
            try:
                result = job.function()
            except BaseException as error:
                failure = error
            with self._lock:
                del self._unfinished[name]
                self._running.remove(name)
                self._load -= job.size
                name = self._next()
                self._threads -= name is None
                self._add_thread()
            job.outcome.set_exception(failure) if failure else job.outcome.set_result(result)


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS
) -> Iterator[Result]:
    """`map`, on threads. After an error, or Ctrl-C, the rest is not waited for."""
    pool = ThreadPoolExecutor(threads, "batchline")
    try:
        items = iter(items)
        while some := [*itertools.islice(items, 4096)]:
            yield from pool.map(function, some)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
