from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import WeightedSampler
from batchline.samplers.weighted import _minus_log


def drawn(sampler):
    return np.array([row for batch in sampler for row in batch])


def assert_frequencies(counts, chances):
    """Each count is within four standard deviations."""
    expected = np.sum(counts) * np.array(chances)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all(), (counts, expected)


@given(
    weights=st.lists(st.just(0) | st.floats(0, 1.7e308), min_size=1, max_size=30).filter(any),
    batch_size=st.integers(1, 8),
    replacement=st.booleans(),
)
@pytest.mark.filterwarnings("error")
def test_any_weights_give_full_batches_of_rows_with_weight(weights, batch_size, replacement):
    sampler = WeightedSampler(weights, batch_size, replacement=replacement, seed=0)
    batches, positive = list(sampler), np.flatnonzero(weights).tolist()
    assert len(batches) == len(sampler)
    assert all(len(batch) == batch_size for batch in batches[:-1]) and batches[-1]
    rows = np.concatenate(batches).tolist()
    if replacement:
        assert len(rows) == len(weights) and set(rows) <= set(positive)
    else:
        assert sorted(rows) == positive


def test_draws_follow_the_weights_and_are_independent():
    chances = np.array([0.5, 0, 0.001, 0.199, 0.3])
    rows = drawn(WeightedSampler(chances * 7, 1000, num_samples=200_000, seed=0))
    assert_frequencies(np.bincount(rows), chances)
    assert_frequencies(np.bincount(rows[::2] * 5 + rows[1::2]), np.outer(chances, chances).ravel())


def test_counts_vary_between_epochs_as_independent_draws_do():
    sampler = WeightedSampler([1, 1], 100, num_samples=100, seed=0)
    assert 20 < np.var([drawn(sampler).sum() for _ in range(500)]) < 30  # binomial: 25


def test_without_replacement_each_draw_follows_the_weights_that_are_left():
    weights = [1, 2, 3, 6]
    sampler = WeightedSampler(weights, 2, num_samples=2, replacement=False, seed=0)
    counts = Counter(tuple(drawn(sampler)) for _ in range(4000))
    pairs = list(permutations(range(4), 2))
    chances = [weights[a] / 12 * weights[b] / (12 - weights[a]) for a, b in pairs]
    assert_frequencies([counts[pair] for pair in pairs], chances)


def test_without_replacement_tiny_weights_keep_their_order():
    sampler = WeightedSampler([1e-60, 1, 1e-90, 1e-30], 4, replacement=False, seed=0)
    assert list(sampler) == [[1, 3, 0, 2]]


@pytest.mark.parametrize("replacement", [True, False])
def test_more_rows_than_torch_can_draw_from(replacement):
    weights = np.zeros(2**24 + 1000, np.float32)
    weights[:: 2**10] = 1
    weights[2**24 :] = 2**14 / 1000
    with pytest.raises(RuntimeError, match=r"2\^24"):
        torch.multinomial(torch.from_numpy(weights), 1)
    rows = drawn(WeightedSampler(weights, 50, num_samples=100, replacement=replacement, seed=0))
    assert weights[rows].all() and 30 < (rows >= 2**24).sum() < 70


def test_the_logarithm():
    values = np.concatenate([np.logspace(-16, -0.01, 999), 1 - np.logspace(-15, -1, 999)])
    np.testing.assert_allclose(_minus_log(values), -np.log(values), rtol=1e-8)


def test_weights_of_any_kind():
    weights = [1, 0, 4, 2]
    expected = list(WeightedSampler(weights, 4, num_samples=40, seed=0))
    tensor = torch.tensor(weights, dtype=torch.bfloat16, requires_grad=True)
    for same in (np.float16(weights), np.array(weights) / 8, tensor):
        assert list(WeightedSampler(same, 4, num_samples=40, seed=0)) == expected


@pytest.mark.parametrize(
    ("weights", "options", "error", "message"),
    [
        ([1, np.nan], {}, ValueError, "row 1 has nan"),
        ([np.inf, 1], {}, ValueError, "row 0 has inf"),
        ([1, 1, -2], {}, ValueError, "not negative, but row 2 has -2"),
        ([0, 0], {}, ValueError, "all 2 weights are zero"),
        ([], {}, ValueError, "weights is empty"),
        ([[1, 2]], {}, ValueError, "one number for each row"),
        ([1, None], {}, TypeError, "weights must be numbers"),
        ([1], {"num_samples": 0}, ValueError, "num_samples must be at least 1"),
        ([1], {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ([1, 0], {"num_samples": 2, "replacement": False}, ValueError, "2 samples .* from 1 rows"),
    ],
)
def test_bad_input(weights, options, error, message):
    with pytest.raises(error, match=message):
        WeightedSampler(weights, **{"batch_size": 2, **options})
