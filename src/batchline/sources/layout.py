"""What the parts of a source's batch are. Above all, what a list in it means.

A list is a column, with one item for each row. Dicts, tuples and dataclasses hold columns. Torch's
collation, and sources written in its manner, also hold columns in lists, so a source is asked which
it means. If it does not say, a list is a column when its length follows the batch's size.
"""

from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np

from batchline.kernels import Indices
from batchline.seeding import aside
from batchline.structure import Padded, children, is_text, keyed_children, rebuild
from batchline.tensors import has_axes

Path: TypeAlias = tuple[Any, ...]
"""The keys and positions that lead to a part of a batch."""


class Holds(Enum):
    """What the items of a list are."""

    ROWS = "one for each row"
    COLUMNS = "batches themselves"


Layout: TypeAlias = Holds | dict[str, Any] | None
"""What a list holds, or the options of a `Ragged` that pads alike, or None if that is unknown."""


class _Source(Protocol):
    def take(self, indices: Indices) -> Any: ...

    def _layout(self, path: Path) -> Layout: ...


class Taken:
    """A batch of one or more rows, with the source that can tell what is in it."""

    def __init__(self, source: _Source, indices: Indices) -> None:
        self.source, self.indices, self.batch = source, indices, source.take(indices)

    def is_column(self, value: Any, path: Path) -> bool:
        """Whether `value`, found at `path`, has one entry for each row, and not further columns."""
        count = len(self.indices)
        if isinstance(value, Padded) or _is_text(value):
            return True
        if not isinstance(value, list):
            return children(value) is None
        if isinstance(layout := self.source._layout(path), Holds):
            return layout is Holds.ROWS
        if len(value) != count:
            return False
        if not all(_has_rows(item, count) for item in value):
            return True
        other = self._other_batch  # two clips of two steps look like two columns of two rows
        for key in path:
            other = (keyed_children(other) or {}).get(key)
        return not isinstance(other, list) or len(other) != count

    def columns(self) -> dict[Path, Any]:
        return dict(self._columns(self.batch, ()))

    def rows(self) -> list[Any]:
        """Each row, without its padding."""
        return self._rows(self.batch, ())

    def _columns(self, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if self.is_column(value, path):
            yield path, value
        else:
            for key, item in (keyed_children(value) or {}).items():
                yield from self._columns(item, (*path, key))

    def _rows(self, value: Any, path: Path) -> list[Any]:
        numbers = range(len(self.indices))
        if isinstance(value, Padded):
            return [value.values[row][value.mask[row]] for row in numbers]
        if self.is_column(value, path):
            return [value[row] for row in numbers]
        fields = [self._rows(item, (*path, k)) for k, item in (keyed_children(value) or {}).items()]
        return [rebuild(value, [field[row] for field in fields]) for row in numbers]

    @cached_property
    def _other_batch(self) -> Any:
        """One of another size."""
        with aside():
            return self.source.take(np.repeat(self.indices[:1], 1 if len(self.indices) > 1 else 2))


def _is_text(value: Any) -> bool:
    return is_text(list(value) if type(value) is tuple else value)  # torch leaves them in a tuple


def _has_rows(value: Any, count: int) -> bool:
    """Whether `value` could be a batch of `count` rows."""
    if (items := children(value)) is None:
        return has_axes(value) and value.shape[0] == count
    if len(items) == count and (isinstance(value, list) or _is_text(value)):
        return True
    return bool(items) and all(_has_rows(item, count) for item in items)


def seen_padding(batch: Padded) -> dict[str, Any] | None:
    """The options that it was padded with, if it has any padding to show them."""
    if not len(batch.lengths):
        return None
    shortest = int(batch.lengths.argmin())
    fill = batch.values[shortest][~batch.mask[shortest]].reshape(-1)
    if not len(fill):
        return None
    is_left = (batch.mask[:, -1] & ~batch.mask[:, 0]).any()
    return {"pad_value": fill[0].item(), "side": "left" if is_left else "right"}
