"""Delivering batches in pinned memory, or on a device."""

from collections.abc import Callable
from typing import Any

import torch

from batchline.engine.feeds import Feed
from batchline.engine.fetch import Noted
from batchline.engine.plans import Task
from batchline.errors import warn
from batchline.structure import Padded, children, rebuild


def delivering(feed: Feed, device: Any, pin_memory: bool, pin_memory_device: str) -> Feed:
    """`feed`, with its batches moved to `device` or pinned, as the loader's options ask."""
    if pin_memory and pin_memory_device:
        warn("pin_memory_device is deprecated and ignored: the current accelerator is used.")
    if device is not None:
        return _Mapped(feed, lambda batch: _moved(batch, torch.device(device)))
    if not pin_memory:
        return feed
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        why = "no accelerator is found" if accelerator is None else "MPS does not support it"
        warn(f"pin_memory=True has no effect, as {why}.")
        return feed
    return _Mapped(feed, _pinned)


class _Mapped:
    def __init__(self, feed: Feed, function: Callable[[Any], Any]) -> None:
        self._feed, self._function, self.close = feed, function, feed.close

    def next(self) -> tuple[Task, Any]:
        task, result = self._feed.next()
        if type(result) is not Noted:
            return task, self._function(result)
        result.batch = self._function(result.batch)
        return task, result


def _pinned(batch: Any) -> Any:
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    items = children(batch)
    return batch if items is None else rebuild(batch, [_pinned(item) for item in items])


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor | Padded):
        return batch.to(device)
    items = children(batch)
    return batch if items is None else rebuild(batch, [_moved(item, device) for item in items])
