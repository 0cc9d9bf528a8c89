import pickle

import numpy as np
import pytest
import torch

from batchline import Ragged, Table
from batchline.sources.buffer import Buffer, encode_item
from tests.helpers import assert_same


@pytest.mark.parametrize(
    ("stored", "dtype", "delivered"),
    [
        ("u2", None, "u2"),
        ("u2", "i8", "i8"),
        (">u2", "i8", "i8"),
        (">f4", None, "f4"),
        ("i1", "f4", "f4"),
    ],
)
def test_chunks_are_delivered_in_the_wanted_native_dtype(stored, dtype, delivered):
    data = np.arange(12).reshape(6, 2).astype(stored)
    buffer = Buffer([data[:2], data[2:2], data[2:]], dtype)
    for copy in buffer, pickle.loads(pickle.dumps(buffer)):
        assert (len(copy), copy.row_shape) == (6, (2,))
        assert_same(copy.finish(copy.store.take([5, 1])), data[[5, 1]].astype(delivered))


def test_a_tensor_may_move_to_shared_memory():
    """That frees the memory that NumPy views of the tensor point at."""
    tensor, offsets = torch.zeros(1000), torch.tensor([0, 2, 3])
    table = Table({"tensor": tensor[1::2], "array": tensor.numpy()[::-2]})
    ragged, buffer = Ragged.from_flat(tensor, offsets), Buffer([tensor[1:], tensor])
    offsets.share_memory_()
    tensor.share_memory_().copy_(torch.arange(1000))
    for copy in table, pickle.loads(pickle.dumps(table)):
        assert [column.tolist() for column in copy.take([0, 1]).values()] == [[1, 3], [999, 997]]
    assert ragged.take([0, 1]).values.tolist() == [[0, 1], [2, 0]]
    assert buffer.store.windows([998], 3).tolist() == [[999, 0, 1]]
    assert Buffer(buffer.chunks).store.take([0, -1]).tolist() == [1, 999]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(255, "u1"), (-1.0, "i2"), (1, "?"), (0.1, "f2"), (np.nan, "g"), (-np.inf, "f4"), (1j, "c8"),
     (2**63 - 1, "i8"), (np.int8(3), ">i4"), (torch.tensor(2), "f4")],
)  # fmt: skip
def test_values_that_a_dtype_holds(value, dtype):
    held = np.frombuffer(Buffer([np.empty(0, dtype)]).encode("pad_value", value), dtype)
    np.testing.assert_array_equal(held, np.array([value], dtype))


def test_values_are_encoded_in_dtypes_that_numpy_lacks():
    assert Buffer([torch.empty(0, dtype=torch.bfloat16)]).encode("pad_value", 1.5) == b"\xc0\x3f"


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(
    ("value", "name"),
    [(256, "uint8"), (-1, "uint8"), (0.5, "int64"), (np.nan, "int32"), (2**63, "int64"),
     (1e6, "float16"), (10**400, "float64"), (1j, "float32"), (None, "float32"), ("1", "float32"),
     ([0], "int64"), (2, "bool")],
    ids=lambda value: str(value)[:8],
)  # fmt: skip
def test_values_that_a_dtype_cannot_hold(library, value, name):
    dtype = np.dtype(name) if library is np else getattr(torch, name)
    with pytest.raises(ValueError, match=f"pad_value=.* cannot be held by .*{name}"):
        encode_item("pad_value", value, dtype)
