"""`batchline run`, beside `python`."""

import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.helpers import run_python
from tests.isolation import run_isolated, torchrun

RUN = "-m", "batchline", "run"
TRAINING = Path(__file__).with_name("training.py")


def script(folder, text, name="train.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def outcome(result):
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize("how", [["train.py"], ["-m", "train"]])
@pytest.mark.parametrize(
    "ending",
    ["", "sys.exit(7)", "sys.exit('no')", "1 / 0", f"os.kill(os.getpid(), {signal.SIGTERM:d})"],
)
def test_a_program_cannot_tell_it_from_python(tmp_path, how, ending):
    body = f"""
        import os, sys
        print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, input())
        print(sorted(globals()), {{"numpy", "torch"}} & sys.modules.keys(), flush=True)
        {ending}
    """
    script(tmp_path, body)
    arguments = *how, "--check", "-m", "--", "--r", "-h", "two words"
    options = {"cwd": tmp_path, "check": False, "input": "typed"}
    expected = outcome(run_python(*arguments, **options))
    assert "typed" in expected[1]
    assert outcome(run_python(*RUN, *arguments, **options)) == expected


def test_another_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "print('first')", "sitecustomize.py")
    path = script(tmp_path, "import sitecustomize; print(sitecustomize.__file__)")
    known = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    printed = run_python(*RUN, path, env=os.environ | {"PYTHONPATH": known}).stdout.split()
    assert printed[-2:] == ["first", str(tmp_path / "sitecustomize.py")]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "name a script"), (["absent.py"], "can't open file")]
)
def test_a_missing_program(arguments, message):
    result = run_python(*RUN, *arguments, check=False)
    assert result.returncode and message in result.stderr


def test_processes_that_the_program_starts_are_served_and_reported(tmp_path):
    body = """
        import importlib.util, multiprocessing, sys
        assert importlib.util.find_spec("torch") and "torch" not in sys.modules
        from batchline.torch import DataLoader as Ours
        import torch

        class Squares:
            def __len__(self):
                return 10
            def __getitem__(self, i):
                return pow(i, 2)

        def read(**options):
            loader = torch.utils.data.DataLoader(Squares(), 5, **options)
            print(*(int(batch.sum()) for batch in loader), flush=True)

        if __name__ == "__main__":
            read(num_workers=1, multiprocessing_context="spawn")
            for method in "spawn", "fork":
                (child := multiprocessing.get_context(method).Process(target=read)).start()
                child.join()
            for _ in range(3):
                list(Ours(torch.arange(7), 2))
    """
    result = run_python(*RUN, "--check", "--report", script(tmp_path, body))
    assert result.stdout.splitlines() == ["30 255"] * 3
    assert result.stderr.count("Squares (10 samples), first read at") == 3
    assert result.stderr.count("checked  2 batches, identical to torch's\npath ") == 3
    assert "line 23 (the last of 3)\nchecked  12 batches" in result.stderr


def weights(result):
    return sorted(re.findall(r"weights \w+ [0-9a-f]{64}", result.stdout))


def test_the_stock_trainers_reach_the_same_weights_by_batch_programs(tmp_path):
    names = "lightning", "transformers", "accelerate"
    for name in (*names, "datasets"):
        pytest.importorskip(name)
    expected = weights(run_python(TRAINING, tmp_path / "torch", *names))
    result = run_python(*RUN, "--report", TRAINING, tmp_path / "ours", *names)
    assert weights(result) == expected and len(expected) == 3
    paths = re.findall(r"^path +(.*)", result.stderr, re.MULTILINE)
    resumes = torch.__version__ >= "2.6"  # before which the Trainer makes no second loader
    assert len(paths) >= 3 + resumes, result.stderr
    assert not [path for path in paths if "one sample" in path], result.stderr


def test_two_ranks_under_torchrun_are_checked_and_reach_the_same_weights(tmp_path):
    names = "accelerate", "lightning"
    for name in names:
        pytest.importorskip(name)
    expected = weights(torchrun(2, TRAINING, tmp_path / "torch", *names))
    result = run_isolated(
        *(sys.executable, *RUN, "--check", "-m", "torch.distributed.run", "--nnodes=1"),
        *("--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
        *(TRAINING, tmp_path / "ours", *names),
    )
    assert weights(result) == expected and len(expected) == 4
    assert "rank 1" in result.stderr and "identical to torch's" in result.stderr
    assert "not checked" not in result.stderr
