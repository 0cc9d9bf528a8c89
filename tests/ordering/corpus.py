"""Real Parquet shards whose rows tell their numbers, alone and in a mixture."""

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import batchline as bl

ROWS = 50
SCHEDULE = {0: {"web": 3, "code": 1}, 30: {"web": 1, "code": 1, "notes": 2}}
KINDS = ("shards", "mix")


def columns_of(numbers):
    """What a tiny BERT takes. A row's number is its first two ids, in base 32."""
    ids = [[*divmod(number, 32), *[1] * (number % 3)] for number in numbers]
    return {"input_ids": ids, "label": [number % 2 for number in numbers]}


def numbers_in(ids):
    """Of a batch's `input_ids`, padded or as lists."""
    return [32 * int(row[0]) + int(row[1]) for row in getattr(ids, "values", ids)]


def write(folder):
    for name, first in ("web", 0), ("code", 100):
        for start in range(first, first + ROWS, 10):
            table = pa.table(columns_of(range(start, start + 10)))
            parquet.write_table(table, folder / f"{name}-{start:03}.parquet", row_group_size=2)


def dataset_in(folder, kind):
    web, code = (bl.Shards(folder / f"{x}-*", cache=folder / "cache") for x in ("web", "code"))
    if kind == "shards":
        return web
    ids, labels = columns_of(range(200, 207)).values()
    notes = bl.Table({"input_ids": bl.Ragged(ids), "label": np.array(labels)})
    return bl.Mix({"web": web, "code": code, "notes": notes}, SCHEDULE, num_samples=ROWS)
