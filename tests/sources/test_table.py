import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import Padded, Ragged, Table
from batchline.sources.base import Work
from batchline.structure import leaves
from batchline.torch import DataLoader
from tests.helpers import assert_same, check_resume


class Pair(NamedTuple):
    x: Any
    y: Any


class Foreign:
    """Behaves towards NumPy as JAX's and Paddle's arrays do."""

    def __init__(self, array, dtype=None):
        self.array, self.dtype = array, dtype or array.dtype

    def __array__(self, dtype=None, copy=None):
        return self.array


def mixed():
    return Table(
        {
            "x": np.arange(12.0).reshape(6, 2),
            "t": torch.arange(6),
            "name": list("abcdef"),
            "tokens": Ragged([[n] * n for n in range(6)]),
        }
    )


def test_a_batch_and_a_row_have_the_structure_of_the_columns():
    table = Table(({"a": [1, 2, 3], "b": ("x", "y", "z")}, Pair(np.eye(3), Ragged([[1], [], [2]]))))
    tokens = Padded(np.array([[2], [0]]), np.array([1, 0]), np.array([[True], [False]]))
    assert_same(
        table.take([2, 1]),
        ({"a": np.array([3, 2]), "b": ["z", "y"]}, Pair(np.eye(3)[[2, 1]], tokens)),
    )
    assert_same(table[-1], ({"a": np.int64(3), "b": "z"}, Pair(np.eye(3)[2], np.array([2]))))
    assert (len(table), len(list(table)), table.column_names) == (3, 3, [0, 1])


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.bfloat16, torch.half, torch.uint16, torch.cfloat, torch.float8_e4m3fn],
)
def test_tensors_of_any_dtype_and_stride(dtype):
    data = torch.arange(24).reshape(4, 6).to(dtype).T
    table = Table({"x": data})
    for copy in table, pickle.loads(pickle.dumps(table)):
        assert_same(copy.take([5, 0, 5])["x"], torch.stack([data[5], data[0], data[5]]))
        assert_same(copy[2]["x"], data[2])


def test_gradients_reach_a_column():
    weights = torch.ones(3, 2, requires_grad=True)
    Table({"w": weights}).take([2, -1, 0])["w"].sum().backward()
    assert weights.grad.tolist() == [[1, 1], [0, 0], [2, 2]]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors_stay_sparse(convert):
    table = Table({"x": convert(torch.eye(4))})
    batch = table.take([3, 1])["x"]
    assert batch.is_sparse
    assert_same(batch.to_dense(), torch.eye(4)[[3, 1]])
    assert_same(table[2]["x"].to_dense(), torch.eye(4)[2])


def test_a_lazy_conjugate_is_honoured():
    assert Table({"x": torch.tensor([1j, 2j]).conj()}).take([1])["x"].tolist() == [-2j]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_tensors_on_a_gpu_are_gathered_there():
    data = torch.arange(6, device="cuda")
    assert_same(Table({"x": data}).take([4, -1])["x"], data[[4, 5]])
    with pytest.raises(IndexError, match="row 6"):
        Table({"x": data}).take([6])


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([True, False], np.array([False, True])),
        ([1, 2**63 - 1], np.array([2**63 - 1, 1])),
        ([2**63, 2**64 - 1], np.array([2**64 - 1, 2**63], np.uint64)),
        ([1, 2.5], np.array([2.5, 1])),
        ([1e300, 2**53], np.array([2.0**53, 1e300])),
        (range(2), np.array([1, 0])),
        ((np.True_, np.False_), np.array([False, True])),
        ([[1, 2], [3, 4]], np.array([[3, 4], [1, 2]])),
        ([torch.ones(1), torch.zeros(1)], torch.tensor([[0.0], [1.0]])),
        (np.array([1, 2], object), np.array([2, 1])),
        (np.array([1, 2], ">i2"), np.array([2, 1], np.int16)),
        (np.array([1, 2], "M8[D]"), np.array([2, 1], "M8[D]")),
        ((Path("a"), Path("b")), ["b", "a"]),
        (pd.Series([1, 2], index=[1, 0], dtype="int16"), np.array([2, 1], np.int16)),
        (pd.Series([1, 2**62 + 1], dtype="Int64"), np.array([2**62 + 1, 1])),
        (pd.Series([1, None], dtype="Float32"), np.array([np.nan, 1], np.float32)),
        (pd.Series(["a", None]), [None, "a"]),
        (pd.Series(["a", None], dtype="string"), [None, "a"]),
        (pd.Series(["a", "b"], dtype="category"), ["b", "a"]),
        (pl.Series([1, 2]), np.array([2, 1])),
        (pa.array(["a", None]), [None, "a"]),
        ([["a", "b"], ["c", "d"]], [["c", "d"], ["a", "b"]]),
        ([[], ["a"]], [["a"], []]),
        ([None, [{"role": "user"}]], [[{"role": "user"}], None]),
        ([{"a": 1}, {"b": [2]}], [{"b": [2]}, {"a": 1}]),
        ([None, None], [None, None]),
        (pd.Series([["a"], ["b", "c"]]), [["b", "c"], ["a"]]),
        (pa.array([["a"], ["b", "c"]]), [["b", "c"], ["a"]]),
        (Foreign(np.array([1, 2], np.float32)), np.array([2, 1], np.float32)),
    ],
)
def test_what_a_column_may_be(column, expected):
    assert_same(Table({"x": column}).take([1, 0])["x"], expected)


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        ([1, 2, 3], ValueError, "has 3 rows, but column 'good' has 2"),
        ([[1], [1, 2]], ValueError, r"row 1 has shape \(2,\), but row 0 has \(1,\).*Ragged"),
        ([torch.ones(1, 2), torch.ones(1, 3)], ValueError, r"row 1 has shape \(1, 3\)"),
        ([[[1], [1]], [[1], [1, 2]]], ValueError, "row 1 differ in shape"),
        ([1.5, None], TypeError, "row 1 holds None"),
        ([1, "2"], TypeError, "row 0 holds 1, among rows of str"),
        ([[1], ["2"]], TypeError, r"row 1 holds \['2'\]"),
        ([1, {}], TypeError, "row 1 holds {}"),
        ([1, 2**64], TypeError, f"row 1 holds {2**64}"),
        ([-1, 2**63], TypeError, f"row 1 holds {2**63}"),
        ([np.int64(1), np.uint64(2)], TypeError, "row 1 holds 2"),
        ([0.5, 2**53 + 1], TypeError, f"row 1 holds {2**53 + 1}"),
        ([torch.tensor(0.5), torch.tensor(2**24 + 1)], TypeError, f"row 1 holds {2**24 + 1}"),
        (pd.Series([1, None], dtype="Int64"), ValueError, "row 1 is missing"),
        (pl.Series([1, None]), ValueError, "row 1 is missing"),
        (pa.array([1, None]), ValueError, "row 1 is missing"),
        (Foreign(np.zeros(2, np.uint16), "paddle.bfloat16"), TypeError, "bfloat16"),
        (np.ma.masked_equal([1, 2], 2), TypeError, "mask"),
        (torch.nested.nested_tensor([[1], [1, 2]], layout=torch.jagged), TypeError, "Ragged"),
        ("ab", TypeError, "no rows"),
        (torch.tensor(1), TypeError, "no rows"),
        ({1, 2}, TypeError, "expected an array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_column_is_named_with_its_row(column, error, message):
    with pytest.raises(error, match=f"column 'bad'.*{message}"):
        Table({"good": [0, 1], "bad": column})


@pytest.mark.parametrize(
    "column", [[1, 2], ["a", "b"], Ragged([[1], []]), torch.ones(2, requires_grad=True)]
)
@pytest.mark.parametrize("row", [2, -3])
def test_an_index_out_of_range_names_column_and_row(column, row):
    table = Table({"x": column})
    for read in lambda: table.take([0, row]), lambda: table[row]:
        with pytest.raises(IndexError, match=f"(?s)row {row} is out of range for 2 .*column 'x'"):
            read()


def test_misuse():
    with pytest.raises(TypeError, match="from_arrow"):
        Table(pd.DataFrame({"x": [1]}))
    with pytest.raises(ValueError, match="at least one column"):
        Table({})
    with pytest.raises(KeyError, match=r"no column 'y'.*'tokens'"):
        mixed().drop("y")
    with pytest.raises(TypeError, match="select"):
        mixed()[:2]
    with pytest.raises(TypeError, match="no names"):
        Table(([1], [2])).with_columns({"x": [3]})
    with pytest.raises(IndexError, match="row 2 is out of range for 2 rows"):
        mixed().select([0, 1]).take([2])


def test_empty_tables_and_batches():
    table = Table({"x": np.empty((0, 3), np.float32), "y": [], "tokens": Ragged([])})
    assert (len(table), list(table)) == (0, [])
    assert table.take([])["x"].shape == (0, 3)
    assert [len(part) for part in table.split([0.5, 0.5])] == [0, 0]
    assert mixed().select([]).take([])["name"] == []
    assert Table({"x": np.empty((2, 0))}).take([1])["x"].shape == (1, 0)


@given(st.lists(st.integers(-6, 5), min_size=1), st.data())
def test_views_of_views(outer, data):
    inner = data.draw(st.lists(st.integers(0, len(outer) - 1)))
    rows = np.arange(6)[outer][inner]
    view = mixed().select(outer).select(inner)
    for copy in view, pickle.loads(pickle.dumps(view)):
        assert_same(copy.take(np.arange(len(rows))), mixed().take(rows))
        assert_same(list(copy), [mixed()[row] for row in rows])
        assert_same(copy["tokens"].lengths, rows)
        assert copy["name"].tolist() == ["abcdef"[row] for row in rows]


def test_a_loader_over_a_view_resumes():
    view = mixed().select([5, 0, 3, 1, 2])
    assert len(check_resume(lambda: DataLoader(view, batch_size=2, shuffle=True, seed=0))) == 6


def test_adding_and_dropping_columns_of_a_view():
    view = mixed().select([4, 1])
    table = view.with_columns({"t": [7, 8], "new": view["name"]}).drop("x", "tokens")
    assert_same(table.take([1]), {"t": np.array([8]), "name": ["b"], "new": ["b"]})
    assert "x" in view and "x" not in table
    assert table._work() is Work.GATHER
    assert repr(table) == "<Table of 2 rows, columns ['t', 'name', 'new']>"


def test_a_view_of_a_subclass_keeps_its_own_data_aligned():
    class Weighted(Table):
        def take(self, indices):
            return {**super().take(indices), "weight": np.array([10, 20, 30])[indices]}

    view = Weighted({"x": [1, 2, 3]}).select([2, 1])
    assert_same(view.take([0]), {"x": np.array([3]), "weight": np.array([30])})
    assert view["x"].tolist() == [3, 2]
    assert view._work() is Work.USER


def test_arrays_are_used_in_place():
    array, tensor = np.zeros(3), torch.zeros(3)
    table = Table((array, tensor))
    array[1] = tensor[1] = 5
    assert [column.item() for column in table.take([1])] == [5, 5]


def test_a_tensor_that_is_given_new_data_is_followed():
    tensor = torch.zeros(3)
    table = Table({"x": tensor})
    for read in lambda: table.take([2])["x"], lambda: table[2]["x"]:
        tensor.data = tensor + 1
        assert read().item() == tensor[2].item()
    tensor.data = torch.zeros(4)
    with pytest.raises(ValueError, match=r"(?s)3 rows now has 4.*column 'x'"):
        table.take([0])


@pytest.mark.parametrize("read", [lambda table: table.take(range(6)), lambda table: table[3]])
def test_what_is_read_never_aliases_the_table(read):
    table = mixed()
    for leaf in leaves(read(table)):
        if not isinstance(leaf, str):
            leaf[...] = 1
    assert_same(table.take(range(6)), mixed().take(range(6)))
