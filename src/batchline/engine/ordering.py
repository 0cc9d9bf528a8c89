"""A seeded loader's order: a function of the seed and the epoch, whoever supplies it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from batchline.engine.held import keyed
from batchline.engine.plans import (
    Shard,
    Task,
    as_rows,
    batch_tasks,
    key_list,
    own_keys,
    row_tasks,
)
from batchline.kernels import Indices, permute
from batchline.samplers.base import PlannedSampler
from batchline.seeding import derive_key, seeded_globals

_ENDLESS = 20_000_000  # a sampler with no len() that gives more rows than this is taken for endless


class Listing(NamedTuple):
    """One epoch of a foreign sampler: its keys or batches, and a digest of them."""

    items: Any
    digest: str


class Ordering:
    """The one of `shuffle`, `sampler` and `batch_sampler` that orders a dataset."""

    def __init__(self, dataset: Any, shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
        if isinstance(sampler, PlannedSampler):
            raise sampler._misplaced()
        self.dataset, self.shuffle = dataset, shuffle
        self.whole_batches = batch_sampler is not None
        self.sampler = batch_sampler if self.whole_batches else sampler
        self.sequential = self.sampler is None and not shuffle
        self.foreign = not (self.sampler is None or is_planned(self.sampler))
        self.by_rank = any(hasattr(part, "num_replicas") for part in self._samplers())
        """Whether the sampler gives each rank an order of its own."""
        self.ranks = [
            part.rank for part in self._samplers() if self.by_rank and hasattr(part, "rank")
        ]
        self._epochs_seen: set[int] = set()
        if isinstance(self.sampler, PlannedSampler) and self.sampler._size != len(dataset):
            raise ValueError(
                f"the {type(self.sampler).__name__} was made for {self.sampler._size:,} rows, but "
                f"the dataset has {len(dataset):,}. Make it from the same split as the dataset."
            )
        self._listed: dict[tuple[int, int], Listing] = {}

    def __len__(self) -> int:
        """The number of rows in an epoch, or of batches under a batch sampler."""
        return len(self.dataset if self.sampler is None else self.sampler)

    def describe(self) -> str:
        """What a saved state must agree with."""
        if self.sampler is None:
            return "shuffled rows" if self.shuffle else "rows in order"
        if self.foreign:
            return f"{'batches' if self.whole_batches else 'rows'} of {type(self.sampler).__name__}"
        settings = {**self.sampler._settings(), "seed": self.sampler.seed}
        return f"batches of {type(self.sampler).__name__} {json.dumps(settings, sort_keys=True)}"

    def count(self, seed: int, epoch: int) -> int:
        """As `len`, for a sampler whose length is missing or varies too."""
        return len(self.listing(seed, epoch).items) if self.foreign else len(self)

    def tasks(
        self, seed: int, epoch: int, cursor: int, size: int, shard: Shard, drop_last: bool
    ) -> Iterator[Task]:
        """One rank's share of an epoch, from `cursor` on."""
        if not self.whole_batches:
            order = self._rows(seed, epoch)
            return row_tasks(order, self.count(seed, epoch), cursor, size, shard, drop_last)
        if self.foreign:
            batches = self.listing(seed, epoch).items
            offsets = np.cumsum([0, *map(len, batches)])
            return batch_tasks(batches.__getitem__, offsets, cursor, shard, drop_last)
        plan = self.sampler._batches(seed, epoch)
        return batch_tasks(plan.batch, plan.offsets, cursor, shard, drop_last)

    def keys(self, seed: int, epoch: int) -> Iterator[Any]:
        """Every key of an epoch, in the unsharded order."""
        tasks = self.tasks(seed, epoch, 0, 1024, Shard(), drop_last=False)
        return chain.from_iterable(key_list(task[0]) for task in tasks)

    def _rows(self, seed: int, epoch: int) -> Callable[[Indices], Any]:
        if self.foreign:
            keys = self.listing(seed, epoch).items
            if isinstance(keys, np.ndarray):
                return keys.take
            return lambda positions: [keys[position] for position in positions]
        if self.shuffle:
            return partial(permute, len(self), derive_key(seed, epoch, "order"))
        return np.asarray

    def listing(self, seed: int, epoch: int) -> Listing:
        """A foreign sampler's epoch. It is listed once, as it may keep a count of its passes."""
        if (seed, epoch) not in self._listed:
            self._listed = {(seed, epoch): self._list(derive_key(seed, epoch, "sampler"), epoch)}
        return self._listed[seed, epoch]

    def _list(self, key: int, epoch: int) -> Listing:
        with seeded_globals(key), ExitStack() as stack:
            for sampler in self._samplers():
                if hasattr(sampler, "set_epoch"):
                    if self.by_rank and hasattr(sampler, "epoch"):  # keep what the user announced
                        stack.callback(sampler.set_epoch, sampler.epoch)
                    sampler.set_epoch(epoch)
                stack.enter_context(keyed(sampler, key))
            items: Any = self._read_sampler()
        if self.whole_batches:
            sizes, keys = [*map(len, items)], [*chain.from_iterable(items)]
        else:
            sizes, keys = [], items
        rows = as_rows(keys)
        if rows is not None and not self.whole_batches:
            items = rows
        # Other keys may print as their addresses, which differ from run to run.
        content = (
            repr([key for key in keys if isinstance(key, str)]).encode()
            if rows is None
            else rows.tobytes()
        )
        digest = hashlib.blake2b(f"{len(keys)} {sizes}".encode(), digest_size=8)
        digest.update(content)
        return Listing(items, digest.hexdigest())

    def announced_epoch(self) -> int:
        """An epoch that the user has given to a `DistributedSampler` directly, or else 0."""
        announced, self._epochs_seen = self._epochs() - self._epochs_seen, self._epochs()
        return max(announced, default=0)

    def _epochs(self) -> set[int]:
        return {getattr(part, "epoch", 0) for part in self._samplers() if self.by_rank}

    def _samplers(self) -> tuple[Any, Any]:
        """The sampler, and the one inside it if it is a batch sampler like torch's."""
        return self.sampler, getattr(self.sampler, "sampler", None)

    def _read_sampler(self) -> list[Any]:
        items = map(own_keys, self.sampler) if self.whole_batches else iter(self.sampler)
        try:
            limit = 2 * len(self.sampler) + 1024
        except (NotImplementedError, TypeError):
            limit = _ENDLESS // 32 if self.whole_batches else _ENDLESS
        listed = list(islice(items, limit + 1))
        if len(listed) > limit:
            raise ValueError(
                f"{type(self.sampler).__name__} seems to have no end, and a seeded loader lists "
                "its sampler once an epoch. Give it a true len() and use loader.cycle()."
            )
        return listed


def is_planned(sampler: object) -> bool:
    """Whether `sampler` is one of ours, and iterates as ours do."""
    return isinstance(sampler, PlannedSampler) and type(sampler).__iter__ is PlannedSampler.__iter__
