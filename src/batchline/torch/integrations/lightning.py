"""Lightning and Fabric, which build a loader again to shard it or to predict with it.

Nothing here imports them: their objects and their calls are recognised by the module they are from.
Only a seeded loader depends on their release, and only once they call it.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any, NamedTuple

from batchline.engine.progress import Progress
from batchline.engine.spec import Spec
from batchline.engine.streams import is_stream
from batchline.errors import warn
from batchline.introspection import attributes_of
from batchline.order import Order, Position
from batchline.ranks import resolve_shard
from batchline.samplers.base import PlannedOrder, is_planned
from batchline.samplers.foreign import ForeignOrder
from batchline.steps import Batching, key_list
from batchline.torch.integrations.versions import LIGHTNING, Library
from batchline.torch.proxy import BatchesProxy, Origin, note_sharded, origin_of

_FABRIC_NAMES = ("utilities.distributed.DistributedSamplerWrapper",)
_TRAINER_NAMES = ("overrides.distributed.UnrepeatedDistributedSamplerWrapper",)
_PACKAGES = {
    "lightning.fabric": _FABRIC_NAMES,
    "lightning_fabric": _FABRIC_NAMES,
    "lightning.pytorch": _TRAINER_NAMES,
    "pytorch_lightning": _TRAINER_NAMES,
}
_FIT_LOOP_NAMES = (
    "_restarting",
    "epoch_loop.restarting",
    "epoch_loop.batch_progress.is_last_batch",
    "epoch_loop.batch_progress.current.ready",
    "epoch_progress.total.ready",
    "epoch_progress.total.started",
    "epoch_progress.total.processed",
)


class Request(NamedTuple):
    """The arguments of a loader that Lightning may have had a hand in.

    Attributes:
        first: The loader that this one is built from, whose position and report it goes on with.
    """

    batch_size: int | None
    shuffle: bool | None
    sampler: Any
    batch_sampler: Any
    shard: bool | tuple[int, int]
    first: Origin | None = None


def as_meant(given: Request, dataset: Any, seed: int | None) -> Request:
    """What the user asked for, and the share that Lightning wants this process to have."""
    sampler, batches = given.sampler, given.batch_sampler
    shard, predicting = None, is_recorder(batches)
    if predicting or type(batches) is BatchesProxy:
        sampler = getattr(batches, "sampler", None)
    if type(sampler).__name__.endswith("DistributedSamplerWrapper"):
        shard = sampler.rank, sampler.num_replicas
        # The wrapper that predicts has no filler, so it is left to do the sharding.
        predicting |= type(sampler).__name__.startswith("Unrepeated")
        sampler = next(filter(origin_of, attributes_of(sampler.dataset).values()), None)
    if (first := origin_of(sampler)) and first.dataset is dataset:
        if seed is None and (shard or predicting):
            warn(
                "This loader has been built again without seed=, and perhaps without batchline's "
                "other options: Lightning does not find them behind a subclass's **kwargs. Name "
                "them in its __init__, or build the loader inside a *_dataloader hook."
            )
        if not predicting and first.options.seed == seed:
            if shard:
                note_sharded(sampler)
            return _rebuilt(given._replace(shard=given.shard or shard or False), first)
    if is_recorder(batches) and is_stream(dataset):  # not known to Lightning as one
        return given._replace(batch_size=batches.batch_size, batch_sampler=None)
    if is_recorder(batches) and seed is not None:
        _library_of(type(batches).__module__).require(batches, "_batch_sampler")
        # Shard beneath it, so that it notes this rank's rows, and none is predicted twice.
        batches._batch_sampler = _Share(batches._batch_sampler, dataset, seed, given.shard)
    return given


def _rebuilt(given: Request, first: Origin) -> Request:
    shuffle, sampler, batch_sampler, *_ = first.arrangement
    if batch_sampler is None:
        return given._replace(shuffle=shuffle, sampler=sampler, first=first)
    return given._replace(batch_size=1, sampler=None, batch_sampler=batch_sampler, first=first)


def is_recorder(batch_sampler: object) -> bool:
    """Whether this is Lightning's one batch sampler, with which `predict` notes the indices."""
    return _package_of(type(batch_sampler).__module__) is not None


def recorded_order(batch_sampler: Any) -> Order | None:
    """The order beneath a seeded loader's recorder, if this is one."""
    return batch_sampler._batch_sampler.order if is_recorder(batch_sampler) else None


class _Share:
    """One rank's batches of a batch sampler's first epoch, without filler."""

    def __init__(self, batches: Any, dataset: Any, seed: int, shard: object) -> None:
        self.order = (
            PlannedOrder(batches) if is_planned(batches) else ForeignOrder(batches, True, dataset)
        )
        self._seed, self._shard = seed, resolve_shard(shard)

    def __len__(self) -> int:
        return len(range(self._shard.rank, len(self.order), self._shard.world_size))

    def __iter__(self) -> Iterator[list[Any]]:
        tasks = self.order.begin(self._seed, Position()).tasks(0, Batching(shard=self._shard))
        return (key_list(task.keys) for task in tasks if task.num_real)


@dataclass
class Checkpoints:
    """Sees that Lightning goes on from the position that it has restored into a seeded loader."""

    resumed: bool = False
    steps_taken: int = 0  # in the resumed epoch, by Lightning's count

    def follows(self) -> bool:
        """Whether to go by the epoch that is being announced.

        Fabric counts its own passes, whatever state has been loaded. After a resume, Lightning
        counts an epoch that was stopped midway twice.
        """
        calls = _calls_from_lightning(past=_is_passing_the_epoch_on)
        _check_release(calls)
        by_fabric = calls and _trainer_in(calls) is None
        return not (self.resumed or by_fabric)

    def note_load(self, progress: Progress) -> None:
        calls = _calls_from_lightning(past=lambda frame: not _running_in(frame))
        loaders: Any = calls[0].f_locals.get("self") if calls else None
        trainer = _trainer_in(calls) if type(loaders).__name__ == "CombinedLoader" else None
        self.resumed, self.steps_taken = trainer is not None, 0
        if trainer is None:  # the user's own call, perhaps from inside a hook
            return
        _check_release(calls)
        loop = trainer.fit_loop
        batches, (epoch, cursor, _) = loop.epoch_loop.batch_progress, progress.upcoming
        if batches.is_last_batch:
            _leave_finished_epoch(loop)
            if cursor:  # cut short by limit_train_batches, or by another loader's end
                progress.set_epoch(epoch + 1)
        elif cursor and len(loaders.flattened) == 1:
            self.steps_taken = batches.current.ready

    def check_steps_left(self, spec: Spec, progress: Progress) -> None:
        """Warn if Lightning will stop reading the resumed epoch before its end."""
        taken, self.steps_taken = self.steps_taken, 0
        with suppress(NotImplementedError, TypeError):  # with no length, it reads to the end
            epoch, cursor, _ = progress.upcoming
            left = spec.batching.steps(len(spec.order) - cursor)
            if left > (allowed := max(spec.order.steps(spec.batching) - taken, 1)):
                warn(
                    f"Epoch {epoch} has {left} steps left, but Lightning will end it after "
                    f"{allowed}, since it goes by the saved run's count of steps. Resume with the "
                    "same batch size and number of devices, or from an epoch's end."
                )


def _package_of(module: object) -> str | None:
    """Which of Lightning's packages has the module of this name, if any."""
    return next((name for name in _PACKAGES if f"{module}.".startswith(f"{name}.")), None)


def _running_in(frame: FrameType) -> str | None:
    return _package_of(frame.f_globals.get("__name__"))


def _library_of(module: str) -> Library:
    return LIGHTNING[module.partition(".")[0]]


def _is_passing_the_epoch_on(frame: FrameType) -> bool:
    return frame.f_code.co_name == "set_epoch" or frame.f_globals is globals()


def _calls_from_lightning(past: Callable[[FrameType], bool]) -> list[FrameType]:
    """Lightning's own frames that have led straight here, the nearest first.

    Args:
        past: Says which frames may lie in between.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return list(takewhile(_running_in, dropwhile(past, frames)))


def _trainer_in(calls: list[FrameType]) -> Any:
    """The Trainer whose loop has made these calls, if any."""
    trainers = (getattr(frame.f_locals.get("self"), "trainer", None) for frame in calls)
    return next(filter(None, trainers), None)


def _check_release(calls: list[FrameType]) -> None:
    """Refuse a Lightning that a seeded loader could not follow, before it comes to a resume."""
    for package in dict.fromkeys(filter(None, map(_running_in, reversed(calls)))):
        library = _library_of(package)
        library.require(sys.modules[package], *_PACKAGES[package])
        if _PACKAGES[package] is _TRAINER_NAMES:
            library.require(_trainer_in(calls), *(f"fit_loop.{name}" for name in _FIT_LOOP_NAMES))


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
