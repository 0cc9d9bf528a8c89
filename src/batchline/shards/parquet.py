"""Parquet. A block is a row group, of which only the chosen columns are fetched."""

from collections import OrderedDict
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import parquet, types

from batchline.shards import base
from batchline.shards.base import Format, Survey, check_size
from batchline.shards.contents import Contents
from batchline.sources.arrow_types import holds
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile
from batchline.storage.stores import Entry

_GUESSED_FOOTER = 4 << 10
_KEPT_FOOTER_BYTES = 16 << 20
_REMEDY = "Write smaller row groups, or choose fewer columns="

_footers: OrderedDict[Entry, Any] = OrderedDict()


class Parquet(Format):
    name, extensions, is_scanned = "parquet", (".parquet", ".pq"), False

    def settings(self) -> list[Any]:
        return [self.name]

    def survey(self, file: RangedFile) -> Survey:
        file.hold([(max(file.size - _GUESSED_FOOTER, 0), file.size)])
        end = file.range(max(file.size - 8, 0), file.size).to_pybytes()
        head = int.from_bytes(end[:4], "little") + 8
        if end[4:] != b"PAR1" or head > file.size:
            raise ValueError("it does not end in PAR1")
        reader = _open(file, head)
        contents, blocks = Contents.of(file.url, reader.schema_arrow), []
        paths = reader.reader.column_paths
        for number in range(reader.num_row_groups):
            group, size = reader.metadata.row_group(number), 0
            chunks = [*map(group.column, range(group.num_columns))]
            for leaf, (path, chunk) in enumerate(zip(paths, chunks, strict=True)):
                contents.weights[path[0]] += (weight := _unpacked_size(chunk))
                size += weight
                is_flat = not reader.schema.column(leaf).max_repetition_level
                if is_flat and group.num_rows and _may_become_float(contents, path[0], chunk):
                    _note_gaps(contents, reader, number, ".".join(path), chunk)
            spans = [*map(_span, chunks)]
            if group.num_rows and spans:
                blocks.append(Block(min(spans)[0], max(spans)[1], number, group.num_rows, size))
        return Survey(blocks, contents, head)

    def unpack(self, file: RangedFile, head: int, block: Block, schema: Any) -> Any:
        reader, wanted = _open(file, head), {*schema.names}
        group, paths = reader.metadata.row_group(block.first), reader.reader.column_paths
        leaves = [leaf for leaf, path in enumerate(paths) if path[0] in wanted]
        chunks = [*map(group.column, leaves)]
        check_size(file.url, sum(map(_unpacked_size, chunks)), _REMEDY)
        file.hold(map(_span, chunks))
        # Any row may repeat the longest text of a dictionary, which the metadata does not tell.
        longest = sum(
            chunk.total_uncompressed_size * chunk.num_values // group.num_rows
            for chunk in chunks
            if chunk.physical_type == "BYTE_ARRAY"
            and (chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings)
        )
        step = min(max(2 * base.MAX_BLOCK_BYTES // (longest + 1), 1), group.num_rows)
        batches, size = [], 0
        for batch in reader.reader.iter_batches(step, [block.first], leaves, use_threads=False):
            batches.append(batch)
            check_size(file.url, size := size + batch.get_total_buffer_size(), _REMEDY)
        return pa.Table.from_batches(batches)


def _open(file: RangedFile, head: int) -> Any:
    return parquet.ParquetFile(
        file,
        metadata=_footer(file, head),
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # in ns, Spark's 9999-12-31 would wrap around
    )


def _footer(file: RangedFile, head: int) -> Any:
    """The latest are kept, since a file has many blocks."""
    if (footer := _footers.get(file.entry)) is None:
        footer = parquet.read_metadata(pa.BufferReader(file.range(file.size - head, file.size)))
        _footers[file.entry] = footer
        with suppress(KeyError):  # there is no lock, which a fork might copy while it is held
            while len(_footers) > min(_KEPT_FOOTER_BYTES // head, 1024):
                _footers.popitem(last=False)
    return footer


def _span(chunk: Any) -> tuple[int, int]:
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    return start, start + chunk.total_compressed_size


def _unpacked_size(chunk: Any) -> int:
    """Too little for text that a dictionary has shortened."""
    width = {"BOOLEAN": 0, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}.get(chunk.physical_type, 8)
    if chunk.physical_type.endswith("BYTE_ARRAY"):
        return int(chunk.total_uncompressed_size + width * chunk.num_values)
    return int(max(width * chunk.num_values, chunk.num_values // 8))


def _may_become_float(contents: Contents, column: str, chunk: Any) -> bool:
    def is_whole(kind: Any) -> bool:
        if isinstance(kind, pa.BaseExtensionType):
            return holds(kind.storage_type, is_whole)
        return bool(types.is_integer(kind) or types.is_boolean(kind) or types.is_null(kind))

    stored_whole = chunk.physical_type in ("BOOLEAN", "INT32", "INT64")
    return stored_whole and holds(contents.schema.field(column).type, is_whole)


def _note_gaps(contents: Contents, reader: Any, group: int, path: str, chunk: Any) -> None:
    """From the statistics, or where a writer has left those out, from the values."""
    if (known := chunk.statistics) is None or not known.has_null_count:
        seen = Contents(contents.schema)
        seen.note(reader.read_row_group(group, [path], use_threads=False))
        contents.gaps |= seen.gaps
        contents.huge |= seen.huge
        return
    if known.null_count:
        contents.gaps.add(path)
    if known.has_min_max and known.logical_type.type in ("INT", "NONE"):
        contents.note_range(path, known.min, known.max)
