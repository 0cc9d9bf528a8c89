"""Changes during an epoch, the check of the source, and the comparison of the first batch."""

import contextlib
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from batchline.torch.vectorize import Declined, rules, shapes, vectorize
from batchline.torch.vectorize.runtime import Irregular
from tests.torch.vectorize.checks import check, dataset, define, trusted

BODY = """
    x = self.t[i] if self.transform is None else self.transform(self.t[i])
    columns = {name: column[i] for name, column in self.columns.items()}
    cells = self.frame.iloc[i].values, self.frame["b"].iloc[i]
    return x, self.x[i : i + self.n] - self.mean, torch.tensor(self.floats[i]), columns, cells
"""
EDITS = [
    "d.x[3] = 7",
    "d.x = d.x[::-1] * 2",
    "d.x.shape = (40, 1)",
    "d.x.dtype = np.int64",
    "d.mean[0] = 5",
    "d.n = 3",
    "d.t.mul_(2)",
    "d.t = d.t.double()",
    "d.t.data = torch.ones(20, 20)",
    "d.t.t_()",
    "d.t.unsqueeze_(1)",
    "d.t.resize_(200, 30).fill_(2)",
    "d.t.share_memory_().add_(1)",
    "d.floats[3] = 0.5",
    "d.floats.insert(0, 9.0)",
    "d.columns['a'][3] = -1",
    "d.columns['a'] = np.ones(20)",
    "d.columns['new'] = d.t",
    "d.frame.iloc[3, 0] = 0.25",
    "d.frame.loc[3, 'b'] = 99",
    "kept = d.frame['b']; d.frame.loc[3, 'b'] = 99",
    "d.frame['b'] = d.frame['b'] * 0.5",
    "d.frame['c'] = 1",
    "del d.frame['a']",
    "d.frame.columns = ['b', 'a']",
    "d.frame.sort_values('b', ascending=False, inplace=True)",
    "d.frame *= 2",
    "d.transform = torch.clone",
    "type(d).__getitem__ = other",
    "type(d).__getitem__.__code__ = other.__code__",
]


def changeable():
    return dataset(
        BODY,
        x=np.arange(40.0).reshape(20, 2).copy(),
        t=torch.arange(400.0).reshape(20, 20),
        mean=np.ones(2),
        n=2,
        floats=[i / 3 for i in range(20)],
        columns={"a": list(range(20))},
        frame=pd.DataFrame({"a": np.linspace(0, 1, 20), "b": np.arange(20)}),
        transform=None,
    )


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_shows_in_the_next_batch(edit):
    data = changeable()
    take = trusted(data)
    define(edit, d=data, other=type(dataset("return self.x[i]")).__getitem__)
    check(take, data, [3, 5])
    check(take, data, [4, 3])


@pytest.mark.parametrize(
    "edit",
    [
        "d.transform = torch.randn_like",
        "d.t.requires_grad_()",
        "del d.n",
        "type(d).__getitem__.__globals__['torch'] = None",
    ],
)
def test_a_change_that_cannot_be_vectorised_is_declined(edit):
    data = changeable()
    take = trusted(data)
    define(edit, d=data)
    with pytest.raises(Declined):
        take(np.array([1]))


def test_torchs_defaults_are_watched():
    data = changeable()
    take = trusted(data)
    try:
        torch.set_default_dtype(torch.float64)
        check(take, data, [1, 2])
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"), pytest.raises(Declined, match="default device"):
        take(np.array([1]))


def test_a_dataset_that_keeps_changing_is_declined():
    data = changeable()
    take = trusted(data)
    with pytest.raises(Declined, match="keeps changing"):
        for data.n in range(3, 10):
            check(take, data, [1])


def test_a_dataset_of_ragged_rows_is_soon_declined():
    take = vectorize(dataset("return self.x[i]", x=[np.zeros(i + 1) for i in range(20)]))
    with pytest.raises(Declined, match="irregular: samples differ in shape"):
        for i in range(1, 10):
            with contextlib.suppress(Irregular):
                take(np.array([i]))


def test_a_replaced_store_is_let_go():
    data = dataset("return self.x[i]", x=np.zeros(20))
    take, old = trusted(data), weakref.ref(data.x)
    data.x = np.ones(20)
    check(take, data, [1])
    assert old() is None


def test_the_first_batch_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(rules._RULES, ".cumsum()", lambda program, call: call.args[0])
    take = vectorize(dataset("return self.x[i].cumsum()", x=np.ones((20, 3))))
    with pytest.raises(Declined, match="first batch differs"):
        take(np.array([1, 2]))


def test_a_batch_of_one_sample_is_not_proof_enough(monkeypatch):
    monkeypatch.setitem(rules._RULES, ".cumsum()", lambda program, call: call.args[0])
    take = vectorize(dataset("return self.x[i].cumsum()", x=np.outer(range(20), [1, 1])))
    take(np.array([0]))
    with pytest.raises(Declined, match="first batch differs"):
        take(np.array([1, 2]))


def test_one_entry_in_the_table_allows_an_operation(monkeypatch):
    data = dataset("return self.x[i].roll(1, 0)", x=torch.arange(60).view(20, 3))
    with pytest.raises(Declined):
        vectorize(data)
    monkeypatch.setitem(rules._RULES, ".roll()", shapes.rearranges)
    check(trusted(data), data, [4, 2])


def test_threads_can_share_a_take():
    data = changeable()
    take = vectorize(data)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: check(take, data, [i % 19, 2]), range(60)))


SOURCE = "class Rows:\n    def __getitem__(self, i):\n        return i + 1\n"


@pytest.mark.parametrize("edited", ["i + 2", "i + 1.0", "i - 1", "(", "i + 1\n\n"])
def test_source_must_be_the_loaded_code(tmp_path, edited):
    path = tmp_path / "rows.py"
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("rows", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("i + 1", edited))
    if edited.strip() == "i + 1":
        check(trusted(module.Rows()), module.Rows(), [1, 2])
    else:
        with pytest.raises(Declined, match=r"differs from its source.*rows\.py, line 2"):
            vectorize(module.Rows())


def test_a_class_with_no_source_is_declined():
    exec(SOURCE, scope := {})
    with pytest.raises(Declined, match="no source"):
        vectorize(scope["Rows"]())


def test_a_local_class_sees_its_closure():
    x = np.arange(20)

    class Local:
        def __getitem__(self, i):
            """A docstring
            over two lines."""
            return x[i]

    take = trusted(Local())
    x = x * 2
    check(take, Local(), [3, 4])
