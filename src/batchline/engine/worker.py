"""What a worker does: set itself up as torch's would, then answer tasks."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchline.diagnostics import hazards
from batchline.diagnostics.stopwatch import SCHEDULER_FILE
from batchline.engine.feeds import Message
from batchline.engine.fetch import Fetcher, Place
from batchline.engine.foresight import Tally
from batchline.engine.result import Result, result_of
from batchline.engine.skipping import SkippingFetcher
from batchline.engine.spec import Epoch, Recipe
from batchline.engine.stream_fetch import StreamFetcher, Transformer
from batchline.executors.base import WorkerContext
from batchline.generators import States, global_generators, preserved_globals
from batchline.seeding import derive_key
from batchline.signature import files_read
from batchline.steps import Task
from batchline.tensors import loaded_torch


def open_fetcher(
    recipe: Recipe, epoch: Epoch, place: Place, like: Fetcher | None = None
) -> Fetcher:
    """A fetcher for one epoch. It has a fresh look at the dataset, or sees what `like` saw."""
    kind = StreamFetcher if recipe.stream else SkippingFetcher if recipe.skipping else Fetcher
    return (Transformer if recipe.dataset is None else kind)(recipe, epoch, place, like)


@dataclass
class LoadingJob:
    """The `Job` that executors run for a loader.

    Attributes:
        frozen: For threads, a fetcher whose view of the dataset they are to keep.
    """

    recipe: Recipe
    worker_init_fn: Callable[[int], object] | None
    base_seed: int
    frozen: Fetcher | None = None

    def start(self, context: WorkerContext) -> Callable[[Message], Any]:
        recipe, watch = self.recipe, None
        if context.own_process:
            _set_up_process(self.base_seed, context.worker, context.cores)
            seed = self.base_seed + context.worker
            recipe.backend.enter_worker(context.worker, context.count, seed, recipe.dataset)
            # User code could keep a batch, and must never see memory that will be reused.
            if context.allocate and recipe.collate_fn is None and recipe.transform is None:
                recipe.backend.collate_into(context.allocate)
            others = context.forked and context.count > 1
            watch = hazards.Watch(recipe.dataset, forked_with_others=others)
        if self.worker_init_fn is not None:
            self.worker_init_fn(context.worker)
        if watch:
            watch.begin()
        return _Worker(self, watch, context.worker).answer


class _Worker:
    def __init__(self, job: LoadingJob, watch: hazards.Watch | None, number: int) -> None:
        self._recipe, self._frozen, self._watch, self._number = (
            job.recipe,
            job.frozen,
            watch,
            number,
        )
        self._fetch: Callable[[Task], Any] | None = None
        self._answered, self._notes_files = 0, watch is not None
        blocks = job.recipe.blocks
        self._tally = Tally(blocks) if blocks and watch else None  # the loader counts its own

    def answer(self, message: Message) -> Any:
        epoch, task, is_early = message
        if epoch is not None:
            self._epoch, self._fetch = epoch, None
        if self._recipe.blocks and task.expected is not None:
            self._recipe.blocks.expect(task.expected)
        if is_early and self._notes_files:
            with files_read() as files:
                result = result_of((self._fetch or self._open())(task))
            files.pop(SCHEDULER_FILE, None)  # which timing the batch has read
            result.files = files
        else:
            result = (self._fetch or self._open())(task)
        self._answered += 1
        if self._tally and (transfers := self._tally.news()):
            result = result_of(result)
            result.transfers = transfers
        if self._watch and (self._answered <= hazards.WATCHED_BATCHES or type(result) is Result):
            result = result_of(result)
            result.concerns += self._concerns(self._watch, result)
        return result

    def _open(self) -> Callable[[Task], Any]:
        recipe, epoch = self._recipe, self._epoch
        if recipe.stream:
            self._fetch = lambda task: Result(ended=True)  # should opening it fail
            if not recipe.read_once:  # the workers' positions repeat
                epoch = epoch._replace(key=derive_key(epoch.key, self._number))
        place = Place.THREAD if self._watch is None else Place.PROCESS
        self._fetch = open_fetcher(recipe, epoch, place, self._frozen).fetch
        return self._fetch

    def _concerns(self, watch: hazards.Watch, result: Result) -> Iterator[hazards.Concern]:
        recipe, early = self._recipe, self._answered <= hazards.WATCHED_BATCHES
        if early:
            yield from watch.shared_files()
        if not recipe.stream:  # a stream's workers may rightly shuffle alike
            if early and self._answered > 1:  # reseeding for sample 0 can look like drawing on
                yield from watch.shared_generators()
        elif recipe.read_once:
            if self._answered == 1 and not recipe.backend.consulted("num_workers"):
                yield from watch.divided_stream()
        elif not recipe.backend.consulted("id") and result.reading:
            if result.ended:
                yield from hazards.whole_stream(
                    recipe.dataset, result.reading.stop, self._epoch.key
                )
            elif self._answered == 1:
                yield from hazards.repeated_stream(result.batch, self._epoch.key)


class InTurns:
    """Fetches in this process, under the global generators of each of torch's workers in turn."""

    def __init__(self, fetch: Callable[[Task], Any], base_seed: int, workers: int) -> None:
        self._fetch, self._states = fetch, deque[States]()
        with preserved_globals():
            for worker in range(workers):
                _seed_generators(base_seed, worker)
                self._states.append(global_generators().save())

    def __call__(self, task: Task) -> Any:
        generators = global_generators()
        outside = generators.save()
        generators.restore(self._states.popleft())
        try:
            return self._fetch(task)
        finally:
            self._states.append(generators.save())
            generators.restore(outside)


def _seed_generators(base_seed: int, worker: int) -> None:
    """Give the global generators the seeds that they would have in torch's worker."""
    random.seed(base_seed + worker)
    words = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(words).generate_state(4))
    if torch := loaded_torch():
        torch.default_generator.manual_seed(base_seed + worker)


def _set_up_process(base_seed: int, worker: int, cores: int) -> None:
    _seed_generators(base_seed, worker)
    if torch := loaded_torch():
        torch.set_num_threads(cores)
        torch.manual_seed(base_seed + worker)  # those of its devices too
