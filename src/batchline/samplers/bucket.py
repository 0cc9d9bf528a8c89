"""Batches of rows of similar length."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Array, Indices
from batchline.samplers.arrays import digest, number_for_each_row, offsets_of, ranges
from batchline.samplers.base import Batches, PlannedSampler
from batchline.seeding import derive_key, permutation

_TICKS = 1 << 16  # lengths with fractions are classed in so many parts of the longest


class BucketSampler(PlannedSampler):
    """Batches rows of similar length together, so that little of a batch is padding.

    Rows fall into classes whose lengths differ by under 5%. Each epoch shuffles every class, cuts
    the rows into batches at fixed points, and shuffles the batches. Every row comes exactly once.

    Args:
        lengths: The length of each row, such as `Ragged.lengths`, or its seconds. Or a tuple of
            several such, as (source, target): rows are classed by the first, then by the next.
        max_tokens: The most that a batch's rows times its longest row may come to. It holds for
            each of several lengths.
        max_seconds: The same, for lengths in seconds. Of several lengths it holds for the first
            alone, and leaves the others to `max_tokens`.
        max_batch_size: The most rows in a batch. Give at least one of the three limits.
        shuffle: False gives the same batches in every epoch, from the longest class down.
        seed: By default the loader's seed, else one drawn once.

    Examples:
        >>> list(BucketSampler([2, 9, 3, 8, 2], max_tokens=18, shuffle=False))
        [[1, 3], [2, 0, 4]]
        >>> list(BucketSampler([1.5, 9.25, 2.0], max_seconds=10, shuffle=False))
        [[1], [2, 0]]

    Pass it as `batch_sampler=`. Batches vary in size, so it has no `batch_size`.
    """

    max_seconds: float | None = None  # in pickles of the first release

    def __init__(
        self,
        lengths: Any,
        *,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        max_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        if max_tokens is None and max_seconds is None and max_batch_size is None:
            raise ValueError(
                "BucketSampler needs max_tokens, max_batch_size or both. For lengths in seconds "
                "there is max_seconds."
            )
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens)
        if max_seconds is not None:
            max_seconds = _checked_seconds(max_seconds)
        if max_batch_size is not None:
            max_batch_size = whole_number("max_batch_size", max_batch_size)
        measures = _measures(lengths, max_tokens, max_seconds)
        super().__init__(len(measures[0].lengths), seed)
        self.max_tokens, self.max_seconds = max_tokens, max_seconds
        self.max_batch_size, self.shuffle = max_batch_size, bool(shuffle)
        self._digest = " ".join(digest(measure.lengths) for measure in measures)
        self._classes = _length_classes([measure.lengths for measure in measures])
        self._sizes = self._batch_sizes(measures)

    def __len__(self) -> int:
        return len(self._sizes)

    def _batch_sizes(self, measures: "list[_Measure]") -> Indices:
        """Sizes that keep within the limits whichever of a class's rows end up in which batch."""
        sizes: list[int] = []
        room = 0  # how large the last batch may grow, by reaching into further classes
        for rows in self._classes:
            size = min(self.max_batch_size or self._size, *(x.most_rows(rows) for x in measures))
            room, left = min(room, size), len(rows)
            if sizes and room > sizes[-1]:
                joining = min(room - sizes[-1], left)
                sizes[-1], left = sizes[-1] + joining, left - joining
            if left:
                sizes += [size] * ((left - 1) // size) + [(left - 1) % size + 1]
                room = size
        return np.array(sizes, np.int64)

    def _plan(self, key: int) -> Batches:
        classes = self._classes
        if self.shuffle:
            classes = [
                rows[permutation(len(rows), derive_key(key, "class", number))]
                for number, rows in enumerate(classes)
            ]
        rows, offsets = np.concatenate([np.empty(0, np.int64), *classes]), offsets_of(self._sizes)
        if not self.shuffle:
            return Batches(rows, offsets)
        order = permutation(len(self), derive_key(key, "batches"))
        sizes = self._sizes[order]
        return Batches(rows[ranges(offsets[order], sizes)], offsets_of(sizes))

    def _settings(self) -> dict[str, Any]:
        return {
            "lengths": self._digest,
            "max_tokens": self.max_tokens,
            "max_batch_size": self.max_batch_size,
            "shuffle": self.shuffle,
        } | ({"max_seconds": self.max_seconds} if self.max_seconds else {})


class _Measure(NamedTuple):
    """One length for each row, and the most that a batch may hold of it."""

    lengths: Array
    limit: float | None

    def most_rows(self, rows: Indices) -> int:
        """How many rows like the longest of these fit in a batch."""
        if self.limit is None:
            return len(self.lengths)
        fitting = self.limit // (self.lengths[rows].max().item() or 1)
        return max(int(min(fitting, len(self.lengths))), 1)


def _checked_seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"max_seconds must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"max_seconds must be above 0 and finite, not {value}")
    return float(value)


def _measures(given: Any, max_tokens: int | None, max_seconds: float | None) -> list[_Measure]:
    are_several = isinstance(given, tuple) and bool(given) and np.ndim(given[0]) > 0
    named = {f"lengths[{n}]": x for n, x in enumerate(given)} if are_several else {"lengths": given}
    if max_tokens and max_seconds and len(named) == 1:
        raise ValueError(
            "max_seconds and max_tokens would limit the same lengths. Give one, or pass the "
            "lengths as (seconds, tokens)."
        )
    measures: list[_Measure] = []
    for name, values in named.items():
        lengths = _checked_lengths(name, values)
        if measures and len(lengths) != len(measures[0].lengths):
            raise ValueError(
                f"{name} has {len(lengths):,} entries, but lengths[0] has "
                f"{len(measures[0].lengths):,}. Each needs one for every row."
            )
        in_seconds = max_seconds is not None and not measures
        measures.append(_Measure(lengths, max_seconds if in_seconds else max_tokens))
        _check_fit(measures[-1], f" in {name}" if are_several else "", in_seconds)
    return measures


def _checked_lengths(name: str, given: Any) -> Array:
    """As int64 if they are all whole, whatever their dtype. Else as float64."""
    numbers = number_for_each_row(name, given)
    with np.errstate(invalid="ignore"):
        whole = numbers.astype(np.int64, copy=False)
    if (wrong := ~((numbers >= 0) & (numbers < 2.0**63))).any():
        row = wrong.argmax()
        raise ValueError(f"{name} must be finite numbers from 0, but row {row} has {numbers[row]}")
    return whole if (whole == numbers).all() else numbers.astype(np.float64)


def _check_fit(measure: _Measure, where: str, in_seconds: bool) -> None:
    lengths, limit = measure
    if limit is not None and (over := np.count_nonzero(lengths > limit)):
        row, option = lengths.argmax(), "max_seconds" if in_seconds else "max_tokens"
        others = f" (so are {over - 1:,} more)" if over > 1 else ""
        cut = "" if in_seconds else ", shorten the rows with Ragged(max_length=...)"
        raise ValueError(
            f"row {row} has length {lengths[row]:,}{where}, which is over {option}={limit}{others}."
            f" Raise {option}{cut}, or leave such rows out with select."
        )


def _length_classes(several: list[Array]) -> list[Indices]:
    """The rows of each class that has any, from the longest class down."""
    classes, *rest = map(_class_numbers, several)
    for inner in rest:
        # Down and up in turn, so that a batch which spans two outer classes has like rows.
        outer, count = np.unique(classes, return_inverse=True)[1], int(inner.max(initial=0)) + 1
        turns = (outer.max(initial=0) - outer) % 2
        classes = outer * count + np.where(turns, count - 1 - inner, inner)
    sizes = np.bincount(classes)
    members = np.split(np.argsort(classes, kind="stable"), np.cumsum(sizes[sizes > 0]))
    return members[-2::-1]


def _class_numbers(lengths: Array) -> Array:
    """They rise with the lengths, and are equal only where those differ by under 5%."""
    if lengths.dtype.kind == "f":
        lengths = np.ceil(lengths / lengths.max() * _TICKS).astype(np.int64)
    longest = int(lengths.max(initial=0))
    floors = [0]
    while (floor := floors[-1] + floors[-1] // 20 + 1) <= longest:
        floors.append(floor)
    if longest < len(lengths):  # a table is several times faster than a search for each row
        return np.searchsorted(floors, np.arange(longest + 1), "right").astype(np.uint16)[lengths]
    return np.searchsorted(floors, lengths, "right").astype(np.uint16)
