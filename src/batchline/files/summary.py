"""What a table holds, counted in one pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchline.kernels import Array
from batchline.samplers.bucket import BucketSampler
from batchline.sources.arrow_types import is_json, is_list, is_text, plain_parts

FIRST_ROWS = 3
HISTOGRAM_BINS = 8
PADDING_SAMPLE = 200_000


def summarise(tables: Iterator[Any], batch_size: int) -> dict[str, Any]:
    """The number of rows, the first few, and each column's type, gaps and lengths."""
    rows, first_rows, missing = 0, list[Any](), Counter[str]()
    lengths = defaultdict[str, Counter[int]](Counter)
    for table in _checked_parts(tables):
        rows += len(table)
        first_rows += _rows(table.slice(0, FIRST_ROWS - len(first_rows)))
        for name, column in zip(table.column_names, table.columns, strict=True):
            missing[name] += column.null_count
            if (found := _lengths(column)) is not None:
                lengths[name].update(found.drop_null().to_numpy().tolist())
    columns = []
    for field in table.schema:
        column = {"name": field.name, "type": _name(field.type), "missing": missing[field.name]}
        if lengths.get(field.name):
            unit = "items" if is_list(field.type) else "words"
            column["lengths"] = {"unit": unit, **_describe(lengths[field.name], batch_size)}
        columns.append(column)
    return {"rows": rows, "columns": columns, "first_rows": first_rows}


def _checked_parts(tables: Iterator[Any]) -> Iterator[Any]:
    for table in tables:
        table.validate(full=True)  # Arrow trusts offsets and codes, and a file may be damaged
        yield from plain_parts(table)


def _rows(table: Any) -> Any:
    """With times as text, since Python's hold neither nanoseconds nor every year."""
    columns = [c.cast(pa.string()) if types.is_timestamp(c.type) else c for c in table.columns]
    return pa.table(columns, table.column_names).to_pylist()


def _name(kind: Any) -> str:
    if is_json(kind):
        return "JSON"
    if is_list(kind):
        return f"list of {_name(kind.value_type)}"
    if types.is_fixed_size_list(kind):
        return f"{kind.list_size} x {_name(kind.value_type)}"
    if types.is_struct(kind):
        return "{" + ", ".join(f"{field.name}: {_name(field.type)}" for field in kind) + "}"
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    return {"large_string": "text", "large_binary": "bytes"}.get(str(kind), str(kind))


def _lengths(column: Any) -> Any:
    if is_list(column.type):
        return pc.list_value_length(column)
    if is_text(column.type):
        return pc.count_substring_regex(column, r"\S+")
    return None


def _describe(tally: Counter[int], batch_size: int) -> dict[str, Any]:
    values, counts = np.array(sorted(tally.items()), np.int64).T
    ends, shortest, longest = np.cumsum(counts), int(values[0]), int(values[-1])
    width = (longest - shortest) // HISTOGRAM_BINS + 1
    bins = np.bincount((values - shortest) // width, counts)
    # Evenly spaced ranks keep the distribution, at a size that does not grow with the file.
    ranks = np.linspace(0, ends[-1] - 1, min(ends[-1], PADDING_SAMPLE)).round()
    sample = values[ends.searchsorted(ranks, "right")]
    shuffled = np.random.default_rng(0).permutation(len(sample))
    batches = np.split(shuffled, range(batch_size, len(sample), batch_size))
    return {
        "min": shortest,
        "median": int(values[ends.searchsorted(ends[-1] / 2)]),
        "max": longest,
        "histogram": [
            {"from": start, "to": min(start + width - 1, longest), "rows": int(rows)}
            for start, rows in zip(range(shortest, longest + 1, width), bins, strict=True)
        ],
        "padding": {
            "batch_size": batch_size,
            "shuffled": _padding(sample, batches),
            "bucketed": _padding(sample, BucketSampler(sample, max_batch_size=batch_size, seed=0)),
        },
    }


def _padding(lengths: Array, batches: Any) -> float:
    """The share of these batches that is padding."""
    slots = sum(len(rows) * int(lengths[rows].max()) for rows in batches)
    return round(1 - int(lengths.sum()) / slots, 4) if slots else 0.0
