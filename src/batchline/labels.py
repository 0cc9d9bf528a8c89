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
    if not (isinstance(labels, list | tuple) and labels and isinstance(labels[0], str | bytes)):
        labels = np.asarray(labels)
        if labels.ndim != 1:
            raise ValueError(f"{name} needs one label for each row, not shape {labels.shape}")
        if labels.dtype.kind not in "OUS":
            return _by_first_appearance(name, labels)
        labels = labels.tolist()
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))


def _by_first_appearance(name: str, labels: np.ndarray[Any, Any]) -> Indices:
    size = len(labels)
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise ValueError(
            f"{name} is NaN at row {np.isnan(labels).argmax()}: give every row a label"
        )
    if not (size and labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < 2 * size):
        labels = np.unique(labels, return_inverse=True)[1]
    first_rows = np.full(int(labels.max(initial=0)) + 1, size)
    np.minimum.at(first_rows, labels, np.arange(size))
    codes = np.empty(len(first_rows), np.int64)
    codes[np.argsort(first_rows, kind="stable")] = np.arange(len(codes))
    return codes[labels]
