"""Getting an epoch's batches made: one at a time by the caller, or ahead of time by workers."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NoReturn, Protocol, Self, TypeAlias

from batchline.diagnostics.hazards import Concern
from batchline.engine.fetch import Fetcher
from batchline.engine.result import Result
from batchline.engine.spec import Epoch, Workers
from batchline.errors import name_samples, warn
from batchline.executors.base import Executor, Job, Lost, Outcome, raising
from batchline.executors.finisher import Finisher
from batchline.signature import stamp_of
from batchline.steps import Task, key_list

Message: TypeAlias = tuple[Epoch | None, Task, bool]
"""What a worker is sent: the epoch, if it has yet to be told, a task, and whether that is early."""

LONG_WAIT_S = 120.0
_MAX_DEATHS = 3  # of workers, over one batch


class Feed(Protocol):
    """An epoch's batches. Unlike a generator, it can go on after it has raised."""

    can_run_ahead: bool
    """Whether asking for a batch early leaves the training loop's random draws as they were."""

    def next(self) -> tuple[Task, Any]:
        """The next task and its result. Raises StopIteration after the last."""

    def finish_aside(self, job: Job) -> bool:
        """From now on, have results opened by `job`, on a thread, as they come from the workers.

        Returns False, and changes nothing, if there are no workers.
        """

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
        fetcher: Fetcher,
        lookahead: int = 0,
    ) -> None:
        self._tasks = _drawn_ahead(tasks, lookahead) if lookahead else tasks
        self._shortcut = fetcher.shortcut()
        self._fetch: Callable[[Task], Any] = fetcher.fetch
        self.can_run_ahead = fetcher.epoch.seeded or lookahead > 0

    def next(self) -> tuple[Task, Any]:
        task = next(self._tasks)
        batch = self._shortcut(task.keys)
        return task, self._fetch(task) if batch is None else batch

    def finish_aside(self, job: Job) -> bool:
        return False

    def close(self) -> None:
        self._tasks = iter(())


class StandingIn(Inline):
    """Stands in for workers, under global generators that it swaps in for each batch.

    That is sound only while the training loop waits. If another thread asks for a batch, as a
    prefetcher's does, workers take over.

    Args:
        start_workers: Gives a feed of some tasks.
        replays: Whether those must make the earlier batches again, to advance their generators.
    """

    def __init__(
        self,
        tasks: Iterator[Task],
        fetcher: Fetcher,
        lookahead: int,
        fetch: Callable[[Task], Any],
        start_workers: Callable[[Iterator[Task]], Feed],
        replays: bool,
    ) -> None:
        super().__init__(tasks, fetcher, lookahead)
        self._fetch = fetch
        self._start_workers, self._done = start_workers, deque[Task](maxlen=None if replays else 0)
        self._workers: Feed | None = None
        self._main = threading.main_thread().ident

    def next(self) -> tuple[Task, Any]:
        if self._workers is None and threading.get_ident() != self._main:
            self._workers = self._start_workers(chain(self._done, self._tasks))
            for _ in self._done:
                with suppress(Exception):  # it has been raised already
                    self._workers.next()
        if self._workers:
            return self._workers.next()
        self._done.append(task := next(self._tasks))
        batch = self._shortcut(task.keys)
        return task, self._fetch(task) if batch is None else batch

    def close(self) -> None:
        super().close()
        if self._workers:
            self._workers.close()


def _drawn_ahead(tasks: Iterator[Task], count: int) -> Iterator[Task]:
    """Draws `count` tasks now, and one more for each that is taken. An error waits its turn."""

    def draw() -> Iterator[Task | Exception]:
        try:
            yield from tasks
        except Exception as error:
            yield error

    def deliver() -> Iterator[Task]:
        while drawn:
            drawn.extend(islice(rest, 1))
            if isinstance(task := drawn.popleft(), Exception):
                raise task
            yield task

    rest = draw()
    drawn = deque(islice(rest, count))
    return deliver()


@dataclass(slots=True)
class _Pending:
    task: Task
    worker: int
    outcome: Outcome | None = None
    deaths: int = 0
    is_early: bool = False


class Prefetch:
    """Keeps a few tasks with each of an executor's workers, dealt in turn.

    In a seeded epoch, a worker that dies is replaced, and its batches are made again.

    Args:
        upstream: The feed that `tasks` come from, to be closed with this one.

    Attributes:
        is_early: Whether its epoch has yet to begin. A batch that is asked for until then is made
            again if it fails, or if a file that it read has changed by its turn.
        timeout: The loader's, which may have changed since an early feed was made.
        start_successor: Gives the next epoch's feed, which then gets the room that this one no
            longer needs. It is called once all tasks have been handed out.
    """

    can_run_ahead, is_early = True, False

    def __init__(
        self,
        executor: Executor,
        workers: Workers,
        epoch: Epoch,
        tasks: Iterator[Task],
        upstream: Feed | None = None,
    ) -> None:
        self._executor, self._epoch, self._tasks, self._upstream = executor, epoch, tasks, upstream
        self.timeout, self._keep = workers.timeout, workers.persistent
        self._in_order = workers.in_order or upstream is not None
        self._room = workers.depth * executor.size
        self._pending: dict[int, _Pending] = {}  # by ticket, in the order of delivery
        self._turns = deque(range(executor.size))  # workers whose streams have not ended
        self._briefed: set[int] = set()  # workers that have been sent the epoch
        self._last_words: list[Concern] = []  # of those whose streams have ended
        self._warned = self._handed_out = self.closed = False
        self.start_successor: Callable[[], Prefetch | None] | None = None
        self._successor: Prefetch | None = None
        self._finisher: Finisher | None = None
        self._doom: Outcome | None = None  # raises what ends the epoch, once batches run out

    def fill(self, taken: int = 0) -> Self:
        """Hand out tasks while there is room, of which another feed has `taken` some."""
        while len(self._pending) + taken < self._room and self._submit_next():
            pass
        return self

    def finish_aside(self, job: Job) -> bool:
        # Only that moves to the thread. The sampler, the executor and the position stay with the
        # caller, so everything else happens when it would have.
        self._finisher = Finisher(job, self.timeout)
        for ticket, item in self._pending.items():
            if item.outcome is not None:
                self._accept(ticket, item.outcome)
        return True

    def next(self) -> tuple[Task, Any]:
        while self._pending or self._doom:
            try:
                item = self._pending.pop(self._await_ticket())
            except BaseException:  # a dead or stuck worker, or Ctrl-C halfway through a message
                self._executor.close(wait=False)
                raise
            ended = False
            try:
                result = item.outcome()  # type: ignore[misc]
                ended = type(result) is Result and result.ended
                if ended and item.worker in self._turns:
                    self._turns.remove(item.worker)
            finally:
                item.outcome = None
                self.fill()
            if not ended:
                if self._handed_out:
                    self._make_room()
                return item.task, result
            self._last_words += result.concerns
            if not self._pending:
                result.concerns = self._last_words
                return item.task, result
        raise StopIteration

    def _make_room(self) -> None:
        if start := self.start_successor:
            self.start_successor, self._successor = None, start()
        if self._successor:
            self._successor.fill(taken=len(self._pending))

    def close(self) -> None:
        self._pending, self._tasks = {}, iter(())
        self.start_successor = self._successor = None
        self.closed, doom, self._doom = True, self._doom, None
        if self._finisher:
            self._finisher.close()
        if self._upstream:
            self._upstream.close()
        if doom or not self._keep:
            self._executor.close()

    def _submit_next(self) -> bool:
        if not self._turns or self._executor.closed:
            return False
        try:
            task = next(self._tasks, None)
        except Exception as error:  # the sampler's: raise it in its turn
            self._pending[self._executor.ticket()] = _Pending(Task(), -1, raising(error))
            return True
        if task is None:
            self._handed_out = True
            return False
        if not self._in_order:
            load = Counter(item.worker for item in self._pending.values())
            self._turns.rotate(-self._turns.index(min(self._turns, key=load.__getitem__)))
        worker = self._turns[0]
        self._turns.rotate(-1)
        ticket = self._executor.ticket()
        self._pending[ticket] = _Pending(task, worker)
        self._submit(ticket)
        return True

    def _submit(self, ticket: int) -> None:
        if self._doom:
            return
        item = self._pending[ticket]
        try:
            item.is_early = self.is_early
            self._send(item.worker, ticket, item.task)
        except Exception as error:
            error.add_note("While sending a batch's keys to a worker.")
            item.outcome = raising(error)

    def _send(self, worker: int, ticket: int, task: Task) -> None:
        message: Message = None if worker in self._briefed else self._epoch, task, self.is_early
        self._executor.submit(worker, ticket, message)
        self._briefed.add(worker)

    def _await_ticket(self) -> int:
        if self._executor.closed:
            raise RuntimeError("This iterator's workers have been stopped. Start a new epoch.")
        if self._finisher:
            self._collect_ahead()
        started = time.monotonic()
        while True:
            for ticket, item in self._pending.items():
                if item.outcome is not None and (not item.is_early or self._stands(ticket)):
                    return ticket
                if self._in_order:
                    break
            if self._doom:
                self._doom()
            self._collect(self._patience(time.monotonic() - started))

    def _collect_ahead(self) -> None:
        """Take all that has come, so that later batches are finished during this one's step."""
        try:
            while not self._doom and self._collect(0):
                pass
        except Exception as error:
            self._doom = raising(error)

    def _stands(self, ticket: int) -> bool:
        """Whether a batch that was made early is still right. If not, it is asked for again."""
        item = self._pending[ticket]
        outcome, item.outcome = item.outcome, None
        with suppress(Exception):
            result = outcome()  # type: ignore[misc]
            files = result.files if type(result) is Result else {}
            if all(stamp_of(path) == stamp for path, stamp in files.items()):
                item.outcome, item.is_early = [result].pop, False
                return True
        self._submit(ticket)
        return False

    def _patience(self, waited: float) -> float:
        """How much longer to wait. Raises or warns if it has been too long already."""
        limit = self.timeout or (float("inf") if self._warned else LONG_WAIT_S)
        if waited < limit:
            return min(limit - waited, 3600)
        item = next(item for item in self._pending.values() if item.outcome is None)
        whereabouts = (
            f"{limit:g} seconds, waiting for worker {item.worker} to load {_name([item])}. "
            f"It is here:\n{self._executor.stack(item.worker)}"
        )
        if self.timeout:
            raise RuntimeError(f"DataLoader timed out after {whereabouts}")
        self._warned = True
        warn(f"No batch has come for {whereabouts}\nPass timeout= to make this an error.")
        return 0

    def _collect(self, timeout: float) -> bool:
        """Deal with what the executor has to tell. Returns whether there was anything."""
        successor = self._successor
        sharing = successor if successor and successor._executor is self._executor else None
        events = self._executor.receive(timeout)
        for event in events:
            if isinstance(event, Lost):
                self._recover(event)
                if sharing:  # the next epoch will start afresh
                    sharing.close()
                continue
            ticket, outcome = event
            for feed in (self, sharing):  # in neither, it is left over from an abandoned epoch
                if feed and ticket in feed._pending:
                    feed._accept(ticket, outcome)
        return bool(events)

    def _accept(self, ticket: int, outcome: Outcome) -> None:
        self._pending[ticket].outcome = self._finisher.begin(outcome) if self._finisher else outcome

    def _unanswered(self, worker: int) -> dict[int, _Pending]:
        items = self._pending.items()
        return {ticket: x for ticket, x in items if x.worker == worker and x.outcome is None}

    def _recover(self, lost: Lost) -> None:
        self._briefed.discard(lost.worker)
        unanswered = self._unanswered(lost.worker)
        items = list(unanswered.values())
        if not self._epoch.seeded:
            raise RuntimeError(f"{lost.cause}, with {_name(items)} in flight.{lost.details}")
        if items:
            items[0].deaths += 1
            if items[0].deaths == _MAX_DEATHS:
                self._name_killer(lost, items[0])
        warn(f"{lost.cause}. A new worker takes its place, and redoes {_name(items)}.")
        for ticket in unanswered:
            self._submit(ticket)

    def _name_killer(self, lost: Lost, item: _Pending) -> NoReturn:
        """Try a deadly batch's rows one at a time."""
        task = item.task
        rows = (
            [] if _is_of_stream(task) else [*zip(key_list(task.keys), task.positions, strict=True)]
        )
        if rows and not self._survives(lost.worker, Task([])):
            raise RuntimeError(
                f"{lost.cause}, as every new worker does at its start.{lost.details}"
            )
        culprit = _name([item])
        for key, position in rows:
            if not self._survives(lost.worker, Task([key], [position], 1)):
                culprit = name_samples([key])
                break
        raise RuntimeError(
            f"{lost.cause}. That makes {_MAX_DEATHS} workers that died loading {culprit}. Repair "
            f"or remove the data.{lost.details}"
        )

    def _survives(self, worker: int, task: Task) -> bool:
        ticket = self._executor.ticket()
        self._executor.submit(worker, ticket, (self._epoch, task, False))
        deadline = time.monotonic() + (self.timeout or LONG_WAIT_S)
        while time.monotonic() < deadline:
            for event in self._executor.receive(1):
                if event[0] == (worker if isinstance(event, Lost) else ticket):
                    return not isinstance(event, Lost)
        return True


def _is_of_stream(task: Task) -> bool:
    return task.keys is None or type(task.keys) is Result


def _name(items: list[_Pending]) -> str:
    if any(_is_of_stream(item.task) for item in items):
        return "the stream's next rows"
    keys = [key for item in items for key in key_list(item.task.keys)]
    return name_samples(keys, limit=64) if keys else "no samples"
