"""Which files a path stands for, and which format they are in."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote

from batchline.errors import warn
from batchline.files.base import Options

Path: TypeAlias = str | os.PathLike[str]
Partition: TypeAlias = dict[str, str | None]
"""The values that folders named like key=value give to all rows of a file."""


class Format(NamedTuple):
    extensions: tuple[str, ...]
    reader: str
    """Its module and class. It is imported only if needed, so that Arrow opens quickly."""
    options: tuple[str, ...] = ()
    """Those that apply to it, beyond the ones that apply to all."""


_TEXT = ("names", "encoding")
_DELIMITED = (*_TEXT, "delimiter", "decimal", "quoted", "header", "skip_rows", "empty_rows")
FORMATS = {
    "csv": Format((".csv", ".data"), "delimited:Delimited", _DELIMITED),
    "tsv": Format((".tsv", ".tab"), "delimited:Delimited", _DELIMITED),
    "jsonl": Format((".jsonl", ".ndjson"), "json_tables:Json", ("encoding", "field")),
    "json": Format((".json",), "json_tables:Json", ("encoding", "field")),
    "conll": Format((".conll",), "lines:Conll", _TEXT),
    "conllu": Format((".conllu",), "lines:Conll", _TEXT),
    "text": Format((".txt",), "lines:Lines", _TEXT),
    "parquet": Format((".parquet", ".pq"), "stored:Stored"),
    "arrow": Format((".arrow", ".feather", ".ipc"), "stored:Stored"),
}
_BY_CONTENT = {b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow", b"PAR1\x15": "parquet"}
COMPRESSED = re.compile(r"(?i)\.(gz|bz2|zstd?)$")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_MARKER = re.compile(r"_(SUCCESS|(common_)?metadata|(started|committed)_\d+)")
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\b")


def find_files(paths: Path | Iterable[Path]) -> list[tuple[str, Partition]]:
    """The files that a path, a pattern or a list of them names. Matches come in natural order."""
    files: list[tuple[str, Partition]] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        given = os.path.expanduser(given)
        for path in [given] if os.path.exists(given) else _matches(given):
            files += _folder(path) if os.path.isdir(path) else [(path, {})]
    for file, _ in files:
        if os.path.exists(file) and not os.path.isfile(file):
            raise ValueError(f"{file} is a pipe or a device, which cannot be read twice. Save it.")
    if not files:
        raise ValueError("the list of files is empty")
    return files


def _folder(folder: str) -> list[tuple[str, Partition]]:
    """The files of a folder that Hugging Face, Spark, Hive or pyarrow wrote as one table."""
    if saved := _saved_dataset(folder):
        return [(path, {}) for path in saved]
    if os.path.exists(os.path.join(folder, "_delta_log")):
        raise ValueError(f"{folder} is a Delta table, which keeps deleted rows. Export it first.")
    finished = os.path.exists(os.path.join(folder, "_SUCCESS"))
    files = [*_walk(folder, {})]
    names = [os.path.basename(path) for path, _ in files]
    parts = finished or all(keys or format_by_name(path) == "parquet" for path, keys in files)
    splits = {*re.findall("train|test|valid", " ".join(names))}
    if not (files and parts) or len(splits) > 1 or any(os.path.isdir(path) for path, _ in files):
        example = os.path.join(folder, f"*{os.path.splitext(names[0])[1] if names else '.csv'}")
        raise IsADirectoryError(
            f"{folder} is a folder, and may not be one table. Name its files, as in {example}."
        )
    # Spark leaves an empty file for a task that had no rows.
    return [(path, keys) for path, keys in files if not finished or os.path.getsize(path)]


def _walk(folder: str, keys: Partition) -> Iterator[tuple[str, Partition]]:
    key, equals, value = os.path.basename(os.path.normpath(folder)).partition("=")
    if equals:
        keys = {**keys, unquote(key): None if value == _NO_VALUE else unquote(value)}
    for name in sorted(os.listdir(folder), key=_natural):
        if os.path.isdir(path := os.path.join(folder, name)) and "=" in name and name[0] != ".":
            yield from _walk(path, keys)
        elif not name.startswith((".", "_")):
            yield path, keys


def _saved_dataset(folder: str) -> list[str]:
    """The files of a Hugging Face dataset, if its `save_to_disk` wrote this folder."""
    try:
        with open(os.path.join(folder, "state.json"), "rb") as file:
            names = [entry["filename"] for entry in json.load(file)["_data_files"]]
        return [os.path.join(folder, os.path.basename(name)) for name in names]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def _matches(pattern: str) -> list[str]:
    found = sorted(glob.glob(pattern, recursive=True), key=_natural)
    found = [path for path in found if not _MARKER.fullmatch(os.path.basename(path))]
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
    extension = os.path.splitext(COMPRESSED.sub("", path))[1].lower()
    return next((name for name, form in FORMATS.items() if extension in form.extensions), None)


def format_of(path: str, start: bytes, options: Options) -> str:
    """The format that the user gave, else that of the file's first bytes or of its name."""
    if options.format not in (None, *FORMATS):
        raise ValueError(f"format= is one of {', '.join(FORMATS)}, not {options.format!r}")
    found = next((name for magic, name in _BY_CONTENT.items() if start.startswith(magic)), None)
    if found := options.format or found or format_by_name(path) or (options.delimiter and "csv"):
        return found
    raise ValueError(
        f"the name of {path} does not tell its format. Pass format=, one of {', '.join(FORMATS)}."
    )


def _natural(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], path
