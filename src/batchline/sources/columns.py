"""Making a column of whatever the user has: an array of any library, a tensor or a list."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.sources.base import Column
from batchline.sources.dense import dense_column
from batchline.sources.exact import check_exact, exact_array
from batchline.sources.strings import Pickled, Strings
from batchline.tensors import are_tensors, is_tensor, loaded_torch


def column_of(data: Any) -> Column:
    """A column that uses an array or a tensor in place, or packs a list once."""
    if hasattr(data, "__array__") and not is_tensor(data):
        data = exact_array(data)
    if getattr(data, "ndim", None) == 0 or isinstance(data, str | bytes):
        raise TypeError(f"a single value has no rows: {data!r:.60}")
    if is_tensor(data) or (isinstance(data, np.ndarray) and data.dtype.kind not in "OUST"):
        return dense_column(data)
    if not isinstance(data, Sequence | np.ndarray):
        raise TypeError(f"expected an array, a tensor, a list or a Source, not {type(data)}")
    items = data.tolist() if isinstance(data, np.ndarray) else data
    kinds = set(map(type, items))
    if any(issubclass(kind, str | bytes | os.PathLike) for kind in kinds):
        return _packed_text(items, kinds)
    return Pickled.from_list(items) if are_objects(items) else dense_column(_stacked(items))


def are_objects(items: Sequence[Any]) -> bool:
    """Whether these rows are made of something other than numbers, to judge by the first value."""
    value = first_value(items)
    if value is None:
        return any(item is None or len(item) for item in items)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "OUST"
    return not (isinstance(value, int | float | complex) or hasattr(value, "__array__"))


def first_value(items: Sequence[Any]) -> Any:
    """The first thing in `items`, at any depth, that is not a list, a tuple or None."""
    values = (first_value(item) if isinstance(item, list | tuple) else item for item in items)
    return next((value for value in values if value is not None), None)


def _stacked(items: Sequence[Any]) -> Any:
    tensors = are_tensors(items)
    try:
        stacked = loaded_torch().stack(list(items)) if tensors else np.array(items)
    except (RuntimeError, ValueError):
        _check_rows(items)
        raise
    if not tensors and stacked.dtype.kind in "OUST":
        _check_rows(items)
        raise TypeError("the rows have no dtype in common")
    check_exact(items, stacked)
    return stacked


def _check_rows(items: Sequence[Any]) -> None:
    """Raise for the first row that cannot be stacked."""
    shapes = []
    for row, item in enumerate(items):
        try:
            array = item if is_tensor(item) else np.asarray(item)
        except ValueError:
            raise ValueError(f"the items of row {row} differ in shape") from None
        if isinstance(array, np.ndarray) and array.dtype.kind in "OUST":
            raise TypeError(f"row {row} holds {item!r:.60}, which no numeric dtype can")
        shapes.append(tuple(array.shape))
        if shapes[row] != shapes[0]:
            raise ValueError(
                f"row {row} has shape {shapes[row]}, but row 0 has {shapes[0]}. "
                "Wrap sequences of varying length in Ragged."
            )


def _packed_text(items: Sequence[Any], kinds: set[type]) -> Strings:
    if kinds in ({str}, {bytes}):
        return Strings.from_list(items)
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    kind = str if any(isinstance(item, str) for item in items) else bytes
    for row, item in enumerate(items):
        if not isinstance(item, kind | None):
            raise TypeError(f"row {row} holds {item!r}, among rows of {kind.__name__}")
    present = np.array([item is not None for item in items])
    return Strings.from_list(
        [item or kind() for item in items], None if present.all() else dense_column(present)
    )
