"""Turning a list of samples into a batch of NumPy arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from batchline.kernels import Array
from batchline.sources.exact import check_exact, exact_array
from batchline.structure import children, rebuild
from batchline.tensors import is_tensor, to_array


def collate_arrays(samples: Sequence[Any]) -> Any:
    """One batch of fresh arrays, in the containers that each sample came in.

    Arrays, tensors, numbers and lists of numbers are stacked along a new first axis. Strings, and
    lists of them, stay in a list with one item a sample.

    Examples:
        >>> collate_arrays([{"x": [1, 2], "name": "a"}, {"x": [3, 4], "name": "b"}])["x"].tolist()
        [[1, 2], [3, 4]]

    Raises:
        TypeError: For None, or anything else that only an array of objects could hold.
        ValueError: If shapes or numbers of fields differ.
        KeyError: If keys differ.
    """
    samples = list(samples)
    if not samples:
        raise ValueError("a batch needs at least one sample")
    if _are_text(samples):
        return _text(samples)
    fields = None if are_lists_of(NUMBERS, samples) else fields_of(samples)
    if fields is None:
        return _stack(samples)
    return rebuild(samples[0], [collate_arrays(values) for values in fields.values()])


NUMBERS = (Number, np.bool_)
TEXT = (str, bytes)


def are_lists_of(kinds: tuple[type, ...], samples: Sequence[Any]) -> bool:
    """Whether the first sample that is not an empty list is a list, maybe nested, of `kinds`."""
    for sample in samples:
        if not isinstance(sample, list):
            return False
        if sample:
            return holds_only(kinds, sample)
    return True


def holds_only(kinds: tuple[type, ...], items: Sequence[Any]) -> bool:
    """Whether `items` are all of `kinds`, or all lists and tuples of which that is true."""
    found = set(map(type, items))
    if found <= {list, tuple}:
        return all(holds_only(kinds, item) for item in items)
    return all(issubclass(kind, kinds) for kind in found)


def fields_of(samples: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """Each field's values, by key, name or position. None if the samples are not containers."""
    first = _by_field(samples[0])
    if first is None:
        return None
    if set(map(type, samples)) == {tuple} and len(set(map(len, samples))) == 1:  # a shortcut
        return dict(enumerate(map(list, zip(*samples, strict=True))))
    fields: dict[Any, list[Any]] = {key: [] for key in first}
    for row, sample in enumerate(samples):
        found = sample if type(sample) is dict else _by_field(sample)
        if found is None or (found is sample) != (first is samples[0]):  # only one is a mapping
            raise _unlike(row, samples)
        if found.keys() != fields.keys():
            if isinstance(sample, tuple | list):
                raise ValueError(
                    f"row {row} of the batch has {len(found)} items, but row 0 has {len(first)}"
                )
            raise KeyError(
                f"row {row} of the batch has the fields {list(found)}, but row 0 has {list(first)}"
            )
        for key, values in fields.items():
            values.append(found[key])
    return fields


def _by_field(sample: Any) -> Mapping[Any, Any] | None:
    if isinstance(sample, Mapping):
        return sample
    items = children(sample)
    if items is None:
        return None
    if isinstance(sample, tuple | list):
        return dict(enumerate(items))
    return {field.name: item for field, item in zip(dataclasses.fields(sample), items, strict=True)}


def _are_text(samples: list[Any]) -> bool:
    first = samples[0]
    if isinstance(first, np.ndarray):
        return first.dtype.kind in "UST"
    return isinstance(first, TEXT) or (are_lists_of(TEXT, samples) and any(samples))


def _text(samples: list[Any]) -> list[Any]:
    batch = [item.tolist() if isinstance(item, np.ndarray) else item for item in samples]
    for row, item in enumerate(batch):
        if not holds_only(TEXT, [item]) or isinstance(item, TEXT) != isinstance(batch[0], TEXT):
            raise _unlike(row, samples)
    return [item if isinstance(item, TEXT) else list(item) for item in batch]


def _stack(samples: list[Any]) -> Array:
    if not set(map(type, samples)) <= {np.ndarray, int, float, list}:
        samples = list(map(_for_numpy, samples))
    try:
        batch = np.array(samples)
    except ValueError:
        _check_rows(samples)
        raise
    if batch.dtype.kind in "OUST":
        _check_rows(samples)
        raise TypeError("the rows of the batch have no dtype in common")
    check_exact(samples, batch)
    return batch if batch.dtype.isnative else batch.astype(batch.dtype.newbyteorder("="))


def _for_numpy(sample: Any) -> Any:
    if is_tensor(sample):
        return to_array(sample)
    foreign = hasattr(sample, "__array__") and not isinstance(sample, np.generic)
    return exact_array(sample) if foreign else sample


def _check_rows(samples: list[Any]) -> None:
    """Raise for the first sample that cannot be stacked."""
    for row, sample in enumerate(samples):
        try:
            array = np.asarray(sample)
        except ValueError:
            raise ValueError(
                f"row {row} of the batch is a list of items that differ in shape. If they are "
                "separate fields, return them as a tuple."
            ) from None
        if array.dtype.kind in "OUST":
            raise TypeError(
                f"row {row} of the batch holds {sample!r:.60}, which no numeric array can. "
                "Convert it in the dataset, or pass a collate_fn."
            ) from None
        if array.shape != np.shape(samples[0]):
            raise ValueError(
                f"row {row} of the batch has shape {array.shape}, but row 0 has "
                f"{np.shape(samples[0])}. To pad sequences, pass collate_fn=batchline.PadCollate()."
            ) from None


def _unlike(row: int, samples: Sequence[Any]) -> TypeError:
    return TypeError(
        f"row {row} of the batch holds {samples[row]!r:.60}, but row 0 holds {samples[0]!r:.60}. "
        "All samples need the same structure."
    )
