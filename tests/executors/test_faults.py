"""Whatever goes wrong in a dataset or a worker ends in an error that says where."""

import ctypes
import errno
import os
import signal
import threading
import time

import pytest
import torch
from torch.utils.data import IterableDataset

from batchline.engine import feeds
from batchline.torch import DataLoader
from tests.datasets import Augmented, Calls, failing_at
from tests.helpers import assert_same, user_warnings

WORKERS = [{"num_workers": 2}, {"num_workers": 2, "executor": "threads"}]
everywhere = pytest.mark.parametrize(
    "where", [{}, *WORKERS], ids=["inline", "processes", "threads"]
)
in_workers = pytest.mark.parametrize("where", WORKERS, ids=["processes", "threads"])


class Fussy(Exception):
    def __init__(self, message, code):
        super().__init__(message)


@everywhere
@pytest.mark.parametrize("kind", [ValueError, KeyError, OSError])
def test_an_error_keeps_its_type_and_the_iterator_goes_on(where, kind):
    iterator = iter(DataLoader(Calls(8, failing_at(3, error=kind)), 2, **where))
    assert next(iterator).tolist() == [0, 1]
    with pytest.raises(kind, match=r"(?s)this one is broken.*sample 3") as caught:
        next(iterator)
    if where == WORKERS[0]:
        assert "worker process 1" in str(caught.value) and "in load\n" in str(caught.value)
    assert [batch.tolist() for batch in iterator] == [[4, 5], [6, 7]]


def test_errors_that_do_not_pickle_well():
    class Local(Exception):
        pass

    def first_error(load):
        with pytest.raises(Exception, match="sample 0") as caught:
            next(iter(DataLoader(Calls(1, load), num_workers=1)))
        return caught.value

    assert type(first_error(failing_at(0, error=Local))) is Local
    fussy = first_error(failing_at(0, error=lambda message: Fussy(message, 3)))
    assert type(fussy) is RuntimeError and "Fussy" in str(fussy)
    missing = first_error(lambda _: os.stat("no such file"))
    assert (missing.errno, missing.filename) == (errno.ENOENT, "no such file")


@everywhere
@pytest.mark.parametrize("stage", ["__getitem__", "collate_fn", "batch_transform"])
def test_stop_iteration_never_ends_the_epoch(where, stage):
    def stop(_):
        return next(iter(()))

    options = {} if stage == "__getitem__" else {stage: stop}
    with pytest.raises(RuntimeError, match=f"{stage} raised StopIteration for sample 0"):
        list(DataLoader(Calls(4, int if options else stop), **options, **where))


@everywhere
@pytest.mark.parametrize(
    "odd, kind, message",
    [
        (None, TypeError, "sample 2 is None.*on_error"),
        ({"x": None, "y": 0}, TypeError, r"field \['x'\] of sample 2 is None.*on_error"),
        (
            {"x": torch.ones(3), "y": 0},
            RuntimeError,
            r"\['x'\] of sample 2 has shape \(3,\).*sample 0.*PadCollate",
        ),
        ({"y": 0}, KeyError, r"sample 2 has keys \['y'\], but sample 0 has keys \['x', 'y'\]"),
    ],
)
def test_samples_that_do_not_collate(where, odd, kind, message):
    dataset = Calls(4, lambda index: odd if index == 2 else {"x": torch.ones(2), "y": 0})
    with pytest.raises(kind, match=message):
        list(DataLoader(dataset, 4, **where))


@everywhere
def test_dropped_keys_warn_once(where):
    dataset = Calls(8, lambda index: (0, {"a": 0, "b": 1} if index % 2 else {"a": 0}))
    with pytest.warns(
        UserWarning, match=r"sample 1 has keys \['b'\] that sample 0 lacks"
    ) as caught:
        assert all(list(fields) == ["a"] for _, fields in DataLoader(dataset, 2, **where))
    assert [warning.filename for warning in user_warnings(caught)] == [__file__]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_samples_that_cannot_be_described_keep_torchs_error():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(RuntimeError, match="not currently supported"):
        list(DataLoader([nested, nested], 2))


def test_a_batch_that_cannot_be_pickled():
    iterator = iter(
        DataLoader(range(2), num_workers=1, collate_fn=lambda r: r[0] or threading.Lock())
    )
    with pytest.raises(TypeError, match="cannot be pickled"):
        next(iterator)
    assert next(iterator) == 1


def test_keys_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="sending a batch's keys"):
        list(DataLoader(Calls(1), sampler=[threading.Lock()], num_workers=1))


@in_workers
def test_an_error_in_worker_init_fn(where):
    iterator = iter(DataLoader(Calls(4), worker_init_fn=failing_at(0, 1), **where))
    with pytest.raises(ValueError, match="this one is broken"):
        next(iterator)


@in_workers
def test_an_error_in_the_sampler_comes_in_its_turn(where):
    iterator = iter(DataLoader(Calls(4), sampler=map(failing_at(2), range(4)), **where))
    assert [next(iterator).item(), next(iterator).item()] == [0, 1]
    with pytest.raises(ValueError, match="broken"):
        next(iterator)


def test_an_error_in_opening_a_stream():
    class Unopenable(IterableDataset):
        def __iter__(self):
            raise OSError("no such stream")

    iterator = iter(DataLoader(Unopenable(), num_workers=1))
    with pytest.raises(OSError, match="no such stream"):
        next(iterator)
    assert list(iterator) == []


def dying_at(bad, die):
    return Calls(12, lambda index: die() if index == bad else index)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "die, cause",
    [
        (kill, "SIGKILL"),
        (lambda: ctypes.string_at(0), "(?s)SIGSEGV.*in string_at"),
        (lambda: os._exit(3), "code 3"),
    ],
    ids=["killed", "segfault", "exit"],
)
def test_a_dead_worker(die, cause):
    iterator = iter(DataLoader(dying_at(7, die), 2, num_workers=2))
    with pytest.raises(RuntimeError, match=cause) as caught:
        list(iterator)
    assert caught.match(r"samples 6, 7\b.* in flight")
    with pytest.raises(RuntimeError, match="stopped"):
        next(iterator)


def test_a_death_is_seen_though_a_grandchild_holds_the_socket():
    read, write = os.pipe()

    def orphan_and_die():
        if not os.fork():
            os.close(write)
            os.read(read, 1)
            os._exit(0)
        kill()

    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(DataLoader(dying_at(0, orphan_and_die), num_workers=1, timeout=60))
    os.close(write), os.close(read)


def test_persistent_workers_start_again_after_a_death(tmp_path):
    def die_once():
        return 5 if (tmp_path / "died").exists() else ((tmp_path / "died").touch(), kill())

    loader = DataLoader(dying_at(5, die_once), 4, num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(loader)
    assert torch.cat(list(loader)).tolist() == list(range(12))


@pytest.mark.parametrize("persistent", [False, True])
def test_with_a_seed_a_dead_worker_is_replaced(tmp_path, persistent):
    def load(index):
        if index in (3, 8) and not (tmp_path / str(index)).exists():
            (tmp_path / str(index)).touch()
            kill()
        return Augmented(12, keyed=True)[index]

    options = {"batch_size": 2, "shuffle": True, "seed": 0}
    loader = DataLoader(Calls(12, load), num_workers=2, persistent_workers=persistent, **options)
    with pytest.warns(UserWarning, match="SIGKILL.*new worker"):
        batches = [*loader, *loader]
    unbroken = DataLoader(Augmented(12, keyed=True), **options)
    assert_same(batches, [*unbroken, *unbroken])


@pytest.mark.filterwarnings("ignore:.*new worker")
def test_a_sample_that_keeps_killing_workers_is_named():
    with pytest.raises(RuntimeError, match="workers that died loading sample 6\\."):
        list(DataLoader(dying_at(6, kill), 4, num_workers=2, seed=0))
    with pytest.raises(RuntimeError, match="every new worker"):
        list(DataLoader(Calls(4), 4, num_workers=1, seed=0, worker_init_fn=lambda _: kill()))


def wait_for_the_network(seconds):
    time.sleep(seconds)
    return 0


@in_workers
def test_timeout_shows_where_the_worker_is(where):
    dataset = Calls(4, lambda index: wait_for_the_network(30 * (index == 1)))
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 2 s.*sample 1.*wait_for_the_net"):
        list(DataLoader(dataset, timeout=2, **where))


@in_workers
def test_without_a_timeout_one_warning_says_where(where, monkeypatch):
    monkeypatch.setattr(feeds, "LONG_WAIT_S", 1)
    dataset = Calls(3, lambda index: wait_for_the_network(2.5 * (index == 0)))
    with pytest.warns(UserWarning, match=r"(?s)No batch has come.*wait_for_the_network") as caught:
        assert len(list(DataLoader(dataset, **where))) == 3
    assert len(user_warnings(caught)) == 1
