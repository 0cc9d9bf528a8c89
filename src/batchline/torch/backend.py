"""What the engine must know to make torch's batches, and to be torch's worker."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils import collate as stock
from torch.utils.data._utils import worker as stock_worker

from batchline.engine.spec import Backend, BatchProgram, same
from batchline.executors.base import Allocate
from batchline.kernels import Indices, checked_rows
from batchline.sources.base import Source, takes_batches
from batchline.sources.pad_collate import PadCollate
from batchline.sources.rows import Rows
from batchline.sources.wrapped import Declined, Wrapped, parts_of
from batchline.structure import to_tensors
from batchline.tensors import is_plain_tensor
from batchline.torch.stacking import quicker_collate_fns

_ROW_TYPES = torch.Tensor, np.ndarray, np.generic, bool, float, str, bytes, tuple, list, dict


def collate(samples: Any) -> Any:
    """The `collate_fn` for a batchline source inside a stock torch loader.

    It takes the batch from the source in one call, padding included. Given anything else, it is
    torch's `default_collate`.
    """
    if isinstance(samples, Rows) and samples.unread and takes_batches(samples.source):
        return to_tensors(samples.source.take(checked_rows(samples.indices, len(samples.source))))
    return default_collate(list(samples) if isinstance(samples, Rows) else samples)


class Programs(dict[int, Any]):
    """A loader's analyses of its datasets, by their ids. They stay in their process.

    Attributes:
        here: Its `pipeline` is that of the dataset and the `collate_fn` together, for this thread.
    """

    def __init__(self) -> None:
        self.here = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()


@dataclass
class Tensors(Backend):
    vectorize: bool
    programs: Programs = field(default_factory=Programs, compare=False)
    _allocate: Allocate | None = field(default=None, compare=False)
    _collating: bool = field(default=False, compare=False)

    def collate(self, samples: list[Any]) -> Any:
        self._collating = True
        try:
            return stock.collate(samples, collate_fn_map=quicker_collate_fns())
        finally:
            self._collating = False

    def convert(self, batch: Any) -> Any:
        return to_tensors(batch)

    def convert_sample(self, sample: Any) -> Any:
        return default_convert(sample)  # type: ignore[no-untyped-call]

    def wrap(self, dataset: Any) -> tuple[Wrapped, Callable[[Indices], Any]]:
        for gone in self.programs.keys() - map(id, parts_of(dataset)) if self.programs else ():
            self.programs.pop(gone, None)
        wrapped = Wrapped(dataset, tensors=True, other=self._vectorized)
        if not wrapped.has_sources and _collation_is_extended():
            raise Declined("default_collate_fn_map has been changed")
        return wrapped, wrapped.take

    def kernel(self, wrapped: Wrapped) -> Callable[[Any], Any] | None:
        return wrapped.gather.take if wrapped.gather else None

    def program(self, dataset: Any, collate_fn: Any) -> BatchProgram | None:
        if not self.vectorize or isinstance(collate_fn, PadCollate):
            return None
        if any(isinstance(part, Source) for part in parts_of(dataset)) or _collation_is_extended():
            return None
        from batchline.torch.vectorize.pipeline import Kept, Pipeline

        kept = getattr(self.programs.here, "pipeline", None)
        if kept and kept.dataset is dataset and same(kept.collate_fn, collate_fn):
            kept.begin_epoch()
        else:
            kept = self.programs.here.pipeline = Kept(dataset, collate_fn)
        return Pipeline(kept)

    def _vectorized(self, dataset: Any) -> Source:
        if not self.vectorize:
            raise Declined("vectorize=False")
        if getattr(dataset, "__getitems__", None):
            raise Declined(f"{type(dataset).__name__} has its own __getitems__")
        from batchline.torch.vectorize import Vectorized

        return Vectorized(dataset, self.programs)

    def enter_worker(self, worker: int, count: int, seed: int, dataset: Any) -> None:
        stock_worker._worker_info = WorkerInfo(
            id=worker, num_workers=count, seed=seed, dataset=dataset
        )
        WorkerInfo.consulted.clear()
        # In a worker, torch's own would stack into a new shared-memory segment each time.
        if stock.default_collate_fn_map[torch.Tensor] is stock.collate_tensor_fn:
            stock.default_collate_fn_map[torch.Tensor] = self._stack

    def collate_into(self, allocate: Allocate) -> None:
        self._allocate = allocate

    def consulted(self, name: str) -> bool:
        return name in WorkerInfo.consulted

    def _stack(self, samples: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
        first = samples[0]
        if first.layout is not torch.strided or first.is_nested:
            return stock.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)  # type: ignore[no-any-return]
        out = None
        if self._collating and self._allocate:
            memory = self._allocate(first.nbytes * len(samples))
            if memory is not None and all(_can_share(sample, first) for sample in samples):
                out = torch.from_numpy(memory).view(first.dtype).view(len(samples), *first.shape)
        return torch.stack(samples, out=out).contiguous()  # as from torch's workers


def _can_share(sample: Any, first: torch.Tensor) -> bool:
    return (
        is_plain_tensor(sample)
        and sample.is_cpu
        and (sample.dtype, sample.shape) == (first.dtype, first.shape)
    )


def _collation_is_extended() -> bool:
    """Whether someone has taught torch to collate, in a new way, a type that a gathered row has."""
    return any(
        issubclass(kind, (np.generic, tuple, list, dict))
        or any(issubclass(row, kind) for row in _ROW_TYPES)
        for kinds, function in stock.default_collate_fn_map.items()
        if getattr(function, "__module__", "") not in (stock.__name__, __name__)
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    )


class WorkerInfo(stock_worker.WorkerInfo):
    """torch's, noting which of its fields have been read."""

    __slots__ = ()
    consulted: ClassVar[set[str]] = set()

    def __getattribute__(self, name: str) -> Any:
        WorkerInfo.consulted.add(name)
        return super().__getattribute__(name)
