"""Writing pyarrow tables to one Arrow file, whole or not at all."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from batchline.atomic import replacing
from batchline.files.base import excerpt
from batchline.files.formats import COMPRESSED, Path, format_by_name
from batchline.files.stored import VERSION_KEY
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
        rows, size, group = 0, 0, []
        with pa.ipc.new_file(file, schema) as writer:
            for table in chain([first], tables):
                group.append(_conform(table, schema, rows))
                rows, size = rows + len(table), size + group[-1].get_total_buffer_size()
                if size >= BATCH_BYTES:
                    _write_group(writer, group)
                    size, group = 0, []
            _write_group(writer, group)
    return rows


def _write_group(writer: Any, tables: list[Any]) -> None:
    if tables and len(table := pa.concat_tables(tables)):
        writer.write_table(table.combine_chunks())


def _conform(table: Any, schema: Any, row: int) -> Any:
    if sorted(table.column_names) != sorted(schema.names):
        raise ValueError(
            f"the part from row {row:,} has the columns {excerpt(table.column_names, 200)}, but "
            f"the first has {excerpt(schema.names, 200)}"
        )
    columns = []
    for field in schema:
        column = table[field.name]
        try:
            own = pa.schema([(field.name, column.type)])
            shared = pa.unify_schemas([pa.schema([field]), own], promote_options="permissive")
            columns.append(column if column.type == field.type else column.cast(field.type))
            if shared.types != [field.type] and not columns[-1].cast(column.type).equals(column):
                raise pa.ArrowInvalid("its values would change")
        except pa.ArrowException as error:
            raise ValueError(
                f"column {excerpt(field.name)} is {column.type} from row {row:,}, but began as "
                f"{field.type} ({excerpt(str(error), 200)}). Give every part the same dtype."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)
