"""Subclasses written for torch, whose attributes may bear the names of our added options."""

import pytest
import torch
from torch.utils import data

from batchline.torch import DataLoader

OWN = {
    "seed": 3,
    "shard": 2,
    "batch_transform": lambda batch: batch + 1,
    "executor": object(),
    "on_error": print,
    "max_errors": None,
    "return_step": True,
    "shuffle_buffer": 100,
    "vectorize": "no",
    "device": "meta",
    "epoch": 7,
    "errors": 0,
}


def subclass(base, how):
    class Before(base):
        def __init__(self, *args, **kwargs):
            for name, value in OWN.items():
                setattr(self, name, value)
            super().__init__(*args, **kwargs)

    class After(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            for name, value in OWN.items():
                setattr(self, name, value)

    properties = {name: property(lambda _, value=value: value) for name, value in OWN.items()}
    return {"before": Before, "after": After, "property": type("Fixed", (base,), properties)}[how]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", ["before", "after", "property"])
def test_a_subclass_keeps_its_attributes_and_gets_torchs_batches(how, workers):
    runs = []
    for base in (data.DataLoader, DataLoader):
        torch.manual_seed(0)
        loader = subclass(base, how)(range(10), 4, shuffle=True, num_workers=workers)
        runs.append([batch.tolist() for _ in range(2) for batch in loader])
        assert {name: getattr(loader, name) for name in OWN} == OWN
    assert runs[0] == runs[1]


def test_a_subclass_passes_options_as_arguments():
    loader = subclass(DataLoader, "after")(range(4), 2, seed=0, shard=(1, 2))
    assert [batch.tolist() for batch in loader] == [[1, 3]]
    assert loader.state_dict()["seed"] == 0


def test_assigning_an_option_changes_the_next_epoch():
    loader = DataLoader(range(2), 2)
    loader.batch_transform = torch.neg
    assert [batch.tolist() for batch in loader] == [[0, -1]]


@pytest.mark.parametrize(
    ("name", "value", "error", "match"),
    [
        ("seed", 1, AttributeError, "make a new loader"),
        ("on_error", "ignore", ValueError, "'raise' or 'skip'"),
        ("shard", True, ValueError, "needs seed="),
        ("shuffle_buffer", 8, ValueError, "for streams"),
    ],
)
def test_a_bad_assignment_changes_nothing(name, value, error, match):
    loader = DataLoader(range(2), 2)
    before = getattr(loader, name)
    with pytest.raises(error, match=match):
        setattr(loader, name, value)
    assert getattr(loader, name) == before
    assert [batch.tolist() for batch in loader] == [[0, 1]]
