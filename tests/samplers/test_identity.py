from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import IdentitySampler, Table


def sampler_of(labels, identities, samples, seed=0, **options):
    return IdentitySampler(
        labels, identities_per_batch=identities, samples_per_identity=samples, seed=seed, **options
    )


def labels_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@given(
    sizes=st.lists(st.integers(1, 9) | st.integers(1, 60), min_size=1, max_size=12),
    identities=st.integers(1, 12),
    samples=st.integers(1, 6),
    num_batches=st.none() | st.integers(1, 30),
    seed=st.integers(0, 999),
)
def test_shape_of_batches_and_use_of_rows(sizes, identities, samples, num_batches, seed):
    labels, identities = labels_of(sizes), min(identities, len(sizes))
    sampler = sampler_of(labels, identities, samples, seed, num_batches=num_batches)
    batches = list(sampler)
    assert len(batches) == len(sampler) == (num_batches or -(-sum(sizes) // (identities * samples)))
    used = defaultdict(list)
    for batch in batches:
        groups = np.reshape(batch, (identities, samples))
        assert len(set(labels[groups[:, 0]])) == identities
        for group in groups:
            (label,) = set(labels[group])
            assert len(set(group)) == min(samples, sizes[label])
            used[label] += group.tolist()
    for label, rows in used.items():
        for start in range(0, len(rows), sizes[label]):
            one_round = rows[start : start + sizes[label]]
            assert len(set(one_round)) == len(one_round)


def test_equal_identities_show_every_row():
    rows = np.ravel(list(sampler_of(labels_of([20] * 136), 16, 4)))
    assert set(rows) == set(range(20 * 136))


def test_turns_follow_size_up_to_one_a_batch():
    sizes = [4000, 40, 20] + [10] * 20 + [1] * 10
    labels = labels_of(sizes)
    batches = np.array(list(sampler_of(labels, 4, 4, num_batches=1000)))
    turns = np.bincount(labels[batches[:, ::4]].ravel())
    assert turns.tolist() == [1000, 400, 200] + [100] * 20 + [40] * 10


def test_a_short_epoch_leaves_no_identity_out_for_good():
    sampler = sampler_of(range(10), 3, 1, num_batches=1)
    counts = np.bincount(np.ravel([list(sampler) for _ in range(500)]))
    assert len(counts) == 10 and (abs(counts - 150) < 45).all()


def test_the_mix_does_not_drift():
    labels = labels_of([100] * 20 + [4] * 200)
    sampler = sampler_of(labels, 7, 4)
    small = np.array([labels[list(sampler)] >= 20 for _ in range(40)])
    by_quarter = small.reshape(40, 4, -1).mean(axis=(0, 2))
    np.testing.assert_allclose(by_quarter, 800 / 2800, atol=0.02)


def test_identities_and_rows_meet_new_company_within_an_epoch():
    labels = labels_of([8] * 64)
    batches = np.array(list(sampler_of(labels, 8, 4, num_batches=400)))
    met = {pair for batch in labels[batches[:, ::4]] for pair in combinations(sorted(batch), 2)}
    assert len(met) > 0.85 * 64 * 63 / 2
    groups = Counter(map(frozenset, batches.reshape(-1, 4).tolist()))
    assert len(groups) > 64 * 25  # one shuffle an epoch would make 64 * 2


def test_only_who_shares_a_label_matters():
    labels = labels_of([3, 5, 2, 6])
    names = [f"person {9 - label}" for label in labels]
    expected = list(sampler_of(labels, 2, 2))
    column = Table({"name": names})["name"]
    for same in (names, np.array(names), column, torch.tensor(labels), labels * -(10**12)):
        assert list(sampler_of(same, 2, 2)) == expected


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((["a", "b", "a"], 3, 1), {}, ValueError, "is 3, but the labels hold only 2 distinct"),
        (([], 1, 1), {}, ValueError, "only 0 distinct"),
        (([0, 1], 0, 1), {}, ValueError, "identities_per_batch must be at least 1"),
        (([0, 1], 1, 1.5), {}, TypeError, "samples_per_identity must be an int"),
        (([0, 1], 1, 1), {"num_batches": 0}, ValueError, "num_batches must be at least 1"),
        (([0, np.nan], 1, 1), {}, ValueError, "labels is NaN at row 1"),
        (([[0, 1]], 1, 1), {}, ValueError, "one label for each row"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        sampler_of(*arguments, **options)
