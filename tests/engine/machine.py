"""A simulated machine for the report's tests, whose computing is really sleeping.

So it has as many cores as a test wants, and its times hold however busy the real one is.
"""

import multiprocessing
import re
import threading
import time
from contextlib import nullcontext

import batchline as bl
from batchline.diagnostics import stopwatch
from batchline.engine import loader as engine

_thread = threading.local()


def _spent(clock):
    return getattr(_thread, clock, 0.0)


def compute(seconds):
    """Sleeps, while the thread's CPU clock runs."""
    started = time.perf_counter()
    time.sleep(seconds)
    _thread.cpu = _spent("cpu") + time.perf_counter() - started


class Computing:
    """A dataset for workers that are not forked."""

    def __init__(self, size, seconds):
        self.size, self.seconds = size, seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        compute(self.seconds)
        return index


def simulate_clocks(patch=setattr):
    for clock in ("thread_time", "process_time"):
        patch(stopwatch, clock, lambda: _spent("cpu"))
    patch(stopwatch, "queued_seconds", lambda: _spent("queued"))


class Machine:
    """Forked workers share its cores, and each gets a GIL of its own."""

    def __init__(self, monkeypatch, cores):
        simulate_clocks(monkeypatch.setattr)
        monkeypatch.setattr(engine, "usable_cores", lambda: cores)
        self._cores, self._gil = (
            multiprocessing.get_context("fork").Semaphore(cores),
            threading.Lock(),
        )

    def compute(self, seconds, holding_gil=False):
        with self._gil if holding_gil else nullcontext():
            asked = time.perf_counter()
            with self._cores:
                _thread.queued = _spent("queued") + time.perf_counter() - asked
                compute(seconds)


def options_in(advice, **names):
    """The keyword arguments that a user would copy out of `advice`."""
    found = re.findall(r"\b(\w+)=('\w+'|\d+|True|batchline\.\w+\(.*?\))", advice)
    assert found, advice
    return {name: eval(value, {"batchline": bl, **names}) for name, value in found}


def pace(loader, step=0.0):
    """The seconds from one batch to the next, once an epoch is under way."""
    times = []
    for _ in loader:
        times.append(time.perf_counter())
        time.sleep(step)
    return (times[-1] - times[0]) / (len(times) - 1)
