"""A real gloo job: unbroken, killed mid-epoch, resumed, and resumed on more ranks."""

import json
import signal
from collections import namedtuple

import pytest
import torch

from tests.helpers import assert_same, run_python
from tests.torch.gloo_job import EPOCHS, KILL_AT, ROWS, SAVE_AT

Entry = namedtuple("Entry", "epoch number samples state")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    result = run_python("-m", "tests.torch.gloo_job", folder)
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "unbroken": [0, 0],
        "killed": [-signal.SIGKILL] * 2,
        "resumed": [0, 0],
        "widened": [0, 0, 0],
    }, result.stderr
    return folder


def logs(folder, job):
    """The steps of each rank."""
    return [
        [Entry(*json.loads(line)) for line in path.read_text().splitlines()]
        for path in sorted(folder.glob(f"{job}.*.log"))
    ]


def samples(entries, epoch):
    return sorted(sample for entry in entries if entry.epoch == epoch for sample in entry.samples)


def test_a_resumed_job_ends_with_the_weights_of_an_unbroken_one(folder):
    assert [log[-1][:2] for log in logs(folder, "killed")] == [KILL_AT] * 2
    expected = torch.load(folder / "unbroken.0.pt")
    saved = torch.load(folder / "checkpoint.pt")["model"]
    assert not torch.equal(saved["0.weight"], expected["0.weight"])
    for rank in range(2):
        assert_same(torch.load(folder / f"resumed.{rank}.pt"), expected)
    rest = [[entry for entry in log if entry[:2] > SAVE_AT] for log in logs(folder, "unbroken")]
    assert logs(folder, "resumed") == rest


def test_three_ranks_see_each_remaining_sample_once_with_the_same_noise(folder):
    before = [entry for log in logs(folder, "killed") for entry in log if entry[:2] <= SAVE_AT]
    after = [entry for log in logs(folder, "widened") for entry in log]
    unbroken = [entry for log in logs(folder, "unbroken") for entry in log]
    assert 0 < len(samples(after, SAVE_AT[0])) < ROWS
    for epoch in range(EPOCHS):
        seen = samples(before + after, epoch)
        assert [index for index, _ in seen] == list(range(ROWS))
        assert seen == samples(unbroken, epoch)


@pytest.mark.parametrize("job", ["unbroken", "widened"])
def test_ranks_take_the_same_steps_and_hold_the_same_state(folder, job):
    first, *others = (
        [(entry.epoch, entry.number, entry.state) for entry in log] for log in logs(folder, job)
    )
    assert others and all(other == first for other in others)
