"""The typed face of the native kernels, whose contracts are in `_native.pyi`."""

import os
from typing import Any, TypeAlias

import numpy as np

from batchline._native import (
    Fingerprint,
    Gather,
    Seeder,
    Sequences,
    Store,
    best_fit,
    join_ints,
    lookup,
    pad_runs,
    permute,
    randperm,
    resize_pixels,
    write_planes,
)

__all__ = [
    "Array",
    "Fingerprint",
    "Gather",
    "Indices",
    "Seeder",
    "Sequences",
    "Store",
    "best_fit",
    "checked_rows",
    "join_ints",
    "lookup",
    "pad_runs",
    "permute",
    "randperm",
    "resize_pixels",
    "usable_cores",
    "write_planes",
]

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Indices: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]


def checked_rows(indices: Any, size: int) -> Indices:
    """`indices` as int64 offsets into `size` rows, for code that no kernel guards."""
    rows = np.asarray(indices)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError("indices must be a flat sequence of integers")
    if not rows.size:
        return rows.astype(np.int64)
    lowest, highest = int(rows.min()), int(rows.max())
    if lowest < -size or highest >= size:
        culprit = highest if highest >= size else lowest
        raise IndexError(f"row {culprit} is out of range for {size} rows")
    rows = rows.astype(np.int64, copy=False)
    return rows % size if lowest < 0 else rows


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
