"""Starting, hearing from and stopping worker processes."""

import multiprocessing
import os
import pickle
import signal
import socket
import time
import weakref
from contextlib import suppress
from typing import Any

from batchline.errors import Failure
from batchline.executors.base import GRACE_S, Executor, Job, Lost, Outcome, WorkerContext
from batchline.executors.pickling import dumps
from batchline.executors.processes.channel import CARRIES_DESCRIPTORS, Channel, ready
from batchline.executors.processes.segments import Segment
from batchline.executors.processes.shipping import Shipment
from batchline.executors.processes.transport import FORK_LOCK, MAX_LOANS, Parcel, Unpacker
from batchline.executors.processes.watchdog import Stacks
from batchline.executors.processes.worker import serve

_CHECK_EVERY_S = 0.25  # a grandchild can hold a dead worker's socket open, so look at it too
_SIGKILL = 9  # which has no name on Windows


class Processes(Executor):
    """Daemon processes, each sent at most `depth` messages ahead."""

    def __init__(self, job: Job, size: int, depth: int, context: Any = None) -> None:
        super().__init__(size)
        self._job, self._context = job, context or multiprocessing.get_context()
        self._slots = depth + MAX_LOANS + 1 if CARRIES_DESCRIPTORS else 0
        self._workers: dict[int, _Worker] = {}
        self._stop = weakref.finalize(self, _stop, self._workers, GRACE_S)
        try:
            for number in range(size):
                self._start(number)
        except BaseException:
            self.close(wait=False)
            raise

    def _start(self, number: int) -> "_Worker":
        forked = self._context.get_start_method() == "fork"
        place = WorkerContext(number, self.size, own_process=True, forked=forked)
        self._workers[number] = _Worker(self._context, self._job, place, self._slots)
        return self._workers[number]

    def submit(self, worker: int, ticket: int, message: Any) -> None:
        chosen = self._workers.get(worker) or self._start(worker)
        pickled = dumps(message, by_value=chosen.by_value)
        chosen.channel.send(pickle.dumps((ticket, chosen.unpacker.returned(), pickled)))

    def receive(self, timeout: float) -> list[tuple[int, Outcome] | Lost]:
        by_descriptor = {}
        for worker in self._workers.values():
            if worker.parent != os.getpid():
                raise RuntimeError("An iterator's workers do not follow a fork. Start a new epoch.")
            by_descriptor[worker.channel.socket.fileno()] = worker
        channels = [worker.channel for worker in by_descriptor.values()]
        if not (descriptors := ready(channels, min(timeout, _CHECK_EVERY_S))):
            return [self._bury(w) for w in by_descriptor.values() if not w.process.is_alive()]
        events: list[tuple[int, Outcome] | Lost] = []
        for descriptor in descriptors:
            worker = by_descriptor[descriptor]
            try:
                events += worker.answers()
            except EOFError:
                events.append(self._bury(worker))
        return events

    def _bury(self, worker: "_Worker") -> Lost:
        del self._workers[worker.number]
        worker.wait(time.monotonic() + GRACE_S)
        code, trace = worker.process.exitcode, worker.stacks.read()
        cause = f"DataLoader worker (pid {worker.process.pid}) exited unexpectedly"
        if code is not None and code < 0:
            cause += f", killed by signal {_signal_name(-code)}"
        else:
            cause += f" with exit code {code}"
        _stop({0: worker}, 0)
        details = " The system kills so when memory runs out." if code == -_SIGKILL else ""
        return Lost(worker.number, cause, f"{details}\n{trace}".rstrip())

    def stack(self, worker: int) -> str:
        stuck = self._workers[worker]
        return (
            stuck.stacks.ask(stuck.process.pid) or "(it has not finished starting, or is stopped)"
        )

    def close(self, wait: bool = True) -> None:
        self.closed = True
        if self._stop.detach():
            _stop(self._workers, GRACE_S if wait else 0)


class _Worker:
    """The parent's hold on one process."""

    def __init__(self, context: Any, job: Job, place: WorkerContext, slots: int) -> None:
        self.number, self.parent, self.unpacker = place.worker, os.getpid(), Unpacker()
        ours, theirs = socket.socketpair()
        self.stacks = Stacks()
        ours.setblocking(False)
        self.channel = Channel(ours)
        with FORK_LOCK:
            _all_workers.add(self)
        shipment = Shipment(job)
        self.process = context.Process(
            target=serve,
            args=(job if place.forked else shipment, place, slots, theirs, self.stacks.theirs),
            name=f"batchline-worker-{place.worker}",
            daemon=True,
        )
        with theirs, self.stacks.theirs:
            try:
                self.process.start()
            except BaseException:
                self.let_go()
                raise
        self.by_value = shipment.by_value
        if not place.forked:
            self.channel.send(pickle.dumps((shipment.by_value, shipment.pickled)))

    def answers(self) -> list[tuple[int, Outcome]]:
        self.channel.flush()
        answers: list[tuple[int, Outcome]] = []
        for message, descriptor in self.channel.receive():
            ticket, *fields = pickle.loads(message)
            parcel = Parcel(*fields)
            segment = self.unpacker.receive(parcel.slot, descriptor)
            answers.append((ticket, _Answer(self.unpacker, parcel, segment)))
        return answers

    def wait(self, deadline: float) -> None:
        while self.process.is_alive() and time.monotonic() < deadline:
            self.process.join(0.05)

    def let_go(self) -> None:
        self.channel.close()
        self.stacks.close()
        self.unpacker.close()


class _Answer:
    """An `Outcome`. If it is dropped unopened, its slot goes back to the worker."""

    def __init__(self, unpacker: Unpacker, parcel: Parcel, segment: Segment | None) -> None:
        self._unpacker, self._unopened = unpacker, [(parcel, segment)]

    def __call__(self) -> Any:
        answer = self._unpacker.unpack(*self._unopened.pop())
        if type(answer) is Failure:
            raise answer.rebuild()
        return answer

    def __del__(self) -> None:
        for parcel, _ in self._unopened:
            self._unpacker.discard(parcel)


def _stop(workers: dict[int, _Worker], grace_s: float) -> None:
    ours = [worker for worker in workers.values() if worker.parent == os.getpid()]
    workers.clear()
    for worker in ours:
        with suppress(OSError):  # unlike closing, this reaches the worker whoever else has a copy
            worker.channel.socket.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + grace_s
    try:
        for worker in ours:
            worker.wait(deadline)
    finally:
        for worker in ours:
            worker.process.kill()
            worker.process.join()
            worker.let_go()
            with suppress(ValueError):  # someone else has reaped it
                worker.process.close()


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    return str(number)


_all_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


def _before_fork() -> None:
    FORK_LOCK.acquire()
    for worker in list(_all_workers):
        worker.unpacker.give_away_loans()


def _after_fork_in_child() -> None:
    for worker in list(_all_workers):
        worker.let_go()
    FORK_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=FORK_LOCK.release, after_in_child=_after_fork_in_child
    )
