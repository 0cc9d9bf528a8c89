"""Timing the stages of making a batch, and telling their waiting from their computing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time, thread_time
from typing import NamedTuple, TypeAlias

SAMPLING, READING, COLLATING, TRANSFORMING = "sampling", "reading", "collating", "transforming"
FUSED = "reading and collating"
STAGES = SAMPLING, READING, FUSED, COLLATING, TRANSFORMING

SCHEDULER_FILE = "/proc/thread-self/schedstat"
_LEAST_ABSENCE_S = 1e-4  # from its core, for which a thread asks the scheduler why


class Stage(NamedTuple):
    """The seconds that a batch spends in one stage of its making.

    Attributes:
        computing: On a core, or waiting for other threads that are.
        waiting: For I/O, a sleep, a lock or the GIL.
        queued: Ready to run, while every core is taken. Only Linux tells this from waiting.
        cpu: The CPU time used, which exceeds `computing` if several threads share the work.
    """

    computing: float = 0.0
    waiting: float = 0.0
    queued: float = 0.0
    cpu: float = 0.0

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting + self.queued


def total(stages: Iterable[Stage]) -> Stage:
    return Stage(*map(sum, zip(*stages, strict=True)))


Clocks: TypeAlias = tuple[float, float, float, float]
"""Seconds by the wall, of this thread's CPU, of the CPU of all who work for it, and queued."""


class Timing(NamedTuple):
    """How far the clocks moved in each stage, over so many batches."""

    clocks: dict[str, Clocks]
    batches: int = 0

    def plus(self, other: "Timing") -> "Timing":
        clocks = dict(self.clocks)
        for stage, moved in other.clocks.items():
            clocks[stage] = _added(clocks.get(stage), moved)
        return Timing(clocks, self.batches + other.batches)

    def stages(self) -> dict[str, Stage]:
        """Those of an average batch. Only sums are compared, since a CPU clock may be coarse."""
        stages = {}
        for name, clocks in self.clocks.items():
            wall, own, cpu, queued = (seconds / self.batches for seconds in clocks)
            cpu, queued = max(own, cpu, 0.0), min(queued, wall)
            computing = min(cpu, wall - queued)
            stages[name] = Stage(computing, wall - queued - computing, queued, cpu)
        return stages


class Stopwatch:
    """Times one batch, which stands for so many `batches`, on the thread that makes it.

    Args:
        alone: Whether the process does nothing else meanwhile. Then its other threads are taken to
            be working for this one, as those of torch and of tokenizers do.
    """

    def __init__(self, stage: str, batches: int, alone: bool) -> None:
        self._stage, self._batches, self._alone = stage, batches, alone
        self.clocks: dict[str, Clocks] = {}
        self._queued = queued_seconds()
        self._since = self._now()

    def enter(self, stage: str) -> None:
        if stage != self._stage:
            self._lap()
            self._stage, self._since = stage, self._now()

    @contextmanager
    def paused(self, next_stage: str) -> Iterator[None]:
        self._lap()
        yield
        self._stage, self._since = next_stage, self._now()

    def stop(self) -> Timing:
        self._lap()
        return Timing(self.clocks, self._batches)

    def _now(self) -> tuple[float, float, float]:
        return process_time() if self._alone else 0.0, thread_time(), perf_counter()

    def _lap(self) -> None:
        wall, own, cpu = perf_counter(), thread_time(), process_time() if self._alone else 0.0
        cpu_before, own_before, wall_before = self._since
        wall, own, cpu, queued = (
            wall - wall_before,
            own - own_before,
            cpu - cpu_before,
            self._queued,
        )
        if wall - own > _LEAST_ABSENCE_S:
            self._queued = queued_seconds()
        n = self._batches
        moved = n * wall, n * own, n * cpu, n * max(self._queued - queued, 0.0)
        self.clocks[self._stage] = _added(self.clocks.get(self._stage), moved)


def queued_seconds() -> float:
    """How long this thread has waited for a core in all its life. 0 if the system does not say."""
    try:
        file = os.open(SCHEDULER_FILE, os.O_RDONLY)
        try:
            return int(os.read(file, 128).split()[1]) / 1e9
        finally:
            os.close(file)
    except (OSError, ValueError, IndexError):
        return 0.0


def _added(first: Clocks | None, second: Clocks) -> Clocks:
    if first is None:
        return second
    return first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]
