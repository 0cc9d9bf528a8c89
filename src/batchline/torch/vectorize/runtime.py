"""What programs call for each batch. Each raises where the real code might behave otherwise."""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from batchline.kernels import Array, Store, join_ints

_array_layout = attrgetter("dtype", "strides")
_dtype = attrgetter("dtype")


class Irregular(Exception):
    """This batch holds a sample that is unlike the one analysed."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Irregular(otherwise)


@lru_cache(maxsize=256)
def within(limit: int) -> Callable[[Array], object]:
    """A function that raises unless all of a flat array of integers lie in [-limit, limit)."""
    # Taking rows of no bytes leaves only the bounds check, at a tenth of the cost of min and max.
    return Store([np.empty((limit, 0), np.uint8)]).take


@lru_cache(maxsize=1)
def not_negative() -> Callable[[Array, int], object]:
    """A function of integers and 0 that raises if any is negative, by the same device."""
    return Store([np.empty((1 << 62, 0), np.uint8)]).windows


def between(values: Array, lowest: float, highest: float) -> None:
    """Libraries disagree about a number that does not fit its new dtype, and about NaN."""
    if values.size and not lowest <= values.min().item() <= values.max().item() <= highest:
        raise Irregular("a value does not fit its new dtype")


def alike(objects: list[Any], kinds: frozenset[type]) -> list[Any]:
    if not kinds.issuperset(map(type, objects)):
        raise Irregular("samples differ in type")
    return objects


def sized(objects: list[Any], length: int) -> list[Any]:
    if set(map(len, objects)) != {length}:
        raise Irregular("samples differ in length")
    return objects


def stack_arrays(arrays: list[Array], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    for found, strides in set(map(_array_layout, arrays)):
        require(found == dtype and min(strides, default=0) >= 0, "samples differ in layout")
    stacked = np.array(arrays, order="C")
    require(stacked.shape[1:] == shape, "samples differ in shape")
    return stacked


def stack_tensors(tensors: list[torch.Tensor], dtype: torch.dtype, shape: tuple[int, ...]) -> Array:
    require(set(map(_dtype, tensors)) == {dtype}, "samples differ in dtype")
    stacked = torch.stack(tensors).numpy()
    require(stacked.shape[1:] == shape and stacked.flags.c_contiguous, "samples differ in shape")
    return stacked


def strides_of(array: Any) -> Any:
    return array.stride() if type(array) is torch.Tensor else array.strides


def strided(arrays: list[Any], strides: tuple[int, ...]) -> None:
    require(set(map(strides_of, arrays)) == {strides}, "samples differ in layout")


def stack_lists(
    lists: list[Any], shape: tuple[int, ...], kinds: frozenset[type], dtype: np.dtype[Any]
) -> Array:
    """Nested lists or tuples of numbers, all of this shape and with leaves of these kinds."""
    for depth, length in enumerate(shape):
        if depth:
            alike(lists, frozenset({list, tuple}))
        sized(lists, length)
        if kinds == {int} and depth == len(shape) - 1:
            rows = [row if type(row) is list else [*row] for row in lists]
            return join_ints(rows)[0].reshape(-1, *shape)
        lists = list(chain.from_iterable(lists))
    return np.fromiter(alike(lists, kinds), dtype, len(lists)).reshape(-1, *shape)


def keyed(dicts: list[dict[Any, Any]], keys: list[Any]) -> None:
    require(all(map(keys.__eq__, map(list, dicts))), "samples differ in their keys")
