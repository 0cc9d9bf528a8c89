"""Letting a column stand for its NumPy array."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def _of_array(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return getattr(np.asarray(self), name)(*args, **options)

    method.__name__, method.__doc__ = name, f"`numpy.ndarray.{name}` of all the rows."
    return method


class ArrayLike(NDArrayOperatorsMixin):
    """Comparisons, arithmetic and reductions, each of which reads every row through `__array__`."""

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, ArrayLike) for target in options.get("out", ())):
            raise TypeError("a column cannot be changed in place: use table.with_columns()")
        options = {name: _as_array(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_as_array, inputs), **options)

    all, any, astype = _of_array("all"), _of_array("any"), _of_array("astype")
    argmax, argmin = _of_array("argmax"), _of_array("argmin")
    max, min, sum = _of_array("max"), _of_array("min"), _of_array("sum")
    mean, std, var = _of_array("mean"), _of_array("std"), _of_array("var")


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, ArrayLike) else value
