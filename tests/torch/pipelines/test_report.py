"""What the report says of a program."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from batchline.torch import DataLoader
from tests.torch.vectorize.checks import dataset, define


def report_of(data, collate_fn=None):
    loader = DataLoader(data, 4, collate_fn=collate_fn)
    list(loader)
    return loader.report()


def test_it_names_the_users_lines_and_what_is_batched():
    body = "ids = self.x[i]\nids = self.sample(ids, 2)\nreturn torch.tensor(ids)"
    data = dataset(body, x=[[1, 2, 3]] * 20, sample=random.sample)
    source = "def collate(batch):\n    x = pad(batch)\n    return x.cumsum(0)"
    report = report_of(data, define(source, pad=pad_sequence)["collate"])
    lines = [line.split(">, ")[-1] for line in report.program.splitlines()]
    assert lines == [
        "batched      conversion to arrays and tensors",
        "batched      pad_sequence",
        "line 4: ids = self.sample(ids, 2)",
        "             because it calls sample, which is not known to be pure",
        "             If it gives the same in every epoch, do it once, before training.",
        "line 3: return x.cumsum(0)",
        "             because it uses .cumsum() on the batch, which is not supported",
    ]
    assert "program  batched      conversion" in str(report)
    assert set(report.stages) == {"reading", "reading and collating", "collating"}


def test_a_whole_program_is_timed_as_one_stage():
    source = "def collate(batch):\n    return pad(batch)"
    data = dataset("return torch.tensor(self.x[i])", x=[[1, 2, 3], [4]] * 10)
    report = report_of(data, define(source, pad=pad_sequence)["collate"])
    assert list(report.stages) == ["reading and collating"] and "in one pass" in str(report)


def test_a_gather_has_no_program_to_print():
    assert report_of(torch.arange(20)).program is None


@pytest.mark.parametrize("read", ["Image.open(self.path).size", "Image.new('L', (2, 2)).size"])
def test_a_librarys_code_is_not_taken_for_edited(read, tmp_path):
    from PIL import Image

    Image.new("L", (2, 2)).save(tmp_path / "x.png")
    data = dataset(f"Image = self.Image\nreturn {read}", Image=Image, path=tmp_path / "x.png")
    report = report_of(data)
    assert "edited" not in str(report) and "line 4" in report.reason
