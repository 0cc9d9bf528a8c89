"""Windows over many series: `groups=`, `series`, and splits by time."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import batchline as bl
from batchline.torch import DataLoader
from tests.helpers import check_resume

runs = st.lists(st.tuples(st.sampled_from("cab"), st.integers(1, 25)), min_size=1, max_size=6)
shapes = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3))
quietly = pytest.mark.filterwarnings("ignore:.*(give no window|lacks)")


def long_table(runs):
    frame = pd.DataFrame({"shop": [label for label, size in runs for _ in range(size)]})
    frame["day"] = frame.groupby("shop").cumcount()
    frame["days"] = frame.groupby("shop")["day"].transform("size")
    return frame


def spans(frame, size, stride):
    """The rows of each window, by pandas."""
    stretches = frame.groupby((frame["shop"] != frame["shop"].shift()).cumsum())
    return [
        rows.index[at : at + size].tolist()
        for _, rows in stretches
        for at in range(0, len(rows) - size + 1, stride)
    ]


def steps(windows):
    return np.hstack(windows.take(np.arange(len(windows)))).tolist()


def shops():
    return bl.Windows(bl.Ragged([np.arange(200)] * 10), 28, horizon=7)


@quietly
@given(runs, shapes, st.booleans())
def test_no_window_crosses_a_change_of_label(runs, shape, own_targets):
    frame, (length, horizon, stride) = long_table(runs), shape
    assume(expected := spans(frame, length + horizon, stride))
    rows = np.arange(len(frame))
    options = {"horizon": horizon, "stride": stride, "targets": rows if own_targets else None}
    windows = bl.Windows(rows, length, groups=frame["shop"], **options)
    assert steps(windows) == expected
    assert windows.series.tolist() == [pd.factorize(frame["shop"])[0][x[0]] for x in expected]


@quietly
@given(runs, shapes, st.sampled_from([[0.5, 0.5], [0.5, 0.25, 0.25], [0, 1]]), st.booleans())
def test_split_by_time_cuts_every_series(runs, shape, fractions, share_past):
    frame, (length, horizon, stride) = long_table(runs), shape
    assume(every := spans(frame, length + horizon, stride))
    day, days, cuts = frame["day"].tolist(), frame["days"].tolist(), np.cumsum([0, *fractions])

    def lies_in(part, rows):
        begin, end = (round(cut * days[rows[0]]) for cut in cuts[part : part + 2])
        return all(begin <= day[row] < end for row in rows[length * share_past :])

    expected = [[rows for rows in every if lies_in(part, rows)] for part in range(len(fractions))]
    windows = bl.Windows(frame.index, length, horizon=horizon, stride=stride, groups=frame["shop"])
    if any(share and not part for share, part in zip(fractions, expected, strict=True)):
        with pytest.raises(ValueError, match="would be empty"):
            windows.split_by_time(fractions, share_past=share_past)
    else:
        assert [*map(steps, windows.split_by_time(fractions, share_past=share_past))] == expected


def test_validation_comes_after_training_in_every_shop():
    train, valid = shops().split_by_time([0.8, 0.2])
    assert (np.max(steps(train)), np.min(steps(valid)), np.max(steps(valid))) == (159, 160, 199)
    assert np.bincount(train.series).tolist() == [126] * 10
    assert np.bincount(valid.series).tolist() == [6] * 10
    _, valid = shops().split_by_time([0.8, 0.2], share_past=True)
    assert valid.take(np.arange(len(valid)))[1].min() == 160 and len(valid) == 340


def test_a_split_in_order_warns_that_it_is_by_series_and_keeps_its_rows():
    windows = shops()
    with pytest.warns(UserWarning, match="by series, not by time.*split_by_time"):
        train, valid = windows.split([0.8, 0.2], shuffle=False, gap=windows.overlap)
    assert train.indices.tolist() == list(range(1328))
    assert valid.indices.tolist() == list(range(1362, 1660))


@pytest.mark.parametrize(
    "around",
    [
        lambda windows: bl.Table({"shop": windows.series, "sales": windows}).select(range(400)),
        lambda windows: windows.select(range(400)).map(lambda batch: batch),
        lambda windows: bl.concat([windows.select(range(9)), bl.Windows(range(99), 28, horizon=7)]),
    ],
)
def test_so_does_a_split_of_what_holds_the_windows(around):
    with pytest.warns(UserWarning, match="by series, not by time"):
        around(shops()).split([0.8, 0.2], shuffle=False)
    with pytest.warns(UserWarning, match="shuffled split leaks.*split_by_time"):
        around(shops()).split([0.8, 0.2])


def test_one_series_and_a_split_by_groups_do_not_warn():
    windows = shops()
    with warnings.catch_warnings(action="error"):
        windows.select(windows.series == 3).split([0.5, 0.5], shuffle=False, gap=windows.overlap)
        seen, unseen = windows.split([0.8, 0.2], shuffle=False, groups=windows.series)
    assert set(unseen.series) == {8, 9} and seen.select([-1]).series.tolist() == [7]


def test_series_are_the_rows_of_a_ragged():
    ragged = bl.Ragged([[1] * 4, [2] * 3, [], [4] * 9]).select([1, 2, 0])
    assert bl.Windows(ragged, 3).series.tolist() == [0, 2, 2]
    assert bl.Windows(range(5), 3).series.tolist() == [0, 0, 0]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: bl.Table({"x": x})["x"]])
def test_groups_of_any_kind(kind):
    assert bl.Windows(range(5), 2, groups=kind([7, 7, 3, 3, 3])).series.tolist() == [0, 1, 1]


def test_a_part_loads_and_resumes():
    windows = bl.Windows(np.arange(24), 2, horizon=1, groups=np.arange(24) // 12)
    part = pickle.loads(pickle.dumps(windows.split_by_time([0.5, 0.5])[1]))
    batches = check_resume(lambda: DataLoader(part, batch_size=4, shuffle=True, seed=0), epochs=1)
    futures = torch.cat([future for _, future in batches]).ravel().tolist()
    assert sorted(futures) == [8, 9, 10, 11, 20, 21, 22, 23]


def test_series_that_a_part_lacks_are_reported():
    windows = bl.Windows(bl.Ragged([range(100), range(12)]), 4, horizon=1)
    with pytest.warns(UserWarning, match="Part 1 lacks 1 of 2 series.*share_past=True"):
        windows.split_by_time([0.8, 0.2])
    with pytest.warns(UserWarning, match="1 of 2 series .* sort by group"):
        bl.Windows(range(5), 3, groups=[0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("series", "groups", "error", "message"),
    [
        (range(6), [0, 1] * 3, ValueError, "longest series has 1.*sorted by group, then by time"),
        (range(6), [0] * 5, ValueError, "5 labels, but series has 6 steps"),
        (range(3), [0, 0, np.nan], ValueError, "groups is NaN at row 2"),
        (range(4), "shop", TypeError, r"table\['shop'\]"),
        ([], [], ValueError, "series has 0"),
        (bl.Ragged([[1, 2]]), [0, 0], TypeError, "many series already"),
    ],
)
def test_bad_groups(series, groups, error, message):
    with pytest.raises(error, match=message):
        bl.Windows(series, 2, groups=groups)


def test_bad_splits():
    for fractions in [0.8, 0.1], [160, 40], [1.5, -0.5], 0.8:
        with pytest.raises(ValueError, match="adds up to 1"):
            shops().split_by_time(fractions)
    with pytest.raises(ValueError, match=r"part 1 would be empty.*35 steps.*share_past=True"):
        shops().split_by_time([0.9, 0.1])
    with pytest.raises(ValueError, match="share_past needs a horizon"):
        bl.Windows(range(9), 2).split_by_time([0.5, 0.5], share_past=True)
