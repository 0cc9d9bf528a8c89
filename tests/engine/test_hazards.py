"""Datasets that go wrong in workers get one warning. Correct ones get none."""

import multiprocessing
import os
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from batchline.generators import global_generators
from batchline.torch import DataLoader
from tests.datasets import Calls
from tests.torch.parity import check_parity

GENERATORS = {
    "Generator": (lambda seed: np.random.default_rng(seed), lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.rand()),
    "Random": (random.Random, lambda g: g.random()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand((), generator=g),
    ),
}


def warned(dataset, epochs=1, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = DataLoader(dataset, 2, **{"num_workers": 2, **options})
        for _ in range(epochs):
            list(loader)
    return [str(warning.message) for warning in caught if "fork" not in str(warning.message)]


def holding(value, load):
    dataset = Calls(12, lambda index: load(dataset.parts["held"], index))
    dataset.parts = {"held": value}
    return dataset


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


def test_a_stream_that_ignores_workers():
    dataset = Stream(lambda: range(6))
    (message,) = warned(dataset, epochs=2)
    assert "once per worker" in message
    with pytest.warns(UserWarning):
        check_parity(dataset, {"num_workers": 2})


@pytest.mark.parametrize(
    "rows",
    [
        lambda: range(get_worker_info().id, 12, 2),
        lambda: [0] * (4 + get_worker_info().id),
        lambda: torch.rand(6),
    ],
    ids=["divided", "divided and alike", "synthetic"],
)
def test_correct_streams(rows):
    assert warned(Stream(rows), epochs=2) == []


def test_a_stream_that_ignores_workers_and_shuffles():
    class Sized(Stream):
        def __len__(self):
            return 16

    (message,) = warned(Sized(lambda: random.sample(range(16), 16)))
    assert "once per worker" in message


def test_a_seeded_stream_that_is_divided_as_if_it_had_several_readers():
    def hard_coded(worker):
        get_worker_info().dataset.share = range(worker, 8, 2)

    def asking(worker):
        get_worker_info().dataset.share = range(worker, 8, get_worker_info().num_workers)

    dataset = Stream(lambda: dataset.share)
    (message,) = warned(dataset, seed=0, worker_init_fn=hard_coded)
    assert "other shares are never read" in message
    assert warned(dataset, seed=0, worker_init_fn=asking) == []


def test_one_worker_repeats_no_stream():
    assert warned(Stream(lambda: range(6)), epochs=2, num_workers=1) == []


def test_a_stream_may_shuffle_alike_in_every_worker():
    dataset = Stream(lambda: dataset.rng.permutation(12)[get_worker_info().id :: 2])
    dataset.rng = np.random.default_rng(0)
    assert warned(dataset) == []


@pytest.mark.parametrize("name", GENERATORS)
def test_a_copied_generator(name):
    make, draw = GENERATORS[name]
    dataset = holding(make(0), lambda g, index: sum(draw(g) for _ in range(index + 1)))
    (message,) = warned(dataset, epochs=2)
    assert "dataset.parts['held']" in message and "batchline.rng()" in message
    assert len(warned(dataset, epochs=2, num_workers=1)) == 1


@pytest.mark.parametrize("name", GENERATORS)
def test_generators_used_rightly(name):
    make, draw = GENERATORS[name]

    def reseed(worker):
        info = get_worker_info()
        info.dataset.parts["held"] = make(info.seed % 2**32)

    assert warned(holding(make(0), lambda g, index: index), epochs=2) == []
    assert warned(holding(make(0), lambda g, _: draw(g)), epochs=2, worker_init_fn=reseed) == []


def test_a_generator_that_is_seeded_for_each_sample():
    dataset = holding(random.Random(1), lambda g, index: (g.seed(index), g.random())[1])
    assert warned(dataset, epochs=2) == []
    by_clip = holding(random.Random(1), lambda g, index: (g.seed(index // 32), g.random())[1])
    assert warned(by_clip, epochs=2) == []


def test_a_generator_that_worker_init_fn_seeds_alike_each_epoch():
    def reseed(worker):
        get_worker_info().dataset.parts["held"].seed(worker + 5)

    dataset = holding(random.Random(1), lambda g, _: g.random())
    assert warned(dataset, epochs=2, worker_init_fn=reseed) == []


@pytest.fixture
def path(tmp_path):
    (tmp_path / "records").write_bytes(bytes(100_000))
    return tmp_path / "records"


def read_record(file, index):
    file.seek(8_000 * index)
    return len(file.read(4))


def test_a_shared_file(path):
    with open(path, "rb") as file:
        (message,) = warned(holding(file, read_record), epochs=2)
    assert "share one position" in message


def test_files_used_rightly(path):
    def reopen(worker):
        get_worker_info().dataset.parts["held"] = open(path, "rb")  # noqa: SIM115

    def locked(held, index):
        with held[1]:
            return read_record(held[0], index)

    with open(path, "rb", buffering=0) as file, open(path.with_name("log"), "w") as log:
        assert warned(holding(file, lambda f, index: os.pread(f.fileno(), 4, index))) == []
        assert warned(holding(file, read_record), worker_init_fn=reopen) == []
        assert warned(holding(file, read_record), num_workers=1) == []
        assert warned(holding((file, multiprocessing.Lock()), locked)) == []
        assert warned(holding(log, lambda f, index: print(index, file=f, flush=True) or 0)) == []


def test_a_gpus_generator_is_not_touched_in_a_worker(monkeypatch):
    class OnGpu:
        device = torch.device("cuda")

        def __deepcopy__(self, memo):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    global_generators()  # while torch.Generator is still torch's
    monkeypatch.setattr(torch, "Generator", OnGpu)
    assert warned(holding(OnGpu(), lambda held, index: index), seed=0) == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_dataset_may_hold_a_real_gpus_generator():
    dataset = holding(torch.Generator("cuda"), lambda held, index: index)
    assert warned(dataset, multiprocessing_context="fork") == []
