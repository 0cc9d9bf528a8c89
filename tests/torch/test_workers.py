"""With workers, the loader is still torch's: batches, per-worker streams and the caller's draws."""

import itertools
import multiprocessing
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from batchline.torch import DataLoader
from tests.datasets import Augmented, Calls, Shares
from tests.helpers import assert_same, run_python
from tests.torch.parity import check_parity
from tests.torch.test_parity import TENSORS, Eager, seeded

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("gathered", [False, True], ids=["per-sample", "gathered"])
@pytest.mark.parametrize("persistent", [False, True], ids=["fresh", "persistent"])
@pytest.mark.parametrize("own_generator", [False, True], ids=["global", "generator"])
@pytest.mark.parametrize(
    "workers, prefetch, batch_size, shuffle, drop_last, stop_after",
    [
        (1, 1, 4, True, False, None),
        (2, 2, 2, True, True, None),
        (2, 2, 4, True, False, 2),
        (3, 3, 5, False, False, None),
        (2, 1, None, True, False, None),
    ],
)
def test_grid(
    gathered,
    persistent,
    own_generator,
    workers,
    prefetch,
    batch_size,
    shuffle,
    drop_last,
    stop_after,
):
    def options():
        return {
            "batch_size": batch_size,
            "shuffle": shuffle,
            "drop_last": drop_last,
            "num_workers": workers,
            "prefetch_factor": prefetch,
            "persistent_workers": persistent,
            "generator": seeded() if own_generator else None,
        }

    check_parity(TENSORS if gathered else Augmented(23), options, epochs=3, stop_after=stop_after)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_eager_sampler_is_started_as_often(persistent):
    class Copying(Eager):  # torch would send a reused list after it has changed
        def batches(self, order):
            return map(list, super().batches(order))

    options = {"num_workers": 2, "persistent_workers": persistent, "batch_sampler": Copying()}
    check_parity(Augmented(20), options, epochs=3)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("batch_size, drop_last", [(2, False), (2, True), (None, False)])
def test_iterable_datasets(batch_size, drop_last, persistent):
    options = {"batch_size": batch_size, "drop_last": drop_last, "persistent_workers": persistent}
    check_parity(Shares(3, 0, 7), {"num_workers": 3, **options})


def test_more_batches_than_promised_warns():
    class Short(Shares):
        def __len__(self):
            return 2

    loader = DataLoader(Short(2, 2), num_workers=2)
    len(loader)
    with pytest.warns(UserWarning, match="Length of IterableDataset"):
        assert sum(1 for _ in loader) == 4


def test_worker_info_and_init():
    def init(worker):
        data.get_worker_info().dataset.mark = (worker, torch.initial_seed(), random.random())

    def describe(index):
        info = data.get_worker_info()
        with pytest.raises((AttributeError, RuntimeError)) as refusal:  # by torch's version
            info.id = 7
        assert repr(info).startswith("WorkerInfo(")
        facts = info.id, info.num_workers, info.seed, info.dataset.mark
        return facts, torch.get_num_threads(), refusal.typename

    check_parity(Calls(6, describe), {"num_workers": 2, "worker_init_fn": init})
    assert data.get_worker_info() is None


def test_persistent_workers_keep_their_state_and_their_iterator():
    calls = itertools.count()
    loader = DataLoader(Calls(2, lambda _: next(calls)), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert torch.cat(list(iterator)).tolist() == [0, 1]
    assert iter(loader) is iterator
    assert torch.cat(list(iterator)).tolist() == [2, 3]


def test_out_of_order_delivery_passes_a_slow_batch():
    released = multiprocessing.Event()
    dataset = Calls(12, lambda index: index or (released.wait(60) and 0))
    seen = []
    for batch in DataLoader(dataset, num_workers=2, in_order=False):
        seen += batch.tolist()
        if len(seen) == 10:
            released.set()
    assert seen[10:] == [0, 2] and sorted(seen) == list(range(12))


def test_work_in_flight_is_bounded():
    loaded = multiprocessing.Value("i", 0)

    def load(index):
        with loaded.get_lock():
            loaded.value += 1
        return index

    iterator = iter(DataLoader(Calls(100, load), num_workers=2, prefetch_factor=3))
    next(iterator)
    while loaded.value < 7:
        time.sleep(0.01)
    time.sleep(0.1)
    assert loaded.value == 7


def test_workers_are_bypassed_only_for_a_pure_gather():
    def executor(**options):
        loader = DataLoader(options.pop("dataset", TENSORS), 4, num_workers=2, **options)
        next(iter(loader))
        return loader.report().executor

    assert executor() == "inline"
    assert executor(dataset=np.zeros((8, 100_000), "f4")) == "threads"
    assert executor(worker_init_fn=int) == executor(collate_fn=len) == "processes"
    assert executor(batch_transform=len) == executor(executor="processes") == "processes"


def test_transforms_run_in_the_workers():
    loader = DataLoader(TENSORS, 4, num_workers=2, batch_transform=lambda _: os.getpid())
    pids = list(loader)
    assert pids == pids[:2] * 3 and len({*pids, os.getpid()}) == 3


def test_pin_memory():
    def outcome(kind):
        with warnings.catch_warnings(record=True, action="always") as caught:
            batches = list(kind(Augmented(4), 2, num_workers=1, pin_memory=True))
        pinned = [field.is_pinned() for batch in batches for field in batch]
        return pinned, sum("pin_memory" in str(warning.message) for warning in caught)

    assert outcome(DataLoader) == outcome(data.DataLoader)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods_give_what_fork_gives(method):
    context = multiprocessing.get_context(method)
    counter, shared, augmented = (
        context.Value("i", 0),
        torch.zeros(()).share_memory_(),
        Augmented(6),
    )

    def closure(index):
        counter.value += 1
        shared.add_(1)
        return augmented[index]

    options = {
        "batch_size": 2,
        "num_workers": 1,
        "collate_fn": lambda rows: data.default_collate(rows),
    }
    torch.manual_seed(0)
    batches = list(DataLoader(Calls(6, closure), multiprocessing_context=method, **options))
    torch.manual_seed(0)
    assert_same(batches, list(data.DataLoader(augmented, **options)))
    assert counter.value == shared == 6


def test_classes_with_no_file_work_under_spawn():
    run_python(
        code="""
        import collections
        from batchline.numpy import DataLoader
        Point = collections.namedtuple("Point", "x")
        class Points:
            def __len__(self): return 2
            def __getitem__(self, index): return Point(index)
        (batch,) = DataLoader(Points(), 2, num_workers=1, multiprocessing_context="spawn")
        assert type(batch) is Point and batch.x.tolist() == [0, 1]
    """
    )


def test_a_missing_main_guard_is_an_error_and_no_hang(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "from batchline.numpy import DataLoader\n"
        "list(DataLoader(list(range(10**6)), num_workers=1, multiprocessing_context='spawn'))\n"
    )
    result = run_python(script, check=False)
    assert result.returncode == 1 and "exited unexpectedly" in result.stderr


def test_an_error_in_the_sampler_waits_its_turn_where_workers_are_bypassed():
    batches = iter(
        DataLoader(torch.arange(4), sampler=(1 // row for row in (2, 1, 0)), num_workers=2)
    )
    assert [next(batches).item(), next(batches).item()] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
