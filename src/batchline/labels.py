"""Numbering labels of any kind."""

from typing import Any

import numpy as np

from batchline.kernels import Indices
from batchline.tensors import is_tensor


def label_codes(name: str, labels: Any) -> Indices:
    """A number from 0 for each distinct label, in order of first appearance.

    That order depends only on which rows share a label, and not on what the labels are called.
    """
    if is_tensor(labels):
        labels = labels.numpy(force=True)
    if not _needs_hashing(labels):
        labels = np.asarray(labels)
        if labels.ndim != 1:
            raise ValueError(f"{name} needs one label for each row, not shape {labels.shape}")
        if labels.dtype.kind not in "OUST":
            return _by_first_appearance(name, labels)
        labels = labels.tolist()
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    for label in numbers:
        if isinstance(label, float) and label != label:
            raise _missing(name, labels.index(label))
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))


def _needs_hashing(labels: Any) -> bool:
    """Whether NumPy might merge distinct labels: 1 with "1", or ints too long for a float."""
    if not isinstance(labels, list | tuple):
        return False
    kinds = set(map(type, labels))
    if kinds == {int}:
        return bool(max(labels) >= 2**63)
    return kinds == {int, float} or any(issubclass(kind, str | bytes) for kind in kinds)


def _missing(name: str, row: int) -> ValueError:
    return ValueError(f"{name} is NaN at row {row}: give every row a label")


def _by_first_appearance(name: str, labels: np.ndarray[Any, Any]) -> Indices:
    size = len(labels)
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise _missing(name, int(np.isnan(labels).argmax()))
    if not (size and labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < 2 * size):
        labels = np.unique(labels, return_inverse=True)[1]
    first_rows = np.full(int(labels.max(initial=0)) + 1, size)
    np.minimum.at(first_rows, labels, np.arange(size))
    codes = np.empty(len(first_rows), np.int64)
    codes[np.argsort(first_rows, kind="stable")] = np.arange(len(codes))
    return codes.take(labels.astype(np.intp, copy=False))
