"""Which epoch an iterator runs, and what `peek` and `cycle` do to that."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

import batchline as bl
from batchline.numpy import DataLoader as NumPyLoader
from batchline.torch import DataLoader
from tests.datasets import Augmented, Calls, Shares
from tests.helpers import assert_same, generator_states


@pytest.fixture(params=[DataLoader, NumPyLoader], ids=["torch", "numpy"])
def loader(request):
    return request.param(np.arange(6), 2, shuffle=True, seed=0, return_step=True)


def place(iterator):
    return next(iterator)[1][:2]


def test_an_iterator_claims_its_epoch_at_its_first_next(loader):
    early, late = iter(loader), iter(loader)
    assert loader.epoch == 0
    assert [place(late), place(early), place(late)] == [(0, 0), (1, 0), (0, 1)]
    assert loader.epoch == 1


def test_a_break_ends_the_epoch_but_the_state_remembers(loader):
    for _ in loader:
        assert loader.epoch == 0
        break
    assert loader.epoch == 1
    assert (loader.state_dict()["epoch"], loader.state_dict()["cursor"]) == (0, 2)
    assert place(iter(loader)) == (1, 0)


def test_the_last_batch_means_the_next_epoch(loader):
    iterator = iter(loader)
    assert len(list(islice(iterator, 3))) == 3
    assert (loader.epoch, loader.state_dict()["epoch"], loader.state_dict()["cursor"]) == (1, 1, 0)


def test_set_epoch_is_absolute_but_keeps_a_loaded_cursor(loader):
    state = loader.state_dict() | {"epoch": 3, "cursor": 2}
    loader.load_state_dict(state)
    loader.set_epoch(3)
    assert loader.state_dict() == state and place(iter(loader)) == (3, 1)
    loader.set_epoch(3)
    assert loader.state_dict()["cursor"] == 0 and place(iter(loader)) == (3, 0)
    loader.set_epoch(1)
    assert loader.epoch == 1 and place(iter(loader)) == (1, 0)


def test_an_epoch_through_the_sampler_only_moves_forward():
    loader = DataLoader(np.arange(6), 2, seed=0, return_step=True)
    loader.load_state_dict(loader.state_dict() | {"epoch": 3, "cursor": 2})
    iterator = iter(loader)
    loader.sampler.set_epoch(0)
    loader.sampler.set_epoch(3)
    assert place(iterator) == (3, 1)
    iterator = iter(loader)
    loader.sampler.set_epoch(7)
    assert place(iterator) == (7, 0)


def test_set_epoch_reaches_an_unseeded_loaders_sampler():
    sampler = data.DistributedSampler(range(6), 2, 0)
    DataLoader(np.arange(6), sampler=sampler).set_epoch(4)
    assert sampler.epoch == 4


def test_an_epoch_given_to_a_distributed_sampler_is_followed():
    sampler = data.DistributedSampler(range(6), 2, 0)
    loader = DataLoader(np.arange(6), sampler=sampler, seed=0, return_step=True)
    sampler.set_epoch(5)
    assert [place(iter(loader)), place(iter(loader))] == [(5, 0), (6, 0)]
    loader.set_epoch(1)
    assert place(iter(loader)) == (1, 0)


def test_only_a_subclass_may_assign_epoch():
    class Counting(DataLoader):
        def __init__(self):
            self.epoch = 7
            super().__init__(np.arange(2))

    assert Counting().epoch == 7
    with pytest.raises(AttributeError, match="set_epoch"):
        DataLoader(np.arange(2)).epoch = 7


def test_cycle(loader):
    loader.load_state_dict(loader.state_dict() | {"cursor": 4})
    batches = loader.cycle()
    assert [place(batches) for _ in range(5)] == [(0, 2), (1, 0), (1, 1), (1, 2), (2, 0)]


def test_cycling_over_nothing_raises():
    with pytest.raises(ValueError, match="no batches"):
        next(DataLoader(np.arange(3), 4, drop_last=True).cycle())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Augmented(9), 4, shuffle=True),
        lambda: DataLoader(Augmented(9), 4, shuffle=True, generator=torch.Generator()),
        lambda: DataLoader(Augmented(9, keyed=True), 4, shuffle=True, seed=0),
        lambda: DataLoader(np.arange(9), 4, sampler=iter(range(9))),
        lambda: DataLoader(np.arange(9), batch_sampler=bl.WeightedSampler(range(9), 3)),
        lambda: DataLoader(Shares(9), 4),
        lambda: NumPyLoader(lambda: range(9), 4, shuffle_buffer=4),
    ],
)
def test_peek_shows_the_next_batch_and_moves_nothing(make):
    loader = make()
    before = generator_states(), loader.state_dict()
    seen = loader.peek()
    assert (generator_states(), loader.state_dict()) == before
    assert_same(seen, next(iter(loader)))


def test_peek_leaves_the_datasets_own_generator():
    dataset = Calls(4, lambda _: dataset.rng.random())
    dataset.rng = np.random.default_rng(0)
    loader = DataLoader(dataset, 2)
    assert_same(loader.peek(), next(iter(loader)))


def test_peek_refuses_what_it_would_use_up():
    with pytest.raises(TypeError, match="using up"):
        DataLoader(iter(range(3))).peek()
    with pytest.raises(TypeError, match="cannot be copied"):
        DataLoader(np.arange(3), sampler=(n for n in range(3))).peek()
    with pytest.raises(ValueError, match="empty"):
        NumPyLoader(np.arange(0)).peek()
