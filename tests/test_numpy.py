"""The NumPy front end."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import batchline as bl
from batchline.numpy import DataLoader
from tests.datasets import Calls
from tests.helpers import assert_same, run_python


def test_it_needs_no_torch():
    run_python(
        code="""
        import sys
        sys.modules["torch"] = None  # importing it now fails
        import numpy as np
        import batchline as bl
        from batchline.numpy import DataLoader

        table = bl.Table({"x": bl.Ragged([[1], [2, 3], []]), "y": [0, 1, 2]})
        for dataset, collate_fn in ((table, None), (list(table), bl.PadCollate())):
            for workers in (0, 2):
                (batch,) = DataLoader(dataset, 3, num_workers=workers, collate_fn=collate_fn)
                assert batch["x"].values.tolist() == [[1, 0], [2, 3], [0, 0]]
                assert type(batch["y"]) is np.ndarray
    """
    )


def test_batches_are_a_plain_loops():
    x, y = np.random.rand(10, 3), np.arange(10)
    for dataset in (
        bl.Table((x, y)),
        bl.Table((torch.tensor(x), y)),
        TensorDataset(torch.tensor(x), torch.tensor(y)),
        list(zip(x, y, strict=True)),
        Calls(10, lambda index: (torch.tensor(x[index]), index)),
    ):
        steps = list(DataLoader(dataset, 4, shuffle=True, return_step=True))
        assert sorted(np.concatenate([step.indices for _, step in steps])) == list(range(10))
        for batch, step in steps:
            assert_same(batch, (x[step.indices], y[step.indices]))


def test_without_batching_samples_pass_through():
    assert_same(list(DataLoader([{"a": torch.ones(2)}, "b"], None)), [{"a": np.ones(2, "f4")}, "b"])


def test_collate_fn_gets_a_list_of_rows():
    (rows,) = DataLoader(bl.Ragged([[1], [2, 3]]), 2, collate_fn=lambda rows: rows)
    assert_same(rows, [np.array([1]), np.array([2, 3])])


def test_samples_that_differ_are_named():
    with pytest.raises(ValueError, match=r"sample 1 has shape \(3,\).*PadCollate"):
        list(DataLoader([np.ones(2), np.ones(3)], 2))


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"dataset": 3}, TypeError, "__len__ and __getitem__"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"num_workers": 1.5}, TypeError, "num_workers"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"shuffle": True, "sampler": [0]}, ValueError, "only one"),
        ({"batch_sampler": [[0]], "batch_size": 2}, ValueError, "no batch_size"),
        ({"batch_sampler": [[0]], "drop_last": True}, ValueError, "drop_last"),
        ({"batch_transform": 3}, TypeError, "batch_transform"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        DataLoader(**{"dataset": np.arange(3), **options})
