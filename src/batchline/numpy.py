"""The loader for NumPy arrays: for JAX, Paddle, Keras and plain NumPy. It needs no torch."""

import multiprocessing
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NoReturn

import numpy as np

from batchline.audience import Audience
from batchline.diagnostics.report import Report
from batchline.engine.loader import Loader
from batchline.engine.options import LoaderOptions, Where
from batchline.engine.orders import Arrangement
from batchline.engine.progress import Progress
from batchline.engine.spec import Backend, Recipe
from batchline.engine.streams import is_stream
from batchline.errors import whole_number
from batchline.kernels import Indices
from batchline.sources.collate import collate_arrays
from batchline.sources.wrapped import Declined, Wrapped
from batchline.structure import Padded, leaves, map_leaves
from batchline.tensors import is_tensor, to_array

__all__ = ["DataLoader"]


class DataLoader(Loader):
    """Batches of NumPy arrays, in an order that is a function of the seed.

    The options mean what they do in `batchline.torch.DataLoader`. This loader is always seeded:
    given no `seed`, it draws one, keeps it in its state, and takes over a loaded state's.

    Examples:
        >>> import numpy as np
        >>> [batch.tolist() for batch in DataLoader(np.arange(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        seed: int | None = None,
        shard: bool | tuple[int, int] = False,
        batch_transform: Callable[[Any], Any] | None = None,
        executor: Where = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int = 100,
        return_step: bool = False,
        shuffle_buffer: int = 0,
    ) -> None:
        _check_order(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last, shard)
        if batch_size is not None:
            batch_size = (
                None if batch_sampler is not None else whole_number("batch_size", batch_size)
            )
        if timeout < 0:
            raise ValueError(f"timeout must not be negative, and is {timeout}")
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        if prefetch_factor is not None:
            prefetch_factor = whole_number("prefetch_factor", prefetch_factor)
        self._seed_was_drawn = seed is None and not shard
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.shuffle, self.sampler, self.batch_sampler = bool(shuffle), sampler, batch_sampler
        self.num_workers = whole_number("num_workers", num_workers, minimum=0)
        self.collate_fn, self.worker_init_fn = collate_fn, worker_init_fn
        self.timeout, self.multiprocessing_context = timeout, multiprocessing_context
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.in_order = True
        options = LoaderOptions(
            seed=secrets.randbits(52) if self._seed_was_drawn else seed,
            shard=shard,
            batch_transform=batch_transform,
            executor=executor,
            on_error=on_error,
            max_errors=max_errors,
            return_step=return_step,
            shuffle_buffer=shuffle_buffer,
        )
        self._set_up(options, Progress(), Report())
        self._check_arguments()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        before = self._options
        if self._seed_was_drawn and isinstance(state, Mapping) and _is_seed(state.get("seed")):
            self._options = replace(before, seed=state["seed"])
        try:
            super().load_state_dict(state)
        except BaseException:
            self._options = before
            raise
        vars(self)["seed"] = self._options.seed

    def _arrangement(self) -> Arrangement:
        batches, size = self.batch_sampler, self.batch_size
        orders = self.shuffle, self.sampler, batches
        _check_order(self.dataset, size, *orders, self.drop_last, self._options.shard)
        size = None if size is None or batches is not None else whole_number("batch_size", size)
        return Arrangement(*orders, size, self.drop_last)

    def _recipe(self, audience: Audience, stream: bool, batched: bool) -> Recipe:
        return Recipe(
            _Arrays(), self.dataset, audience, self.collate_fn, None, batched, stream=stream
        )


def _is_seed(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


@dataclass
class _Arrays(Backend):
    def collate(self, samples: list[Any]) -> Any:
        return collate_arrays(samples)

    def convert(self, batch: Any) -> Any:
        return _to_arrays(batch)

    def convert_sample(self, sample: Any) -> Any:
        return _to_arrays(sample)

    def wrap(self, dataset: Any) -> tuple[Wrapped, Callable[[Indices], Any]]:
        wrapped = Wrapped(dataset, tensors=False, other=_decline)
        return wrapped, lambda indices: _to_arrays(wrapped.take(indices))

    def kernel(self, wrapped: Wrapped) -> Callable[[Any], Any] | None:
        first = wrapped.gather and wrapped.gather.take([0])
        if first is None or wrapped.gather is None or any(map(is_tensor, leaves(first))):
            return None
        return wrapped.gather.take


def _to_arrays(batch: Any) -> Any:
    kind = type(batch)
    if kind is np.ndarray or (kind is Padded and type(batch.values) is np.ndarray):
        return batch
    if kind is dict:
        return {name: _to_arrays(item) for name, item in batch.items()}
    return map_leaves(lambda leaf: to_array(leaf) if is_tensor(leaf) else leaf, batch)


def _decline(dataset: Any) -> NoReturn:
    raise Declined(f"{type(dataset).__name__} is neither an array nor a batchline.Source")


def _check_order(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
    shard: Any,
) -> None:
    orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
    if is_stream(dataset):
        if orders:
            raise ValueError(
                "a stream has no indices, so it takes no shuffle, sampler or batch_sampler. To "
                "shuffle it, pass shuffle_buffer=."
            )
    elif not (
        hasattr(dataset, "__getitem__") and (hasattr(dataset, "__len__") or orders > bool(shuffle))
    ):
        raise TypeError(
            "a dataset needs __len__ and __getitem__, or must be an iterable or a reader function; "
            f"{type(dataset).__name__} is none of these"
        )
    if orders > 1:
        raise ValueError("shuffle, sampler and batch_sampler each decide the order: give only one")
    if batch_sampler is not None and (batch_size not in (1, None) or (drop_last and not shard)):
        raise ValueError("batch_sampler makes the batches, so it takes no batch_size or drop_last")
