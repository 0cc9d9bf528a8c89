"""Formats that store their own types: Arrow, which is mapped, and Parquet, which is unpacked."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchline.files.base import Piece, Reader, excerpt, grouped
from batchline.files.opening import File
from batchline.sources.arrow_types import PART_BYTES, plain, plain_type

VERSION_KEY = b"batchline.version"
VERSION = 2
_ENDS_OF_STREAM = (b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0")  # the second is from before 2020


class Stored(Reader):
    _schema: Any = None

    def pieces(self, file: File) -> Iterator[Piece]:
        if not file.size:
            raise ValueError(f"{file.name} is empty")
        try:
            schema, batches = self._open(file)
            name, index = _pandas_index(schema)
            if name and len(index) != sum(map(len, self._open(file)[1])):
                name = None
            self._admit(file.name, schema.append(pa.field(name, pa.int64())) if name else schema)
            row = 0
            for group in grouped(batches, PART_BYTES):
                table = pa.Table.from_batches(group, None if group else schema)
                table.validate()
                if name:
                    part = index[row : row + len(table)]
                    table = table.append_column(name, [np.arange(part.start, part.stop, part.step)])
                yield Piece(self._conform(file.name, table), partial(_where, file.name, row))
                row += len(table)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"{file.name} is cut short, damaged or in another format "
                f"({excerpt(str(error), 200)}). Fetch or write it again."
            ) from None

    def verdict(self) -> object:
        return self._schema

    def _open(self, file: File) -> tuple[Any, Iterator[Any]]:
        """A file's schema, and its record batches."""
        if file.start.startswith(b"PAR1"):
            from batchline.files.parquet import Parquet

            parquet = Parquet(file, self.options.wants, self.bounded)
            return parquet.schema, parquet.batches()
        if file.start.startswith(b"ARROW1"):
            arrow = pa.ipc.open_file(file.buffer())
            return arrow.schema, _file_batches(file, arrow)
        stream = pa.ipc.open_stream(source := pa.BufferReader(file.buffer()))
        return stream.schema, _stream_batches(file, stream, source)

    def _admit(self, path: str, schema: Any) -> None:
        """Check a file's schema, and widen the shared one to hold it."""
        version = (schema.metadata or {}).get(VERSION_KEY, b"1")
        if not version.isdigit() or int(version) > VERSION:
            raise ValueError(
                f"{path} is in version {excerpt(version)[2:-1]} of the stored "
                f"format, and this batchline reads up to {VERSION}. Upgrade batchline."
            )
        if len({*schema.names}) < len(schema):
            raise ValueError(f"{path} has a name twice among its columns {excerpt(schema.names)}")
        self.check_columns(path, path, schema.names)
        schema = pa.schema([f.with_nullable(True) for f in schema if self.options.wants(f.name)])
        if self._schema is None or schema != self._schema:
            with _comparing(path):
                self._schema = _unified(self._schema, schema) if self._schema else schema

    def _conform(self, path: str, table: Any) -> Any:
        pairs = [(table[field.name], field.type) for field in self._schema]
        with _comparing(path):
            columns = [column if column.type == kind else plain(column) for column, kind in pairs]
            return pa.Table.from_arrays(columns, schema=self._schema)  # casts, and checks


def _file_batches(file: File, arrow: Any) -> Iterator[Any]:
    file.detected["record_batches"] = count = arrow.num_record_batches
    for number in range(count):
        file.position = file.size * (number + 1) // count
        yield arrow.get_batch(number)


def _stream_batches(file: File, stream: Any, source: Any) -> Iterator[Any]:
    end = source.tell()
    for batch in stream:
        file.position = end = source.tell()
        yield batch
    if source.read_at(9, end) not in _ENDS_OF_STREAM:  # pyarrow takes any end for the end
        raise pa.ArrowInvalid(
            "the stream lacks its end marker; if its writer only left that out, "
            "Table.from_arrow(pyarrow.ipc.open_stream(path)) reads it"
        )


def _pandas_index(schema: Any) -> tuple[str | None, range]:
    """A named pandas index that counts evenly is held by the metadata alone."""
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except (ValueError, LookupError, TypeError):
        return None, range(0)
    return name if isinstance(name, str) and name not in schema.names else None, values


def _unified(ours: Any, theirs: Any) -> Any:
    """A schema that holds both. Where their layouts or zones differ, the plain one or UTC."""

    def shared(field: Any) -> Any:
        if ours.field(field.name).type == theirs.field(field.name).type:
            return field
        if getattr(kind := plain_type(field.type), "tz", None):
            kind = pa.timestamp(kind.unit, "UTC")
        return field.with_type(kind)

    plains = [pa.schema(map(shared, schema)) for schema in (ours, theirs)]
    return pa.unify_schemas(plains, promote_options="permissive")


@contextmanager
def _comparing(path: str) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(
            f"{path} differs from the other files in a column's type "
            f"({excerpt(str(error), 200)}). Convert it, or leave the column out with columns=."
        ) from None


def _where(path: str, first: int, row: int) -> str:
    return f"{path}, row {first + row}"
