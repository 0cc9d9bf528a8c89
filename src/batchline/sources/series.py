"""What `Lanes`, `Windows` and `Packed` share: long series of steps, read where they lie."""

import os
from typing import Any

import numpy as np

from batchline.kernels import Array, Indices, Store
from batchline.sources.base import Column, Source
from batchline.sources.buffer import Buffer
from batchline.sources.dense import Dense
from batchline.sources.ragged import Ragged
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch

IGNORED = -100
"""A target that torch's cross-entropy leaves out."""


def steps_of(name: str, series: Any) -> Buffer:
    """The steps of an array, a tensor, a list or a column, or all that a `Ragged` has stored."""
    if isinstance(series, Ragged):
        return series._values
    if isinstance(series, Dense):
        return series.buffer
    if isinstance(series, str | bytes | os.PathLike):
        raise TypeError(
            f"{name} must be an array, not {type(series).__name__}. Map a file of ids with "
            "np.memmap(path, np.uint16, 'r'); turn words into ids with a Vocabulary."
        )
    if isinstance(series, Source) and not isinstance(series, Column):
        raise TypeError(f"{name} must be an array or one column, not a {type(series).__name__}")
    if is_tensor(series):
        if not (is_plain_tensor(series) and series.is_cpu):
            raise TypeError(f"{name} must be a dense CPU tensor: call .detach().cpu() on it")
    else:
        series = _as_array(name, series)
    if series.ndim == 0:
        raise TypeError(f"{name} must be a sequence of steps, not a single value")
    return Buffer([series])


def _as_array(name: str, series: Any) -> Array:
    if isinstance(series, np.ma.MaskedArray):
        raise TypeError(f"{name} would lose its mask: call .filled() on it")
    try:
        array: Array = np.asanyarray(series)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length: wrap them in Ragged") from None
    if array.dtype.kind in "OUSTV":
        raise TypeError(
            f"{name} must hold numbers, not {array.dtype}. Leave out columns of text, or turn "
            "words into ids with a Vocabulary."
        )
    return array


def holds_ids(steps: Buffer) -> bool:
    """Whether each step is one integer."""
    reinterpreted = steps.tensor_dtype is not None and steps.tensor_dtype.is_floating_point
    return steps.dtype.kind in "iu" and not steps.row_shape and not reinterpreted


def as_ids(name: str, steps: Buffer) -> Buffer:
    """The same steps, with a store that delivers int64. Only an odd dtype has to be copied."""
    if len(steps) and not holds_ids(steps):
        raise TypeError(
            f"{name} must hold one integer id a step, not {steps.tensor_dtype or steps.dtype} "
            f"of shape {(len(steps), *steps.row_shape)}"
        )
    ids = delivered_as(steps, np.int64)
    if ids.gathered_dtype == np.int64:
        return ids
    return Buffer([chunk.astype(np.int64) for chunk in ids.chunks], None, ids.tensor_dtype)


def delivered_as(steps: Buffer, dtype: Any) -> Buffer:
    """The same memory, delivered as a NumPy or torch `dtype`."""
    torch = loaded_torch()
    if torch is not None and isinstance(dtype, torch.dtype):
        dtype = torch.empty(0, dtype=dtype).numpy().dtype
    if steps.tensor_dtype is None:
        return Buffer(steps.chunks, dtype)
    if torch.from_numpy(np.empty(0, steps.dtype)).dtype != steps.tensor_dtype:
        raise TypeError(f"a tensor of {steps.tensor_dtype} must be converted first, with .to()")
    like = torch.from_numpy(np.empty(0, dtype))
    return Buffer(steps.chunks, dtype, like.dtype)


def fill_spans(
    ids: Store, starts: Indices, sizes: Indices, places: Indices, shape: tuple[int, int], fill: int
) -> Indices:
    """A batch of `shape`, with spans of `ids` at these flat places and `fill` everywhere else."""
    batch = np.full(shape, fill, np.int64)
    ids.copy_spans(starts, sizes, places, batch.reshape(-1))
    return batch
