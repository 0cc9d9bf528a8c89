"""Laying sequences end to end: their steps in one array, and the offsets between them."""

import contextlib
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from batchline.errors import annotate
from batchline.kernels import Array, Indices
from batchline.sources.exact import check_exact, exact_array
from batchline.tensors import are_tensors, is_plain_tensor, is_tensor, loaded_torch


def offsets_of(rows: Sequence[Any]) -> Indices:
    try:  # len() of a tensor takes several times as long as its shape
        sizes = [row.shape[0] for row in rows] if are_tensors(rows) else map(len, rows)
        lengths = np.fromiter(sizes, np.int64, len(rows))
    except (IndexError, TypeError):
        for number, row in enumerate(rows):
            if not hasattr(row, "__len__") or getattr(row, "ndim", 1) == 0:
                raise TypeError(f"row {number} is not a sequence: {row!r:.60}") from None
        raise
    offsets = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate(rows: list[Any], offsets: Indices) -> Any:
    """The steps of all rows, in one array or tensor. Empty rows have no say in dtype or shape."""
    if all(type(row) in (list, tuple) for row in rows):  # many times faster than an array a row
        if (ids := _whole_numbers(rows)) is not None:
            return ids
        with contextlib.suppress(ValueError):  # the loop below finds the row at fault
            values = np.array(list(chain.from_iterable(rows)), None if offsets[-1] else np.int64)
            if values.dtype.kind in "biufc":
                check_exact(rows, values)
                return values
    numbers = np.flatnonzero(np.diff(offsets)).tolist() or [
        max(range(len(rows)), key=lambda number: getattr(rows[number], "ndim", 0))
    ]
    parts = [rows[number] for number in numbers]
    if not (tensors := are_tensors(parts)):
        parts = list(map(as_steps, parts, numbers))
    try:
        values = loaded_torch().cat(parts) if tensors else np.concatenate(parts)
    except (RuntimeError, ValueError):
        for number, part in zip(numbers, parts, strict=True):
            if part.shape[1:] != parts[0].shape[1:]:
                raise ValueError(
                    f"row {number} has shape {tuple(part.shape)}, but row {numbers[0]} has "
                    f"{tuple(parts[0].shape)}. Only the first axis may vary: put time first, or "
                    "name its axis, as in PadCollate(axis=-1)."
                ) from None
        raise
    check_exact(rows, values)
    return values


def _whole_numbers(rows: list[Any]) -> Array | None:
    """Their steps, if those are Python's ints. NumPy takes twice as long, to choose a dtype."""
    if type(next(chain.from_iterable(rows), None)) is not int:
        return None
    try:
        packed = bytearray().join([struct.pack(f"{len(row)}q", *row) for row in rows])
    except (struct.error, TypeError):  # it refuses floats, and whatever int64 cannot hold
        return None
    return np.frombuffer(packed, np.int64)


def as_steps(row: Any, number: int) -> Array:
    try:
        steps = exact_array(row)
    except (TypeError, ValueError) as error:
        if isinstance(row, list | tuple):
            raise ValueError(f"the steps of row {number} differ in shape") from None
        annotate(error, f"(in sequence {number})")
        raise
    if steps.dtype.kind in "VmM":
        raise TypeError(f"row {number} is {steps.dtype}, which cannot be padded: use .astype()")
    if steps.dtype.kind not in "biufc":
        raise TypeError(
            f"row {number} is not made of numbers: {row!r:.60}. Turn words into ids with a "
            "Vocabulary, and replace missing values."
        )
    return steps


def plain(tensor: Any) -> Any:
    if not (is_plain_tensor(tensor) and tensor.is_cpu):
        raise TypeError(
            "Ragged holds dense CPU tensors that need no gradient. Call .detach().cpu() on them, "
            "or pad with PadCollate."
        )
    return tensor


def is_torch_dtype(dtype: Any) -> bool:
    return loaded_torch() is not None and isinstance(dtype, loaded_torch().dtype)


def cast_steps(values: Any, dtype: Any, offsets: Array) -> Any:
    """`values` as `dtype`, a NumPy or torch one. Floats may round; nothing else may change."""
    if is_tensor(values) or is_torch_dtype(dtype):
        library = loaded_torch()
        if not is_torch_dtype(dtype):
            dtype = library.from_numpy(np.empty(0, dtype)).dtype
        values = library.as_tensor(values, device="cpu")
        cast, inexact = values.to(dtype), dtype.is_floating_point or dtype.is_complex
    else:
        library = np
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(dtype, copy=False)
        inexact = cast.dtype.kind in "fc"
    if cast is values:
        return values
    if inexact:
        changed = np.asarray(library.isfinite(cast) != library.isfinite(values))
    elif library is np:
        changed = cast != values
    else:
        changed = (
            cast.numpy() != (values.double() if values.is_floating_point() else values).numpy()
        )
    if changed.any():
        place = tuple(np.argwhere(changed)[0])
        row = np.searchsorted(offsets, place[0], side="right") - 1
        raise ValueError(
            f"row {row} holds {values[place].item()}, which {cast.dtype} cannot. Use a wider dtype."
        )
    return cast


def checked_offsets(given: Any, size: int) -> Array:
    offsets = np.asarray(given).copy() if is_tensor(given) else np.asanyarray(given)
    if offsets.ndim != 1 or not offsets.size or offsets.dtype.kind not in "iu":
        raise ValueError("offsets must be a flat array of integers, one more than there are rows")
    if offsets.dtype not in (np.int32, np.int64):
        offsets = offsets.astype(np.int64)
    bad = (offsets[1:] < offsets[:-1]) | (offsets[1:] > size) | (offsets[:-1] < 0)
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"row {row} has bad offsets: {offsets[row]} to {offsets[row + 1]}, in {size} values. "
            "Offsets must never fall, and must stay within the values."
        )
    return offsets
