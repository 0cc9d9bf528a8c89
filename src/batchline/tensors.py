"""Handling tensors without importing torch: whoever hands us one has imported it already."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np


def loaded_torch() -> Any:
    """The torch module if the program has imported it, else None."""
    return sys.modules.get("torch")


def is_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def are_tensors(values: Iterable[object]) -> bool:
    """Whether there are values, and all of them are tensors."""
    torch, kinds = loaded_torch(), set(map(type, values))
    return bool(torch and kinds) and all(issubclass(kind, torch.Tensor) for kind in kinds)


def is_plain_tensor(value: Any) -> bool:
    """Whether `value` is an exact, dense tensor that says all it has to say in its memory."""
    torch = loaded_torch()
    return (
        torch is not None
        and type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
        and not (value.is_conj() or value.is_neg())
    )


def memory_of(tensor: Any) -> np.ndarray[Any, Any]:
    """A plain CPU tensor's memory as an array: of integers, if NumPy lacks the dtype."""
    try:
        return np.asarray(tensor.numpy())
    except TypeError:
        return np.asarray(tensor.view(getattr(loaded_torch(), f"int{8 * tensor.itemsize}")).numpy())


def follow(array: Any) -> Callable[[], Any]:
    """A function that gives `array`, wherever torch may have moved its memory since.

    A tensor moves on `share_memory_()`, and so on being sent to another process. NumPy views of it
    are left pointing at freed memory.
    """
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not is_tensor(owner) or not array.size:
        return partial(np.asanyarray, array)
    storage = owner.untyped_storage()
    offset = array.ctypes.data - storage.data_ptr()

    def current() -> Any:
        if storage.data_ptr() + offset == array.ctypes.data:
            return array
        memory = owner.new_empty(0, dtype=loaded_torch().uint8).set_(storage).numpy()
        return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)

    return current


@cache
def tensor_maker(dtype: Any, stored: np.dtype[Any]) -> Callable[[Any], Any]:
    """The inverse of `memory_of`, for tensors of `dtype` whose memory reads as `stored`."""
    from_numpy: Callable[[Any], Any] = loaded_torch().from_numpy
    return from_numpy if str(dtype) == f"torch.{stored}" else partial(_reinterpret, dtype)


def _reinterpret(dtype: Any, array: Any) -> Any:
    return loaded_torch().from_numpy(array).view(dtype)


def to_array(tensor: Any) -> Any:
    """A tensor's values as a NumPy array."""
    try:
        return tensor.numpy(force=True)
    except TypeError as error:
        raise TypeError(
            f"NumPy cannot hold this tensor ({error}). Convert it first, with .float() or "
            ".to_dense(), or use batchline.torch.DataLoader."
        ) from None


def has_axes(value: Any) -> bool:
    """Whether `value` is an array or a tensor, of any library, and not a single number."""
    return bool(getattr(value, "ndim", 0))
