"""Running a module's tests on several gloo ranks, all in one launch, and data for them.

`python -m tests.torch.ranks MODULE FOLDER` imports the module once and forks the ranks.
"""

import datetime
import functools
import gc
import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.isolation import run_isolated


class Place(NamedTuple):
    """Where a scenario runs. All of its ranks share the folder."""

    rank: int
    world_size: int
    folder: Path

    @property
    def shard(self):
        return self.rank, self.world_size


class Ranks:
    """A module's `ranks`. Its decorators make tests of functions that take a `Place` first."""

    def __init__(self, module, world_size):
        self.module, self.world_size, self.scenarios = module, world_size, {}

    def several(self, *cases):
        """Run on the ranks, once for each case, if there are cases."""
        return functools.partial(self._register, [self.world_size], cases)

    def one_and_several(self, *cases):
        """Run in the test's own process too."""
        return functools.partial(self._register, [1, self.world_size], cases)

    def _register(self, sizes, cases, function):
        calls = {
            f"{function.__name__}-{case}": (case,) if cases else () for case in cases or ["only"]
        }
        self.scenarios |= {name: (function, arguments) for name, arguments in calls.items()}

        @pytest.mark.parametrize("processes", sizes)
        @pytest.mark.parametrize("name", calls, ids=lambda name: name.partition("-")[2])
        def test(name, processes, tmp_path):
            if processes == 1:
                function(Place(0, 1, tmp_path), *calls[name])
                return
            outcomes, launch = self._outcomes
            for outcome in outcomes:
                assert outcome.get(name) == "passed", outcome.get(name, launch.stderr[-4000:])

        return test

    @functools.cached_property
    def _outcomes(self):
        with tempfile.TemporaryDirectory() as folder:
            command = sys.executable, "-m", __name__, self.module, folder
            launch = run_isolated(*command, env={"HF_HUB_OFFLINE": 1}, check=False)
            paths = [Path(folder, f"{rank}.json") for rank in range(self.world_size)]
            return [json.loads(path.read_text()) if path.exists() else {} for path in paths], launch


class Noisy(torch.utils.data.Dataset):
    """Each row is its index and a random number, as an augmentation would draw."""

    def __init__(self, size=22):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, random.random()], dtype=torch.float64)


def epochs_of(loader, count):
    """The batches of so many epochs, as lists."""
    return [batch.tolist() for _ in range(count) for batch in loader]


def from_all_ranks(place, value):
    values = [value] * place.world_size
    if place.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def _run_rank(ranks, rank, folder):
    variables = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks.world_size))
    os.environ.update(variables, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.distributed.init_process_group(
        "gloo",
        f"file://{folder}/store",
        datetime.timedelta(seconds=30),
        rank=rank,
        world_size=ranks.world_size,
    )
    outcomes = {}
    for name, (function, arguments) in ranks.scenarios.items():
        (folder / name).mkdir(exist_ok=True)
        try:
            function(Place(rank, ranks.world_size, folder / name), *arguments)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = f"on rank {rank}: {traceback.format_exc()}"
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        torch.distributed.barrier()


if __name__ == "__main__":
    ranks, folder = importlib.import_module(sys.argv[1]).ranks, Path(sys.argv[2])
    gc.freeze()  # trainers collect garbage often, which is slow with so much imported
    processes = [
        multiprocessing.get_context("fork").Process(target=_run_rank, args=(ranks, rank, folder))
        for rank in range(ranks.world_size)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
