"""Making one batch from one task, wherever that happens."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Self

import numpy as np

from batchline.engine import mismatch
from batchline.engine.hazards import Concern
from batchline.engine.plans import Epoch, Given, Task, as_rows, key_list
from batchline.errors import annotate, name_samples
from batchline.executors.base import Allocate, Failure
from batchline.kernels import checked_rows
from batchline.seeding import WHOLE_BATCH, Scope, derive_key, preserved_globals
from batchline.sources.base import Work
from batchline.sources.pad_collate import PadCollate
from batchline.sources.wrapped import Declined, Wrapped, fetches_batches


class Place(Enum):
    """Whose global random generators a fetch runs under."""

    CALLER = "the training loop's, which must be put back"
    THREAD = "the training loop's, while it uses them: they cannot be seeded"
    PROCESS = "its own"


class Flavour(ABC):
    """What a front end tells the engine about its kind of batch. It travels to the workers."""

    @abstractmethod
    def collate(self, samples: list[Any]) -> Any:
        """The default collation."""

    @abstractmethod
    def convert(self, batch: Any) -> Any:
        """A source's batch, in this front end's array type."""

    @abstractmethod
    def convert_sample(self, sample: Any) -> Any:
        """What stands in for collation under `batch_size=None`."""

    @abstractmethod
    def wrap(self, dataset: Any) -> tuple[Wrapped, Callable[[Any], Any]]:
        """`dataset` as a source, and a `take` that gives converted batches. May be `Declined`."""

    def enter_worker(self, worker: int, count: int, seed: int, dataset: Any) -> None:  # noqa: B027
        """Set up a worker process."""

    def collate_into(self, allocate: Allocate) -> None:  # noqa: B027
        """In a worker, let `collate` take its memory from `allocate`."""

    def consulted(self, field: str) -> bool:
        """Whether the user's code in this worker has asked for its "id", or for "num_workers"."""
        return True


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out, and the exception that it raised."""

    index: Any
    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_skipped, (self.index, Failure(self.error))


def _unpickle_skipped(index: Any, failure: Failure) -> Skipped:
    return Skipped(index, failure.rebuild())


@dataclass
class Noted:
    """A batch with something to report. Most travel bare.

    Attributes:
        task: What the batch really holds, if not what was asked for.
        ended: There is no batch: this worker's stream is over.
        declined: Why gathering gave way to single samples.
    """

    batch: Any = None
    task: Task | None = None
    skipped: list[Skipped] = field(default_factory=list)
    concerns: list[Concern] = field(default_factory=list)
    ended: bool = False
    declined: str | None = None


def noted(result: Any) -> Noted:
    return result if type(result) is Noted else Noted(result)


@dataclass
class Fetcher:
    """Turns tasks into batches: reads the rows, collates them, and applies the transform.

    The loader describes the work with one, and each worker calls `open` at the start of an epoch.

    Attributes:
        collate_fn: None for the flavour's own.
        batched: False under `batch_size=None`.
        seeded: Whether user code runs under seeded global generators.
    """

    flavour: Flavour
    dataset: Any
    collate_fn: Callable[[Any], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    batched: bool = True
    seeded: bool = False

    def open(self, epoch: Epoch, place: Place) -> Self:
        """A fetcher for one epoch, which has had a fresh look at the dataset."""
        opened = copy.copy(self)
        opened._begin(epoch, place)
        return opened

    def _begin(self, epoch: Epoch, place: Place) -> None:
        self._epoch, self._transform_key = epoch, derive_key(epoch.key, "transform")
        self._seeds = self.seeded and place is not Place.THREAD
        self._restores = self.seeded and place is Place.CALLER
        self._look_at_dataset()

    def _look_at_dataset(self) -> None:
        self.wrapped: Wrapped | None = None
        self.declined: str | None = None
        self._getitems = self.batched and fetches_batches(self.dataset)
        try:
            if not self.batched or self.collate_fn is not None:
                raise Declined(
                    "collate_fn wants a list of rows" if self.batched else "batch_size=None"
                )
            self.wrapped, self._take = self.flavour.wrap(self.dataset)
        except Declined as reason:
            self.declined = str(reason)

    @property
    def work(self) -> Work:
        """What reading and collating involve. The transform is not counted."""
        return Work.USER if self.wrapped is None else self.wrapped.work

    def quickest(self) -> Callable[[Task], Any]:
        """`fetch`, or an equivalent with less to check."""
        return self._gather if self.work is Work.GATHER and self.transform is None else self.fetch

    def _gather(self, task: Task) -> Any:
        keys = task[0]
        try:
            rows = keys if type(keys) is np.ndarray else as_rows(keys)
            if rows is not None and self.wrapped:
                return self._take(rows)
        except Exception:
            pass  # the long way decides what the failure means
        return self.fetch(task)

    def fetch(self, task: Task) -> Any:
        """The task's batch: bare, or `Noted`."""
        if self._restores and (self.work is Work.USER or self.transform is not None):
            with preserved_globals():
                return self._transformed(self._load(task), task)
        return self._transformed(self._load(task), task)

    def _transformed(self, result: Any, task: Task) -> Any:
        if self.transform is None or (type(result) is Noted and result.ended):
            return result
        if type(result) is Noted:
            result.batch = self._transformed(result.batch, result.task or task)
            return result
        with Scope(self._transform_key, task[1] or [0]) as scope:
            if self._seeds:
                scope.seed_globals()
            return self._blaming("batch_transform", task[0], self.transform, result)

    def _load(self, task: Task) -> Any:
        return self.load(task[0], task[1])

    def load(self, keys: Any, positions: Sequence[int]) -> Any:
        """The collated batch of `keys`: bare, or `Noted`."""
        declined = None
        with self.scope(positions) as scope:
            if self.wrapped is not None:
                try:
                    return self._take_rows(self.wrapped, keys, scope)
                except Exception as error:
                    if self.wrapped.has_sources and not isinstance(error, Declined):
                        raise
                    if self.wrapped.has_sources:  # rows would lose their padding: look again
                        self._look_at_dataset()
                        return self.load(keys, positions)
                    if isinstance(error, Declined):
                        self.wrapped, declined = None, str(error)
            if self._getitems:
                samples = self._read_batch(keys, scope)
                result = self.collate(samples, key_list(keys), scope, reseed=False)
            else:
                keys = key_list(keys)
                result = self.collate(self.read(keys, scope), keys, scope)
        if declined:
            result = noted(result)
            result.declined = declined
        return result

    def scope(self, positions: Sequence[int]) -> Scope:
        return Scope(self._epoch.key, positions or [0])

    @property
    def reads_singly(self) -> bool:
        return self.wrapped is None and not self._getitems

    def _take_rows(self, wrapped: Wrapped, keys: Any, scope: Scope) -> Any:
        rows = keys if type(keys) is np.ndarray else as_rows(keys)
        if rows is None:
            if not wrapped.has_sources:
                raise TypeError("the keys are not row numbers")
            rows = checked_rows(key_list(keys), len(self.dataset))
        if self._seeds and wrapped.work is Work.USER:
            scope.seed_globals()
        return self._blaming("take", keys, self._take, rows)

    def _read_batch(self, keys: Any, scope: Scope) -> Any:
        if self._seeds:
            scope.seed_globals()
        given = keys.keys if type(keys) is Given else key_list(keys)
        return self._blaming("__getitems__", keys, self.dataset.__getitems__, given)

    def read(
        self, keys: list[Any], scope: Scope, failed: dict[int, Exception] | None = None
    ) -> list[Any]:
        """The samples at `keys`. With `failed`, those that raise are put there, by row."""
        dataset, seeds, samples = self.dataset, self._seeds, []
        for scope.row, key in enumerate(keys):
            if seeds:
                scope.seed_globals()
            try:
                samples.append(dataset[key])
            except Exception as error:
                if failed is None:
                    raise blamed(error, "__getitem__", [key])  # noqa: B904
                failed[scope.row] = blamed(error, "__getitem__", [key])
        scope.row = WHOLE_BATCH
        return samples

    def collate(self, samples: Any, keys: Sequence[Any], scope: Scope, reseed: bool = True) -> Any:
        """The batch of `samples`: bare, or `Noted`."""
        custom = self.collate_fn
        if not self.collates_itself:
            if self._seeds and reseed:
                scope.seed_globals()
            return self._blaming(
                "collate_fn", keys, custom, samples if self.batched else samples[0]
            )
        if not self.batched:
            return self.flavour.convert_sample(samples[0])
        comparable = type(samples) is list and len(samples) == len(keys) > 0
        try:
            if isinstance(custom, PadCollate):
                batch = self.flavour.convert(custom._collate(samples, self.flavour.collate))
            else:
                batch = self.flavour.collate(samples)
        except Exception as error:
            reason = comparable and mismatch.explain(samples, keys, padded=custom is not None)
            raise blamed(error, "collation", keys, reason or "")  # noqa: B904
        if comparable and (warning := mismatch.dropped_keys(samples, keys)):
            return Noted(batch, concerns=[Concern("keys", warning)])
        return batch

    @property
    def collates_itself(self) -> bool:
        """Whether collation is free of the user's code."""
        return self.collate_fn is None or (self.batched and type(self.collate_fn) is PadCollate)

    def _blaming(self, stage: str, keys: Any, function: Any, argument: Any) -> Any:
        try:
            return function(argument)
        except Declined:
            raise
        except Exception as error:
            raise blamed(error, stage, keys)  # noqa: B904


def blamed(error: Exception, stage: str, keys: Any, reason: str = "") -> Exception:
    """`error`, naming the samples that it came from."""
    samples = "a batch of the stream" if keys is None else name_samples(keys)
    if isinstance(error, StopIteration):  # raised as it is, it would end the epoch without a word
        replacement = RuntimeError(
            f"{stage} raised StopIteration for {samples}. Catch it where next() is called."
        )
        replacement.__cause__ = error
        return replacement
    annotate(error, f"In {stage}: {reason}" if reason else f"In {stage}, for {samples}.")
    return error
