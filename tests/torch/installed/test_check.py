"""`install(check=True)` stops at a difference, and only at one."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data as stock

import batchline.torch
from batchline.torch.backend import Tensors
from batchline.torch.installed.differences import difference


@dataclasses.dataclass
class Held:
    item: object


class Slotted:
    __slots__ = ["item"]

    def __init__(self, item):
        self.item = item


class Plain(stock.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, i):
        return {"x": torch.full((2,), float(repr(i)))}  # which no program makes


def spoiled(monkeypatch, spoil):
    """Puts a fault in our collation of the third batch."""
    collate = Tensors.collate

    def faulty(self, samples):
        batch = collate(self, samples)
        return spoil(batch) if batch["x"][0, 0] == 8 else batch

    monkeypatch.setattr(Tensors, "collate", faulty)
    monkeypatch.setattr(Tensors, "program", lambda *args: None)


@pytest.mark.parametrize("kind", [stock.DataLoader, batchline.torch.DataLoader])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda batch: {"x": batch["x"].clamp(max=10)},
            r"batch\['x'\]\[3, 0\] is '10.0', and not '11.0'",
        ),
        (lambda batch: {"x": batch["x"].double()}, "dtype is 'torch.float64'"),
        (lambda batch: random.random() * 0 or batch, "other random numbers"),
        (lambda batch: 1 / 0, "batchline raises ZeroDivisionError.*, and torch goes on"),
    ],
)
def test_it_stops_at_the_first_difference(install, monkeypatch, kind, spoil, message):
    spoiled(monkeypatch, spoil)
    install(check=True)
    batches = iter(kind(Plain(), 4))
    next(batches), next(batches)
    with pytest.raises(RuntimeError, match=f"(?s)Step 2 .*Plain.*test_check.py, line .*{message}"):
        next(batches)


def test_an_error_of_the_datasets_own_is_raised_as_it_is(install):
    install(check=True)
    batches = iter(stock.DataLoader({0: 1, 2: 3, 3: 4}, collate_fn=sum))
    assert next(batches) == 1
    with pytest.raises(KeyError):
        next(batches)
    assert list(batches) == [3]


def test_a_sampler_that_is_changed_during_the_epoch_is_no_difference(install):
    class Following:
        row = 0

        def __iter__(self):
            return (self.row for _ in range(3))

    install(check=True)
    sampler, seen = Following(), []
    for batch in stock.DataLoader([1, 2, 0], sampler=sampler):
        seen.append(int(batch))
        sampler.row = seen[-1]
    assert seen == [1, 2, 0]


class Once(stock.IterableDataset):
    def __init__(self):
        self.rows = (row for row in range(4))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: stock.DataLoader(Once()), "stream cannot be copied"),
        (lambda: stock.DataLoader(range(4), sampler=iter(range(4))), "sampler is used up"),
        (lambda: batchline.torch.DataLoader(range(4), seed=0), "does not have"),
    ],
)
def test_what_cannot_be_read_twice_is_read_once_with_a_warning(install, make, reason):
    install(check=True)
    with pytest.warns(UserWarning, match=f"cannot check.*{reason}"):
        assert [int(batch) for batch in make()] == [0, 1, 2, 3]


RNG = np.random.default_rng(0)


class Drawing(Plain):
    def __getitem__(self, i):
        return RNG.random()


class Shuffling(stock.IterableDataset):
    def __init__(self):
        self.files, self.state = [*range(8)], {"read": 0}

    def __iter__(self):
        random.shuffle(self.files)
        for file in self.files:
            self.state["read"] += 1
            yield file


def test_generators_and_streams_move_as_in_one_pass(install):
    def run():
        random.seed(0)
        RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        rng, stream = random.Random(1), Shuffling()
        drawing = stock.DataLoader(Drawing(), 4, collate_fn=lambda rows: rng.sample(rows, 2))
        return list(drawing), list(stock.DataLoader(stream, 3, collate_fn=list)), stream.state

    expected = run()
    install(check=True)
    assert run() == expected


def test_a_sample_that_grows_with_each_reading_is_a_difference(install):
    class Growing(list):
        def __getitem__(self, i):
            (row := super().__getitem__(i)).append(0)
            return row

    install(check=True)
    with pytest.raises(RuntimeError, match="edits its stored samples"):
        next(iter(stock.DataLoader(Growing([[1], [2]]), 2, collate_fn=list)))


def test_a_loader_on_a_thread_is_not_rewound(install):
    install(check=True)
    batches = iter(stock.DataLoader(range(3), collate_fn=sum))
    with ThreadPoolExecutor(1) as thread, pytest.warns(UserWarning, match="on a thread"):
        assert thread.submit(list, batches).result() == [0, 1, 2]


MAKERS = [
    float,
    str,
    np.float32,
    lambda x: np.array([[1, x]]),
    lambda x: np.array([None, [x]], object),
    lambda x: torch.tensor([float("nan"), x], dtype=torch.bfloat16),
    lambda x: torch.tensor(x),
    lambda x: torch.tensor([0, x]).to_sparse(),
    lambda x: {"a": [(x,)]},
    lambda x: {x: 0},
    lambda x: {x},
    lambda x: [0] * x,
    lambda x: Held(torch.ones(2, x)),
    lambda x: Slotted(np.ones(x)),
    lambda x: Image.new("L", (2, 2), x),
]


@pytest.mark.parametrize("make", MAKERS)
def test_differences_are_found_in_batches_of_any_kind(make):
    assert difference([make(1)], [make(1)], "batch") is None
    assert difference([make(1)], [make(2)], "batch").startswith("batch[0]")


def test_layouts_and_signs_are_differences_and_circles_end():
    assert "stride" in difference(torch.ones(2, 3), torch.ones(3, 2).T, "batch")
    assert "-0.0" in difference(np.zeros(1), -np.zeros(1), "batch")
    first, second = Held(None), Held(None)
    first.item, second.item = first, second
    assert difference(first, second, "batch") is None
