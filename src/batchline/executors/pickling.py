"""Pickling batches quickly, with the memory of arrays and tensors free to travel on its own."""

import io
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from batchline.kernels import Array
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch, memory_of


def dumps(
    value: Any,
    buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
    by_value: bool = False,
) -> bytes:
    """As `pickle.dumps`. With `by_value`, classes that have no importable name go too."""
    file, base = io.BytesIO(), pickle.Pickler
    if by_value:
        from cloudpickle import Pickler as base  # type: ignore[no-redef]
    quickened(base)(file, 5, buffer_callback=buffer_callback).dump(value)
    return file.getvalue()


def setting_aside(large: list[Array], least_bytes: int) -> Callable[[pickle.PickleBuffer], bool]:
    """A `buffer_callback` that puts buffers of `least_bytes` or more in `large`, not the pickle."""

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= least_bytes:
            large.append(np.frombuffer(memory, np.uint8))
        return memory.nbytes < least_bytes

    return stays_in_pickle


@cache
def quickened(base: Any) -> Any:
    """A subclass of the pickler `base`, with our way for arrays and tensors."""
    otherwise = getattr(base, "reducer_override", lambda pickler, value: NotImplemented)

    def reducer_override(pickler: Any, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        return _reduce_tensor(value) if is_tensor(value) else otherwise(pickler, value)

    return type("Pickler", (base,), {"reducer_override": reducer_override})


def _reduce_array(array: Array) -> Any:
    dtype = array.dtype
    if dtype.kind in "biufc" and dtype.isbuiltin == 1 and array.flags.carray and array.size:
        return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array))  # type: ignore[arg-type, unused-ignore]
    return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)


def _reduce_tensor(tensor: Any) -> Any:
    if tensor.grad_fn is not None:
        raise RuntimeError("a tensor that is part of an autograd graph cannot leave its process")
    if not (is_plain_tensor(tensor) and tensor.is_cpu) or tensor.__dict__:
        return _compact(tensor).__reduce_ex__(5)
    if not tensor.is_contiguous():  # keep the order of its axes in memory, as in channels-last
        axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
        return _permuted, (tensor.permute(axes).contiguous(), np.argsort(axes).tolist())
    return _tensor, (memory_of(tensor), tensor.dtype)


def _compact(tensor: Any) -> Any:
    """`tensor`, or a copy if it is a view: torch would pickle all of the storage under it."""
    torch = loaded_torch()
    own_storage = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not own_storage or tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    if tensor.untyped_storage().nbytes() <= tensor.nbytes:
        return tensor
    copy = tensor.as_subclass(torch.Tensor).detach().clone().as_subclass(type(tensor))
    vars(copy).update(vars(tensor))
    return copy.requires_grad_() if tensor.requires_grad else copy


def _tensor(memory: Array, dtype: Any) -> Any:
    tensor = loaded_torch().from_numpy(memory)  # unpickling the dtype has imported torch
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def _permuted(tensor: Any, axes: list[int]) -> Any:
    return tensor.permute(axes)
