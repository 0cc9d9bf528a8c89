"""Timing contenders in turns, and recording what came out.

A workload checks that its contenders give the same data, calls `race`, then calls `record`. Every
figure is a cost: lower is better. A contender is named "library" or "library: setting", and each
library counts at its best setting.
"""

import gc
import json
import operator
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "benchmarks"
SHARED = Path(os.environ.get("BATCHLINE_SHARED", ROOT.parent / "shared"))
OURS = "batchline"
SCALES = {"s": 1, "ms": 1e3, "µs": 1e6}


def shared(name: str) -> Path:
    """Real data, such as `shared("data/olid")`. Without it the workload ends, and says why."""
    if not (SHARED / name).exists():
        print(f"skipped: {name} is not in the folder that BATCHLINE_SHARED names")
        sys.exit(0)
    return SHARED / name


def epoch(loader: Iterable[object], count: int = 1) -> Callable[[], int]:
    """A contender that runs `count` whole epochs of `loader`, and counts batches."""

    def run() -> int:
        batches = 0
        for _ in range(count):
            for _ in loader:
                batches += 1
        return batches

    return run


def race(
    contenders: Mapping[str, Callable[[], int]],
    unit: str = "µs",
    rounds: int = 7,
    patience_s: float = 6.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The time, in `unit`, that each contender takes for one of the things it counts.

    Contenders take turns, and one that has used `patience_s` sits the remaining rounds out. A
    shared machine's speed can double between rounds, so times are compared only within a round:
    each figure is batchline's median, times the median of that contender's ratios to it.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        gc.collect()
        for name, run in contenders.items():
            if spent[name] < patience_s:
                start = clock()
                count = run()
                elapsed = clock() - start
                spent[name] += elapsed
                times[name].append(elapsed / count * SCALES[unit])
    ours = times[next((name for name in times if name.startswith(OURS)), next(iter(times)))]
    return {
        name: statistics.median(ours) * statistics.median(map(operator.truediv, values, ours))
        for name, values in times.items()
    }


def record(
    work: str,
    unit: str,
    figures: Mapping[str, float],
    *,
    speedups: Mapping[str, float] | None = None,
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    """Print and save one row of results, with a verdict on each target.

    Args:
        work: What was done.
        unit: Of the figures, such as "µs a batch" or "MB".
        figures: Each contender's cost.
        speedups: For some peers, the least ratio of their cost to ours that meets the target.
        at_most: A target for our own figure.
        at_least: The same, for the rare figure that is no cost.
    """
    best: dict[str, tuple[float, str]] = {}
    for name, figure in figures.items():
        library, _, setting = name.partition(": ")
        best[library] = min(best.get(library, (figure, setting)), (figure, setting))
    ours = best[OURS][0]
    targets = [
        (f"{least:.3g}× {peer}", best[peer][0] >= least * ours)
        for peer, least in (speedups or {}).items()
    ]
    if at_most is not None:
        targets.append((f"at most {at_most:g}", ours <= at_most))
    if at_least is not None:
        targets.append((f"at least {at_least:g}", ours >= at_least))

    print(f"\n{work} ({unit})")
    for name, figure in figures.items():
        print(f"  {name:<44}{figure:>12,.2f}" + (f"{figure / ours:>10.2f}×" if ours > 0 else ""))
    for target, met in targets:
        print(f"  target {target}: {'met' if met else 'MISSED'}", flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    _rows.append({"work": work, "unit": unit, "best": best, "targets": targets})
    (RESULTS / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps(_rows, indent=1))


_rows: list[dict[str, object]] = []
