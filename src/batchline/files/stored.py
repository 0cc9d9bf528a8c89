"""Formats that store their own types: Arrow, which is mapped, and Parquet, which is unpacked."""

import errno
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from batchline.files.base import Options, Piece, Reader, excerpt, printable
from batchline.sources.mapped import map_file

VERSION_KEY = b"batchline.version"
VERSION = 1
PIECE_BYTES = 16 << 20
ARROW_STREAM, PARQUET = b"\xff\xff\xff\xff", b"PAR1"
_END_OF_STREAM = ARROW_STREAM + bytes(4)

_Opened: TypeAlias = tuple[Any, Iterator[tuple[Any, float]]]
"""A file's schema, and its record batches, each with the share of the file read so far."""


class Stored(Reader):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._schema: Any = None

    def pieces(self, path: str) -> Iterator[Piece]:
        row = 0
        for table, share in self._tables(path):
            yield Piece(table, partial(_where, path, row), int(share * os.path.getsize(path)))
            row += len(table)

    def verdict(self) -> object:
        return self._schema

    def _tables(self, path: str) -> Iterator[tuple[Any, float]]:
        """The file's rows in the types that all files share, each with the share read so far."""
        try:
            with open(path, "rb") as file:
                parquet = file.read(4) == PARQUET
            schema, batches = self._open_parquet(path) if parquet else self._open_arrow(path)
            self._admit(path, schema)
            group, size = [], 0
            for batch, share in batches:
                batch.validate()
                group.append(batch)
                if (size := size + batch.get_total_buffer_size()) >= PIECE_BYTES:
                    yield self._conform(path, pa.Table.from_batches(group)), share
                    group, size = [], 0
            yield self._conform(path, pa.Table.from_batches(group, None if group else schema)), 1
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                error.add_note("Each mapped file stays open. Raise ulimit -n, or join the files.")
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"{path} is cut short, damaged or in another format ({printable(error)[:200]}). "
                "Fetch or write it again."
            ) from None

    def _open_arrow(self, path: str) -> _Opened:
        if path not in self.mapped:
            if not os.path.getsize(path):
                raise ValueError(f"{path} is empty")
            self.mapped[path] = map_file(path)
        data = pa.py_buffer(self.mapped[path])
        self.detected[path] = {}
        if data[:4].to_pybytes() != ARROW_STREAM:
            file = pa.ipc.open_file(data)
            count = self.detected[path]["record_batches"] = file.num_record_batches
            return _with_index(
                (file.schema, ((file.get_batch(i), (i + 1) / count) for i in range(count))),
                lambda: sum(len(file.get_batch(i)) for i in range(count)),
            )
        source = pa.BufferReader(data)
        stream = pa.ipc.open_stream(source)

        def batches() -> Iterator[tuple[Any, float]]:
            end = source.tell()
            for batch in stream:
                end = source.tell()
                yield batch, end / data.size
            if data[end:].to_pybytes() != _END_OF_STREAM:  # pyarrow takes any end for the end
                raise pa.ArrowInvalid("the stream lacks its end marker")

        return _with_index(
            (stream.schema, batches()), lambda: sum(map(len, pa.ipc.open_stream(data)))
        )

    def _open_parquet(self, path: str) -> _Opened:
        from pyarrow import parquet

        file = parquet.ParquetFile(
            pa.OSFile(path),
            pre_buffer=False,
            buffer_size=1 << 20,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in ns, Spark's 9999-12-31 would wrap around
        )
        names = [name for name in file.schema_arrow.names if self.options.wants(name)]
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        self.detected[path] = {"row_groups": len(groups)}
        total = file.metadata.num_rows
        # Packed values may unpack to many times their size.
        size = min(PIECE_BYTES * total // (4 * sum(g.total_byte_size for g in groups) + 1), 1 << 14)

        def batches() -> Iterator[tuple[Any, float]]:
            done = 0
            with file:
                for batch in file.iter_batches(max(size, 1), columns=names) if total else ():
                    done += len(batch)
                    yield batch, done / total
            if done != total:
                raise pa.ArrowInvalid(f"it has {done:,} of its {total:,} rows")

        return _with_index((file.schema_arrow, batches()), lambda: total)

    def _admit(self, path: str, schema: Any) -> None:
        """Check a file's schema, and widen the shared one to hold it."""
        version = (schema.metadata or {}).get(VERSION_KEY, b"1")
        if not version.isdigit() or int(version) > VERSION:
            raise ValueError(
                f"{path} is in version {printable(version.decode(errors='replace'))} of the stored "
                f"format, and this batchline reads up to {VERSION}. Upgrade batchline."
            )
        if len({*schema.names}) < len(schema):
            raise ValueError(f"{path} has a name twice among its columns {excerpt(schema.names)}")
        self.check_columns(path, path, schema.names)
        schema = pa.schema([f.with_nullable(True) for f in schema if self.options.wants(f.name)])
        if self._schema is None or schema == self._schema:
            self._schema = self._schema or schema
            return
        try:
            self._schema = _unified(self._schema, schema)
        except pa.ArrowException as error:
            raise _other_types(path, error) from None

    def _conform(self, path: str, table: Any) -> Any:
        columns = [table[name] for name in self._schema.names]
        try:
            for number, kind in enumerate(self._schema.types):
                if columns[number].type != kind:
                    from batchline.files.casting import as_plain

                    columns[number] = as_plain(columns[number])
            return pa.Table.from_arrays(columns, schema=self._schema)  # casts, and checks
        except pa.ArrowException as error:
            raise _other_types(path, error) from None


def _with_index(opened: _Opened, count_rows: Callable[[], int]) -> _Opened:
    """Adds a named pandas index that counts evenly, since only the metadata holds such a one."""
    schema, batches = opened
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except (ValueError, LookupError, TypeError):
        return opened
    if not isinstance(name, str) or name in schema.names or len(values) != count_rows():
        return opened

    def indexed() -> Iterator[tuple[Any, float]]:
        row = 0
        for batch, share in batches:
            part, row = values[row : row + len(batch)], row + len(batch)
            column = pa.array(np.arange(part.start, part.stop, part.step))
            yield batch.append_column(name, column), share

    return schema.append(pa.field(name, pa.int64())), indexed()


def _unified(*schemas: Any) -> Any:
    """A schema that holds both. Where their layouts differ, as text's may, the plain one."""
    from batchline.files.casting import plain_type

    def plain(field: Any) -> Any:
        same = all(schema.field(field.name).type == field.type for schema in schemas)
        return field if same else field.with_type(plain_type(field.type))

    plains = [pa.schema(map(plain, schema)) for schema in schemas]
    return pa.unify_schemas(plains, promote_options="permissive")


def _other_types(path: str, error: Exception) -> ValueError:
    return ValueError(
        f"{path} differs from the other files in a column's type ({printable(error)[:200]}). "
        "Convert it, or leave the column out with columns=."
    )


def _where(path: str, first: int, row: int) -> str:
    return f"{path}, row {first + row}"
