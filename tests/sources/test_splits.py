import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import Table
from batchline.seeding import derive_key, permutation

FRACTIONS = st.sampled_from([[1], [0.5, 0.5], [0.8, 0.2], [0.7, 0.2, 0.1], [0.0, 1 / 3, 2 / 3]])
SEEDS = st.integers(0, 2**70)


def split(size, fractions, **options):
    parts = Table({"row": np.arange(size)}).split(fractions, **options)
    return [part["row"].tolist() for part in parts]


def assert_partition(parts, size):
    assert sorted(row for part in parts for row in part) == list(range(size))


@given(st.integers(10, 200), FRACTIONS, SEEDS, st.booleans())
def test_parts_share_out_the_rows(size, fractions, seed, shuffle):
    parts = split(size, fractions, seed=seed, shuffle=shuffle)
    assert_partition(parts, size)
    np.testing.assert_allclose(list(map(len, parts)), np.multiply(fractions, size), atol=1.001)


@given(st.lists(st.integers(0, 4), min_size=10, max_size=200), FRACTIONS, SEEDS, st.booleans())
def test_stratified_parts_hold_their_share_of_every_label(labels, fractions, seed, shuffle):
    labels = np.array(labels)
    parts = split(len(labels), fractions, stratify=labels, seed=seed, shuffle=shuffle)
    assert_partition(parts, len(labels))
    assert list(map(len, parts)) == list(map(len, split(len(labels), fractions)))
    for part in parts:
        share = np.bincount(labels, minlength=5) * len(part) / len(labels)
        np.testing.assert_allclose(np.bincount(labels[part], minlength=5), share, atol=2)


@given(st.lists(st.integers(1, 3), min_size=40, max_size=80), FRACTIONS, SEEDS, st.booleans())
def test_a_group_stays_in_one_part(sizes, fractions, seed, shuffle):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    parts = split(len(groups), fractions, groups=groups, seed=seed, shuffle=shuffle)
    assert_partition(parts, len(groups))
    assert sum(len(set(groups[part])) for part in parts) == len(sizes)
    np.testing.assert_allclose(list(map(len, parts)), np.multiply(fractions, len(groups)), atol=4)


def test_splits_never_change():
    assert split(10, [0.7, 0.3]) == [[0, 1, 2, 3, 4, 5, 9], [6, 7, 8]]
    assert split(10, [5, 3, 2], seed=1) == [[1, 2, 6, 7, 8], [0, 3, 5], [4, 9]]
    assert split(10, [0.6, 0.4], stratify=list("ababababab")) == [[2, 3, 4, 6, 7, 9], [0, 1, 5, 8]]
    assert split(10, [0.6, 0.4], groups=list("aabbccddee")) == [[2, 3, 4, 5, 8, 9], [0, 1, 6, 7]]


def test_unshuffled_parts_are_consecutive():
    assert split(6, [0.5, 0.5], shuffle=False) == [[0, 1, 2], [3, 4, 5]]
    assert split(9, [3, 3, 3], shuffle=False, gap=2) == [[0, 1, 2], [5], [8]]
    assert split(4, [2, 2], shuffle=False, stratify=list("aabb")) == [[0, 2], [1, 3]]


CODES = [2, 0, 0, 1, 2, 1, 3, 3]


@pytest.mark.parametrize("option", ["stratify", "groups"])
@pytest.mark.parametrize(
    "labels",
    [
        np.array(CODES, np.uint64),
        np.array(CODES) * -1000,
        np.array(CODES) / 2,
        np.array(CODES, "M8[D]"),
        torch.tensor(CODES),
        pd.Series(CODES).astype(str),
        [[1, "1", None, b"1"][code] for code in CODES],
        [[-1, 2**63, 2**63 + 1, 2**63 + 2][code] for code in CODES],
    ],
)
def test_only_which_rows_share_a_label_matters(option, labels):
    assert split(8, [4, 4], **{option: labels}) == split(8, [4, 4], **{option: CODES})


def test_labels_by_column_name_follow_a_view():
    table = Table({"row": np.arange(8), "label": list("abcdabcd")}).select([0, 4, 1, 5])
    parts = table.split([0.5, 0.5], groups="label")
    assert sorted(part["row"].tolist() for part in parts) == [[0, 4], [1, 5]]


@pytest.mark.parametrize(
    ("fractions", "options", "message"),
    [
        (0.8, {}, "adds up to 1"),
        ([], {}, "adds up to 1"),
        ([0.5, 0.4], {}, "adds up to 1"),
        ([1.5, -0.5], {}, "adds up to 1"),
        ([3, 3], {}, "the 4 rows"),
        ([0.99, 0.01], {}, "part 1 .* empty"),
        ([2, 2], {"groups": [0] * 4}, "empty"),
        ([2, 2], {"gap": 2, "shuffle": False}, "part 1 .* gap=2"),
        ([2, 2], {"gap": 1}, "shuffle=False"),
        ([2, 2], {"seed": -1}, "seed"),
        ([2, 2], {"groups": [0] * 4, "stratify": [0] * 4, "shuffle": False}, "in their order"),
        ([2, 2], {"stratify": [0, 1]}, "stratify has 2 entries, but there are 4"),
        ([2, 2], {"stratify": np.eye(4)}, "one label for each row"),
        ([2, 2], {"groups": [0.0, 1.0, np.nan, 1.0]}, "NaN at row 2"),
        ([2, 2], {"groups": pd.Series(["a", "b", np.nan, "a"])}, "NaN at row 2"),
    ],
)
def test_bad_splits(fractions, options, message):
    with pytest.raises(ValueError, match=message):
        split(4, fractions, **options)


def patients(seed, count=20):
    sizes = np.random.default_rng(seed).lognormal(4, 1, count).astype(int) + 1
    return np.repeat(np.arange(count), sizes)


def cut_where_the_rows_would_be(groups, fractions, seed):
    """The first release's rule: a shuffled group goes to the part that its middle row falls in."""
    ends = np.rint(np.cumsum(fractions) * len(groups))
    parts, before = [[] for _ in fractions], 0
    for group in permutation(groups.max() + 1, derive_key(seed, "split")):
        rows = np.flatnonzero(groups == group).tolist()
        parts[sum(before + len(rows) / 2 > ends)] += rows
        before += len(rows)
    return [sorted(part) for part in parts]


def test_uneven_groups_leave_no_part_empty_and_released_splits_keep_their_rows():
    fractions, mended = np.array([0.8, 0.1, 0.1]), 0
    for seed in range(60):
        groups = patients(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            parts = split(len(groups), fractions, groups=groups, seed=seed)
        assert_partition(parts, len(groups))
        assert sum(len(set(groups[part])) for part in parts) == 20
        ratios = np.array([*map(len, parts)]) / len(groups) / fractions
        assert bool(caught) == (ratios.min() < 0.5 or ratios.max() > 2)
        released = cut_where_the_rows_would_be(groups, fractions, seed)
        if all(released):
            assert parts == released
        else:
            mended += 1
            np.testing.assert_allclose(ratios, 1, atol=0.1)
    assert mended > 5


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_giant_group_is_reported(shuffle):
    groups = [0] * 97 + [1, 2, 3]
    with pytest.warns(UserWarning, match=r"Part \d has .* not .*largest has 97.0%"):
        parts = split(100, [0.1, 0.0, 0.8, 0.1], groups=groups, shuffle=shuffle)
    assert [bool(part) for part in parts] == [True, False, True, True]
    assert shuffle or [row for part in parts for row in part] == list(range(100))


def label_error(parts, labels):
    """How far the labels' shares in the parts are from those in the whole, on average."""
    shares = [np.bincount(labels[part], minlength=3) / len(part) for part in parts]
    return np.abs(shares - np.bincount(labels) / len(labels)).mean()


@pytest.mark.parametrize("count", [40, 2000])
@pytest.mark.parametrize("pure", [False, True])
def test_groups_and_labels_together_are_as_even_as_scikit_learns(count, pure):
    from sklearn.model_selection import StratifiedGroupKFold

    groups, rng = patients(1, count), np.random.default_rng(0)
    labels = rng.choice(3, count, p=[0.5, 0.3, 0.2])[groups]
    if not pure:
        labels = np.where(rng.random(len(groups)) < 0.3, rng.integers(0, 3, len(groups)), labels)
    table = Table({"group": groups, "label": labels})
    theirs = [rows for _, rows in StratifiedGroupKFold(4).split(groups, labels, groups)]
    folds = [valid.indices for _, valid in table.folds(4, stratify="label", groups="group")]
    parts = [part.indices for part in table.split([0.75, 0.25], stratify="label", groups="group")]
    for ours in folds, parts:
        assert_partition(ours, len(groups))
        assert sum(len(set(groups[rows])) for rows in ours) == count
        assert label_error(ours, labels) <= label_error(theirs, labels) + 0.01
    assert len(parts[1]) / len(groups) == pytest.approx(0.25, abs=0.02)
    other = table.split([0.75, 0.25], stratify="label", groups="group", seed=1)[1]
    assert other.indices.tolist() != parts[1].tolist()


def folds(size, k, **options):
    pairs = Table({"row": np.arange(size)}).folds(k, **options)
    for train, valid in pairs:
        assert_partition([train["row"].tolist(), valid["row"].tolist()], size)
    return [valid.indices.tolist() for _, valid in pairs]


@given(st.lists(st.integers(0, 2), min_size=5, max_size=99), st.integers(2, 5), SEEDS)
def test_each_row_is_valid_in_one_fold(labels, k, seed):
    labels = np.array(labels)
    for stratify in None, labels:
        parts = folds(len(labels), k, seed=seed, stratify=stratify)
        assert_partition(parts, len(labels))
        assert len(parts) == k and np.ptp([*map(len, parts)]) <= 1
    assert np.ptp([np.bincount(labels[part], minlength=3) for part in parts], axis=0).max() <= 2


@pytest.mark.filterwarnings("error")
def test_as_many_folds_as_groups():
    assert sorted(folds(12, 3, groups=[0] * 10 + [1, 2])) == [list(range(10)), [10], [11]]
    with pytest.raises(ValueError, match="4 folds need at least 4 groups, but there are 3"):
        folds(12, 4, groups=[0] * 10 + [1, 2])
    with pytest.raises(ValueError, match="k must be at least 2"):
        folds(12, 1)


def test_folds_and_balanced_splits_never_change():
    groups, labels = list("abbcccddddeffggh"), list("xxyxyyxxyyxxyyyx")
    assert folds(7, 3) == [[0, 5, 6], [1, 2], [3, 4]]
    assert folds(16, 3, groups=groups) == [
        [1, 2, 10, 11, 12],
        [6, 7, 8, 9, 13, 14],
        [0, 3, 4, 5, 15],
    ]
    assert split(16, [0.75, 0.25], groups=groups, stratify=labels)[1] == [3, 4, 5, 10]
