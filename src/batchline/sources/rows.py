"""What a source hands to a stock torch loader."""

from collections import UserList
from collections.abc import Sequence
from functools import cache
from typing import Any

from batchline.tensors import loaded_torch


class Rows(UserList[Any]):
    """What a stock torch loader gets from a source: a list of rows that is read only if needed.

    `batchline.torch.collate` takes the batch from the source in one call instead.
    """

    def __init__(self, source: Any, indices: Sequence[int] | None = None) -> None:
        self.source, self.indices = source, indices
        if indices is None:  # UserList makes its slices and copies this way
            super().__init__(source)

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data = [self.source[index] for index in self.indices]  # type: ignore[union-attr]
        return self.data

    @property
    def unread(self) -> bool:
        return "data" not in vars(self)

    def __copy__(self) -> Any:
        return list(self)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets `torch.stack` and its kin, which want a real list, take these rows."""

        def as_list(value: Any) -> Any:
            return value.data if isinstance(value, Rows) else value

        options = {name: as_list(value) for name, value in (kwargs or {}).items()}
        return function(*map(as_list, args), **options)


class _ListedRows(Rows, list[Any]):
    """`Rows` for a torch that looks for `__torch_function__` only in the items of a real list."""

    class _Item:
        __torch_function__ = vars(Rows)["__torch_function__"]

    def __init__(self, source: Any, indices: Sequence[int] | None = None) -> None:
        super().__init__(source, indices)
        list.extend(self, [self._Item()] * len(self if indices is None else indices))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


@cache
def _takes_any_rows(torch: Any) -> bool:
    try:
        return torch is None or torch.stack(Rows([torch.empty(0, device="cpu")])) is not None
    except TypeError:
        return False


def lazy_rows(source: Any, indices: Sequence[int]) -> Rows:
    return (Rows if _takes_any_rows(loaded_torch()) else _ListedRows)(source, indices)
