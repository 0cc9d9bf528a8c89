"""The contract of a source, and views of one."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from batchline.blocks import Blocks, selected
from batchline.errors import warn
from batchline.introspection import attributes_of, is_unpatched
from batchline.kernels import Array, Gather, Indices, Store, checked_rows
from batchline.sources.arraylike import ArrayLike
from batchline.sources.layout import Holds, Layout, Path, Taken
from batchline.sources.rows import lazy_rows
from batchline.sources.splits import fold_rows, split_rows
from batchline.tensors import has_axes, is_tensor


class Work(IntEnum):
    """What fetching a batch involves, which decides where it may run and what must be seeded."""

    GATHER = 0
    """Copying, with no randomness and no side effects. Needs no workers and no seeding."""
    DECODE = 1
    """Our own code: it releases the GIL, and takes its randomness from `batchline.seeding`."""
    USER = 2
    """Anything else."""


class _Indices:
    """Unlike a property, it gives way to a subclass that assigns `indices` of its own."""

    def __get__(self, source: "Source | None", owner: type) -> Any:
        if source is None:
            return self
        return np.arange(len(source)) if (rows := source._origin()) is None else rows.copy()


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

    indices = _Indices()
    """Its rows' numbers in the source that `select`, `split`, `folds` or `filter` began with."""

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
        """The batch of these rows: arrays, `Padded` or lists, in dicts and tuples.

        A list has one item for each row, of any kind.

        The loader passes a flat int64 array, and hands the result on as the caller's own: return
        fresh memory, not a view of the dataset.
        """

    def select(self, indices: Any) -> "Source":
        """A view of some rows, given by their numbers, a slice or a boolean mask."""
        return View(self, selected_rows(indices, len(self)))

    def map(
        self,
        function: Callable[[Any], Any],
        *,
        rows: bool = False,
        ragged: Mapping[Any, Any] | None = None,
    ) -> "Source":
        """A source whose batches are what `function` makes of this one's, each time they are read.

        To compute them only once, `write` the result to a file.

        Args:
            function: Takes a batch as `take` gives it, and returns the whole new batch, with the
                same rows in the same order. Its values become columns as in `Table`, except that
                a list of sequences of numbers always batches as `Padded`.
            rows: Call `function` with one unpadded row at a time. Lists and arrays of numbers that
                it returns are padded, unless the source has a stacked column of that name.
            ragged: By column, a dict of `Ragged`'s options, or False to stack it without padding.
                By default a column is padded as the source's column of that name is.

        Examples:
            >>> from batchline import Table
            >>> table = Table({"text": ["abc", "d"]})
            >>> codes = table.map(lambda row: {"ids": list(row["text"].encode())}, rows=True)
            >>> codes.take([0, 1])["ids"].values.tolist()
            [[97, 98, 99], [100, 0, 0]]
        """
        from batchline.sources.computed import Mapped

        return Mapped(self, function, rows, ragged)

    def filter(self, predicate: Callable[[Any], Any], *, rows: bool = False) -> Any:
        """A view of the rows that `predicate` accepts. Every row is read now, once.

        Args:
            predicate: Takes a batch, and returns a boolean for each of its rows.
            rows: Call `predicate` with one unpadded row at a time.
        """
        from batchline.sources.computed import accepted

        return self.select(accepted(self, predicate, rows))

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
                the sizes, and the shares of labels, are approximate.
            gap: Rows left out between consecutive parts. Needs `shuffle=False`.
        """
        stratify, groups = (self[by] if isinstance(by, str) else by for by in (stratify, groups))
        parts = split_rows(len(self), fractions, shuffle, seed, stratify, groups, gap)
        if shuffle and groups is None:
            _warn_of_overlap(self)
        elif groups is None and stratify is None and _has_many_series(self):
            warn(
                "These windows come series after series, so this split is by series, not by time. "
                "Use windows.split_by_time(fractions), or say groups=windows.series."
            )
        return [self.select(rows) for rows in parts]

    def folds(
        self, k: int, *, seed: int = 0, stratify: Any = None, groups: Any = None
    ) -> list[tuple[Any, Any]]:
        """`k` pairs of views, (train, valid), for cross-validation. Each row is valid in one.

        `seed`, `stratify` and `groups` are those of `split`.
        """
        stratify, groups = (self[by] if isinstance(by, str) else by for by in (stratify, groups))
        fold_of = fold_rows(len(self), k, seed, stratify, groups)
        if groups is None:
            _warn_of_overlap(self)
        return [(self.select(fold_of != fold), self.select(fold_of == fold)) for fold in range(k)]

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and (several := self._several(index)) is not None:
            return several
        return Taken(self, checked_rows([operator.index(index)], len(self))).rows()[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        return lazy_rows(self, indices)

    def _several(self, index: Any) -> Any:
        """`self[index]`, if that is more than a row. Else None."""
        return self.select(index) if is_mask(index) else None

    def _layout(self, path: Path) -> Layout:
        """What the list or the `Padded` at `path` in its batches is."""
        return None

    def _origin(self) -> Indices | None:
        """`indices`, if it is a view."""
        return None

    def _work(self) -> Work:
        return Work.USER

    def _gather(self, tensors: bool) -> Gather | None:
        """The kernel's way to do all of `take`, and to make `tensors` if asked, if it has one."""
        return None

    def _overlap(self) -> int:
        """How many of the following rows share data with a row."""
        return 0

    def _series_numbers(self) -> Indices | None:
        """Which series each row is from, if its rows are windows."""
        return None

    def _row_settings(self) -> list[str]:
        """How it cuts its data into rows. A state from the middle of an epoch must match."""
        return []

    def _stored_blocks(self) -> Blocks | None:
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


def _warn_of_overlap(source: Source) -> None:
    if overlap := source._overlap():
        remedy = f"split(shuffle=False, gap={overlap})"
        if _has_many_series(source):
            remedy = "windows.split_by_time(fractions), or groups=windows.series"
        warn(
            "These windows overlap, so a shuffled split leaks the same steps into every part. "
            f"Use {remedy}."
        )


def _has_many_series(source: Source) -> bool:
    numbers = source._series_numbers()
    return numbers is not None and bool((numbers != numbers[:1]).any())


def gather_of(source: Source, tensors: bool) -> Gather | None:
    patched = "take" in attributes_of(source) or not is_unpatched(type(source), "take")
    return None if patched else source._gather(tensors)


def grouped(columns: Mapping[Any, Source], kind: type, tensors: bool) -> Gather | None:
    parts = [part for column in columns.values() if (part := gather_of(column, tensors))]
    return Gather.group(parts, kind, list(columns)) if len(parts) == len(columns) else None


def of_rows(gather: Gather | None, rows: Indices | None) -> Gather | None:
    return gather if gather is None or rows is None else gather.after(Store([rows]).take)


def blocks_in(source: Source) -> Blocks | None:
    """Its blocks, unless it is of a subclass that has another length than its columns."""
    blocks = source._stored_blocks()
    return blocks if blocks and blocks.counts.sum() == len(source) else None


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


def batch_source(source: Source) -> Source:
    """`source`, for something that will read it through `take` alone."""
    if not takes_batches(source):
        raise TypeError(f"{type(source).__name__} overrides __getitem__ but not take")
    return source


class Column(Source, ArrayLike):
    """A source with one value a row, which acts as its NumPy array."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        batch = self.take(np.arange(len(self), dtype=np.int64))
        # NumPy's own string type would drop trailing NULs, and give each row the longest's size.
        return np.asarray(np.fromiter(batch, object) if isinstance(batch, list) else batch, dtype)

    def tolist(self) -> list[Any]:
        """Every row, as Python values."""
        batch = self.take(np.arange(len(self), dtype=np.int64))
        return batch if isinstance(batch, list) else batch.tolist()

    def select(self, indices: Any) -> "Column":
        return ColumnView(self, selected_rows(indices, len(self)))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self[index] for index in indices]

    def _several(self, index: Any) -> Array | None:
        if is_mask(index) or isinstance(index, slice | list | Column) or has_axes(index):
            return np.asarray(self.select(index))
        return np.asarray(self)[index] if isinstance(index, tuple) else None

    def __repr__(self) -> str:
        return f"<column of {len(self):,} rows>"

    def _layout(self, path: Path) -> Layout:
        return Holds.ROWS


class View(Source):
    """Some rows of another source."""

    _is_original = False  # set where the user has never seen the source under it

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
        if type(index) is not int and (several := self._several(index)) is not None:
            return several
        return self._source[int(self._lookup([operator.index(index)])[0])]

    @property
    def lengths(self) -> Indices:
        """The lengths of these rows, if the source has `lengths`."""
        return self._source.lengths[self._rows]  # type: ignore[attr-defined,no-any-return]

    def _work(self) -> Work:
        return self._source._work()

    def _gather(self, tensors: bool) -> Gather | None:
        return of_rows(gather_of(self._source, tensors), self._rows)

    def _layout(self, path: Path) -> Layout:
        return self._source._layout(path)

    def _origin(self) -> Indices | None:
        if self._is_original:
            return None
        return self._rows if (rows := self._source._origin()) is None else rows[self._rows]

    def _stored_blocks(self) -> Blocks | None:
        return selected(self._source._stored_blocks(), self._rows)

    def _overlap(self) -> int:
        return self._source._overlap()

    def _series_numbers(self) -> Indices | None:
        return None if (numbers := self._source._series_numbers()) is None else numbers[self._rows]

    def _row_settings(self) -> list[str]:
        return self._source._row_settings()

    def _check_loader(self, **settings: Any) -> None:
        self._source._check_loader(**{**settings, "sequential": False})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._rows), {"_is_original": self._is_original}


class ColumnView(View, Column):
    """Some rows of a column."""

    _work, _gather = View._work, View._gather


def narrowed(source: Any, rows: Indices) -> Any:
    """A view of a source that is its own kind of view, as `Table` and `Ragged` are.

    Their `_rows` say where the rows are stored, and their `_indices` what the user calls them.
    """
    view = copy.copy(source)
    view._rows = source._stored_rows(rows)
    if source._indices is source._rows:
        view._indices = view._rows
    else:
        view._indices = rows if source._indices is None else source._indices[rows]
    return view


def as_original(view: Any) -> Any:
    """A new view, with its `indices` made to count from 0."""
    if isinstance(view, View):
        view._is_original = True
    else:
        view._indices = None
    return view


def not_comparable(source: Source, other: object) -> Any:
    """An `__eq__` for what can be a table's column, but is not one value a row."""
    if isinstance(other, int | float | str | np.generic):
        raise TypeError(
            f"{source!r} cannot be compared with {other!r}, as only a column that stores one "
            "value a row can. Use filter(..., rows=True)."
        )
    return NotImplemented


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


def is_mask(index: Any) -> bool:
    """Whether `index` is a boolean for each row. A single one is a comparison gone wrong."""
    if isinstance(index, bool | np.bool_):
        raise TypeError(
            f"rows are chosen by a mask with an entry for each, not by a single {index}"
        )
    if isinstance(index, list):
        return bool(index) and isinstance(index[0], bool | np.bool_)
    if isinstance(index, Column):
        return is_mask(index.take(np.arange(min(len(index), 1))))
    return has_axes(index) and str(index.dtype).endswith(("bool", "boolean"))
