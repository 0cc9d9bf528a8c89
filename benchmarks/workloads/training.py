"""The examples from start to finish, as a user runs them: imports, reading, training and scoring.

Each runs once with its default options, on one thread. The language model stops after 200 steps;
its whole run is on its own page.
"""

import os
import subprocess
import sys
import time

from benchmarks.harness import OURS, ROOT, record, shared
from tests.isolation import torchrun


def run(script: str, *arguments: object) -> None:
    command = [sys.executable, ROOT / "examples" / script, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    etth1, olid, omniglot, ptb = (shared(f"data/{n}") for n in ("etth1", "olid", "omniglot", "ptb"))
    examples = {
        "sequence_classifier.py": lambda: run("sequence_classifier.py"),
        "distributed.py, two ranks": lambda: torchrun(2, ROOT / "examples" / "distributed.py"),
        "forecasting.py": lambda: run("forecasting.py", "--data", etth1),
        "multitask.py": lambda: run("multitask.py", "--data", olid),
        "reidentification.py": lambda: run("reidentification.py", "--data", omniglot),
        "language_model.py, 200 steps": lambda: run(
            "language_model.py", "--data", ptb, "--max-steps", 200
        ),
    }
    for name, example in examples.items():
        start = time.perf_counter()
        example()
        record(f"End to end: {name}", "s", {OURS: time.perf_counter() - start})


if __name__ == "__main__":
    main()
