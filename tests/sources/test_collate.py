from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays

from batchline.sources.collate import collate_arrays
from tests.helpers import assert_same


class Pair(NamedTuple):
    x: Any
    y: Any


@dataclass(frozen=True)
class Record:
    x: Any
    name: Any


@given(
    arrays.arrays(
        arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes(),
        arrays.array_shapes(),
    )
)
def test_stacking_the_rows_of_an_array_gives_a_native_copy_of_it(data):
    batch = collate_arrays(list(data))
    assert_same(batch, data.astype(data.dtype.newbyteorder("=")))
    assert batch.flags.writeable and not np.shares_memory(batch, data)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([1, 2], np.array([1, 2])),
        ([True, False], np.array([True, False])),
        ([1, 2.5], np.array([1.0, 2.5])),
        ([2**63, 2**64 - 1], np.array([2**63, 2**64 - 1], np.uint64)),
        ([[1, 2, 3], [4, 5, 6]], np.array([[1, 2, 3], [4, 5, 6]])),
        ([[(1, 2)], [(3, 4)]], np.array([[[1, 2]], [[3, 4]]])),
        ([[], []], np.empty((2, 0))),
        ([torch.ones(2), torch.zeros(2)], np.array([[1, 1], [0, 0]], np.float32)),
        ([torch.ones((), requires_grad=True)], np.ones(1, np.float32)),
        ([np.datetime64("2020-01-01")], np.array(["2020-01-01"], "M8[D]")),
        (["a", "b\0"], ["a", "b\0"]),
        ([b"a", b""], [b"a", b""]),
        ([[], ["a", "b"], ["c"]], [[], ["a", "b"], ["c"]]),
        ([np.array(["a", "b"])], [["a", "b"]]),
        ([(1, "a"), (2, "b")], (np.array([1, 2]), ["a", "b"])),
        ([[np.ones(2), 0], [np.ones(2), 1]], [np.ones((2, 2)), np.array([0, 1])]),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
        ([OrderedDict(a=Pair(1, "y"))], OrderedDict(a=Pair(np.array([1]), ["y"]))),
    ],
)
def test_what_samples_become(samples, expected):
    assert_same(collate_arrays(samples), expected)


def test_dataclasses_are_kept_and_the_samples_left_alone():
    samples = [Record(1, "a"), Record(2, "b")]
    batch = collate_arrays(samples)
    assert type(batch) is Record
    assert_same(vars(batch), {"x": np.array([1, 2]), "name": ["a", "b"]})
    assert samples[0] == Record(1, "a")


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([None, None], TypeError, "row 0 .* None"),
        ([1, None], TypeError, "row 1 .* None"),
        ([np.ones(2), None], TypeError, "row 1 .* None"),
        (["a", None], TypeError, "row 1 .* None"),
        ([{"a": 1}, None], TypeError, "row 1 .* None"),
        ([1, "a"], TypeError, "row 1 .* 'a'"),
        (["a", 1], TypeError, "row 1 .* 1"),
        ([object()], TypeError, "row 0 .* collate_fn"),
        ([1, 2**70], TypeError, f"row 1 .* {2**70}"),
        ([-1, 2**63], TypeError, f"row 1 .* {2**63}"),
        ([0.5, 2**53 + 1], TypeError, f"row 1 .* {2**53 + 1}"),
        ([np.ones(1), np.array([2**53 + 1])], TypeError, f"row 1 .* {2**53 + 1}"),
        ([np.ma.masked_equal([1, 2], 2)], TypeError, "mask"),
        ([torch.ones(1, dtype=torch.bfloat16)], TypeError, r"\.float\(\)"),
        ([np.ones(2), np.ones(3)], ValueError, r"row 1 .* \(3,\).* \(2,\).*PadCollate"),
        ([np.ones(1), 1.0], ValueError, r"row 1 .* \(\)"),
        ([[1], [1, 2]], ValueError, "row 1 .*PadCollate"),
        ([[[1], [1, 2]]], ValueError, "row 0 .* tuple"),
        ([(1, 2), (1, 2, 3)], ValueError, "row 1 .* 3 items"),
        ([{"a": 1, "b": 2}, {"a": 1}], KeyError, "row 1"),
        ([{"a": 1}, {"a": 1, "b": 2}], KeyError, "row 1 .*'b'"),
        ([{0: 1}, (1,)], TypeError, "same structure"),
    ],
)
def test_what_cannot_be_collated(samples, error, message):
    with pytest.raises(error, match=message):
        collate_arrays(samples)
