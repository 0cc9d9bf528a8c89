import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import batchline as bl
from batchline.kernels import Store
from batchline.numpy import DataLoader as NumpyLoader
from batchline.torch import DataLoader
from tests.helpers import assert_same, check_resume

SERIES = np.arange(90, dtype=np.float32).reshape(30, 3)
shapes = st.tuples(st.integers(1, 5), st.integers(0, 3), st.integers(1, 7))


def sliced(rows, length, horizon, stride):
    """Past and future of every window, by plain slicing."""
    pairs = [
        (row[at : at + length], row[at + length : at + length + horizon])
        for row in rows
        for at in range(0, len(row) - length - horizon + 1, stride)
    ]
    return tuple(map(np.stack, zip(*pairs, strict=True)))


def everything(source):
    return source.take(np.arange(len(source)))


@given(shapes, st.sampled_from([SERIES, SERIES[::-2], SERIES[:, 1], np.asfortranarray(SERIES)]))
def test_windows_equal_slices(shape, series):
    length, horizon, stride = shape
    past, future = sliced([series], *shape)
    windows = bl.Windows(series, length, horizon=horizon, stride=stride)
    assert_same(everything(windows), (past, future) if horizon else past)
    assert_same(windows[-1], (past[-1], future[-1]) if horizon else past[-1])
    with pytest.raises(IndexError):
        windows.take([len(windows)])


@pytest.mark.filterwarnings("ignore:.* give no window")
@given(st.lists(st.integers(0, 14), min_size=1, max_size=6), shapes)
def test_no_window_crosses_a_ragged_row(sizes, shape):
    length, horizon, stride = shape
    assume(horizon and max(sizes) >= length + horizon)
    rows = [np.arange(size) + 100.0 * number for number, size in enumerate(sizes)]
    series = bl.Ragged(rows[::-1]).select(slice(None, None, -1))  # stored unlike the targets
    targets = bl.Ragged([-row for row in rows])
    windows = bl.Windows(series, length, horizon=horizon, targets=targets, stride=stride)
    past, future = sliced(rows, *shape)
    assert_same(everything(windows), (past, -future))


@pytest.mark.filterwarnings("error")
def test_series_too_short_for_a_window_are_reported_but_empty_ones_are_not():
    assert len(bl.Windows(bl.Ragged([[], [1, 2, 3], []]), 3)) == 1
    with pytest.warns(UserWarning, match="1 of 2 series have fewer than 3 steps"):
        bl.Windows(bl.Ragged([[1], [1, 2, 3]]), 3)


@pytest.mark.parametrize("features", [1, -1, np.int64(0), [2, 0], slice(1, None)])
def test_targets_may_name_features(features):
    past, future = sliced([SERIES], 4, 2, 1)
    windows = bl.Windows(SERIES, 4, horizon=2, targets=features)
    assert_same(everything(windows), (past, future[:, :, features]))


def test_targets_without_a_horizon_cover_the_same_steps():
    tokens = np.arange(20, dtype=np.uint16)
    inputs, targets = everything(bl.Windows(tokens[:-1], 4, targets=tokens[1:]))
    assert_same(inputs, sliced([np.arange(19)], 4, 0, 1)[0])
    assert_same(targets, inputs + 1)


def test_a_list_with_an_entry_a_step_is_a_series_of_targets():
    _, labels = bl.Windows(SERIES[:3], 2, horizon=1, targets=[2, 0, 1])[0]
    assert labels.tolist() == [1]


@pytest.mark.parametrize(
    ("series", "dtype", "delivered"),
    [
        (np.arange(9, dtype=np.uint16), None, np.int64),
        (np.arange(9, dtype=">u2"), None, np.int64),
        (np.arange(9, dtype=np.int16), np.int16, np.int16),
        (np.arange(9, dtype=np.uint64), None, np.uint64),
        (np.ones((9, 2), np.uint8), None, np.uint8),
        (np.arange(9.0), torch.float32, np.float32),
        (torch.arange(9, dtype=torch.int32), None, torch.int64),
        (torch.arange(9, dtype=torch.int32), np.float32, torch.float32),
        (torch.arange(9, dtype=torch.bfloat16), None, torch.bfloat16),
    ],
)
def test_dtypes(series, dtype, delivered):
    window = bl.Windows(series, 3, dtype=dtype)[2]
    assert window.dtype == delivered and window.tolist() == series[2:5].tolist()


def test_a_column_in_several_chunks():
    table = bl.Table.from_arrow(pa.table({"x": pa.chunked_array([[0.0, 1.0], [2.0, 3.0]])}))
    assert everything(bl.Windows(table["x"], 3)).tolist() == [[0, 1, 2], [1, 2, 3]]
    assert everything(bl.Windows(table.select([3, 1])["x"], 2)).tolist() == [[3, 1]]


def test_memory_does_not_grow_with_a_mapped_file(tmp_path):
    size = 5_000_000_000  # a sparse file: only its last page is written
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=size)
    tokens[-2:] = [65535, 7]
    tracemalloc.start()
    try:
        windows = bl.Windows(tokens, 16)
        loader = DataLoader(windows, batch_size=4, shuffle=True, seed=0)
        batch = next(iter(loader))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10e6
    assert (batch.shape, batch.dtype, len(windows)) == ((4, 16), torch.int64, size - 15)
    pickled = pickle.dumps(windows)
    assert len(pickled) < 2000 and pickle.loads(pickled)[-1][-2:].tolist() == [65535, 7]


@given(shapes)
def test_the_advised_gap_is_the_least_that_stops_leaks(shape):
    length, horizon, stride = shape
    windows = bl.Windows(range(200), length, horizon=horizon, stride=stride)

    def shared_steps(gap):
        parts = windows.split([0.5, 0.5], shuffle=False, gap=gap)
        first, second = ({*np.hstack([np.hstack(row) for row in part])} for part in parts)
        return first & second

    assert not shared_steps(windows.overlap)
    assert not windows.overlap or shared_steps(windows.overlap - 1)


@pytest.mark.filterwarnings("error")
def test_a_shuffled_split_warns_only_if_windows_overlap():
    windows = bl.Windows(SERIES, 4, horizon=2)
    for source in (windows, bl.Table({"x": windows})):
        with pytest.warns(UserWarning, match=r"leaks .* split\(shuffle=False, gap=5\)"):
            source.split([0.8, 0.2])
    assert [len(part) for part in bl.Windows(SERIES, 3, stride=3).split([0.8, 0.2])] == [8, 2]


@pytest.mark.parametrize("Loader", [DataLoader, NumpyLoader])
def test_resume(Loader):
    windows = bl.Windows(SERIES, 4, horizon=2)
    assert len(check_resume(lambda: Loader(windows, batch_size=6, shuffle=True, seed=1))) == 10


def test_ranks_share_the_windows_out():
    windows = bl.Windows(range(30), 4)
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "return_step": True}
    ranks = [list(NumpyLoader(windows, shard=(rank, 2), **options)) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    real = [
        row for rank in ranks for batch, step in rank for row in batch[: step.num_real].tolist()
    ]
    assert sorted(real) == everything(windows).tolist()


@pytest.mark.parametrize(
    ("series", "options", "error", "message"),
    [
        (SERIES, {"horizon": 27}, ValueError, "needs 31 steps .* has 30"),
        (bl.Ragged([]), {}, ValueError, "has 0"),
        (SERIES, {"stride": 0}, ValueError, "stride must be at least 1"),
        (SERIES, {"horizon": -1}, ValueError, "horizon must be at least 0"),
        (SERIES, {"targets": SERIES[1:]}, ValueError, "30 steps, but targets has 29"),
        (SERIES, {"targets": [0, 1] * 9}, ValueError, "30 steps, but targets has 18"),
        (SERIES, {"targets": np.array([0, 2])}, ValueError, "features in a plain list"),
        (SERIES, {"targets": "OT"}, TypeError, "by number, not by name"),
        (SERIES, {"targets": ["OT"]}, TypeError, "by number, not by name"),
        (SERIES, {"targets": 3}, ValueError, "not among the 3 features"),
        (SERIES, {"targets": bl.Ragged([[1], [2]])}, ValueError, "targets has 2"),
        (SERIES, {"dtype": np.int64}, TypeError, "cannot hold every float32"),
        ([[1, 2], [3]], {}, ValueError, "Ragged"),
        (bl.Table({"x": SERIES}), {}, TypeError, "one column, not a Table"),
        (torch.zeros(9, requires_grad=True), {}, TypeError, "detach"),
        (np.ma.masked_equal(SERIES, 0), {}, TypeError, "filled"),
    ],
)
def test_bad_input(series, options, error, message):
    with pytest.raises(error, match=message):
        bl.Windows(series, 4, **options)


def test_a_tensor_that_moves_to_shared_memory_is_followed():
    tokens = torch.arange(100_000, dtype=torch.int32)
    windows = bl.Windows(tokens, 2)
    tokens.share_memory_().neg_()
    assert windows[7].tolist() == [-7, -8]


@pytest.mark.parametrize(
    ("count", "first", "stride", "length"),
    [(0, 0, 1, 1), (3, -1, 1, 1), (3, 0, 0, 1), (3, 0, 1 << 62, 1), (3, 0, 4, 3), (3, 0, 1, -1)],
)
def test_the_kernel_never_slides_out_of_its_store(count, first, stride, length):
    with pytest.raises((IndexError, ValueError)):
        Store([np.arange(10)]).slide([2], count, first, stride, length)


@pytest.mark.filterwarnings("error")
def test_the_loader_warns_of_torchs_random_split():
    windows, data = bl.Windows(SERIES, 4, horizon=2), torch.utils.data
    for dataset in windows, data.ConcatDataset([windows, windows]):
        with pytest.warns(UserWarning, match=r"random_split .*gap=5"):
            DataLoader(data.random_split(dataset, [0.8, 0.2])[0])
    DataLoader(data.Subset(windows, range(5, 20)))
    DataLoader(data.random_split(bl.Windows(SERIES, 3, stride=3), [0.8, 0.2])[0])
