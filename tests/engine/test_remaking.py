"""`loader.remake`, against the batches that a run really gave."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import batchline as bl
from batchline.numpy import DataLoader as NumpyLoader
from batchline.torch import DataLoader
from tests.helpers import assert_same, generator_states


class Noisy:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return (
            index + random.random() + np.random.rand() + torch.rand(()).item() + bl.rng().random()
        )


class Growing:
    """Its length and its rows follow the epoch."""

    def __init__(self):
        self.epoch, self.rows = 0, list(range(20))

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.shuffle(self.rows)

    def __len__(self):
        return 5 + 3 * self.epoch

    def __getitem__(self, index):
        return 100 * self.epoch + self.rows[index]


class Faulty(Noisy):
    def __getitem__(self, index):
        if index not in (2, 3, 7):
            raise OSError("bad file")
        return super().__getitem__(index)


class Shuffling(data.Sampler):
    def __init__(self):
        self.rows = list(range(11))

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class GoingOn(data.Sampler):
    """Each pass starts where the last one stopped."""

    place = 0

    def __iter__(self):
        for _ in range(7):
            self.place += 1
            yield self.place % 11


class Live(data.Sampler):
    def __init__(self):
        self.rows = itertools.cycle(range(11))

    def __iter__(self):
        return itertools.islice(self.rows, 7)


def stream():
    return (row + random.random() for row in range(11))


def jitter(batch):
    return batch + random.random()


def loader_of(dataset=None, Loader=DataLoader, **options):
    defaults = {
        "seed": 5,
        "return_step": True,
        "batch_size": 1 if "batch_sampler" in options else 3,
    }
    return Loader(Noisy() if dataset is None else dataset, **defaults | options)


def run(loader, epochs=3):
    return [pair for _ in range(epochs) for pair in loader]


def check_remade(loader, pairs, **options):
    assert pairs
    for batch, step in random.Random(0).sample(pairs, len(pairs)):
        assert_same(loader.remake(step.epoch, step.number, **options), (batch, step))


LOADERS = {
    "shuffled": lambda **x: loader_of(shuffle=True, batch_transform=jitter, **x),
    "numpy": lambda **x: loader_of(Loader=NumpyLoader, shuffle=True, **x),
    "single samples": lambda **x: loader_of(batch_size=None, shuffle=True, **x),
    "table": lambda **x: loader_of(
        bl.Table({"x": bl.Ragged([[1], [2, 3]] * 5)}), shuffle=True, **x
    ),
    "buckets": lambda **x: loader_of(batch_sampler=bl.BucketSampler(range(11), max_tokens=20), **x),
    "torch's sampler": lambda **x: loader_of(sampler=data.RandomSampler(range(11), True), **x),
    "shuffling sampler": lambda **x: loader_of(sampler=Shuffling(), **x),
    "sampler that goes on": lambda **x: loader_of(sampler=GoingOn(), **x),
    "dataset with epochs": lambda **x: loader_of(Growing(), shuffle=True, **x),
    "skipping": lambda **x: loader_of(Faulty(), shuffle=True, on_error="skip", **x),
    "stream": lambda **x: loader_of(stream, shuffle_buffer=4, batch_transform=jitter, **x),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]kip")


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_any_batch_before_the_run_and_after_it(make):
    pairs = run(used := make())
    before = generator_states(), used.state_dict(), len(used.errors)
    check_remade(used, pairs)
    assert (generator_states(), used.state_dict(), len(used.errors)) == before
    check_remade(fresh := make(), pairs)
    assert_same(run(fresh), pairs)
    assert_same(run(used, 1), run(fresh, 1))


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "stream"])
def test_remaking_inside_the_loop_does_not_disturb_it(name):
    expected, loader, pairs = run(LOADERS[name]()), LOADERS[name](), []
    for _ in range(3):
        for pair in loader:
            pairs.append(pair)
            state = loader.state_dict()
            check_remade(loader, [pair, expected[0], expected[-1]])
            assert loader.state_dict() == state
    assert_same(pairs, expected)


@pytest.mark.parametrize("name", ["shuffled", "buckets", "skipping", "stream"])
def test_another_ranks_batch_that_workers_made(name):
    pairs = run(LOADERS[name](shard=(2, 3), num_workers=2), 2)
    for shard in False, True, (0, 3):  # no process group is needed
        check_remade(LOADERS[name](shard=shard), pairs, shard=(2, 3))


@settings(max_examples=30)
@given(st.integers(1, 12), st.integers(1, 4), st.booleans(), st.data())
def test_every_step_and_no_other(size, ranks, drop_last, data):
    shard = data.draw(st.integers(0, ranks - 1)), ranks
    loader = loader_of(
        np.arange(11), batch_size=size, shuffle=True, drop_last=drop_last, shard=shard
    )
    for number, pair in enumerate(loader):
        assert_same(loader.remake(0, number), pair)
    for number in len(loader), len(loader) + 1, 10**30:
        with pytest.raises(IndexError, match="epoch 0 ends before step"):
            loader.remake(0, number)


def test_a_late_step_of_a_huge_epoch_reads_only_its_own_rows():
    class Numbers(bl.Source):
        def __len__(self):
            return 10**12

        def take(self, indices):
            taken.append(indices.tolist())
            return indices

    taken = []
    batch, step = loader_of(Numbers(), shuffle=True).remake(7, 10**11)
    assert taken == [batch.tolist()] == [step.indices.tolist()]


def test_steps_after_a_resume_with_another_batch_size():
    first = loader_of(shuffle=True)
    next(iter(first))
    resumed, fresh = (loader_of(shuffle=True, batch_size=2) for _ in range(2))
    for loader in resumed, fresh:
        loader.load_state_dict(first.state_dict())
    pairs = run(resumed)
    for loader in resumed, fresh:
        check_remade(loader, pairs)
        with pytest.raises(ValueError, match="resumed at step 2 with another batch size"):
            loader.remake(0, 1)
    resumed.set_epoch(0)
    check_remade(resumed, run(resumed, 1))


@pytest.mark.filterwarnings("ignore:Growing has been told epoch")
def test_a_dataset_that_the_user_tells_its_epoch():
    loader = loader_of(dataset := Growing())
    dataset.set_epoch(4)
    pairs = run(loader, 1)
    check_remade(loader, pairs)
    assert dataset.epoch == 4 and pairs[0][0].min() >= 400


def test_a_distributed_sampler_has_its_own_rank():
    def make():
        return loader_of(sampler=data.DistributedSampler(range(11), num_replicas=2, rank=1))

    check_remade(make(), run(make()))
    with pytest.raises(ValueError, match="Make a loader whose sampler has that rank"):
        make().remake(0, 0, shard=(0, 2))


def test_it_arrives_on_the_loaders_device():
    assert loader_of(device="meta").remake(0, 1)[0].is_meta


def test_a_sampler_with_a_live_iterator_is_never_moved():
    loader = loader_of(sampler=Live())
    pairs = run(loader, 2)
    check_remade(loader, pairs[3:])
    with pytest.raises(ValueError, match="Live holds an iterator"):
        loader.remake(0, 0)
    assert next(iter(loader))[1].indices.tolist() == [3, 4, 5]


def test_what_would_disturb_a_running_epoch_is_refused():
    loader = loader_of(Growing(), num_workers=1, executor="threads")
    for pair in loader:
        check_remade(loader, [pair])
        if not pair[1].number:
            with pytest.raises(RuntimeError, match="workers may share the dataset's epoch"):
                loader.remake(1, 0)
    loader = loader_of(stream)
    for pair in loader:  # noqa: B007
        with pytest.raises(RuntimeError, match="its stream is being read"):
            loader.remake(0, 0)
        break
    check_remade(loader, [pair])


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({"seed": None}, (0, 0), ValueError, "remake needs seed="),
        ({}, (-1, 0), ValueError, "epoch must be at least 0"),
        ({}, (0, 1.0), TypeError, "number must be an int"),
        ({"dataset": stream}, (0, 4), IndexError, "ends before step 4"),
        ({"dataset": iter(range(9))}, (0, 0), TypeError, "pass a reader"),
    ],
)
def test_bad_input(options, arguments, error, message):
    with pytest.raises(error, match=message):
        loader_of(**options).remake(*arguments)
