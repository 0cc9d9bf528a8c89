"""torch's own class, once ours has been installed behind it."""

import copy
import functools
import gc
import multiprocessing
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data as stock
from torch.utils.data import DataLoader

from batchline.engine.iterator import LoaderIterator
from tests.helpers import assert_same
from tests.torch.parity import trace


class Noisy(stock.Dataset):
    def __init__(self):
        self.rng, self.reads = np.random.default_rng(0), 0

    def __len__(self):
        return 22

    def __getitem__(self, i):
        self.reads += 1
        return i, torch.rand(2), random.random(), np.random.rand(), self.rng.random(), self.reads


class Counting(stock.IterableDataset):
    def __iter__(self):
        return (torch.randn(1) + number for number in range(9))


class Reshuffling(stock.Sampler):
    def __init__(self):
        self.rows, self.rng = [*range(22)], random.Random(0)

    def __iter__(self):
        self.rng.shuffle(self.rows)
        yield from self.rows


def tensors():
    return stock.TensorDataset(torch.arange(44.0).view(22, 2), torch.arange(22))


CASES = {
    "tensors": (tensors, lambda: {"batch_size": 4, "shuffle": True}),
    "draws": (Noisy, lambda: {"batch_size": 4, "shuffle": True, "drop_last": True}),
    "generator": (
        Noisy,
        lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    ),
    "sampler": (Noisy, lambda: {"batch_size": 5, "sampler": Reshuffling(), "collate_fn": list}),
    "batches": (tensors, lambda: {"batch_sampler": [[3, 1], [2]]}),
    "unbatched": (Noisy, lambda: {"batch_size": None}),
    "stream": (Counting, lambda: {"batch_size": 2}),
    "streams": (Counting, lambda: {"batch_size": 2, "num_workers": 2}),
    "workers": (Noisy, lambda: {"batch_size": 2, "sampler": Reshuffling(), "num_workers": 2}),
    "persistent": (
        Noisy,
        lambda: {"batch_size": 2, "shuffle": True, "num_workers": 2, "persistent_workers": True},
    ),
}


@pytest.mark.filterwarnings("error:batchline cannot check")
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_batches_and_draws_that_it_gave_before(install, case, check):
    dataset, options = CASES[case]
    expected = trace(DataLoader, dataset(), options, 2, None)
    install(check)
    assert_same(trace(DataLoader, dataset(), options, 2, None), expected)


def test_earlier_loaders_and_subclasses_are_served_and_stay_what_they_were(install):
    class Doubling(DataLoader):
        def __init__(self, dataset, seed):
            super().__init__(dataset, batch_size=4)
            self.seed = self.epoch = seed

        def __iter__(self):
            return (2 * labels for _, labels in super().__iter__())

    plain, own = DataLoader(tensors(), 4), Doubling(tensors(), seed="mine")
    install()
    install()
    assert type(iter(plain)) is LoaderIterator
    assert torch.cat([*own]).tolist() == [*range(0, 44, 2)]
    assert own.report().batches == 6 and "gather" in own.report().path
    assert type(plain) is stock.DataLoader and isinstance(own, stock.DataLoader)
    assert not hasattr(plain, "state_dict")  # or trainers would resume in another way


def test_a_subclass_that_brings_its_own_iterator_keeps_it(install):
    class Own(DataLoader):
        def _get_iterator(self):
            return iter("own")

    install()
    assert list(Own(tensors())) == [*"own"]


def test_changes_to_a_loader_count_from_its_next_epoch(install):
    install()
    loader = DataLoader([1, 2, 3], 2)
    assert len(list(loader)) == 2
    loader.collate_fn, loader.batch_sampler.batch_size = sum, 3
    assert list(loader) == [6]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_a_loader_of_its_own(install, clone):
    install()
    loader = DataLoader([1, 2, 3], 2, collate_fn=sum)
    assert list(loader) == [3, 3]
    (other := clone(loader)).collate_fn = max
    assert list(zip(loader, other, strict=True)) == [(3, 2), (3, 3)]
    assert b"batchline." not in pickle.dumps(loader)


def test_neither_data_nor_workers_outlive_their_loader(install):
    install(check=True, report=True)
    others = {*multiprocessing.active_children()}
    loader = DataLoader(Noisy(), 4, num_workers=1, persistent_workers=True)
    dataset = weakref.ref(loader.dataset)
    assert len(list(loader)) == 6
    del loader
    gc.collect()
    for child in {*multiprocessing.active_children()} - others:
        assert not child.name.startswith("batchline")
        child.join(30)  # torch signals the worker that the check used, and does not wait for it
    assert dataset() is None and {*multiprocessing.active_children()} <= others


@pytest.mark.parametrize("check", [False, True])
def test_a_program_may_patch_the_class_too(install, monkeypatch, check):
    install(check)
    init = DataLoader.__init__
    monkeypatch.setattr(stock, "DataLoader", functools.partial(DataLoader, collate_fn=sum))
    monkeypatch.setattr(DataLoader, "__init__", lambda self, x, **more: init(self, x, 2, **more))
    assert list(stock.DataLoader([1, 2, 3])) == [3, 3]


def test_workers_stop_by_torchs_private_name(install):
    install()
    others = {*multiprocessing.active_children()}
    loader = DataLoader(Noisy(), num_workers=1, persistent_workers=True)
    batches, lasting = iter(DataLoader(Noisy(), num_workers=1)), iter(loader)
    batches._shutdown_workers()
    loader._iterator._shutdown_workers()
    assert {*multiprocessing.active_children()} <= others and lasting is not batches
