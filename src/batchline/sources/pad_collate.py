"""Padding for datasets that return one sequence at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchline.errors import annotate
from batchline.sources.collate import (
    NUMBERS,
    TEXT,
    are_lists_of,
    collate_arrays,
    fields_of,
    holds_only,
)
from batchline.sources.ragged import pad_rows
from batchline.structure import rebuild, to_tensors
from batchline.tensors import is_tensor, loaded_torch

Collate: TypeAlias = Callable[[list[Any]], Any]


class PadCollate:
    """A `collate_fn` that turns sequences into `Padded(values, lengths, mask)`.

    A field is padded or not by what it is, never by whether the lengths in one batch differ, so
    every batch has the same structure. Other fields get the loader's default collation.

    Args:
        pad_value: What fills the rest of a short row, or a dict of that by field, where a field
            that is left out gets 0.
        fields: What to pad: keys or attribute names at any depth, or positions in the sample. By
            default every array or tensor with at least one axis, and every list of numbers.

    Examples:
        >>> tokens, labels = PadCollate()([([1, 2, 3], 0), ([4], 1)])
        >>> tokens.values.tolist(), labels.tolist()
        ([[1, 2, 3], [4, 0, 0]], [0, 1])

    Only the first axis may vary. Called directly, or by a stock torch loader, it gives tensors if
    torch has been imported, and NumPy arrays if not.
    """

    def __init__(self, *, pad_value: Any = 0, fields: Iterable[Any] | str | int | None = None):
        if isinstance(fields, str | int):
            fields = [fields]
        self.pad_value = pad_value
        self.fields = None if fields is None else tuple(fields)

    def __call__(self, samples: Sequence[Any]) -> Any:
        torch = loaded_torch()
        if torch is None:
            return self._collate(samples, collate_arrays)
        return to_tensors(self._collate(samples, torch.utils.data.default_collate))

    def __repr__(self) -> str:
        return f"PadCollate(pad_value={self.pad_value!r}, fields={self.fields!r})"

    def _collate(self, samples: Sequence[Any], default: Collate) -> Any:
        """The batch, as arrays or tensors, with `default` collating whatever is not padded."""
        if not len(samples):
            raise ValueError("a batch needs at least one sample")
        walk = _Walk(self, default)
        batch = walk.collate(list(samples), ())
        for option, names in ("fields", self.fields or ()), ("pad_value", walk.pad_values):
            for name in names:
                if name not in walk.padded:
                    problem = "is not padded" if name in walk.seen else "the samples do not have"
                    raise ValueError(
                        f"{option} names {name!r}, which {problem}. "
                        f"Their fields are {list(walk.seen)}."
                    )
        return batch


class _Walk:
    """One pass over a batch's fields. Each is known by the names that lead to it."""

    def __init__(self, options: PadCollate, default: Collate) -> None:
        by_field = isinstance(options.pad_value, Mapping)
        self.pad_values = options.pad_value if by_field else {}
        self.pad_value = 0 if by_field else options.pad_value
        self.fields, self.default = options.fields, default
        self.seen: dict[Any, None] = {}
        self.padded: set[Any] = set()

    def collate(self, values: list[Any], names: tuple[Any, ...], depth: int = 0) -> Any:
        self.seen.update(dict.fromkeys(names))
        first = values[0]
        named = self.fields is not None and any(name in self.fields for name in names)
        try:
            if (named or self.fields is None) and _are_sequences(values, named):
                self.padded.update(names)
                given = [self.pad_values[name] for name in names if name in self.pad_values]
                return pad_rows(values, given[-1] if given else self.pad_value)
            whole = are_lists_of(TEXT, values) or (depth and are_lists_of(NUMBERS, values))
            fields = None if whole else fields_of(values)
            if fields is None:
                return self.default(values)
        except Exception as error:
            if names:
                annotate(error, f"(in field {names[-1]!r})")
            raise
        batch = []
        for key, items in fields.items():
            own = _names_of(first, key, depth)
            batch.append(self.collate(items, (*names, *own), depth + 1))
        return rebuild(first, batch)


def _names_of(container: Any, key: Any, depth: int) -> tuple[Any, ...]:
    """What the options may call a field. Positions count only in the sample itself."""
    if not isinstance(container, tuple | list):
        return (key,)
    position = () if depth else (key,)
    return (*position, container._fields[key]) if hasattr(container, "_fields") else position


def _are_sequences(values: list[Any], named: bool) -> bool:
    first = values[0]
    if is_tensor(first):
        return bool(first.ndim)
    if isinstance(first, tuple):  # usually a record, so a sequence only on request
        return named and holds_only(NUMBERS, first)
    if hasattr(first, "__array__"):
        first = np.asarray(first)
        return first.ndim > 0 and first.dtype.kind not in "UST"
    return are_lists_of(NUMBERS, values)
