"""Making one batch from one task, wherever that happens."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from batchline.blocks import StorageError
from batchline.diagnostics import mismatch
from batchline.diagnostics.blame import blamed, blaming
from batchline.diagnostics.hazards import Concern
from batchline.diagnostics.meter import Probe
from batchline.diagnostics.outline import Outline
from batchline.diagnostics.stopwatch import COLLATING, FUSED, READING
from batchline.engine.result import Result, result_of
from batchline.engine.spec import FEW_SAMPLES, BatchProgram, Epoch, Recipe, SlowWay
from batchline.errors import unpickle_skipped
from batchline.generators import global_generators, preserved_globals
from batchline.kernels import Indices, checked_rows
from batchline.seeding import WHOLE_BATCH, RngContext, derive_key
from batchline.sources.base import Work
from batchline.sources.pad_collate import PadCollate
from batchline.sources.wrapped import Declined, Wrapped, fetches_batches
from batchline.steps import Given, Keys, Task, as_rows, key_list


class Place(Enum):
    """Whose global random generators a fetch runs under."""

    CALLER = "the training loop's, which must be put back"
    THREAD = "the training loop's, while it uses them: they cannot be seeded"
    PROCESS = "its own"


class Fetcher:
    """Turns one epoch's tasks into batches: reads the rows, collates them, applies the transform.

    Attributes:
        wrapped: The dataset as a source. None if it is read sample by sample, as `declined` says.
        program: What may yet make such batches more quickly.
        collates_itself: Whether collation is free of the user's code.
    """

    wrapped: Wrapped | None
    declined: str | None
    program: BatchProgram | None = None
    _told: Outline | None = None
    _take: Callable[[Indices], Any]

    def __init__(self, recipe: Recipe, epoch: Epoch, place: Place, like: "Fetcher | None") -> None:
        self.recipe, self.epoch, self._backend = recipe, epoch, recipe.backend
        self._transform, self._transform_key = recipe.transform, derive_key(epoch.key, "transform")
        self._seeds = epoch.seeded and place is not Place.THREAD
        self._restores = epoch.seeded and place is Place.CALLER
        self._probe, custom = Probe(alone=place is not Place.THREAD), recipe.collate_fn
        self.collates_itself = custom is None or (recipe.batched and type(custom) is PadCollate)
        if like is not None and like.wrapped is not None:
            self.wrapped, self.declined, self._take = like.wrapped, None, like._take
        elif like is not None and like.program is not None:
            self.wrapped, self.declined, self.program = None, like.declined, like.program
        else:
            self._look_at_dataset()

    def _look_at_dataset(self) -> None:
        recipe, self.wrapped, self.declined = self.recipe, None, None
        recipe.audience.hear(self.epoch.announcement)
        try:
            if not recipe.batched or recipe.collate_fn is not None:
                raise Declined(
                    "collate_fn wants a list of rows" if recipe.batched else "batch_size=None"
                )
            self.wrapped, self._take = self._backend.wrap(recipe.dataset)
        except Declined as reason:
            self.declined = str(reason)
            if recipe.batched and not (recipe.stream or recipe.skipping):
                self.program = self._backend.program(recipe.dataset, recipe.collate_fn)

    @property
    def outline(self) -> Outline | None:
        if self.program:
            return self.program.outline
        if self.wrapped and self.wrapped.work is Work.USER and self.wrapped.summaries:
            return Outline(None, self.wrapped.summaries)
        return Outline(self.declined) if self.declined else None

    def freeze(self) -> bool:
        """Go on gathering from what the dataset holds now. False if it cannot be gathered."""
        program = self.program
        is_unchecked = not program.is_checked if program else self.work is Work.GATHER
        if is_unchecked:  # once frozen, it cannot be compared with the dataset's own code
            rows = np.arange(min(len(self.recipe.dataset), FEW_SAMPLES))
            self._try_out(rows, [0] * len(rows))
        if quick_way := program or self.wrapped:
            quick_way.freeze()
        return program.is_light if program else self.wrapped is not None

    def _try_out(self, keys: Keys, positions: Sequence[int]) -> None:
        """Load a few samples in vain, which checks the quick way. Errors wait for their batch."""
        with preserved_globals(), suppress(Exception), self.context(positions) as context:
            try:
                if self.program:
                    self.program.load(keys, _SlowWay(self, keys, context))
                else:
                    self._take(np.asarray(keys))
            except Declined as reason:
                self.wrapped, self.declined = None, str(reason)

    @property
    def work(self) -> Work:
        """What reading and collating involve. The transform is not counted."""
        if self.wrapped is not None:
            return self.wrapped.work
        is_copying = self.program and self.program.is_light and not self.program.draws
        return Work.GATHER if is_copying else Work.USER

    def shortcut(self) -> Callable[[Keys], Any]:
        """A function from keys to the whole batch, or to None where it takes `fetch`."""
        if self.work is not Work.GATHER or self._transform is not None:
            return lambda keys: None
        if self.wrapped is None:
            return self.program.gather  # type: ignore[union-attr]
        return self._backend.kernel(self.wrapped) or self._gather

    def _gather(self, keys: Keys) -> Any:
        try:
            rows = keys if type(keys) is np.ndarray else as_rows(keys)
            return None if rows is None or self.wrapped is None else self._take(rows)
        except Exception:
            return None  # the long way decides what the failure means

    def fetch(self, task: Task) -> Any:
        """The task's batch: bare, or in a `Result`."""
        if not self._probe.untimed:
            return self._timed(task)
        self._probe.untimed -= 1
        if not self._restores:
            return self._transformed(self._load(task), task)
        generators = global_generators()
        states = generators.save()
        try:
            return self._transformed(self._load(task), task)
        finally:
            generators.restore(states)

    def _timed(self, task: Task) -> Result:
        program = self.program if self.program and not self.program.is_idle else None
        stage = FUSED if program or self.wrapped is not None else READING
        self._probe.start(stage, is_check=bool(program and not program.is_checked))
        result = result_of(self.fetch(task))
        result.making = self._probe.stop(result.batch)
        return result

    def _transformed(self, fetched: Any, task: Task) -> Any:
        if self._transform is None:
            return fetched
        if type(fetched) is Result:
            if not fetched.ended:
                fetched.batch = self._transformed(fetched.batch, fetched.task or task)
            return fetched
        if self._probe.stopwatch:
            self._probe.transforming(fetched)
        with RngContext(self._transform_key, task.positions or [0]) as context:
            if self._seeds:
                context.seed_globals()
            return blaming("batch_transform", task.keys, self._transform, fetched)

    def _load(self, task: Task) -> Any:
        batch = self._gather(task.keys) if self._transform and self.work is Work.GATHER else None
        return self.load(task.keys, task.positions) if batch is None else batch

    def load(self, keys: Keys, positions: Sequence[int]) -> Any:
        """The collated batch of `keys`: bare, or in a `Result`."""
        if self.program and not self.program.is_idle:
            return self._load_by(self.program, keys, positions)
        declined = None
        with self.context(positions) as context:
            if self.wrapped is not None:
                try:
                    return self._take_rows(self.wrapped, keys, context)
                except Exception as error:
                    if self.wrapped.has_sources and not isinstance(error, Declined):
                        raise
                    if self.wrapped.has_sources:  # rows would lose their padding: look again
                        self._look_at_dataset()
                        return self.load(keys, positions)
                    if isinstance(error, Declined):
                        self.wrapped, declined = None, str(error)
            if self._getitems:
                samples = self._read_batch(keys, context)
                result = self.collate(samples, key_list(keys), context, reseed=False)
            else:
                keys = key_list(keys)
                result = self.collate(self.read(keys, context), keys, context)
        if declined:
            result = result_of(result)
            result.outline = Outline(declined)
        return result

    def _load_by(self, program: BatchProgram, keys: Keys, positions: Sequence[int]) -> Any:
        if program.wants_trial and len(keys) > FEW_SAMPLES:
            self._try_out(key_list(keys)[:FEW_SAMPLES], positions)
        with self.context(positions) as context:
            batch = program.load(keys, slow := _SlowWay(self, keys, context))
        if (outline := program.outline) is self._told and not slow.concerns:
            return batch
        self._told = outline
        return Result(batch, concerns=slow.concerns, outline=outline)

    def context(self, positions: Sequence[int]) -> RngContext:
        return RngContext(self.epoch.key, positions or [0])

    @cached_property
    def _getitems(self) -> bool:
        return self.recipe.batched and fetches_batches(self.recipe.dataset)

    @property
    def reads_singly(self) -> bool:
        return self.wrapped is None and not self._getitems

    def _take_rows(self, wrapped: Wrapped, keys: Keys, context: RngContext) -> Any:
        rows = keys if type(keys) is np.ndarray else as_rows(keys)
        if rows is None:
            if not wrapped.has_sources:
                raise TypeError("the keys are not row numbers")
            rows = checked_rows(key_list(keys), len(self.recipe.dataset))
        if self._seeds and wrapped.work is Work.USER:
            context.seed_globals()
        return blaming("take", keys, self._take, rows)

    def _read_batch(self, keys: Keys, context: RngContext) -> Any:
        self._probe.enter(READING)
        if self._seeds:
            context.seed_globals()
        given = keys.keys if type(keys) is Given else key_list(keys)
        return blaming("__getitems__", keys, self.recipe.dataset.__getitems__, given)

    def read(
        self,
        keys: list[Any],
        context: RngContext,
        failed: dict[int, Exception] | None = None,
        get: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        """The samples at `keys`. With `failed`, those that raise are put there, by row."""
        self._probe.enter(READING)
        dataset, samples = self.recipe.dataset, []
        seed = context.seeder() if self._seeds else None
        for row, key in enumerate(keys):
            context.row = row
            if seed:
                seed(row)
            try:
                samples.append(get(key) if get else dataset[key])
            except Exception as error:
                if failed is None or isinstance(error, StorageError):
                    raise blamed(error, "__getitem__", [key])  # noqa: B904
                failed[row] = blamed(error, "__getitem__", [key])
        context.row = WHOLE_BATCH
        return samples

    def collate(
        self, samples: Any, keys: Sequence[Any], context: RngContext, reseed: bool = True
    ) -> Any:
        """The batch of `samples`: bare, or in a `Result`."""
        self._probe.enter(COLLATING)
        custom = self.recipe.collate_fn
        if not self.collates_itself:
            if self._seeds and reseed:
                context.seed_globals()
            given = samples if self.recipe.batched else samples[0]
            return blaming("collate_fn", keys, custom, given)  # type: ignore[arg-type]
        if not self.recipe.batched:
            return self._backend.convert_sample(samples[0])
        comparable = type(samples) is list and len(samples) == len(keys) > 0
        try:
            if isinstance(custom, PadCollate):
                batch = self._backend.convert(custom._collate(samples, self._backend.collate))
            else:
                batch = self._backend.collate(samples)
        except Exception as error:
            reason = comparable and mismatch.explain(samples, keys, padded=custom is not None)
            raise blamed(error, "collation", keys, reason or "")  # noqa: B904
        if comparable and (warning := mismatch.dropped_keys(samples, keys)):
            return Result(batch, concerns=[Concern("keys", warning)])
        return batch


class _SlowWay(SlowWay):
    def __init__(self, fetcher: Fetcher, keys: Keys, context: RngContext) -> None:
        self._fetcher, self._keys, self._context = fetcher, keys, context
        self.seeds_each = fetcher._seeds
        self._is_seeded = False  # `__getitems__` and the `collate_fn` share one seeding
        self.concerns: list[Concern] = []

    def read(self, get: Callable[[Any], Any] | None = None) -> Any:
        fetcher = self._fetcher
        if fetcher._getitems:
            self._is_seeded = True
            samples = fetcher._read_batch(self._keys, self._context)
        else:
            samples = fetcher.read(key_list(self._keys), self._context, get=get)
        fetcher._probe.enter(FUSED)
        return samples

    def collate(self, samples: Any) -> Any:
        keys = key_list(self._keys)
        result = result_of(self._fetcher.collate(samples, keys, self._context, not self._is_seeded))
        self.concerns += result.concerns
        return result.batch

    def collate_with(self, function: Callable[..., Any], *args: Any) -> Any:
        fetcher = self._fetcher
        if fetcher.program and fetcher.program.outline.each_batch:  # the user's own lines are left
            fetcher._probe.enter(COLLATING)
        if fetcher._seeds and not self._is_seeded:
            self._context.seed_globals()
        return blaming("collate_fn", self._keys, function, *args)


_unpickle_skipped = unpickle_skipped  # as pickles of the first release name it
