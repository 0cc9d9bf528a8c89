"""A list has one item for each row, however sources are put together."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, StackDataset, Subset

import batchline as bl
from batchline import Padded, Ragged, Table
from batchline import numpy as bl_numpy
from batchline.torch import DataLoader
from tests.helpers import assert_same, check_resume

SIZE = 4
ORDERS = st.lists(st.integers(0, 2 * SIZE - 1), min_size=1, max_size=6)
LISTS = {
    "words": lambda n: [f"w{n}", "said"],
    "one word": lambda n: [f"w{n}"],
    "few words": lambda n: [f"w{n}"] * (n % 3),
    "messages": lambda n: [{"role": "user", "content": f"{n}"}, {"role": "bot", "content": "x"}],
    "gaps": lambda n: None if n % 2 else [f"w{n}"],
    "nested": lambda n: [[n], [n, n]],
}


class Listed(bl.Source):
    def __init__(self, make, start=0):
        self.make, self.start = make, start

    def __len__(self):
        return SIZE

    def take(self, indices):
        return {"x": [self.make(self.start + row) for row in indices.tolist()]}


@pytest.fixture(scope="module", params=[(kind, how) for kind in LISTS for how in ("read", "own")])
def halves(request, tmp_path_factory):
    """Two sources, and all their rows."""
    make, folder = LISTS[request.param[0]], tmp_path_factory.mktemp("lists")
    rows = [make(n) for n in range(2 * SIZE)]
    if request.param[1] == "own":
        return [Listed(make), Listed(make, SIZE)], rows
    for start in 0, SIZE:
        lines = [json.dumps({"x": row}) for row in rows[start : start + SIZE]]
        (folder / f"{start}.jsonl").write_text("\n".join(lines))
    return [bl.read(folder / f"{start}.jsonl") for start in (0, SIZE)], rows


@given(order=ORDERS)
def test_joining_keeps_each_rows_list(halves, order):
    parts, rows = halves
    for joined in ConcatDataset(parts), bl.concat(parts):
        (batch,) = DataLoader(joined, batch_sampler=[order])
        assert type(batch["x"]) is list and batch["x"] == [rows[row] for row in order]


def test_a_row_is_its_item_of_the_list(halves):
    parts, rows = halves
    assert [row["x"] for row in bl.concat(parts)] == rows
    assert [row["x"] for row in bl.concat(parts).map(lambda row: row, rows=True)] == rows


def test_stacking_keeps_each_rows_list(halves):
    parts, rows = halves
    stacks = [StackDataset(Subset(part, range(SIZE)), torch.arange(SIZE)) for part in parts]
    ((first, numbers),) = DataLoader(ConcatDataset(stacks), batch_sampler=[[0, 4, 5, 1]])
    assert (first["x"], numbers.tolist()) == ([rows[n] for n in (0, 4, 5, 1)], [0, 0, 1, 1])


@pytest.mark.parametrize("steps", [1, 2, 100])
def test_a_list_of_arrays_has_one_for_each_row(steps):
    clips = Listed(lambda n: np.full(steps + n // 2, n, np.float32))
    assert_same(clips[1]["x"], np.ones(steps, np.float32))
    padded = DataLoader(clips, batch_size=4, collate_fn=bl.PadCollate()).peek()["x"]
    assert padded.lengths.tolist() == [steps, steps, steps + 1, steps + 1]
    assert padded.values[:, 0].tolist() == [0, 1, 2, 3]
    batch = bl.concat([clips, clips]).take([0, 5, 1, 4])["x"]
    assert [clip.tolist() for clip in batch] == [[n] * steps for n in (0, 1, 1, 0)]


@pytest.mark.parametrize("columns", [1, 2, 3])
@given(order=ORDERS)
def test_a_list_of_columns_is_still_that(columns, order):
    class Views(bl.Source):
        def __len__(self):
            return SIZE

        def take(self, indices):
            return {"views": [indices * 10 + view for view in range(columns)]}

    assert Views()[2]["views"] == list(range(20, 20 + columns))
    for joined in ConcatDataset([Views(), Views()]), bl.concat([Views(), Views()]):
        (batch,) = bl_numpy.DataLoader(joined, batch_sampler=[order])
        assert_same(batch, Views().take(np.array(order) % SIZE))


@pytest.mark.filterwarnings("ignore:.*[sS]kip")
@pytest.mark.parametrize("collate", [None, bl.PadCollate()])
def test_skipping_leaves_the_other_rows_whole(collate):
    clips = Listed(lambda n: np.ones(6 // (n - 1) + 7))
    (batch,) = DataLoader(clips, batch_size=4, collate_fn=collate, on_error="skip")
    assert (batch["x"].lengths.tolist() if collate else [*map(len, batch["x"])]) == [1, 13, 10]


def test_arrays_after_a_missing_one_become_tensors():
    batch = DataLoader(Listed(lambda n: np.ones(n) if n else None), batch_size=2).peek()
    assert_same(batch, {"x": [None, torch.ones(1, dtype=torch.float64)]})


class Impure:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return random.random(), index


@pytest.mark.parametrize("loader", [DataLoader, bl_numpy.DataLoader])
def test_a_source_keeps_its_padding_beside_any_dataset(loader):
    stack = StackDataset(Ragged([[1, 2], [3, 4], [5], [6, 7, 8]]), Impure(), Impure())
    batches = list(loader(stack, batch_size=2, seed=0))
    assert [type(batch[0]) for batch in batches] == [Padded, Padded]
    assert batches[1][0].values.tolist() == [[5, 0, 0], [6, 7, 8]]
    alone = list(loader(Impure(), batch_size=2, seed=0))
    for batch, expected in zip(batches, alone, strict=True):
        assert_same(batch[1], expected)
        assert (batch[2][0] != expected[0]).all()


def table_of(numbers):
    return Table(
        {
            "n": np.array(numbers, np.int64),
            "text": [f"t{n}" if n != 5 else None for n in numbers],
            "name": [f"n{n}" for n in numbers],
            "ids": Ragged([[n] * (n % 3) for n in numbers], pad_value=-1, side="left"),
            "meta": {"words": [["w"] * (n % 3 + 1) for n in numbers]},
        }
    )


@given(st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=3), st.data())
def test_concat_of_tables_is_the_table_of_all_rows(parts, data):
    numbers = [n for part in parts for n in part] + [0]
    views = [table_of(range(10)).select(part) for part in parts]
    table, expected = bl.concat([*views, table_of([0]), table_of([])]), table_of(numbers)
    rows = data.draw(st.lists(st.integers(0, len(numbers) - 1), min_size=1))
    assert type(table) is Table and type(table["ids"]) is Ragged
    assert_same(table.take(rows), expected.take(rows))
    assert_same(table["text"] == "t0", np.array(numbers) == 0)
    assert table.select(rows).indices.tolist() == rows


@given(order=ORDERS)
def test_joined_maps_are_padded_as_one(order):
    def ids(row):
        return {"ids": row["ids"], "new": [1] * int(row["n"])}

    def mapped(numbers):
        return table_of(numbers).map(ids, rows=True, ragged={"new": {"pad_value": -100}})

    parts = [mapped(range(4)), mapped(range(4, 8))]
    for joined in ConcatDataset(parts), bl.concat(parts):
        (batch,) = bl_numpy.DataLoader(joined, batch_sampler=[order])
        assert_same(batch, mapped(range(8)).take(order))


def test_a_renamed_column_is_padded_as_it_was():
    renamed = table_of(range(3)).map(lambda batch: {"labels": batch["ids"]})
    batch = bl.concat([renamed, renamed]).take([1, 5])  # neither part's rows need padding
    assert batch["labels"].values.tolist() == [[-1, 1], [2, 2]]


def test_concat_asks_each_source_once_a_batch_and_resumes():
    calls = []
    part = Table({"n": range(4)}).map(lambda batch: calls.append(len(batch["n"])) or batch)
    assert bl.concat([part, part]).take([0, 7, 1, 6, 2])["n"].tolist() == [0, 3, 1, 2, 2]
    assert calls == [3, 2]
    check_resume(lambda: DataLoader(bl.concat([part, part]), 3, shuffle=True, seed=0))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": [1]}, {"b": [1]}, r"columns \['a'\], and another the columns \['b'\]"),
        ({"a": [1]}, {"a": [0.5]}, "column 'a': one has int64, and another float64"),
        ({"a": [1]}, {"a": ["1"]}, "int64, and another a list"),
        ({"a": np.eye(2)}, {"a": np.eye(3)}, r"shape \(2,\).*shape \(3,\)"),
        ({"a": Ragged([[1]])}, {"a": Ragged([[1]], pad_value=2)}, "pad_value=0.*pad_value=2"),
    ],
)
def test_unlike_tables_are_refused_at_once(first, second, message):
    with pytest.raises(TypeError, match=message):
        bl.concat([Table(first), Table(second)])


def test_concat_takes_a_list():
    with pytest.raises(TypeError, match="a list of sources"):
        bl.concat(table_of([1]))
    with pytest.raises(ValueError, match="at least one"):
        bl.concat([])
