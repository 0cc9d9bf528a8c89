"""Columns whose rows all have one shape."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from batchline.kernels import Array, Gather, Indices, Store, checked_rows
from batchline.sources.base import Column, Work
from batchline.sources.buffer import Buffer
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch

# Asking torch whether a tensor is as it was takes a tenth of a small batch's time. Its layout also
# lies in these bytes of its C++ object, after the reference counts, and comparing them is free.
_HEADER, _MOST_AXES_INLINE = (16, 176), 5


class Dense(Column):
    """Rows gathered by the kernel. Batches are tensors if the buffer was made of tensors.

    Given the `tensor` that the buffer was made of, it keeps up with `tensor.data = ...`, `t_()`
    and their kin.
    """

    def __init__(self, buffer: Buffer, tensor: Any = None) -> None:
        self._buffer, self._tensor = buffer, tensor
        self._take, self._finish = buffer.store.take, buffer.finish
        self._as_it_was = None if tensor is None else tensor.detach()
        self._quick = self._guarded(buffer.finish).take

    @property
    def buffer(self) -> Buffer:
        if self._has_moved():
            self._rebind()
        return self._buffer

    def __len__(self) -> int:
        return len(self.buffer)

    def take(self, indices: Indices) -> Any:
        if (batch := self._quick(indices)) is not None:
            return batch
        if self._has_moved():
            self._rebind()
        return self._finish(self._take(indices))

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and (several := self._several(index)) is not None:
            return several
        buffer = self.buffer
        return buffer.finish(buffer.store.take([operator.index(index)]))[0]

    def _gather(self, tensors: bool) -> Gather | None:
        finish = self.buffer.finisher(tensors)
        return finish and self._guarded(finish)

    def _guarded(self, finish: Callable[[Array], Any]) -> Gather:
        gather, tensor = Gather.dense(self._buffer.store, finish), self._tensor
        if tensor is None:
            return gather
        if tensor.ndim <= _MOST_AXES_INLINE and _header_shows_layout():
            return gather.while_unwritten(tensor, "_cdata", *_HEADER)
        gather = gather.while_same(tensor, "dtype", tensor.dtype)
        return gather.while_equal(partial(tensor.is_set_to, self._as_it_was), True)

    def _has_moved(self) -> bool:
        """Whether the tensor has other memory than the buffer, or another layout in it."""
        tensor, before = self._tensor, self._as_it_was
        return before is not None and not (
            tensor.dtype is before.dtype and tensor.is_cpu and tensor.is_set_to(before)
        )

    def _rebind(self) -> None:
        if len(self._tensor) != len(self._buffer):
            raise ValueError(
                f"a tensor of {len(self._buffer):,} rows now has {len(self._tensor):,}. "
                "Build the dataset again."
            )
        Dense.__init__(self, Buffer([self._tensor]), self._tensor)

    def _work(self) -> Work:
        return Work.GATHER

    def __reduce__(self) -> tuple[Any, ...]:
        return Dense, (self.buffer,)


class TensorColumn(Column):
    """A tensor that only torch can index: on a GPU, sparse, or part of an autograd graph."""

    def __init__(self, tensor: Any) -> None:
        if tensor.is_nested:
            raise TypeError("a nested tensor has rows of varying length: use Ragged(it.unbind())")
        torch = loaded_torch()
        indexable = tensor.layout in (torch.strided, torch.sparse_coo)
        self.tensor = tensor if indexable else tensor.to_sparse_coo()

    def __len__(self) -> int:
        return int(self.tensor.shape[0])

    def take(self, indices: Indices) -> Any:
        rows = checked_rows(indices, len(self))  # a GPU would answer a bad index by aborting
        return self.tensor.index_select(0, loaded_torch().tensor(rows, device=self.tensor.device))

    def _work(self) -> Work:
        return Work.GATHER


@cache
def _header_shows_layout() -> bool:
    """Tries each way of changing a tensor in place, on this version of torch."""
    torch = loaded_torch()
    changes: list[Callable[[Any], Any]] = [
        *(operator.methodcaller("narrow", axis, 0, 1) for axis in range(_MOST_AXES_INLINE)),
        lambda x: x.transpose(-1, -2),
        lambda x: x.as_strided(x.shape, x.stride(), 1),
        lambda x: x.view(torch.int32),
        lambda x: x.clone(),
    ]
    for change in changes:
        tensor = torch.zeros(33, dtype=torch.float32, device="cpu")[:32].view([2] * 5).detach()
        watching = Gather.dense(Store([np.zeros(1)]), None).while_unwritten(
            tensor, "_cdata", *_HEADER
        )
        tensor.data = change(tensor.data)
        if watching.take([0]) is not None:
            return False
    return True


def dense_column(data: Any) -> Column:
    """A column over an array or a tensor, which is not copied."""
    if not is_tensor(data):
        return Dense(Buffer([data]))
    if is_plain_tensor(data) and data.is_cpu:
        return Dense(Buffer([data]), data)
    return TensorColumn(data)
