"""Shuffling by blocks: every row once, on any ranks, from few blocks at a time."""

import io
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import batchline as bl
from batchline.torch import DataLoader as TorchLoader
from tests.helpers import check_resume
from tests.ordering.stored import (
    Stored,
    cut,
    global_batches,
    on_ranks,
    rows_of,
    shuffled,
    state_after,
)

layouts = st.lists(st.integers(0, 9), min_size=1, max_size=90).filter(any)


@given(layouts, st.integers(0, 99), st.integers(1, 20))
def test_each_epoch_has_every_row_once(counts, seed, batch_size):
    loader = shuffled(Stored(counts), batch_size, seed=seed)
    for _ in range(3):
        assert sorted(rows_of(loader)) == list(range(sum(counts)))


@given(layouts, st.integers(1, 6), st.integers(2, 7), st.booleans())
def test_any_ranks_make_the_same_global_batches(counts, batch_size, world_size, drop_last):
    data, stride = Stored(counts), batch_size * world_size
    expected = cut(rows_of(shuffled(data, 1)), stride)
    if drop_last:
        expected = [rows for rows in expected if len(rows) == stride]
    assert global_batches(on_ranks(data, batch_size, world_size, drop_last=drop_last)) == expected


@given(layouts, st.data())
def test_a_state_resumes_on_any_ranks_and_batch_size(counts, draw):
    data, sizes = Stored(counts), st.integers(1, 5)
    whole, first = rows_of(shuffled(data, 1)), (draw.draw(sizes), draw.draw(sizes))
    loader = shuffled(data, first[0], shard=(first[1] - 1, first[1]))
    steps = draw.draw(st.integers(0, len(loader) - 1))
    batch_size, world_size = draw.draw(sizes), draw.draw(sizes)
    rest = global_batches(on_ranks(data, batch_size, world_size, state_after(loader, steps)))
    assert rest == cut(whole[steps * first[0] * first[1] :], batch_size * world_size)


def test_workers_and_front_ends_change_nothing():
    make = partial(shuffled, Stored([3, 0, 5, 2] * 4), 7, shard=(1, 2))
    batches = check_resume(make, partial(make, num_workers=2, executor="processes"))
    loader = TorchLoader(make().dataset, 7, shuffle=True, seed=0, shard=(1, 2))
    assert [x.tolist() for _ in range(2) for x in loader] == [x.tolist() for x in batches]


def test_a_row_has_the_same_random_numbers_on_any_ranks():
    data = Stored([4] * 20).map(lambda row: (row, bl.rng().integers(1 << 30)), rows=True)

    def drawn(world_size):
        loaders = (shuffled(data, 4, shard=(rank, world_size)) for rank in range(world_size))
        return {row for x in loaders for batch in x for row in zip(*batch, strict=True)}

    assert drawn(1) == drawn(3)


def test_more_ranks_than_blocks_or_rows_stay_in_step():
    """With too few shards, WebDataset leaves some ranks without batches, and training hangs."""
    loaders = [shuffled(Stored([2, 3]), 2, shard=(r, 8), return_step=True) for r in range(8)]
    steps = [list(loader) for loader in loaders]
    assert [len(own) for own in steps] == [len(loader) for loader in loaders] == [1] * 8
    assert [(len(batch), step.num_real) for [(batch, step)] in steps] == [(1, 1)] * 5 + [(1, 0)] * 3


def test_epochs_and_seeds_have_orders_of_their_own():
    data = Stored([8] * 64)
    loader = shuffled(data, 64)
    orders = rows_of(loader), rows_of(loader), rows_of(shuffled(data, 64, seed=1))
    assert len({tuple(sorted(rows[:64])) for rows in orders}) == 3


def test_sorted_classes_are_well_mixed():
    """LitData gives one class a batch here. A full shuffle gives 41."""
    labels = [len(set(batch // 1000)) for batch in shuffled(Stored([125] * 512), 64)]
    assert np.mean(labels) >= 35 and min(labels) >= 28


def test_a_few_blocks_are_shuffled_fully():
    loader = shuffled(Stored([3, 3, 3, 3]), 12)
    places = np.array([np.argsort(rows_of(loader)) for _ in range(600)])
    counts = np.array([np.bincount(column, minlength=12) for column in places.T])
    assert counts.min() > 25 and counts.max() < 80  # of 50 each


@pytest.mark.parametrize("nodes", [2, 3, 7, 32])
def test_each_node_fetches_about_its_share(nodes):
    fetched, counts = 0, np.random.default_rng(0).integers(10, 30, 1024)
    for node in range(nodes):
        data = Stored(counts)
        for rank in (2 * node, 2 * node + 1):
            list(shuffled(data, 32, shard=(rank, 2 * nodes)))
        fetched += len(data.ledger.log.held)
    assert 1 <= fetched / len(counts) <= 1.15


def test_a_resume_fetches_only_the_open_windows_and_what_is_left():
    """WebDataset cannot resume, Ray Data reads past what was used, and `datasets` loses rows."""
    whole = rows_of(shuffled(Stored([10] * 4096), 64))
    state = state_after(shuffled(Stored([10] * 4096), 32, shard=(0, 2)), 576)
    data = Stored([10] * 4096)
    assert global_batches(on_ranks(data, 32, 3, state, num_workers=0)) == cut(whole[36864:], 96)
    assert data.ledger.log.held - data.ledger.log.read <= set(data.ledger.homes(whole[35584:]))
    assert len(data.ledger.log.held) <= 410 + 128


def test_ten_billion_rows_need_no_plan_of_that_size():
    """Mosaic takes minutes to plan an epoch, and memory for each row."""
    loader = shuffled(Stored([100_000] * 100_000), 64, shard=(5, 7))
    loader.load_state_dict({**loader.state_dict(), "epoch": 3, "cursor": 9 * 10**9})
    batch = next(iter(loader))
    assert len(set(batch.tolist())) == 64 and batch.max() > 2**32
    assert loader.state_dict()["cursor"] == 9 * 10**9 + 7 * 64


@pytest.mark.parametrize(
    ("blocks", "size", "opened"),
    [(4096, 4e6, 128), (256, 4e6, 64), (40, 4e6, 16), (5, 4e6, 5), (999, 1e8, 8), (999, 2e9, 4)],
)
def test_huge_or_few_blocks_are_opened_fewer_at_a_time(blocks, size, opened):
    data = Stored([4096] * blocks, size=size)
    state_after(shuffled(data, 2048), 1)
    assert len(data.ledger.log.read) == opened


def test_a_state_is_refused_for_other_files():
    for options in ({}, {"shuffle": False}):
        state = state_after(shuffled(Stored([4, 6]), 2, **options), 1)
        with pytest.raises(ValueError, match=r"cannot resume: .* of the files"):
            shuffled(Stored([6, 4]), 2, **options).load_state_dict(state)


def _png():
    Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Pictures(Stored):
    def take(self, indices):
        return [_png()] * len(super().take(indices))


WRAPPERS = {
    "table": lambda data: bl.Table({"local": np.arange(len(data)), "stored": data}),
    "with_columns": lambda data: bl.Table({"a": data}).with_columns({"b": np.zeros(len(data))}),
    "column": lambda data: bl.Table({"a": data, "b": data}).drop("a")["b"],
    "map": lambda data: bl.Table({"a": data}).map(lambda batch: batch).map(len, rows=True),
    "images": lambda data: bl.Table({"image": bl.Images(data, 2)}),
    "stack": lambda data: torch.utils.data.StackDataset(torch.arange(len(data)), data),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_order_and_the_prefetching_pass_through(wrap):
    data, options = Pictures([2] * 40), {"shuffle": True, "seed": 0, "return_step": True}
    loader = TorchLoader(wrap(data), 8, **options)
    expected = rows_of(shuffled(Stored([2] * 40), 8))
    assert [row for _, step in loader for row in step.indices] == expected
    assert loader.report().transfers.waits == 0


VIEWS = {
    "split": lambda data: bl.Table({"a": data}).split([0.7, 0.3])[0]["a"],
    "filter": lambda data: data.filter(lambda rows: rows % 700 < 500),
    "twice": lambda data: data.select(slice(100, None)).select(slice(None, None, 3)),
    "reversed": lambda data: data.select(slice(None, None, -1)),
    "subset": lambda data: torch.utils.data.Subset(data, range(50, 3000)),
    "concat": lambda data: bl.concat([np.arange(-9, 0), data, Stored([5] * 9, first=10**6)]),
    "torch's concat": lambda data: torch.utils.data.ConcatDataset([data, np.arange(-9, 0)]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_and_concatenations_go_by_blocks_too(view):
    dataset = view(data := Stored([8] * 512))
    expected = sorted(int(dataset[row]) for row in range(len(dataset)))
    vars(log := data.ledger.log).update(held=set(), read=set(), waits=0)
    with warnings.catch_warnings(action="error"):
        batches = iter(shuffled(dataset, 64))
        rows = [row for _ in range(4) for row in next(batches).tolist()]
        assert len(log.read) <= 180  # a full shuffle would have come to 200
        rows += rows_of(batches)
    assert sorted(rows) == expected
    assert log.waits == 0 and log.held == log.read


def test_a_scattered_view_is_right_and_is_warned_of():
    part, _ = torch.utils.data.random_split(Stored([50] * 8), [300, 100])
    with pytest.warns(UserWarning, match="rising order"):
        assert sorted(rows_of(shuffled(part, 16))) == sorted(part.indices)


def test_a_view_of_other_rows_refuses_the_state():
    data = Stored([4] * 10)
    state = state_after(shuffled(data.select(slice(20)), 2), 1)
    with pytest.raises(ValueError, match="cannot resume"):
        shuffled(data.select(slice(20, None)), 2).load_state_dict(state)


def test_an_empty_view_has_no_batches():
    assert list(shuffled(Stored([4, 4]).select([]), 2)) == []


def test_a_dataset_whose_length_changes_is_looked_at_again():
    subset = torch.utils.data.Subset(Stored([4] * 10), range(30))
    loader = shuffled(subset, 4)
    assert sorted(rows_of(loader)) == list(range(30))
    subset.indices = range(5, 40)
    assert sorted(rows_of(loader)) == list(range(5, 40))
