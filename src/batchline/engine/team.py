"""Choosing where a spec's batches are made, and starting the workers that make them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchline.diagnostics.monitor import Route
from batchline.diagnostics.outline import Outline
from batchline.engine.feeds import Feed, Inline, Prefetch, StandingIn
from batchline.engine.fetch import Fetcher, Place
from batchline.engine.foresight import fetching_ahead
from batchline.engine.schedule import Agenda
from batchline.engine.spec import Epoch, Recipe, Spec
from batchline.engine.streams import NO_INDICES, StreamFeed, StreamOrder, is_running
from batchline.engine.worker import InTurns, LoadingJob, open_fetcher
from batchline.executors.base import Executor
from batchline.generators import preserved_globals
from batchline.sources.base import Work
from batchline.steps import Task
from batchline.structure import leaves

_THREAD_WORTHY_BYTES = 1 << 20  # a smaller gather takes less time than handing it to a thread


class Team:
    """The executors that serve one spec, for one epoch or for many.

    Attributes:
        route: That of the latest epoch.
    """

    def __init__(self, spec: Spec, base_seed: int) -> None:
        self.spec, self.route, self._base_seed = spec, Route(Work.USER, None), base_seed
        self._executors: dict[str, Executor] = {}
        self._frozen: Fetcher | None = None

    @property
    def has_workers(self) -> bool:
        return bool(self._executors)

    @property
    def broken(self) -> bool:
        return any(executor.closed for executor in self._executors.values())

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()

    def feed(self, spec: Spec, agenda: Agenda, frozen: bool) -> Feed:
        """An epoch's batches. A `Prefetch` has yet to be filled.

        Args:
            frozen: Where "auto" does without processes, go on reading the dataset as it is now,
                as the copies in those would.
        """
        self.spec, recipe, workers, epoch = spec, spec.recipe, spec.workers, agenda.epoch
        if isinstance(spec.order, StreamOrder):
            return StreamFeed(self._stream_feed(agenda), spec.order, recipe, epoch, agenda.start)
        if self._frozen and self._frozen.epoch.announcement != epoch.announcement:
            self.close()  # what has been told a new epoch must be looked at again
            self._frozen, self._executors = None, {}
        # Only a look: the epoch that it is given may not have begun.
        untold = epoch._replace(announcement=recipe.audience.latest)
        fetcher = open_fetcher(recipe, untold, Place.CALLER, self._frozen)
        kind = next(iter(self._executors), None) or self._choose(fetcher, epoch)
        bypassed = workers.number and workers.executor == "auto" and kind != "processes"
        if frozen and bypassed and not self._frozen:
            if fetcher.freeze():
                self._frozen = fetcher
            else:
                kind = "processes"
        self.route = Route(fetcher.work, fetcher.outline)
        processes = 0 if kind in ("inline", "threads") else workers.number
        agenda = agenda._replace(tasks=fetching_ahead(agenda.tasks, spec, processes))
        if kind != "inline":
            return self._prefetch(kind, workers.number, recipe, epoch, agenda.tasks)
        lookahead = workers.number * (workers.prefetch_factor or 0)
        if not (bypassed and fetcher.work is Work.USER):
            return Inline(agenda.tasks, fetcher, lookahead)

        def start_workers(tasks: Iterator[Task]) -> Feed:
            job = LoadingJob(recipe, None, self._base_seed, self._frozen)
            processes = self._start("processes", job, workers.number)
            return Prefetch(processes, workers._replace(persistent=False), epoch, tasks).fill()

        fetch: Callable[[Task], Any] = fetcher.fetch
        if not epoch.seeded:
            fetch = InTurns(fetch, self._base_seed, workers.number)
        return StandingIn(agenda.tasks, fetcher, lookahead, fetch, start_workers, not epoch.seeded)

    def _choose(self, fetcher: Fetcher, epoch: Epoch) -> str:
        workers = self.spec.workers
        if not workers.number:
            return "inline"
        if workers.executor != "auto":
            return self._named_kind()
        if self.spec.recipe.transform or workers.init_fn:
            return "processes"
        if fetcher.work is Work.USER:
            # A persistent worker's generators go on from batches that it made in vain.
            is_foreseen = epoch.seeded or (workers.in_order and not workers.persistent)
            only_draws = fetcher.program and fetcher.program.is_light
            return "inline" if only_draws and is_foreseen else "processes"
        if fetcher.work is Work.DECODE:
            return "threads"
        large = _row_bytes(fetcher) * epoch.batching.size >= _THREAD_WORTHY_BYTES
        return "threads" if large else "inline"

    def _named_kind(self) -> str:
        executor = self.spec.workers.executor
        return (
            "processes" if executor == "auto" else executor if isinstance(executor, str) else "ray"
        )

    def _stream_feed(self, agenda: Agenda) -> Feed:
        recipe, number, epoch = self.spec.recipe, self.spec.workers.number, agenda.epoch
        kind, self.route = self._named_kind(), Route(Work.USER, Outline(NO_INDICES))

        def read(recipe: Recipe, kind: str, readers: int) -> Feed:
            if kind == "inline":
                return Inline(agenda.tasks, open_fetcher(recipe, epoch, Place.CALLER))
            return self._prefetch(kind, readers, recipe, epoch, agenda.tasks, "reader").fill()

        if not number or not recipe.read_once:
            feed = read(recipe, kind if number else "inline", number)
        else:
            # One worker reads and collates, and the rest transform. A running iterator cannot be
            # copied to a process, and a thread's random draws cannot be seeded.
            place = "processes"
            if kind == "threads" or is_running(recipe.dataset):
                place = "inline" if epoch.seeded else "threads"
            feed = read(recipe._replace(transform=None), place, 1)
            if recipe.transform is not None:
                tasks = _BatchesAsTasks(feed)
                feed = self._prefetch(
                    kind, number, recipe.transform_only(), epoch, tasks, None, feed
                )
                feed.fill()
        return feed

    def _prefetch(
        self,
        kind: str,
        number: int,
        recipe: Recipe,
        epoch: Epoch,
        tasks: Iterator[Task],
        role: str | None = None,
        upstream: Feed | None = None,
    ) -> Prefetch:
        workers = self.spec.workers
        if (role or kind) not in self._executors:
            job = LoadingJob(recipe, workers.init_fn, self._base_seed, self._frozen)
            self._executors[role or kind] = self._start(kind, job, number)
        self.route = self.route._replace(executor=kind, workers=number)
        return Prefetch(self._executors[role or kind], workers, epoch, tasks, upstream)

    def _start(self, kind: str, job: LoadingJob, number: int) -> Executor:
        workers = self.spec.workers
        if kind == "threads":
            from batchline.executors.threads import Threads

            with preserved_globals():  # a worker_init_fn written for processes will seed them
                return Threads(job, number)
        if kind == "processes":
            from batchline.executors.processes import Processes

            return Processes(job, number, workers.depth, workers.context)
        assert not isinstance(workers.executor, str)
        return workers.executor.launch(job, number)


class _BatchesAsTasks(Iterator[Task]):
    """A stream's batches, for the workers that transform them."""

    def __init__(self, batches: Feed) -> None:
        self._batches, self._ended = batches, False

    def __next__(self) -> Task:
        if self._ended:
            raise StopIteration
        _, result = self._batches.next()
        self._ended = result.ended
        return Task(result)


def _row_bytes(fetcher: Fetcher) -> int:
    """The size of the first row, counting only what is in main memory."""
    if blocks := fetcher.recipe.blocks:  # to read it would fetch a block in vain
        return int(blocks.stored_sizes.sum() // max(blocks.counts.sum(), 1))
    try:
        row = fetcher.wrapped.take(np.zeros(1, np.int64))  # type: ignore[union-attr]
    except Exception:
        return 0
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves(row) if getattr(leaf, "is_cpu", True))
