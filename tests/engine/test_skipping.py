"""`on_error="skip"` shortens batches, lists what it left out, and never removes a step."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import batchline as bl
from batchline.numpy import DataLoader as NumPyLoader
from batchline.torch import DataLoader
from tests.datasets import Calls, failing_at
from tests.helpers import check_resume, user_warnings

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


class Source(bl.Source):
    def __init__(self, size, load):
        self.size, self.load = size, load

    def __len__(self):
        return self.size

    def take(self, indices):
        return np.array([self.load(index) for index in indices.tolist()])


class Batched(Calls):
    def __getitems__(self, keys):
        return [self.function(key) for key in keys]


@given(
    kind=st.sampled_from([Calls, Source, Batched]),
    bad=st.sets(st.integers(0, 14), max_size=14),
    size=st.integers(1, 4),
    world_size=st.integers(1, 3),
)
def test_only_the_bad_rows_go(kind, bad, size, world_size):
    real, skipped = [], []
    for rank in range(world_size):
        options = {"seed": 0, "shard": (rank, world_size), "on_error": "skip", "return_step": True}
        loader = DataLoader(kind(15, failing_at(*bad)), size, True, **options)
        steps = list(loader)
        assert len(steps) == len(loader)
        for batch, step in steps:
            assert len(batch) and batch.tolist() == step.indices.tolist()
            real += batch[: step.num_real].tolist()
        skipped += [error.index for error in loader.errors]
    assert sorted(skipped) == sorted(bad) and sorted(real + skipped) == list(range(15))


@pytest.mark.parametrize(
    "where", [{}, {"num_workers": 2}, {"num_workers": 2, "executor": "threads"}]
)
@pytest.mark.parametrize("kind", [DataLoader, NumPyLoader])
def test_errors_are_listed_for_each_epoch(kind, where):
    def load(index):
        return {4: None, 5: (None,)}.get(index, (failing_at(1, error=KeyError)(index),))

    loader = kind(Calls(8, load), 2, on_error="skip", **where)
    with pytest.warns(UserWarning, match="Skipped sample 1: KeyError") as caught:
        for _ in range(2):
            assert [rows.tolist() for (rows,) in loader] == [[0], [2, 3], [0], [6, 7]]
    assert len(user_warnings(caught)) == 1 and loader.report().skipped == 6
    assert [(e.index, type(e.error)) for e in loader.errors] == [
        (1, KeyError),
        (4, TypeError),
        (5, TypeError),
    ]


def test_a_filler_comes_from_the_samplers_own_rows():
    loader = DataLoader(Calls(9, failing_at(5, 6)), sampler=[5, 6, 8], on_error="skip")
    assert [batch.item() for batch in loader] == [8, 8, 8]


def test_the_budget():
    loader = DataLoader(Calls(20, failing_at(2, 7, 12)), 5, on_error="skip", max_errors=2)
    with pytest.raises(
        RuntimeError, match=r"3 samples .* max_errors=2: samples 2, 7, 12"
    ) as caught:
        list(loader)
    assert type(caught.value.__cause__) is ValueError


def test_a_dataset_that_always_fails():
    with pytest.raises(RuntimeError, match="Every sample"):
        list(DataLoader(Calls(500, failing_at(*range(500))), 4, on_error="skip"))


def test_a_custom_collate_fn_still_sees_none():
    assert list(DataLoader([None, 1], 2, collate_fn=list, on_error="skip")) == [[None, 1]]


def test_other_collation_errors_are_not_skipped():
    with pytest.raises(RuntimeError, match="PadCollate"):
        list(DataLoader([np.ones(2), np.ones(3)], 2, on_error="skip"))


def test_resume():
    dataset = Calls(10, lambda index: (failing_at(0, 1, 2, 6, 7)(index), np.random.rand()))
    make = partial(DataLoader, dataset, 2, shuffle=True, seed=0, on_error="skip", return_step=True)
    check_resume(make, partial(make, num_workers=1))
