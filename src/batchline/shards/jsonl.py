"""JSON Lines, as `read` reads them. A block is some whole lines, or all of a compressed file."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import types

from batchline.files.base import Options, excerpt
from batchline.files.json_tables import Json
from batchline.files.opening import File
from batchline.files.text import MAX_ROW_BYTES
from batchline.shards.base import Format, Survey, is_packed, unpacked
from batchline.shards.contents import Contents, promoted, unfit
from batchline.sources.arrow_types import JSON, holds, is_json
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile

_AS_WRITTEN = pa.large_string()
_STEP = 1 << 16


class _Lines(Json):
    """Starts from the types of `schema`, and keeps those that it learns from block to block."""

    def __init__(self, schema: Any = None) -> None:
        super().__init__(Options(schema and schema.names, format="jsonl", encoding="utf-8"), ())
        self.known = dict(zip(schema.names, schema.types, strict=True)) if schema else {}

    def schema(self) -> Any:
        return pa.schema(self.known)

    def tables(self, url: str, text: bytes, line: int) -> list[Any]:
        """The records of `text`, which has `line` lines above it."""
        if (first := text.removeprefix(BOM_UTF8).lstrip()[:1]) == b"[":
            raise ValueError(
                f"{url}, line {line + 1}: this is an array, not a record of JSON Lines. Make an "
                "Arrow file of it with `batchline convert`."
            )
        try:
            return self._tables(url, text) if first else []
        except ValueError:
            _check_utf8(url, text, line)
            return self._tables(url, b"\n" * line + text)  # fails too, and names the right line

    def _tables(self, url: str, text: bytes) -> list[Any]:
        (file := File(url, text)).detected["format"] = "jsonl"
        return [piece.table for piece in self.pieces(file)]


def _check_utf8(url: str, text: bytes, line: int) -> None:
    """`read` would advise `encoding=`, which `Shards` lacks."""
    try:
        text.decode()
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
        raise ValueError(
            f"{url}, line {line + 1}: this is not UTF-8, and may be damaged or cut short. Save it "
            "as UTF-8, or make an Arrow file of it with `batchline convert`."
        ) from None


class JsonLines(Format):
    name, extensions = "jsonl", (".jsonl", ".ndjson", ".json")

    def survey(self, file: RangedFile) -> Survey:
        reader, contents, blocks, line = _Lines(), Contents(None), [], 0
        for start, stop, text in self._cut(file):
            tables = [*filter(len, reader.tables(file.url, text, line))]
            for table in tables:
                contents.widen(table.schema)
                contents.note(table)
            if rows := sum(map(len, tables)):
                blocks.append(Block(start, stop, line, rows, sum(part.nbytes for part in tables)))
            line += text.count(b"\n")
        contents.widen(reader.schema())
        return Survey(blocks, contents)

    def unpack(self, file: RangedFile, head: int, block: Block, schema: Any) -> Any:
        text, reader = unpacked(file.url, file.range(block.start, block.stop)), _Lines(schema)
        tables = reader.tables(file.url, text, block.first)
        for found, wanted in zip(reader.schema(), schema, strict=True):
            if found.type != wanted.type:
                raise unfit(file.url, found.name, wanted.type)
        return pa.concat_tables(tables)

    def shared_type(self, ours: Any, theirs: Any) -> Any:
        kinds = [kind for kind in (ours, theirs) if kind is not None and not types.is_null(kind)]
        if len(kinds) < 2:  # an object that is missing somewhere cannot be taken apart
            return JSON if any(map(types.is_struct, kinds)) else [*kinds, pa.null()][0]
        if not any(is_json(kind) or types.is_nested(kind) for kind in kinds):
            return pa.float64() if {*kinds} == {pa.int64(), pa.float64()} else _AS_WRITTEN
        if any(holds(kind, lambda part: types.is_struct(part) or is_json(part)) for kind in kinds):
            same_keys = all(map(types.is_struct, kinds)) and {*ours} == {*theirs}
            return ours if same_keys else JSON
        return JSON if (kind := promoted(ours, theirs)) is None else kind

    def remarks(self, schema: Any) -> list[str]:
        return [
            f"Column {excerpt(field.name)} is read as text, since its values are of several kinds, "
            "or too large for an integer."
            for field in schema
            if field.type == _AS_WRITTEN
        ]

    def _cut(self, file: RangedFile) -> Iterator[tuple[int, int, bytes]]:
        """Where each block starts and stops, and its text."""
        if is_packed(file):
            yield 0, file.size, unpacked(file.url, file.range(0, file.size))
            return
        start = 0
        while start < file.size:
            parts = [file.range(start, stop := start + self.block_bytes).to_pybytes()]
            while not parts[-1].endswith(b"\n") and stop < file.size:
                if len(parts) > 1 + MAX_ROW_BYTES // _STEP:
                    raise ValueError(
                        f"a line near byte {start:,} is over {MAX_ROW_BYTES >> 20} MiB"
                    )
                parts.append(
                    b"".join(file.range(stop, stop + _STEP).to_pybytes().partition(b"\n")[:2])
                )
                stop += len(parts[-1])
            yield start, min(stop, file.size), b"".join(parts)
            start = stop
