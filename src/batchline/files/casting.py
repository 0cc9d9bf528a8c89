"""The `types=`, `missing=` and `fill=` options, applied to a column."""

import ast
import json
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchline.files.base import excerpt
from batchline.files.cells import MISFIT, first_misfit, matches, require, tidy, with_decimal_point
from batchline.sources.arrow_columns import Objects
from batchline.sources.arrow_types import (
    JSON,
    is_coded,
    is_json,
    is_list,
    is_text,
    plain,
    with_items,
)

_PYTHON_TYPES = {date: pa.date32(), datetime: pa.timestamp("us"), object: JSON, "object": JSON}
_UNSIZED = {"U": pa.large_string(), "S": pa.large_binary()}  # NumPy's kinds for str and bytes
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""


def arrow_type(wanted: Any) -> Any:
    """The Arrow type for an entry of `types=`."""
    if isinstance(wanted, pa.DataType):
        return wanted
    if _is_time_format(wanted):
        return pa.timestamp("us")
    if typing.get_origin(wanted) is list:
        return pa.large_list(arrow_type(*typing.get_args(wanted)))
    if isinstance(wanted, type | str) and wanted in _PYTHON_TYPES:
        return _PYTHON_TYPES[wanted]
    try:
        dtype = np.dtype(wanted)
        kind = _UNSIZED[dtype.kind] if dtype.kind in _UNSIZED else pa.from_numpy_dtype(dtype.base)
    except (TypeError, NotImplementedError):
        raise TypeError(
            f"types= cannot use {wanted!r}. Give str, int, float, bool, a NumPy dtype, list[int], "
            "a pyarrow type, or a time format such as '%d/%m/%Y'."
        ) from None
    for size in reversed(dtype.shape):
        kind = pa.list_(kind, size)
    return kind


def blank_out(column: Any, words: list[str]) -> Any:
    """`column`, with the values that `words` spell made missing."""
    if is_coded(column.type) or types.is_string_view(column.type):
        column = plain(column)
    if is_text(column.type):
        found = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(words, column.type))
    elif types.is_integer(column.type) or types.is_floating(column.type):
        found = pc.is_in(column, pa.array([_number(w, column.type) for w in words], column.type))
    else:
        return column
    if not pc.any(found).as_py():
        return column
    return pc.if_else(found, pa.scalar(None, column.type), column)


def convert(
    name: str, column: Any, wanted: Any, where: Callable[[int], str], decimal: str | None = None
) -> Any:
    """`column` as the type that the user `wanted`. Floats may round, but nothing else changes."""
    kind = arrow_type(wanted)
    if column.type == kind:
        return column
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    cast = partial(_cast, kind, wanted, decimal)
    with suppress(*MISFIT):
        return cast(column)
    row = first_misfit(column, cast)
    value = excerpt(column[row].as_py()) if len(column) else column.type
    raise ValueError(
        f"{where(row)}: {value} in column {excerpt(name)} cannot be read as "
        f"{wanted if _is_time_format(wanted) else kind}. List it in missing= if it stands for no "
        "value, or change types= or decimal=."
    )


def fill_in(name: str, column: Any, value: Any) -> Any:
    """`column`, with `value` where it has none."""
    column = _without_nan(plain(column))
    try:
        filler = pa.scalar(value)
        require(is_text(filler.type) == is_text(column.type) or types.is_null(column.type))
        if types.is_null(column.type) or (
            isinstance(value, float) and types.is_integer(column.type)
        ):
            column = column.cast(filler.type)
        return column.fill_null(filler.cast(column.type))
    except (ValueError, TypeError, NotImplementedError):
        raise ValueError(
            f"fill= gives {value!r} for column {name!r}, which holds {column.type}. Choose "
            "another value, or set the column's type with types=."
        ) from None


def as_json(values: list[Any], kind: Any = JSON) -> Any:
    """Python values in JSON, as an array of that type or of text."""
    texts = [None if value is None else _ENCODER.encode(value) for value in values]
    array = pa.array(texts, pa.large_string())
    return pa.ExtensionArray.from_storage(JSON, array) if is_json(kind) else array.cast(kind)


def _cast(kind: Any, wanted: Any, decimal: str | None, column: Any) -> Any:
    column = plain(column)
    if is_json(kind) and is_text(column.type):
        column = pa.ExtensionArray.from_storage(JSON, blank_out(column, [""]))
    if is_json(kind) or (is_text(kind) and types.is_nested(column.type)):
        return as_json(Objects([column]).tolist(), kind)
    if is_json(column.type):
        column = column.storage if is_text(kind) else plain(pa.array(Objects([column]).tolist()))
    if types.is_integer(column.type) and _is_time_format(wanted):
        column = column.cast(pa.large_string())
    elif types.is_integer(column.type) and wanted in (date, datetime):
        raise ValueError  # they may count days, seconds or anything finer
    elif types.is_integer(kind):
        column = _without_nan(column)
    if is_text(column.type) and not (is_text(kind) or kind == pa.large_binary()):
        column = _parse(tidy(column), kind, wanted, decimal)
    if _has_items(column.type) and _has_items(kind):
        mark = decimal if _has_items(item := kind.value_type) else None
        return with_items(column, partial(_cast, item, item, mark)).cast(kind)
    before, after = column, column.cast(kind)
    if types.is_floating(after.type) and types.is_floating(before.type):
        infinite = [np.isinf(part.to_numpy(zero_copy_only=False)).sum() for part in (before, after)]
        require(infinite[0] == infinite[1])
    # Arrow makes True of any number, and a date of any time.
    lax = types.is_boolean(after.type) or (
        types.is_date(after.type) and types.is_temporal(before.type)
    )
    require(not lax or after.cast(before.type).equals(before))
    return after


def _parse(cells: Any, kind: Any, wanted: Any, decimal: str | None) -> Any:
    if _is_time_format(wanted):
        coded = cells.dictionary_encode()  # Arrow's own strptime takes 30 February for 2 March
        times = [datetime.strptime(text, wanted) for text in coded.dictionary.to_pylist()]
        times = [time.astimezone(UTC) if time.tzinfo else time for time in times]
        return pa.array(times, kind).take(coded.indices)
    if _has_items(kind):
        return _split(cells, kind, decimal)
    if types.is_integer(kind) or types.is_floating(kind):
        if decimal is not None:
            cells = with_decimal_point(cells, decimal)
        if types.is_floating(kind):
            return cells.cast(pa.float64())
        require(not pc.any(matches(cells, "[xX]")).as_py())
        return pc.replace_substring_regex(cells, r"^\+|\.0{0,2}$", "").cast(kind)
    if types.is_timestamp(kind) and pc.any(matches(cells, r":.*[Z+-]")).as_py():
        return cells.cast(pa.timestamp(kind.unit, "UTC"))
    return cells.cast(kind)


def _split(cells: Any, kind: Any, decimal: str | None) -> Any:
    """The items of lists, as JSON, Python or NumPy print them. Flat numbers need no brackets."""
    if is_text(item := kind.value_type) or _has_items(item):
        require(pc.all(matches(cells, f"^{_printed(kind)}$"), min_count=0).as_py())
        find, read = re.compile(_printed(item)).findall, _unquoted if is_text(item) else str
        rows = [text and [*map(read, find(text[1:-1]))] for text in cells.to_pylist()]
        return pa.array(rows, pa.large_list(pa.large_string()))
    # A gap between commas would shift the items, and 1,5 may be one number.
    doubtful = r"(^|[\[(,])\s*," + r"|\d,\d" * (decimal == "," and types.is_floating(item))
    require(not pc.any(matches(cells, doubtful)).as_py())
    inside = pc.replace_substring_regex(cells, r"(?s)^\[(.*)\]$|^\((.*)\)$", r"\1\2")
    bare = pc.utf8_trim_whitespace(pc.replace_substring(inside, ",", " "))
    nothing = pa.scalar([], pa.list_(cells.type))
    return pc.if_else(pc.equal(bare, ""), nothing, pc.utf8_split_whitespace(bare))


def _printed(kind: Any) -> str:
    """A pattern for a value of this type within a list."""
    if _has_items(kind):
        return rf"[\[(]\s*(?:(?:{_printed(kind.value_type)})[\s,]*)*[\])]"
    return _QUOTED if is_text(kind) else r"[^\[\]()\s,]+"


def _unquoted(token: str) -> str:
    try:
        return str(json.loads(token))
    except ValueError:
        return str(ast.literal_eval(token))


def _without_nan(column: Any) -> Any:
    if not types.is_floating(column.type):
        return column
    return pc.if_else(pc.is_nan(column), pa.scalar(None, column.type), column)


def _has_items(kind: Any) -> bool:
    return is_list(kind) or bool(types.is_fixed_size_list(kind))


def _is_time_format(wanted: Any) -> bool:
    return isinstance(wanted, str) and "%" in wanted


@cache
def _number(word: str, kind: Any) -> Any:
    with suppress(*MISFIT):
        return _cast(kind, kind, None, pa.array([word]))[0].as_py()
