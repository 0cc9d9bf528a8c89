"""Noticing when data would change on its way into an array."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchline.kernels import Array
from batchline.tensors import is_tensor

EXACT_IN_FLOAT = 2**53


def exact_array(data: Any) -> Array:
    """`np.asarray(data)`, unless that would drop a mask or let another library retype the data."""
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: call .filled() on it")
    array = np.asarray(data)
    if array is data or isinstance(data, list | tuple):
        return array
    declared = str(data.dtype if hasattr(data, "dtype") else getattr(data, "type", "")).lower()
    if array.dtype == object and hasattr(data, "isna"):  # pandas has several marks for "missing"
        return np.where(np.asarray(data.isna()), np.array(None), array)
    if array.dtype.kind == "f" and "int" in declared and np.isnan(array).any():
        raise ValueError(
            f"row {np.argwhere(np.isnan(array))[0, 0]} is missing, which would turn these integers "
            "into floats. Fill it in, or convert them yourself."
        )
    if array.dtype.kind in "iu" and "float" in declared:  # Paddle's bfloat16 arrives as its bits
        raise TypeError(f"NumPy cannot hold {data.dtype}: convert it to float32")
    return array


def check_exact(rows: Sequence[Any], joined: Any) -> None:
    """Raise if stacking or concatenating `rows` into `joined` spoiled an integer.

    Integers may become floats only beside other floats, and only if they keep their values.
    """
    if is_tensor(joined):
        _check_tensors(rows, joined.dtype)
    elif joined.dtype.kind in "fc" and joined.size:
        _check_numbers(rows, joined)


def _check_tensors(rows: Sequence[Any], dtype: Any) -> None:
    for number, row in enumerate(rows):
        if (
            getattr(row, "dtype", dtype) is not dtype
            and is_tensor(row)
            and not row.is_floating_point()
        ):
            changed = row.to(dtype).real.to(row.dtype) != row
            if changed.any():
                raise _spoiled(number, row[changed][0].item(), dtype)


def _check_numbers(rows: Sequence[Any], joined: Any) -> None:
    if all(hasattr(row, "dtype") and row.dtype == joined.dtype for row in rows):
        return
    if all(isinstance(value, int) for _, value in _numbers(rows)):
        number, value = max(_numbers(rows), key=lambda pair: pair[1])
        raise TypeError(
            f"row {number} holds {value}, and mixing unsigned with signed 64-bit integers would "
            "make floats of them. Pass arrays of one dtype, or keep such ids as strings."
        )
    sizes = np.abs(joined)
    if (np.isfinite(sizes) & (sizes >= np.float64(EXACT_IN_FLOAT))).any():
        for number, value in _numbers(rows):
            if isinstance(value, int) and float(value) != value:
                raise _spoiled(number, value, joined.dtype)


def _numbers(rows: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Every number in `rows` as a Python one, after the number of its row."""
    for number, row in enumerate(rows):
        for value in np.asarray(row, object).flat:
            yield number, value.item() if hasattr(value, "item") else value


def _spoiled(number: int, value: int, dtype: Any) -> TypeError:
    return TypeError(
        f"row {number} holds {value}, which {dtype}, the dtype of the other values, would round. "
        "Give them all one dtype."
    )
