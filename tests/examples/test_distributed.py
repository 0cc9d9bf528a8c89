import re

from tests.helpers import run_python
from tests.isolation import torchrun


def test_it_trains_resumes_on_more_ranks_and_counts_each_sample_once(tmp_path):
    command = ["examples/distributed.py", "--checkpoint", tmp_path / "spirals.pt"]
    *progress, first = torchrun(2, *command, "--epochs=2").stdout.splitlines()
    assert progress == ["finished epoch 0", "finished epoch 1"]
    assert first.endswith(" of 1001 samples")

    *progress, last = torchrun(3, *command, "--epochs=4").stdout.splitlines()
    assert progress == ["resuming in epoch 2", "finished epoch 2", "finished epoch 3"]
    assert float(re.fullmatch(r"test accuracy: (.+)% of 1001 samples", last)[1]) > 95


def test_without_torchrun_it_says_so():
    assert "with torchrun" in run_python("examples/distributed.py", check=False).stderr
