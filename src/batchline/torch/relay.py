"""What a seeded loader shows to trainers, and how it recognises what they hand back.

Trainers announce epochs only through `loader.sampler.set_epoch`. To shard a loader or to predict
with it, they wrap that sampler and build the loader again. Nothing here imports a trainer.
"""

import copy
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import distributed
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, SequentialSampler

from batchline.engine.iterator import LoaderIterator
from batchline.engine.loader import Loader
from batchline.engine.ordering import Ordering
from batchline.engine.plans import Shard, key_list
from batchline.engine.progress import Progress
from batchline.engine.report import Report
from batchline.engine.sharding import resolve_shard
from batchline.errors import warn


@dataclass
class _Resume:
    by_lightning: bool = False
    steps_taken: int = 0  # in the resumed epoch, by Lightning's count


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
        """Only moves forward, since some trainers count from 0 again after a resume.

        Fabric's number is ignored: it counts its own passes, whatever state has been loaded. So is
        Lightning's after a resume, as it counts an epoch that was stopped midway twice.
        """
        if not (self._resume.by_lightning or _calling("_FabricDataLoader.__iter__")):
            self.progress.move_forward(epoch)
        if self.alike_on_all_ranks and (ranks := _world_size()) > 1:
            self.alike_on_all_ranks = False
            warn(
                f"Nothing shards this loader, so all {ranks} ranks get the same batches. Give it "
                "shard=True, or shard=(0, 1) if each rank should read the whole of its dataset."
            )

    def note_load(self) -> None:
        """If Lightning has just restored the position, see that it goes on from there."""
        loop = _calling("_FitLoop._load_combined_loader_states")
        self._resume.by_lightning, self._resume.steps_taken = loop is not None, 0
        if loop is None:
            return
        batches, (epoch, cursor) = loop.epoch_loop.batch_progress, self.progress.upcoming
        if batches.is_last_batch:
            _leave_finished_epoch(loop)
            if cursor:  # cut short by limit_train_batches, or by another loader's end
                self.progress.set_epoch(epoch + 1)
        elif cursor and len(loop._combined_loader.flattened) == 1:
            self._resume.steps_taken = batches.current.ready

    def watching(self, iterator: LoaderIterator) -> LoaderIterator:
        """`iterator`, after a warning if Lightning will stop reading it before its end."""
        taken, self._resume.steps_taken = self._resume.steps_taken, 0
        if taken:
            with suppress(NotImplementedError, TypeError):  # with no length, it reads to the end
                _check_steps_left(iterator._loader, taken)
        return iterator

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        yield from self._rows.keys(self.seed, self.progress.epoch)


def _calling(method: str) -> Any:
    """The object whose method of this qualified name has led to the current call, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((f.f_locals["self"] for f in frames if f.f_code.co_qualname == method), None)


def _leave_finished_epoch(loop: Any) -> None:
    """Have Lightning start the next epoch, if its checkpoint was saved between two.

    It does so by itself only from an epoch's end, and without `max_steps`. Otherwise it takes its
    old count of batches into the next epoch, and ends that after one batch.
    """
    epochs = loop.epoch_progress.total
    if epochs.processed == epochs.started:
        loop.epoch_loop.restarting = False
        if epochs.ready == epochs.started:  # not from within on_train_epoch_start
            loop._restarting = False  # the property would overrule this


def _check_steps_left(loader: Loader, taken: int) -> None:
    total = len(loader.dataset if loader._is_stream else loader._ordering)
    epoch, cursor = loader._progress.upcoming
    left = loader._my_shard().steps(total - cursor, loader.batch_size or 1, loader.drop_last)
    if left > (allowed := max(len(loader) - taken, 1)):
        warn(
            f"Epoch {epoch} has {left} steps left, but Lightning will end it after {allowed}, "
            "since it goes by the saved run's count of steps. Resume with the same batch size and "
            "number of devices, or from an epoch's end."
        )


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
    if loader._options.shard or ordering.by_rank:
        kind = _Sharded
    relay = kind(ordering, loader._progress, loader._report, loader._options.seed)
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
    shard, predicting = None, is_recorder(batch_sampler)
    if predicting or type(batch_sampler) is _Batches:
        sampler = getattr(batch_sampler, "sampler", None)
    if type(sampler).__name__.endswith("DistributedSamplerWrapper"):
        shard = sampler.rank, sampler.num_replicas
        # The wrapper that predicts has no filler, so it is left to do the sharding.
        predicting |= type(sampler).__name__.startswith("Unrepeated")
        sampler = getattr(sampler.dataset, "_sampler", None)
    if not (isinstance(sampler, Relay) and sampler.data_source is dataset):
        return None
    if seed is None and (shard or predicting):
        warn(
            "This loader has been built again without seed=, and perhaps without batchline's "
            "other options: Lightning does not find them behind a subclass's **kwargs. Name them "
            "in its __init__, or build the loader inside a *_dataloader hook."
        )
    if predicting or sampler.seed != seed:
        return None
    if shard:
        sampler.alike_on_all_ranks = False
    return Rebuild(sampler, shard)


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
