"""Our sources inside torch's own loader: always correct, and batched where they can be."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as stock

import batchline as bl
from batchline.torch import DataLoader, collate
from tests.helpers import assert_same

X, Y = np.arange(30.0).reshape(10, 3), np.arange(30.0, 60.0).reshape(10, 3)
SEQUENCES = [list(range(1, row % 4 + 2)) for row in range(10)]
EVEN = {
    "dict": lambda: bl.Table({"x": X, "y": torch.arange(10), "name": list("abcdefghij")}),
    "tuple": lambda: bl.Table((X, Y)),
    "column": lambda: bl.Table({"x": X})["x"],
    "view": lambda: bl.Table({"x": X}).select([7, 1, 1, 4, 9]),
    "windows": lambda: bl.Windows(X, 3, horizon=1),
    "lanes": lambda: bl.Lanes(np.arange(50), lanes=4, length=3),
    "packed": lambda: bl.Packed(bl.Ragged(SEQUENCES), 4),
}
UNEVEN = {
    "ragged": lambda: bl.Ragged(SEQUENCES),
    "nested": lambda: bl.Table({"tokens": bl.Ragged(SEQUENCES), "pair": (X, Y)}),
    "split": lambda: bl.Table({"tokens": bl.Ragged(SEQUENCES)}).split([0.7, 0.3])[0],
}


class Counted(bl.Source):
    def __init__(self):
        self.sizes = []

    def __len__(self):
        return len(X)

    def take(self, indices):
        self.sizes.append(len(indices))
        return {"x": X[indices]}


class OneByOne(stock.Dataset):
    """Hides everything but `__getitem__`."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[index]


@pytest.mark.parametrize("make", EVEN.values(), ids=EVEN)
def test_default_collation_gives_what_it_would_row_by_row(make):
    assert_same(list(stock.DataLoader(make(), 4)), list(stock.DataLoader(OneByOne(make()), 4)))


@pytest.mark.parametrize("make", (EVEN | UNEVEN).values(), ids=EVEN | UNEVEN)
def test_collate_gives_our_loaders_batches(make):
    assert_same(list(stock.DataLoader(make(), 4, collate_fn=collate)), list(DataLoader(make(), 4)))


@given(st.lists(st.integers(-10, 9), min_size=1, max_size=6))
def test_collate_pads_as_pad_sequence_does(rows):
    (batch,) = stock.DataLoader(bl.Ragged(SEQUENCES), batch_sampler=[rows], collate_fn=collate)
    expected = pad_sequence([torch.tensor(SEQUENCES[row]) for row in rows], batch_first=True)
    assert_same(batch.values, expected)
    assert_same(batch.mask, expected != 0)


def test_workers_gather_too():
    table = UNEVEN["nested"]()
    loader = stock.DataLoader(table, 4, collate_fn=collate, num_workers=1)
    assert_same(list(loader), list(DataLoader(table, 4)))


@pytest.mark.parametrize(
    ("wrap", "sizes"),
    [
        (lambda source: source, [4, 4, 2]),
        (lambda source: stock.Subset(stock.Subset(source, range(10)), range(10)), [4, 4, 2]),
        (lambda source: stock.ConcatDataset([source]), [1] * 10),
    ],
)
def test_a_batch_is_one_gather_where_torch_lets_it_be(wrap, sizes):
    source = Counted()
    batches = list(stock.DataLoader(wrap(source), 4, collate_fn=collate))
    assert_same(torch.cat([batch["x"] for batch in batches]), torch.from_numpy(X))
    assert source.sizes == sizes


def test_a_stack_dataset_gets_rows():
    batch = next(iter(stock.DataLoader(stock.StackDataset(Counted(), Y), 2, collate_fn=collate)))
    assert_same(batch, [{"x": torch.from_numpy(X[:2])}, torch.from_numpy(Y[:2])])


@pytest.mark.parametrize(
    "use",
    [
        list,
        len,
        copy.copy,
        lambda rows: list(rows[1:]),
        lambda rows: list(reversed(rows)),
        lambda rows: list([rows[0]] + rows),  # noqa: RUF005
        lambda rows: sorted(rows, key=len),
        lambda rows: list(pickle.loads(pickle.dumps(rows))),
        lambda rows: list(copy.deepcopy(rows)),
        np.concatenate,
        bl.PadCollate(),
    ],
)
def test_another_collate_function_gets_unpadded_rows(use):
    source = bl.Ragged(SEQUENCES)
    actual = list(stock.DataLoader(source, 4, collate_fn=use))
    assert_same(actual, list(stock.DataLoader(OneByOne(source), 4, collate_fn=use)))


@pytest.mark.parametrize(
    "use", [torch.stack, lambda rows: torch.cat(tensors=rows), pad_sequence, stock.default_collate]
)
def test_torchs_functions_take_the_rows(use):
    class Tensors(Counted):
        def take(self, indices):
            return torch.from_numpy(X[indices])

    expected = list(stock.DataLoader(torch.from_numpy(X), 4, collate_fn=use))
    assert_same(list(stock.DataLoader(Tensors(), 4, collate_fn=use)), expected)


def test_rows_that_a_collate_function_changed_stay_changed():
    def without_first(rows):
        del rows[0]
        rows[0]["x"] = -rows[0]["x"]
        return collate(rows)

    batch = next(iter(stock.DataLoader(Counted(), 3, collate_fn=without_first)))
    assert_same(batch, {"x": torch.from_numpy(np.stack([-X[1], X[2]]))})


def test_an_overridden_getitem_is_not_bypassed():
    class Doubled(bl.Table):
        def __getitem__(self, index):
            return {"x": super().__getitem__(index)["x"] * 2}

    (batch,) = stock.DataLoader(Doubled({"x": X}), 10, collate_fn=collate)
    assert_same(batch, {"x": torch.from_numpy(X * 2)})


def test_a_row_out_of_range_raises():
    with pytest.raises(IndexError):
        list(stock.DataLoader(Counted(), batch_sampler=[[1, 10]], collate_fn=collate))


def test_a_stock_loader_built_from_ours_gives_its_rows():
    ours = DataLoader(UNEVEN["nested"](), 4, True, seed=0)
    rebuilt = stock.DataLoader(
        ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn
    )
    assert_same(list(rebuilt), list(ours))
