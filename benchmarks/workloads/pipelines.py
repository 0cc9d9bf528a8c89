"""Ordinary pipelines, with only the import changed, on real data and published tokenizers.

Each is read for shuffled epochs of up to 3,200 samples at batch 32, after a check that both loaders
give the same batches, which also pays for analysis. The figure is the CPU time of all the process's
threads, without workers. Epochs of five batches are timed in the same way. With two persistent
workers on each side, and with two new ones in each epoch, it is wall time. Analysis is the time
that a new loader spends on planning, with its caches emptied. Of these last four, the row is for
the pipeline that does worst. After the first epoch, a tokenizer's words are all remembered, so one
is also timed from a new loader. torch has one thread. The flowers are 150 JPEGs of about 500 px.
"""

import gc
import pickle
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
import torch
from torch.utils import data as stock
from transformers import AutoTokenizer

from batchline.torch import DataLoader
from batchline.torch.vectorize import program, runner, syntax
from batchline.torch.vectorize.checks import identical
from batchline.torch.vectorize.libraries import _decoding
from batchline.torch.vectorize.pipeline import plan, trace
from benchmarks.harness import epoch, race, record, shared
from benchmarks.pipelines import PIPELINES, Data

ROWS = 3200
MODELS = {
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
}
LOADERS = {"batchline": DataLoader, "torch": stock.DataLoader}
ANALYSING = [
    (runner.Vectorized, "_analyse"),
    *((plan.Planner, name) for name in ("__init__", "trace", "from_examples")),
]
CACHES = syntax._definition, program._compiled, trace._parsed, trace._compiled


def first_batches(loader: Any) -> list[Any]:
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return pickle.loads(pickle.dumps([*islice(loader, 4)]))  # as torch's workers send them


def compare(arguments: dict[str, Any], epochs: int = 1, **options: Any) -> dict[str, float]:
    loaders = {name: kind(**arguments) for name, kind in LOADERS.items()}
    assert identical(*map(first_batches, loaders.values()))
    gc.freeze()  # or collecting between rounds takes longer than the rounds
    return race({name: epoch(loader, epochs) for name, loader in loaders.items()}, **options)


@contextmanager
def seconds_in(*functions: tuple[Any, str]) -> Iterator[list[float]]:
    """Gives a list that gets the CPU time of each call of these attributes."""
    spent = []

    def timed(function: Any) -> Any:
        def run(*args: Any) -> Any:
            start = time.process_time()
            try:
                return function(*args)
            finally:
                spent.append(time.process_time() - start)

        return run

    with ExitStack() as stack:
        for owner, name in functions:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def analysis_ms(arguments: dict[str, Any]) -> float:
    times = []
    for _ in range(3):
        for cache in CACHES:
            cache.cache_clear()
        with seconds_in(*ANALYSING) as spent:
            list(islice(DataLoader(**arguments), 2))
        times.append(1e3 * sum(spent))
    return statistics.median(times)


def share_beside_decoding(arguments: dict[str, Any]) -> float:
    loader = DataLoader(**arguments)
    epoch(loader, 4)()  # the next three have no spot check
    start = time.process_time()
    with seconds_in((_decoding, "_decode_jpeg")) as spent:
        epoch(loader, 3)()
    return 100 * (1 - sum(spent) / (time.process_time() - start))


def speedup(figures: dict[str, float]) -> float:
    return figures["torch"] / figures["batchline"]


def main(scratch: Path) -> None:
    datasets.disable_progress_bars()
    torch.set_num_threads(1)  # idle threads spin, which would count against torch
    data = Data(shared, lambda name: AutoTokenizer.from_pretrained(MODELS[name]), scratch, ROWS)
    others: dict[tuple[str, float], dict[str, Any]] = defaultdict(dict)
    analyses, speedups = {}, []
    for name in sys.argv[1:] or PIPELINES:
        pipeline = PIPELINES[name]
        arguments, title = pipeline.arguments(data), pipeline.title
        figures = compare(arguments, rounds=9, patience_s=8, clock=time.process_time)
        record(title, "µs of CPU a batch", figures, speedups={"torch": pipeline.target})
        speedups.append(speedup(figures))
        short = arguments | {
            "shuffle": False,
            "sampler": range(min(160, len(arguments["dataset"]))),
        }
        repeats = max(1, min(10, int(20_000 / figures["torch"])))
        workers = arguments | {"num_workers": 2}
        is_folder, lasting = title.startswith("ImageFolder: the"), {"persistent_workers": True}
        found = {
            ("epochs of five batches", 0.97): compare(
                short, repeats, rounds=21, patience_s=1, clock=time.process_time
            ),
            ("two new workers each", 1): compare(workers, patience_s=1),
            ("two persistent workers each", 1): compare(
                workers | lasting, rounds=9, patience_s=6 if is_folder else 1
            ),
        }
        for (setting, least), figures in found.items():
            others[setting, least][title] = figures
            print(f"  {setting}: {speedup(figures):.2f}×")
        if name == "tokenizer_in_getitem":
            anew = {
                key: lambda x=kind, a=arguments: epoch(x(**a))() for key, kind in LOADERS.items()
            }
            figures = race(anew, rounds=5, clock=time.process_time)
            record(
                f"{title}: a new loader's first epoch",
                "µs a batch",
                figures,
                speedups={"torch": 2.5},
            )
        if is_folder:
            figures = found["two persistent workers each", 1]
            record(f"{title}, two workers each", "µs a batch", figures, speedups={"torch": 2})
            share = {"batchline": share_beside_decoding(arguments)}
            record(f"{title}: time beside decoding", "%", share, at_most=25)
        if name == "folder_evaluation":
            loaders = {
                key: DataLoader(**workers, **lasting, executor=kind)
                for key, kind in [("batchline", "auto"), ("on threads", "threads")]
            }
            figures = race({key: epoch(loader, 2) for key, loader in loaders.items()}, rounds=7)
            record(f"{title}, two workers", "µs a batch", figures, speedups={"on threads": 1})
        analyses[title] = analysis_ms(arguments)
        print(f"  analysis: {analyses[title]:.1f} ms")
    median = {"batchline": 100 / statistics.median(speedups), "torch": 100}
    record(
        f"The median of {len(speedups)} pipelines",
        "% of torch's time",
        median,
        speedups={"torch": 10},
    )
    for (setting, least), results in others.items():
        title = min(results, key=lambda title: speedup(results[title]))
        record(
            f"Worst with {setting}: {title}",
            "µs a batch",
            results[title],
            speedups={"torch": least},
        )
    title = max(analyses, key=analyses.__getitem__)
    record(f"Longest analysis: {title}", "ms", {"batchline": analyses[title]}, at_most=20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
