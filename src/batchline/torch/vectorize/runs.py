"""A batch of sequences that differ in length, as programs hold it."""

from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from batchline.kernels import Array, pad_ints
from batchline.torch.vectorize.runtime import alike, require

_dtype = attrgetter("dtype")


class Runs(NamedTuple):
    """Sequence `k` is `values[k, : lengths[k]]`. The longest fills its row.

    No method changes the arrays, and none returns them.
    """

    values: Array
    lengths: Array

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def mask(self, width: int, left: bool = False) -> Array:
        steps = np.arange(width - 1, -1, -1) if left else np.arange(width)
        return steps < self.lengths[:, None]

    def padded(self, fill: Any, width: int | None = None, left: bool = False) -> Array:
        """All in one array, of `width` steps or else of as many as the longest has."""
        values, real = self.values, self.mask(self.width)
        count, longest, *rest = values.shape
        if not (left or rest) and width in (None, longest):
            return np.where(real, values, values.dtype.type(fill))
        width = longest if width is None else width
        require(width >= longest, "a sequence is longer than it is to be padded to")
        out = np.full((count, width, *rest), fill, values.dtype)
        (out[:, width - longest :] if left else out[:, :longest])[
            real[:, ::-1] if left else real
        ] = values[real]
        return out

    def even(self, length: int | None = None) -> Array:
        """All in one array, if they are of one length: of `length`, if that is given."""
        wanted = self.width if length is None else length
        require(self.lengths.min() == self.width == wanted, "samples differ in length")
        return self.values.copy()

    def joined(self) -> Array:
        return self.values[self.mask(self.width)]  # type: ignore[no-any-return]

    def take(self, order: Array) -> "Runs":
        return Runs(self.values[order], self.lengths[order])

    def cut(self, start: int, stop: int | None) -> "Runs":
        """`sequence[start:stop]` of each. `start` is not negative."""
        ends = self.lengths
        if stop is not None:
            ends = ends + stop if stop < 0 else np.minimum(ends, stop)
        lengths = np.maximum(ends - start, 0)
        return Runs(self.values[:, start : start + lengths.max()], lengths)

    def filled(self, fill: Any) -> "Runs":
        return Runs(np.full_like(self.values, fill), self.lengths)

    def lists(self) -> list[Any]:
        rows = zip(self.values.tolist(), self.lengths.tolist(), strict=True)
        return [row[:length] for row, length in rows]

    def arrays(self) -> list[Array]:
        rows = zip(self.values, self.lengths.tolist(), strict=True)
        return [row[:length].copy() for row, length in rows]


def of_rows(rows: Array) -> Runs:
    return Runs(rows, np.full(len(rows), rows.shape[1]))


def of_joined(values: Array, lengths: list[int]) -> Runs:
    runs = Runs(
        np.zeros((len(lengths), max(lengths), *values.shape[1:]), values.dtype), np.array(lengths)
    )
    runs.values[runs.mask(runs.width)] = values
    return runs


def of_lists(lists: list[Any], kind: type) -> Runs:
    """From lists that hold nothing but numbers of this type."""
    if kind is int:
        return Runs(*pad_ints(lists))
    numbers = alike([*chain.from_iterable(lists)], frozenset({kind}))
    return of_joined(np.array(numbers, kind), [*map(len, lists)])


def of_arrays(arrays: list[Array], dtype: np.dtype[Any], rest: tuple[int, ...]) -> Runs:
    """From arrays of this dtype, whose axes after the first have these sizes."""
    for found, strides in {(array.dtype, array.strides) for array in arrays}:
        require(found == dtype and min(strides) >= 0, "samples differ in layout")
    values = np.concatenate(arrays)
    require(values.shape[1:] == rest, "samples differ in shape")
    return of_joined(values, [*map(len, arrays)])


def of_tensors(tensors: list[torch.Tensor], dtype: torch.dtype, rest: tuple[int, ...]) -> Runs:
    require(set(map(_dtype, tensors)) == {dtype}, "samples differ in dtype")
    values = torch.cat(tensors).numpy()
    require(values.shape[1:] == rest, "samples differ in shape")
    if not rest:
        return of_joined(values, [*map(torch.numel, tensors)])
    lengths = [tensor.shape[0] for tensor in tensors]
    require(min(lengths), "a sample is empty")  # `cat` lets that have any shape
    return of_joined(values, lengths)
