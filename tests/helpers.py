"""Checks that tests of every part share."""

import json
import random
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).parents[1]


def assert_same(actual, expected, where="batch"):
    """Equal in containers, dtypes, shapes and values."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
        assert actual.requires_grad == expected.requires_grad, where
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, err_msg=where, strict=True)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {len(actual)} items, not {len(expected)}"
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{number}]")
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"


def generator_states():
    """The states of Python's, NumPy's and torch's global generators, comparable with ==."""
    _, words, *rest = np.random.get_state()
    return random.getstate(), words.tobytes(), rest, torch.get_rng_state().numpy().tobytes()


def check_resume(make_loader, make_resumed=None, epochs=2):
    """Stop at every step, send the state through JSON to a new loader, and compare the rest.

    `make_resumed` builds that loader, if it should differ: in workers, say. Returns the batches.
    """
    with make_loader() as loader:
        batches, states = [], [loader.state_dict()]
        for _ in range(epochs):
            for batch in loader:
                batches.append(batch)
                states.append(loader.state_dict())
    assert batches, "there was nothing to resume"
    for step, state in enumerate(states):
        with (make_resumed or make_loader)() as resumed:
            resumed.load_state_dict(json.loads(json.dumps(state)))
            rest = [batch for _ in range(resumed.epoch, epochs) for batch in resumed]
            assert_same(rest, batches[step:], f"resumed after step {step}")
            assert resumed.state_dict() == states[-1]
    return batches


def run_python(*arguments, code=None, check=True, **options):
    """Run Python in a process of its own, on `code` or on command-line arguments."""
    script = [] if code is None else ["-c", textwrap.dedent(code)]
    options = {"capture_output": True, "text": True, "timeout": 240, "cwd": ROOT, **options}
    result = subprocess.run([sys.executable, *script, *map(str, arguments)], **options)
    assert not check or result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result


def user_warnings(caught):
    """Leaves out Python's own: from 3.12, it warns of every fork in a process with threads."""
    return [warning for warning in caught if warning.category is UserWarning]
