"""Lists of samples as arrays of a declared dtype and shape, for `feed`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Array
from batchline.sources.ragged import Ragged
from batchline.structure import Padded

_FREE = (-1, None)


def columns_of(samples: Any, names: list[str]) -> dict[str, list[Any]]:
    """The values of each field."""
    if not isinstance(samples, list):
        raise TypeError(
            f"feed needs lists of samples, but got a {type(samples).__name__}. Wrap the reader "
            "in batch() first."
        )
    rows = [_values(sample, number, names) for number, sample in enumerate(samples)]
    return {name: [row[place] for row in rows] for place, name in enumerate(names)}


def _values(sample: Any, number: int, names: list[str]) -> Sequence[Any]:
    if isinstance(sample, Mapping):
        if absent := [name for name in names if name not in sample]:
            raise ValueError(f"sample {number} has no field {absent[0]!r}, only {list(sample)}")
        return [sample[name] for name in names]
    values = sample if isinstance(sample, tuple | list) else (sample,)
    if len(values) != len(names):
        raise ValueError(
            f"sample {number} has {len(values)} values, but the fields are {names}. Yield a tuple "
            "with one value for each."
        )
    return values


class Field:
    """One entry of `feed`'s `fields`."""

    def __init__(self, name: str, description: Any) -> None:
        self.name = name
        try:
            dtype, shape = description
            self.dtype, shape = np.dtype(dtype), tuple(shape)
        except (TypeError, ValueError):
            raise TypeError(
                f"field {name!r} must be (dtype, shape), like ('int64', [1]), not {description!r}"
            ) from None
        if self.dtype.kind not in "biufc":
            raise TypeError(f"field {name!r} must have a numeric dtype, not {self.dtype}")
        shape = shape[1:] if shape and shape[0] in _FREE else shape
        self.varies = bool(shape) and shape[0] in _FREE
        axes = shape[self.varies :]
        self.shape = tuple(whole_number(f"an axis of field {name!r}", size) for size in axes)

    def stack(self, values: list[Any]) -> Array | Padded:
        """The batch of these values."""
        rows = [self._row(value, number) for number, value in enumerate(values)]
        if self.varies:
            return Ragged(rows, dtype=self.dtype).take(np.arange(len(rows)))
        return np.array(rows, self.dtype).reshape(len(rows), *self.shape)

    def _row(self, value: Any, number: int) -> Array:
        where = f"field {self.name!r} of sample {number}"
        try:
            given = np.asarray(value)
        except ValueError:
            raise ValueError(f"{where} has rows of differing shape") from None
        if given.dtype.kind not in "biufc":
            raise TypeError(f"{where} is not made of numbers: {value!r:.60}")
        shape = (*given.shape[:1], *self.shape) if self.varies else self.shape
        reshapes = given.ndim != len(shape) and given.size == math.prod(shape)
        if (given.shape != shape and not reshapes) or (self.varies and not given.ndim):
            declared = ("any length", *self.shape) if self.varies else self.shape
            raise ValueError(
                f"{where} has shape {given.shape}, but is declared as {declared} a sample. Correct "
                "one of them. For a length that varies, declare [-1, -1, ...]."
            )
        if given.dtype == self.dtype:
            return given.reshape(shape)
        with np.errstate(invalid="ignore"):
            cast = given.astype(self.dtype)
        if self.dtype.kind in "biu" and (cast != given).any():
            raise ValueError(
                f"{where} holds {given[cast != given].flat[0]}, which {self.dtype} cannot. Declare "
                "another dtype."
            )
        return cast.reshape(shape)
