"""The contract of a source, and views of one."""

import operator
from abc import ABC, abstractmethod
from collections import UserList
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from batchline.blocks import Blocks
from batchline.errors import warn
from batchline.introspection import attributes_of, is_unpatched
from batchline.kernels import Array, Gather, Indices, Store, checked_rows
from batchline.order import Order
from batchline.sources.splits import split_rows
from batchline.structure import Padded, children, is_text, rebuild
from batchline.tensors import is_tensor, loaded_torch


class Work(IntEnum):
    """What fetching a batch involves, which decides where it may run and what must be seeded."""

    GATHER = 0
    """Copying, with no randomness and no side effects. Needs no workers and no seeding."""
    DECODE = 1
    """Our own code: it releases the GIL, and takes its randomness from `batchline.seeding`."""
    USER = 2
    """Anything else."""


class Source(ABC):
    """A dataset that fetches a whole batch in one call.

    Subclasses define `__len__` and `take`. A source is also an ordinary map-style dataset, whose
    `source[i]` is one unpadded row.

    Examples:
        >>> class Squares(Source):
        ...     def __len__(self):
        ...         return 10
        ...
        ...     def take(self, indices):
        ...         return {"x": indices, "y": indices**2}
        >>> int(Squares()[3]["y"])
        9
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("_work", "_gather"):  # a subclass may do anything, whatever its parent did
            if name not in vars(cls):
                setattr(cls, name, getattr(Source, name))

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def take(self, indices: Indices) -> Any:
        """The batch of these rows: arrays, `Padded` or lists of strings, in dicts and tuples.

        The loader passes a flat int64 array, and hands the result on as the caller's own: return
        fresh memory, not a view of the dataset.
        """

    def select(self, indices: Any) -> "Source":
        """A view of some rows, given by their numbers, a slice or a boolean mask."""
        return View(self, selected_rows(indices, len(self)))

    def split(
        self,
        fractions: Sequence[float],
        *,
        shuffle: bool = True,
        seed: int = 0,
        stratify: Any = None,
        groups: Any = None,
        gap: int = 0,
    ) -> list[Any]:
        """Views that share no row, one for each fraction.

        Args:
            fractions: Shares that add up to 1, or numbers of rows that add up to all of them.
            shuffle: False cuts the rows into consecutive parts, as a time series needs.
            seed: The same seed gives the same split, in every release.
            stratify: A label for each row, or a column's name. Each part gets its share of every
                label.
            groups: A label for each row, or a column's name. A group's rows stay in one part, so
                the sizes are approximate.
            gap: Rows left out between consecutive parts. Needs `shuffle=False`.
        """
        stratify, groups = (self[by] if isinstance(by, str) else by for by in (stratify, groups))
        parts = split_rows(len(self), fractions, shuffle, seed, stratify, groups, gap)
        if shuffle and groups is None and (overlap := self._overlap()):
            warn(
                "These windows overlap, so a shuffled split leaks the same steps into every part. "
                f"Use split(shuffle=False, gap={overlap})."
            )
        return [self.select(rows) for rows in parts]

    def __getitem__(self, index: Any) -> Any:
        return _first_row(self.take(checked_rows([operator.index(index)], len(self))))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        return (Rows if _takes_any_rows(loaded_torch()) else _ListedRows)(self, indices)

    def _work(self) -> Work:
        return Work.USER

    def _gather(self, tensors: bool) -> Gather | None:
        """The kernel's way to do all of `take`, and to make `tensors` if asked, if it has one."""
        return None

    def _overlap(self) -> int:
        """How many of the following rows share data with a row."""
        return 0

    def _row_settings(self) -> list[str]:
        """How it cuts its data into rows. A state from the middle of an epoch must match."""
        return []

    def _own_order(self, shuffle: bool) -> Order | None:
        """The order for a seeded loader that has no sampler, if not the usual one."""
        return None

    def _blocks(self) -> Blocks | None:
        """How its rows lie in blocks, if they are fetched a block at a time."""
        return None

    def _freeze(self) -> None:  # noqa: B027
        """If it stands for another dataset, stop following what is assigned to that."""

    def _check_loader(self, *, rows_per_step: int | None, sequential: bool, skipping: bool) -> None:  # noqa: B027
        """Raise if a loader with these settings would make wrong batches of this source.

        Args:
            rows_per_step: `batch_size * world_size`, or None without a `batch_size`.
            sequential: Whether rows come in their own order: no shuffle and no sampler.
            skipping: Whether `on_error="skip"`.
        """


def gather_of(source: Source, tensors: bool) -> Gather | None:
    patched = "take" in attributes_of(source) or not is_unpatched(type(source), "take")
    return None if patched else source._gather(tensors)


def grouped(columns: Mapping[Any, Source], kind: type, tensors: bool) -> Gather | None:
    parts = [part for column in columns.values() if (part := gather_of(column, tensors))]
    return Gather.group(parts, kind, list(columns)) if len(parts) == len(columns) else None


def of_rows(gather: Gather | None, rows: Indices | None) -> Gather | None:
    return gather if gather is None or rows is None else gather.after(Store([rows]).take)


def own_order(dataset: object, shuffle: bool) -> Order | None:
    return dataset._own_order(shuffle) if isinstance(dataset, Source) else None


def takes_batches(dataset: object) -> bool:
    """Whether `dataset` is a source whose `take` no later `__getitem__` has overtaken."""
    if not isinstance(dataset, Source):
        return False
    if isinstance(dataset, View) and not takes_batches(dataset._source):
        return False
    for kind in type(dataset).__mro__:
        if "take" in vars(kind):
            return True
        if "__getitem__" in vars(kind):
            break
    return False


class Rows(UserList[Any]):
    """What a stock torch loader gets from a source: a list of rows that is read only if needed.

    `batchline.torch.collate` takes the batch from the source in one call instead.
    """

    def __init__(self, source: Any, indices: Sequence[int] | None = None) -> None:
        self.source, self.indices = source, indices
        if indices is None:  # UserList makes its slices and copies this way
            super().__init__(source)

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data = [self.source[index] for index in self.indices]  # type: ignore[union-attr]
        return self.data

    @property
    def unread(self) -> bool:
        return "data" not in vars(self)

    def __copy__(self) -> Any:
        return list(self)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets `torch.stack` and its kin, which want a real list, take these rows."""

        def as_list(value: Any) -> Any:
            return value.data if isinstance(value, Rows) else value

        options = {name: as_list(value) for name, value in (kwargs or {}).items()}
        return function(*map(as_list, args), **options)


class _ListedRows(Rows, list[Any]):
    """`Rows` for a torch that looks for `__torch_function__` only in the items of a real list."""

    class _Item:
        __torch_function__ = vars(Rows)["__torch_function__"]

    def __init__(self, source: Any, indices: Sequence[int] | None = None) -> None:
        super().__init__(source, indices)
        list.extend(self, [self._Item()] * len(self if indices is None else indices))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


@cache
def _takes_any_rows(torch: Any) -> bool:
    try:
        return torch is None or torch.stack(Rows([torch.empty(0, device="cpu")])) is not None
    except TypeError:
        return False


class Column(Source):
    """A source with one value a row, which also converts to an array or a list."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        batch = self.take(np.arange(len(self), dtype=np.int64))
        # NumPy's own string type would drop trailing NULs, and give each row the longest's size.
        return np.asarray(batch, object if dtype is None and is_text(batch) else dtype)

    def tolist(self) -> list[Any]:
        """Every row, as Python values."""
        batch = self.take(np.arange(len(self), dtype=np.int64))
        return batch if isinstance(batch, list) else batch.tolist()

    def select(self, indices: Any) -> "Column":
        return ColumnView(self, selected_rows(indices, len(self)))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self[index] for index in indices]


class View(Source):
    """Some rows of another source."""

    def __init__(self, source: Source, rows: Indices) -> None:
        self._source, self._rows = source, rows
        self._lookup = Store([rows]).take

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Indices) -> Any:
        return self._source.take(self._lookup(indices))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):  # a column, if the source has columns
            return self._source[index].select(self._rows)
        return self._source[int(self._lookup([operator.index(index)])[0])]

    @property
    def lengths(self) -> Indices:
        """The lengths of these rows, if the source has `lengths`."""
        return self._source.lengths[self._rows]  # type: ignore[attr-defined,no-any-return]

    def _work(self) -> Work:
        return self._source._work()

    def _gather(self, tensors: bool) -> Gather | None:
        return of_rows(gather_of(self._source, tensors), self._rows)

    def _overlap(self) -> int:
        return self._source._overlap()

    def _row_settings(self) -> list[str]:
        return self._source._row_settings()

    def _check_loader(self, **settings: Any) -> None:
        self._source._check_loader(**{**settings, "sequential": False})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._rows)


class ColumnView(View, Column):
    """Some rows of a column."""

    _work, _gather = View._work, View._gather


def reads_like(source: Source, kind: type[Source]) -> bool:
    """Whether `source`'s class leaves the reading of rows to `kind`, one of its bases."""
    return type(source).take is kind.take and type(source).__getitem__ is kind.__getitem__


def selected_rows(selection: Any, size: int) -> Indices:
    """Row numbers, a slice or a boolean mask, as a new array of row numbers."""
    if isinstance(selection, slice):
        selection = range(size)[selection]
    if isinstance(selection, range):
        selection = np.arange(selection.start, selection.stop, selection.step)
    rows = np.array(selection.numpy(force=True) if is_tensor(selection) else selection)
    if rows.dtype != bool:
        return checked_rows(rows, size)
    if rows.shape != (size,):
        raise ValueError(f"a mask needs one entry for each of the {size} rows, not {rows.shape}")
    return np.flatnonzero(rows)


def _first_row(batch: Any) -> Any:
    if isinstance(batch, Padded):
        return batch.values[0][batch.mask[0]]
    items = children(batch)
    if items is None or (type(batch) is list and len(batch) == 1 and not _is_batch(batch[0])):
        return batch[0]
    return rebuild(batch, [_first_row(item) for item in items])


def _is_batch(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or children(value) is not None
