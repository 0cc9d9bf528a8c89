"""pin_memory=True. Tests that take `gpu` run on a simulated GPU, and on any real one."""

import gc
import json
import os
import signal
import threading
import time
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Mapping, Sequence
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils import data as stock
from torch.utils.data._utils.pin_memory import pin_memory as torchs_pinning

import batchline as bl
from batchline.structure import leaves
from batchline.torch import DataLoader
from tests.datasets import Calls
from tests.helpers import assert_same, generator_states, run_python
from tests.torch.test_device import THREADS, Fixed, Logged, Pair, Pinnable, Record, delivered, table

PROCESSES = {"num_workers": 2, "executor": "processes"}
with_workers = pytest.mark.parametrize(
    "workers", [THREADS, PROCESSES], ids=["threads", "processes"]
)


def test_without_an_accelerator_it_warns_and_changes_nothing(monkeypatch):
    none = SimpleNamespace(current_accelerator=lambda check_available: None)
    monkeypatch.setattr(torch, "accelerator", none, raising=False)
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        assert not delivered(Pinnable(), pin_memory=True).pinned


def test_a_torch_that_knows_no_accelerators_pins_for_cuda(simulated, monkeypatch):
    monkeypatch.delattr(torch, "accelerator", raising=False)
    assert delivered(torch.ones(2), pin_memory=True).is_pinned()


# What is pinned.


def test_every_tensor_and_every_object_that_can_be(gpu):
    x = torch.ones(2, 2)
    batch = {
        "r": Record(x, "r"),
        "p": bl.Padded(x, x[0], x),
        "list": ["name", x],
        "own": Pinnable(),
    }
    with pytest.warns(UserWarning, match="pin_memory_device is deprecated"):
        pinned = delivered(batch, pin_memory=True, pin_memory_device="cuda")
    assert_same([pinned["r"].x, pinned["p"], pinned["list"]], [x, batch["p"], batch["list"]])
    assert all(x.is_pinned() for x in [pinned["r"].x, *pinned["p"], pinned["list"][1]])
    assert pinned["own"].pinned


class Labelled(list):
    def __init__(self, items, label):
        super().__init__(items)
        self.label = label


class Unbuildable(Fixed):
    def __init__(self, items, label):
        super().__init__(items)


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def by_key(items):
    return dict(enumerate(items))


SEQUENCES = [list, tuple, deque, UserList, Fixed, lambda x: Labelled(x, 1), lambda x: Pair(x, 1)]
MAPPINGS = [dict, OrderedDict, UserDict, MappingProxyType]
BUILDERS = [
    *SEQUENCES,
    lambda items: Unbuildable(items, 1),
    *(lambda items, kind=kind: kind(by_key(items)) for kind in MAPPINGS),
]
LEAVES = [
    *("text", b"bytes", None, 1.5, range(2), torch.arange(2)),
    SimpleNamespace(pin_memory=lambda: "pinned by its own function"),
    Proxy(torch.ones(1)),
]
batches = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda build, items: build(items), st.sampled_from(BUILDERS), st.lists(inner, max_size=3)
    ),
    max_leaves=8,
)


def described(value):
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.is_pinned()
    if isinstance(value, Mapping):
        return type(value), {key: described(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return type(value), getattr(value, "label", None), [described(item) for item in value]
    return value


@settings(suppress_health_check=list(HealthCheck))
@given(batch=batches)
def test_any_batch_is_pinned_as_torch_pins_it(gpu, batch):
    assert described(delivered(batch, pin_memory=True)) == described(torchs_pinning(batch))


def test_a_mapping_that_makes_up_attributes_gains_no_key(gpu):
    class Attributes(defaultdict):
        def __getattr__(self, name):
            return self[name]

    pinned = delivered(Attributes(list, x=torch.ones(1)), pin_memory=True)
    assert list(pinned) == ["x"] and pinned.x.is_pinned()


# With workers, a thread pins.


class Witness:
    """A batch that notes where it was pinned, after calling what `Witness.acts` has for its row."""

    acts = {}  # noqa: RUF012

    def __init__(self, rows):
        self.row = int(rows[0])

    def pin_memory(self):
        self.acts.get(self.row, int)()
        self.thread, self.device = threading.current_thread(), torch.cuda.current_device()
        return self


def witnesses(dataset=range(6), **options):
    return DataLoader(dataset, collate_fn=Witness, pin_memory=True, **options)


@with_workers
@pytest.mark.parametrize("dataset", [range(6), lambda: iter(range(6))], ids=["rows", "stream"])
def test_a_thread_on_the_callers_device_pins_and_ends_with_the_epoch(simulated, dataset, workers):
    torch.cuda.set_device(2)
    batches = list(witnesses(dataset, **workers))
    assert [(batch.row, batch.device) for batch in batches] == [(row, 2) for row in range(6)]
    (thread,) = {batch.thread for batch in batches}
    assert not thread.is_alive()


def test_without_workers_the_caller_pins(gpu):
    assert {batch.thread for batch in witnesses()} == {threading.current_thread()}


@with_workers
def test_the_next_batch_is_pinned_during_the_step(gpu, workers, monkeypatch):
    pinned = {row: threading.Event() for row in range(200)}
    monkeypatch.setattr(Witness, "acts", {row: event.set for row, event in pinned.items()})
    assert any(pinned[x.row + 1].wait(0.1) for x in witnesses(range(199), **workers))


@with_workers
def test_batches_and_draws_are_torchs(gpu, workers):
    def run(kind, **options):
        torch.manual_seed(0)
        dataset = stock.TensorDataset(torch.rand(70, 40_000), torch.arange(70))
        sampler = stock.RandomSampler(dataset, replacement=True)
        loader = kind(dataset, 4, sampler=sampler, **options)
        return [(batch, torch.rand(1)) for batch in loader], generator_states()

    ours, our_states = run(DataLoader, pin_memory=True, **workers)
    theirs, their_states = run(stock.DataLoader, num_workers=2)
    assert_same(ours, theirs)
    assert our_states == their_states
    assert all(tensor.is_pinned() for batch, _ in ours for tensor in batch)


@with_workers
def test_every_state_resumes_through_epochs_that_start_early(gpu, workers):
    def run(loader):
        epochs = range(loader.epoch, 3)
        return [(batch, json.dumps(loader.state_dict())) for _ in epochs for batch in loader]

    expected = run(DataLoader(table(10), 3, shuffle=True, seed=1))
    options = {"pin_memory": True, "persistent_workers": True, **workers}
    with DataLoader(table(10), 3, shuffle=True, seed=1, **options) as loader:
        steps = run(loader)
        assert_same(steps, expected)
        assert all(x.is_pinned() for x in leaves(steps) if isinstance(x, torch.Tensor))
        for step, (_, state) in enumerate(expected, 1):
            next(iter(loader))  # leaves batches with the thread, which must not be delivered
            loader.load_state_dict(json.loads(state))
            assert_same(run(loader), expected[step:])


@with_workers
def test_errors_come_in_their_turn(gpu, workers, monkeypatch):
    monkeypatch.setattr(Witness, "acts", {3: lambda: 1 / 0, 4: iter(()).__next__})
    iterator, seen = iter(witnesses(Calls(6, lambda i: {}[i] if i == 1 else i), **workers)), []
    for _ in range(6):
        try:
            seen.append(next(iterator).row)
        except Exception as error:
            seen.append(type(error))
    assert seen == [0, KeyError, 2, ZeroDivisionError, RuntimeError, 5]
    assert list(iterator) == []


def dying_at(row, mark):
    def load(index):
        if index == row and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    return Calls(8, load)


def slowly(loader):
    """Its rows, with time for the workers to run ahead."""
    for batch in loader:
        yield batch.row
        time.sleep(0.05)


def test_batches_made_before_a_worker_died_are_delivered(gpu, tmp_path):
    seen, loader = [], witnesses(dying_at(4, tmp_path / "died"), num_workers=1, prefetch_factor=4)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        seen.extend(slowly(loader))
    assert seen == [0, 1, 2, 3]


def test_a_seeded_epoch_survives_a_workers_death(gpu, tmp_path):
    with pytest.warns(UserWarning, match="A new worker takes its place"):
        rows = list(slowly(witnesses(dying_at(4, tmp_path / "died"), seed=0, **PROCESSES)))
    assert rows == list(range(8))


def test_a_timeout_covers_pinning_and_shows_where_it_is(gpu, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Witness, "acts", {0: released.wait})
    iterator = iter(witnesses(timeout=1, **THREADS))
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*pinned.*in pin_memory"):
        next(iterator)
    released.set()


@with_workers
def test_dropping_the_iterator_ends_the_thread(gpu, workers):
    gc.disable()
    try:
        iterator = iter(witnesses(range(100), **workers))
        thread = next(iterator).thread
        del iterator
        assert not thread.is_alive()
    finally:
        gc.enable()


def test_unordered_batches_all_arrive(gpu):
    batches = list(DataLoader(Logged(30), pin_memory=True, in_order=False, **PROCESSES))
    assert sorted(int(batch[0, 0]) for batch in batches) == list(range(30))
    assert all(batch.is_pinned() for batch in batches)


def test_the_caller_keeps_its_cores_and_may_exit_while_pinning_is_stuck():
    code = """
        import time
        import pytest, torch
        from batchline.torch import DataLoader
        from tests.torch.simulated_cuda import simulating

        class Batch(list):
            def pin_memory(self):
                time.sleep(600 * self[0])
                return torch.get_num_threads()

        torch.set_num_threads(3)
        with simulating(pytest.MonkeyPatch()):
            iterator = iter(DataLoader(range(9), num_workers=1, collate_fn=Batch, pin_memory=True))
            print(next(iterator), torch.get_num_threads())
    """
    assert run_python(code=code).stdout == "1 3\n"
