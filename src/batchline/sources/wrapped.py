"""The datasets that users already have, seen as sources.

Only exact types are recognised, since a subclass may index in its own way.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from batchline.errors import warn
from batchline.kernels import Indices, Store, lookup
from batchline.sources.base import Source, Work, takes_batches
from batchline.sources.buffer import Buffer
from batchline.sources.dense import Dense, dense_column
from batchline.structure import children, is_text, tensor_converter
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch


class Declined(Exception):
    """A dataset cannot be gathered a batch at a time. The message says why."""


class Stacked(Source):
    """Sources side by side, in the container that collating their rows would give."""

    def __init__(self, columns: dict[Any, Source], container: type) -> None:
        self.columns, self.container = columns, container
        self._takes = [column.take for column in columns.values()]

    def __len__(self) -> int:
        return min(map(len, self.columns.values()))

    def take(self, indices: Indices) -> Any:
        fields = []
        for take in self._takes:
            field = take(indices)
            if type(field) is list and self.container is list and is_text(field):
                field = tuple(field)  # as torch leaves the strings of a tuple
            fields.append(field)
        if self.container is list:
            return fields
        return (
            tuple(fields)
            if self.container is tuple
            else dict(zip(self.columns, fields, strict=True))
        )

    def _work(self) -> Work:
        return max(column._work() for column in self.columns.values())


class Picked(Source):
    """A `Subset`. Its indices are read in place, so a long list is never converted."""

    def __init__(self, source: Source, indices: Any) -> None:
        self.source, self.indices = source, indices

    def __len__(self) -> int:
        return len(self.indices)

    def rows(self, indices: Indices) -> Indices:
        chosen = self.indices
        if type(chosen) is list:
            return lookup(chosen, indices)
        return Store([chosen.numpy() if is_tensor(chosen) else chosen]).take(indices)

    def take(self, indices: Indices) -> Any:
        return self.source.take(self.rows(indices))

    def _work(self) -> Work:
        return self.source._work()


class Wrapped:
    """One epoch's way to gather a dataset, through any nesting of torch's dataset classes.

    Args:
        dataset: What to wrap. Raises `Declined` if some part of it needs Python for each row.
        tensors: Whether batches should be as torch's collation would make them.
        other: Makes a source of any other dataset, or raises `Declined`.

    Attributes:
        work: What `take` involves.
        has_sources: Whether the user's own sources take part. Their batches are not what
            collating their rows would give, so a failed `take` cannot be redone row by row.
    """

    def __init__(self, dataset: Any, tensors: bool, other: Callable[[Any], Source]) -> None:
        self._tensors, self._other = tensors, other
        self._relied_on: list[tuple[Any, str, Any]] = []
        self.has_sources = False
        source = self._wrap(dataset)
        self._take, self.work = source.take, source._work()
        self._convert = tensor_converter() if self.has_sources and tensors else None

    def take(self, indices: Indices) -> Any:
        for owner, name, value in self._relied_on:
            if getattr(owner, name) is not value:
                raise Declined(f"{type(owner).__name__}.{name} was replaced during the epoch")
        if self._convert:
            return self._convert(self._take(indices))
        return self._take(indices)

    def _wrap(self, dataset: Any) -> Source:
        if takes_batches(dataset):
            self.has_sources = True
            return dataset  # type: ignore[no-any-return]
        if type(dataset) in (np.ndarray, np.memmap) or is_tensor(dataset):
            return self._array(dataset)
        match torch_class(dataset):
            case "TensorDataset":
                tensors = self._read(dataset, "tensors")
                if type(tensors) is not tuple or not tensors:
                    raise Declined("TensorDataset.tensors is not a tuple of tensors")
                return self._stacked(tensors)
            case "StackDataset":
                return self._stacked(self._read(dataset, "datasets"))
            case "Subset":
                source = self._wrap(self._read(dataset, "dataset"))
                return Picked(source, _subset_indices(self._read(dataset, "indices")))
            case "ConcatDataset":
                from batchline.sources.joined import join

                parts = [self._wrap(part) for part in self._read(dataset, "datasets")]
                if np.cumsum([*map(len, parts)]).tolist() != dataset.cumulative_sizes:
                    raise Declined("a part of the ConcatDataset has changed its length")
                return join(parts)
        return self._other(dataset)

    def _read(self, owner: Any, name: str) -> Any:
        self._relied_on.append((owner, name, getattr(owner, name)))
        return getattr(owner, name)

    def _stacked(self, parts: Any) -> Source:
        if isinstance(parts, dict):
            return Stacked({name: self._wrap(part) for name, part in parts.items()}, dict)
        return Stacked(dict(enumerate(map(self._wrap, parts))), list if self._tensors else tuple)

    def _array(self, data: Any) -> Source:
        if is_tensor(data):
            if not is_plain_tensor(data):
                raise Declined("a tensor is sparse, needs a gradient, or is of a subclass")
            contiguous = data.is_contiguous()
        elif data.dtype.kind not in "biufc" or not data.dtype.isnative:
            raise Declined(f"an array has dtype {data.dtype}")
        else:
            contiguous = data.flags.c_contiguous
        if data.ndim == 0 or (data.ndim > 4 and not contiguous):
            raise Declined("an array has no axes, or a memory format that stacking would keep")
        if self._tensors and not is_tensor(data):
            return _as_tensors(data)
        return dense_column(data)


def _as_tensors(array: np.ndarray[Any, Any]) -> Source:
    if any(stride < 0 for stride in array.strides[1:]) or (array.ndim, array.dtype) == (1, "u8"):
        raise Declined("torch's collation refuses this array's rows")
    try:
        dtype = loaded_torch().from_numpy(np.empty(0, array.dtype)).dtype
    except TypeError:
        raise Declined(f"torch has no dtype for {array.dtype}") from None
    return Dense(Buffer([array], tensor_dtype=dtype))


def _subset_indices(indices: Any) -> Any:
    if type(indices) in (range, tuple):
        indices = np.array(indices) if type(indices) is tuple else _as_array(indices)
    if type(indices) is list and not (indices and type(indices[0]) not in (int, np.int64)):
        return indices
    if type(indices) is np.ndarray or (is_plain_tensor(indices) and indices.is_cpu):
        array = np.asarray(indices)
        if array.ndim == 1 and array.dtype.kind in "iu":
            return indices
    raise Declined("a Subset's indices are not plain integers")


def _as_array(indices: range) -> Indices:
    return np.arange(indices.start, indices.stop, indices.step)


def torch_class(dataset: object) -> str | None:
    """The name of `dataset`'s class, if that is exactly one of torch's."""
    kind, module = type(dataset), sys.modules.get("torch.utils.data")
    if getattr(module, kind.__name__, None) is not kind or "__getitems__" in vars(dataset):
        return None
    return str(kind.__name__)


def check_sources(dataset: Any, **settings: Any) -> int:
    """Run `_check_loader` on each source under torch's dataset classes. Returns their overlap."""
    if isinstance(dataset, Source):
        dataset._check_loader(**settings)
        return dataset._overlap()
    match torch_class(dataset):
        case "Subset":
            rows = dataset.indices
            settings["sequential"] &= type(rows) is range and rows == range(len(rows))
            overlap = check_sources(dataset.dataset, **settings)
            if overlap and len(rows) < len(dataset.dataset) and (np.diff(rows[:256]) < 0).any():
                warn(
                    "This is a random part of windows that overlap, as random_split makes, so it "
                    f"leaks into the other parts. Use split(shuffle=False, gap={overlap})."
                )
            return overlap
        case "StackDataset" | "ConcatDataset":
            parts = children(dataset.datasets) or ()
            return max((check_sources(part, **settings) for part in parts), default=0)
    return 0


def fetches_batches(dataset: Any) -> bool:
    """Whether `dataset` has a `__getitems__` that does more than loop over `__getitem__`."""
    match torch_class(dataset):
        case "Subset":
            return fetches_batches(dataset.dataset)
        case "StackDataset":
            return any(map(fetches_batches, children(dataset.datasets) or ()))
    method = getattr(dataset, "__getitems__", None)
    return bool(method) and not getattr(method, "__module__", "").startswith("batchline.")
