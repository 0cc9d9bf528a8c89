import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from batchline import Ragged, Source, Table
from batchline.sources.base import Work, takes_batches
from tests.helpers import assert_same


class Computed(Source):
    def __init__(self, function=lambda rows: rows):
        self.function, self.calls = function, 0

    def __len__(self):
        return 6

    def take(self, indices):
        self.calls += 1
        return self.function(indices)


class Negated(Computed):
    def __getitem__(self, index):
        return -super().__getitem__(index)


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (lambda rows: rows * 2, np.int64(10)),
        (lambda rows: [f"row {row}" for row in rows], "row 5"),
        (lambda rows: [rows], [np.int64(5)]),
        (lambda rows: {"a": (rows, [None] * len(rows))}, {"a": (np.int64(5), None)}),
        (Ragged([[7] * n for n in range(6)], side="left").take, np.full(5, 7)),
    ],
)
def test_a_row_is_a_batch_of_one_without_its_axis(function, row):
    assert_same(Computed(function)[-1], row)


def test_a_row_number_is_checked_before_take_sees_it():
    source = Computed()
    with pytest.raises(IndexError, match="row 6 is out of range for 6 rows"):
        source[6]
    with pytest.raises(TypeError):
        source[1.0]
    assert source.calls == 0


@pytest.mark.parametrize(
    "selection",
    [
        [5, 3, 1],
        [-1, -3, 1],
        slice(None, None, -2),
        range(5, 0, -2),
        torch.tensor([5, 3, 1]),
        np.array([5, 3, 1], np.uint8),
    ],
)
def test_select(selection):
    view = Computed().select(selection)
    assert list(view) == view.take(np.arange(3)).tolist() == [5, 3, 1]
    assert list(view.select([True, False, True])) == [5, 1]


def test_a_view_keeps_its_own_row_numbers():
    rows = np.array([1, 2])
    view = Computed().select(rows)
    rows[:] = 0
    assert list(view) == [1, 2]


@pytest.mark.parametrize(
    ("selection", "error"),
    [
        ([6], IndexError),
        ([-7], IndexError),
        ([True], ValueError),
        ([0.0], TypeError),
        (1, TypeError),
    ],
)
def test_bad_selections(selection, error):
    with pytest.raises(error):
        Computed().select(selection)


def test_an_overridden_getitem_is_never_bypassed():
    assert takes_batches(Computed()) and takes_batches(Computed().select([1]))
    assert not takes_batches(Negated()) and not takes_batches(Negated().select([1]))
    assert not takes_batches(np.arange(3))
    assert list(Negated().select([1, 2])) == [-1, -2]
    with pytest.raises(TypeError, match="column 'x': Negated overrides __getitem__"):
        Table({"x": Negated()})


def test_subclasses_count_as_user_code():
    class Mine(Ragged):
        pass

    assert Ragged([[1]])._work() is Table({"x": [1]})["x"].select([0])._work() is Work.GATHER
    assert Mine([[1]])._work() is Table({"x": [0] * 6, "y": Computed()})._work() is Work.USER


def test_views_and_tables_pass_on_what_a_source_demands():
    class Picky(Computed):
        def _overlap(self):
            return 3

        def _check_loader(self, **settings):
            raise ValueError(f"refused {settings['rows_per_step']}")

    table = Table({"x": Picky().select(range(4))})
    with pytest.raises(ValueError, match="refused 2"):
        table._check_loader(rows_per_step=2, sequential=True, skipping=False)
    with pytest.warns(UserWarning, match="gap=3") as caught:
        table.split([0.5, 0.5])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (Computed(), torch.tensor([0, 1])),
        (Computed(torch.from_numpy), torch.tensor([0, 1])),
        (Ragged([torch.ones(3)] * 2), torch.ones(2, 3)),
        (Table({"x": torch.ones(2)})["x"], torch.ones(2)),
        (Table({"x": [1, 2], "s": ["a", "b"]}), {"x": torch.tensor([1, 2]), "s": ["a", "b"]}),
    ],
)
def test_a_stock_loader_reads_any_source(source, expected):
    assert_same(next(iter(DataLoader(source, batch_size=2))), expected)


def test_rows_act_as_a_list_that_is_read_once_and_only_if_needed():
    source = Computed()
    rows = source.__getitems__([4, 2, 3])
    assert rows.unread and source.calls == 0
    rows.sort()
    assert (rows, rows[1:], copy.copy(rows), len(rows)) == ([2, 3, 4], [3, 4], [2, 3, 4], 3)
    assert not rows.unread and source.calls == 3
