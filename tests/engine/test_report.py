"""`report()` says what was done and why. A fake clock stands in for time."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from itertools import islice

import numpy as np
import pytest
import torch

import batchline as bl
from batchline.diagnostics import meter, stopwatch
from batchline.numpy import DataLoader as NumPyLoader
from batchline.torch import DataLoader
from tests.datasets import Augmented, Calls, failing_at


class Clock:
    now, cpu, queued = 100.0, 0.0, 0.0

    def __call__(self):
        return self.now

    def spend(self, waiting, cpu=0.0, queued=0.0):
        self.now += waiting + cpu + queued
        self.cpu += cpu
        self.queued += queued
        return 0


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(meter, "perf_counter", clock := Clock())
    monkeypatch.setattr(stopwatch, "perf_counter", clock)
    for name in ("thread_time", "process_time"):
        monkeypatch.setattr(stopwatch, name, lambda: clock.cpu)
    monkeypatch.setattr(stopwatch, "queued_seconds", lambda: clock.queued)
    return clock


def after_an_epoch(loader, step=int):
    for _ in loader:
        step()
    return loader.report()


@pytest.mark.parametrize("scale, rows", [(1e-2, 50), (1e-6, 20_000)], ids=["measured", "sampled"])
def test_the_waiting_share(clock, scale, rows):
    loader = NumPyLoader(
        Calls(rows, lambda _: clock.spend(scale)), collate_fn=len, executor="threads"
    )
    report = after_an_epoch(loader, lambda: clock.spend(3 * scale))
    assert report.batches == rows
    assert report.waiting_share == pytest.approx(0.25, rel=0.05)
    assert report.loop_seconds == pytest.approx(4 * scale * rows)


def test_time_between_epochs_is_not_counted(clock):
    loader = NumPyLoader(Calls(4, lambda _: clock.spend(1)))
    for _ in range(2):
        assert len(list(islice(loader, 3))) == 3
        clock.spend(1000)
    report = loader.report()
    assert (report.batches, report.waiting_seconds, report.loop_seconds) == (6, 6, 6)


def test_the_padding_share_and_its_advice(clock):
    ragged = bl.Ragged([[1], [1] * 9] * 10)
    report = after_an_epoch(DataLoader(bl.Table({"x": ragged}), 2), lambda: clock.spend(1))
    assert report.padding_share == pytest.approx(8 / 18) and "BucketSampler" in report.advice
    sampler = bl.BucketSampler(ragged.lengths, max_batch_size=2)
    report = after_an_epoch(NumPyLoader(ragged, batch_sampler=sampler), lambda: clock.spend(1))
    assert report.padding_share == 0 and report.advice.startswith("Nothing to tune")


def test_the_line_that_stopped_vectorising():
    report = after_an_epoch(DataLoader(Augmented(4), 2))
    assert report.path == "one sample at a time" and report.padding_share is None
    assert "datasets.py, line" in report.reason


def test_how_it_reads(clock):
    loader = NumPyLoader(Calls(4, lambda i: failing_at(1)(i) + clock.spend(1)), 2, on_error="skip")
    assert "not started" in str(loader.report())
    with pytest.warns(UserWarning):
        report = after_an_epoch(loader, lambda: clock.spend(4.5))
    assert str(report) == repr(report)
    assert str(report).splitlines() == [
        "path     one sample at a time, in the training process",
        "because  Calls is neither an array nor a batchline.Source",
        "waiting  25.0% of the loop (3 s of 12 s, 2 batches)",
        "making   2 s a batch",
        "         reading        2 s  100% waiting",
        "         collating     0 us",
        "skipped  1 sample",
        "advice   Look at loader.errors: the model never saw the skipped samples.",
    ]


def test_how_it_reads_before_any_batch():
    loader = DataLoader(Calls(0))
    assert str(loader.report()) == "path     not started: no epoch has begun"
    list(loader)
    assert str(loader.report()).splitlines()[-1] == "waiting  no batch has been delivered"


def test_one_batch_is_too_few_to_judge_by(clock):
    next(iter(loader := NumPyLoader(Calls(4, lambda _: clock.spend(1)))))
    assert "1 batch)" in str(loader.report()) and "Too few" in loader.report().advice


def test_a_slow_first_batch_is_not_taken_for_all(clock):
    loader = NumPyLoader(Calls(10, lambda i: clock.spend(0.001 if i else 9)))
    report = after_an_epoch(loader, lambda: clock.spend(1))
    assert "9 s of it for an epoch's first" in str(report)
    assert report.stages["reading"].seconds == pytest.approx(0.001)
    assert report.advice == "Nothing to tune: after an epoch's first batch, the loop waits 0.1%."


def test_every_batch_is_counted_in_the_middle_of_an_epoch(clock):
    batches = iter(loader := NumPyLoader(np.arange(3000)))
    for count in range(1, 2000):
        next(batches)
        assert loader.report().batches == count
    batches.close()
    assert loader.report().batches == count


@pytest.mark.parametrize("scale", [1, 1e-6], ids=["measured", "sampled"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_stages(clock, scale, stream):
    def spending(*parts):
        return lambda value: (clock.spend(*(scale * part for part in parts)), value)[1]

    read = spending(3, 1, 0)
    loader = NumPyLoader(
        (lambda: map(read, range(4000))) if stream else Calls(4000, read),
        2,
        collate_fn=spending(0, 5, 0),
        batch_transform=spending(200, 100, 700),
    )
    stages = after_an_epoch(loader).stages
    assert {name: stage[:3] for name, stage in stages.items()} == {
        name: pytest.approx([scale * part for part in parts], rel=0.01, abs=0.1 * scale)
        for name, parts in {
            "reading": (2, 6, 0),
            "collating": (5, 0, 0),
            "transforming": (100, 200, 700),
        }.items()
    }


def burn(seconds):
    """Computes without the GIL, until this thread has had so much of a core."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        hashlib.sha256(bytes(1 << 18))


@pytest.mark.parametrize("executor, workers", [("auto", 0), ("threads", 1), ("processes", 2)])
def test_the_real_clocks_tell_waiting_from_computing(executor, workers):
    loader = NumPyLoader(
        Calls(6, lambda _: time.sleep(0.05)),
        collate_fn=lambda rows: burn(0.02),
        batch_transform=lambda batch: time.sleep(0.02),
        executor=executor,
        num_workers=workers,
    )
    reading, collating, transforming = after_an_epoch(loader).stages.values()
    assert reading.waiting > 0.04 and transforming.waiting > 0.015
    assert reading.computing < 0.01 < collating.computing and collating.cpu < 0.04


def test_work_on_a_helper_thread_is_computing():
    def read(index):
        (helper := threading.Thread(target=burn, args=[0.03])).start()
        helper.join()
        return index

    assert after_an_epoch(NumPyLoader(Calls(4, read))).stages["reading"].computing > 0.02


@pytest.mark.skipif(not stopwatch.queued_seconds(), reason="the scheduler keeps no statistics")
def test_a_busy_core_is_not_taken_for_io():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rivals = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(3)]
    try:
        report = after_an_epoch(NumPyLoader(Calls(5, lambda i: burn(0.03) or i)))
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    reading = report.stages["reading"]
    assert reading.queued > reading.computing and reading.waiting < reading.queued / 2
    assert "Every core is busy" in report.advice


def test_timing_does_not_spoil_the_batches_that_are_made_ahead(tmp_path):
    def read(index):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return index

    with NumPyLoader(Calls(2, read), num_workers=1, persistent_workers=True) as loader:
        for _ in range(4):
            list(loader)
    assert len((tmp_path / "log").read_text()) <= 2 * 5


@pytest.mark.parametrize("rows", [0, 3, 8, 20])
def test_timing_a_sampler_does_not_restart_it(rows):
    class Rewinding:
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.at = (self.at + 1) % (rows + 1)
            if not self.at:
                raise StopIteration
            return [self.at]

    assert len(list(DataLoader(Calls(30), batch_sampler=Rewinding()))) == rows


def test_a_gather_is_one_stage(clock):
    report = after_an_epoch(NumPyLoader(np.arange(8), 2, batch_transform=lambda x: clock.spend(1)))
    assert list(report.stages) == ["reading and collating", "transforming"]


@pytest.mark.parametrize(
    "form",
    [
        lambda x: {"input_ids": x.values, "attention_mask": x.mask.long()},
        lambda x: (x.values, x.mask),
        lambda x: (x.values, x.lengths),
        lambda x: x.values,
        lambda x: (x.values[:, :-1], x.values[:, 1:]),
        lambda x: x.values.T,
    ],
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"device": "meta"}], ids=str)
def test_padding_is_seen_through_a_transform(clock, form, options):
    loader = DataLoader(bl.Ragged([[5], [5] * 9] * 10), 2, batch_transform=form, **options)
    assert after_an_epoch(loader, lambda: clock.spend(1)).padding_share == pytest.approx(8 / 18)


def test_padding_that_a_transform_removes_is_not_counted():
    ragged = bl.Ragged([[1], [1] * 19] * 10)
    loader = DataLoader(ragged, 2, batch_transform=lambda x: x.values[x.mask][None])
    assert after_an_epoch(loader).padding_share is None


def test_masks_that_a_dataset_holds_are_seen(clock):
    mask = (torch.arange(10) < torch.tensor([2, 7] * 8)[:, None]).long()
    data = torch.utils.data.TensorDataset(mask * 5, 1 - mask, mask, torch.arange(16))
    assert after_an_epoch(DataLoader(data, 4)).padding_share == pytest.approx(0.55)


def test_a_report_is_a_snapshot_that_can_be_pickled(clock):
    report = after_an_epoch(loader := NumPyLoader(Calls(4, lambda _: clock.spend(1))))
    text = str(report)
    after_an_epoch(loader, lambda: clock.spend(100))
    assert json.loads(json.dumps(asdict(report)))["batches"] == 4
    assert str(report) == str(pickle.loads(pickle.dumps(report))) == text != str(loader.report())


def test_a_report_that_has_only_the_released_fields_still_advises():
    from batchline.engine.report import Report

    def advice(waiting, real=0, padded=0):
        return Report("a path", None, "inline", 0, 10, 1.0, waiting, real, padded).advice

    assert advice(0.05).startswith("Nothing to tune") and "waits for data" in advice(0.5)
    assert "BucketSampler" in advice(0.05, 1, 2)


def test_a_gather_needs_no_reason():
    report = after_an_epoch(DataLoader(np.arange(4), 2, num_workers=2))
    assert (report.path, report.reason, report.workers) == ("one gather a column", None, 0)
