"""The user's arrays and tensors, left where they are and made ready for the kernel."""

import mmap
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from batchline.kernels import Array, Store
from batchline.tensors import is_tensor, loaded_torch, memory_of, tensor_maker


class Buffer:
    """Rows in one or more arrays (or plain CPU tensors) that agree in dtype and row shape.

    Gather from `store`, then pass the result through `finish`, which gives it the wanted dtype and
    turns it back into a tensor if tensors came in. Widening to int64 happens in the copy itself.
    Chunks that are mapped from a file are pickled as their place in that file.
    """

    def __init__(self, chunks: Sequence[Any], dtype: Any = None, tensor_dtype: Any = None) -> None:
        if is_tensor(chunks[0]):
            tensor_dtype = chunks[0].dtype
            chunks = [memory_of(chunk) for chunk in chunks]
        self.chunks: list[Array] = list(chunks)
        self.tensor_dtype = tensor_dtype
        stored = self.chunks[0].dtype
        self.dtype: np.dtype[Any] = np.dtype(stored if dtype is None else dtype).newbyteorder("=")
        widen = (
            self.dtype == np.int64
            and stored.kind in "iu"
            and stored.itemsize < 8
            and stored.isnative
        )
        self.store = Store(self.chunks, widen)
        self.gathered_dtype = self.dtype if widen else stored
        self.finish: Callable[[Array], Any] = np.asarray
        if tensor_dtype is not None:
            self.finish = tensor_maker(tensor_dtype, self.dtype)
        if self.gathered_dtype != self.dtype:
            self.finish = partial(_cast_then, self.dtype, self.finish)

    def __len__(self) -> int:
        return len(self.store)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.chunks[0].shape[1:])

    def encode(self, name: str, value: Any) -> bytes:
        """The bytes of `value` as one item of `store`. Raises if they would mean another value."""
        shown = self.gathered_dtype if self.tensor_dtype is None else self.tensor_dtype
        try:
            with np.errstate(all="ignore"):
                if self.tensor_dtype is None:
                    item = np.array(value).astype(self.gathered_dtype).reshape(())
                    held = item.item()
                else:
                    tensor = loaded_torch().tensor(value, dtype=self.tensor_dtype).reshape(())
                    item, held = memory_of(tensor), tensor.item()
            if isinstance(held, float | complex):  # rounding is fine; overflowing is not
                fits = np.isfinite(held) == np.isfinite(np.array(value, complex))
            else:
                fits = held == value
        except (OverflowError, RuntimeError, TypeError, ValueError):
            fits = False
        if not fits:
            raise ValueError(
                f"{name}={value!r} cannot be held by {shown}. Choose another, or a wider dtype."
            )
        return item.tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (by_reference(self.chunks), self.dtype, self.tensor_dtype)


def _cast_then(dtype: np.dtype[Any], finish: Callable[[Array], Any], rows: Array) -> Any:
    return finish(rows.astype(dtype))


def map_file(path: str | os.PathLike[str]) -> Array:
    """A file's bytes, mapped read-only. Views of the result can be pickled `by_reference`."""
    with open(path, "rb") as file:
        mapping = np.memmap(file, mode="r")
        mapping.identity = _identity(os.fstat(file.fileno()))  # type: ignore[attr-defined]
    return mapping


def by_reference(arrays: Sequence[Array]) -> list[Any]:
    """Stand-ins that unpickle as `arrays`, and carry a path for each that is mapped from a file."""
    files: dict[int, _Recipe | None] = {}
    return [_reference(array, files) for array in arrays]


class _Recipe:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.recipe = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def _reference(array: Array, files: dict[int, _Recipe | None]) -> Any:
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and array.size):
        return array
    if id(root) not in files:
        files[id(root)] = _file_recipe(root)
    if files[id(root)] is None:
        return np.asarray(array)
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _Recipe(np.ndarray, array.shape, array.dtype, files[id(root)], offset, array.strides)


def _file_recipe(root: np.memmap[Any, Any]) -> _Recipe | None:
    """How to map `root`'s file again. None if that file does not, or no longer, hold its data."""
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None
    identity = _identity(os.stat(root.filename))
    if getattr(root, "identity", identity) != identity:
        return None
    return _Recipe(_map_again, os.fspath(root.filename), identity)


def _map_again(path: str, identity: tuple[int, int]) -> Array:
    mapping = map_file(path)
    if mapping.identity != identity:  # type: ignore[attr-defined]
        raise OSError(f"{path} has changed since this dataset was pickled. Open it again.")
    return mapping


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
