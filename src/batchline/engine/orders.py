"""Choosing a loader's order, and the two that need no sampler."""

from collections.abc import Callable, Iterable, Sized
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from batchline.blocks import Blocks
from batchline.engine.options import LoaderOptions
from batchline.engine.streams import StreamLog, StreamOrder, is_stream
from batchline.kernels import permute
from batchline.order import Order, Plan, Position, RowPlan
from batchline.ordering.orders import BlockOrder
from batchline.samplers.base import PlannedOrder, check_planned, is_planned
from batchline.samplers.foreign import ForeignOrder
from batchline.seeding import derive_key
from batchline.sources.locating import blocks_of
from batchline.sources.mix import Mix, misplaced

T = TypeVar("T")


class Arrangement(NamedTuple):
    """The arguments that decide a loader's order and its batches, as they stand now.

    Attributes:
        dealt: Whether another loader has sharded these batches, and has checked the data for them.
    """

    shuffle: bool = False
    sampler: Iterable[Any] | None = None
    batch_sampler: Iterable[Any] | None = None
    batch_size: int | None = None
    drop_last: bool = False
    dealt: bool = False


class Orders:
    """Makes one loader's orders. What it learns of a sampler or a stream is kept with that."""

    def __init__(self) -> None:
        self._kept: list[tuple[object, object, object]] = []
        self._located: tuple[Any, Blocks | None, int] = None, None, 0

    def blocks_of(self, dataset: Any) -> Blocks | None:
        """They are looked for once, since that reads through a view's row numbers."""
        known, blocks, length = self._located
        if known is not dataset or (blocks and length != len(dataset)):
            blocks = blocks_of(dataset)
            self._located = dataset, blocks, len(dataset) if blocks else 0
        return blocks

    def of(self, dataset: Any, arrangement: Arrangement, options: LoaderOptions) -> Order:
        shuffle, sampler, batch_sampler, *_ = arrangement
        blocks, seeded = self.blocks_of(dataset), options.seed is not None
        if isinstance(dataset, Mix):
            if not seeded or sampler is not None or batch_sampler is not None:
                raise misplaced("this loader has a sampler" if seeded else "it has no seed=")
            return self._keep(dataset, shuffle, partial(dataset._order, blocks, shuffle))
        check_planned(sampler, batch_sampler, dataset)
        if is_planned(batch_sampler):
            return PlannedOrder(batch_sampler)
        given = sampler if batch_sampler is None else batch_sampler
        if given is not None:
            make = partial(ForeignOrder, given, batch_sampler is not None, dataset)
            return self._keep(dataset, given, make)
        if is_stream(dataset):
            return StreamOrder(
                dataset, options, self._keep(dataset, None, partial(StreamLog, dataset))
            )
        if seeded and shuffle and blocks:
            return self._keep(dataset, blocks, partial(BlockOrder, blocks))
        return AllRows(dataset, shuffle, blocks)

    def _keep(self, dataset: object, sampler: object, make: Callable[[], T]) -> T:
        for kept_dataset, kept_sampler, kept in self._kept:
            if kept_dataset is dataset and kept_sampler is sampler:
                return cast(T, kept)
        # Two, since a batch sampler may be going through the loader's own sampler.
        self._kept = [(dataset, sampler, made := make()), *self._kept[:1]]
        return made


class AllRows(Order):
    """Each of a dataset's rows, in order or shuffled."""

    def __init__(self, dataset: Sized, shuffle: bool, blocks: Blocks | None = None) -> None:
        self._dataset, self.sequential = dataset, not shuffle
        self._files = f" of the files {blocks.digest}" if blocks else ""

    def __len__(self) -> int:
        return len(self._dataset)

    def describe(self) -> str:
        return ("rows in order" if self.sequential else "shuffled rows") + self._files

    def plan(self, seed: int, at: Position) -> Plan:
        shuffled = partial(permute, len(self), derive_key(seed, at.epoch, "order"))
        return RowPlan(len(self), np.asarray if self.sequential else shuffled)
