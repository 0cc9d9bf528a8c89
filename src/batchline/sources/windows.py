"""Sliding windows over a series, which is never unfolded in memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from batchline.errors import warn, whole_number
from batchline.kernels import Array, Indices, checked_rows
from batchline.labels import label_codes
from batchline.sources.base import Source, View, Work, selected_rows
from batchline.sources.buffer import Buffer
from batchline.sources.ragged import Ragged
from batchline.sources.series import delivered_as, holds_ids, steps_of


class Windows(Source):
    """Every run of `length` steps in a series, batched as (batch, length, features...).

    With a `horizon` or `targets`, a batch is the pair `(past, future)`.

    Args:
        series: An array, tensor or column with time first. It is not copied, and may be mapped. A
            `Ragged` holds many series, and no window crosses from one to the next.
        length: Steps in a window.
        horizon: How many of the steps that follow a window make up its future.
        targets: What the future is taken from: features of `series` (a number, a slice or a list
            of distinct numbers), or another series with the same steps. With no horizon, it is
            taken over the window's own steps, as for tagging or next-token prediction.
        groups: A label for each step, such as the shop column of a long table. Steps with one
            label are one series, and no window crosses a change of label.
        stride: Steps from the start of one window to the start of the next.
        dtype: The dtype in which `series` is delivered. By default its own, except that a flat
            series of integers is taken for ids and becomes int64.

    Examples:
        >>> windows = Windows(range(10), 3, horizon=2, stride=2)
        >>> past, future = windows.take([0, 2])
        >>> len(windows), past.tolist(), future.tolist()
        (3, [[0, 1, 2], [4, 5, 6]], [[3, 4], [7, 8]])

    Only whole windows are made. Neighbours overlap, so divide them with `split_by_time`: a shuffled
    split leaks, and warns.
    """

    _labels: Indices | None = None  # under `groups`, the series that each run of steps belongs to

    def __init__(
        self,
        series: Any,
        length: int,
        *,
        horizon: int = 0,
        targets: Any = None,
        groups: Any = None,
        stride: int = 1,
        dtype: Any = None,
    ) -> None:
        self.length = whole_number("length", length)
        self.horizon = whole_number("horizon", horizon, minimum=0)
        self.stride = whole_number("stride", stride)
        steps, starts, sizes = _runs("series", series, dtype)
        self._sizes, firsts = sizes, np.zeros(1, np.int64)
        if groups is not None:
            firsts, self._sizes, self._labels = _label_runs(groups, series, sizes)
        counts = self._count_windows(self._sizes)
        self._size = int(counts.sum())
        self._past = _Slider(steps, starts + firsts, counts, self.stride, self.length)
        self._future: _Slider | None = None
        features = _named_features(targets, steps, int(sizes.sum()))
        if targets is not None and features is None:
            steps, starts, target_sizes = _runs("targets", targets, None)
            _check_aligned(sizes, target_sizes)
        if self.horizon or targets is not None:
            shift, size = (self.length, self.horizon) if self.horizon else (0, self.length)
            self._future = _Slider(
                steps, starts + firsts + shift, counts, self.stride, size, features
            )

    def _count_windows(self, sizes: Indices) -> Indices:
        span = self.length + self.horizon
        counts = np.maximum((sizes - span) // self.stride + 1, 0)
        grouped = self._labels is not None
        if not counts.any():
            check = (
                "the rows are sorted by group, then by time"
                if grouped
                else "time is the first axis"
            )
            raise ValueError(
                f"a window needs {span:,} steps (length + horizon), but the "
                f"{'longest ' if len(sizes) > 1 else ''}series has {sizes.max(initial=0):,}. "
                f"Shorten the window, and check that {check}."
            )
        if short := np.count_nonzero((counts == 0) & (sizes > 0)):
            remedy = f"To leave them out quietly, pass series.select(series.lengths >= {span})."
            if grouped:
                remedy = "A series ends wherever the label changes: sort by group, then by time."
            warn(
                f"{short:,} of {len(sizes):,} series have fewer than {span:,} steps, and give no "
                f"window. {remedy}"
            )
        return counts

    def __len__(self) -> int:
        return self._size

    @property
    def overlap(self) -> int:
        """How many later windows share a step with a window: the `gap` that a split needs."""
        return (self.length + self.horizon - 1) // self.stride

    @property
    def series(self) -> Indices:
        """Each window's series: its row in a `Ragged`, or its label's place among the distinct
        `groups` in order of first appearance. The parts of a split have this too."""
        return self._for_each_window(self._series_of_runs())

    def split_by_time(self, fractions: Sequence[float], *, share_past: bool = False) -> list[Any]:
        """Views that come one after another in time, in every series, and share no step.

        Args:
            fractions: Shares of each series' steps, which add up to 1. A window that would cross a
                cut is left out.
            share_past: Let a window's past reach back over a cut, as it will when the model is in
                use. No two parts' futures share a step.

        Examples:
            >>> train, valid = Windows(range(10), 2, horizon=1).split_by_time([0.6, 0.4])
            >>> [part.take(np.arange(len(part)))[1].ravel().tolist() for part in (train, valid)]
            [[2, 3, 4, 5], [8, 9]]
        """
        if share_past and not self.horizon:
            raise ValueError("share_past needs a horizon: without one, a window has no past")
        series, span = self.series, self.length + self.horizon
        earlier, totals = _earlier_steps(self._series_of_runs(), self._sizes)
        first_windows = np.append(0, self._past.ends[:-1])
        starts = self._for_each_window(earlier - first_windows * self.stride)
        starts += np.arange(len(self)) * self.stride
        cuts = [np.rint(share * totals).astype(np.int64) for share in _running_shares(fractions)]
        owned_from = starts + self.length if share_past else starts
        parts = [
            np.flatnonzero((owned_from >= begin[series]) & (starts + span <= end[series]))
            for begin, end in pairwise(cuts)
        ]
        for number, (fraction, rows) in enumerate(zip(fractions, parts, strict=True)):
            if fraction:
                self._check_part(number, series[rows], series, share_past)
        return [self.select(rows) for rows in parts]

    def _check_part(self, number: int, found: Indices, series: Indices, share_past: bool) -> None:
        present, every = (np.count_nonzero(np.bincount(numbers)) for numbers in (found, series))
        remedy = "Give it a larger fraction"
        if number and self.horizon and not share_past:
            remedy += ", or pass share_past=True"
        why = f"no window of {self.length + self.horizon:,} steps fits in"
        if not present:
            raise ValueError(
                f"part {number} would be empty: {why} its share of a series. {remedy}."
            )
        if present < every:
            warn(
                f"Part {number} lacks {every - present:,} of {every:,} series: {why} it. {remedy}."
            )

    def _series_of_runs(self) -> Indices:
        return np.arange(len(self._past.ends)) if self._labels is None else self._labels

    def _for_each_window(self, of_runs: Indices) -> Indices:
        return np.repeat(of_runs.astype(np.int64), np.diff(self._past.ends, prepend=0))

    def select(self, indices: Any) -> Source:
        return _SomeWindows(self, selected_rows(indices, len(self)))

    def take(self, indices: Indices) -> Any:
        if self._future is None:
            return self._past.take(indices)
        return self._past.take(indices), self._future.take(indices)

    def __repr__(self) -> str:
        ahead = f" + {self.horizon}" if self.horizon else ""
        return f"<{type(self).__name__}: {len(self):,} of {self.length}{ahead} steps>"

    def _row_settings(self) -> list[str]:
        return [f"Windows(length={self.length}, horizon={self.horizon}, stride={self.stride})"]

    def _work(self) -> Work:
        return Work.GATHER

    def _overlap(self) -> int:
        return self.overlap

    def _series_numbers(self) -> Indices:
        return self.series


class _SomeWindows(View):
    """A view that knows its windows' `series`."""

    _work, _gather, select = View._work, View._gather, Windows.select

    @property
    def series(self) -> Indices | None:
        return self._series_numbers()


class _Slider:
    """Windows of one length. Series `s` has `counts[s]` of them, the first at `starts[s]`."""

    def __init__(
        self,
        steps: Buffer,
        starts: Indices,
        counts: Indices,
        stride: int,
        length: int,
        features: Array | None = None,
    ) -> None:
        self.steps, self.stride, self.length, self.features = steps, stride, length, features
        self.ends = np.cumsum(counts, dtype=np.int64)
        self.count = int(self.ends[-1])
        self.origins = starts - (self.ends - counts) * stride  # window i starts i strides later
        self.first = int(starts[0]) if len(starts) == 1 else None

    def take(self, indices: Indices) -> Any:
        store = self.steps.store
        if self.first is not None:  # the arithmetic below would cost more than a small batch's copy
            batch = store.slide(indices, self.count, self.first, self.stride, self.length)
        else:
            rows = checked_rows(indices, self.count)
            origins = self.origins[self.ends.searchsorted(rows, "right")]
            batch = store.windows(origins + rows * self.stride, self.length)
        if self.features is not None:
            batch = batch.take(self.features, axis=2)
        return self.steps.finish(batch)


def _runs(name: str, series: Any, dtype: Any) -> tuple[Buffer, Indices, Indices]:
    """The steps of one or many series, with each one's start and size."""
    steps = steps_of(name, series)
    if dtype is not None:
        steps = delivered_as(steps, dtype)
        stored = steps.chunks[0].dtype
        if steps.dtype.kind not in "fc" and not np.can_cast(stored, steps.dtype):
            raise TypeError(f"dtype={steps.dtype} cannot hold every {stored}: use a wider one")
    elif holds_ids(steps) and np.can_cast(steps.dtype, np.int64):
        steps = delivered_as(steps, np.int64)
    if isinstance(series, Ragged):
        return steps, *series._spans(np.arange(len(series)))
    return steps, np.zeros(1, np.int64), np.array([len(steps)], np.int64)


def _label_runs(groups: Any, series: Any, sizes: Indices) -> tuple[Indices, Indices, Indices]:
    """Where each run of equal labels starts, its size, and its label's number."""
    if isinstance(series, Ragged):
        raise TypeError("a Ragged is many series already: give groups= only with one long array")
    if isinstance(groups, str):
        raise TypeError(f"groups takes a label for each step, such as table[{groups!r}]")
    labels = label_codes("groups", groups)
    if len(labels) != sizes[0]:
        raise ValueError(f"groups has {len(labels):,} labels, but series has {sizes[0]:,} steps")
    firsts = np.flatnonzero(np.diff(labels, prepend=-1))
    return firsts, np.diff(firsts, append=len(labels)), labels[firsts]


def _earlier_steps(series: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """For each run, the steps that its series has before it. And each series' steps in all."""
    totals = np.bincount(series, sizes).astype(np.int64)
    order, earlier = np.argsort(series, kind="stable"), np.empty_like(sizes)
    earlier[order] = np.cumsum(sizes[order]) - sizes[order]
    return earlier - (np.cumsum(totals) - totals)[series], totals


def _running_shares(fractions: Sequence[float]) -> Array:
    shares = np.array(fractions, float)
    if not (shares.ndim == 1 and (shares >= 0).all() and np.isclose(shares.sum(), 1)):
        raise ValueError(
            f"fractions must be a list that adds up to 1, such as [0.8, 0.2], not {fractions!r}"
        )
    return np.append(0, np.cumsum(shares) / shares.sum())


def _named_features(targets: Any, series: Buffer, steps: int) -> Array | None:
    """The features that `targets` names, or None if it is something else."""
    if isinstance(targets[0] if isinstance(targets, list) and targets else targets, str):
        raise TypeError(
            f"targets={targets!r:.40}: Windows knows features by number, not by name. Give their "
            "numbers, or the column itself."
        )
    if isinstance(targets, list | tuple | range):
        numbers = 0 < len(targets) != steps and all(_is_number(item) for item in targets)
        if not (numbers and series.row_shape and len(set(targets)) == len(targets)):
            return None
        targets = list(targets)
    elif not (isinstance(targets, slice) or _is_number(targets)):
        return None
    count = series.row_shape[0] if series.row_shape else 0
    try:
        features = np.asarray(np.arange(count)[targets])
        if features.size:
            return features
    except IndexError:
        pass
    raise ValueError(f"targets={targets!r:.40} is not among the {count} features of the series")


def _is_number(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def _check_aligned(sizes: Indices, target_sizes: Indices) -> None:
    if len(sizes) != len(target_sizes):
        raise ValueError(
            f"there are {len(sizes):,} series, but targets has {len(target_sizes):,}. Give both "
            "as arrays, or both as a Ragged with the same lengths."
        )
    if (sizes != target_sizes).any():
        row = int((sizes != target_sizes).argmax())
        raise ValueError(
            f"series{f' {row}' if len(sizes) > 1 else ''} has {sizes[row]:,} steps, but targets "
            f"has {target_sizes[row]:,}. Give one target a step, since Windows does the shifting, "
            "or name features in a plain list of distinct numbers."
        )
