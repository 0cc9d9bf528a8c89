"""Delivering batches in pinned memory, or on a device."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from batchline.engine.feeds import Feed
from batchline.engine.result import Result
from batchline.errors import warn
from batchline.executors.base import Job, Outcome, WorkerContext
from batchline.executors.threads import FOLLOWED_DEVICES
from batchline.steps import Task
from batchline.tensors import is_plain_tensor
from batchline.torch.containers import has, mapped, pinned
from batchline.torch.transfer import Copier, Load

_NARROWED_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def delivering(feed: Feed, device: Any, pin_memory: bool, pin_memory_device: str) -> Feed:
    """`feed`, with its batches moved to `device` or pinned, as the loader's options ask."""
    if pin_memory and pin_memory_device:
        warn("pin_memory_device is deprecated and ignored: the current accelerator is used.")
    device = None if device is None else torch.device(device)
    if device is not None and device.type == "cuda":
        if not torch.cuda.is_available():
            feed.close()
            raise RuntimeError(
                f"device='{device}' needs CUDA, which torch does not find on this machine. Leave "
                "device= out to get batches on the CPU."
            )
        return _OnCuda(feed, device, pin_memory)
    move = partial(mapped, partial(_moved, device), "to")
    if pin_memory and (device is None or device.type == "cpu") and (kind := _pinning_for()):
        pin = pinned if device is None else lambda batch: pinned(move(batch))
        return _pinning(feed, pin) if kind in FOLLOWED_DEVICES else _Mapped(feed, pin)
    return feed if device is None else _Mapped(feed, move)


def _pinning_for() -> str | None:
    """The kind of accelerator that memory can be pinned for. Warns if there is none."""
    try:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
    except (AttributeError, TypeError):  # torch before 2.7, whose loader pins only for CUDA
        return "cuda" if torch.cuda.is_available() else None  # and does not warn
    if accelerator is None or accelerator.type == "mps":
        why = "no accelerator is found" if accelerator is None else "MPS does not support it"
        warn(f"pin_memory=True has no effect, as {why}.")
        return None
    return accelerator.type


def _pinning(feed: Feed, pin: Callable[[Any], Any]) -> Feed:
    """`feed` with `pin` applied to each batch: by a thread if there are workers, as in torch."""
    torch.get_num_threads()  # settles this thread's number, which would else follow the new one's
    return feed if feed.finish_aside(_PinningJob(pin)) else _Mapped(feed, pin)


class _PinningJob(NamedTuple):
    pin: Callable[[Any], Any]

    def start(self, context: WorkerContext) -> Callable[[Outcome], Any]:
        torch.set_num_threads(1)  # or a large copy would take every core from the workers
        return lambda outcome: _with_batch(self.pin, outcome())


class _Mapped:
    """Applies a function to each batch, when it is asked for."""

    def __init__(self, feed: Feed, function: Callable[[Any], Any]) -> None:
        self._feed, self._function, self.close = feed, function, feed.close
        self.can_run_ahead = feed.can_run_ahead

    def next(self) -> tuple[Task, Any]:
        task, result = self._feed.next()
        return task, _with_batch(self._function, result)

    def finish_aside(self, job: Job) -> bool:
        return False


def _with_batch(function: Callable[[Any], Any], result: Any) -> Any:
    try:
        if type(result) is not Result:
            return function(result)
        result.batch = function(result.batch)
        return result
    except StopIteration as error:  # it would end the epoch without a word
        raise RuntimeError("StopIteration was raised while a batch was pinned or moved") from error


def _moved(device: torch.device, leaf: Any) -> Any:
    if device.type == "mps" and isinstance(leaf, torch.Tensor) and leaf.dtype in _NARROWED_FOR_MPS:
        narrow = _NARROWED_FOR_MPS[leaf.dtype]
        warn(
            f"MPS has no {leaf.dtype}, so such tensors arrive as {narrow}, with about 7 digits. "
            "To choose for yourself, convert them in the dataset or in batch_transform."
        )
        leaf = leaf.to(narrow)
    moved = leaf.to(device) if has(leaf, "to") else None
    return leaf if moved is None else moved  # some objects move in place


class _Packed(NamedTuple):
    """A batch, and a pinned copy of those of its tensors that can share a transfer."""

    batch: Any
    load: Load | None


def _pack(copier: Copier, pin_memory: bool, batch: Any) -> _Packed:
    tensors: list[torch.Tensor] = []

    def note(leaf: Any) -> Any:
        if _is_packable(leaf):
            tensors.append(leaf)
        return leaf

    if pin_memory:
        batch = mapped(lambda leaf: leaf if has(leaf, "to") else pinned(leaf), "to", batch)
    return _Packed(mapped(note, "to", batch), copier.pack(tensors) if tensors else None)


def _is_packable(leaf: Any) -> bool:
    return is_plain_tensor(leaf) and leaf.is_cpu and leaf.numel() > 0


class _Sent(NamedTuple):
    """A batch on its way. Its `tensors` hold their values only after `event`."""

    task: Task
    result: Any
    tensors: list[torch.Tensor]
    event: Any


class _OnCuda:
    """Starts copying the next batch before it hands over this one, if the feed allows that."""

    def __init__(self, feed: Feed, device: torch.device, pin_memory: bool) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._copier = Copier(self._device)
        self._feed = _pinning(feed, partial(_pack, self._copier, pin_memory))
        self.can_run_ahead = feed.can_run_ahead
        self._queue: deque[_Sent | Exception] = deque()

    def next(self) -> tuple[Task, Any]:
        queue = self._queue
        while not queue or (self.can_run_ahead and len(queue) == 1 and type(queue[0]) is _Sent):
            try:
                queue.append(self._send(*self._feed.next()))
            except StopIteration:
                queue.append(StopIteration())  # a new one, with no traceback to hold the iterator
            except Exception as error:
                queue.append(error)
        if isinstance(queue[0], Exception):
            raise queue.popleft()  # type: ignore[misc]
        task, result, tensors, event = queue.popleft()  # type: ignore[misc]
        if tensors:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(event)
            for tensor in tensors:
                # Or, once dropped, its memory could take the next copy while still being read.
                tensor.record_stream(stream)
        return task, result

    def _send(self, task: Task, result: Any) -> _Sent:
        batch, load = result.batch if type(result) is Result else result
        tensors, event = self._copier.send(load) if load else ([], None)
        copies = iter(tensors)

        def place(leaf: Any) -> Any:
            # What moves itself does so on the caller's stream, and so needs no ordering.
            return next(copies) if _is_packable(leaf) else _moved(self._device, leaf)

        result = _with_batch(lambda _: mapped(place, "to", batch), result)
        return _Sent(task, result, tensors, event)

    def finish_aside(self, job: Job) -> bool:
        return False

    def close(self) -> None:
        self._queue.clear()
        self._feed.close()
        self._copier.release()
