"""What a seeded loader shows to trainers, and how it recognises what they hand back.

Trainers announce epochs only through `loader.sampler.set_epoch`. To shard a loader or to predict
with it, they wrap that sampler and build the loader again. Nothing here imports a trainer.
"""

import copy
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import distributed
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, SequentialSampler

from batchline.engine.iterator import LoaderIterator
from batchline.engine.ordering import Ordering
from batchline.engine.plans import Shard, key_list
from batchline.engine.progress import Progress
from batchline.engine.report import Report
from batchline.engine.sharding import resolve_shard
from batchline.errors import warn


@dataclass
class _Resume:
    by_lightning: bool = False
    repeats_epoch: bool = False


class Relay(Sampler[Any]):
    """A seeded loader's `sampler`. It passes epochs on, and iterates the order before sharding.

    It is not one of torch's two usual samplers, which Lightning would throw away. Any other it
    wraps, and so the rebuilt loader can find out what the first one was asked for.
    """

    def __init__(self, ordering: Ordering, progress: Progress, report: Report, seed: int) -> None:
        self.ordering, self.progress, self.report, self.seed = ordering, progress, report, seed
        self.data_source = ordering.dataset
        self.alike_on_all_ranks = False
        self._resume = _Resume()  # shared with copies
        self._rows = ordering
        if ordering.whole_batches:  # beside a batch sampler of any other kind, torch's is unused
            inner = ordering.sampler.sampler if type(ordering.sampler) is BatchSampler else None
            self._rows = Ordering(ordering.dataset, False, inner, None)

    def set_epoch(self, epoch: int) -> None:
        """Only moves forward, since some trainers count from 0 again after a resume."""
        if not self._resume.by_lightning:
            self.progress.move_forward(epoch)
        if self.alike_on_all_ranks and (ranks := _world_size()) > 1:
            self.alike_on_all_ranks = False
            warn(
                f"Nothing shards this loader, so all {ranks} ranks get the same batches. Give it "
                "shard=True, or shard=(0, 1) if each rank should read the whole of its dataset."
            )

    def note_load(self) -> None:
        """If Lightning has just restored the position, allow for the way in which it goes on.

        From an epoch's end, with `max_steps`, it enters that epoch again for one batch, and its
        epoch numbers are one too high ever after. No call tells of this, but its loop does.
        """
        self._resume.by_lightning = self._resume.repeats_epoch = False
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "_load_combined_loader_states":
                loop, (epoch, cursor) = frame.f_locals["self"], self.progress.upcoming
                self._resume.by_lightning = True
                if loop.epoch_loop.batch_progress.is_last_batch:
                    epochs = loop.epoch_progress.total
                    self._resume.repeats_epoch = epochs.completed < epochs.processed
                    if cursor:  # cut short by limit_train_batches
                        self.progress.set_epoch(epoch + 1)

    def watching(self, iterator: LoaderIterator) -> LoaderIterator:
        """`iterator`, emptied if it is for an epoch that Lightning has already finished."""
        if self._resume.repeats_epoch:
            self._resume.repeats_epoch, iterator._over = False, True
        return iterator

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        yield from self._rows.keys(self.seed, self.progress.epoch)


class _Unused(Relay, SequentialSampler):
    """Beside a batch sampler, where trainers expect the `SequentialSampler` that torch has."""


class _Sharded(Relay, DistributedSampler[Any]):
    """Trainers leave a loader with one of these as it is, instead of sharding it again."""


class _Batches(BatchSampler):
    """Stands for torch's own class given as `batch_sampler=`, which Lightning would drop."""


def install_relay(loader: Any) -> None:
    """Replace the samplers that a seeded loader shows. Its engine goes by `_ordering` instead."""
    ordering, batches = loader._ordering, loader.batch_sampler
    plain_batches = type(ordering.sampler) is BatchSampler and ordering.whole_batches
    kind = _Unused if ordering.whole_batches and not plain_batches else Relay
    if loader.shard or ordering.by_rank:
        kind = _Sharded
    relay = kind(ordering, loader._progress, loader._report, loader.seed)
    # Through `vars`, since torch freezes these attributes and Lightning replays assignments.
    shown = vars(loader)
    shown["sampler"] = relay
    # Accelerate takes this one into a stock loader, and does the sharding there.
    inner = copy.copy(relay)
    if plain_batches:
        shown["batch_sampler"] = _Batches(inner, batches.batch_size, batches.drop_last)
    elif batches is not None and not ordering.whole_batches:
        vars(batches)["sampler"] = inner
    # A sampler from elsewhere may shard in a way that cannot be seen.
    order = batches._batch_sampler.ordering if is_recorder(batches) else ordering
    relay.alike_on_all_ranks = kind is not _Sharded and not order.foreign


class Rebuild(NamedTuple):
    """What lies behind the samplers that a trainer passes when it builds a loader again.

    Attributes:
        relay: The first loader's.
        shard: The share that the trainer wants this process to have, if it wants one.
    """

    relay: Relay
    shard: tuple[int, int] | None


def recognise(dataset: Any, seed: int | None, sampler: Any, batch_sampler: Any) -> Rebuild | None:
    """The rebuild that these arguments are part of, if they are."""
    shard = None
    if type(batch_sampler) is _Batches:
        sampler = batch_sampler.sampler
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        shard = sampler.rank, sampler.num_replicas
        sampler = getattr(sampler.dataset, "_sampler", None)
    if isinstance(sampler, Relay) and sampler.data_source is dataset and sampler.seed == seed:
        return Rebuild(sampler, shard)
    return None


def is_recorder(batch_sampler: object) -> bool:
    """Whether this is the wrapper with which Lightning's `predict` notes each batch's indices."""
    return type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


def record_own_share(recorder: Any, dataset: Any, seed: int, shard: Any) -> None:
    """Shard beneath a recorder, so that it notes this rank's rows, and none is predicted twice."""
    ordering = Ordering(dataset, False, None, recorder._batch_sampler)
    recorder._batch_sampler = Share(ordering, seed, resolve_shard(shard))


class Share:
    """One rank's batches of a batch sampler's first epoch, without filler."""

    def __init__(self, ordering: Ordering, seed: int, shard: Shard) -> None:
        self.ordering, self._seed, self._shard = ordering, seed, shard

    def __len__(self) -> int:
        return len(range(self._shard.rank, len(self.ordering), self._shard.world_size))

    def __iter__(self) -> Iterator[list[Any]]:
        tasks = self.ordering.tasks(self._seed, 0, 0, 1, self._shard, drop_last=False)
        return (key_list(keys) for keys, _, num_real, *_ in tasks if num_real)


def _world_size() -> int:
    running = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if running else 1
