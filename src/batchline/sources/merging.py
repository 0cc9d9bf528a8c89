"""Making one batch of several sources' batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchline.kernels import Indices
from batchline.sources.layout import Path, Taken, seen_padding
from batchline.sources.ragged import Ragged
from batchline.structure import Padded, keyed_children, rebuild
from batchline.tensors import is_tensor, loaded_torch


def merge(pieces: list[Taken], order: Indices) -> Any:
    """The rows of `pieces` in turn, then put in `order`. A single piece is in order already."""
    if len(pieces) == 1:
        return pieces[0].batch
    return _merge(pieces, [piece.batch for piece in pieces], (), order)


def _merge(pieces: list[Taken], values: list[Any], path: Path, order: Indices) -> Any:
    first = values[0]
    are_columns = [piece.is_column(x, path) for piece, x in zip(pieces, values, strict=True)]
    _check_alike([*map(_form, values, are_columns)], path)
    if not are_columns[0]:
        fields = [keyed_children(value) or {} for value in values]
        merged = [_merge(pieces, [x[k] for x in fields], (*path, k), order) for k in fields[0]]
        return rebuild(first, merged)
    if isinstance(first, Padded):
        whole = _end_to_end([value.values[value.mask] for value in values])
        lengths = _end_to_end([value.lengths for value in values])
        return _ragged(whole, lengths, _padding(pieces, values, path)).take(order)
    if isinstance(first, list | tuple):
        items = [item for value in values for item in value]
        return type(first)(items[row] for row in order)
    return _end_to_end(values)[order]


def _end_to_end(arrays: list[Any]) -> Any:
    return loaded_torch().cat(arrays) if is_tensor(arrays[0]) else np.concatenate(arrays)


def unpadded(batch: Padded, options: Mapping[str, Any]) -> Ragged:
    """The rows of `batch`, to be padded with these options of `Ragged`."""
    return _ragged(batch.values[batch.mask], batch.lengths, options)


def _ragged(steps: Any, lengths: Any, options: Mapping[str, Any]) -> Ragged:
    return Ragged.from_flat(steps, np.append(0, np.asarray(lengths).cumsum()), **options)


def _padding(pieces: list[Taken], values: list[Padded], path: Path) -> dict[str, Any]:
    """How all the pieces pad."""
    found = [
        layout if isinstance(layout := piece.source._layout(path), dict) else seen_padding(value)
        for piece, value in zip(pieces, values, strict=True)
    ]
    known = [options for options in found if options is not None]
    _check_alike([f"padding with {_spelled(options)}" for options in known], path)
    if not known and len({value.mask.shape[1] for value in values}) > 1:
        raise TypeError(
            f"the sources' batches{_at(path)} differ in length, and do not show how to pad them. "
            "Say how with map(..., ragged=), or pass a collate_fn."
        )
    return known[0] if known else {}


def _spelled(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in sorted(options.items()))


def _form(value: Any, is_column: bool) -> str:
    """All that must agree, in words."""
    if isinstance(value, Padded):
        return f"Padded {_array_form(value.values, 2)}"
    if hasattr(value, "dtype"):
        return _array_form(value, 1)
    if is_column:
        return f"a {type(value).__name__} of rows"
    if isinstance(value, Mapping):
        return f"the columns {sorted(value, key=repr)}"
    return f"a {type(value).__name__} of {len(keyed_children(value) or ())} columns"


def _array_form(array: Any, axes: int) -> str:
    shape = f" of shape {tuple(array.shape[axes:])}" if array.ndim > axes else ""
    return f"{array.dtype}{shape}" + (f" on {array.device}" if is_tensor(array) else "")


def _check_alike(forms: list[str], path: Path) -> None:
    for form in forms:
        if form != forms[0]:
            raise TypeError(
                f"the sources differ{_at(path)}: one has {forms[0]}, and another {form}. Make them "
                "alike, as with read(..., types=) or a map of each. For a ConcatDataset, you can "
                "also pass a collate_fn."
            )


def _at(path: Path) -> str:
    return f" in column {'.'.join(map(str, path))!r}" if path else ""
