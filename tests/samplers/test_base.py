"""What every sampler promises."""

import hashlib
import json
import pickle

import numpy as np
import pytest
import torch

import batchline as bl
from batchline.numpy import DataLoader as NumpyLoader
from batchline.torch import DataLoader
from tests.helpers import check_resume, generator_states

ROWS = 20
SAMPLERS = {
    "bucket": lambda data, **options: bl.BucketSampler(data, max_tokens=4 * max(data), **options),
    "identity": lambda data, **options: bl.IdentitySampler(
        data, identities_per_batch=3, samples_per_identity=2, **options
    ),
    "weighted": lambda data, **options: bl.WeightedSampler(data, 6, **options),
    "weighted, once": lambda data, **options: bl.WeightedSampler(
        data, 6, replacement=False, **options
    ),
}
DATA = [row * row % 11 for row in range(ROWS)]
TABLE = bl.Table({"row": np.arange(ROWS)})

# For seed 7: the first batch of DATA, and a hash of two epochs of a larger set.
# Users' checkpoints depend on these orders. If one changes, mend the code and not the value.
GOLDEN = {
    "bucket": ([4, 7, 15, 18, 13, 2, 9], "05e83589fac3"),
    "identity": ([8, 3, 15, 18, 17, 5], "166b1d5c264b"),
    "weighted": ([14, 14, 5, 7, 4, 9], "cf184c7796fa"),
    "weighted, once": ([18, 19, 2, 4, 7, 16], "88d77f724fd7"),
}


@pytest.fixture(params=SAMPLERS)
def make(request):
    return lambda data=DATA, **options: SAMPLERS[request.param](data, **options)


def rows_of(loader):
    return [batch["row"].tolist() for batch in loader]


def fingerprint(name):
    sampler = SAMPLERS[name]([row**3 % 1009 // (1 + row % 7) for row in range(5000)], seed=7)
    epochs = json.dumps([list(sampler), list(sampler)])
    return next(iter(SAMPLERS[name](DATA, seed=7))), hashlib.md5(epochs.encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", SAMPLERS)
def test_orders_never_change(name):
    assert fingerprint(name) == GOLDEN[name]


def test_batches_are_a_function_of_seed_and_epoch(make):
    sampler, other = make(seed=0), make(seed=0)
    epochs = [list(sampler) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    other.set_epoch(2)
    assert list(other) == epochs[2]
    other.set_epoch(0)
    assert list(pickle.loads(pickle.dumps(other))) == epochs[0]
    assert list(make(seed=1)) not in epochs
    assert {type(row) for batch in epochs[0] for row in batch} == {int}


def test_global_generators_are_left_alone(make):
    before = generator_states()
    list(make(seed=0))
    assert generator_states() == before


def test_later_changes_to_the_input_do_not_reach_it(make):
    data = np.array(DATA)
    sampler = make(data, seed=0)
    data[:] = 1
    assert list(sampler) == list(make(seed=0))


def test_without_a_seed_one_is_drawn_once(make):
    torch.manual_seed(0)
    sampler, other = make(), make()
    first = list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == first != list(other)
    torch.manual_seed(0)
    assert list(make()) == first


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_in_a_stock_loader(make, options):
    loader = torch.utils.data.DataLoader(TABLE, batch_sampler=make(seed=3), **options)
    expected = make(seed=3)
    assert len(loader) == len(expected)
    assert [rows_of(loader), rows_of(loader)] == [list(expected), list(expected)]


@pytest.mark.parametrize("kind", [DataLoader, NumpyLoader])
def test_its_own_seed_comes_before_the_loaders(make, kind):
    for own, of_loader in [(None, 3), (3, 5), (3, None)]:
        loader, expected = kind(TABLE, batch_sampler=make(seed=own), seed=of_loader), make(seed=3)
        assert [rows_of(loader), rows_of(loader)] == [list(expected), list(expected)]


@pytest.mark.parametrize("kind", [DataLoader, NumpyLoader])
def test_resume(make, kind):
    check_resume(lambda: kind(TABLE, batch_sampler=make(), seed=0))


def test_a_state_is_refused_by_another_sampler(make):
    loader = DataLoader(TABLE, batch_sampler=make(), seed=0)
    next(iter(loader))
    swapped = [DATA[1], DATA[0], *DATA[2:]]
    for other in (make(swapped), make(seed=1), bl.WeightedSampler([1] * ROWS, 5)):
        with pytest.raises(ValueError, match="cannot resume"):
            DataLoader(TABLE, batch_sampler=other, seed=0).load_state_dict(loader.state_dict())


def test_ranks_are_dealt_whole_batches(make):
    dealt = [
        [
            batch["row"].tolist()
            for batch, step in DataLoader(
                TABLE, batch_sampler=make(), seed=0, shard=(rank, 3), return_step=True
            )
            if step.num_real
        ]
        for rank in range(3)
    ]
    assert dealt == [list(make(seed=0))[rank::3] for rank in range(3)]


@pytest.mark.parametrize("kind", [DataLoader, NumpyLoader])
def test_as_sampler_it_raises(make, kind):
    with pytest.raises((TypeError, ValueError), match="batch_sampler="):
        kind(TABLE, sampler=make())


def test_a_stock_loader_refuses_one_as_its_sampler():
    sampler = bl.BucketSampler([1, 2, 3], max_tokens=4)
    with pytest.raises(ValueError, match="batch_sampler="):
        list(torch.utils.data.DataLoader(torch.arange(3), sampler=sampler))
