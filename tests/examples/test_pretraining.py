"""The example reads from a real S3 server, is killed on two ranks, and ends on three."""

import json
import os
import re
import subprocess
import sys
import time
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.helpers import run_python
from tests.stores.server import launch, serve

EXAMPLE, NAMES = "examples/pretraining.py", ("code", "prose", "sums")


def logged(folder):
    """For each rank, the checksums of each step's rows."""
    files = (path.read_text().split("\n")[:-1] for path in sorted(folder.glob("rank*.jsonl")))
    return [{line["step"]: line["rows"] for line in map(json.loads, lines)} for lines in files]


def run_twice(folder):
    """This runs where there is only loopback. Each run has an empty cache, as on a new machine."""

    def start(ranks, run):
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        local = ["--nnodes=1", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        options = ["--checkpoint", folder / "model.pt", "--trace", folder / run]
        cache = {"BATCHLINE_CACHE": str(folder / run / "cache")}
        return subprocess.Popen(
            [*torchrun, *local, EXAMPLE, store.s3("corpus"), *options],
            env=os.environ | store.environment | cache,
        )

    with serve() as server, server.store() as store:
        store.upload(folder / "corpus", "corpus/")
        first = start(2, "first")
        while not any(50 in steps for steps in logged(folder / "first")):
            assert first.poll() is None
            time.sleep(0.01)
        for rank in psutil.Process(first.pid).children():
            with suppress(psutil.NoSuchProcess):
                rank.kill()
        assert first.wait() != 0
        (folder / "killed.pt").write_bytes((folder / "model.pt").read_bytes())
        assert start(3, "second").wait() == 0


def test_every_row_is_trained_on_once_and_as_scheduled(tmp_path):
    for module in ("boto3", "moto", "obstore"):
        pytest.importorskip(module)
    run_python(EXAMPLE, tmp_path / "corpus", "--write")
    output = launch("-m", __name__, tmp_path).stdout

    stored = {}
    for name in NAMES:
        text = b"".join(path.read_bytes() for path in (tmp_path / "corpus" / name).iterdir())
        stored[name] = [zlib.crc32(text[start : start + 64]) for start in range(0, len(text), 64)]
    first, second = logged(tmp_path / "first"), logged(tmp_path / "second")
    saved = torch.load(tmp_path / "killed.pt")["loader"]["cursor"] // 48
    assert (len(first), len(second)) == (2, 3) and 40 <= saved < 160
    assert all(list(steps) == list(range(saved, 160)) for steps in second)
    # What was trained on after the checkpoint was lost with the kill.
    steps = [[r for rank in (first if n < saved else second) for r in rank[n]] for n in range(160)]
    assert Counter(row for rows in steps for row in rows) == Counter(sum(stored.values(), []))  # noqa: RUF017

    sets = {name: set(rows) for name, rows in stored.items()}
    for number, rows in enumerate(steps):
        for name, due in zip(NAMES, (36, 12, 0) if number < 96 else (16, 16, 16), strict=True):
            others = set().union(*(sets[other] for other in NAMES if other != name))
            possible = [row for row in rows if row in sets[name]]  # a blank row may be anyone's
            assert sum(row not in others for row in possible) <= due <= len(possible)

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 2.5 and losses[-1] < losses[0]
    assert re.findall(r"(\w+) +[\d,]+ rows, 1.00 laps", output) == list(NAMES)
    assert int(re.search(r"MB in (\d+) block", output)[1]) < 120


def test_without_torchrun_it_says_so():
    assert "with torchrun" in run_python(EXAMPLE, "corpus", check=False).stderr


if __name__ == "__main__":
    run_twice(Path(sys.argv[1]))
