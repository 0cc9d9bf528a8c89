"""Users' classes through the loader, against torch's."""

import importlib
import os
import pickle
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data as stock

from batchline.torch import DataLoader
from batchline.torch.vectorize import syntax
from batchline.torch.vectorize.analysis import Analysis
from tests.helpers import assert_same, generator_states, run_python
from tests.torch.vectorize import corpus
from tests.torch.vectorize.checks import dataset
from tests.torch.vectorize.test_generated import FRAMES, STORES, generate


def two_epochs(loader, data, **options):
    """The batches, then the type of any error, then the generators' states."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    made, seen = loader(data, batch_size=8, shuffle=True, **options), []
    try:
        for _ in range(2):
            for batch in made:
                seen.append(batch)
    except Exception as error:
        seen.append(type(error))
    return seen, generator_states()


def assert_torchs(make, **options):
    ours, our_states = two_epochs(DataLoader, make(), **options)
    theirs, their_states = two_epochs(stock.DataLoader, make(), **options)
    assert_same(ours, theirs)
    assert our_states == their_states
    return ours


class Counted:
    """Counts the calls of a method, without changing anything that analysis can see."""

    def __init__(self, method):
        self.code, self.calls = method.__code__, 0

    def __enter__(self):
        sys.setprofile(self._see)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)

    def _see(self, frame, event, _):
        self.calls += event == "call" and frame.f_code is self.code


def calls_in_an_epoch(loader, method):
    with Counted(method) as counted:
        list(loader)
    return counted.calls


@pytest.mark.parametrize("kind", corpus.PURE + corpus.IMPURE, ids=lambda kind: kind.__name__)
def test_the_corpus_gives_torchs_epochs(kind):
    assert len(assert_torchs(kind)) == 14


@pytest.mark.parametrize("seed", range(60))
def test_generated_bodies_give_torchs_epochs_and_errors(seed):
    with warnings.catch_warnings(action="ignore"):
        data = dataset(generate(random.Random(seed)), **STORES, **FRAMES)
        assert_torchs(lambda: stock.Subset(data, range(12)))
        assert_torchs(lambda: data)


def test_only_the_first_batch_is_made_sample_by_sample():
    data, method = corpus.SeveralLabels(), corpus.SeveralLabels.__getitem__
    assert calls_in_an_epoch(DataLoader(data, batch_size=8), method) == 8
    assert calls_in_an_epoch(DataLoader(data, batch_size=8, vectorize=False), method) == 50


def test_under_subsets_and_concatenation():
    def make():
        halves = stock.random_split(corpus.AsDict(), [0.5, 0.5], torch.Generator())
        return stock.ConcatDataset([stock.Subset(halves[0], range(20)), halves[1]])

    assert_torchs(make)
    subset = stock.Subset(corpus.AsDict(), range(49, 0, -1))
    assert calls_in_an_epoch(DataLoader(subset, batch_size=8), corpus.AsDict.__getitem__) == 8


INDICES = {
    "int64": np.arange(20),
    "int32": np.arange(20, dtype=np.int32),
    "uint8": np.arange(20, dtype=np.uint8),
    "tensor": torch.arange(20),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("indices", INDICES)
@pytest.mark.parametrize(
    "body",
    [
        "return self.x[i], self.x[i : i + 2], i, i + 1, i > 3",
        "return self.x[i * 20]",
        "return i / 20",
        "return torch.tensor((-i + 1) / 20)",
        "return torch.tensor(int(i) / 20)",
        "return torch.tensor((i > 3) * 0.5), (i > 3) * 0.5",
        "return (i >= 5) + (i >= 10)",
        "return (i >= 5) * (i < 10), (i >= 5) * 2",
        "return (i >= 5) + True",
        "return 1 - (i >= 5)",
        "return -(i >= 5)",
        "return self.x[i] * i",
        "return self.starts[i] + i",
        "return self.x[i] if isinstance(i, int) else -self.x[i]",
        "return -self.x[i] if torch.is_tensor(i) else self.x[i]",
        "return -self.x[i] if isinstance(i, torch.Tensor) else self.x[i]",
    ],
)
def test_indices_that_are_not_ints(body, indices):
    x = np.linspace(0, 1, 400, dtype=np.float32)
    data = dataset(body, x=x, starts=np.arange(20, dtype=np.int32))
    assert_torchs(lambda: stock.Subset(data, INDICES[indices]))


def test_a_sampler_of_numpy_integers():
    data = dataset("return torch.tensor(i / 20)")
    ours, theirs = (
        list(loader(data, batch_size=8, sampler=np.arange(20)))
        for loader in (DataLoader, stock.DataLoader)
    )
    assert_same(ours, theirs)


@pytest.mark.parametrize("indices", ["int64", "tensor"])
def test_a_subset_by_an_array_is_vectorised(indices):
    subset = stock.Subset(corpus.Horizon(), INDICES[indices])
    assert calls_in_an_epoch(DataLoader(subset, batch_size=8), corpus.Horizon.__getitem__) == 8


def do_nothing(worker):
    pass


@pytest.mark.parametrize("kind", [corpus.SeveralLabels, corpus.MixedFrame, corpus.AsksForWorker])
@pytest.mark.parametrize("worker_init_fn", [None, do_nothing])
def test_with_workers(kind, worker_init_fn):
    assert len(assert_torchs(kind, num_workers=2, worker_init_fn=worker_init_fn)) == 14


def test_a_program_is_kept_and_checked_at_a_falling_rate():
    loader, method = DataLoader(corpus.SeveralLabels(), 8), corpus.SeveralLabels.__getitem__
    assert [calls_in_an_epoch(loader, method) for _ in range(9)] == [8, 8, 0, 8, 0, 0, 0, 8, 0]
    assert calls_in_an_epoch(loader, Analysis.__init__) == 0
    assert calls_in_an_epoch(pickle.loads(pickle.dumps(loader)), Analysis.__init__) == 1


def test_so_is_a_refusal_until_its_cause_has_gone():
    loader = DataLoader(data := corpus.NoTransform(), 8, num_workers=1)
    found = []
    for data.transform in (torch.randn_like, torch.randn_like, None, None, torch.randn_like):
        found.append((calls_in_an_epoch(loader, Analysis.__init__), loader.report().executor))
    assert [analyses for analyses, _ in found] == [2, 0, 1, 0, 1]  # at first, also for a pipeline
    assert [where == "inline" for _, where in found] == [False, False, True, True, False]


@pytest.mark.parametrize(
    "change", ["x = x * 2", "x.resize((10, 4))", "y[:] = [0.5] * 20", "y.reverse()", "k = 3"]
)
def test_a_kept_program_follows_changes_between_epochs(change):
    data = dataset(
        "return self.x[i // 2] + self.k, self.y[i]", x=np.ones((20, 2)), y=[*range(20)], k=1
    )
    loader = DataLoader(data, 4, sampler=range(20))
    for _ in range(4):
        list(loader)
    exec("data." + change.replace("= x", "= data.x").replace("4))", "4), refcheck=False)"))
    for _ in range(2):
        assert_same(list(loader), list(stock.DataLoader(data, 4, sampler=range(20))))


def test_a_reason_names_the_users_line_and_not_a_librarys():
    from sklearn.utils import shuffle

    data = dataset("x = self.x[i]\nreturn self.mix(x)", x=np.ones((20, 2)), mix=shuffle)
    list(loader := DataLoader(data, 4))
    assert "library code" in (reason := loader.report().reason) and "site-packages" not in reason
    assert "line 4" in reason


def test_postponed_annotations_and_a_functions_own_name_are_no_edit(tmp_path, monkeypatch):
    (tmp_path / "postponed.py").write_text(
        "from __future__ import annotations\n"
        "def doubled(i, again=False):\n"
        "    def unused(x: Unknown) -> Unknown: ...\n"
        "    return doubled(i) if again else i * 2\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        syntax.definition(importlib.import_module("postponed").doubled.__code__).name == "doubled"
    )


def test_a_change_between_epochs_is_analysed_afresh():
    data = corpus.NoTransform()
    loader = DataLoader(data, batch_size=8)
    found = []
    for data.transform in (None, torch.randn_like, None):
        found.append(
            (calls_in_an_epoch(loader, corpus.NoTransform.__getitem__), loader.report().reason)
        )
    assert found[0] == found[2] == (8, None)
    assert "randn_like" in found[1][1]


def test_a_transform_set_during_an_epoch_applies_at_once():
    data = corpus.NoTransform()
    batches = iter(DataLoader(data, batch_size=8))
    next(batches), next(batches)
    data.transform = torch.zeros_like
    assert not any(x.any() for x, _ in batches)


def test_a_window_off_the_end_raises_torchs_error():
    data = dataset("return self.x[i : i + 3]", x=torch.arange(20))
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(DataLoader(data, batch_size=4))


def test_the_report_names_the_line():
    loader = DataLoader(dataset("x = self.x[i]\nreturn x.sum()", x=np.ones((20, 2))), batch_size=4)
    list(loader)
    assert ".sum()" in str(loader.report()) and "line 4" in str(loader.report())


def test_in_a_notebook(tmp_path):
    code = """
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in (
            "import numpy as np\\nfrom batchline.torch.vectorize import vectorize",
            "%xmode Plain\\nimport torch\\nclass Rows:\\n    x = np.arange(9)\\n"
            "    def __getitem__(self, i):\\n        return torch.tensor(self.x[i]) * 2",
            "print(vectorize(Rows())(np.array([4, 1])))",
        ):
            shell.run_cell(cell, store_history=True).raise_error()
    """
    result = run_python(code=code, env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    assert "tensor([8, 2])" in result.stdout
