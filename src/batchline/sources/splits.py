"""Dividing row numbers into parts, for `Source.split` and `Source.folds`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from batchline.errors import warn, whole_number
from batchline.kernels import Array, Indices
from batchline.labels import label_codes
from batchline.seeding import derive_key, permutation
from batchline.sources.balancing import balanced, interleaved


def split_rows(
    size: int,
    fractions: Sequence[float],
    shuffle: bool,
    seed: int,
    stratify: Any,
    groups: Any,
    gap: int,
) -> list[Indices]:
    """The rows of each part, in rising order. The arguments are those of `Source.split`."""
    gap = whole_number("gap", gap, minimum=0)
    if gap and (shuffle or stratify is not None or groups is not None):
        raise ValueError("gap separates consecutive parts: use it with shuffle=False alone")
    if stratify is not None and groups is not None and not shuffle:
        raise ValueError("whole groups in their order cannot be stratified: drop shuffle=False")
    sizes = _part_sizes(size, fractions)
    key = derive_key(whole_number("seed", seed, minimum=0), "split")
    labels, groups = _codes("stratify", stratify, size), _codes("groups", groups, size)
    if groups is None:
        part_of = _by_row(labels, sizes, key if shuffle else None)
    else:
        part_of = _by_group(groups, labels, sizes, key if shuffle else None)
    parts = [np.flatnonzero(part_of == part) for part in range(len(sizes))]
    parts[1:] = [rows[gap:] for rows in parts[1:]]
    for number, rows in enumerate(parts):
        if size and fractions[number] and not len(rows):
            raise ValueError(
                f"part {number} of the split would be empty: there are too few rows or groups "
                f"for {list(fractions)}{f' with gap={gap}' if gap else ''}"
            )
    if groups is not None:
        _warn_if_uneven("Part", part_of, sizes, groups)
    return parts


def fold_rows(size: int, k: int, seed: int, stratify: Any, groups: Any) -> Indices:
    """The fold of each row. The arguments are those of `Source.folds`."""
    k = whole_number("k", k, minimum=2)
    key = derive_key(whole_number("seed", seed, minimum=0), "folds")
    labels, groups = _codes("stratify", stratify, size), _codes("groups", groups, size)
    count = size if groups is None else int(groups.max(initial=-1)) + 1
    if count < k:
        unit = "rows" if groups is None else "groups"
        raise ValueError(f"{k} folds need at least {k} {unit}, but there are {count}")
    sizes = size // k + (np.arange(k) < size % k)
    if groups is None:
        return _by_row(labels, sizes, key)
    fold_of: Indices = balanced(groups, labels, np.full(k, 1 / k), permutation(count, key))[groups]
    if count > k:  # else each group is a fold, as was asked
        _warn_if_uneven("Fold", fold_of, sizes, groups)
    return fold_of


def _part_sizes(size: int, fractions: Sequence[float]) -> Indices:
    shares = np.array(fractions, float)
    if shares.ndim == 1 and (shares >= 0).all():
        if all(isinstance(share, Integral) for share in fractions) and shares.sum() == size:
            return shares.astype(np.int64)
        if np.isclose(shares.sum(), 1):
            ends: Indices = np.rint(np.cumsum(shares) / shares.sum() * size).astype(np.int64)
            return np.diff(ends, prepend=0)
    raise ValueError(
        f"fractions must be a list that adds up to 1, such as [0.8, 0.2], or to the {size:,} "
        f"rows, not {fractions!r}"
    )


def _codes(name: str, labels: Any, size: int) -> Indices | None:
    if labels is None:
        return None
    codes = label_codes(name, labels)
    if len(codes) != size:
        raise ValueError(f"{name} has {len(codes):,} entries, but there are {size:,} rows")
    return codes


def _by_row(labels: Indices | None, sizes: Indices, key: int | None) -> Array:
    """Each row's part."""
    size = int(sizes.sum())
    order = np.arange(size) if key is None else permutation(size, key)
    part_of = np.empty(size, np.int64)
    if labels is None:
        part_of[order] = np.repeat(np.arange(len(sizes)), sizes)
    else:
        order = order[np.argsort(labels[order], kind="stable")]
        part_of[order] = _in_turn(labels[order], sizes) if key is None else interleaved(sizes)
    return part_of


def _in_turn(sorted_labels: Indices, sizes: Indices) -> Array:
    """As `interleaved`, but each label's earlier rows go to the earlier parts."""
    parts = interleaved(sizes)
    return parts[np.lexsort((parts, sorted_labels))]


def _by_group(groups: Indices, labels: Indices | None, sizes: Indices, key: int | None) -> Array:
    """Each row's part. The groups are cut where the rows would be, unless a part then gets none.

    A cut that is only uneven is not mended: it has been released, and must keep its rows.
    """
    counts, wanted = np.bincount(groups), np.flatnonzero(sizes)
    order = np.arange(len(counts)) if key is None else permutation(len(counts), key)
    middles = np.cumsum(counts[order]) - counts[order] / 2
    part_of = np.empty(len(counts), np.int64)
    part_of[order] = np.searchsorted(np.cumsum(sizes), middles)
    if 0 < len(wanted) <= len(counts):
        if key is None:
            part_of = wanted[_one_each(np.searchsorted(wanted, part_of), len(wanted))]
        elif labels is not None or not np.isin(wanted, part_of).all():
            part_of = wanted[balanced(groups, labels, sizes[wanted] / len(groups), order)]
    return part_of[groups]


def _one_each(rising: Indices, parts: int) -> Indices:
    """Rising part numbers, with the cuts moved just so far that no part is missing."""
    numbers = np.arange(1, parts)
    spare = np.clip(np.searchsorted(rising, numbers) - numbers, 0, len(rising) - parts)
    return np.searchsorted(np.maximum.accumulate(spare) + numbers, np.arange(len(rising)), "right")


def _warn_if_uneven(noun: str, part_of: Indices, sizes: Indices, groups: Indices) -> None:
    got = np.bincount(part_of, minlength=len(sizes))
    for part in np.flatnonzero((2 * got < sizes) | (got > 2 * sizes))[:1]:
        counts = np.bincount(groups)
        warn(
            f"{noun} {part} has {got[part] / len(groups):.1%} of the rows, not "
            f"{sizes[part] / len(groups):.1%}: the {len(counts):,} groups stay whole, and the "
            f"largest has {counts.max() / len(groups):.1%}. Try another seed, or smaller groups."
        )
