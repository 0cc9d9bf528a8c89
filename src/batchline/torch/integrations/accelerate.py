"""A loader under Hugging Face Accelerate, whose own `prepare` would swap it for a stock one."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.utils import send_to_device
from torch.utils import data as stock

from batchline.engine.iterator import END, LoaderIterator
from batchline.engine.loader import cycle_over, options_of, progress_of, spec_of
from batchline.engine.spec import Spec
from batchline.engine.streams import StreamOrder
from batchline.errors import warn
from batchline.order import Position
from batchline.ranks import resolve_shard
from batchline.samplers.base import is_planned
from batchline.steps import Batching, Shard, Task, key_list
from batchline.torch.integrations.resuming import Resume
from batchline.torch.integrations.versions import ACCELERATE
from batchline.torch.loader import DataLoader, copy_reading, sharded_copy

_WRAPPER_NAMES = (
    "_update_state_dict",
    "base_dataloader",
    "begin",
    "end",
    "end_of_dataloader",
    "remainder",
    "use_stateful_dataloader",
)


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

    Raises:
        ImportError: If the installed Accelerate is not one that batchline can work with.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"expected a batchline.torch.DataLoader, not a {type(loader).__module__}."
            f"{type(loader).__name__}. Give anything else to accelerator.prepare."
        )
    ACCELERATE.require(accelerator, "_prepare_device_mesh")
    ACCELERATE.require(DataLoaderShard([]), *_WRAPPER_NAMES)
    if vars(loader).get("_is_accelerate_prepared"):
        return accelerator.prepare(loader)
    place = _data_parallel_place(accelerator)
    if spec_of(loader, sharded=False).order.ranks is not None:
        prepared = Prepared(accelerator, loader)
    elif options_of(loader).seed is not None:
        prepared = Prepared(accelerator, _sharded(loader, place, accelerator.split_batches))
    elif loader.batch_sampler is None or is_planned(loader.batch_sampler):
        if place.world_size > 1:
            what = (
                type(loader.batch_sampler).__name__ if loader.batch_sampler else "batch_size=None"
            )
            raise ValueError(f"a loader with {what} needs seed= to be sharded under Accelerate")
        prepared = Prepared(accelerator, loader)
    else:
        prepared = _sharded_by_accelerate(accelerator, loader)
    if not _stock_can_make_batches(spec_of(prepared.base_dataloader)):
        prepared.collate_fn = _refuse_stock_loader
    prepared._is_accelerate_prepared = True
    if accelerator.prepare_data_loader(prepared) is not prepared:  # lists it for save_state
        raise ACCELERATE.refusal("does not heed _is_accelerate_prepared, which batchline relies on")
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
    shard, batch_size = options_of(loader).shard, None
    if not isinstance(shard, bool):
        place = resolve_shard(shard)
    elif split_batches and not shard and place.world_size > 1:
        if loader.batch_size is None or loader.batch_size % place.world_size:
            raise ValueError(
                f"split_batches=True needs a batch_size that {place.world_size} processes can "
                f"share equally, not {loader.batch_size}"
            )
        batch_size = loader.batch_size // place.world_size
    return sharded_copy(loader, _FillerLast(*place), batch_size)


class _FillerLast(Shard):
    """Keeps filler at the end of the gathered step, which is where `gather_for_metrics` cuts."""

    def deal(self, start: int, stop: int) -> tuple[Sequence[int], int]:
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
    prepared.base_dataloader = copy_reading(ours, prepared.base_dataloader)
    prepared.adjust_state_dict_for_prefetch = _leave_state_alone
    prepared._update_state_dict()
    return prepared


def _leave_state_alone() -> None:
    """On several processes, older releases take any loader's state for torchdata's, and fail."""


class Prepared(DataLoaderShard):  # type: ignore[misc]
    """Accelerate's wrapper, for a loader that needs no sharding from it.

    Attributes:
        resume: Where a transformers Trainer wants it to go on.
    """

    def __init__(self, accelerator: Accelerator, loader: DataLoader[Any]) -> None:
        device = accelerator.device if accelerator.device_placement else None
        super().__init__([], device, batch_size=1)
        self.non_blocking, self.resume = accelerator.non_blocking, Resume()
        self.base_dataloader, self.use_stateful_dataloader = loader, True
        if options_of(loader).seed is not None and loader.batch_sampler is not None:
            self.batch_sampler = _OwnBatches(loader)

    def __iter__(self) -> Iterator[Any]:
        loader, progress = self.base_dataloader, progress_of(self.base_dataloader)
        if options_of(loader).seed is None:  # as Accelerate does, for a DistributedSampler's sake
            loader.set_epoch(progress.upcoming.epoch)
        self.resume.seek(loader)
        batches, spec, start = iter(loader), spec_of(loader), progress.upcoming
        self.begin()
        self.remainder = 0 if spec.order.ranks is None else -1  # Accelerate's value for not known
        try:
            for task, batch in _marking_last(batches):
                self.end_of_dataloader = task is END
                if task is END and not self.remainder:
                    self.remainder = _rows_in_short_step(spec, start)
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self.non_blocking)
                batches.deliver(task)
                yield batch
        finally:
            self.end()

    def cycle(self) -> Iterator[Any]:
        return cycle_over(self.base_dataloader, self)

    def set_epoch(self, epoch: int) -> None:
        self.base_dataloader.set_epoch(self.resume.first_epoch + epoch)

    def state_dict(self) -> Any:
        return self.base_dataloader.state_dict()

    @property
    def total_batch_size(self) -> int | None:
        loader = self.base_dataloader
        return loader.batch_size and spec_of(loader).batching.stride


def _marking_last(batches: LoaderIterator) -> Iterator[tuple[Task, Any]]:
    """Each batch with its task, which is `END` for the last. Only reading ahead can tell."""
    held: list[tuple[Task, Any]] = []
    while True:
        try:
            held.append(batches.read())
        except StopIteration:
            break
        except Exception:
            yield from held
            raise
        if len(held) == 2:
            yield held.pop(0)
    if held:
        yield END, held.pop()[1]
    else:
        batches.deliver(END)


def _rows_in_short_step(spec: Spec, start: Position) -> int:
    """How many real rows all ranks got in an epoch's last step, or 0 if it had no filler."""
    order, batching, seed = spec.order, spec.batching, spec.options.seed
    if seed is None or batching.shard.world_size == 1 or batching.drop_last:
        return 0
    if isinstance(order, StreamOrder):
        return (order.log.rows - start.cursor) % batching.stride
    plan = order.plan(seed, Position(start.epoch, cursor=1))  # inside it: the one that has run
    left = (plan.count - start.cursor) % batching.stride
    if not (left and order.whole_batches):
        return left
    return sum(task.num_real for task in plan.tasks(plan.count - left, Batching()))


class _OwnBatches:
    """This rank's batches, for the stock loader that `skip_first_batches` builds."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self.sampler = loader, loader.sampler
        self.batch_size = loader.batch_size
        self.num_processes = spec_of(loader).batching.shard.world_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        warn(
            "A stock loader is reading this epoch: it gets the same rows, but their randomness "
            "does not follow seed=. accelerator.load_state resumes without skip_first_batches."
        )
        spec, progress = spec_of(self._loader), progress_of(self._loader)
        assert spec.options.seed is not None
        plan = spec.order.begin(spec.options.seed, Position(progress.upcoming.epoch))
        claim = progress.claim(plan.marks)
        claim.held = False
        for claim.last in plan.tasks(0, spec.batching):
            yield key_list(claim.last.keys)


def _stock_can_make_batches(spec: Spec) -> bool:
    recipe, options = spec.recipe, spec.options
    changed = recipe.transform or options.return_step or recipe.skipping
    return not (changed or (recipe.stream and (recipe.read_once or options.shuffle_buffer)))


def _refuse_stock_loader(samples: Any) -> NoReturn:
    raise RuntimeError(
        "A stock loader, such as skip_first_batches builds, cannot make this loader's batches. "
        "With seed=, accelerator.load_state resumes mid-epoch by itself, and nothing is to skip."
    )
