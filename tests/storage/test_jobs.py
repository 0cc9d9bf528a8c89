"""The queue of downloads."""

import threading

import pytest

from batchline.storage.jobs import MEMORY_BYTES, Jobs


def test_large_jobs_run_alone_and_urgent_ones_first():
    jobs, gate, order = Jobs(), threading.Event(), []
    jobs.submit("gate", gate.wait, MEMORY_BYTES, urgent=False)
    outcomes = [
        jobs.submit(name, lambda name=name: order.append(name), MEMORY_BYTES, urgent)
        for name, urgent in [("a", False), ("b", False), ("c", False), ("a", False), ("c", True)]
    ]
    gate.set()
    assert [outcome.result(60) for outcome in outcomes] == [None] * 5
    assert order == ["c", "a", "b"]


def test_small_jobs_run_together_and_a_failed_one_can_run_again():
    jobs, barrier = Jobs(), threading.Barrier(8, timeout=60)
    outcomes = [jobs.submit(name, barrier.wait, 1, urgent=False) for name in range(8)]
    assert sorted(outcome.result() for outcome in outcomes) == [*range(8)]
    with pytest.raises(ZeroDivisionError):
        jobs.submit(0, lambda: 1 / 0, 1, urgent=True).result()
    assert jobs.submit(0, lambda: 1, 1, urgent=True).result() == 1
