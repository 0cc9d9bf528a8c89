"""Several sources as one, drawn on by weight."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from batchline.blocks import Blocks, Chained
from batchline.errors import annotate, whole_number
from batchline.kernels import Gather, Indices, checked_rows
from batchline.order import Order, Position
from batchline.ordering.orders import MixOrder, Part
from batchline.ordering.quotas import Quotas, Usage
from batchline.seeding import is_loading
from batchline.sources.base import Source, Work, gather_of
from batchline.sources.collate import collate_arrays
from batchline.sources.composed import Sampled
from batchline.sources.joined import concat
from batchline.sources.layout import Layout, Path
from batchline.sources.table import as_column


class Mix(Source):
    """Sources drawn on by weight, as the dataset of a loader with `seed=`.

    After any number of rows, each source has given its share of them, to within two. It repeats a
    row only after using all of its rows. With `shuffle=True`, each such lap is shuffled anew.

    Args:
        sources: By name, sources whose batches have the same columns. An array or a dict of columns
            will do too, and so will a map-style dataset, which is read one sample at a time.
        weights: By name. Only their ratios count. For a schedule, give such a dict for the first
            row of each stage, counting from 0 over all ranks and epochs. A stage may leave sources
            out, and the last goes on for ever.
        num_samples: The rows in an epoch, by default as many as the sources have together. Each
            epoch goes on where the last one stopped.

    Examples:
        >>> from batchline.numpy import DataLoader
        >>> mix = Mix({"a": [1, 2, 3, 4], "b": [-1, -2]}, {0: {"a": 3, "b": 1}, 4: {"b": 1}})
        >>> [batch.tolist() for batch in DataLoader(mix, 3, seed=0)]
        [[1, -1, 2], [3, -2, -1]]

    A state fits any `Mix` that agrees with it up to the row where it was saved. So a resumed run
    may have other stages to come, new sources in those, and another `num_samples`.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]],
        *,
        num_samples: int | None = None,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources):
            raise TypeError(f"sources must be a dict of sources by name, not {sources!r:.60}")
        self.sources = {name: _checked_source(name, data) for name, data in sources.items()}
        self._quotas = Quotas(list(sources), _checked_schedule(weights, list(sources)))
        self._parts = [
            source if isinstance(source, Source) else Sampled(source, collate_arrays)
            for source in self.sources.values()
        ]
        try:
            self._rows: Source = concat(self._parts)
        except TypeError as error:
            annotate(error, f"(in a Mix of {', '.join(map(repr, sources))})")
            raise
        self._starts = np.cumsum([0, *map(len, self._parts)], dtype=np.int64)
        given = len(self._rows) if num_samples is None else num_samples
        self._size = whole_number("num_samples", given)

    def __len__(self) -> int:
        """The number of rows in an epoch."""
        return self._size

    def take(self, indices: Indices) -> Any:
        """The batch of these rows. They are numbered source after source, as in `Step.indices`."""
        return self._rows.take(indices)

    def locate(self, indices: Any) -> tuple[list[str], Indices]:
        """For each of `Step.indices`, its source's name, and its number in that source."""
        rows = checked_rows(indices, len(self._rows))
        owners = self._starts.searchsorted(rows, "right") - 1
        return [self._quotas.names[x] for x in owners.tolist()], rows - self._starts[owners]

    def map(self, function: Callable[[Any], Any], **options: Any) -> "Mix":
        """The same mixture, of each source's `map`."""
        parts = (part.map(function, **options) for part in self._parts)
        sources, stages = dict(zip(self.sources, parts, strict=True)), self._quotas.weights
        weights = {at: dict.fromkeys(sources, 0) | dict(stage) for at, stage in stages.items()}
        return Mix(sources, weights, num_samples=len(self))

    def __repr__(self) -> str:
        return f"<Mix of {list(self.sources)}, {len(self):,} rows an epoch>"

    def _order(self, blocks: Blocks | None, shuffle: bool) -> Order:
        """`blocks` are those of its sources, chained."""
        parts = [
            Part(name, len(part), None, list(dict.fromkeys(part._row_settings())))
            for name, part in zip(self.sources, self._parts, strict=True)
        ]
        if isinstance(blocks, Chained):
            places = zip(parts, blocks.parts, blocks.starts.tolist(), strict=False)
            parts = [part._replace(blocks=own, first_block=first) for part, own, first in places]
        return MixOrder(parts, self._quotas, len(self), shuffle)

    def _usage(self, at: Position) -> dict[str, Usage]:
        counts = self._quotas.counts(at.epoch * len(self) + at.cursor)
        named = zip(self.sources.items(), counts, strict=True)
        return {name: Usage(rows, rows / len(source)) for (name, source), rows in named}

    def _work(self) -> Work:
        return self._rows._work()

    def _gather(self, tensors: bool) -> Gather | None:
        return gather_of(self._rows, tensors)

    def _layout(self, path: Path) -> Layout:
        return self._rows._layout(path)

    def _check_loader(self, **settings: Any) -> None:
        for (name, source), size in zip(self.sources.items(), np.diff(self._starts), strict=True):
            if len(source) != size:
                raise ValueError(
                    f"source {name!r} had {size:,} rows when this Mix was made, and now has "
                    f"{len(source):,}. A mixture's sources must keep their lengths."
                )
        self._rows._check_loader(**{**settings, "sequential": False})

    # Only a seeded loader's order knows the weights. Any other reader would ignore them.

    def __getitem__(self, index: Any) -> Any:
        if not is_loading():
            raise misplaced("it cannot be indexed. Use loader.peek(), or one of its sources")
        (name,), (row,) = self.locate([operator.index(index)])
        return self.sources[name][int(row)]

    def _stored_blocks(self) -> NoReturn:
        raise misplaced("this one is being read by something else")

    def select(self, indices: Any) -> NoReturn:
        raise misplaced("it cannot be selected from or split. Do that to its sources")

    def filter(self, predicate: Any, *, rows: bool = False) -> NoReturn:
        raise misplaced("it cannot be filtered. Do that to its sources")

    def __iter__(self) -> NoReturn:
        raise misplaced("it cannot be iterated")

    def __getitems__(self, indices: Sequence[int]) -> NoReturn:
        raise misplaced("this is a stock torch loader")


def misplaced(reason: str) -> TypeError:
    return TypeError(
        "a Mix must be the dataset of a batchline loader with seed= and no sampler, which draws "
        f"its rows by weight: {reason}."
    )


def _checked_source(name: object, data: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a source's name must be a string, not {name!r}")
    if isinstance(data, Mix):
        raise misplaced(f"{name!r} is inside another. Multiply its weights out")
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or isinstance(data, str):
        raise TypeError(
            f"source {name!r} is a {type(data).__name__}, which has no rows to index. For files, "
            "pass batchline.Shards or batchline.read."
        )
    if not len(data):
        raise ValueError(f"source {name!r} has no rows. Leave it out.")
    is_ours = isinstance(data, Source | Mapping | Sequence) or hasattr(data, "__array__")
    return as_column(data) if is_ours else data


def _checked_schedule(weights: Any, names: list[str]) -> dict[int, dict[str, int]]:
    if not (isinstance(weights, Mapping) and weights):
        raise TypeError(f"weights must be a dict of numbers by name, not {weights!r:.60}")
    if not all(isinstance(stage, Mapping) for stage in weights.values()):
        weights = {0: weights}
    stages = {whole_number("a stage's first row", at, minimum=0): x for at, x in weights.items()}
    if 0 not in stages:
        raise ValueError(f"the schedule starts at row {min(stages):,}: give weights for row 0")
    checked = {start: _checked_stage(stages[start], names) for start in sorted(stages)}
    for name in names:
        if not any(name in stage for stage in stages.values()):
            raise ValueError(f"source {name!r} has no weight. Give it 0 to leave it out.")
    return checked


def _checked_stage(weights: Mapping[Any, Any], names: list[str]) -> dict[str, int]:
    """The positive weights, as the smallest whole numbers in the same ratios."""
    exact = {}
    for name, weight in weights.items():
        if name not in names:
            raise ValueError(f"there is a weight for {name!r}, but the sources are {names}")
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"the weight of {name!r} must be a number from 0 up, not {weight!r}")
        if weight:  # as it is written, so that 0.7 to 0.3 is 7 to 3
            exact[name] = Fraction(int(weight) if isinstance(weight, Integral) else str(weight))
    if not exact:
        raise ValueError(f"each stage needs a weight above 0, but one has {dict(weights)}")
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    common = math.gcd(*(int(weight * scale) for weight in exact.values()))
    return {name: int(exact[name] * scale) // common for name in sorted(exact)}
