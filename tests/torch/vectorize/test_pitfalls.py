"""Methods that look like gathers and are not, and batches that are unlike the first sample."""

import collections
import random

import numpy as np
import pandas as pd
import pytest
import torch

from batchline.torch.vectorize import Declined, vectorize
from tests.torch.vectorize.checks import check, dataset, define, trusted

X = np.random.default_rng(0).normal(size=(20, 4))
T = torch.tensor(X, dtype=torch.float32)
FRAME = pd.DataFrame({"a": X[:, 0], "n": np.arange(20)})


class Doubling(list):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("body", "store", "reason"),
    [
        ("return torch.LongTensor(3)", X, "size"),
        ("return torch.LongTensor(self.x[i])", [3] * 20, "size"),
        ("return torch.Tensor(self.x[i])", np.full(20, 3), "size"),
        ("return self.x[i].sum()", T, r"\.sum\(\)"),
        ("return self.x[i] / max(self.x[i])", X, "constants only"),
        ("return self.x[i] ** 2.5", T, "constants only"),
        ("return 3 / self.x[i]", T, "two roundings"),
        ("return self.x[i] % 0.3", T, "on floats"),
        ("return self.x[i] * 0.1", T.half(), "float16"),
        ("return torch.from_numpy(self.x[i]).half()", X, "float16"),
        ("return self.x[i].view(torch.int32)", T, "not a size or an axis"),
        ("return self.x[i].to('cuda')", T, "another device"),
        ("return torch.tensor(self.x[i], requires_grad=True)", X, "gradient"),
        ("return bool([self.x[i, 0]])", X, "list"),
        ("return self.x[i] if i % 2 else -self.x[i]", X, "branches on a value"),
        ("return self.x[i] if self.x[0, 0] > 0 else 0", X, "branches on a value"),
        ("return self.x[: i + 1]", X, "a start and a stop"),
        ("return self.x[i : 2 * i + 1]", X, "length may differ"),
        ("return self.x[i : i + 30]", X, "runs off the end"),
        ("return self.x[i][self.x[i] > 0]", X, "indexed by a value"),
        ("return self.x[np.array([i, i]), [0, 1]]", X, "pairs an array with a list"),
        ("return self.x[np.array([i + 1], 'uint8')]", T[:1], "mask"),
        ("return self.x[i], None", X, "returns an object of type NoneType"),
        ("return self.x[i]", Doubling(range(20)), "not a method written in Python|Doubling"),
        ("return self.x[i]", collections.defaultdict(int), "defaultdict"),
        ("return self.x[i]", np.ma.masked_less(X, 0), "not known to be pure"),
        ("return self.x[i]", T.as_subclass(Subclass), "Subclass"),
        ("return self.x[i]", T.clone().requires_grad_(), "gradient"),
        ("return self.x[i]", T.to_sparse(), "sparse"),
        ("return self.x[i]", T.bfloat16(), "bfloat16"),
        ("return self.x[i]", X.astype(">f8"), "dtype"),
        ("return self.x[i]", [], "first sample raises IndexError"),
        ("return self.x[i]", FRAME.a[::-1], "by label"),
        ("return self.x.loc[i, 'a']", FRAME[1:], "by label"),
        ("return self.x.loc[i : i + 2].values", FRAME, "by label"),
        ("return self.x.iloc[i]", FRAME, "Series"),
        ("return self.x.iloc[i]['a']", FRAME.astype({"n": "Int64"}), "NaN into NA"),
        ("return self.x.iloc[i].astype('Float64').to_numpy()", FRAME, "converted to Float64"),
        ("return self.x[i].float() / 255", torch.zeros(2, 3, 224, 224).byte(), "faster sample by"),
        ("return self.x[i]", [torch.zeros(3, 224, 224)], "faster sample by"),
        ("return self[i]", X, "nest too deeply"),
        ("for _ in range(10**9): pass", X, "too many steps"),
        ("global count\ncount = i\nreturn i", X, "global count"),
        ("return self.x[i]\nyield", X, "generator"),
        ("if self.x is None: np = 0\nreturn np.array(i)", X, "before it is assigned"),
        ("try: return self.x[i]\nexcept IndexError: return 0", X, "try:"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_declined(body, store, reason):
    with pytest.raises(Declined, match=reason):
        vectorize(dataset(body, x=store))


def test_a_memory_map_is_a_store(tmp_path):
    np.save(tmp_path / "x.npy", X)
    body = "return torch.from_numpy(self.x[i : i + 2].astype(np.float32))"
    data = dataset(body, x=np.load(tmp_path / "x.npy", mmap_mode="r"))
    check(trusted(data), data, [9, 2, 18])


def test_a_tokenizers_output_is_a_dict_of_columns():
    from transformers import BatchEncoding

    encoding = BatchEncoding({"input_ids": np.arange(60).reshape(20, 3).tolist(), "mask": T > 0})
    data = dataset("return {k: torch.as_tensor(v[i]) for k, v in self.x.items()}", x=encoding)
    check(trusted(data), data, [9, 2, 18])


def test_the_refusal_names_the_line_inside_a_helper():
    scope = define("def noisy(x):\n    y = x\n    return y + random.random()", random=random)
    with pytest.raises(Declined, match=r"calls random.*<cell \d+>, line 3\)"):
        vectorize(dataset("return self.noisy(self.x[i])", x=X, noisy=scope["noisy"]))


@pytest.mark.parametrize("name", ["float", "torch"])
def test_shadowed_names_mean_what_they_are_bound_to(name):
    data = dataset("return torch.tensor(float(self.x[i]))", x=[1.5] * 20)
    fakes = define("class Fake:\n    def tensor(self, x): return x * 2")
    type(data).__getitem__.__globals__[name] = {"float": int, "torch": fakes["Fake"]()}[name]
    check(trusted(data), data, [1, 2])


def test_dtypes_are_inferred_as_torch_infers_them():
    body = """
        cells = self.floats[i], self.x[i, 0], self.frame.iloc[i]["n"], self.frame.iloc[i, 1]
        return cells, [torch.tensor(cell) for cell in cells]
    """
    data = dataset(body, floats=X[:, 0].tolist(), x=X, frame=FRAME)
    take = trusted(data)
    check(take, data, [5, 1])
    assert take(np.array([1]))[1][0].dtype == torch.float32


def test_nested_lists_pick_from_one_axis():
    data = dataset("return self.x[i, [[0, 1], [1, 0]]]", x=T.view(20, 2, 2))
    check(trusted(data), data, [5, 1])


def test_len_gives_a_python_int():
    data = dataset("return self.x[i] * len(self)", x=T.numpy(), n=np.int64(20))
    type(data).__len__ = define("def length(self): return self.n")["length"]
    check(trusted(data), data, [5, 1])


def test_negative_indices_count_from_the_end():
    body = "return self.x[i], self.t[i - 1], self.lists[i], self.frame.iloc[i, 0], i"
    data = dataset(body, x=X, t=T, lists=list(range(20)), frame=FRAME)
    check(trusted(data), data, [-1, 0, -19])


@pytest.mark.parametrize(
    ("body", "store", "indices"),
    [
        ("return self.x[i]", X, [1, 20]),
        ("return self.x[i]", X, []),
        ("unused = self.x[i]\nreturn i", X, [20]),
        ("unused = self.x.iloc[i]\nreturn i", FRAME, [20]),
        ("return self.x[i : i + 4]", X, [18, 18]),
        ("return self.x[i : i + 4]", X, [-2]),
        ("return self.x[:, i : i + 2]", X, [-1]),
        ("return self.x[i * 4]", X, [2**62]),
        ("return self.x['a'][i]", FRAME, [-1]),
        ("return self.x[i]", [np.zeros(2), np.zeros(3)], [0, 1]),
        ("return self.x[i]", [np.zeros(2), np.zeros(2, np.float32)], [1]),
        ("return self.x[i]", [np.zeros(2), np.zeros(2)[::-1]], [1]),
        ("return self.x[i]", [torch.zeros(2), torch.zeros(3)], [1]),
        ("return self.x[i].view(-1)", [T[:4], T[:4].T], [1]),
        ("return torch.from_numpy(self.x[i]).view(-1)", [X[:4], X[:4].T], [1]),
        ("unused = self.x[i] * i\nreturn torch.tensor(self.x[i]).int()", [1, 2**40], [1]),
        ("return torch.tensor(self.x[i])", [[1, 2], [3], [4, 5, 6]], [1, 2]),
        ("return torch.tensor(self.x[i])", [[1, 2], [3, 4.5]], [1]),
        ("return self.x[i]", [1, 2.5, True], [0, 1]),
        ("return self.x[i]", [1, 2.5, True], [2]),
        ("return torch.tensor(self.x[i] / 3)", [1, np.int64(1)], [1]),
        ("return self.x[i]", [{"a": 1}, {"a": 1, "b": 2}], [1]),
        ("return self.x[i] * self.x[i]", [1, 2**40], [1]),
        ("return 1.0 / self.x[i]", [1.0, 0.0], [1]),
        ("return self.x[i].long()", torch.tensor([1.0, torch.nan]), [1]),
        ("return torch.tensor(self.x[i], dtype=torch.uint8)", [1, 300], [1]),
        ("assert self.x[i] > 0\nreturn i", [1, 0], [0, 1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_irregular_batch_is_left_to_torch_and_the_next_is_not(body, store, indices):
    data = dataset(body, x=store)
    take = trusted(data)
    with pytest.raises(Exception) as raised:
        take(np.array(indices, np.int64))
    assert not isinstance(raised.value, Declined)
    check(take, data, [0, 0])


@pytest.mark.parametrize(
    "thing", [None, 3, [1, 2], {0: 1}, X, T, object(), range(3)], ids=lambda x: type(x).__name__
)
def test_anything_else_is_declined_too(thing):
    with pytest.raises(Declined):
        vectorize(thing)
