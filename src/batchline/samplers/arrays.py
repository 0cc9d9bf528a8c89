"""Array routines for planning epochs. Each gives the same result on every platform."""

import hashlib
from typing import Any

import numpy as np

from batchline.kernels import Array, Indices
from batchline.tensors import is_tensor


def number_for_each_row(name: str, values: Any) -> Array:
    """A list, array, tensor or column as a flat array of numbers, or an error that names it."""
    if is_tensor(values):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = np.asarray(values)
    if array.ndim != 1:
        found = f"shape {array.shape}" if array.ndim else type(values).__name__
        raise ValueError(f"{name} needs one number for each row, not {found}")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be numbers, not {array.dtype}")
    return array


def digest(values: Array) -> str:
    """A short fingerprint of `values`, by which a saved state notices other data."""
    portable = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return hashlib.sha256(portable.data).hexdigest()[:16]


def offsets_of(sizes: Indices) -> Indices:
    """Where consecutive runs of these sizes start, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: Indices | int, sizes: Indices) -> Indices:
    """`range(start, start + size)` for each pair, end to end."""
    offsets = offsets_of(sizes)
    values = np.repeat(starts - offsets[:-1], sizes)
    values += np.arange(offsets[-1])
    return values


def stable_order(keys: Array) -> Indices:
    """A stable argsort of integers from 0 up to `2 ** (63 - len(keys).bit_length())`.

    Each key carries its own position in its low bits, which lets NumPy's fastest sort do the job.
    """
    bits = len(keys).bit_length()
    packed: Indices = np.left_shift(keys, bits, dtype=np.int64)
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed
