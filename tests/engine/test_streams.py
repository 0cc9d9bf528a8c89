"""Readers and iterables go straight into either loader."""

import multiprocessing
import os
import random
import threading
from functools import partial

import numpy as np
import pytest
import torch

import batchline as bl
from batchline import readers
from batchline.numpy import DataLoader as NumPyLoader
from batchline.torch import DataLoader
from tests.datasets import Shares, failing_at
from tests.helpers import assert_same, check_resume, generator_states

pytestmark = pytest.mark.filterwarnings("ignore:A stream cannot seek")
both = pytest.mark.parametrize("kind", [DataLoader, NumPyLoader], ids=["torch", "numpy"])
WHERE = [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "threads"}]
everywhere = pytest.mark.parametrize("where", WHERE, ids=["inline", "processes", "threads"])


def noisy_reader():
    for number in readers.shuffle(lambda: range(10), 4)():
        yield number, random.random(), np.random.rand(), torch.rand(()), bl.rng().random()


def rows(loader):
    return [row for batch in loader for row in batch.tolist()]


@both
@everywhere
@pytest.mark.parametrize(
    "stream", [lambda: range(7), dict.fromkeys(range(7)).keys()], ids=["reader", "iterable"]
)
def test_each_row_comes_once(kind, where, stream):
    loader = kind(stream, 3, **where)
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == [
        [[0, 1, 2], [3, 4, 5], [6]]
    ] * 2


@both
@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"shuffle_buffer": 4, "shard": (2, 3)}]
)
def test_resume(kind, options):
    check_resume(partial(kind, noisy_reader, 3, seed=0, return_step=True, **options))


@pytest.mark.parametrize(
    "transform", [None, lambda batch: (batch, random.random(), bl.rng().random())]
)
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_change_nothing(transform, persistent):
    make = partial(DataLoader, noisy_reader, 4, seed=0, batch_transform=transform, return_step=True)
    check_resume(make, partial(make, num_workers=2, persistent_workers=persistent))


def test_a_seeded_iterable_dataset_is_read_once():
    before = generator_states()
    alone = list(DataLoader(Shares(7), 3, seed=0))
    assert_same(list(DataLoader(Shares(7), 3, seed=0, num_workers=2)), alone)
    assert generator_states() == before


def test_a_dataset_that_is_its_own_iterator():
    class Draws(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.left = iter(range(5))
            return self

        def __next__(self):
            return next(self.left) + random.random()

    assert [int(row) for row in rows(DataLoader(Draws(), 2))] == list(range(5))
    assert rows(DataLoader(Draws(), seed=0, num_workers=2)) == rows(DataLoader(Draws(), seed=0))


@everywhere
def test_ranks_agree_on_a_readers_shuffle(where):
    reader = readers.shuffle(lambda: range(40), 40)
    ranks = [rows(DataLoader(reader, 4, seed=0, shard=(rank, 2), **where)) for rank in (0, 1)]
    assert sorted(ranks[0] + ranks[1]) == list(range(40))


def test_a_stream_may_reuse_its_buffer():
    def reader():
        buffer = np.zeros(1)
        for buffer[0] in range(4):
            yield buffer

    assert rows(NumPyLoader(reader)) == [[0], [1], [2], [3]]


def test_rng_differs_between_the_workers_of_an_iterable_dataset():
    class Draws(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield bl.rng().random()

    assert len(set(rows(DataLoader(Draws(), num_workers=2, batch_transform=abs)))) == 2


def test_a_datapipe_with_added_options_is_read_once():
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(8)).sharding_filter()
    assert rows(DataLoader(pipe, 2, num_workers=2, batch_transform=abs)) == list(range(8))


def test_an_iterator_cannot_be_taken_up_again_after_a_break():
    loader = NumPyLoader(iter(range(100)), 2)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="read ahead"):
        next(iter(loader))


def test_resuming_says_that_it_replays():
    loader = NumPyLoader(lambda: range(5), 2, seed=0)
    with pytest.warns(UserWarning, match="read and discard its first 9 rows"):
        loader.load_state_dict(loader.state_dict() | {"cursor": 9})
    with pytest.raises(ValueError, match="after 9 rows, but the stream has 5"):
        list(loader)


def test_the_shuffle_buffer():
    loader = NumPyLoader(lambda: range(200), 16, shuffle_buffer=20, seed=0)
    first, second = rows(loader), rows(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(200))
    assert all(row < place + 20 for place, row in enumerate(first))
    assert max(place - row for place, row in enumerate(first)) > 20  # unlike a block shuffle


def test_reading_runs_ahead_and_workers_share_the_transform():
    read_ahead = multiprocessing.Event()

    def reader():
        yield from range(2)
        read_ahead.set()
        yield from range(6)

    iterator = iter(DataLoader(reader, num_workers=2, batch_transform=lambda _: os.getpid()))
    first = next(iterator)
    assert read_ahead.wait(30) and len({first, *iterator, os.getpid()}) == 3


@both
@everywhere
def test_an_error_reaches_the_caller_and_the_epoch_is_not_cut_short(kind, where):
    def reader():
        yield from map(failing_at(5), range(9))

    iterator = iter(kind(reader, 2, batch_transform=abs, **where))
    assert [next(iterator).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="row 5 of the stream"):
        next(iterator)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(iterator)


@both
@pytest.mark.parametrize(
    "where", [{}, {"num_workers": 1}, {"num_workers": 1, "batch_transform": abs}]
)
def test_a_used_up_iterator_is_an_error(kind, where):
    loader = kind(iter(range(4)), 2, **where)
    assert rows(loader) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="used up"):
        rows(loader)


@both
def test_so_is_a_reader_that_returns_one(kind):
    once = iter(range(4))
    loader = kind(lambda: once, 2)
    assert rows(loader) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="used up"):
        rows(loader)
    assert rows(kind(lambda: ())) == []


def test_an_abandoned_stream_leaves_no_thread():
    before = set(threading.enumerate())
    for _ in NumPyLoader(
        lambda: iter(int, 1), 2, num_workers=2, executor="threads", batch_transform=abs
    ):
        break
    assert set(threading.enumerate()) <= before


@both
def test_options_that_need_indices(kind):
    with pytest.raises(ValueError, match="shuffle_buffer="):
        kind(lambda: range(3), shuffle=True)
    with pytest.raises(ValueError, match="inside the stream"):
        kind(lambda: range(3), on_error="skip")
    with pytest.raises(TypeError):
        len(kind(lambda: range(3)))
