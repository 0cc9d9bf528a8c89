"""Getting an epoch's batches made: one at a time by the caller, or ahead of time by workers."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn, Protocol

from batchline.engine.fetch import Noted
from batchline.engine.hazards import Concern
from batchline.engine.plans import Epoch, Task, key_list
from batchline.errors import name_samples, warn
from batchline.executors.base import Executor, Lost, Outcome, raising

LONG_WAIT_S = 120.0
_MAX_DEATHS = 3  # of workers, over one batch


class Feed(Protocol):
    """An epoch's batches. Unlike a generator, it can go on after it has raised."""

    can_run_ahead: bool
    """Whether asking for a batch early leaves the training loop's random draws as they were."""

    def next(self) -> tuple[Task, Any]:
        """The next task and its result. Raises StopIteration after the last."""

    def close(self) -> None:
        """Let go of everything that the epoch holds."""


class Inline:
    """Makes each batch when it is asked for.

    `lookahead` draws tasks as early as that many workers' requests would, so that a sampler's
    random draws fall where torch's do even though the workers are bypassed.
    """

    def __init__(
        self,
        tasks: Iterator[Task],
        fetch: Callable[[Task], Any],
        lookahead: int = 0,
        seeded: bool = False,
    ) -> None:
        self._tasks = _drawn_ahead(deque(islice(tasks, lookahead)), tasks) if lookahead else tasks
        self._fetch, self.can_run_ahead = fetch, seeded or lookahead > 0

    def next(self) -> tuple[Task, Any]:
        task = next(self._tasks)
        return task, self._fetch(task)

    def close(self) -> None:
        self._tasks = iter(())


def _drawn_ahead(drawn: deque[Task], tasks: Iterator[Task]) -> Iterator[Task]:
    try:
        for task in tasks:
            drawn.append(task)
            yield drawn.popleft()
    except Exception:
        yield from drawn
        raise
    yield from drawn


@dataclass(slots=True)
class _Order:
    task: Task
    worker: int
    outcome: Outcome | None = None
    deaths: int = 0


class Prefetch:
    """Keeps `depth` tasks with each of an executor's workers, dealt in turn.

    Args:
        redo: Replace a worker that dies, and have its batches made again.
        keep: Leave the workers running at the end, for the next epoch.
        upstream: The feed that `tasks` come from, to be closed with this one.
    """

    can_run_ahead = True

    def __init__(
        self,
        executor: Executor,
        epoch: Epoch,
        tasks: Iterator[Task],
        *,
        depth: int,
        timeout: float,
        in_order: bool,
        redo: bool,
        keep: bool,
        upstream: Feed | None = None,
    ) -> None:
        self._executor, self._epoch, self._tasks, self._upstream = executor, epoch, tasks, upstream
        self._timeout, self._in_order, self._redo, self._keep = timeout, in_order, redo, keep
        self._orders: dict[int, _Order] = {}  # by ticket, in the order of delivery
        self._turns = deque(range(executor.size))  # workers whose streams have not ended
        self._last_words: list[Concern] = []  # of those whose streams have
        self._warned = False
        for _ in range(depth * executor.size):
            self._submit_next()

    def next(self) -> tuple[Task, Any]:
        while self._orders:
            try:
                order = self._orders.pop(self._await_ticket())
            except BaseException:  # a dead or stuck worker, or Ctrl-C halfway through a message
                self._executor.close(wait=False)
                raise
            ended = False
            try:
                result = order.outcome()  # type: ignore[misc]
                ended = type(result) is Noted and result.ended
                if ended and order.worker in self._turns:
                    self._turns.remove(order.worker)
            finally:
                order.outcome = None
                self._submit_next()
            if not ended:
                return order.task, result
            self._last_words += result.concerns
            if not self._orders:
                result.concerns = self._last_words
                return order.task, result
        raise StopIteration

    def close(self) -> None:
        self._orders, self._tasks = {}, iter(())
        if self._upstream:
            self._upstream.close()
        if not self._keep:
            self._executor.close()

    def _submit_next(self) -> None:
        if not self._turns or self._executor.closed:
            return
        try:
            task = next(self._tasks, None)
        except Exception as error:  # the sampler's: raise it in its turn
            self._orders[self._executor.ticket()] = _Order((None, (), 0, 0, 0), -1, raising(error))
            return
        if task is None:
            return
        if not self._in_order:
            load = Counter(order.worker for order in self._orders.values())
            self._turns.rotate(-self._turns.index(min(self._turns, key=load.__getitem__)))
        worker = self._turns[0]
        self._turns.rotate(-1)
        ticket = self._executor.ticket()
        self._orders[ticket] = _Order(task, worker)
        self._submit(ticket)

    def _submit(self, ticket: int) -> None:
        order = self._orders[ticket]
        try:
            self._executor.submit(order.worker, ticket, (self._epoch, order.task))
        except Exception as error:
            error.add_note("While sending a batch's keys to a worker.")
            order.outcome = raising(error)

    def _await_ticket(self) -> int:
        if self._executor.closed:
            raise RuntimeError("This iterator's workers have been stopped. Start a new epoch.")
        started = time.monotonic()
        while True:
            for ticket, order in self._orders.items():
                if order.outcome is not None:
                    return ticket
                if self._in_order:
                    break
            self._collect(self._patience(time.monotonic() - started))

    def _patience(self, waited: float) -> float:
        """How much longer to wait. Raises or warns if it has been too long already."""
        limit = self._timeout or (float("inf") if self._warned else LONG_WAIT_S)
        if waited < limit:
            return min(limit - waited, 3600)
        order = next(order for order in self._orders.values() if order.outcome is None)
        whereabouts = (
            f"{limit:g} seconds, waiting for worker {order.worker} to load {_name([order])}. "
            f"It is here:\n{self._executor.stack(order.worker)}"
        )
        if self._timeout:
            raise RuntimeError(f"DataLoader timed out after {whereabouts}")
        self._warned = True
        warn(f"No batch has come for {whereabouts}\nPass timeout= to make this an error.")
        return 0

    def _collect(self, timeout: float) -> None:
        for event in self._executor.receive(timeout):
            if isinstance(event, Lost):
                self._recover(event)
            elif event[0] in self._orders:  # otherwise it is left over from an abandoned epoch
                self._orders[event[0]].outcome = event[1]

    def _recover(self, lost: Lost) -> None:
        unanswered = {
            ticket: order
            for ticket, order in self._orders.items()
            if order.worker == lost.worker and order.outcome is None
        }
        orders = list(unanswered.values())
        if not self._redo:
            raise RuntimeError(f"{lost.cause}, with {_name(orders)} in flight.{lost.details}")
        if orders:
            orders[0].deaths += 1
            if orders[0].deaths == _MAX_DEATHS:
                self._name_killer(lost, orders[0])
        warn(f"{lost.cause}. A new worker takes its place, and redoes {_name(orders)}.")
        for ticket in unanswered:
            self._submit(ticket)

    def _name_killer(self, lost: Lost, order: _Order) -> NoReturn:
        """Try a deadly batch's rows one at a time."""
        keys, positions, *_ = order.task
        rows = [] if self._upstream else list(zip(key_list(keys), positions, strict=True))
        if rows and not self._survives(lost.worker, None):
            raise RuntimeError(
                f"{lost.cause}, as every new worker does at its start.{lost.details}"
            )
        culprit = _name([order])
        for key, position in rows:
            if not self._survives(lost.worker, ([key], [position], 1, 0, 0)):
                culprit = name_samples([key])
                break
        raise RuntimeError(
            f"{lost.cause}. That makes {_MAX_DEATHS} workers that died loading {culprit}. Repair "
            f"or remove the data.{lost.details}"
        )

    def _survives(self, worker: int, task: Task | None) -> bool:
        ticket = self._executor.ticket()
        self._executor.submit(worker, ticket, (self._epoch, task or ([], (), 0, 0, 0)))
        deadline = time.monotonic() + (self._timeout or LONG_WAIT_S)
        while time.monotonic() < deadline:
            for event in self._executor.receive(1):
                if event[0] == (worker if isinstance(event, Lost) else ticket):
                    return not isinstance(event, Lost)
        return True


def _name(orders: list[_Order]) -> str:
    if any(order.task[0] is None or type(order.task[0]) is Noted for order in orders):
        return "the stream's next rows"
    keys = [key for order in orders for key in key_list(order.task[0])]
    return name_samples(keys, limit=64) if keys else "no samples"
