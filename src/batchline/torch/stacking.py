"""Quicker ways to do what torch's default collation does with numbers, tuples and small arrays."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.overrides import has_torch_function
from torch.utils.data._utils import collate as stock

_SMALL_ARRAY_BYTES = 4096
_NUMBERS = int, float, np.int32, np.int64, np.float32, np.float64
_layout = attrgetter("dtype", "shape", "strides")


def quicker_collate_fns() -> dict[Any, Any]:
    """torch's `default_collate_fn_map`, with ours in it unless someone has changed it."""
    return _quicker(tuple(stock.default_collate_fn_map.items()))


@lru_cache(maxsize=4)
def _quicker(pairs: tuple[tuple[Any, Any], ...]) -> dict[Any, Any]:
    functions = dict(pairs)
    modules = (str(getattr(function, "__module__", "")) for function in functions.values())
    if not all(module.startswith((stock.__name__, "batchline.")) for module in modules):
        return functions
    theirs = partial(stock.collate, collate_fn_map=dict(pairs))
    numbers = {kind: partial(_stack_numbers, kind, theirs) for kind in _NUMBERS}
    return functions | numbers | {np.ndarray: _stack_arrays, tuple: partial(_transpose, theirs)}


def _transpose(theirs: Callable[[Any], Any], samples: Any, *, collate_fn_map: Any) -> Any:
    if {*map(type, samples)} != {tuple} or len({*map(len, samples)}) > 1:
        return theirs(samples)
    return [
        stock.collate(part, collate_fn_map=collate_fn_map) for part in zip(*samples, strict=True)
    ]


def _stack_numbers(
    kind: type, theirs: Callable[[Any], Any], samples: Any, *, collate_fn_map: Any = None
) -> Any:
    if {*map(type, samples)} == {kind} and not has_torch_function((None,)):
        try:
            return torch.from_numpy(np.array(samples, np.int64 if kind is int else kind))
        except OverflowError:
            pass
    return theirs(samples)


def _stack_arrays(samples: Any, *, collate_fn_map: Any = None) -> Any:
    """Small, like arrays are stacked before they become a tensor, and not made tensors singly."""
    first = samples[0]
    if (
        first.ndim
        and first.nbytes < _SMALL_ARRAY_BYTES
        and first.dtype.kind in "biuf"
        and first.dtype.isnative
        and first.itemsize <= 8
        and set(map(type, samples)) == {np.ndarray}
        and len(set(map(_layout, samples))) == 1
        and first.flags.c_contiguous
        and min(first.strides) >= 0
        and not has_torch_function((first,))  # as under set_default_device
    ):
        return torch.from_numpy(np.array(samples))
    return stock.collate_numpy_array_fn(samples, collate_fn_map=collate_fn_map)
