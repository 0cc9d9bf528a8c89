"""A bounded store for decoded images."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_ENTRY_BYTES = 400  # the Python objects around an entry's pixels


class Cache:
    """Keeps what comes first, until `capacity` bytes are used. A pickled copy starts empty.

    Nothing is evicted. An epoch reads each row once, so making room for a row would only push out
    one that is due sooner.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value kept for `key`, or else the one that `make` gives, which has `nbytes`."""
        value: Any = self._entries.get(key)
        if value is None:
            value = make()
            cost = value.nbytes + _ENTRY_BYTES
            with _lock:
                if self.used + cost <= self.capacity and key not in self._entries:
                    self._entries[key] = value
                    self.used += cost
        return value  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.capacity,)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # another thread may have held it
