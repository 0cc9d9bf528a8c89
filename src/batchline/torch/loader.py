"""The torch front end."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data as stock
from torch.utils.data.dataloader import DataLoader as StockLoader  # programs rebind its other name

from batchline.audience import Audience
from batchline.diagnostics.report import Report
from batchline.engine.feeds import Feed
from batchline.engine.loader import Loader, cycle_over
from batchline.engine.options import LoaderOptions, Where
from batchline.engine.orders import Arrangement
from batchline.engine.progress import Progress
from batchline.engine.schedule import Schedule
from batchline.engine.spec import Recipe
from batchline.engine.streams import StreamAdapter, is_stream
from batchline.errors import warn
from batchline.samplers.foreign import ForeignOrder
from batchline.sources.base import Source
from batchline.sources.wrapped import torch_class
from batchline.steps import Shard
from batchline.torch import proxy
from batchline.torch.backend import Programs, Tensors, collate
from batchline.torch.device import delivering
from batchline.torch.integrations import lightning
from batchline.torch.repeating import repeats
from batchline.torch.schedule import TorchSchedule

T_co = TypeVar("T_co", covariant=True)


@dataclass(kw_only=True, frozen=True)
class _TorchOptions(LoaderOptions):
    vectorize: bool
    device: torch.device | str | int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device is not None:
            torch.device(self.device)  # refuses a misspelt one now


class DataLoader(Loader, StockLoader[T_co]):
    """torch's `DataLoader`, faster, and with what it lacks.

    It takes all of torch's arguments. With the options below at their defaults it gives the same
    batches, from the same random draws. `dataset` may also be a batchline source, any iterable, or
    a function that returns one.

    Args:
        seed: Makes order and randomness a function of this number alone, whatever the workers.
            Exact resume and sharding need it.
        shard: True takes the rank and world size from `torch.distributed`, else from `RANK` and
            `WORLD_SIZE`. Or `(rank, world_size)`. `batch_size` is per rank.
        batch_transform: A function of one whole batch, run by the workers if there are any.
        executor: What `num_workers` starts: "threads", "processes" or a `RayExecutor`. "auto" runs
            your code in processes, and pure gathers inline or on threads.
        on_error: "skip" leaves out samples that raise, and lists them in `errors`.
        max_errors: How many samples may be skipped in an epoch before the loader raises.
        return_step: Yield `(batch, Step)`.
        shuffle_buffer: For a stream, how many rows to shuffle among.
        vectorize: Run a `__getitem__` that provably only indexes arrays once per batch.
        device: Deliver batches on this device. It leaves `Padded.lengths` on the CPU.

    Examples:
        >>> list(DataLoader(torch.arange(5), batch_size=2))
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    vectorize: bool
    device: torch.device | str | int | None
    _options: _TorchOptions
    _repeater: tuple[object, bool] | None = None  # the last batch sampler that was tried for one

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shard: bool | tuple[int, int] = False,
        batch_transform: Callable[[Any], Any] | None = None,
        executor: Where = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int = 100,
        return_step: bool = False,
        shuffle_buffer: int = 0,
        vectorize: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        given = lightning.Request(batch_size, shuffle, sampler, batch_sampler, shard)
        batch_size, shuffle, sampler, batch_sampler, shard, first = lightning.as_meant(
            given, dataset, seed
        )
        if is_stream(dataset) and not isinstance(dataset, stock.IterableDataset):
            if shuffle:
                raise ValueError("a stream has no indices to shuffle: pass shuffle_buffer= instead")
            dataset = _Stream(dataset)
        if (
            collate_fn is None
            and (batch_size is not None or batch_sampler is not None)
            and is_ours(dataset)
        ):
            collate_fn = collate  # so that a stock loader built from this one still pads
        drops_a_step = bool(shard) and batch_sampler is not None and drop_last
        StockLoader.__init__(
            self,
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            False if drops_a_step else drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # which torch takes only from 2.6
        if seed is not None and generator is not None:
            raise ValueError("seed= and generator= would both decide the order: give only one")
        options = _TorchOptions(
            seed=seed,
            shard=shard,
            batch_transform=batch_transform,
            executor=executor,
            on_error=on_error,
            max_errors=max_errors,
            return_step=return_step,
            shuffle_buffer=shuffle_buffer,
            vectorize=vectorize,
            device=device,
        )
        if drops_a_step:
            vars(self)["drop_last"] = True  # torch freezes these attributes
        # What torch has made, as against what the user gave or may put in its place.
        self._torchs_shuffle = self.sampler if shuffle and sampler is None else None
        self._torchs_batcher: Any = self.batch_sampler if batch_sampler is None else None
        # The loader that the user holds goes on telling where the run stands.
        self._set_up(
            options, *((first.progress, first.report) if first else (Progress(), Report()))
        )
        self._check_arguments()
        self._show_proxies()

    def _show_proxies(self) -> None:
        """Put proxies in the place of a seeded loader's samplers."""
        self._checkpoints = lightning.Checkpoints()
        if self._options.seed is None:
            return
        rows = arrangement = self._arrangement()
        real, batches = self.sampler, arrangement.batch_sampler
        if type(batches) is stock.BatchSampler:
            rows = Arrangement(sampler=(real := batches.sampler))
        elif batches is not None:  # beside any other kind, torch's sampler is unused
            rows = Arrangement()
        orders, progress, report = self._loader_orders, self._progress, self._loader_monitor.report
        order = orders.of(self.dataset, arrangement, self._options)
        origin = proxy.Origin(
            self.dataset,
            arrangement,
            rows,
            self._options,
            orders,
            progress,
            report,
            self._checkpoints.follows,
        )
        sharded = bool(self._options.shard) or order.ranks is not None
        beneath = lightning.recorded_order(batches)
        foreign = isinstance(order if beneath is None else beneath, ForeignOrder)
        # Through `vars`, since torch freezes these attributes and Lightning replays assignments.
        shown = vars(self)
        shown["sampler"], inner = proxy.proxies(real, origin, sharded, foreign)
        if type(batches) is stock.BatchSampler:
            shown["batch_sampler"] = proxy.BatchesProxy(
                inner, batches.batch_size, batches.drop_last
            )
        elif self._torchs_batcher is not None:
            vars(self._torchs_batcher)["sampler"] = inner

    def _restore_released(self, ordering: Any) -> None:
        shown, batches = vars(self), ordering.sampler if ordering.whole_batches else None
        sampler = None if ordering.whole_batches else ordering.sampler
        if self._options.seed is not None:  # its samplers were proxies
            if sampler is None:
                kind = stock.RandomSampler if ordering.shuffle else stock.SequentialSampler
                sampler = kind(self.dataset)
            shown["sampler"] = sampler
            if batches is not None:
                shown["batch_sampler"] = batches
            elif self.batch_sampler is not None:
                vars(self.batch_sampler)["sampler"] = sampler
        self._torchs_shuffle = self.sampler if ordering.shuffle else None
        self._torchs_batcher = self.batch_sampler if batches is None else None
        super()._restore_released(ordering)
        self._show_proxies()

    def __iter__(self) -> Any:
        if isinstance(self.dataset, stock.IterDataPipe) and self._is_plain():
            return StockLoader.__iter__(self)  # they seed and shard in ways of their own
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout needs workers to wait for: set num_workers, or timeout=0")
        if self.num_workers and self.prefetch_factor is not None and self.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be at least 1")
        if self._checkpoints.steps_taken:
            self._checkpoints.check_steps_left(self._freeze_spec(), self._progress)
        return cycle_over(self) if self._is_repeating() else super().__iter__()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._options.seed is not None:
            self._checkpoints.note_load(self._progress)

    load_state_dict.__doc__ = Loader.load_state_dict.__doc__

    # What the engine asks of a front end.

    def _arrangement(self) -> Arrangement:
        batches: Any = self._torchs_batcher if self._is_repeating() else self.batch_sampler
        if batches is not None and batches is not self._torchs_batcher:
            if type(batches) is proxy.BatchesProxy and (origin := proxy.origin_of(batches.sampler)):
                batches = origin.arrangement.batch_sampler
            dealt = lightning.is_recorder(batches)
            return Arrangement(batch_sampler=batches, drop_last=self.drop_last, dealt=dealt)
        sampler = self.sampler if batches is None else batches.sampler
        if (origin := proxy.origin_of(sampler)) and origin.orders is self._loader_orders:
            sampler = proxy.real_sampler(sampler)
        shuffle = sampler is self._torchs_shuffle
        if shuffle or _is_in_order(sampler, self.dataset) or is_stream(self.dataset):
            sampler = None
        if batches is None:
            return Arrangement(shuffle, sampler)
        return Arrangement(shuffle, sampler, None, batches.batch_size, batches.drop_last)

    def _is_repeating(self) -> bool:
        """Whether a seeded loader's batch sampler has been wrapped so as to go on without end."""
        wrapper, batches = self.batch_sampler, self._torchs_batcher
        if wrapper is batches or batches is None or self._options.seed is None:
            return False
        if self._repeater is None or self._repeater[0] is not wrapper:
            self._repeater = wrapper, repeats(wrapper, batches)
        return self._repeater[1]

    def _recipe(self, audience: Audience, stream: bool, batched: bool) -> Recipe:
        defaults = (stock.default_collate, collate) if batched else (stock.default_convert,)
        custom = None if any(self.collate_fn is x for x in defaults) else self.collate_fn
        # torch gives each worker process a copy of an IterableDataset to read.
        as_in_torch = self._options.seed is None and not isinstance(
            self.dataset, _Stream | stock.IterDataPipe
        )
        on_processes = self._options.executor in ("auto", "processes") or not self.num_workers
        return Recipe(
            Tensors(self._options.vectorize, vars(self).setdefault("_batch_programs", Programs())),
            self.dataset,
            audience,
            custom,
            batched=batched,
            stream=stream,
            read_once=not (stream and as_in_torch and on_processes),
        )

    def _epoch_schedule(self) -> Schedule:
        if self._options.seed is not None:
            return super()._epoch_schedule()
        batched = self.batch_sampler is not None
        return TorchSchedule(
            self.batch_sampler if batched else self.sampler,  # type: ignore[arg-type]
            batched,
            self.generator,
            partial(StockLoader.__len__, self),
            self.check_worker_number_rationality,
        )

    def _delivering(self, feed: Feed) -> Feed:
        return delivering(feed, self._options.device, self.pin_memory, self.pin_memory_device)

    def _is_plain(self) -> bool:
        """Whether none of the added options asks for anything."""
        added = (
            self._options.batch_transform,
            self._options.return_step,
            self._options.shuffle_buffer,
            self._options.executor != "auto",
        )
        return self._options.seed is None and self._options.device is None and not any(added)

    @cached_property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this just before it swaps the loader for a stock one."""
        if not self._is_plain() or self._options.on_error == "skip":
            warn(
                "accelerator.prepare replaces this loader with a stock one, which ignores "
                "batchline's options. Use batchline.torch.accelerate.prepare(accelerator, loader)."
            )
        return False


class _Stream(StreamAdapter, stock.IterableDataset[Any]):
    """A reader or an iterable, as something that torch and the trainers know to be a stream."""


def is_ours(dataset: Any) -> bool:
    return (
        is_ours(dataset.dataset)
        if torch_class(dataset) == "Subset"
        else isinstance(dataset, Source)
    )


def _is_in_order(sampler: object, dataset: Any) -> bool:
    return type(sampler) is stock.SequentialSampler and sampler.data_source is dataset


# What the trainers' integrations may ask of this front end, besides what they may of any loader.


def sharded_copy(
    loader: DataLoader[T_co], shard: Shard, batch_size: int | None
) -> DataLoader[T_co]:
    """A copy of a seeded loader that takes this share, and has the original's position."""
    sharded = copy.copy(loader)
    sharded._options = replace(loader._options, shard=shard)
    if batch_size is not None and loader.batch_sampler is loader._torchs_batcher:
        sharded._torchs_batcher = batches = copy.copy(loader._torchs_batcher)
        vars(sharded).update(batch_sampler=batches, batch_size=batch_size)
        vars(batches)["batch_size"] = batch_size
    proxy.note_sharded(sharded.sampler)  # type: ignore[arg-type]
    return sharded


def copy_reading(loader: DataLoader[T_co], model: StockLoader[Any]) -> DataLoader[T_co]:
    """A copy of an unseeded loader that reads what a stock loader made from it would."""
    ours = copy.copy(loader)
    dataset = model.dataset
    if isinstance(loader.dataset, _Stream) and dataset is not loader.dataset:
        dataset = _Stream(dataset)  # still to be read once, and not by each worker
    if is_stream(dataset):
        ours._torchs_batcher = model.batch_sampler
    names = ("sampler", "batch_sampler", "batch_size", "drop_last", "generator")
    vars(ours).update({name: getattr(model, name) for name in names}, dataset=dataset)
    return ours


# What `install` may ask.


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether it is to give just what torch's loader would."""
    return loader._is_plain() and loader._options.on_error == "raise"


def blank_loader() -> DataLoader[Any]:
    """One that has yet to be given torch's attributes. No constructor runs: one may be patched."""
    loader = DataLoader.__new__(DataLoader)
    loader._set_up(_DEFAULT_OPTIONS, Progress(), Report())
    loader._show_proxies()
    return loader


def adopt_samplers(loader: DataLoader[Any]) -> None:
    """Have a loader that was given a stock one's attributes take its samplers for its own."""
    is_torchs = loader.batch_size is not None and type(loader.batch_sampler) is stock.BatchSampler
    loader._torchs_batcher = loader.batch_sampler if is_torchs else None
    loader._torchs_shuffle = loader.sampler if type(loader.sampler) is stock.RandomSampler else None


_DEFAULTS = DataLoader.__init__.__kwdefaults__ or {}
_DEFAULT_OPTIONS = _TorchOptions(**{x.name: _DEFAULTS[x.name] for x in fields(_TorchOptions)})
