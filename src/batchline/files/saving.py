"""Writing pyarrow tables to one Arrow file, whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa

from batchline.files.base import excerpt, printable
from batchline.files.casting import as_plain, plain_type
from batchline.files.formats import Path, format_by_name
from batchline.files.stored import VERSION, VERSION_KEY

BATCH_BYTES = 32 << 20
"""Larger record batches make a file quicker to open, and take more memory to write."""


def save(tables: Iterator[Any], path: Path) -> int:
    """Write `tables` in the types of the first that has rows, and count their rows."""
    path = os.path.expanduser(path)
    if format_by_name(path) not in ("arrow", None) or path.lower().endswith(".gz"):
        raise ValueError(f"only Arrow files are written: end {path} in .arrow")
    with _replacing(path) as file:
        if (first := next(tables, None)) is None:
            raise ValueError("there is nothing to write: the iterable is empty")
        tables = filter(len, tables)  # the types of an empty part are mere defaults
        first = first if len(first) else next(tables, first)
        fields = [field.with_type(plain_type(field.type)) for field in first.schema]
        schema = pa.schema(fields, {VERSION_KEY: str(VERSION)})
        rows, size, group = 0, 0, []
        with pa.ipc.new_file(file, schema) as writer:
            for table in chain([first], tables):
                group.append(_conform(table, schema, rows))
                rows, size = rows + len(table), size + group[-1].nbytes
                if size >= BATCH_BYTES:
                    _write_group(writer, group)
                    size, group = 0, []
            _write_group(writer, group)
    return rows


def _write_group(writer: Any, tables: list[Any]) -> None:
    if tables and len(table := pa.concat_tables(tables)):
        step = max(1, len(table) * 2 * BATCH_BYTES // max(table.nbytes, 1))
        for start in range(0, len(table), step):
            writer.write_table(table.slice(start, step).combine_chunks())


def _conform(table: Any, schema: Any, row: int) -> Any:
    if sorted(table.column_names) != sorted(schema.names):
        raise ValueError(
            f"the part from row {row:,} has the columns {excerpt(table.column_names, 200)}, but "
            f"the first has {excerpt(schema.names, 200)}"
        )
    columns = []
    for field in schema:
        column = as_plain(table[field.name])
        try:
            own = pa.schema([(field.name, column.type)])
            shared = pa.unify_schemas([pa.schema([field]), own], promote_options="permissive")
            columns.append(column.cast(field.type))
            if shared.types != [field.type] and not columns[-1].cast(column.type).equals(column):
                raise pa.ArrowInvalid("its values would change")
        except pa.ArrowException as error:
            raise ValueError(
                f"column {field.name!r} is {column.type} from row {row:,}, but began as "
                f"{field.type} ({printable(error)[:200]}). Give every part the same dtype."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


@contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"{path} is a folder or a device. Name a file to write.")
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    draft = os.path.join(folder, f".batchline-{secrets.token_hex(8)}.tmp")
    try:
        try:  # a file without a name vanishes by itself if this process is killed
            descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):
            descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not os.path.exists(draft):  # any src_dir_fd makes Python follow the link
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        error.add_note(f"{path} was not written, and is as it was.")
        raise
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
