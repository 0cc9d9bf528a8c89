"""Making torch's own loaders deliver batchline's batches, with no import to change.

The class stays the very one that libraries have already imported and subclassed, and keeps its
attributes, so nothing that inspects, rebuilds or pickles a loader can tell. Only iteration is
handed to a twin of ours.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch.utils import data as stock
from torch.utils.data.dataloader import DataLoader as StockLoader

from batchline.diagnostics.report import Report
from batchline.engine.pool import WorkerPool
from batchline.torch.installed.checking import Checked
from batchline.torch.installed.ledger import entry_for
from batchline.torch.installed.twins import our_twin
from batchline.torch.loader import DataLoader

_PRIVATE_HOOKS = "_get_iterator", "_index_sampler", "_auto_collation"


@dataclass
class _Wishes:
    is_installed: bool = False
    check: bool = False
    report: bool = False


_wishes = _Wishes()


def install(check: bool = False, *, report: bool = False) -> None:
    """From here on, every `torch.utils.data.DataLoader` in this process makes its batches our way.

    That includes subclasses, loaders that exist already, and those that a library makes. Each gains
    `report()`. Calling this again can turn an option on, but not off.

    Args:
        check: Make every batch torch's way too, and raise a RuntimeError at the first difference.
            Each sample is then read twice.
        report: Print each loader's report when the process ends.
    """
    _wishes.check |= check
    _wishes.report |= report
    if _wishes.is_installed:
        return
    _wishes.is_installed = True
    torchs, ours = StockLoader.__iter__, DataLoader.__iter__

    @functools.wraps(torchs)
    def hand_over(loader: StockLoader[Any]) -> Any:
        if _stays_torchs(loader):
            return torchs(loader)
        twin = our_twin(loader)
        twin._iterator = loader._iterator  # which Lightning clears, to stop persistent workers
        iterator = iter(twin)
        loader._iterator = twin._iterator
        return iterator

    @functools.wraps(ours)
    def watch(loader: DataLoader[Any]) -> Any:
        if not (_wishes.check or _wishes.report):
            return ours(loader)
        entry = entry_for(loader, _wishes.report)
        return Checked(loader, ours, torchs, entry) if _wishes.check else ours(loader)

    StockLoader.__iter__ = hand_over  # type: ignore[method-assign]
    StockLoader.report = _report  # type: ignore[attr-defined]
    DataLoader.__iter__ = watch  # type: ignore[method-assign]


def _stays_torchs(loader: StockLoader[Any]) -> bool:
    """Whether it relies on the insides of torch's iterator, or already has one running."""
    kind = type(loader)
    return (
        isinstance(loader, DataLoader)
        or isinstance(loader.dataset, stock.IterDataPipe | stock.MapDataPipe)
        or any(getattr(kind, x) is not getattr(StockLoader, x) for x in _PRIVATE_HOOKS)
        or not isinstance(getattr(loader, "_iterator", False), WorkerPool | None)
    )


def _report(loader: StockLoader[Any]) -> Report:
    return our_twin(loader).report()
