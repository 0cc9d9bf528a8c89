"""A loader of another class that reads just what a given one would."""

import weakref
from typing import Any, TypeVar

from torch.utils import data as stock

from batchline.torch.loader import DataLoader, adopt_samplers

Twin = TypeVar("Twin", bound=stock.DataLoader[Any])


class _Link:
    """What a loader keeps of its twin. A copy of the loader, or a pickle, gets its own."""

    def __init__(self, loader: object, twin: Any) -> None:
        self.loader, self.twin = weakref.ref(loader), twin
        self.names = vars(stock.DataLoader(())).keys() - {"_iterator"}  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def twin_of(loader: stock.DataLoader[Any], kind: type[Twin]) -> Twin:
    """The same twin each time, with torch's attributes as `loader` has them now."""
    link = vars(loader).get("_batchline_twin")
    if not link or link.loader() is not loader:
        link = vars(loader)["_batchline_twin"] = _Link(loader, kind(()))  # type: ignore[arg-type]
    twin: Twin = link.twin
    # Through `vars`, since torch freezes some of them.
    vars(twin).update({name: getattr(loader, name) for name in link.names if hasattr(loader, name)})
    if isinstance(twin, DataLoader):
        adopt_samplers(twin)
    return twin
