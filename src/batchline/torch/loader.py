"""The torch front end."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, tee
from time import perf_counter
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data as stock

from batchline.engine.crew import Crew
from batchline.engine.feeds import Feed
from batchline.engine.fetch import Flavour
from batchline.engine.loader import Loader
from batchline.engine.options import Options
from batchline.engine.plans import Epoch, Shard, Task, key_list
from batchline.engine.streams import Reader, is_stream
from batchline.errors import warn
from batchline.seeding import derive_key, preserved_globals
from batchline.sources.base import Source
from batchline.sources.wrapped import torch_class
from batchline.torch.device import delivering
from batchline.torch.draws import draw_seed, start_tasks
from batchline.torch.flavour import Tensors, collate
from batchline.torch.relay import (
    install_relay,
    is_recorder,
    recognise,
    record_own_share,
)

T_co = TypeVar("T_co", covariant=True)


@dataclass(kw_only=True)
class _TorchOptions(Options):
    vectorize: bool
    device: torch.device | str | int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device is not None:
            torch.device(self.device)  # refuses a misspelt one now


class DataLoader(Loader, stock.DataLoader[T_co]):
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
        device: Deliver batches on this device. `Padded.lengths` stays on the CPU.

    Examples:
        >>> list(DataLoader(torch.arange(5), batch_size=2))
        [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    vectorize: bool
    device: torch.device | str | int | None
    _options: _TorchOptions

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
        executor: Any = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int = 100,
        return_step: bool = False,
        shuffle_buffer: int = 0,
        vectorize: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        if rebuild := recognise(dataset, seed, sampler, batch_sampler):
            first, shard = rebuild.relay.ordering, shard or rebuild.shard or False
            if first.whole_batches:
                sampler, batch_sampler, batch_size = None, first.sampler, 1
            else:
                shuffle, sampler = first.shuffle, first.sampler
        elif is_recorder(batch_sampler) and is_stream(dataset):  # not known to Lightning as one
            batch_size, batch_sampler = batch_sampler.batch_size, None  # type: ignore[union-attr]
        elif is_recorder(batch_sampler) and seed is not None:
            record_own_share(batch_sampler, dataset, seed, shard)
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
        stock.DataLoader.__init__(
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
            in_order=in_order,
        )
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
        if _is_in_order(sampler, dataset):
            sampler = None
        self._set_up(options, bool(shuffle), sampler, batch_sampler)
        if drops_a_step:
            vars(self)["drop_last"] = True  # torch freezes these attributes
        if rebuild:  # the loader that the user holds goes on telling where the run stands
            self._progress, self._report = rebuild.relay.progress, rebuild.relay.report
        if self._options.seed is not None:
            install_relay(self)

    def __len__(self) -> int:
        return stock.DataLoader.__len__(self) if self._options.seed is None else super().__len__()

    def __iter__(self) -> Any:
        if isinstance(self.dataset, stock.IterDataPipe) and self._is_plain():
            return stock.DataLoader.__iter__(self)  # they seed and shard in ways of their own
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout needs workers to wait for: set num_workers, or timeout=0")
        if self.num_workers and self.prefetch_factor is not None and self.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be at least 1")
        if self._options.seed is not None:
            return self.sampler.watching(super().__iter__())  # type: ignore[attr-defined]
        started = perf_counter()
        crew, feed = self._unseeded_feed()
        seconds = perf_counter() - started
        iterator = crew.iterator() if crew.iterator else None
        if iterator is None:
            iterator = self._new_iterator(feed, seconds)
            crew.iterator = weakref.ref(iterator)
        else:  # as in torch, persistent workers have one iterator
            iterator.restart(feed, seconds)
        return iterator

    def _unseeded_feed(self) -> tuple[Crew, Feed]:
        self._check_source()
        sampler = self._index_source()
        tasks = None

        def base_seed() -> int:
            # For new workers torch starts the sampler, draws this, and starts the sampler again.
            nonlocal tasks
            tasks = self._start_tasks(sampler)
            return draw_seed(self.generator)

        crew = self._crew(base_seed)
        if self.num_workers:
            if not crew.passes:
                self.check_worker_number_rationality()
            tasks = self._start_tasks(sampler)
        epoch, tasks = self._unseeded_epoch(derive_key(crew.base_seed, crew.passes), tasks)
        self._streamed = 0
        return crew, self._delivering(crew.feed(self, epoch, tasks))

    def _index_source(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _start_tasks(self, sampler: Any) -> Iterator[Task] | None:
        return None if self._is_stream else start_tasks(sampler, self.batch_sampler is not None)

    def _unseeded_epoch(
        self, key: int, tasks: Iterator[Task] | None
    ) -> tuple[Epoch, Iterator[Task] | None]:
        if tasks is None or self._options.on_error != "skip":
            return self._epoch(key), tasks
        tasks, head = tee(tasks)
        spares = self._spares(chain.from_iterable(key_list(task[0]) for task in head))
        return self._epoch(key, spares=spares), tasks

    def _upcoming_tasks(self) -> tuple[Epoch, Iterator[Task] | None]:
        if self._options.seed is not None:
            return super()._upcoming_tasks()
        try:  # a copy, since a sampler may have a generator, or count its passes
            sampler, generator = copy.deepcopy(
                (self._index_source(), self.generator), {id(self.dataset): self.dataset}
            )
        except Exception as error:
            raise TypeError(
                f"cannot peek without advancing the sampler, which cannot be copied: {error}"
            ) from None
        tasks = self._start_tasks(sampler)
        return self._unseeded_epoch(derive_key(draw_seed(generator), 0), tasks)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next to run. Naming the epoch of a loaded state keeps its position.

        Without `seed=`, this is passed on to a sampler or dataset that has a `set_epoch`.
        """
        super().set_epoch(epoch)
        if self._options.seed is None:
            inner = getattr(self.batch_sampler, "sampler", None)
            for part in (
                self.batch_sampler,
                self.sampler if inner is None else inner,
                self.dataset,
            ):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)  # type: ignore[union-attr]

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if (
            self._options.seed is None
            and state["cursor"]
            and (self._ordering.foreign or self._is_stream)
        ):
            # Only its length tells that a foreign sampler or a stream has given its last batch.
            with suppress(NotImplementedError, TypeError), preserved_globals():
                if (self._streamed if self._is_stream else state["cursor"]) == len(self):
                    state.update(epoch=state["epoch"] + 1, cursor=0)
        return state

    state_dict.__doc__ = Loader.state_dict.__doc__

    def _load_state(self, state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        if self._options.seed is None and isinstance(state, Mapping):
            # Only the epoch's number is restored, and that suits any data. Lightning loads states
            # unasked, also into a run that goes on with another dataset or on more devices.
            identity = {**state, "seed": None}
        super()._load_state(state, identity)
        if self._options.seed is not None:
            self.sampler.note_load()  # type: ignore[attr-defined]

    def _my_shard(self) -> Shard:
        return Shard() if is_recorder(self.batch_sampler) else super()._my_shard()

    def _check_source(self) -> None:
        # Lightning's `predict` passes on the batches that the first loader was checked for,
        # unless it has sharded them.
        if not is_recorder(self.batch_sampler) or self._ordering.by_rank:
            super()._check_source()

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

    def _flavour(self) -> Flavour:
        return Tensors(self._options.vectorize)

    def _custom_collate(self) -> Callable[[Any], Any] | None:
        batched = self.batch_sampler is not None
        defaults = (stock.default_collate, collate) if batched else (stock.default_convert,)
        return None if any(self.collate_fn is default for default in defaults) else self.collate_fn

    def _reads_whole_stream(self) -> bool:
        as_in_torch = self._options.seed is None and not isinstance(
            self.dataset, _Stream | stock.IterDataPipe
        )
        return not (
            as_in_torch
            and (self._options.executor in ("auto", "processes") or not self.num_workers)
        )

    def _delivering(self, feed: Feed) -> Feed:
        return delivering(feed, self._options.device, self.pin_memory, self.pin_memory_device)

    def _note_stream(self, task: Task, ended: bool) -> None:
        super()._note_stream(task, ended)
        promised = self._IterableDataset_len_called
        if promised is not None and not ended:
            self._streamed += 1
            if self._streamed > promised:
                warn(
                    f"Length of IterableDataset was reported to be {promised}, but "
                    f"{self._streamed} batches have come from it. Each worker must take only its "
                    "own share."
                )


class _Stream(Reader, stock.IterableDataset[Any]):
    """A reader or an iterable, as something that torch and the trainers know to be a stream."""


def is_ours(dataset: Any) -> bool:
    return (
        is_ours(dataset.dataset)
        if torch_class(dataset) == "Subset"
        else isinstance(dataset, Source)
    )


def _is_in_order(sampler: object, dataset: Any) -> bool:
    return type(sampler) is stock.SequentialSampler and sampler.data_source is dataset
