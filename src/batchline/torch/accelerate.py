"""A loader under Hugging Face Accelerate, whose own `prepare` would swap it for a stock one."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import send_to_device
from torch.utils import data as stock

from batchline.engine.feeds import Feed
from batchline.engine.fetch import Noted
from batchline.engine.iterator import LoaderIterator
from batchline.engine.loader import Loader
from batchline.engine.ordering import Ordering, is_planned
from batchline.engine.plans import Shard, Task, key_list
from batchline.errors import warn
from batchline.torch.loader import DataLoader, _Stream

__all__ = ["prepare"]


def prepare(accelerator: Accelerator, loader: DataLoader[Any]) -> Any:
    """What `accelerator.prepare(loader)` gives, but with batchline still making the batches.

    The result is sharded once, moves batches to the device, and works with `accumulate` and
    `gather_for_metrics`. With `seed=` the loader does the sharding, whether or not it was given
    `shard=`, and `accelerator.save_state` and `load_state` resume it exactly. Without, the
    batches are those of a stock loader under Accelerate.

    Examples:
        >>> loader = prepare(Accelerator(cpu=True), DataLoader(range(5), batch_size=2, seed=0))
        >>> [batch.tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]

    A seeded loader ignores `dispatch_batches` and `even_batches`: each rank reads for itself, and
    all take the same number of steps.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"expected a batchline.torch.DataLoader, not a {type(loader).__module__}."
            f"{type(loader).__name__}. Give anything else to accelerator.prepare."
        )
    if vars(loader).get("_is_accelerate_prepared"):
        return accelerator.prepare(loader)
    place = _data_parallel_place(accelerator)
    if loader._ordering.by_rank:
        prepared = _Prepared(accelerator, loader)
    elif loader._options.seed is not None:
        prepared = _Prepared(accelerator, _sharded(loader, place, accelerator.split_batches))
    elif loader.batch_sampler is None or is_planned(loader.batch_sampler):
        if place.world_size > 1:
            what = (
                type(loader.batch_sampler).__name__ if loader.batch_sampler else "batch_size=None"
            )
            raise ValueError(f"a loader with {what} needs seed= to be sharded under Accelerate")
        prepared = _Prepared(accelerator, loader)
    else:
        prepared = _sharded_by_accelerate(accelerator, loader)
    if not _stock_can_make_batches(prepared.base_dataloader):
        prepared.collate_fn = _refuse_stock_loader
    prepared._is_accelerate_prepared = True
    return prepared


def _data_parallel_place(accelerator: Accelerator) -> Shard:
    """Asks Accelerate, since ranks that hold parts of one model must get the same batches."""
    probe = prepare_data_loader(
        stock.DataLoader(range(1)),  # type: ignore[arg-type]
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        torch_device_mesh=accelerator._prepare_device_mesh(),
    ).batch_sampler
    return Shard(getattr(probe, "process_index", 0), getattr(probe, "num_processes", 1))


def _sharded(loader: DataLoader[Any], place: Shard, split_batches: bool) -> DataLoader[Any]:
    """A copy of a seeded loader that takes this rank's share, and has the original's position."""
    sharded = copy.copy(loader)
    if not isinstance(loader._options.shard, bool):
        place = loader._my_shard()
    elif split_batches and not loader._options.shard and place.world_size > 1:
        if loader.batch_size is None or loader.batch_size % place.world_size:
            raise ValueError(
                f"split_batches=True needs a batch_size that {place.world_size} processes can "
                f"share equally, not {loader.batch_size}"
            )
        vars(sharded)["batch_size"] = loader.batch_size // place.world_size
    sharded._options, sharded._shard = replace(loader._options, shard=True), _FillerLast(*place)
    vars(sharded.sampler)["alike_on_all_ranks"] = False
    return sharded


class _FillerLast(Shard):
    """Keeps filler at the end of the gathered step, which is where `gather_for_metrics` cuts."""

    def deal(self, start: int, stop: int) -> Any:
        if (start - stop) % self.world_size <= 1:
            return super().deal(start, stop)
        size = -(-(stop - start) // self.world_size)
        offsets = range(self.rank * size, (self.rank + 1) * size)
        real = sum(start + offset < stop for offset in offsets)
        return [start + offset % (stop - start) for offset in offsets], real


def _sharded_by_accelerate(accelerator: Accelerator, loader: DataLoader[Any]) -> Any:
    """Accelerate's own wrapper, around a copy of `loader` that reads what its stock one would."""
    ours = copy.copy(loader)
    vars(ours)["_is_accelerate_prepared"] = False  # so that it does not warn of being replaced
    prepared = accelerator.prepare_data_loader(ours)
    base = prepared.base_dataloader
    if loader._is_stream:
        stream = base.dataset
        if isinstance(loader.dataset, _Stream) and stream is not loader.dataset:
            stream = _Stream(stream)  # still to be read once, and not by each worker
        vars(ours).update(dataset=stream, batch_size=base.batch_size)
    elif base.batch_sampler is not loader.batch_sampler:
        ours._ordering = Ordering(loader.dataset, False, None, base.batch_sampler)
        vars(ours).update(sampler=base.sampler, batch_sampler=base.batch_sampler)
        vars(ours).update(batch_size=base.batch_size, drop_last=base.drop_last)
    ours.generator = base.generator
    prepared.base_dataloader = ours
    prepared._update_state_dict()
    return prepared


class _Prepared(DataLoaderShard):  # type: ignore[misc]
    """Accelerate's wrapper, for a loader that needs no sharding from it."""

    def __init__(self, accelerator: Accelerator, loader: DataLoader[Any]) -> None:
        device = accelerator.device if accelerator.device_placement else None
        super().__init__([], device, _non_blocking=accelerator.non_blocking, batch_size=1)
        self.base_dataloader, self.use_stateful_dataloader = loader, True
        if loader._options.seed is not None and loader.batch_sampler is not None:
            self.batch_sampler = _OwnBatches(loader)
        accelerator._dataloaders.append(self)

    def __iter__(self) -> Iterator[Any]:
        loader = self.base_dataloader
        seed = loader._options.seed
        if seed is None:  # as Accelerate does, for a DistributedSampler's sake
            loader.set_epoch(loader._progress.upcoming[0])
        self.reset()
        batches, (epoch, cursor) = iter(loader), loader._progress.upcoming

        def count(total: int) -> None:
            self.remainder = _rows_in_short_step(loader, epoch, cursor, total)

        if loader._ordering.by_rank:
            self.remainder = -1  # Accelerate's value for not known
        elif seed is None or loader._my_shard().world_size == 1 or loader.drop_last:
            self.remainder = 0
        elif loader._is_stream:
            batches._feed = _Counted(loader._seeded_feed(), count)
        else:
            count(loader._ordering.count(seed, epoch))
        self.gradient_state._add_dataloader(self)
        try:
            for batch, self.end_of_dataloader in _marking_last(batches):
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
                yield batch
        finally:
            if self in self.gradient_state.dataloader_references:
                self.end()

    cycle = Loader.cycle

    def set_epoch(self, epoch: int) -> None:
        self.base_dataloader.set_epoch(epoch)

    def state_dict(self) -> Any:
        return self.base_dataloader.state_dict()

    @property
    def total_batch_size(self) -> int | None:
        loader = self.base_dataloader
        return loader.batch_size and loader.batch_size * loader._my_shard().world_size


def _marking_last(batches: LoaderIterator) -> Iterator[tuple[Any, bool]]:
    """Each batch, and whether it is the last. The loader's position hides the look ahead."""
    ahead = list(islice(batches, 1))
    while ahead:
        claim, batch = batches._claim, ahead.pop()
        delivered = claim.cursor
        try:
            ahead += islice(batches, 1)
        except Exception:
            yield batch, False
            raise
        read = claim.cursor
        if ahead:
            claim.cursor = delivered
        yield batch, not ahead
        claim.cursor = read


class _Counted:
    """A stream's feed, which tells how many rows the stream had when it comes to their end."""

    def __init__(self, feed: Feed, tell: Callable[[int], None]) -> None:
        self._feed, self._tell = feed, tell
        self.close, self.can_run_ahead = feed.close, feed.can_run_ahead

    def next(self) -> tuple[Task, Any]:
        task, result = self._feed.next()
        if type(result) is Noted and result.ended and result.task:
            self._tell(len(result.task[1]))
        return task, result


def _rows_in_short_step(loader: Any, epoch: int, cursor: int, total: int) -> int:
    """How many real rows all ranks get in an epoch's last step, or 0 if it has no filler."""
    left: int = (total - cursor) % (loader._my_shard().world_size * (loader.batch_size or 1))
    if not (left and loader._ordering.whole_batches):
        return left
    tasks = loader._ordering.tasks(loader._options.seed, epoch, total - left, 1, Shard(), False)
    return sum(num_real for _, _, num_real, *_ in tasks)


class _OwnBatches:
    """This rank's batches, for the stock loader that `skip_first_batches` builds."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self.sampler = loader, loader.sampler
        self.batch_size = loader.batch_size
        self.num_processes = loader._my_shard().world_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        warn(
            "A stock loader is reading this epoch: it gets the same rows, but their randomness "
            "does not follow seed=. accelerator.load_state resumes without skip_first_batches."
        )
        claim = self._loader._progress.claim()
        claim.held = False
        _, tasks = self._loader._seeded_tasks(claim.epoch, 0)
        for keys, *_, claim.cursor in tasks or ():
            yield key_list(keys)


def _stock_can_make_batches(loader: DataLoader[Any]) -> bool:
    options = loader._options
    changed = options.batch_transform or options.return_step or options.on_error == "skip"
    planned_stream = loader._is_stream and (loader._reads_whole_stream() or options.shuffle_buffer)
    return not (changed or planned_stream)


def _refuse_stock_loader(samples: Any) -> NoReturn:
    raise RuntimeError(
        "A stock loader, such as skip_first_batches builds, cannot make this loader's batches. "
        "With seed=, accelerator.load_state resumes mid-epoch by itself, and nothing is to skip."
    )
