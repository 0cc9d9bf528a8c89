"""Parquet, unpacked a few megabytes at a time however tightly it is packed."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress, groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from batchline.files.opening import File
from batchline.sources.arrow_types import PART_BYTES

MAX_ROWS = 1 << 14
CAREFUL_ROWS = 16
"""So many rows are read at once where the metadata cannot tell their size."""
_open = partial(
    parquet.ParquetFile,
    pre_buffer=False,
    buffer_size=1 << 20,
    page_checksum_verification=True,
    coerce_int96_timestamp_unit="us",  # in ns, Spark's 9999-12-31 would wrap around
)


def stream(file: File, wanted: Callable[[str], bool], bounded: bool) -> Iterator[Any]:
    """A file's schema, and then record batches of the columns that are `wanted`."""
    with file.open() as stored:
        yield (source := _open(stored)).schema_arrow
        file.detected["row_groups"] = count = source.num_row_groups
        sizes = [source.metadata.row_group(number).num_rows for number in range(count)]
        names, paths = [*filter(wanted, source.schema_arrow.names)], source.reader.column_paths
        leaves = {n: source.schema.column(n) for n, path in enumerate(paths) if wanted(path[0])}
        step = partial(_step, stored, source.metadata, leaves if bounded else {})
        done, total = 0, sum(sizes)  # the footer's own total may be wrong
        for rows, numbers in groupby(compress(range(count), sizes), step):
            for batch in source.iter_batches(rows, [*numbers], names):
                done += len(batch)
                file.position = file.size * done // total
                yield batch
    if done != total:
        raise pa.ArrowInvalid(f"it has {done:,} of its {total:,} rows")


def _step(stored: Any, metadata: Any, leaves: dict[int, Any], number: int) -> int:
    """How many rows of a row group to unpack at once. Without `leaves`, it is a rough guess."""
    group, limit = metadata.row_group(number), MAX_ROWS
    size = 1 if leaves else 1 + group.total_byte_size
    for leaf, column in leaves.items():
        chunk = group.column(leaf)
        text, width = column.physical_type == "BYTE_ARRAY", max(column.length, 8)
        encoded = chunk.total_uncompressed_size
        if text and chunk.has_dictionary_page:
            small = chunk.num_values * encoded < 128 * PART_BYTES
            longest = encoded if small else _longest_entry(stored, metadata, number, column.path)
            width += longest // 4  # if each value is the longest, a batch is four parts
        size += encoded + chunk.num_values * width
        # Where lengths vary, a few rows may hold most of what is packed this tightly.
        loose = encoded * text + chunk.num_values * width * bool(column.max_repetition_level)
        tight = loose > max(8 * PART_BYTES, 100 * chunk.total_compressed_size)
        limit = CAREFUL_ROWS if tight or "DELTA_BYTE_ARRAY" in chunk.encodings else limit
    rows = max(1, min(PART_BYTES * group.num_rows // size, limit))
    return 1 << int(rows).bit_length() - 1  # so that neighbouring groups agree


def _longest_entry(stored: Any, metadata: Any, number: int, path: str) -> int:
    """A column that is read as a dictionary brings all of that along with its first row."""
    source = _open(stored, metadata=metadata, read_dictionary=[path])
    array = next(source.iter_batches(1, [number], [path])).column(0)
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    if not pa.types.is_dictionary(array.type) or not len(array.dictionary):
        return PART_BYTES // CAREFUL_ROWS
    return int(pc.max(pc.binary_length(array.dictionary)).as_py())
