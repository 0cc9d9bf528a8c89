"""Parquet, unpacked a few megabytes at a time however tightly it is packed."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from batchline.files.opening import File
from batchline.sources.arrow_types import PART_BYTES

MAX_ROWS = 1 << 14
CAREFUL_ROWS = 16
"""So many rows are read at once where the metadata cannot tell their size."""


class Parquet:
    """The columns of a file that are `wanted`."""

    def __init__(self, file: File, wanted: Callable[[str], bool], bounded: bool) -> None:
        self._source, self._stored, self._bounded = file, file.open(), bounded
        self._file = self._open()
        self.schema, metadata = self._file.schema_arrow, self._file.metadata
        self.groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        file.detected["row_groups"] = len(self.groups)
        self._names, paths = [*filter(wanted, self.schema.names)], self._file.reader.column_paths
        self._leaves = {n: self._file.schema.column(n) for n, p in enumerate(paths) if wanted(p[0])}

    def batches(self) -> Iterator[Any]:
        """Row groups are trusted over the footer's total."""
        done, total = 0, sum(group.num_rows for group in self.groups)
        with self._stored:
            filled = [number for number, group in enumerate(self.groups) if group.num_rows]
            for step, numbers in groupby(filled, self._step):
                for batch in self._file.iter_batches(step, [*numbers], self._names):
                    done += len(batch)
                    self._source.position = self._source.size * done // total
                    yield batch
        if done != total:
            raise pa.ArrowInvalid(f"it has {done:,} of its {total:,} rows")

    def _open(self, **options: Any) -> Any:
        return parquet.ParquetFile(
            self._stored,
            pre_buffer=False,
            buffer_size=1 << 20,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in ns, Spark's 9999-12-31 would wrap around
            **options,
        )

    def _step(self, number: int) -> int:
        """How many rows of a row group to unpack at once."""
        group, size, limit = self.groups[number], 1, MAX_ROWS
        for leaf, column in self._leaves.items():
            chunk = group.column(leaf)
            text, width = column.physical_type == "BYTE_ARRAY", max(column.length, 8)
            stored = chunk.total_uncompressed_size
            if self._bounded and text and chunk.has_dictionary_page:
                small = chunk.num_values * stored < 128 * PART_BYTES
                longest = stored if small else self._longest_entry(number, chunk.path_in_schema)
                width += longest // 4  # if each value is the longest, a batch is four parts
            size += stored + chunk.num_values * width
            # Where lengths vary, a few rows may hold most of what is packed this tightly.
            loose = stored * text + chunk.num_values * width * bool(column.max_repetition_level)
            tight = loose > max(8 * PART_BYTES, 100 * chunk.total_compressed_size)
            limit = CAREFUL_ROWS if tight or "DELTA_BYTE_ARRAY" in chunk.encodings else limit
        rows = max(1, min(PART_BYTES * group.num_rows // size, limit))
        return 1 << int(rows).bit_length() - 1  # so that neighbouring groups agree

    def _longest_entry(self, number: int, path: str) -> int:
        """A column that is read as a dictionary brings all of that along with its first row."""
        file = self._open(metadata=self._file.metadata, read_dictionary=[path])
        array = next(file.iter_batches(1, [number], [path])).column(0)
        while array.type.num_fields:
            array = array.field(0) if pa.types.is_struct(array.type) else array.values
        if not pa.types.is_dictionary(array.type) or not len(array.dictionary):
            return PART_BYTES // CAREFUL_ROWS
        return int(pc.max(pc.binary_length(array.dictionary)).as_py())
