"""The loader that both front ends are."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import count, islice
from typing import Any, Self

from batchline.engine.crew import Crew
from batchline.engine.feeds import Feed
from batchline.engine.fetch import Fetcher, Flavour, Place, Skipped, noted
from batchline.engine.held import held_objects, is_generator, preserved
from batchline.engine.iterator import LoaderIterator
from batchline.engine.options import Options
from batchline.engine.ordering import Ordering
from batchline.engine.plans import Epoch, Shard, Task
from batchline.engine.progress import STATE_VERSION, Progress, check_state, refusal
from batchline.engine.report import Report
from batchline.engine.sharding import resolve_shard
from batchline.engine.skipping import SkippingFetcher
from batchline.engine.streams import REQUEST, StreamFetcher, is_running, is_stream
from batchline.errors import warn, whole_number
from batchline.kernels import usable_cores
from batchline.seeding import derive_key, preserved_globals
from batchline.sources.base import Work
from batchline.sources.wrapped import check_sources

_serials = count()
MAX_SPARES = 1024
_USED_UP = (
    "This stream is an iterator that an earlier epoch has used up, or read ahead in. Pass a "
    "function that makes a new iterator at each call, or keep one iter(loader) for the whole run."
)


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
    executor: Any
    on_error: str
    max_errors: int
    return_step: bool
    shuffle_buffer: int

    def _set_up(self, options: Options, shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
        self._options = options
        for name, value in vars(options).items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)
        self._is_stream = is_stream(self.dataset)
        self._ordering = Ordering(self.dataset, shuffle, sampler, batch_sampler)
        self._check_options(options)
        self._progress, self._report = Progress(), Report()
        self._errors: list[Skipped] = []
        self._shard: Shard | None = None
        self._warned: set[str] = set()
        self._signs: set[Hashable] = set()
        self._stream_had_rows = False
        self._live: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        # Persistent workers. The name is torch's, since Lightning clears it to stop them.
        self._iterator: Any = None
        if self._options.shard is not True:
            self._check_source()

    def _check_options(self, options: Options) -> None:
        if options.seed is not None and not self.in_order:
            raise ValueError(
                "seed= fixes the order of batches, so it cannot go with in_order=False"
            )
        if options.shard and self._ordering.by_rank:
            raise ValueError("shard= and a DistributedSampler would shard twice: give only one")
        if not isinstance(options.executor, str) and not self.num_workers:
            raise ValueError("a RayExecutor needs num_workers=, the number of actors to start")
        if options.shuffle_buffer and not self._is_stream:
            raise ValueError(
                "shuffle_buffer is for streams. This dataset has indices: use shuffle=True"
            )
        if self._is_stream and options.on_error == "skip":
            raise ValueError(
                "on_error='skip' needs a dataset with indices: a stream that has raised cannot go "
                "on. Catch the error inside the stream."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if not type(self).__module__.startswith("batchline."):
            pass  # the attribute is the subclass's own
        elif name in ("epoch", "errors", "seed"):
            remedy = "call set_epoch" if name == "epoch" else "make a new loader"
            raise AttributeError(f"{name} cannot be assigned: {remedy}")
        elif "_options" in vars(self) and name in vars(self._options):
            options = replace(self._options, **{name: value})
            self._check_options(options)
            self._options = options
        super().__setattr__(name, value)

    # What a front end supplies.

    def _flavour(self) -> Flavour:
        raise NotImplementedError

    def _custom_collate(self) -> Callable[[Any], Any] | None:
        raise NotImplementedError

    def _reads_whole_stream(self) -> bool:
        return True

    def _delivering(self, feed: Feed) -> Feed:
        return feed

    # Epochs.

    def __len__(self) -> int:
        """The number of steps in a whole epoch, on this rank and every other."""
        total = len(self.dataset if self._is_stream else self._ordering)
        return self._my_shard().steps(total, self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Any:
        return self._new_iterator(None)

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
        """Make `epoch` the next to run. Naming the epoch of a loaded state keeps its position."""
        self._progress.set_epoch(whole_number("epoch", epoch, minimum=0))

    def cycle(self) -> Iterator[Any]:
        """Batches without end, epoch after epoch."""
        while True:
            empty = self._progress.upcoming[1] == 0
            for batch in self:
                empty = False
                yield batch
            if empty:
                raise ValueError(
                    "cannot cycle: an epoch has no batches. The dataset is empty, or smaller than "
                    "one step under drop_last=True."
                )

    def peek(self) -> Any:
        """A batch to look at, made in this process. Moves no position and no random generator."""
        if self._is_stream and is_running(self.dataset):
            raise TypeError("cannot peek at an iterator without using up its rows: pass a reader")
        held = held_objects((self.dataset, self._custom_collate(), self._options.batch_transform))
        with preserved_globals(), preserved(value for _, value in held if is_generator(value)):
            epoch, tasks = self._upcoming_tasks()
            task = REQUEST if tasks is None else next(tasks, None)
            result = task and noted(self._fetcher().open(epoch, Place.CALLER).fetch(task))
        if result is None or result.ended:
            raise ValueError("there is no batch to peek at: the epoch is empty")
        return result.batch

    @property
    def errors(self) -> list[Skipped]:
        """This rank's skipped samples in the latest epoch, each with `index` and `error`."""
        if "errors" in vars(self):
            return vars(self)["errors"]  # type: ignore[no-any-return]
        return self._errors

    @errors.setter
    def errors(self, value: Any) -> None:
        vars(self)["errors"] = value  # a subclass's own

    def report(self) -> Report:
        """The path taken and why, time spent waiting, padding, and advice. Print it."""
        return Report(**vars(self._report))

    def close(self) -> None:
        """Stop all workers now. Never required, and the loader can still be used afterwards."""
        for iterator in list(self._live):
            iterator.close()
        if isinstance(self._iterator, Crew):
            self._iterator.close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # State.

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch: a few JSON values, alike on every rank."""
        epoch, cursor = self._progress.position
        state = {"version": STATE_VERSION, "epoch": epoch, "cursor": cursor, **self._identity()}
        if self._order_is_checked():  # even as None: some checkpoint formats load only known keys
            state["digest"] = (
                self._ordering.listing(state["seed"], epoch).digest if cursor else None
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`. Iterators that have started will raise.

        Workers, executor, batch size and world size may differ from the saved run's. A state that
        is damaged, or was saved for other data, another seed or another sampler, is refused with
        a ValueError, and nothing changes.
        """
        self._load_state(state, self._identity())

    def _load_state(self, state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        check_state(state, identity)
        seed, epoch, cursor = identity["seed"], int(state["epoch"]), int(state["cursor"])
        if cursor and seed is None:
            warn(f"Without seed= a loader cannot resume mid-epoch, so epoch {epoch} starts again.")
            cursor = 0
        elif cursor and self._is_stream:
            warn(
                f"A stream cannot seek: resuming will read and discard its first {cursor:,} rows. "
                "That is exact if its order does not depend on earlier epochs or outside events."
            )
        elif cursor:
            if self._order_is_checked():
                saved, now = state.get("digest"), self._ordering.listing(seed, epoch).digest
                if saved != now:
                    raise refusal(
                        epoch,
                        f"for an order with digest {saved}, but the sampler now gives {now}",
                        "sampler",
                    )
            if cursor >= (total := self._ordering.count(seed, epoch)):
                raise ValueError(
                    f"cannot resume: the state is damaged: its cursor is {cursor:,}, but an epoch "
                    f"ends at {total:,}"
                )
        self._progress.load(epoch, cursor)

    def _identity(self) -> dict[str, Any]:
        """What a state must agree with."""
        if self._is_stream:
            order = f"a stream with shuffle_buffer={self._options.shuffle_buffer}"
            return {"seed": self._options.seed, "length": None, "order": order}
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        return {"seed": self._options.seed, "length": length, "order": self._ordering.describe()}

    def _order_is_checked(self) -> bool:
        """Whether states carry a digest of the order. One that differs by rank cannot be."""
        return (
            self._options.seed is not None and self._ordering.foreign and not self._ordering.by_rank
        )

    # Starting an epoch.

    def _new_iterator(self, feed: Feed | None, setup_seconds: float = 0.0) -> LoaderIterator:
        iterator = LoaderIterator(self, feed, setup_seconds)
        self._live.add(iterator)
        return iterator

    def _seeded_feed(self) -> Feed:
        self._check_source()
        self._progress.move_forward(self._ordering.announced_epoch())
        epoch, tasks = self._seeded_tasks(*self._progress.upcoming)
        crew = self._crew(lambda: derive_key(epoch.key, "workers", epoch.shard.rank) >> 2)
        return self._delivering(crew.feed(self, epoch, tasks))

    def _seeded_tasks(self, number: int, cursor: int) -> tuple[Epoch, Iterator[Task] | None]:
        assert self._options.seed is not None
        shard, key = self._my_shard(), derive_key(self._options.seed, number, *self._ordering.ranks)
        if self._is_stream:
            return self._epoch(key, number=number, cursor=cursor, shard=shard), None
        spares = (
            self._spares(self._ordering.keys(self._options.seed, number))
            if self._options.on_error == "skip"
            else ()
        )
        size = self.batch_size or 1
        tasks = self._ordering.tasks(
            self._options.seed, number, cursor, size, shard, self.drop_last
        )
        return self._epoch(key, spares=spares, shard=shard), tasks

    def _upcoming_tasks(self) -> tuple[Epoch, Iterator[Task] | None]:
        return self._seeded_tasks(*self._progress.position)

    def _epoch(self, key: int, **details: Any) -> Epoch:
        return Epoch(key, next(_serials), **details)

    def _spares(self, keys: Iterator[Any]) -> list[Any]:
        """Enough of an epoch's first keys that one must load, if the error budget holds."""
        return list(islice(keys, min(self._options.max_errors + 1, MAX_SPARES)))

    def _crew(self, base_seed: Callable[[], int]) -> Crew:
        """New workers, or the persistent ones, whose previous epoch then ends."""
        if not (self.persistent_workers and self.num_workers):
            return Crew(base_seed())
        for iterator in list(self._live):
            if iterator._feed is not None:
                iterator.close()
        if not (isinstance(self._iterator, Crew) and self._iterator.usable):
            self._iterator = Crew(base_seed())
        return self._iterator

    def _fetcher(self) -> Fetcher:
        batched = self.batch_size is not None or self._ordering.whole_batches
        common = (
            self._flavour(),
            self.dataset,
            self._custom_collate(),
            self._options.batch_transform,
            batched,
        )
        if not self._is_stream:
            kind = SkippingFetcher if self._options.on_error == "skip" else Fetcher
            return kind(*common, seeded=self._options.seed is not None)
        return StreamFetcher(
            *common,
            seeded=self._options.seed is not None,
            size=self.batch_size or 1,
            drop_last=self.drop_last,
            shuffle_buffer=self._options.shuffle_buffer,
            whole=self._reads_whole_stream(),
        )

    def _my_shard(self) -> Shard:
        if self._options.shard is not True:
            return resolve_shard(self._options.shard)
        self._shard = self._shard or resolve_shard(True)
        return self._shard

    def _check_source(self) -> None:
        world_size = self._my_shard().world_size
        check_sources(
            self.dataset,
            rows_per_step=self.batch_size and self.batch_size * world_size,
            sequential=self._ordering.sequential and self.in_order,
            skipping=self._options.on_error == "skip",
        )
        if self._stream_had_rows and is_running(self.dataset):
            raise RuntimeError(_USED_UP)

    # What iterators and crews report back.

    def _note_path(self, fetcher: Fetcher | None, declined: str | None) -> None:
        report = self._report
        work = Work.USER if fetcher is None else fetcher.work
        report.reason = declined
        report.path = "one sample at a time" if declined else _PATHS[work]
        report._pure = work is Work.GATHER and self._options.batch_transform is None
        report._bucketed = self._ordering.whole_batches
        report._cores = usable_cores()

    def _note_stream(self, task: Task, ended: bool) -> None:
        if len(task[1]):
            self._stream_had_rows = True
        elif ended and self._stream_had_rows and self._reads_whole_stream() and task is not REQUEST:
            raise RuntimeError(_USED_UP)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_live": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _live=weakref.WeakSet())


_PATHS = {
    Work.GATHER: "one gather a column",
    Work.DECODE: "decoded straight into the batch",
    Work.USER: "one call to the source's take",
}
