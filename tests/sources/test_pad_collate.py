import pickle
from collections import UserDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from batchline import PadCollate, Padded, Ragged, Table
from batchline.numpy import DataLoader as NumpyLoader
from batchline.sources.collate import collate_arrays
from batchline.torch import DataLoader
from tests.helpers import assert_same, run_python

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class Example(NamedTuple):
    tokens: Any
    features: Any


@dataclass
class Record:
    tokens: Any
    features: Any


@given(
    lengths=st.lists(st.integers(0, 6), min_size=1, max_size=6),
    step=st.sampled_from([(), (3,), (2, 2)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int16, torch.bool]),
    grad=st.booleans(),
)
def test_equals_pad_sequence(lengths, step, dtype, grad):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(0, 3, (n, *step), generator=generator).to(dtype) for n in lengths]
    rows = [row.requires_grad_(grad and dtype.is_floating_point) for row in rows]
    sizes = torch.tensor(lengths)
    expected = Padded(
        pad_sequence(rows, batch_first=True, padding_value=1),
        sizes,
        torch.arange(max(lengths)) < sizes[:, None],
    )
    assert_same(PadCollate(pad_value=1)(rows), expected)


def test_pads_by_field_even_when_the_lengths_agree():
    sample = {"ids": [1, 2], "x": np.ones((2, 3), np.float32), "y": 1, "z": torch.tensor(2.0)}
    batch = PadCollate()([{**sample, "name": "a"}, {**sample, "name": "b"}])
    lengths, mask = torch.tensor([2, 2]), torch.ones(2, 2, dtype=bool)
    expected = {
        "ids": Padded(torch.tensor([[1, 2], [1, 2]]), lengths, mask),
        "x": Padded(torch.ones(2, 2, 3), lengths, mask),
        "y": torch.tensor([1, 1]),
        "z": torch.tensor([2.0, 2.0]),
        "name": ["a", "b"],
    }
    assert_same(batch, expected)


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda *items: items, [0]),
        (lambda *items: list(items), 0),
        (Example, ["tokens"]),
        (Example, [0]),
        (Record, "tokens"),
        (lambda tokens, features: UserDict(tokens=tokens, features=features), ["tokens"]),
    ],
)
def test_fields_chooses_what_is_padded(make, fields):
    samples = [make([1, 2], torch.ones(3)), make([3], torch.ones(3))]
    batch = PadCollate(fields=fields)(samples)
    assert type(batch) is type(samples[0])
    if isinstance(batch, Record | UserDict):
        batch = (vars(batch) if isinstance(batch, Record) else batch).values()
    tokens, features = batch
    assert tokens.values.tolist() == [[1, 2], [3, 0]]
    assert_same(features, torch.ones(2, 3))


def test_names_reach_into_nested_samples_but_positions_do_not():
    samples = [({"ids": (1,) * n, "box": np.ones(4)}, (np.ones(2), np.ones(n))) for n in (1, 2)]
    inputs, extra = PadCollate(fields=["ids", 1], pad_value={"ids": 7, 1: -1})(samples)
    assert inputs["ids"].values.tolist() == [[1, 7], [1, 1]]
    assert inputs["box"].shape == (2, 4)
    assert extra[0].lengths.tolist() == [2, 2]
    assert extra[1].values.tolist() == [[1, -1], [1, 1]]


def test_tokenizer_output_with_a_pad_value_by_field():
    samples = [
        {"ids": [], "labels": [], "spans": []},
        {"ids": [5, 0], "labels": [1, 2], "spans": [(0, 3), (4, 6)]},
    ]
    batch = PadCollate(pad_value={"labels": -100})(samples)
    assert_same(batch["ids"].values, torch.tensor([[0, 0], [5, 0]]))
    assert batch["ids"].mask.tolist() == [[False, False], [True, True]]
    assert batch["labels"].values.tolist() == [[-100, -100], [1, 2]]
    assert batch["spans"].values.shape == (2, 2, 2)
    assert_same(PadCollate()(samples[:1])["ids"].values, torch.empty(1, 0, dtype=torch.int64))


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_flow_through_the_padding(device):
    rows = [torch.ones(n, 2, device=device, requires_grad=True) for n in (1, 3)]
    values, lengths, mask = PadCollate(pad_value=-1)(rows)
    assert (values.device.type, mask.device.type, lengths.device.type) == (device, device, "cpu")
    assert values[0].tolist() == [[1, 1], [-1, -1], [-1, -1]]
    (values * torch.arange(6, device=device).reshape(2, 3, 1)).sum().backward()
    assert rows[0].grad.tolist() == [[0, 0]]
    assert rows[1].grad.tolist() == [[3, 3], [4, 4], [5, 5]]


def test_in_a_stock_loader_over_a_source():
    table = Table({"tokens": Ragged([[1, 2], [3], [4, 5, 6]]), "y": [0, 1, 2]})
    collate = pickle.loads(pickle.dumps(PadCollate(pad_value=9)))
    first, last = torch.utils.data.DataLoader(table, batch_size=2, collate_fn=collate)
    assert_same(first["tokens"].values, torch.tensor([[1, 2], [3, 9]]))
    assert_same(last["y"], torch.tensor([2]))


@pytest.mark.parametrize(("loader", "array"), [(DataLoader, torch.tensor), (NumpyLoader, np.array)])
@pytest.mark.parametrize("row", [list, np.array, torch.tensor])
def test_each_of_our_loaders_delivers_its_own_array_type(loader, array, row):
    (batch,) = loader([(row([1, 2]), 0), (row([3]), 1)], batch_size=2, collate_fn=PadCollate())
    tokens = Padded(array([[1, 2], [3, 0]]), array([2, 1]), array([[True, True], [True, False]]))
    assert_same(batch, (tokens, array([0, 1])))


def test_other_fields_go_to_the_given_default():
    batch = PadCollate(fields=[0])._collate([([1], [1, 2]), ([], [3, 4])], collate_arrays)
    assert_same(batch[0].values, np.array([[1], [0]]))
    assert_same(batch[1], np.array([[1, 2], [3, 4]]))


def test_gives_arrays_without_torch():
    code = """
        import sys, batchline
        tokens, labels = batchline.PadCollate()([([1, 2], 0), ([3], 1)])
        print(type(tokens.values).__name__, type(labels).__name__, "torch" in sys.modules)
    """
    assert run_python(code=code).stdout.split() == ["ndarray", "ndarray", "False"]


def test_the_batch_is_a_copy():
    row = torch.ones(3)
    PadCollate()([row]).values.zero_()
    assert row.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "values", "error", "message"),
    [
        ({"fields": ["z"]}, [[1]], ValueError, r"fields names 'z'.*\['x', 'y'\]"),
        ({"fields": ["y"]}, [[1]], ValueError, "fields names 'y'"),
        ({"pad_value": {"z": 1}}, [[1]], ValueError, "pad_value names 'z'"),
        ({"pad_value": -1}, [np.ones(1, np.uint8)], ValueError, "(?s)-1.*uint8.*'x'"),
        ({"pad_value": 1e9}, [torch.ones(1).half().requires_grad_()], ValueError, "float16"),
        ({}, [np.ones((1, 2)), np.ones((1, 3))], ValueError, r"(?s)row 1 .*\(1, 3\).*'x'"),
        ({}, [[1], None], TypeError, "(?s)row 1 .*None.*'x'"),
        ({}, [torch.ones(1), torch.tensor([2**24 + 1])], TypeError, "row 1 holds 16777217"),
    ],
)
def test_errors_name_the_field(options, values, error, message):
    with pytest.raises(error, match=message):
        PadCollate(**options)([{"x": value, "y": 0} for value in values])


def test_samples_must_agree_in_their_fields():
    with pytest.raises(KeyError, match="row 1"):
        PadCollate()([{"x": [1]}, {"x": [1], "y": 0}])
    with pytest.raises(ValueError, match="fields names 2"):
        PadCollate(fields=[2])([([1], 0)])
    with pytest.raises(ValueError, match="at least one"):
        PadCollate()([])
