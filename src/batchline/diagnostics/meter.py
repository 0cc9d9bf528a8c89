"""Measuring an epoch for the report, so seldom that a tight loop does not pay for it.

The `Meter` stands where batches are delivered, and a `Probe` wherever they are made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

from batchline.diagnostics.findings import Findings
from batchline.diagnostics.padding import Lookout, Padding, is_kept
from batchline.diagnostics.report import Report
from batchline.diagnostics.stopwatch import FUSED, TRANSFORMING, Stopwatch, Timing
from batchline.steps import Task

_MEASURE_EVERY_S = 2e-3
_PROBE_EVERY_S = 20e-3
_MAX_STRIDE = 499
_SLOW_GATHER_S = 2e-3  # it may be waiting for a mapped file
_TIMED_TASKS = 8


class Making(NamedTuple):
    """What a probe found, which travels with the batch that it was found on."""

    timing: Timing
    is_warm_up: bool
    padding: Padding | None


class Meter:
    """Each batch that it measures stands for itself and for those that passed since the last."""

    def __init__(self, report: Report) -> None:
        self._report, self._setup_seconds = report, 0.0
        self._findings: Findings | None = None  # known once the epoch has begun
        self._stride = 1
        self._asked_at = self._settled_at = 0.0
        self._probed_padding: Padding | None = None
        self._times_gather = False
        self._stopwatch: Stopwatch | None = None

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Time in this block counts as waiting for the first batch."""
        started = perf_counter()
        yield
        self._setup_seconds = perf_counter() - started

    def start(self) -> None:
        """The loop has asked for a batch."""
        self._stopwatch = Stopwatch(FUSED, self._stride, alone=True) if self._times_gather else None
        self._asked_at = perf_counter() - self._setup_seconds
        self._settled_at = self._settled_at or self._asked_at
        self._setup_seconds = 0.0

    def note(self, making: Making) -> None:
        findings, self._probed_padding = self._findings or self._report._findings, making.padding
        if making.is_warm_up:
            findings.warm_up = findings.warm_up.plus(making.timing)
        elif not self._stopwatch:
            findings.timing = findings.timing.plus(making.timing)

    def record(self, batch: Any, unused: int) -> int:
        """The batch has come, `unused` batches early. Returns how many may now pass unmeasured."""
        now, stride = perf_counter(), self._stride - unused
        wait, findings = now - self._asked_at, self._findings
        if findings is None:
            findings = self._findings = self._report._findings
            findings.restarting_seconds += wait if findings.starts else 0.0
            findings.starting_seconds += wait
            findings.starts += 1
        elif stopwatch := self._stopwatch:
            findings.timing = findings.timing.plus(stopwatch.stop())
        elif wait > _SLOW_GATHER_S and findings.setting.pure and not findings.setting.workers:
            self._times_gather = findings.wait > _SLOW_GATHER_S and not findings.has_slow_sampler
        self._report.waiting_seconds += wait * stride
        findings.waiting_seconds += wait * stride
        # Where a transform or a device hides the padding, the latest that a probe saw stands in.
        if padding := findings.lookout.look(batch, now) or self._probed_padding:
            findings.padding = findings.padding.plus(padding, stride)
            self._report.real_steps += stride * padding.real
            self._report.padded_steps += stride * padding.padded
        period = max(now - self._settled_at, 1e-9) / stride
        self._settle(stride, now)
        # An odd stride does not fall into step with workers that take turns.
        self._stride = min(int(_MEASURE_EVERY_S / period), 2 * stride, _MAX_STRIDE) | 1
        return self._stride - 1

    def uncounted(self, unused: int) -> int:
        """How many batches have passed unmeasured, if `unused` more still could."""
        return self._stride - 1 - unused

    def stop(self, unused: int, finished: bool) -> None:
        """The epoch is over, with `unused` of the batches that could have passed still to come."""
        # An iterator that was abandoned may be closed long after its loop.
        self._settle(self.uncounted(unused), perf_counter() if finished else self._settled_at)

    def _settle(self, batches: int, now: float) -> None:
        seconds, self._settled_at = now - self._settled_at, now
        self._report.batches += batches
        self._report.loop_seconds += seconds
        if findings := self._findings:
            findings.batches += batches
            findings.loop_seconds += seconds


class Probe:
    """Times the stages of some of the batches that one worker makes in one epoch.

    Attributes:
        untimed: How many more batches may pass before it wants to time one.
        stopwatch: That of the batch being timed.
    """

    def __init__(self, alone: bool) -> None:
        self.untimed, self._alone = 0, alone
        self._stride, self._stopped_at = 1, 0.0
        self.stopwatch: Stopwatch | None = None
        self._is_warm_up, self._collated, self._finished = False, Lookout(), Lookout()
        self._padding: Padding | None = None

    def start(self, stage: str, is_check: bool) -> None:
        self._is_warm_up, self._padding = is_check or not self._stopped_at, None
        self.untimed = 1  # the batch at hand, which must get past the count
        self.stopwatch = Stopwatch(stage, self._stride, self._alone)

    def resume(self, making: Making) -> None:
        """Go on with a batch that another worker's probe has timed so far."""
        self._is_warm_up, self._padding = making.is_warm_up, making.padding
        self.stopwatch = Stopwatch(TRANSFORMING, making.timing.batches, self._alone)
        self.stopwatch.clocks.update(making.timing.clocks)

    def enter(self, stage: str) -> None:
        if stopwatch := self.stopwatch:
            stopwatch.enter(stage)

    def transforming(self, batch: Any) -> None:
        """Notes the padding of a batch that is being timed, before the transform can hide it."""
        if stopwatch := self.stopwatch:
            with stopwatch.paused(TRANSFORMING):
                self._padding = self._collated.look(batch, perf_counter())

    def stop(self, batch: Any) -> Making | None:
        stopwatch, self.stopwatch = self.stopwatch, None
        if stopwatch is None:  # threads are sharing an iterator
            return None
        timing, now = stopwatch.stop(), perf_counter()
        period = max(now - self._stopped_at, 1e-9) / self._stride
        self._stride = 1 if self._is_warm_up else min(int(_PROBE_EVERY_S / period), _MAX_STRIDE) | 1
        self.untimed, self._stopped_at = self._stride - 1, now
        padding = self._finished.look(batch, now)
        if not padding and self._padding and is_kept(self._padding, batch):
            padding = self._padding
        return Making(timing, self._is_warm_up, padding)


def timed_tasks(tasks: Iterator[Task], report: Report) -> Iterator[Task]:
    """`tasks`, of which the first few tell how long the sampler takes. The rest cost nothing."""
    rest = [tasks]

    def timed() -> Iterator[Task]:
        times = []
        for _ in range(_TIMED_TASKS):
            started = perf_counter()
            if (task := next(tasks, None)) is None:
                rest.clear()  # some iterators start over once they have ended
                return
            times.append(perf_counter() - started)
            report._findings.sampling_seconds = sorted(times)[(len(times) - 1) // 2]
            yield task

    return chain.from_iterable(chain([timed()], rest))
