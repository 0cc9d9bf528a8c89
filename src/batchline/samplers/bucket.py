"""Batches of rows of similar length."""

from typing import Any

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Indices
from batchline.samplers.arrays import digest, number_for_each_row, offsets_of, ranges
from batchline.samplers.base import Batches, PlannedSampler
from batchline.seeding import derive_key, permutation


class BucketSampler(PlannedSampler):
    """Batches rows of similar length together, so that little of a batch is padding.

    Rows fall into classes whose lengths differ by under 5%. Each epoch shuffles every class, cuts
    the rows into batches at fixed points, and shuffles the batches. Every row comes exactly once.

    Args:
        lengths: The length of each row, such as `Ragged.lengths`.
        max_tokens: The most that a batch's rows times its longest row may come to.
        max_batch_size: The most rows in a batch. Give this, `max_tokens`, or both.
        shuffle: False gives the same batches in every epoch, from the longest class down.
        seed: By default the loader's seed, else one drawn once.

    Examples:
        >>> list(BucketSampler([2, 9, 3, 8, 2], max_tokens=18, shuffle=False))
        [[1, 3], [2, 0, 4]]

    Pass it as `batch_sampler=`. Batches vary in size, so it has no `batch_size`.
    """

    def __init__(
        self,
        lengths: Any,
        *,
        max_tokens: int | None = None,
        max_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        if max_tokens is None and max_batch_size is None:
            raise ValueError("BucketSampler needs max_tokens, max_batch_size or both")
        if max_tokens is not None:
            max_tokens = whole_number("max_tokens", max_tokens)
        if max_batch_size is not None:
            max_batch_size = whole_number("max_batch_size", max_batch_size)
        lengths = _checked_lengths(lengths, max_tokens)
        super().__init__(len(lengths), seed)
        self.max_tokens, self.max_batch_size = max_tokens, max_batch_size
        self.shuffle = bool(shuffle)
        self._digest = digest(lengths)
        self._classes = _length_classes(lengths)
        self._sizes = self._batch_sizes(lengths)

    def __len__(self) -> int:
        return len(self._sizes)

    def _batch_sizes(self, lengths: Indices) -> Indices:
        """Sizes that keep within the limits whichever of a class's rows end up in which batch."""
        sizes: list[int] = []
        cut, end = 0, 0  # the rows batched so far, and those in the classes seen so far
        for rows in self._classes:
            end += len(rows)
            size = self.max_batch_size or len(lengths)
            if self.max_tokens is not None:
                size = min(size, self.max_tokens // max(int(lengths[rows].max()), 1))
            count = max(-((cut - end) // size), 0)  # the last may reach into shorter classes
            sizes += [size] * count
            cut += size * count
        if sizes:
            sizes[-1] -= cut - end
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
        }


def _checked_lengths(given: Any, max_tokens: int | None) -> Indices:
    numbers = number_for_each_row("lengths", given)
    with np.errstate(invalid="ignore"):
        lengths = numbers.astype(np.int64, copy=False)
    if (wrong := (lengths != numbers) | (lengths < 0)).any():
        row = wrong.argmax()
        raise ValueError(f"lengths must be whole numbers from 0, but row {row} has {numbers[row]}")
    if max_tokens is not None and (over := np.count_nonzero(lengths > max_tokens)):
        row = lengths.argmax()
        others = f" (so are {over - 1:,} more)" if over > 1 else ""
        raise ValueError(
            f"row {row} has length {lengths[row]:,}, which is over max_tokens={max_tokens}{others}."
            " Raise max_tokens, or shorten the rows with Ragged(max_length=...)."
        )
    return lengths


def _length_classes(lengths: Indices) -> list[Indices]:
    """The rows of each class that has any, from the longest class down."""
    longest = int(lengths.max(initial=0))
    floors = [0]
    while (floor := floors[-1] + floors[-1] // 20 + 1) <= longest:
        floors.append(floor)
    if longest < len(lengths):  # a table is several times faster than a search for each row
        classes = np.searchsorted(floors, np.arange(longest + 1), "right").astype(np.uint16)[
            lengths
        ]
    else:
        classes = np.searchsorted(floors, lengths, "right").astype(np.uint16)
    members = np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes)))
    return [rows for rows in reversed(members) if len(rows)]
