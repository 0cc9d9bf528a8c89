"""Token ids, bare in .bin or behind the header of .npy, cut into rows of one length."""

import io
import math
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from batchline.errors import whole_number
from batchline.shards.base import Format, Survey, check_size
from batchline.shards.contents import Contents
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile

COLUMN = "tokens"


class Bin(Format):
    name, extensions, is_scanned, widens = "bin", (".bin",), False, True

    def __init__(self, block_bytes: int, dtype: Any, length: int | None) -> None:
        super().__init__(block_bytes)
        self.dtype = None if dtype is None else np.dtype(dtype)
        self.length = None if length is None else whole_number("length", length)

    def settings(self) -> list[Any]:
        return [*super().settings(), self.dtype is not None and self.dtype.str, self.length]

    def survey(self, file: RangedFile) -> Survey:
        head, dtype, shape = self._layout(file)
        if dtype.kind not in "iuf" or not dtype.isnative:
            raise ValueError(f"{file.url} holds {dtype}. Write little-endian integers or floats.")
        if len(shape) == 1 and self.length is None:
            raise ValueError(f"{file.url} is one run of tokens. Say how many make a row: length=.")
        length = self.length or shape[1]
        row_bytes, rows = length * dtype.itemsize, math.prod(shape) // length
        check_size(file.url, row_bytes, "Choose a shorter length=")
        step = -(-self.block_bytes // row_bytes)
        firsts = np.arange(0, rows, step, dtype=np.int64)
        counts, starts = np.minimum(rows - firsts, step), head + firsts * row_bytes
        sizes = counts * row_bytes
        blocks = np.column_stack([starts, starts + sizes, firsts, counts, sizes])  # as in Block
        schema = pa.schema({COLUMN: pa.list_(pa.from_numpy_dtype(dtype), length)})
        weights = Counter({COLUMN: rows * row_bytes})
        return Survey(blocks, Contents(schema, weights=weights, is_packed=False), head)

    def unpack(self, file: RangedFile, head: int, block: Block, schema: Any) -> Any:
        kind, data = schema.types[0], file.range(block.start, block.stop)
        if kind.value_type == pa.uint64() and np.frombuffer(data, np.int64).min() < 0:
            raise ValueError(
                f"{file.url} has tokens of 2**63 or more, which a batch's int64 cannot hold. Check "
                "dtype=, or store them as a column of Parquet or Arrow."
            )
        values = pa.Array.from_buffers(kind.value_type, block.rows * kind.list_size, [None, data])
        return pa.Table.from_arrays(
            [pa.FixedSizeListArray.from_arrays(values, type=kind)], [COLUMN]
        )

    def shared_type(self, ours: Any, theirs: Any) -> Any:
        return None

    def _layout(self, file: RangedFile) -> tuple[int, np.dtype[Any], tuple[int, ...]]:
        """Where the values start, their dtype and their shape."""
        if self.dtype is None:
            raise ValueError(
                f"{file.url} does not say how wide its tokens are. Pass dtype=, such as 'uint16'."
            )
        if file.size % self.dtype.itemsize:
            raise ValueError(
                f"{file.url} has {file.size:,} bytes, which are no whole number of {self.dtype}. "
                "It is cut short, or dtype= is wrong."
            )
        return 0, self.dtype, (file.size // self.dtype.itemsize,)


class Npy(Bin):
    name, extensions = "npy", (".npy",)

    def _layout(self, file: RangedFile) -> tuple[int, np.dtype[Any], tuple[int, ...]]:
        header = io.BytesIO(file.range(0, 4096).to_pybytes())
        is_first = npy.read_magic(header) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(header)
        if self.dtype is not None and self.dtype != dtype:
            raise ValueError(f"{file.url} holds {dtype}, not {self.dtype}. Leave out dtype=.")
        if is_fortran or len(shape) not in (1, 2) or 0 in shape[1:]:
            order = " in Fortran order" * is_fortran
            raise ValueError(
                f"{file.url} has the shape {shape}{order}. Save one or two axes, in C order."
            )
        if shape[1:] and self.length not in (None, shape[1]):
            raise ValueError(f"{file.url} has rows of {shape[1]} already. Leave out length=.")
        if not dtype.hasobject and header.tell() + math.prod(shape) * dtype.itemsize != file.size:
            raise ValueError(f"its size does not suit the shape {shape}")
        return header.tell(), dtype, shape
