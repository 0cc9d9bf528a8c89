"""Sources side by side, and some rows of one: what torch's dataset classes are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any

from batchline.errors import annotate, name_samples
from batchline.kernels import Gather, Indices, Store, lookup
from batchline.seeding import row_contexts
from batchline.sources.base import Source, Work, gather_of, grouped
from batchline.sources.layout import Holds, Layout, Path
from batchline.structure import is_text
from batchline.tensors import is_tensor


class Declined(Exception):
    """A dataset cannot be gathered a batch at a time. The message says why."""


class Stacked(Source):
    """Sources side by side, in the container that collating their rows would give."""

    def __init__(self, columns: dict[Any, Source], container: type) -> None:
        self.columns, self.container = columns, container
        self._takes = [column.take for column in columns.values()]

    def __len__(self) -> int:
        return min(map(len, self.columns.values()))

    def take(self, indices: Indices) -> Any:
        fields = []
        for take in self._takes:
            field = take(indices)
            if type(field) is list and self.container is list and is_text(field):
                field = tuple(field)  # as torch leaves the strings of a tuple
            fields.append(field)
        if self.container is list:
            return fields
        return (
            tuple(fields)
            if self.container is tuple
            else dict(zip(self.columns, fields, strict=True))
        )

    def _gather(self, tensors: bool) -> Gather | None:
        return grouped(self.columns, self.container, tensors)

    def _layout(self, path: Path) -> Layout:
        if not path:
            return Holds.COLUMNS
        return self.columns[path[0]]._layout(path[1:]) if path[0] in self.columns else None

    def _work(self) -> Work:
        return max(column._work() for column in self.columns.values())


class Picked(Source):
    """A `Subset`. Its indices are read in place, so a long list is never converted."""

    def __init__(self, source: Source, indices: Any) -> None:
        self.source, self.indices = source, indices

    def __len__(self) -> int:
        return len(self.indices)

    def rows(self, indices: Indices) -> Indices:
        chosen = self.indices
        if type(chosen) is list:
            return lookup(chosen, indices)
        return Store([chosen.numpy() if is_tensor(chosen) else chosen]).take(indices)

    def take(self, indices: Indices) -> Any:
        return self.source.take(self.rows(indices))

    def _gather(self, tensors: bool) -> Gather | None:
        gather, chosen = gather_of(self.source, tensors), self.indices
        return gather and gather.after(
            partial(lookup, chosen) if type(chosen) is list else self.rows
        )

    def _work(self) -> Work:
        return self.source._work()

    def _layout(self, path: Path) -> Layout:
        return self.source._layout(path)


class Sampled(Source):
    """A dataset that is read one sample at a time, beside sources that are not."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, indices: Indices) -> Any:
        rows = indices.tolist()
        if read_all := getattr(self._dataset, "__getitems__", None):
            return self._collate(list(read_all(rows)))
        return self._collate(for_each_row(self._dataset.__getitem__, rows, rows))

    def _layout(self, path: Path) -> Layout:
        return Holds.COLUMNS


def for_each_row(function: Callable[[Any], Any], items: list[Any], numbers: Any) -> list[Any]:
    """`function` of each row's item, with that row's randomness. An error names its number."""
    results = []
    for item, number, context in zip(items, numbers, row_contexts(len(items)), strict=True):
        with context:
            context.seed_anew()
            try:
                results.append(function(item))
            except Exception as error:
                annotate(error, f"(in {name_samples([number])} of the source)")
                raise
    return results
