"""What shuffling by blocks fetches, how well it mixes, and how soon it starts.

Nodes are simulated: each rank's real plan is made for sparse token files, in 4,096 blocks of 4 MB
and 1,024 rows, and a node is charged once for each block that its ranks read or ask for. The
mixture has the same blocks, as three sources of 60%, 30% and 10%. Labels are counted in one epoch
of 64 Parquet files, each of one class and eight row groups. The large index is of 10,000 sparse
files and 960,000 blocks, which are read in place. It is timed in a new process, from `Shards` to
the first batch, and memory is the growth of that process's peak resident size.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import parquet

import batchline as bl
from batchline.engine.loader import spec_of
from batchline.numpy import DataLoader
from batchline.order import Position
from benchmarks.harness import OURS, record

BLOCK_BYTES, BLOCK_ROWS, BLOCKS = 4 << 20, 1024, 4096
FULL = "a full shuffle"


def sparse_files(folder: Path, count: int, size: int) -> Path:
    folder.mkdir()
    for number in range(count):
        with (folder / f"{number:05}.bin").open("wb") as file:
            file.truncate(size)
    return folder


def tokens(folder: Path, blocks: int) -> bl.Shards:
    length = BLOCK_BYTES // BLOCK_ROWS // 2
    return bl.Shards(sparse_files(folder, blocks, BLOCK_BYTES), dtype="uint16", length=length)


def fetched(dataset: Any, nodes: int, ranks: int, batch_size: int) -> dict[str, float]:
    """By all nodes in an epoch, over the data's size."""
    world_size, shuffled = nodes * ranks, np.random.default_rng(0).permutation(len(dataset))
    ours, full = np.zeros((2, nodes, BLOCKS), bool)
    reads = np.zeros(len(dataset), np.int64)
    for rank in range(world_size):
        spec = spec_of(DataLoader(dataset, batch_size, True, seed=0, shard=(rank, world_size)))
        tasks = list(spec.order.plan(0, Position()).tasks(0, spec.batching))
        np.add.at(reads, np.concatenate([task.keys[: task.num_real] for task in tasks]), 1)
        rows = np.concatenate([task.keys for task in tasks])
        expected = [task.expected for task in tasks if task.expected is not None]
        ours[rank // ranks, np.concatenate([rows // BLOCK_ROWS, *expected])] = True
        full[rank // ranks, shuffled[rank::world_size] // BLOCK_ROWS] = True
    assert (reads == 1).all()
    return {OURS: int(ours.sum()) / BLOCKS, FULL: int(full.sum()) / BLOCKS}


def measure_nodes(folder: Path) -> None:
    alone, sizes = tokens(folder / "all", BLOCKS), {"web": 2458, "code": 1228, "books": 410}
    mix = bl.Mix({name: tokens(folder / name, size) for name, size in sizes.items()}, sizes)
    for name, dataset, ranks, batch_size in [
        ("One source", alone, 8, 32),
        ("A mixture", mix, 8, 32),
        ("Small steps", alone, 1, 8),
    ]:
        for nodes in (2, 3, 7, 32):
            work = f"{name}, fetched by {nodes} nodes of {ranks} × {batch_size} rows a step"
            record(work, "× the data", fetched(dataset, nodes, ranks, batch_size), at_most=1.15)
    for nodes in (31, 100):  # which do not divide the order's 128 runs
        work = f"One source, fetched by {nodes} nodes of 1 × 256 rows a step"
        record(work, "× the data", fetched(alone, nodes, 1, 256))


def measure_labels(folder: Path) -> None:
    folder.mkdir()
    for label in range(64):
        table = pa.table({"label": np.full(1000, label)})
        parquet.write_table(table, folder / f"{label:02}.parquet", row_group_size=125)
    shards, figures = bl.Shards(folder, cache=folder / ".cache"), {}
    for name, labels in {OURS: shards["label"], FULL: np.asarray(shards["label"])}.items():
        batches = list(DataLoader(labels, 64, True, seed=0))
        assert (np.bincount(np.concatenate(batches)) == 1000).all()
        figures[name] = statistics.fmean(len(set(batch.tolist())) for batch in batches)
    record("Labels in a batch of 64, from class-sorted files", "labels", figures, at_least=32)


def first_batch(folder: str, cursor: int) -> None:
    """Prints seconds and megabytes. This runs in a process of its own."""
    shards_class, process = bl.Shards, psutil.Process()  # imports are not counted
    before, start = process.memory_info().rss, time.perf_counter()
    shards = shards_class(folder, dtype="uint16", length=200, index=f"{folder}.index")
    loader = DataLoader(shards, 64, True, seed=0, shard=(5, 256) if cursor else False)
    loader.load_state_dict({**loader.state_dict(), "cursor": cursor})
    batch = next(iter(loader))
    seconds = time.perf_counter() - start
    assert len(shards) == 10**10 and batch["tokens"].shape == (64, 200)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(json.dumps([seconds, (peak - before) / 1e6]))


def measure_start(folder: Path) -> None:
    sparse_files(folder, 10_000, 10**6 * 400)
    index = ["index", folder, "--dtype=uint16", "--length=200", f"--output={folder}.index"]
    subprocess.run([sys.executable, "-m", "batchline", *index], check=True, capture_output=True)
    for work, cursor in ("First batch", 0), ("First batch at 90%, on 256 ranks,", 9 * 10**9):
        call = f"from {__spec__.name} import first_batch; first_batch({str(folder)!r}, {cursor})"
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", call])) for _ in range(5)]
        seconds, megabytes = np.median(runs, axis=0).tolist()
        record(f"{work} of 10¹⁰ rows: time", "s", {OURS: seconds}, at_most=2)
        record(f"{work} of 10¹⁰ rows: memory", "MB", {OURS: megabytes}, at_most=200)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        measure_start(Path(name, "large"))
        measure_labels(Path(name, "sorted"))
        measure_nodes(Path(name))


if __name__ == "__main__":
    main()
