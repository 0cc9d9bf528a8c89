"""Dividing row numbers into parts, for `Source.split`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Array, Indices
from batchline.labels import label_codes
from batchline.seeding import derive_key, permutation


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
    if stratify is not None and groups is not None:
        raise ValueError("give stratify or groups, not both")
    sizes = _part_sizes(size, fractions)
    key = derive_key(whole_number("seed", seed, minimum=0), "split")
    if groups is not None:
        part_of = _by_group(_codes("groups", groups, size), sizes, key if shuffle else None)
    else:
        order = permutation(size, key) if shuffle else np.arange(size)
        part_of = np.empty(size, np.int64)
        if stratify is None:
            part_of[order] = np.repeat(np.arange(len(sizes)), sizes)
        else:
            labels = _codes("stratify", stratify, size)
            order = order[np.argsort(labels[order], kind="stable")]
            part_of[order] = _interleaved(sizes) if shuffle else _in_turn(labels[order], sizes)
    parts = [np.flatnonzero(part_of == part) for part in range(len(sizes))]
    parts[1:] = [rows[gap:] for rows in parts[1:]]
    for number, rows in enumerate(parts):
        if size and fractions[number] and not len(rows):
            raise ValueError(
                f"part {number} of the split would be empty: there are too few rows or groups "
                f"for {list(fractions)}{f' with gap={gap}' if gap else ''}"
            )
    return parts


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


def _codes(name: str, labels: Any, size: int) -> Indices:
    codes = label_codes(name, labels)
    if len(codes) != size:
        raise ValueError(f"{name} has {len(codes):,} entries, but there are {size:,} rows")
    return codes


def _interleaved(sizes: Indices) -> Array:
    """Part numbers, spread so evenly that any run of them holds each part's share."""
    places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    return np.repeat(np.arange(len(sizes)), sizes)[np.argsort(places, kind="stable")]


def _in_turn(sorted_labels: Indices, sizes: Indices) -> Array:
    """As `_interleaved`, but each label's earlier rows go to the earlier parts."""
    parts = _interleaved(sizes)
    return parts[np.lexsort((parts, sorted_labels))]


def _by_group(groups: Indices, sizes: Indices, key: int | None) -> Array:
    counts = np.bincount(groups)
    order = np.arange(len(counts)) if key is None else permutation(len(counts), key)
    middles = np.cumsum(counts[order]) - counts[order] / 2
    part_of = np.empty(len(counts), np.int64)
    part_of[order] = np.searchsorted(np.cumsum(sizes), middles)
    return part_of[groups]
