"""The loader that both front ends are: its public methods, its options and its position."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from batchline.audience import Audience
from batchline.diagnostics.findings import Setting
from batchline.diagnostics.meter import timed_tasks
from batchline.diagnostics.monitor import Monitor, Route
from batchline.diagnostics.report import Report
from batchline.engine.feeds import Feed
from batchline.engine.foresight import Counted, Tally, check_cache
from batchline.engine.iterator import LoaderIterator, Opened
from batchline.engine.options import LoaderOptions, Where
from batchline.engine.orders import Arrangement, Orders
from batchline.engine.peeking import first_batch
from batchline.engine.pool import WorkerPool
from batchline.engine.progress import Progress
from batchline.engine.remaking import remade, with_shard
from batchline.engine.schedule import Schedule, SeededSchedule
from batchline.engine.spec import Recipe, Spec, Workers
from batchline.engine.streams import StreamOrder, plain_stream
from batchline.errors import Skipped, whole_number
from batchline.kernels import usable_cores
from batchline.order import Order
from batchline.ranks import resolve_shard
from batchline.samplers.bucket import BucketSampler
from batchline.samplers.foreign import ForeignOrder
from batchline.sources.base import Work
from batchline.sources.mix import Mix
from batchline.sources.wrapped import check_sources, fetches_batches, parts_of, settings_of
from batchline.steps import Batching, Shard, Step


class _Survey(NamedTuple):
    dataset: object
    audience: Audience
    row_settings: tuple[str, ...]


class Loader:
    """Epochs, resume and sharding, over whichever executor suits the work.

    A front end stores torch's options as plain attributes, which are read afresh for each epoch,
    and hands the added ones to `_set_up`. These become attributes too, but the engine never reads
    them there: a subclass written for torch may have a `seed` or a `batch_transform` of its own.
    """

    dataset: Any
    batch_size: int | None
    drop_last: bool
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    timeout: float
    worker_init_fn: Callable[[int], Any] | None
    multiprocessing_context: Any
    in_order: bool
    seed: int | None
    shard: bool | tuple[int, int]
    batch_transform: Callable[[Any], Any] | None
    executor: Where
    on_error: str
    max_errors: int
    return_step: bool
    shuffle_buffer: int

    def _set_up(self, options: LoaderOptions, progress: Progress, report: Report) -> None:
        self._options, self._progress = options, progress
        for name, value in vars(options).items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)
        self._loader_monitor, self._loader_orders = Monitor(report), Orders()
        self._surveyed: _Survey | None = None
        self._shard: Shard | None = None  # what shard=True has been found to mean
        self._live: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        # The pool, if it outlasts an epoch. The name is torch's, since Lightning clears it.
        self._iterator: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if not type(self).__module__.startswith("batchline."):
            pass  # the attribute is the subclass's own
        elif name in ("epoch", "errors", "seed"):
            remedy = "call set_epoch" if name == "epoch" else "make a new loader"
            raise AttributeError(f"{name} cannot be assigned: {remedy}")
        elif "_options" in vars(self) and name in vars(self._options):
            options = replace(self._options, **{name: value})
            self._check_options(options, self._freeze_spec(sharded=False).order)
            self._options = options
        super().__setattr__(name, value)

    # What a front end supplies.

    def _arrangement(self) -> Arrangement:
        raise NotImplementedError

    def _recipe(self, audience: Audience, stream: bool, batched: bool) -> Recipe:
        """A recipe with the front end's backend and collation."""
        raise NotImplementedError

    def _epoch_schedule(self) -> Schedule:
        assert self._options.seed is not None
        return SeededSchedule(self._options.seed)

    def _delivering(self, feed: Feed) -> Feed:
        return feed

    # An epoch.

    def __iter__(self) -> Any:
        schedule, pool = self._epoch_schedule(), self._lasting_pool()
        iterator = pool.iterator() if pool else None  # in torch, persistent workers have just one
        if iterator is None:
            length = partial(len, self)
            iterator = LoaderIterator(
                self._open_epoch, length, self._progress, self._loader_monitor
            )
            self._live.add(iterator)
        if schedule.opens_at_iter:
            iterator.open()
            if self.persistent_workers and (pool := self._lasting_pool()):
                pool.iterator = weakref.ref(iterator)
        return iterator

    def _open_epoch(self) -> Opened:
        self._survey()
        spec, schedule, monitor = self._freeze_spec(), self._epoch_schedule(), self._loader_monitor
        self._check_options(spec.options, spec.order)
        self._check_data(spec)
        check_cache(spec)
        pool = self._pool_for(spec)
        with pool.announcing(spec):
            monitor.note_concerns(schedule.announce(spec, self._progress, pool.lineage))
        agenda = schedule.begin(spec, self._progress.upcoming, pool.lineage)
        if isinstance(spec.order, ForeignOrder):
            agenda = agenda._replace(tasks=timed_tasks(agenda.tasks, monitor.report))
        tally = Tally(spec.recipe.blocks) if spec.recipe.blocks else None
        feed, route = pool.feed(spec, agenda, schedule.follows_edits)
        if tally:
            feed = Counted(feed, tally, monitor.report)
        monitor.note_concerns(pool.concerns())
        monitor.note_route(route, self._setting(spec, route))
        return Opened(self._delivering(feed), spec.options, agenda.marks)

    def _setting(self, spec: Spec, route: Route) -> Setting:
        recipe, transformed = spec.recipe, spec.recipe.transform is not None
        return Setting(
            route.executor,
            route.workers,
            usable_cores(),
            persistent=spec.workers.persistent,
            bypassed=spec.workers.number > 0 and not route.workers,
            pure=route.work is Work.GATHER and not transformed,
            holds_gil=route.work is Work.USER or transformed,
            singly=not (recipe.stream or fetches_batches(recipe.dataset)),
            bucketed=isinstance(self._arrangement().batch_sampler, BucketSampler),
            stream=recipe.stream,
            one_reader=recipe.stream and recipe.read_once,
            parts=(id(recipe.dataset), _name(recipe.collate_fn), _name(recipe.transform)),
        )

    def _freeze_spec(self, sharded: bool = True) -> Spec:
        """With `sharded=False` it needs no ranks, which shard=True may not be able to find yet."""
        if self._surveyed is None or self._surveyed.dataset is not self.dataset:
            self._survey()
        assert self._surveyed is not None
        options, arrangement, (_, audience, settings) = (
            self._options,
            self._arrangement(),
            self._surveyed,
        )
        order = self._loader_orders.of(self.dataset, arrangement, options)
        shard = self._my_shard() if sharded and not arrangement.dealt else Shard()
        batching = Batching(arrangement.batch_size or 1, shard, arrangement.drop_last)
        stream = isinstance(order, StreamOrder)
        batched = arrangement.batch_size is not None or order.whole_batches
        recipe = self._recipe(audience, stream, batched)._replace(
            transform=options.batch_transform,
            skipping=options.on_error == "skip",
            blocks=self._loader_orders.blocks_of(self.dataset),
        )
        workers = Workers(
            self.num_workers,
            options.executor,
            self.prefetch_factor,
            bool(self.persistent_workers and self.num_workers),
            self.timeout,
            self.in_order,
            self.worker_init_fn,
            self.multiprocessing_context,
        )
        return Spec(recipe, workers, order, batching, options, settings)

    def _survey(self) -> None:
        """Find the dataset's listeners and settings anew. That takes long if it has many parts."""
        parts = list(parts_of(plain_stream(self.dataset)))
        audience, known = Audience(parts), self._surveyed
        if (
            known
            and known.dataset is self.dataset
            and known.audience.listeners == audience.listeners
        ):
            audience = known.audience
        self._surveyed = _Survey(self.dataset, audience, settings_of(parts))

    def _my_shard(self) -> Shard:
        if self._options.shard is not True:
            return resolve_shard(self._options.shard)
        self._shard = self._shard or resolve_shard(True)
        return self._shard

    def _check_options(self, options: LoaderOptions, order: Order) -> None:
        options.check_against(
            stream=isinstance(order, StreamOrder),
            workers=self.num_workers,
            in_order=self.in_order,
            by_rank=order.ranks is not None,
        )

    def _check_arguments(self) -> None:
        """Refuse now what the first epoch would, as far as that can be known."""
        spec = self._freeze_spec(sharded=self._options.shard is not True)
        self._check_options(spec.options, spec.order)
        if self._options.shard is not True:
            self._check_data(spec)

    def _check_data(self, spec: Spec) -> None:
        arrangement = self._arrangement()
        if not arrangement.dealt or spec.order.ranks is not None:
            check_sources(
                spec.recipe.dataset,
                rows_per_step=arrangement.batch_size and spec.batching.stride,
                sequential=spec.order.sequential and spec.workers.in_order,
                skipping=spec.recipe.skipping,
            )
        if isinstance(spec.order, StreamOrder):
            spec.order.check()

    def _lasting_pool(self) -> WorkerPool | None:
        pool = self._iterator
        return pool if isinstance(pool, WorkerPool) and pool.usable else None

    def _pool_for(self, spec: Spec) -> WorkerPool:
        pool = self._lasting_pool() or WorkerPool(lasting=spec.workers.persistent)
        if spec.workers.persistent:
            self._iterator = pool
            for iterator in list(self._live):  # the workers' previous epoch ends
                if iterator.is_open:
                    iterator.close()
        return pool

    # The public methods.

    def __len__(self) -> int:
        """The number of steps in a whole epoch, on this rank and every other."""
        return self._epoch_schedule().steps(self._freeze_spec())

    @property
    def epoch(self) -> int:
        """The epoch that is running or comes next, from 0. It advances by itself."""
        if "epoch" in vars(self):
            return vars(self)["epoch"]  # type: ignore[no-any-return]
        return self._progress.epoch

    @epoch.setter
    def epoch(self, value: Any) -> None:
        vars(self)["epoch"] = value  # a subclass's own

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next to run. Naming the epoch of a loaded state keeps its position.

        A sampler or dataset that has a `set_epoch` is told too, in every worker.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        self._progress.set_epoch(epoch)
        self._epoch_schedule().set_epoch(self._freeze_spec(sharded=False), epoch)

    def cycle(self) -> Iterator[Any]:
        """Batches without end, epoch after epoch."""
        return cycle_over(self, self)

    def peek(self) -> Any:
        """A batch to look at, made in this process. Moves no position and no random generator."""
        return first_batch(self._freeze_spec(), self._epoch_schedule(), self._progress)

    def remake(
        self, epoch: int, number: int, *, shard: tuple[int, int] | None = None
    ) -> tuple[Any, Step]:
        """Any one batch of a seeded run, with the `Step` that names its rows.

        It is made in this process, with the run's own random numbers, and moves no position and no
        generator. The dataset and the sampler are taken as they stand now.

        Args:
            epoch: From 0.
            number: The step within that epoch, from 0.
            shard: The `(rank, world_size)` whose batch it is, if not this loader's.
        """
        self._survey()
        spec = with_shard(self._freeze_spec(sharded=shard is None), shard)
        self._check_data(spec)
        return remade(spec, self._progress, epoch, number, self._delivering)

    @property
    def errors(self) -> list[Skipped]:
        """This rank's skipped samples in the latest epoch, each with `index` and `error`."""
        if "errors" in vars(self):
            return vars(self)["errors"]  # type: ignore[no-any-return]
        return self._loader_monitor.errors

    @errors.setter
    def errors(self, value: Any) -> None:
        vars(self)["errors"] = value  # a subclass's own

    def report(self) -> Report:
        """The path taken and why, where the time goes, padding, and advice. Print it."""
        uncounted = sum(iterator.uncounted for iterator in list(self._live))
        report = self._loader_monitor.report._snapshot(uncounted)
        if isinstance(self.dataset, Mix):
            report.sources = self.dataset._usage(self._progress.position)
        return report

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch: a few JSON values, alike on every rank."""
        spec = self._freeze_spec(sharded=False)
        return self._epoch_schedule().state(spec, self._progress.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`. Iterators that have started will raise.

        Workers, executor, batch size and world size may differ from the saved run's. A state that
        is damaged, or was saved for other data, another seed or another sampler, is refused with
        a ValueError, and nothing changes.
        """
        self._survey()
        self._progress.load(self._epoch_schedule().resume(self._freeze_spec(sharded=False), state))

    def close(self) -> None:
        """Stop all workers now. Never required, and the loader can still be used afterwards."""
        for iterator in list(self._live):
            iterator.close()
        if isinstance(self._iterator, WorkerPool):
            self._iterator.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_live": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _live=weakref.WeakSet())
        if "_ordering" in state:  # pickled by the first release
            self._restore_released(vars(self).pop("_ordering"))

    def _restore_released(self, ordering: Any) -> None:
        self._set_up(self._options, self._progress, vars(self).pop("_report"))


def _name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


# What the trainers' integrations may ask of a loader, besides its public methods.


def spec_of(loader: Loader, sharded: bool = True) -> Spec:
    """What an epoch that began now would go by. With `sharded=False`, on a single rank."""
    return loader._freeze_spec(sharded)


def options_of(loader: Loader) -> LoaderOptions:
    """The added options, whatever attributes of the same names a subclass has."""
    return loader._options


def progress_of(loader: Loader) -> Progress:
    return loader._progress


def reporter_of(loader: Loader) -> Callable[[], Report]:
    """Gives its report, even once it is gone. This keeps neither data nor workers alive."""
    alive, monitor = weakref.ref(loader), loader._loader_monitor
    return lambda: (
        monitor.report._snapshot(0) if (found := alive()) is None else Loader.report(found)
    )


def cycle_over(loader: Loader, epochs: Iterable[Any] | None = None) -> Iterator[Any]:
    """Iterate without end over `epochs`, which wraps `loader`, or else over its own batches."""
    try:
        while True:
            if loader._lasting_pool() is None:
                loader._iterator = WorkerPool(lasting=True)
            empty = loader._progress.upcoming.cursor == 0
            for batch in Loader.__iter__(loader) if epochs is None else epochs:
                empty = False
                yield batch
            if empty:
                raise ValueError(
                    "cannot cycle: an epoch has no batches. The dataset is empty, or smaller than "
                    "one step under drop_last=True."
                )
    finally:
        if not loader.persistent_workers and (pool := loader._lasting_pool()):
            loader._iterator = None
            pool.close()
