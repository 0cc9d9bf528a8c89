"""Rewrites benchmarks/README.md, docs/performance.md and the chart from the latest results.

A workload that has no results keeps its section.
"""

import ast
import json
import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness import OURS, RESULTS, ROOT

WORKLOADS = Path(__file__).parent / "workloads"
HEADER = "| Work | batchline | Peers, and their ratio to batchline | Targets |\n|---|---|---|---|"
IN_THE_MANUAL = (
    "TensorDataset of 200k × (10, 5), batch 32",
    "100k token sequences",
    "A dataset with no fast path",
    "Two workers, ",
    "JPEGs of 500 px",
    "First batch after a resume, 10M rows: time",
)

Row = dict[str, Any]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2) + 0:.3g}"


def table_row(row: Row) -> str:
    ours = row["best"][OURS][0]
    is_time = row["unit"].split()[0] in ("s", "ms", "µs")
    peers = [
        f"{name}{f' ({setting})' if setting else ''} {number(cost)}"
        + (f" = {number(cost / ours)}×" if is_time else "")
        for name, (cost, setting) in row["best"].items()
        if name != OURS
    ]
    targets = [f"{target}: {'met' if met else '**missed**'}" for target, met in row["targets"]]
    cells = row["work"], f"{number(ours)} {row['unit']}", "<br>".join(peers), "<br>".join(targets)
    return f"| {' | '.join(cells)} |"


def section(name: str, rows: list[Row]) -> str:
    docstring = ast.get_docstring(ast.parse((WORKLOADS / f"{name}.py").read_text())) or ""
    table = "\n".join([HEADER, *map(table_row, rows)])
    return f"### {name}\n\n{' '.join(docstring.split())}\n\n{table}\n"


def draw(rows: list[Row], path: Path) -> None:
    pipelines = (row for row in rows if row["unit"] == "µs of CPU a batch")
    speedups = sorted((x["best"]["torch"][0] / x["best"][OURS][0], x["work"]) for x in pipelines)
    ratios, titles = zip(*speedups, strict=True)
    figure = Figure(figsize=(9, 0.21 * len(titles) + 0.8), layout="constrained")
    axes, median = figure.subplots(), statistics.median(ratios)
    bars = axes.barh(titles, [ratio - 1 for ratio in ratios], left=1, color="#2a6f97")
    axes.bar_label(bars, [f"{ratio:.{ratio < 10:d}f}×" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="0.5", linewidth=1)
    axes.axvline(median, color="#c8553d", linestyle="--", label=f"median, {median:.1f}×")
    axes.set(xlabel="Times faster than torch's DataLoader", xscale="log", ymargin=0.01)
    axes.set_xlim(0.8, 2 * max(ratios))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="y", labelsize=8)
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    if not results:
        raise SystemExit("there are no results: run `make bench` first")
    path = ROOT / "benchmarks" / "README.md"
    start, *old = re.split(r"\n(?=### )", path.read_text())
    sections = {text.split()[1]: text for text in old}
    sections |= {name: section(name, rows) for name, rows in results.items()}
    path.write_text(full := "\n".join([start, *(sections[name] for name in sorted(sections))]))

    rows = [x for work in IN_THE_MANUAL for x in full.splitlines() if x.startswith(f"| {work}")]
    lines = [*HEADER.splitlines(), *rows]
    table = "".join(f"{line[:-1].rpartition('|')[0]}|\n" for line in lines)  # without the targets
    path, marks = ROOT / "docs" / "performance.md", ("<!-- peers -->\n", "<!-- end of peers -->")
    before, after = re.split(".*".join(marks), path.read_text(), flags=re.DOTALL)
    path.write_text(f"{before}{marks[0]}\n{table}\n{marks[1]}{after}")
    if "pipelines" in results:
        draw(results["pipelines"], ROOT / "docs" / "speedups.svg")


if __name__ == "__main__":
    main()
