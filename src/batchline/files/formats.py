"""Which files a path stands for, and which format they are in."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from batchline.errors import warn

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
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\b")


def find_files(paths: Path | Iterable[Path]) -> list[str]:
    """The files that a path, a pattern or a list of them names. Matches come in natural order."""
    files = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.path.expanduser(path)
        files += (_saved_dataset(path) or [path]) if os.path.exists(path) else _matches(path)
    for file in files:
        if os.path.isdir(file):
            example = os.path.join(file, "*.csv")
            raise IsADirectoryError(f"{file} is a folder. Name its files, as in {example}.")
        if not os.path.isfile(file):
            raise ValueError(f"{file} is a pipe or a device, which cannot be read twice. Save it.")
    if not files:
        raise ValueError("the list of files is empty")
    return files


def _saved_dataset(folder: str) -> list[str]:
    """The files of a Hugging Face dataset, if its `save_to_disk` wrote this folder."""
    try:
        with open(os.path.join(folder, "state.json"), "rb") as file:
            names = [entry["filename"] for entry in json.load(file)["_data_files"]]
        files = [os.path.join(folder, os.path.basename(name)) for name in names]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    for path in files:
        if not os.path.exists(path):
            raise FileNotFoundError(f"the dataset in {folder} lacks its file {path}")
    return files


def _matches(pattern: str) -> list[str]:
    found = sorted(glob.glob(pattern, recursive=True), key=_natural)
    if not found:
        raise FileNotFoundError(f"there is no file that matches {pattern}")
    caches = [path for path in found if _CACHE.fullmatch(os.path.basename(path))]
    if 0 < len(caches) < len(found):
        raise ValueError(
            f"{pattern} also matches {caches[0]}, where Hugging Face datasets keeps the result of "
            "a map or a filter. Name the folder of save_to_disk itself, or narrow the pattern."
        )
    shards = Counter(match.groups() for match in map(_SHARD.match, found) if match)
    for (name, total), count in shards.items():
        if count < int(total):
            warn(
                f"{pattern} matches only {count:,} of the {int(total):,} shards of {name}. If that "
                "is intended, list the files."
            )
    return found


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
