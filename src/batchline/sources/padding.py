"""Padding a list of rows into one batch, along any of their axes."""

import math
from typing import Any

import numpy as np

from batchline.kernels import Indices
from batchline.sources.buffer import Buffer, encode_item
from batchline.sources.flattening import as_steps, concatenate, offsets_of
from batchline.sources.ragged import Ragged
from batchline.structure import Padded
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch


def pad_rows(rows: list[Any], pad_value: Any, pad_to_multiple_of: int, axis: int) -> Padded:
    """`rows` as one batch. Tensors keep their device and their place in an autograd graph."""
    if axis:
        count = max(map(_axes_of, rows))
        if not -count <= axis < count:
            raise ValueError(
                f"axis={axis} is not among the axes of rows that have {count}. Use axis=-1 for "
                "the last, or give a dict of axes by field."
            )
        if axis % count:
            return _pad_along(rows, pad_value, pad_to_multiple_of, axis % count)
    offsets = offsets_of(rows)
    return _pad_steps(concatenate(rows, offsets), offsets, pad_value, pad_to_multiple_of)


def _pad_along(rows: list[Any], pad_value: Any, multiple: int, axis: int) -> Padded:
    """A row of shape (80, time) is padded as 80 sequences, so nothing has to be transposed."""
    rows = [row if is_tensor(row) else as_steps(row, number) for number, row in enumerate(rows)]
    shapes = [tuple(row.shape) for row in rows]
    first = max(shapes, key=len)
    before, after = first[:axis], first[axis + 1 :]
    for number, shape in enumerate(shapes):
        if (len(shape), shape[:axis], shape[axis + 1 :]) != (len(first), before, after):
            raise ValueError(
                f"row {number} has shape {shape}, but row {shapes.index(first)} has {first}. "
                f"Only axis {axis} may vary."
            )
    if not (each := math.prod(before)):
        raise ValueError(f"rows of shape {first} hold nothing to pad along axis {axis}")
    lengths = [shape[axis] for shape in shapes]
    flat = [row.reshape(each * length, *after) for row, length in zip(rows, lengths, strict=True)]
    offsets = np.append(0, np.repeat(lengths, each).cumsum())
    batch = _pad_steps(concatenate(flat, offsets[::each]), offsets, pad_value, multiple)
    values = batch.values.reshape(len(rows), *before, batch.mask.shape[1], *after)
    firsts = np.arange(len(rows)) * each
    return Padded(values, batch.lengths[firsts], batch.mask[firsts])


def _pad_steps(steps: Any, offsets: Indices, pad_value: Any, multiple: int) -> Padded:
    def padded(items: Any, fill: Any) -> Padded:
        ragged = Ragged._from_chunks(Buffer([items]), [offsets], fill, pad_to_multiple_of=multiple)
        return ragged.take(np.arange(len(ragged)))

    if not is_tensor(steps) or (is_plain_tensor(steps) and steps.is_cpu):
        return padded(steps, pad_value)
    torch = loaded_torch()
    encode_item("pad_value", pad_value, steps.dtype)
    # Pad the steps' numbers instead, with the number of one more step that holds the pad value.
    batch = padded(torch.arange(len(steps), device="cpu"), len(steps)).to(steps.device)
    steps = torch.cat([steps, steps.new_full((1, *steps.shape[1:]), pad_value)])
    return batch._replace(values=steps[batch.values])


def _axes_of(row: Any) -> int:
    if isinstance(row, list | tuple):
        return 1 + (_axes_of(row[0]) if row else 0)
    return int(np.ndim(row))
