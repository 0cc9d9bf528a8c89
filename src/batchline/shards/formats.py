"""Which format some files are in, and which files of a folder are its data."""

import os
import re
from collections.abc import Iterable
from typing import Any

from batchline.files.formats import COMPRESSED
from batchline.shards import base
from batchline.shards.arrow import Arrow
from batchline.shards.base import Format
from batchline.shards.jsonl import JsonLines
from batchline.shards.parquet import Parquet
from batchline.shards.tar import Tar
from batchline.shards.tokens import Bin, Npy
from batchline.storage.stores import Entry

FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (Parquet, Arrow, Tar, JsonLines, Bin, Npy)
}
_BY_EXTENSION = {ending: name for name, kind in FORMATS.items() for ending in kind.extensions}
_NAMES = ", ".join(FORMATS)
_NEVER_EMPTY = ("parquet", "arrow", "tar", "npy")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?![a-z])")
_LEFTOVER = re.compile(r"(^|/)([._]|cache-[0-9a-f]{16})")


def format_by_name(url: str) -> str | None:
    name = _BY_EXTENSION.get(os.path.splitext(bare := COMPRESSED.sub("", url))[1].lower())
    return name if bare == url or name in ("tar", "jsonl") else None


def format_of(urls: Iterable[str], name: str | None, dtype: Any, length: int | None) -> Format:
    """The format of that `name`, or else the one that all `urls` are named after."""
    if name is None:
        examples = {format_by_name(url): url for url in urls}
        if None in examples:
            raise ValueError(
                f"the name of {examples[None]} does not tell its format. Pass format=, one of "
                f"{_NAMES}, or make an Arrow file of it with `batchline convert`."
            )
        name, *others = examples
        if others:
            raise ValueError(
                f"{examples[others[0]]} is {others[0]}, but {examples[name]} is {name}. Name the "
                "files of one format."
            )
    if name not in FORMATS:
        raise ValueError(f"format= is one of {_NAMES}, not {name!r}")
    if issubclass(kind := FORMATS[name], Bin):
        return kind(base.BLOCK_BYTES, dtype, length)
    if dtype is not None or length is not None:
        raise ValueError(f"dtype= and length= are for files of tokens, and these are {name}")
    return kind(base.BLOCK_BYTES)


def data_in(folder: str, entries: list[Entry], format: str | None) -> list[Entry]:
    """What is named like data, and is not hidden. Plain .json is mostly a note on the data."""
    named = {entry.url[len(folder) :]: entry for entry in entries}
    if any(name.startswith("_delta_log/") for name in named):
        raise ValueError(f"{folder} is a Delta table, which keeps deleted rows. Export it first.")
    folders = {name.rpartition("/")[0] for name in named}  # a store may mark one by an empty file
    visible = [
        name
        for name, entry in named.items()
        if not _LEFTOVER.search(name)
        and (entry.size or (name not in folders and format_by_name(name) in _NEVER_EMPTY))
    ]
    data = [name for name in visible if (kind := format_by_name(name)) and format in (None, kind)]
    data = [name for name in data if not name.endswith(".json")] or data or visible
    if len(splits := {*_SPLIT.findall(" ".join(data).lower())}) > 1:
        raise ValueError(
            f"{folder} holds the splits {sorted(splits)}, which should not be one table. Name the "
            f"files with a pattern, such as {folder}**/*{os.path.splitext(data[0])[1]}."
        )
    return [named[name] for name in data]
