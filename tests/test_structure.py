from collections import OrderedDict
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import pytest
import torch

from batchline.structure import Padded, leaves, map_leaves, to_tensors
from tests.helpers import assert_same


@dataclass(frozen=True)
class Record:
    value: Any


def nest(a, b, c):
    return OrderedDict(x=[Padded(a, b, c)], y=(Record(a), {"z": b}))


def test_leaves_are_found_and_replaced_in_any_container():
    batch = nest(1, 2, 3)
    assert list(leaves(batch)) == [1, 2, 3, 1, 2]
    assert list(leaves(batch, Padded)) == [Padded(1, 2, 3), 1, 2]
    assert_same(map_leaves(str, batch), nest("1", "2", "3"))
    assert_same(map_leaves(str, MappingProxyType({"a": 1})), {"a": "1"})
    assert map_leaves(len, {"text": ["a", None]}) == {"text": 2}
    assert batch == nest(1, 2, 3)


def test_tensors_share_the_memory_of_their_arrays():
    array = np.zeros(2)
    for tensor in leaves(to_tensors(nest(array, array, array))):
        assert tensor.data_ptr() == array.ctypes.data


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (np.array([1, 2], "M8[s]"), torch.tensor([1, 2])),
        (np.array([1, 2], ">i8"), torch.tensor([1, 2])),
        (np.array([2, 1])[::-1], torch.tensor([1, 2])),
        (np.array(["a", "b"]), ["a", "b"]),
        ([None, "a"], [None, "a"]),
    ],
)
def test_what_torch_cannot_share(batch, expected):
    assert_same(to_tensors(batch), expected)


def test_a_dtype_that_torch_lacks_is_an_error():
    with pytest.raises(TypeError, match="torch has no dtype"):
        to_tensors(np.zeros(2, "i4,f4"))
