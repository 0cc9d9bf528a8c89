"""Each piece of advice is followed as its words say, and has the effect that it promises.

Time is spent asleep, and a promise is held to about half of what it should give.
"""

import importlib.util
import multiprocessing
import sys
import time
from functools import lru_cache
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

import batchline as bl
from batchline.diagnostics import meter, stopwatch
from batchline.numpy import DataLoader as NumPyLoader
from batchline.sources.base import Work
from batchline.torch import DataLoader
from tests.datasets import Calls, failing_at
from tests.engine.machine import Machine, options_in, pace
from tests.executors.ray_cluster import launch
from tests.torch.vectorize.checks import dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LENGTHS = np.random.default_rng(0).integers(3, 200, 1024)
ROWS = [torch.ones(length, dtype=torch.int64) for length in LENGTHS]


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch, cores=4)


class CallClock:
    """On it, each call of a function takes 0.1 µs, and nothing else takes any time."""

    def __init__(self):
        self.now = 1.0

    def __call__(self):
        return self.now

    def epoch(self, loader, step=0.0):
        """The seconds that an epoch's batches take, after one to warm up."""

        def count(frame, event, argument):
            self.now += 1e-7 * event.endswith("call")

        list(loader)
        started = self.now
        sys.setprofile(count)
        try:
            for _ in loader:
                self.now += step
                started += step
        finally:
            sys.setprofile(None)
        return self.now - started


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(meter, "perf_counter", clock := CallClock())
    for name in ("perf_counter", "thread_time", "process_time"):
        monkeypatch.setattr(stopwatch, name, clock)
    return clock


def sleeping(seconds, spend=time.sleep):
    return lambda value: (spend(seconds), value)[1]


def follow(make, step=0.0, **options):
    """Runs `make(**options)`, then again as advised. Gives the advice, and the gain."""
    before = pace(loader := make(**options), step)
    advice = loader.report().advice
    return advice, before / pace(make(**options | options_in(advice)), step)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "threads"}],
    ids=["inline", "processes", "threads"],
)
def test_waiting_asks_for_more_workers_than_cores(options, monkeypatch):
    monkeypatch.setattr("batchline.engine.loader.usable_cores", lambda: 2)
    data = Calls(32, sleeping(0.08 if options else 0.04))
    advice, gain = follow(lambda **x: NumPyLoader(data, **x), **options)
    assert "mostly waiting" in advice and options_in(advice) == {"num_workers": 16}
    assert gain > 2.5


def test_it_asks_for_no_more_workers_than_keep_up_with_the_loop(machine):
    data = Calls(16, sleeping(0.1))
    pace(loader := NumPyLoader(data), 0.05)
    options = options_in(loader.report().advice)
    assert 2 <= options["num_workers"] <= 4
    assert pace(NumPyLoader(data, **options), 0.05) < 0.1


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "executor": "threads"}]
)
def test_computing_asks_for_a_worker_on_each_core(machine, options):
    data = Calls(24, sleeping(0.05, lambda seconds: machine.compute(seconds, holding_gil=True)))
    advice, gain = follow(lambda **x: NumPyLoader(data, **x), **options)
    assert "mostly computing" in advice and "num_workers=4" in advice and gain > 2


def test_threads_that_share_the_gil_are_sent_to_processes(machine):
    data = Calls(24, sleeping(0.05, lambda seconds: machine.compute(seconds, holding_gil=True)))
    advice, gain = follow(lambda **x: NumPyLoader(data, **x), num_workers=4, executor="threads")
    assert "GIL" in advice and gain > 2


def test_threads_that_release_the_gil_are_left_threads(machine):
    pace(
        loader := NumPyLoader(
            Calls(12, sleeping(0.05, machine.compute)), num_workers=4, executor="threads"
        )
    )
    assert "GIL" not in loader.report().advice and "num_workers" not in loader.report().advice


@pytest.mark.parametrize("workers", [2, 6])
def test_a_full_machine_is_told_to_do_the_work_once(monkeypatch, workers):
    machine = Machine(monkeypatch, cores=2)
    data = Calls(24, int)
    transform = sleeping(0.08, machine.compute)
    before = pace(loader := DataLoader(data, num_workers=workers, batch_transform=transform))
    advice = loader.report().advice
    assert advice.startswith("Transforming takes") and "once, before training" in advice
    assert "Every core is busy" in advice and "num_workers" not in advice
    done = list(loader)
    assert pace(DataLoader(done, None, num_workers=workers)) < before / 2


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_the_advice_to_use_a_cluster_and_on_one():
    launch("-m", "pytest", "-p", "no:cacheprovider", "tests/engine/advice_on_ray.py")


class Copies(bl.Source):
    """Stands for a large or a mapped table."""

    def __init__(self, spend):
        self.spend = spend

    def __len__(self):
        return 24

    def take(self, indices):
        self.spend(0.04)
        return indices

    def _work(self):
        return Work.GATHER


@pytest.mark.parametrize("kind", ["computing", "waiting"])
def test_a_slow_gather_is_given_workers_that_really_start(machine, kind):
    source = Copies(machine.compute if kind == "computing" else time.sleep)
    advice, gain = follow(lambda **x: NumPyLoader(source, **x))
    assert f"mostly {kind}" in advice and gain > 2


def test_workers_that_are_slow_to_start_are_kept():
    starts = multiprocessing.Value("i", 0)

    def start(worker):
        starts.value += 1
        time.sleep(0.5)

    def starts_in_three_epochs(**options):
        starts.value = 0
        with DataLoader(Calls(4), num_workers=1, worker_init_fn=start, **options) as loader:
            for _ in range(3):
                list(loader)
        return starts.value, loader.report().advice

    count, advice = starts_in_three_epochs()
    assert count == 3 and options_in(advice) == {"persistent_workers": True}
    count, advice = starts_in_three_epochs(**options_in(advice))
    assert count == 1 and "persistent" not in advice


class Bulky:
    """Takes long to come out of a pickle."""

    def __reduce__(self):
        return time.sleep, (0.05,)


def test_workers_whose_batches_are_dear_to_hand_over_are_dropped():
    def make(**options):
        return DataLoader(Calls(12), collate_fn=lambda rows: Bulky(), **options)

    advice, gain = follow(make, num_workers=2)
    assert options_in(advice) == {"num_workers": 0} and gain > 3


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_sampler_is_not_blamed_on_the_dataset(workers):
    class Asking:
        def __init__(self, at_once):
            self.at_once = at_once

        def ask(self, count):
            time.sleep(0.06)
            return [0] * count

        def __iter__(self):
            return iter(self.ask(16)) if self.at_once else (self.ask(1)[0] for _ in range(16))

    before = pace(loader := DataLoader(Calls(4), sampler=Asking(False), num_workers=workers))
    assert "waits for the sampler" in loader.report().advice
    assert loader.report().stages["sampling"].seconds >= 0.06
    assert pace(DataLoader(Calls(4), sampler=Asking(True), num_workers=workers)) < before / 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_streams_work_is_moved_to_the_transform(machine, workers):
    work = sleeping(0.05)
    before = pace(loader := NumPyLoader(lambda: map(work, range(24)), num_workers=workers))
    advice = loader.report().advice
    assert "one reader" in advice
    after = NumPyLoader(lambda: iter(range(24)), batch_transform=work, **options_in(advice))
    assert pace(after) < before / 2
    assert (
        after.report().stages["transforming"].waiting > 0.04 and "reading" in after.report().stages
    )


def test_a_stream_that_divides_itself_is_given_workers(machine):
    class Divided(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            rows = range(info.id, 24, info.num_workers) if info else range(24)
            return map(sleeping(0.05, machine.compute), rows)

    advice, gain = follow(lambda **x: DataLoader(Divided(), **x))
    assert "get_worker_info()" in advice and gain > 2


def test_short_waits_are_gathered_into_one_request(calls, monkeypatch):
    for name in ("thread_time", "process_time"):
        monkeypatch.setattr(stopwatch, name, lambda: 0.0)
    monkeypatch.setattr(stopwatch, "queued_seconds", lambda: 0.0)

    def request(keys):
        calls.now += 1e-4
        return keys

    class Batched(Calls):
        def __getitems__(self, indices):
            return request(indices)

    before = calls.epoch(loader := DataLoader(Calls(128, request), 16))
    assert "__getitems__(indices)" in loader.report().advice
    assert calls.epoch(loader := DataLoader(Batched(128), 16)) < before / 4
    assert "__getitems__" not in loader.report().advice


def test_cheap_samples_are_put_in_a_table(calls):
    before = calls.epoch(loader := NumPyLoader(Calls(4096), 64))
    assert "batchline.Table" in loader.report().advice
    assert calls.epoch(NumPyLoader(bl.Table({"x": np.arange(4096)}), 64)) < before / 4


def test_tiny_batches_are_made_larger(calls):
    data = np.arange(8192)
    before = calls.epoch(loader := NumPyLoader(data, 2))
    assert "larger batch_size" in loader.report().advice
    assert calls.epoch(NumPyLoader(data, 32)) < before / 4


def of_512_rows(data, **options):
    return DataLoader(data, 32, sampler=[*range(16)] * 32, **options)


@pytest.mark.parametrize("name, hint", [("clean", "do it once"), ("add_noise", "batch_transform=")])
def test_a_line_that_runs_for_each_sample_is_moved(calls, name, hint):
    def step(value):
        calls.now += 1e-5
        return value

    x, opaque = torch.arange(20.0), lru_cache(0)(step)  # which analysis cannot follow
    loader = of_512_rows(dataset(f"return self.{name}(self.x[i])", x=x, **{name: opaque}))
    before, advice = calls.epoch(loader), loader.report().advice
    assert "line 3 runs for each sample" in advice and hint in advice
    if name == "clean":
        after = of_512_rows(dataset("return self.x[i]", x=step(x)))
    else:
        after = of_512_rows(dataset("return self.x[i]", x=x), batch_transform=step)
    assert calls.epoch(after) < before / 4


def test_steps_are_moved_out_of_a_block(calls):
    head, tail = "try:\n    row = self.x[i]\n", "except KeyError:\n    row = [0.0]\n"
    x, step = [[1.0] * 4] * 20, "row = torch.tensor(row)\n"
    inside = of_512_rows(dataset(f"{head}    {step}{tail}return row", x=x))
    outside = of_512_rows(dataset(f"{head}{tail}{step}return row", x=x))
    for loader in (inside, outside):
        calls.epoch(loader)
    assert "moved out of this block" in inside.report().advice
    assert inside.report().path == "one sample at a time"
    assert outside.report().path.startswith("one batch program")


def for_model(batch):
    return {"input_ids": batch.values, "attention_mask": batch.mask.long()}


def padded_to(width):
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        ids = torch.nn.functional.pad(ids, (0, width - ids.shape[1] if width else 0))
        return {"input_ids": ids, "attention_mask": ids.clone()}

    return collate


def steps_read(loader, clock):
    """What a model that takes a second a step is given, and the advice afterwards."""
    steps = 0
    for batch in loader:
        steps += batch["input_ids"].numel()
        clock.now += 1
    return steps, loader.report().advice


def assert_most_padding_is_gone(before, after):
    assert after - LENGTHS.sum() < (before - LENGTHS.sum()) / 4


@pytest.mark.parametrize(
    "batches",
    [{"batch_size": 16}, {"batch_sampler": np.arange(1024).reshape(-1, 16).tolist()}],
    ids=["batch_size", "batch_sampler"],
)
def test_padding_is_bucketed_away(calls, batches):
    data = bl.Ragged([row.numpy() for row in ROWS])
    before, advice = steps_read(DataLoader(data, batch_transform=for_model, **batches), calls)
    assert "longest row" not in advice
    loader = DataLoader(data, batch_transform=for_model, **options_in(advice, lengths=LENGTHS))
    after, advice = steps_read(loader, calls)
    assert_most_padding_is_gone(before, after)
    assert advice.startswith("Nothing to tune")


def test_padding_to_a_fixed_width_takes_more_than_buckets(calls):
    before, advice = steps_read(DataLoader(ROWS, 16, collate_fn=padded_to(256)), calls)
    assert "only to its longest row, not to 256" in advice
    buckets = options_in(advice, lengths=LENGTHS)
    half, advice = steps_read(DataLoader(ROWS, collate_fn=padded_to(256), **buckets), calls)
    assert half == before and "longest row" in advice and "BucketSampler" not in advice
    after, _ = steps_read(DataLoader(ROWS, collate_fn=padded_to(None), **buckets), calls)
    assert_most_padding_is_gone(before, after)


def test_rows_of_one_length_need_no_buckets(calls):
    rows = [ROWS[0]] * 256
    _, advice = steps_read(DataLoader(rows, 16, collate_fn=padded_to(256)), calls)
    assert "longest row" in advice and "BucketSampler" not in advice
    after, _ = steps_read(DataLoader(rows, 16, collate_fn=padded_to(None)), calls)
    assert after == 256 * len(ROWS[0])


def test_a_stream_sorts_its_rows(calls):
    def sorting():
        rows = iter(ROWS)
        while some := sorted(islice(rows, 2000), key=len):
            yield from some

    before, advice = steps_read(
        DataLoader(lambda: iter(ROWS), 16, collate_fn=padded_to(None)), calls
    )
    assert "sort" in advice and "BucketSampler" not in advice
    after, _ = steps_read(DataLoader(sorting, 16, collate_fn=padded_to(None)), calls)
    assert_most_padding_is_gone(before, after)


def test_nothing_to_tune_bounds_the_gain(calls):
    def slow(index):
        calls.now += 0.01
        return index

    def seconds(loader):
        started = calls.now
        for _ in loader:
            calls.now += 0.19
        return calls.now - started

    before = seconds(loader := NumPyLoader(Calls(20, slow)))
    assert loader.report().advice == "Nothing to tune: a faster loader could save at most 5.0%."
    assert seconds(NumPyLoader(np.arange(20))) == pytest.approx(0.95 * before)


def test_skipped_samples_are_where_it_says():
    with pytest.warns(UserWarning):
        list(loader := NumPyLoader(Calls(6, failing_at(4)), 2, on_error="skip"))
    assert "loader.errors" in loader.report().advice
    assert [skipped.index for skipped in loader.errors] == [4]


def test_advice_goes_by_the_options_now_in_use(machine):
    pace(loader := NumPyLoader(Calls(16, sleeping(0.03))))
    loader.num_workers, loader.executor = (
        options_in(loader.report().advice)["num_workers"],
        "threads",
    )
    pace(loader, 0.1)
    assert loader.report().batches == 32 and loader.report().advice.startswith("Nothing to tune")
