"""The peak memory of `convert` and `inspect`, on small files that unpack to 300 MB or more.

Each command runs in a new process, and the figure is that process's peak resident memory, Python
and pyarrow included. The Parquet and Arrow files repeat a text of 40 kB, the array holds irregular
chats, and the longest lines are just under the limit of 64 MiB.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather, parquet

from benchmarks.harness import record
from benchmarks.workloads.json_file import chat

# A child's peak starts at its parent's size, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def compress(path: Path, parts: Iterable[bytes]) -> None:
    with pa.output_stream(path, "zstd") as file:
        for part in parts:
            file.write(part)


def write_files(folder: Path) -> dict[str, Path]:
    texts = pa.table(
        {"text": pa.DictionaryArray.from_arrays(np.zeros(16_384, "i4"), ["x" * 40_000])}
    )
    parquet.write_table(texts, folder / "a.parquet", store_schema=False)
    feather.write_feather(texts, folder / "a.arrow")
    chats = json.dumps([chat(number, "word " * 200) for number in range(1000)])[1:-1].encode()
    compress(folder / "a.json.zst", [b"[", *[chats + b","] * 60, chats, b"]"])
    files = {
        "Parquet of repeated text": folder / "a.parquet",
        "an Arrow dictionary": folder / "a.arrow",
        "a JSON array in zstd": folder / "a.json.zst",
    }
    for size in (16, 63):
        line = b'{"text": "' + b"word" * (size << 18) + b'"}\n'
        files[f"JSON lines of {size} MiB in zstd"] = path = folder / f"{size}.jsonl.zst"
        compress(path, [line] * (320 // size))
    return files


def peak_megabytes(*arguments: str | os.PathLike[str]) -> float:
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "batchline.cli", *arguments]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return peak / 1e6 * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.arrow")
        for kind, path in write_files(Path(folder)).items():
            for command, *rest in (["convert", path, output], ["inspect", path]):
                figures = {"batchline": peak_megabytes(command, *rest)}
                record(f"{command} of {kind}: peak memory", "MB", figures, at_most=500)
                output.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
