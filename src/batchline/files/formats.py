"""Which files a path stands for, and which format they are in."""

import glob
import os
import re
from collections.abc import Iterable
from typing import TypeAlias

Path: TypeAlias = str | os.PathLike[str]

EXTENSIONS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
}
FORMATS = tuple(dict.fromkeys(EXTENSIONS.values()))


def find_files(paths: Path | Iterable[Path]) -> list[str]:
    """The files that a path, a pattern or a list of them names. Matches come in natural order."""
    files = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.path.expanduser(path)
        found = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        if not found:
            raise FileNotFoundError(f"there is no file that matches {path}")
        files += sorted(found, key=_natural)
    for file in files:
        if os.path.isdir(file):
            example = os.path.join(file, "*.csv")
            raise IsADirectoryError(f"{file} is a folder. Name its files, as in {example}.")
        if not os.path.isfile(file):
            raise ValueError(f"{file} is a pipe or a device, which cannot be read twice. Save it.")
    if not files:
        raise ValueError("the list of files is empty")
    return files


def format_by_name(path: str) -> str | None:
    return EXTENSIONS.get(os.path.splitext(path.lower().removesuffix(".gz"))[1])


def format_of(path: str, given: str | None) -> str:
    """The format that the user gave, else that of the file's first bytes or of its name."""
    if given is not None and given not in FORMATS:
        raise ValueError(f"format= is one of {', '.join(FORMATS)}, not {given!r}")
    with open(path, "rb") as file:
        start = file.read(8)
    by_content = {b"ARROW1\0\0": "arrow", b"PAR1\x15": "parquet", b"\xff\xff\xff\xff": "arrow"}
    found = next((name for magic, name in by_content.items() if start.startswith(magic)), None)
    if (found := given or found or format_by_name(path)) is None:
        raise ValueError(
            f"the name of {path} does not tell its format. Pass format=, one of "
            f"{', '.join(FORMATS)}."
        )
    return found


def _natural(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], path
