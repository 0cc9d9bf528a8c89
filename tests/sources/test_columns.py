"""A column acts as its NumPy array."""

import operator
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import batchline as bl

NUMBERS, PARTS = np.array([0, 1, 1, 3]), np.array(["test", "train", "train", None], object)
ARROW = bl.Table.from_arrow(
    pa.table(
        {
            "n": NUMBERS,
            "gaps": [0, 1, None, 3],
            "flag": NUMBERS == 1,
            "part": PARTS,
            "coded": pa.array(PARTS).dictionary_encode(),
        }
    )
)
COLUMNS = {
    "array": (bl.Table({"n": NUMBERS})["n"], NUMBERS),
    "tensor": (bl.Table({"n": torch.tensor(NUMBERS)})["n"], NUMBERS),
    "view": (ARROW.select([3, 1, 0, 0])["n"], NUMBERS[[3, 1, 0, 0]]),
    "gaps": (ARROW["gaps"], np.array([0, 1, np.nan, 3])),
    "bits": (ARROW["flag"], NUMBERS == 1),
}
USES = [
    *(lambda x, op=op: op(x, 1) for op in (operator.eq, operator.ne, operator.lt, operator.ge)),
    *map(
        operator.methodcaller,
        ["sum", "mean", "std", "var", "min", "max", "argmin", "argmax", "any", "all"],
    ),
    lambda x: 2 / (x + 1),
    lambda x: NUMBERS == x,  # noqa: SIM300
    lambda x: x == ARROW["n"],
    lambda x: (x > 0) & ~ARROW["flag"],
    lambda x: x.astype(np.float32),
    lambda x: x[x > 0],
    lambda x: x[ARROW["flag"]],
    lambda x: x[1:3],
    lambda x: x[[2, 0]],
    lambda x: x[:, None],
    lambda x: np.where(x == 1, 5.0, 1.0),
    lambda x: np.isin(x, [0, 3]),
    np.isnan,
    np.mean,
    np.nanmean,
    np.unique,
]


@pytest.mark.parametrize("name", COLUMNS)
def test_numbers(name):
    column, array = COLUMNS[name]
    for use in USES:
        np.testing.assert_array_equal(use(column), use(array), strict=True)


@pytest.mark.parametrize("column", [bl.Table({"part": PARTS})["part"], ARROW["coded"]])
def test_text(column):
    assert (column == "train").tolist() == [False, True, True, False]
    assert (column != "train").tolist() == [True, False, False, True]
    assert column[NUMBERS > 0].tolist() == ["train", "train", None]


def test_lists_of_words_are_one_object_a_row():
    assert np.asarray(bl.Table({"words": [["a", "b"], ["c", "d"]]})["words"]).shape == (2,)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.ndarray.tolist, torch.tensor, pd.Series, lambda _: ARROW["flag"]]
)
def test_a_mask_gives_a_view(convert):
    view = ARROW[convert(ARROW["n"] == 1)]
    assert (view["part"].tolist(), view.indices.tolist()) == (["train", "train"], [1, 2])


def test_what_is_no_mask_is_refused():
    with pytest.raises(TypeError, match="not by a single False"):
        ARROW[ARROW == 1]
    with pytest.raises(ValueError, match="each of the 4 rows"):
        ARROW[np.array([True])]
    with pytest.raises(TypeError, match="select"):
        ARROW[NUMBERS]
    column = ARROW["n"]
    with pytest.raises(TypeError, match="with_columns"):
        column += 1


def test_any_column_takes_a_mask_and_any_mask_may_be_empty():
    lists = bl.Table.from_arrow(pa.table({"words": [["a"], ["b"]], "ids": [[1], [2, 3]]}))
    mask = lists["ids"].lengths > 1
    assert lists["words"][mask].tolist() == [["b"]] and lists["ids"][mask].lengths.tolist() == [2]
    nothing = ARROW.select([])
    assert len(nothing[nothing["flag"]]) == 0


@pytest.mark.parametrize("column", [bl.Ragged([[1], [2]]), ARROW["n"].map(np.negative)])
def test_a_column_that_cannot_give_a_mask_says_so(column):
    for compare in operator.eq, operator.ne:
        with pytest.raises(TypeError, match=r"cannot be compared with 1.*filter"):
            compare(bl.Table({"label": column})["label"], 1)
    assert column in [None, column] and column in {column}


def test_a_column_is_still_a_key_and_images_are_not_compared():
    assert {ARROW["n"]: 1}[ARROW["n"]] == 1
    images = bl.Images(["no such file.png"], 8)
    assert images not in [None, images.select([0])] and images.select([0]) != 0


def test_indices_are_rows_of_the_original():
    class Own(bl.Source):
        def __len__(self):
            return 4

        def take(self, indices):
            return indices

    for source in ARROW, ARROW["n"], bl.Ragged([[1]] * 4), Own(), ARROW.map(lambda batch: batch):
        view = source.select([3, 0, 2])
        view.indices[:] = 0
        assert source.indices.tolist() == [0, 1, 2, 3]
        assert view.map(lambda batch: batch).select([2, 0]).indices.tolist() == [2, 3]
    changed = ARROW.select([3, 0, 2]).with_columns({"new": [1, 2, 3]}).drop("n")
    assert changed.select([2, 0]).indices.tolist() == [2, 3]
    own = Own()
    own.indices = "mine"
    assert (own.indices, own.select([1]).indices.tolist()) == ("mine", [1])


@pytest.mark.parametrize("source", [ARROW, ARROW["n"], bl.Ragged([[0], [1], [2], [3]])])
def test_what_is_joined_is_a_new_original(source):
    joined = bl.concat([source.select([3]), source.select([2, 0])])
    for copy in joined, pickle.loads(pickle.dumps(joined)):
        assert copy.indices.tolist() == [0, 1, 2]
        assert copy.select([2, 1]).select([0]).indices.tolist() == [2]
