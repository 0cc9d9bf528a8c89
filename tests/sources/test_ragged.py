import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from batchline import Padded, Ragged
from batchline.torch import DataLoader
from tests.helpers import assert_same


@given(
    rows=st.lists(st.lists(st.integers(-2, 2), max_size=6), min_size=1, max_size=8),
    max_length=st.none() | st.integers(1, 7),
    side=st.sampled_from(["left", "right"]),
    pad_value=st.integers(-2, 2),
    data=st.data(),
)
def test_equals_pad_sequence(rows, max_length, side, pad_value, data):
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), min_size=1))
    kept = [torch.tensor(rows[index][:max_length], dtype=torch.int64) for index in indices]

    def padded(rows, value):  # torch 2.4 pads only on the right
        if side == "right":
            return pad_sequence(rows, True, value)
        return pad_sequence([row.flip(0) for row in rows], True, value).flip(1)

    expected = Padded(
        padded(kept, pad_value).numpy(),
        np.array([len(row) for row in kept]),
        padded([torch.ones_like(row) for row in kept], 0).bool().numpy(),
    )
    options = {"max_length": max_length, "side": side, "pad_value": pad_value}
    flat = np.array([step for row in rows for step in row], np.int8)
    offsets = np.cumsum([0, *map(len, rows)])
    for ragged in Ragged(rows, **options), Ragged.from_flat(flat, offsets, dtype=int, **options):
        view = pickle.loads(pickle.dumps(ragged.select(indices)))
        assert_same(ragged.take(indices), expected)
        assert_same(view.take(np.arange(len(view))), expected)
        assert_same(view.lengths, expected.lengths)
        assert_same(list(view), [row.numpy() for row in kept])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_in_tensors_out(dtype):
    rows = [torch.arange(n * 3).reshape(n, 3).to(dtype) for n in (2, 0, 3)]
    ragged = Ragged(rows, pad_value=1)
    values, lengths, mask = ragged.take([0, 1, 2])
    assert_same(values, pad_sequence(rows, True, 1))
    assert_same(lengths, torch.tensor([2, 0, 3]))
    assert_same(mask, torch.arange(3) < lengths[:, None])
    assert_same(ragged[2], rows[2])


@pytest.mark.parametrize(
    ("rows", "dtype", "expected"),
    [
        ([[1], []], None, np.int64),
        ([[1], [0.5]], None, np.float64),
        ([[True]], None, np.bool_),
        ([[], [-(2**63), True], (np.int8(3),)], None, np.int64),
        ([np.ones(1, np.int16), np.array([]), []], None, np.int16),
        ([[1.0]], np.uint8, np.uint8),
        ([[0.1]], "float32", np.float32),
        ([[0.1]], torch.bfloat16, torch.bfloat16),
        ([torch.ones(1)], np.int32, torch.int32),
        ([[], []], None, np.int64),
        ([np.empty((0, 2), np.float32)], None, np.float32),
    ],
)
def test_dtypes(rows, dtype, expected):
    assert Ragged(iter(rows), dtype=dtype).take([0]).values.dtype == expected


@pytest.mark.parametrize(
    ("stored", "dtype", "pad_value"),
    [
        ("u2", "i8", -100),
        ("u2", "i4", -100),
        ("u1", "f4", np.nan),
        ("f4", "f8", 0.1),
        (">i2", "i2", 3),
    ],
)
def test_from_flat_widens_without_copying_and_pads_in_the_wider_dtype(stored, dtype, pad_value):
    flat = np.zeros(3, stored)
    ragged = Ragged.from_flat(flat, [0, 1, 3], dtype=dtype, pad_value=pad_value)
    flat[:] = 1, 2, 3
    assert_same(ragged.take([0, 1]).values, np.array([[1, pad_value], [2, 3]], dtype))
    (joined,) = DataLoader(torch.utils.data.ConcatDataset([ragged, ragged]), batch_size=4)
    assert_same(joined.values.numpy(), np.array([[1, pad_value], [2, 3]] * 2, dtype))


def test_empty_data():
    assert len(Ragged([])) == len(Ragged.from_flat(np.empty(0), [0])) == 0
    assert Ragged([]).take([]).values.shape == (0, 0)
    batch = Ragged([[], np.ones((2, 3))]).take([0, 0])
    assert (batch.values.shape, batch.mask.shape) == ((2, 0, 3), (2, 0))


def test_neither_the_input_nor_a_batch_aliases_the_data():
    row = np.ones(3)
    ragged = Ragged([row])
    row[:] = ragged.take([0]).values[:] = ragged[0][:] = ragged.lengths[:] = 0
    assert ragged[0].tolist() == [1, 1, 1]


def test_a_view_of_a_subclass_sees_the_original_row_numbers():
    class Numbered(Ragged):
        def take(self, indices):
            return super().take(indices), indices

    view = Numbered([[1], [2, 2], [3]]).select([1])
    assert view.take([0])[1].tolist() == [1]
    assert view.lengths.tolist() == [2]


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([[], np.ones((2, 3)), np.ones((2, 4))], {}, ValueError, r"row 2 .*\(2, 4\).*row 1"),
        ([torch.ones(2, 3), torch.ones(2)], {}, ValueError, r"row 1 has shape \(2,\)"),
        ([[[1, 2]], [[1, 2, 3]]], {}, ValueError, r"row 1 has shape \(1, 3\)"),
        ([[[1]], [[1], [1, 2]]], {}, ValueError, "steps of row 1 differ"),
        ([torch.ones(1), torch.tensor(2)], {}, TypeError, "row 1 is not a sequence"),
        ([[1], 2], {}, TypeError, "row 1 is not a sequence"),
        ([[1], torch.tensor(2)], {}, TypeError, "row 1 is not a sequence"),
        ([[1], ["word"]], {}, TypeError, "row 1 .*Vocabulary"),
        ([[1], [None]], {}, TypeError, "row 1"),
        ([[1], [2**64]], {}, TypeError, "row 1"),
        ([[-1], [2**63]], {}, TypeError, f"row 1 holds {2**63}"),
        ([[0.5], [2**53 + 1]], {}, TypeError, f"row 1 holds {2**53 + 1}"),
        ([np.ones(1), np.ma.masked_equal([1], 1)], {}, TypeError, "(?s)mask.*sequence 1"),
        ([np.ones(1, "m8[s]")], {}, TypeError, "row 0 is timedelta64"),
        ([torch.ones(1, requires_grad=True)], {}, TypeError, "detach"),
        ([[1], [], [300]], {"dtype": np.uint8}, ValueError, "row 2 holds 300"),
        ([[1], [1.5]], {"dtype": int}, ValueError, "row 1 holds 1.5"),
        ([[1], [np.nan]], {"dtype": int}, ValueError, "row 1 holds nan"),
        ([[1], [300]], {"dtype": torch.int8}, ValueError, "row 1 holds 300"),
        ([[np.inf], [1e6]], {"dtype": np.float16}, ValueError, "row 1 holds 1000000"),
        ([[np.inf], [1e6]], {"dtype": torch.half}, ValueError, "row 1 holds 1000000"),
        ([[1]], {"side": "both"}, ValueError, "side"),
        ([[1]], {"max_length": 0}, ValueError, "max_length"),
        ([[1]], {"max_length": 2.0}, TypeError, "max_length"),
        ([[1]], {"pad_value": 0.5}, ValueError, "pad_value=0.5 cannot be held by int64"),
        ([[1]], {"pad_value": -1, "dtype": "u1"}, ValueError, "pad_value=-1 .* uint8"),
    ],
)
def test_bad_input(rows, options, error, message):
    with pytest.raises(error, match=message):
        Ragged(rows, **options)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 3, 2], "row 1 has bad offsets: 3 to 2"),
        ([0, 2, 5], "row 1 has bad offsets: 2 to 5, in 4 values"),
        ([-1, 2], "row 0 has bad offsets"),
        (np.array([0, 2**64 - 1], np.uint64), "row 0 has bad offsets"),
        ([], "flat array of integers"),
        ([0.0, 1.0], "flat array of integers"),
        ([[0, 1]], "flat array of integers"),
    ],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(ValueError, match=message):
        Ragged.from_flat(np.arange(4), offsets)


def test_padded():
    batch = Ragged([torch.tensor([0, 1]), torch.tensor([0])]).take([0, 1])
    assert batch.padding_mask.tolist() == [[False, False], [False, True]]
    assert [part.device.type for part in batch.to("meta")] == ["meta", "cpu", "meta"]
    with pytest.raises(TypeError, match="needs tensors"):
        Ragged([[1]]).take([0]).to("cpu")
