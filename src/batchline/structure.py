"""The shape of a batch: nested containers, with arrays or `Padded` triples at the leaves."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchline.tensors import is_tensor, loaded_torch

Kinds: TypeAlias = type | tuple[type, ...]


class Padded(NamedTuple):
    """A batch of sequences, padded to the longest of them.

    Attributes:
        values: Shape (batch, time, features...).
        lengths: int64, shape (batch,).
        mask: bool, shape (batch, time). True where a step is real. It comes from the lengths, so
            data that equals the pad value stays real.
    """

    values: Any
    lengths: Any
    mask: Any

    @property
    def padding_mask(self) -> Any:
        """True where a step is padding, as torch's attention layers want it."""
        return ~self.mask

    def to(self, device: Any, *, non_blocking: bool = False) -> "Padded":
        """Tensors on `device`. The lengths stay on the CPU, where torch's RNN helpers need them."""
        if not is_tensor(self.values):
            raise TypeError("Padded.to needs tensors: use batchline.torch.DataLoader to get them")
        values = self.values.to(device, non_blocking=non_blocking)
        mask = self.mask.to(values.device, non_blocking=non_blocking)
        return Padded(values, self.lengths, mask)


def rebuild(container: Any, items: list[Any]) -> Any:
    """A container of the same type as `container`, holding `items` in place of its values."""
    kind = type(container)
    if kind is list:
        return items
    if kind is dict:
        return dict(zip(container, items, strict=True))
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return kind(*items)
    if isinstance(container, Mapping):
        pairs = dict(zip(container, items, strict=True))
        if not isinstance(container, MutableMapping):
            return pairs
        clone = copy.copy(container)
        clone.update(pairs)
        return clone
    if isinstance(container, tuple | list):
        return kind(items)
    clone = copy.copy(container)
    for field, item in zip(dataclasses.fields(container), items, strict=True):
        object.__setattr__(clone, field.name, item)
    return clone


def children(value: Any) -> list[Any] | None:
    """What a mapping, tuple, list or dataclass holds. None for anything else."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def keyed_children(value: Any) -> dict[Any, Any] | None:
    """`children`, by key or else by position."""
    if isinstance(value, Mapping):
        return dict(value)
    return None if (items := children(value)) is None else dict(enumerate(items))


def map_leaves(function: Callable[[Any], Any], value: Any, whole: Kinds = ()) -> Any:
    """`value` with `function` applied to each leaf. A batch of text is one, as is a `whole`."""
    items = None if isinstance(value, whole) or is_text(value) else children(value)
    if items is None:
        return function(value)
    return rebuild(value, [map_leaves(function, item, whole) for item in items])


def leaves(value: Any, whole: Kinds = ()) -> Iterator[Any]:
    """Each leaf of `value`, in order. Instances of `whole` count as leaves."""
    items = None if isinstance(value, whole) else children(value)
    if items is None:
        yield value
    else:
        for item in items:
            yield from leaves(item, whole)


def to_tensors(batch: Any) -> Any:
    """`batch` with its arrays turned into tensors that share their memory.

    Times become int64 counts of their unit, and arrays of text or objects become lists.
    """
    return tensor_converter()(batch)


@cache
def tensor_converter() -> Callable[[Any], Any]:
    """`to_tensors`, with torch looked up once. Converting can cost a small batch half its time."""
    from_numpy, tensor, array, new = (
        loaded_torch().from_numpy,
        loaded_torch().Tensor,
        np.ndarray,
        tuple.__new__,
    )

    def convert(batch: Any) -> Any:
        kind = type(batch)
        if kind is array:
            try:
                return from_numpy(batch)
            except (TypeError, ValueError):
                return _unusual_to_tensor(batch)
        if kind is tensor:
            return batch
        if kind is Padded:
            values, lengths, mask = batch
            if type(lengths) is type(mask) is array:
                return new(Padded, (convert(values), from_numpy(lengths), from_numpy(mask)))
            return new(Padded, (convert(values), convert(lengths), convert(mask)))
        if kind is dict:
            return {name: convert(item) for name, item in batch.items()}
        if kind is tuple:
            return tuple([convert(item) for item in batch])
        return map_leaves(convert_leaf, batch)

    def convert_leaf(leaf: Any) -> Any:
        return convert(leaf) if type(leaf) is array else leaf

    return convert


def _unusual_to_tensor(array: Any) -> Any:
    torch = loaded_torch()
    if array.dtype.kind in "OUST":
        return array.tolist()
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.kind in "mM":
        array = array.view(np.int64)
    dtype = getattr(torch, array.dtype.name, None)  # also finds JAX's bfloat16 and float8
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"torch has no dtype for {array.dtype}: convert that array with .astype()")
    if array.dtype.isbuiltin == 2:  # defined outside NumPy, so unknown to from_numpy
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def is_text(batch: Any) -> bool:
    """Whether `batch` is a batch of strings, and not a list of columns."""
    if type(batch) is not list or not batch:
        return False
    first = batch[0] if batch[0] is not None else next((x for x in batch if x is not None), "")
    return isinstance(first, str | bytes)
