import re

import pytest
import torch

from batchline.torch import DataLoader
from examples import sequence_classifier as example
from tests.helpers import run_python


def accuracy_in(output):
    return float(re.fullmatch(r"test accuracy: (\d+\.\d)%", output.splitlines()[-1])[1])


def test_the_demo():
    result = run_python("examples/sequence_classifier.py")
    assert accuracy_in(result.stdout) >= 94
    assert "padding" in result.stdout
    assert "270/270" in result.stderr  # the progress bar


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ("--model feedforward", 270),
        ("--batch-size full", 30),
        ("--model feedforward --batch-size 1 --epochs 5", 1350),
    ],
)
def test_other_ways_to_train(arguments, steps, capsys):
    threads = torch.get_num_threads()
    example.main(arguments.split())
    torch.set_num_threads(threads)
    output = capsys.readouterr()
    assert accuracy_in(output.out) >= 94
    assert f"{steps}/{steps}" in output.err


@pytest.mark.parametrize("name", example.MODELS)
def test_scores_do_not_depend_on_the_batch_size(name):
    train, test = example.load_tables()
    assert (len(train), len(test)) == (270, 370)
    model = example.MODELS[name]().eval()
    with torch.no_grad():
        alone, *together = (
            torch.cat([model(sound) for sound, _ in DataLoader(test, size)]) for size in (1, 7, 370)
        )
    torch.testing.assert_close(together, [alone, alone])


def test_a_bad_batch_size_is_explained(capsys):
    with pytest.raises(SystemExit):
        example.main(["--batch-size", "0"])
    assert "a number from 1, or 'full'" in capsys.readouterr().err
