"""Padding to a multiple, and along any axis."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import batchline as bl
from batchline.numpy import DataLoader as NumpyLoader
from batchline.torch import DataLoader
from tests.helpers import assert_same

lengths = st.lists(st.integers(0, 9), min_size=1, max_size=5)


def padded(rows, fill=0, multiple=1, axis=0, left=False):
    """By `np.pad`, a row at a time."""
    sizes = [row.shape[axis] for row in rows]
    width = next(width for width in range(max(sizes), 99) if width % multiple == 0)

    def pad(row, axis, fill):
        widths, extra = [(0, 0)] * row.ndim, width - row.shape[axis]
        widths[axis] = (extra, 0) if left else (0, extra)
        return np.pad(row, widths, constant_values=fill)

    mask = np.stack([pad(np.ones(size, bool), 0, False) for size in sizes])
    return bl.Padded(np.stack([pad(row, axis, fill) for row in rows]), np.array(sizes), mask)


def numbered(shapes, dtype=np.float32):
    return [np.arange(np.prod(x), dtype=dtype).reshape(x) + n for n, x in enumerate(shapes)]


@given(
    sizes=lengths,
    features=st.sampled_from([(), (2,)]),
    multiple=st.integers(1, 8),
    limit=st.none() | st.integers(1, 7),
    left=st.booleans(),
    dtype=st.sampled_from([np.int16, np.int64, np.float32]),
)
def test_ragged_pads_to_a_multiple(sizes, features, multiple, limit, left, dtype):
    rows = numbered([(size, *features) for size in sizes], np.int16)
    ragged = bl.Ragged.from_flat(
        np.concatenate(rows),
        np.cumsum([0, *sizes]),
        pad_value=-3,
        dtype=dtype,
        max_length=limit,
        side="left" if left else "right",
        pad_to_multiple_of=multiple,
    )
    view = pickle.loads(pickle.dumps(ragged.select(slice(None, None, -1))))
    expected = padded([row[:limit].astype(dtype) for row in rows[::-1]], -3, multiple, left=left)
    assert_same(NumpyLoader(view, batch_size=9).peek(), expected)
    assert_same(next(iter(DataLoader(view, batch_size=9))).values.numpy(), expected.values)
    assert view.take(np.arange(0)).values.shape == (0, 0, *features)


def test_the_multiple_outlasts_map_and_concat(tmp_path):
    rows = [[1, 2, 3], [4]]
    bl.write(pa.table({"ids": rows}), tmp_path / "ids.arrow")
    options = {"pad_to_multiple_of": 4, "pad_value": 9}
    stored = bl.read(tmp_path / "ids.arrow", ragged={"ids": options})
    table = bl.Table({"ids": bl.Ragged(rows, **options)})
    for source in (
        stored,
        table.map(lambda row: row, rows=True),
        bl.Table({"ids": bl.Ragged(rows)}).map(lambda batch: batch, ragged={"ids": options}),
        bl.concat([table, stored]),
        bl.concat([table, table.map(lambda batch: batch)]),
    ):
        assert source.take(np.array([0, -1]))["ids"].values.tolist() == [[1, 2, 3, 9], [4, 9, 9, 9]]
    with pytest.raises(TypeError, match="pad_to_multiple_of=4"):
        bl.concat([table["ids"], bl.Ragged(rows, pad_value=9)]).take(np.array([0, 3]))


def test_bfloat16_keeps_its_padding_through_a_map():
    rows = [torch.ones(size, dtype=torch.bfloat16) for size in (1, 3)]
    ragged = bl.Ragged(rows, pad_value=-1.5, pad_to_multiple_of=2)
    batch = ragged.map(lambda row: row * 2, rows=True).take(np.arange(2))
    assert batch.values.tolist() == [[2, -1.5, -1.5, -1.5], [2, 2, 2, -1.5]]


@given(
    sizes=lengths,
    others=st.lists(st.integers(1, 3), max_size=3),
    multiple=st.integers(1, 4),
    kind=st.sampled_from([np.asarray, np.asfortranarray, torch.from_numpy]),
    data=st.data(),
)
def test_pad_collate_pads_along_any_axis(sizes, others, multiple, kind, data):
    axis = data.draw(st.integers(-len(others) - 1, len(others)))
    at = axis % (len(others) + 1)
    rows = numbered([(*others[:at], size, *others[at:]) for size in sizes])
    collate = bl.PadCollate(pad_value=-1, pad_to_multiple_of=multiple, axis=axis)
    batch = collate([kind(row) for row in rows])
    assert_same(bl.Padded(*(part.numpy() for part in batch)), padded(rows, -1, multiple, axis))
    assert all(part.is_contiguous() for part in batch)


@pytest.mark.parametrize("Loader", [DataLoader, NumpyLoader, torch.utils.data.DataLoader])
def test_options_by_field(Loader):
    sounds, pictures = numbered([(4, 3), (4, 6)]), numbered([(2, 4), (1, 4)])
    fields = zip(sounds, pictures, ([1, 2], [3]), strict=True)
    samples = [{"sound": x, "picture": y, "text": z} for x, y, z in fields]
    collate = bl.PadCollate(axis={"sound": -1}, pad_to_multiple_of={"sound": 8, "text": 3})
    batch = next(iter(Loader(samples, batch_size=2, collate_fn=collate)))
    assert_same(np.asarray(batch["sound"].values), padded(sounds, multiple=8, axis=1).values)
    assert_same(np.asarray(batch["picture"].values), padded(pictures).values)
    assert batch["text"].values.tolist() == [[1, 2, 0], [3, 0, 0]]


def test_the_last_axis_of_lists():
    batch = bl.PadCollate(axis=-1)([{"a": [[1], [2]], "b": []}, {"a": [[3, 4], [5, 6]], "b": [7]}])
    assert batch["a"].values.tolist() == [[[1, 0], [2, 0]], [[3, 4], [5, 6]]]
    assert batch["b"].values.tolist() == [[0], [7]]


def test_gradients_flow_through_padding_along_the_last_axis():
    rows = [torch.ones(2, size, requires_grad=True) for size in (1, 3)]
    batch = bl.PadCollate(axis=-1, pad_to_multiple_of=4)(rows)
    (batch.values * torch.arange(1, 5)).sum().backward()
    assert [row.grad.tolist() for row in rows] == [[[1]] * 2, [[1, 2, 3]] * 2]


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        ([(8, 3), (8, 5)], {}, ValueError, r"row 1 has shape \(8, 5\).*PadCollate\(axis=-1\)"),
        ([(8, 3), (4, 6)], {"axis": -1}, ValueError, r"row 1 has shape \(4, 6\).*Only axis 1"),
        ([(3,), (3, 6)], {"axis": -1}, ValueError, r"row 0 has shape \(3,\), but row 1"),
        ([(3,), (5,)], {"axis": 1}, ValueError, "axis=1 is not among the axes"),
        ([(0, 3)], {"axis": 1}, ValueError, "nothing to pad"),
        ([(3,)], {"axis": {"sound": 1}}, ValueError, "axis names 'sound'"),
        ([(3,)], {"axis": 1.0}, TypeError, "axis must be an int"),
        ([(3,)], {"pad_to_multiple_of": 0}, ValueError, "pad_to_multiple_of must be at least 1"),
    ],
)
def test_bad_input(shapes, options, error, message):
    with pytest.raises(error, match=message):
        bl.PadCollate(**options)(numbered(shapes))
