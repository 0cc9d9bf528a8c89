"""Converting a 4 GB CSV file of documents, opening the result, and iterating over all of it.

Each step runs in a new process, whose private memory (resident, and not backed by a file) is
sampled every 10 ms. Iterating is one shuffled epoch of the NumPy loader. Opening is timed with
pyarrow already imported, and includes fetching one row. Growth is the time for a byte of the whole
file over that for a byte of a tenth of it, so 1 is linear. The files need 9 GB of disk, and are
read into the page cache before each step. Without that, opening took up to 0.21 s here.
"""

import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow  # noqa: F401

import batchline as bl
from batchline import cli
from batchline.numpy import DataLoader
from benchmarks.harness import record

BLOCK_ROWS, BLOCKS = 10_000, 400  # a block is 10 MB


def write_csv(path: Path, blocks: int) -> None:
    lengths = np.random.default_rng(0).integers(20, 381, BLOCK_ROWS)
    block = "".join(f"{length},{'word ' * length}end\n" for length in lengths).encode()
    with path.open("wb") as file:
        file.write(b"words,text\n")
        file.writelines([block] * blocks)


def convert(path: Path, rows: int) -> None:
    assert cli.main(["convert", str(path.with_suffix(".csv")), str(path)]) == 0


def open_table(path: Path, rows: int) -> None:
    table = bl.read(path)
    assert len(table) == rows and table[rows - 1]["text"].endswith("word end")


def iterate(path: Path, rows: int) -> None:
    for batch in DataLoader(bl.read(path), batch_size=256, shuffle=True, seed=0):
        assert len(batch["text"][0]) == 5 * batch["words"][0] + 3
        rows -= len(batch["text"])
    assert rows == 0


def timed(step: Callable[[Path, int], None], path: Path, rows: int) -> float:
    start = time.perf_counter()
    step(path, rows)
    return time.perf_counter() - start


def cache(path: Path) -> None:
    """Read a file through, since a virtual machine may drop what was written from its cache."""
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def measure(step: Callable[[Path, int], None], path: Path, rows: int) -> tuple[float, float]:
    """The seconds that `step` takes in a new process, and that process's peak private megabytes."""
    peak = 0
    cache(path.with_suffix(".csv") if step is convert else path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds = pool.submit(timed, step, path, rows)
        process = psutil.Process(multiprocessing.active_children()[0].pid)
        while not seconds.done():
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
    return seconds.result(), peak / 1e6


def run_steps(blocks: int) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "documents.arrow")
        write_csv(path.with_suffix(".csv"), blocks)
        return [measure(step, path, blocks * BLOCK_ROWS) for step in (convert, open_table, iterate)]


def main() -> None:
    tenth, (converting, opening, iterating) = run_steps(BLOCKS // 10), run_steps(BLOCKS)
    record("Opening a 4 GB table", "s", {"batchline": opening[0]}, at_most=0.2)
    for work, (seconds, megabytes), (tenth_seconds, _) in [
        ("Converting a 4 GB CSV file", converting, tenth[0]),
        ("A shuffled epoch of a 4 GB table", iterating, tenth[2]),
    ]:
        growth = seconds / tenth_seconds / 10
        record(work, "s", {"batchline": seconds})
        record(f"{work}: private memory", "MB", {"batchline": megabytes}, at_most=500)
        record(f"{work}: growth from a tenth", "× linear", {"batchline": growth}, at_most=1.5)


if __name__ == "__main__":
    main()
