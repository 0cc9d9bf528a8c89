"""Padding for datasets that return one sequence at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchline.errors import annotate, whole_number
from batchline.sources.collate import (
    NUMBERS,
    TEXT,
    are_lists_of,
    collate_arrays,
    fields_of,
    holds_only,
)
from batchline.sources.padding import pad_rows
from batchline.structure import rebuild, to_tensors
from batchline.tensors import is_tensor, loaded_torch

Collate: TypeAlias = Callable[[list[Any]], Any]

_DEFAULTS = {"pad_value": 0, "pad_to_multiple_of": 1, "axis": 0}  # of the options that go by field


class PadCollate:
    """A `collate_fn` that turns sequences into `Padded(values, lengths, mask)`.

    A field is padded or not by what it is, never by whether the lengths in one batch differ, so
    every batch has the same structure. Other fields get the loader's default collation.

    Args:
        pad_value: What fills the rest of a short row.
        fields: What to pad: keys or attribute names at any depth, or positions in the sample. By
            default every array or tensor with at least one axis, and every list of numbers.
        pad_to_multiple_of: Round a batch's width up to a multiple of this.
        axis: The one axis of a row that varies. It keeps its place: with -1, rows of shape
            (80, time) give `values` of shape (batch, 80, time). `mask` is always (batch, time).

    Examples:
        >>> tokens, labels = PadCollate()([([1, 2, 3], 0), ([4], 1)])
        >>> tokens.values.tolist(), labels.tolist()
        ([[1, 2, 3], [4, 0, 0]], [0, 1])

    `pad_value`, `pad_to_multiple_of` and `axis` may each be a dict by field, where a field that is
    left out gets the default. Called directly, or by a stock torch loader, it gives tensors if
    torch has been imported, and NumPy arrays if not.
    """

    pad_to_multiple_of: int | Mapping[Any, int] = 1  # in pickles of the first release
    axis: int | Mapping[Any, int] = 0

    def __init__(
        self,
        *,
        pad_value: Any = 0,
        fields: Iterable[Any] | str | int | None = None,
        pad_to_multiple_of: int | Mapping[Any, int] = 1,
        axis: int | Mapping[Any, int] = 0,
    ) -> None:
        for name, given, least in (
            ("pad_to_multiple_of", pad_to_multiple_of, 1),
            ("axis", axis, -64),
        ):
            for value in given.values() if isinstance(given, Mapping) else [given]:
                whole_number(name, value, minimum=least)
        if isinstance(fields, str | int):
            fields = [fields]
        self.pad_value, self.pad_to_multiple_of, self.axis = pad_value, pad_to_multiple_of, axis
        self.fields = None if fields is None else tuple(fields)

    def __call__(self, samples: Sequence[Any]) -> Any:
        torch = loaded_torch()
        if torch is None:
            return self._collate(samples, collate_arrays)
        return to_tensors(self._collate(samples, torch.utils.data.default_collate))

    def __repr__(self) -> str:
        options = (f"{name}={getattr(self, name)!r}" for name in (*_DEFAULTS, "fields"))
        return f"PadCollate({', '.join(options)})"

    def _collate(self, samples: Sequence[Any], default: Collate) -> Any:
        """The batch, as arrays or tensors, with `default` collating whatever is not padded."""
        if not len(samples):
            raise ValueError("a batch needs at least one sample")
        walk = _Walk(self, default)
        batch = walk.collate(list(samples), ())
        for option, names in ("fields", self.fields or ()), *walk.by_field.items():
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
        given = {option: getattr(options, option) for option in _DEFAULTS}
        self.by_field = {option: x for option, x in given.items() if isinstance(x, Mapping)}
        self.for_all = given | {option: _DEFAULTS[option] for option in self.by_field}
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
                return pad_rows(values, **self._options_of(names))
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

    def _options_of(self, names: tuple[Any, ...]) -> dict[str, Any]:
        """The innermost name that an option has counts."""
        return self.for_all | {
            option: given[name]
            for option, given in self.by_field.items()
            for name in names
            if name in given
        }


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
