import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import Table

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
