"""Formats that store their own types: Arrow, which is mapped, and Parquet, which is unpacked."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from batchline.files.base import Piece, Reader, excerpt, grouped, name_row
from batchline.files.opening import File
from batchline.sources.arrow import pad_alike
from batchline.sources.arrow_types import PART_BYTES, plain, plain_type

VERSION_KEY = b"batchline.version"
VERSION = 2
_ENDS_OF_STREAM = (b"\xff\xff\xff\xff\0\0\0\0", b"\0\0\0\0")  # the second is from before 2020


class Stored(Reader[Any]):
    def pieces(self, file: File) -> Iterator[Piece]:
        try:
            schema = next(batches := self._stream(file))
            name, index = _pandas_index(schema)
            again = islice(self._stream(file), 1, None)
            indexed = [name] if name and len(index) == sum(map(len, again)) else []
            self._admit(file.name, schema.metadata or {}, schema.names + indexed)
            row = 0
            for group in grouped(batches, PART_BYTES):
                table = pa.Table.from_batches(group, None if group else schema)
                table.validate()
                if indexed:
                    part = index[row : row + len(table)]
                    table = table.append_column(name, [np.arange(part.start, part.stop, part.step)])
                where = partial(name_row, file.name, range(row, row + len(table) + 1), unit="row")
                yield Piece(self._conform(file.name, table), where)
                row += len(table)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise ValueError(
                f"{file.name} is cut short, damaged or in another format "
                f"({excerpt(str(error), 200)}). Fetch or write it again."
            ) from None

    def _stream(self, file: File) -> Iterator[Any]:
        """A file's schema, and then its record batches."""
        if file.start.startswith(b"PAR1"):
            from batchline.files.parquet import stream

            yield from stream(file, self.options.wants, self.bounded)
        elif file.start.startswith(b"ARROW1"):
            yield (arrow := pa.ipc.open_file(file.buffer())).schema
            file.detected["record_batches"] = count = arrow.num_record_batches
            for number in range(count):
                file.position = file.size * (number + 1) // count
                yield arrow.get_batch(number)
        else:
            arrow = pa.ipc.open_stream(source := pa.BufferReader(file.buffer()))
            for part in chain([arrow.schema], arrow):
                file.position = end = source.tell()
                yield part
            if source.read_at(9, end) not in _ENDS_OF_STREAM:  # pyarrow takes any end for the end
                raise pa.ArrowInvalid(
                    "the stream lacks its end marker; if its writer only left that out, "
                    "Table.from_arrow(pyarrow.ipc.open_stream(path)) reads it"
                )

    def _admit(self, path: str, metadata: dict[bytes, bytes], names: list[str]) -> None:
        version = metadata.get(VERSION_KEY, b"1")
        if not version.isdigit() or int(version) > VERSION:
            raise ValueError(
                f"{path} is in version {excerpt(version)[2:-1]} of the stored "
                f"format, and this batchline reads up to {VERSION}. Upgrade batchline."
            )
        if len({*names}) < len(names):
            raise ValueError(f"{path} has a name twice among its columns {excerpt(names)}")
        self.check_columns(path, path, names)

    def _conform(self, path: str, table: Any) -> Any:
        """`table` in the schema that all files share, which is widened to hold it."""
        try:
            for field in table.schema:
                if self.options.wants(name := field.name):
                    shared = self.known.get(name, field.with_nullable(True))
                    self.known[name] = widened(shared, field.type)
                    if not pad_alike(shared, field, self.ragged.get(name, {})):
                        self.warnings[f"padding {name}"] = (
                            f"{path} was written with other padding for {excerpt(name)} than the "
                            "first file, whose padding is used. Write them alike, or, for a column "
                            "of lists, choose it with ragged=."
                        )
            pairs = [(table[name], field.type) for name, field in self.known.items()]
            columns = [column if column.type == kind else plain(column) for column, kind in pairs]
            return pa.table(columns, schema=pa.schema(self.known.values()))  # casts, and checks
        except pa.ArrowException as error:
            raise ValueError(
                f"{path} differs from the other files in a column's type "
                f"({excerpt(str(error), 200)}). Convert it, or leave the column out with columns=."
            ) from None


def _pandas_index(schema: Any) -> tuple[str | None, range]:
    """A named pandas index that counts evenly is held by the metadata alone."""
    try:
        (index,) = schema.pandas_metadata["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except (ValueError, LookupError, TypeError):
        return None, range(0)
    return name if isinstance(name, str) and name not in schema.names else None, values


def widened(field: Any, other: Any) -> Any:
    """A field that also holds the `other` type. Where layouts or zones differ, plain or in UTC."""
    if field.type == other:
        return field
    kinds = [plain_type(field.type), plain_type(other)]
    kinds = [pa.timestamp(k.unit, "UTC") if getattr(k, "tz", None) else k for k in kinds]
    schemas = [pa.schema([field.with_type(kind)]) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0)
