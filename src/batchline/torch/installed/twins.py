"""A loader of the other class, ours or torch's, that reads just what a given one would."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import DataLoader as StockLoader

from batchline.torch.loader import DataLoader, adopt_samplers, blank_loader

_ARGUMENTS = [*inspect.signature(DataLoader).parameters]
_TORCHS_ATTRIBUTES = (
    *_ARGUMENTS[: _ARGUMENTS.index("seed")],
    *("_dataset_kind", "_DataLoader__multiprocessing_context", "_IterableDataset_len_called"),
)


class _Link:
    """What a loader keeps of its twin. A copy of the loader, or a pickle, gets its own."""

    def __init__(self, loader: object, twin: Any) -> None:
        self.loader, self.twin = weakref.ref(loader), twin

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def our_twin(loader: StockLoader[Any]) -> DataLoader[Any]:
    twin: DataLoader[Any] = _twin(loader, blank_loader)
    vars(twin).setdefault("in_order", True)  # which torch has only from 2.6
    adopt_samplers(twin)
    return twin


def torchs_twin(loader: DataLoader[Any]) -> Any:
    return _twin(loader, lambda: object.__new__(StockLoader))


def _twin(loader: StockLoader[Any], make: Callable[[], Any]) -> Any:
    """The same twin each time, with torch's attributes as `loader` has them now."""
    link = vars(loader).get("_batchline_twin")
    if not link or link.loader() is not loader:
        link = vars(loader)["_batchline_twin"] = _Link(loader, make())
    found = {name: getattr(loader, name) for name in _TORCHS_ATTRIBUTES if hasattr(loader, name)}
    vars(link.twin).update(found)
    return link.twin
