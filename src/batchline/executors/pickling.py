"""Pickling batches quickly, with the memory of arrays and tensors free to travel on its own."""

import copyreg
import io
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from batchline.kernels import Array
from batchline.tensors import is_plain_tensor, loaded_torch, memory_of


def dumps(
    value: Any,
    buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
    by_value: bool = False,
) -> bytes:
    """As `pickle.dumps`. With `by_value`, classes that have no importable name go too."""
    file = io.BytesIO()
    if by_value:
        import cloudpickle

        extended = {**cloudpickle.Pickler.dispatch_table, **reducers(loaded_torch())}
        kind = type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": extended})
        pickler = kind(file, 5, buffer_callback=buffer_callback)
    else:
        pickler = pickle.Pickler(file, 5, buffer_callback=buffer_callback)
        pickler.dispatch_table = {**copyreg.dispatch_table, **reducers(loaded_torch())}
    pickler.dump(value)
    return file.getvalue()


@cache
def reducers(torch: Any) -> dict[type, Callable[[Any], Any]]:
    return {np.ndarray: _reduce_array, **({torch.Tensor: _reduce_tensor} if torch else {})}


def _reduce_array(array: Array) -> Any:
    dtype = array.dtype
    if dtype.kind in "biufc" and dtype.isbuiltin == 1 and array.flags.carray and array.size:
        return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array))
    return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)


def _reduce_tensor(tensor: Any) -> Any:
    if tensor.grad_fn is not None:
        raise RuntimeError("a tensor that is part of an autograd graph cannot leave its process")
    if not (is_plain_tensor(tensor) and tensor.is_cpu) or tensor.__dict__:
        return tensor.__reduce_ex__(5)
    if not tensor.is_contiguous():  # keep the order of its axes in memory, as in channels-last
        axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
        return _permuted, (tensor.permute(axes).contiguous(), np.argsort(axes).tolist())
    return _tensor, (memory_of(tensor), tensor.dtype)


def _tensor(memory: Array, dtype: Any) -> Any:
    tensor = loaded_torch().from_numpy(memory)  # unpickling the dtype has imported torch
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _permuted(tensor: Any, axes: list[int]) -> Any:
    return tensor.permute(axes)
