"""The datasets that users already have, seen as sources.

Only exact types are recognised, since a subclass may index in its own way.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from batchline.errors import warn
from batchline.introspection import is_unpatched
from batchline.kernels import Gather, Indices
from batchline.sources.base import Source, View, gather_of, takes_batches
from batchline.sources.buffer import Buffer
from batchline.sources.collate import collate_arrays
from batchline.sources.composed import Declined as Declined
from batchline.sources.composed import Picked, Sampled, Stacked
from batchline.sources.computed import Mapped
from batchline.sources.dense import Dense, dense_column
from batchline.sources.joined import Merged, join
from batchline.sources.mix import Mix
from batchline.structure import children, tensor_converter
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch

_READING = ("__getitem__", "__getitems__", "__len__")


class Wrapped:
    """One epoch's way to gather a dataset, through any nesting of torch's dataset classes.

    Args:
        dataset: What to wrap. Raises `Declined` if some part of it needs Python for each row.
        tensors: Whether batches should be as torch's collation would make them.
        other: Makes a source of any other dataset, or raises `Declined`.

    Attributes:
        work: What `take` involves.
        gather: The kernel's quicker way to do the same, if it has one.
        has_sources: Whether the user's own sources take part. Their batches are not what
            collating their rows would give, so a failed `take` cannot be redone row by row.
    """

    def __init__(self, dataset: Any, tensors: bool, other: Callable[[Any], Source]) -> None:
        self._tensors, self._other = tensors, other
        self._relied_on: list[tuple[Any, str, Any]] = []
        self._others: list[Source] = []
        self.has_sources = False
        source = self._wrap(dataset)
        self._take, self.work = source.take, source._work()
        self._convert = tensor_converter() if self.has_sources and tensors else None
        self._unguarded = gather = gather_of(source, self._convert is not None)
        for guard in self._relied_on if gather else ():
            gather = gather and gather.while_same(*guard)
        self.gather: Gather | None = gather

    def take(self, indices: Indices) -> Any:
        for owner, name, value in self._relied_on:
            if getattr(owner, name) is not value:
                kind = owner if isinstance(owner, type) else type(owner)
                raise Declined(f"{kind.__name__}.{name} was replaced during the epoch")
        if self._convert:
            return self._convert(self._take(indices))
        return self._take(indices)

    @property
    def summaries(self) -> tuple[str, ...]:
        """The libraries' slow calls that `take` makes once for a whole batch."""
        found = (getattr(source, "summaries", ()) for source in self._others)
        return tuple(dict.fromkeys(chain.from_iterable(found)))

    def freeze(self) -> None:
        """Go on with the objects that the dataset holds now, even if it is given others."""
        self._relied_on, self.gather = [], self._unguarded
        for source in self._others:
            source._freeze()

    def _wrap(self, dataset: Any) -> Source:
        if takes_batches(dataset):
            self.has_sources = True
            return dataset  # type: ignore[no-any-return]
        if type(dataset) in (np.ndarray, np.memmap) or is_tensor(dataset):
            return self._array(dataset)
        if name := _unpatched_class(dataset):
            self._read(type(dataset), "__getitem__")
        match name:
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
                parts = [self._wrap(part) for part in self._read(dataset, "datasets")]
                if np.cumsum([*map(len, parts)]).tolist() != dataset.cumulative_sizes:
                    raise Declined("a part of the ConcatDataset has changed its length")
                return join(parts, singly=True)
        self._others.append(self._other(dataset))
        return self._others[-1]

    def _read(self, owner: Any, name: str) -> Any:
        self._relied_on.append((owner, name, getattr(owner, name)))
        return getattr(owner, name)

    def _stacked(self, parts: Any) -> Source:
        named = parts if isinstance(parts, dict) else dict(enumerate(parts))
        has_sources = any(takes_batches(x) for part in named.values() for x in parts_of(part))
        wrap = self._wrap_or_sample if has_sources else self._wrap
        container = dict if named is parts else list if self._tensors else tuple
        return Stacked({name: wrap(part) for name, part in named.items()}, container)

    def _wrap_or_sample(self, dataset: Any) -> Source:
        """A source keeps its padding and its lists, whatever dataset stands beside it."""
        try:
            return self._wrap(dataset)
        except Declined:
            if any(map(takes_batches, parts_of(dataset))):
                raise
        collate = loaded_torch().utils.data.default_collate if self._tensors else collate_arrays
        return Sampled(dataset, collate)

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
    return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)


def torch_class(dataset: object) -> str | None:
    """The name of `dataset`'s class, if that is exactly one of torch's."""
    kind, module = type(dataset), sys.modules.get("torch.utils.data")
    if getattr(module, kind.__name__, None) is not kind or "__getitems__" in vars(dataset):
        return None
    return str(kind.__name__)


def _unpatched_class(dataset: object) -> str | None:
    """The same, if it also reads its rows as torch wrote it."""
    name = torch_class(dataset)
    return name if name and is_unpatched(type(dataset), *_READING) else None


def parts_of(dataset: Any) -> Iterator[Any]:
    """`dataset`, and all that lies under it through torch's dataset classes and our wrappers."""
    yield dataset
    if isinstance(dataset, Mix):
        for source in dataset.sources.values():
            yield from parts_of(source)
    if isinstance(dataset, Mapped | View | Merged):
        for part in dataset._parts if isinstance(dataset, Merged) else [dataset._source]:
            yield from parts_of(part)
        return
    match torch_class(dataset):
        case "Subset":
            yield from parts_of(dataset.dataset)
        case "StackDataset" | "ConcatDataset" | "ChainDataset":
            for part in children(dataset.datasets) or ():
                yield from parts_of(part)


def settings_of(parts: list[Any]) -> tuple[str, ...]:
    """The settings that decide what the rows of the sources among `parts` are."""
    sources = (part for part in parts if isinstance(part, Source))
    return tuple(dict.fromkeys(text for source in sources for text in source._row_settings()))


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
                    f"leaks into the other parts. Use windows.split_by_time(fractions), or for one "
                    f"series split(shuffle=False, gap={overlap})."
                )
            return overlap
        case "StackDataset" | "ConcatDataset":
            parts = children(dataset.datasets) or ()
            return max((check_sources(part, **settings) for part in parts), default=0)
    return 0


def fetches_batches(dataset: Any) -> bool:
    """Whether `dataset` has a `__getitems__` that does more than loop over `__getitem__`."""
    match _unpatched_class(dataset):
        case "Subset":
            return fetches_batches(dataset.dataset)
        case "StackDataset":
            return any(map(fetches_batches, children(dataset.datasets) or ()))
    method = getattr(dataset, "__getitems__", None)
    return bool(method) and not getattr(method, "__module__", "").startswith("batchline.")
