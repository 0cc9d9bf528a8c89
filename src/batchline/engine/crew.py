"""Choosing where batches are made, and keeping the workers that make them."""

import os
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from batchline.engine.feeds import Feed, Inline, Prefetch
from batchline.engine.fetch import Fetcher, Noted, Place
from batchline.engine.job import LoadingJob
from batchline.engine.plans import Epoch, Task
from batchline.engine.streams import REQUEST, StreamFetcher, Transformer, is_running
from batchline.executors.base import Executor, Job
from batchline.seeding import preserved_globals
from batchline.sources.base import Work
from batchline.structure import leaves

if TYPE_CHECKING:
    from batchline.engine.loader import Loader

_THREAD_WORTHY_BYTES = 1 << 20  # a smaller gather takes less time than handing it to a thread


class Crew:
    """The workers of one epoch, or of every epoch if they are persistent.

    Attributes:
        base_seed: What the workers' global generators are seeded from.
        passes: How many epochs the crew has begun.
        iterator: Refers weakly to the iterator that persistent workers are serving.
    """

    def __init__(self, base_seed: int) -> None:
        self.base_seed, self.passes = base_seed, 0
        self.iterator: weakref.ref[Any] | None = None
        self._executors: dict[str, Executor] = {}
        self._pid = os.getpid()

    @property
    def usable(self) -> bool:
        executors = self._executors.values()
        return self._pid == os.getpid() and not any(executor.closed for executor in executors)

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()

    def feed(self, loader: "Loader", epoch: Epoch, tasks: Iterator[Task] | None) -> Feed:
        """Start on an epoch: `tasks`, or the loader's stream if there are none."""
        self.passes += 1
        fetcher = loader._fetcher()
        if isinstance(fetcher, StreamFetcher):
            loader._note_path(None, "a stream has no indices")
            return self._stream_feed(loader, fetcher, epoch)
        assert tasks is not None
        opened = fetcher.open(epoch, Place.CALLER)
        loader._note_path(opened, opened.declined)
        kind = next(iter(self._executors), None) or _choose(loader, opened)
        if kind != "inline":
            return self._prefetch(loader, kind, loader.num_workers, fetcher, epoch, tasks)
        loader._report.executor, loader._report.workers = "inline", 0
        lookahead = loader.num_workers * (loader.prefetch_factor or 0)
        return Inline(tasks, opened.quickest(), lookahead, fetcher.seeded)

    def _stream_feed(self, loader: "Loader", fetcher: StreamFetcher, epoch: Epoch) -> Feed:
        workers, kind = loader.num_workers, _named_kind(loader) or "processes"
        if not workers:
            return Inline(
                repeat(REQUEST), fetcher.open(epoch, Place.CALLER).fetch, 0, fetcher.seeded
            )
        if not fetcher.whole:
            return self._prefetch(loader, kind, workers, fetcher, epoch, repeat(REQUEST))
        # One worker reads and collates, and the rest transform. A running iterator cannot be
        # copied to a process, and a thread's random draws cannot be seeded.
        reader = replace(fetcher, transform=None)
        batches: Feed
        place = "threads" if kind == "threads" or is_running(fetcher.dataset) else "processes"
        if place == "threads" and fetcher.seeded:
            batches = Inline(repeat(REQUEST), reader.open(epoch, Place.CALLER).fetch, seeded=True)
        else:
            batches = self._prefetch(loader, place, 1, reader, epoch, repeat(REQUEST), "reader")
        if fetcher.transform is None:
            return batches
        transformer = Transformer(
            fetcher.flavour, None, None, fetcher.transform, seeded=fetcher.seeded
        )
        return self._prefetch(
            loader, kind, workers, transformer, epoch, _Relay(batches), upstream=batches
        )

    def _prefetch(
        self,
        loader: "Loader",
        kind: str,
        workers: int,
        fetcher: Fetcher,
        epoch: Epoch,
        tasks: Iterator[Task],
        role: str | None = None,
        upstream: Feed | None = None,
    ) -> Feed:
        depth = loader.prefetch_factor or 2
        if (role or kind) not in self._executors:
            job = LoadingJob(fetcher, loader.worker_init_fn, self.base_seed)
            self._executors[role or kind] = _start(loader, kind, job, workers, depth)
        loader._report.executor, loader._report.workers = kind, workers
        return Prefetch(
            self._executors[role or kind],
            epoch,
            tasks,
            depth=depth,
            timeout=loader.timeout,
            in_order=loader.in_order or upstream is not None,
            redo=fetcher.seeded and not isinstance(fetcher, StreamFetcher),
            keep=loader.persistent_workers,
            upstream=upstream,
        )


class _Relay(Iterator[Task]):
    """A stream's batches, as tasks for a `Transformer`."""

    def __init__(self, batches: Feed) -> None:
        self._batches, self._ended = batches, False

    def __next__(self) -> Task:
        if self._ended:
            raise StopIteration
        result: Noted = self._batches.next()[1]
        self._ended = result.ended
        return result, (), 0, 0, 0


def _named_kind(loader: "Loader") -> str | None:
    if not isinstance(loader._options.executor, str):
        return "ray"
    return None if loader._options.executor == "auto" else loader._options.executor


def _choose(loader: "Loader", fetcher: Fetcher) -> str:
    if not loader.num_workers:
        return "inline"
    if kind := _named_kind(loader):
        return kind
    if fetcher.work is Work.USER or fetcher.transform or loader.worker_init_fn:
        return "processes"
    if fetcher.work is Work.DECODE:
        return "threads"
    return (
        "threads"
        if _row_bytes(fetcher) * (loader.batch_size or 1) >= _THREAD_WORTHY_BYTES
        else "inline"
    )


def _row_bytes(fetcher: Fetcher) -> int:
    """The size of the first row, counting only what is in main memory."""
    try:
        row = fetcher.wrapped.take(np.zeros(1, np.int64))  # type: ignore[union-attr]
    except Exception:
        return 0
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves(row) if getattr(leaf, "is_cpu", True))


def _start(loader: "Loader", kind: str, job: Job, workers: int, depth: int) -> Executor:
    if kind == "threads":
        from batchline.executors.threads import Threads

        with preserved_globals():  # a worker_init_fn written for processes will seed them
            return Threads(job, workers)
    if kind == "processes":
        from batchline.executors.processes import Processes

        return Processes(job, workers, depth, loader.multiprocessing_context)
    return loader._options.executor._start(job, workers)  # type: ignore[no-any-return]
