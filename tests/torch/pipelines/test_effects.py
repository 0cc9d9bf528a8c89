"""What the user's code does besides making a sample happens once, and in torch's order."""

import gc
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as stock

from batchline.torch import DataLoader
from tests.helpers import check_resume
from tests.torch.pipelines.checks import as_torch, assert_same_history, history
from tests.torch.vectorize.checks import dataset, define

IDS = [[*range(1 + row % 7, 2 * (1 + row % 7) + row % 3)] for row in range(20)]


def pad(batch):
    sequences, labels = zip(*batch, strict=True)
    return pad_sequence(sequences, batch_first=True), labels


def made(body):
    data = dataset(body, x=[row.copy() for row in IDS], log=[], count=0, buffer=[0], k=1)
    type(data).__getitem__.__globals__.update(random=random, warnings=warnings)
    return data


def compare(body, collate_fn=pad, wrap=lambda data: data, **options):
    """Gives our report, after checking each batch, error and entry in the log against torch's."""
    histories = []
    for kind in (stock.DataLoader, DataLoader):
        data = made(body)
        loader = kind(wrap(data), 3, shuffle=True, collate_fn=collate_fn, **options)
        histories.append(history(loader, watch=lambda x=data: repr([x.log, x.count, x.x])))
    assert_same_history(*histories)
    return loader.report()


STATEMENTS = [
    "self.log.append(i)",
    "self.log.append(list(ids))",
    "self.count += 1",
    "self.k = self.count % 3",
    "y = y + self.k",
    "y = random.randint(0, 9)",
    "y = int(np.random.randint(9)) + torch.randint(9, ()).item()",
    "ids = ids + [self.count]",
    "ids = [v for v in ids if random.random() < 0.9] or [1]",
    "ids = list(ids); random.shuffle(ids)",
    "ids.append(3)",
    "self.buffer[:] = ids; ids = self.buffer",
    "ids = ids[:4]",
    "y = torch.tensor(300 if self.count == 22 else 1, dtype=torch.uint8).item()",
    "x = torch.tensor(ids)",
    "x = torch.LongTensor(ids[1:] + [0])",
    "x = x[:3]",
    "x[0] = 5",
    "x += 1",
    "x = x + y",
    "x = x.clone()",
    "z = x[:1]; z.zero_()",
    "self.log.append(int(x.sum()))",
    "if i == 7: raise KeyError(i)",
    "if self.count == 25: ids = [1.5]",
    "if self.count == 31: ids = ['a']",
    "if self.count == 14: ids = []",
    "if random.random() < 0.1: return torch.tensor([9, 9]), -1",
    "if self.k: x = torch.tensor(ids + [1])",
    "if self.k == 2: return x, y",
    "for v in ids[:2]: self.log.append(v)",
    "while random.random() < 0.3: y += 1",
    "try:\n    y = 10 // self.k\nexcept ZeroDivisionError:\n    y = 0",
    "y = self.k and y or -1",
    "y, ids = len(ids), [y, *ids]",
]


@settings(max_examples=250)
@given(
    st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=6),
    st.sampled_from(["x, y", "torch.tensor(ids), y", "torch.tensor(ids), torch.tensor(y).item()"]),
    st.booleans(),
)
def test_any_mix_of_pure_steps_effects_draws_and_failures(statements, result, in_subset):
    start = ["self.count += 1", "ids, y = self.x[i], 0", "x = torch.tensor(ids)"]
    body = "\n".join([*start, *statements, f"return {result}"])
    report = compare(body, wrap=lambda x: stock.Subset(x, range(1, 20)) if in_subset else x)
    assert "differ" not in (report.reason or "").replace("different ways", "").split("irregular")[0]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=5))
def test_the_same_under_default_collation(statements):
    start = ["self.count += 1", "ids, y = self.x[i][:1] * 3, 0", "x = torch.tensor(ids)"]
    result = "return {'x': x, 'ids': torch.tensor(ids), 'y': torch.tensor(y, dtype=torch.float32)}"
    compare("\n".join([*start, *statements, result]), None)


def test_the_steps_around_an_unknown_one_stay_batched():
    report = compare("self.log.append(i)\nreturn torch.tensor(self.x[i]), random.random()")
    assert report.path == "one batch program, with steps for each sample"
    assert "batched      conversion to arrays and tensors\nbatched      pad_seq" in report.program


def test_a_sample_that_fails_in_a_batched_step_stops_those_after_it():
    body = "self.log.append(i)\nids = None if i == 9 else self.x[i]\nreturn torch.tensor(ids), 0"
    compare(body)


def test_effects_of_the_collate_fn_happen_once_even_if_it_fails():
    logs = []
    for kind in (stock.DataLoader, DataLoader):
        log = []

        def collate(batch, log=log):
            log.append(len(batch))
            padded = pad_sequence([x for x, _ in batch], True)
            log.append(padded.sum().item())
            assert len(log) != 10
            return padded, torch.rand(1)

        loader = kind(made("return torch.tensor(self.x[i]), 0"), 3, collate_fn=collate)
        logs.append(history(loader, watch=log.copy))
    assert_same_history(*logs)


def test_an_error_names_the_sample_and_the_line():
    data = made("y = random.random()\nassert i != 13, 'unlucky'\nreturn torch.tensor(self.x[i]), y")
    with pytest.raises(AssertionError, match="unlucky") as caught:
        list(DataLoader(data, 3, collate_fn=pad))
    assert "sample 13" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert caught.traceback[-1].lineno + 1 == 4


def test_a_file_that_is_written_and_let_go_is_closed(tmp_path):
    data = dataset(
        "open(self.path, 'w').write(str(i))\nreturn torch.tensor([int(self.path.read_text())]), 0",
        path=tmp_path / "scratch",
    )
    with warnings.catch_warnings(action="ignore"):
        as_torch(data, pad)
        gc.collect()


def test_settings_that_change_between_batches_are_followed():
    scope = define(
        "fill = 0\ndef pad(b): return ps([x for x, _ in b], True, fill)", ps=pad_sequence
    )
    data = made("return torch.tensor(self.x[i][: self.k]), 0")
    loaders = [kind(data, 2, collate_fn=scope["pad"]) for kind in (DataLoader, stock.DataLoader)]
    for _ in range(3):
        for number, (ours, theirs) in enumerate(zip(*loaders, strict=True)):
            assert torch.equal(ours, theirs)
            scope["fill"], data.k, data.x[-1] = number // 4, 2 + number // 3, [number]


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"executor": "processes"}])
def test_draws_in_workers_are_torchs(options):
    data = made("return torch.tensor(self.x[i]), (random.random(), np.random.rand())")
    theirs = {key: value for key, value in options.items() if key != "executor"}
    expected = history(stock.DataLoader(data, 3, True, num_workers=2, collate_fn=pad, **theirs))
    with DataLoader(data, 3, True, num_workers=2, collate_fn=pad, **options) as loader:
        assert_same_history(history(loader), expected)


def test_threads_each_have_their_own_program():
    data = made("self.log.append(i)\nreturn torch.tensor(self.x[i]), 0")
    expected = history(stock.DataLoader(data, 2, collate_fn=pad, num_workers=2))
    with DataLoader(data, 2, collate_fn=pad, num_workers=2, executor="threads") as loader:
        assert_same_history(history(loader), expected)
    assert sorted(data.log) == sorted([*range(20)] * 3)


def test_a_seeded_run_resumes_exactly():
    data = made("return torch.tensor(self.x[i]), float(np.random.rand())")
    batches = check_resume(lambda: DataLoader(data, 6, True, collate_fn=pad, seed=1))
    slow = DataLoader(data, 6, True, collate_fn=pad, seed=1, vectorize=False)
    assert [y for _, y in batches] == [y for _ in range(2) for _, y in slow]


def test_what_cannot_be_done_for_varying_lengths_leaves_the_padding_batched():
    data = dataset("return torch.from_numpy(self.x[i]).flip(0) * 2, 0", x=[*map(np.array, IDS)])
    assert "batched      pad_sequence" in as_torch(data, pad, epochs=5).program


@pytest.mark.parametrize(("odd", "dtype"), [("float('nan')", "long"), ("300", "uint8")])
def test_a_number_that_does_not_fit_stops_the_samples_after_it(odd, dtype):
    label = f"self.log.append(i)\ny = {odd} if len(self.log) == 10 else type({odd})(1)\n"
    compare(f"{label}return torch.tensor(self.x[i]), torch.tensor(y, dtype=torch.{dtype})")


def test_a_program_in_place_of_workers_keeps_what_it_began_with():
    data = dataset("return torch.tensor(self.x[i][: self.k]), 0", x=[[1, 2, 3]] * 20, k=3)
    loader = DataLoader(data, 2, sampler=[0] * 2200, collate_fn=pad, num_workers=2)
    batches = iter(loader)
    data.k = 1
    assert next(iter(loader))[0].shape == (2, 1)
    assert {x.shape for x, _ in batches} == {(2, 3)}
    assert loader.report().executor == "inline"
