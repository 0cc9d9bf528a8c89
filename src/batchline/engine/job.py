"""What a worker does: set itself up as torch's would, then answer tasks."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchline.engine.fetch import Fetcher, Noted, Place, noted
from batchline.engine.hazards import WATCHED_BATCHES, Concern, Watch, repeated_stream, whole_stream
from batchline.engine.plans import Epoch, Task
from batchline.engine.streams import StreamFetcher
from batchline.executors.base import Seat
from batchline.seeding import derive_key
from batchline.tensors import loaded_torch


@dataclass
class LoadingJob:
    """The `Job` that executors run for a loader. Its messages are `(epoch, task)`."""

    fetcher: Fetcher
    worker_init_fn: Callable[[int], object] | None
    base_seed: int

    def start(self, seat: Seat) -> Callable[[tuple[Epoch, Task]], Any]:
        fetcher, watch = self.fetcher, None
        if seat.own_process:
            _seed_process(self.base_seed, seat.worker)
            seed = self.base_seed + seat.worker
            fetcher.flavour.enter_worker(seat.worker, seat.count, seed, fetcher.dataset)
            # User code could keep a batch, and must never see memory that will be reused.
            if seat.allocate and fetcher.collate_fn is None and fetcher.transform is None:
                fetcher.flavour.collate_into(seat.allocate)
            watch = Watch(fetcher.dataset, forked_with_others=seat.forked and seat.count > 1)
        if self.worker_init_fn is not None:
            self.worker_init_fn(seat.worker)
        if watch:
            watch.begin()
        return _Worker(fetcher, watch, seat.worker).answer


class _Worker:
    def __init__(self, fetcher: Fetcher, watch: Watch | None, number: int) -> None:
        self._fetcher, self._watch, self._number = fetcher, watch, number
        self._serial, self._answered = -1, 0
        self._fetch: Callable[[Task], Any] = _ended

    def answer(self, message: tuple[Epoch, Task]) -> Any:
        epoch, task = message
        if epoch.serial != self._serial:
            self._serial, self._fetch = epoch.serial, _ended  # should opening the dataset fail
            place = Place.THREAD if self._watch is None else Place.PROCESS
            if isinstance(self._fetcher, StreamFetcher) and not self._fetcher.whole:
                epoch = epoch._replace(key=derive_key(epoch.key, self._number))  # positions repeat
            try:
                self._fetch = self._fetcher.open(epoch, place).quickest()
            except Exception:
                if not isinstance(self._fetcher, StreamFetcher):
                    self._serial = -1
                raise
        result = self._fetch(task)
        self._answered += 1
        if self._watch and (self._answered <= WATCHED_BATCHES or type(result) is Noted):
            result = noted(result)
            result.concerns += self._concerns(self._watch, result)
        return result

    def _concerns(self, watch: Watch, result: Noted) -> Iterator[Concern]:
        fetcher, early = self._fetcher, self._answered <= WATCHED_BATCHES
        if early:
            yield from watch.shared_files()
        if not isinstance(fetcher, StreamFetcher):  # a stream's workers may rightly shuffle alike
            if early and self._answered > 1:  # reseeding for sample 0 can look like drawing on
                yield from watch.shared_generators()
        elif fetcher.whole:
            if self._answered == 1 and not fetcher.flavour.consulted("num_workers"):
                yield from watch.divided_stream()
        elif not fetcher.flavour.consulted("id") and result.task:
            if result.ended:
                yield from whole_stream(fetcher.dataset, len(result.task[1]), self._serial)
            elif self._answered == 1:
                yield from repeated_stream(result.batch, self._serial)


def _ended(task: Task) -> Noted:
    return Noted(ended=True)


def _seed_process(base_seed: int, worker: int) -> None:
    """Give the global generators the seeds that they would have in torch's worker."""
    random.seed(base_seed + worker)
    words = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(words).generate_state(4))
    if torch := loaded_torch():
        torch.set_num_threads(1)
        torch.manual_seed(base_seed + worker)
