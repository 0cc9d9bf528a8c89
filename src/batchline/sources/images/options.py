"""Checking the options of `Images`."""

from numbers import Real
from typing import Any

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Array
from batchline.sources.images.geometry import Range, Size


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def size_of(size: Any) -> Size:
    sides = tuple(size) if np.ndim(size) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be an int or (height, width), not {size!r}")
    return whole_number("size", sides[0]), whole_number("size", sides[1])


def probability(name: str, value: Any) -> float:
    """A number from 0 to 1. True means a half."""
    if isinstance(value, bool | np.bool_):
        return 0.5 if value else 0.0
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} must be True, False or a probability from 0 to 1, not {value!r}")
    return float(value)


def positive_range(name: str, value: Any, most: float = np.inf) -> Range:
    if np.shape(value) != (2,) or not 0 < value[0] <= value[1] <= most or value[1] == np.inf:
        limit = "" if most == np.inf else f" <= {most}"
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {value!r}")
    return float(value[0]), float(value[1])


def per_channel(name: str, value: Any, channels: int) -> Array:
    numbers = np.asarray(value, np.float32).ravel()
    if len(numbers) not in (1, channels) or not np.isfinite(numbers).all():
        raise ValueError(
            f"{name} must be one finite number, or one for each channel of this mode "
            f"({channels}), not {value!r}"
        )
    return np.resize(numbers, channels)


def colour(name: str, value: Any) -> tuple[int, ...]:
    numbers = np.ravel(value)
    if len(numbers) not in (1, 3) or numbers.dtype.kind not in "iu" or (numbers >> 8).any():
        raise ValueError(f"{name} must be a grey or (red, green, blue) in 0..255, not {value!r}")
    return tuple(np.resize(numbers, 3).tolist())


def mask_fill(value: Any, *, has_masks: bool, pads: bool) -> int:
    if value is None and has_masks and pads:
        raise ValueError(
            "pad adds pixels that belong to no class, so with masks it needs mask_fill: pass the "
            "id that your loss ignores, such as -100 or 255"
        )
    if value is not None and not has_masks:
        raise ValueError("mask_fill needs masks")
    return 0 if value is None else whole_number("mask_fill", value, minimum=-(2**63))


def output_dtype(dtype: Any) -> np.dtype[Any]:
    """A NumPy or torch dtype, or the name of one."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return np.dtype(str(one_of("dtype", name, ("float32", "uint8"))))
