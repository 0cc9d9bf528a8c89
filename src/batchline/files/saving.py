"""Writing pyarrow tables to one Arrow file, whole or not at all."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from batchline.atomic import replacing
from batchline.files.base import excerpt, grouped
from batchline.files.formats import COMPRESSED, Path, format_by_name
from batchline.files.stored import VERSION_KEY, widened
from batchline.sources.arrow_types import holds, is_json, plain_parts

BATCH_BYTES = 32 << 20
"""Larger record batches make a file quicker to open, and take more memory to write."""


def save(tables: Iterator[Any], path: Path) -> int:
    """Write `tables` in the types of the first that has rows, and count their rows."""
    path = os.path.expanduser(path)
    if format_by_name(path) not in ("arrow", None) or COMPRESSED.search(path):
        raise ValueError(f"only Arrow files are written: end {path} in .arrow")
    tables = chain.from_iterable(map(plain_parts, tables))
    with replacing(path) as file:
        if (first := next(tables, None)) is None:
            raise ValueError("there is nothing to write: the iterable is empty")
        tables = filter(len, tables)  # the types of an empty part are mere defaults
        first = first if len(first) else next(tables, first)
        # A reader of version 1 would deliver JSON still encoded.
        version = 2 if any(holds(kind, is_json) for kind in first.schema.types) else 1
        schema = first.schema.with_metadata({VERSION_KEY: str(version)})
        rows = 0
        with pa.ipc.new_file(file, schema) as writer:
            for group in grouped(_conformed(chain([first], tables), schema), BATCH_BYTES):
                if count := sum(map(len, group)):
                    writer.write_table(pa.concat_tables(group).combine_chunks())
                rows += count
    return rows


def _conformed(tables: Iterator[Any], schema: Any) -> Iterator[Any]:
    row = 0
    for table in tables:
        if sorted(table.column_names) != sorted(schema.names):
            raise ValueError(
                f"the part from row {row:,} has the columns {excerpt(table.column_names, 200)}, "
                f"but the first has {excerpt(schema.names, 200)}"
            )
        yield pa.table([_as(field, table[field.name], row) for field in schema], schema=schema)
        row += len(table)


def _as(field: Any, column: Any, row: int) -> Any:
    """`column` in the type of `field`, if that is of its kind and changes no value."""
    if column.type == field.type:
        return column
    try:
        widens = widened(field, column.type).type != field.type
        if widens and not column.cast(field.type).cast(column.type).equals(column):
            raise pa.ArrowInvalid("its values would change")
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise ValueError(
            f"column {excerpt(field.name)} is {column.type} from row {row:,}, but began as "
            f"{field.type} ({excerpt(str(error), 200)}). Give every part the same dtype."
        ) from None
