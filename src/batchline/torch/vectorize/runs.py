"""A batch of sequences that differ in length, as programs hold it."""

from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from batchline.kernels import Array, Store, join_ints, pad_runs
from batchline.torch.vectorize.runtime import alike, require

_dtype, _layout = attrgetter("dtype"), attrgetter("dtype", "strides")


class Runs(NamedTuple):
    """Sequence `k` is `values[starts[k] :][: lengths[k]]`, and the longest has `width` steps.

    No method changes the arrays, and none returns them.
    """

    values: Array
    starts: Array
    lengths: Array
    width: int

    def padded(self, fill: Any, width: int | None = None, left: bool = False) -> Array:
        """All in one array, of `width` steps or else of as many as the longest has."""
        values, starts, lengths, longest = self
        fill = values.dtype.type(fill).tobytes()
        return pad_runs(values, starts, lengths, longest if width is None else width, fill, left)

    def even(self, length: int | None = None) -> Array:
        """All in one array, if they are of one length: of `length`, if that is given."""
        wanted = self.width if length is None else length
        require({*self.lengths.tolist()} == {wanted}, "samples differ in length")
        return self.padded(0)

    def joined(self) -> Array:
        ends = self.lengths.cumsum()
        out = np.empty((ends[-1], *self.values.shape[1:]), self.values.dtype)
        self._copy(ends - self.lengths, out)
        return out

    def take(self, order: Array) -> "Runs":
        return Runs(self.values, self.starts[order], self.lengths[order], self.width)

    def cut(self, start: int, stop: int | None) -> "Runs":
        """`sequence[start:stop]` of each. `start` is not negative."""
        ends = self.lengths
        if stop is not None:
            ends = ends + stop if stop < 0 else np.minimum(ends, stop)
        lengths, skipped = np.maximum(ends - start, 0), np.minimum(self.lengths, start)
        return Runs(self.values, self.starts + skipped, lengths, int(lengths.max()))

    def followed_by(self, other: "Runs") -> "Runs":
        require(self.values.dtype == other.values.dtype, "samples differ in dtype")
        lengths = self.lengths + other.lengths
        out = of_joined(
            np.empty((lengths.sum(), *self.values.shape[1:]), self.values.dtype), lengths.tolist()
        )
        self._copy(out.starts, out.values)
        other._copy(out.starts + self.lengths, out.values)
        return out

    def _copy(self, targets: Array, out: Array) -> None:
        Store([self.values]).copy_spans(self.starts, self.lengths, targets, out)

    def filled(self, fill: Any) -> "Runs":
        values = np.empty_like(self.values)
        values.fill(fill)
        return Runs(values, *self[1:])

    def lists(self) -> list[Any]:
        return self._parts(self.values.tolist())

    def arrays(self) -> list[Array]:
        return [part.copy() for part in self._parts(self.values)]

    def _parts(self, values: Any) -> list[Any]:
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [values[start : start + length] for start, length in spans]


def of_rows(rows: Array) -> Runs:
    count, width, *rest = rows.shape
    return of_joined(rows.reshape(count * width, *rest), [width] * count)


def of_joined(values: Array, lengths: list[int]) -> Runs:
    sizes, starts = join_ints([lengths, [0, *accumulate(lengths[:-1])]])[0].reshape(2, -1)
    return Runs(values, starts, sizes, max(lengths))


def of_lists(lists: list[Any], kind: type) -> Runs:
    """From lists that hold nothing but numbers of this type."""
    if kind is int:
        return Runs(*join_ints(lists))
    numbers = alike([*chain.from_iterable(lists)], frozenset({kind}))
    return of_joined(np.array(numbers, kind), [*map(len, lists)])


def of_arrays(arrays: list[Array], dtype: np.dtype[Any], rest: tuple[int, ...]) -> Runs:
    """From arrays of this dtype, whose axes after the first have these sizes."""
    for found, strides in {*map(_layout, arrays)}:
        require(found == dtype and min(strides) >= 0, "samples differ in layout")
    values = np.concatenate(arrays)
    require(values.shape[1:] == rest, "samples differ in shape")
    return of_joined(values, [*map(len, arrays)])


def of_tensors(tensors: list[torch.Tensor], dtype: torch.dtype, rest: tuple[int, ...]) -> Runs:
    require(set(map(_dtype, tensors)) == {dtype}, "samples differ in dtype")
    values = torch.cat(tensors).numpy()
    require(values.shape[1:] == rest, "samples differ in shape")
    if not rest:
        return of_joined(values, [*map(torch.Tensor.numel, tensors)])
    lengths = [tensor.shape[0] for tensor in tensors]
    require(min(lengths), "a sample is empty")  # `cat` lets that have any shape
    return of_joined(values, lengths)
