"""Reading clean CSV files of about 100 MB into a table, against pyarrow's reader alone.

One file has an id, six floats and a label; the other has an id, a quoted sentence and a label.
pyarrow runs with its defaults, on all cores and on one, and checks none of what batchline does.
Growth is the time for a byte of the whole file over that for a byte of a tenth of it, so 1 is
linear. The files are in the page cache.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import batchline as bl
from benchmarks.harness import race, record

ROWS = 100_000  # in a tenth of a file


def tables() -> dict[str, pa.Table]:
    rng = np.random.default_rng(0)
    words = np.array([f"word{number}" for number in range(5000)] + ["café,", "well,"] * 100)
    sentences = [
        " ".join(words[rng.integers(len(words), size=n)]) for n in rng.integers(2, 19, ROWS)
    ]
    floats = {f"x{number}": rng.normal(size=ROWS).round(12) for number in range(6)}
    ids, labels = np.arange(ROWS), rng.integers(10, size=ROWS)
    return {
        "numbers": pa.table({"id": ids, **floats, "label": labels}),
        "text": pa.table({"id": ids, "text": sentences, "label": labels}),
    }


def reading(read: Callable[..., object], path: Path, **options: object) -> Callable[[], int]:
    def run() -> int:
        read(path, **options)
        return 1

    return run


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.csv"), Path(folder, "large.csv")
        for kind, table in tables().items():
            csv.write_csv(table, small)
            csv.write_csv(pa.concat_tables([table] * 10), large)
            ours, theirs = bl.read(large), csv.read_csv(large)
            assert ours.column_names == theirs.column_names
            for name in ours.column_names:
                assert np.array_equal(ours[name], theirs[name].to_numpy())
            del ours, theirs

            serial = csv.ReadOptions(use_threads=False)
            contenders = {
                "batchline": reading(bl.read, large),
                "pyarrow: threads": reading(csv.read_csv, large),
                "pyarrow: one thread": reading(csv.read_csv, large, read_options=serial),
                "tenth": reading(bl.read, small),
            }
            times = race(contenders, "ms")
            growth = times["batchline"] / times.pop("tenth") / 10
            work = f"Reading a CSV file of {kind}, {large.stat().st_size / 1e6:.0f} MB"
            record(work, "ms", times, speedups={"pyarrow": 0.5})
            record(f"{work}: growth from a tenth", "× linear", {"batchline": growth}, at_most=1.5)


if __name__ == "__main__":
    main()
