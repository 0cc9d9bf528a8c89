"""A stand-in for CUDA that runs on the CPU, and does everything as late as CUDA would allow.

"Device" memory is CPU memory that starts as garbage. Work on a stream happens only when something
waits for it, so a missing wait, or a pinned buffer overwritten too soon, gives wrong values.
The current device and stream belong to each thread, and setting a device opens a context on it.
It shows that the calls are ordered rightly. It cannot show that a real GPU accepts them.
"""

import contextlib
import threading
from collections import deque
from typing import NamedTuple

import pytest
import torch
from torch.overrides import TorchFunctionMode

from batchline.torch import transfer

GARBAGE = 0xA5
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_two_gpus = pytest.mark.skipif(
    torch.cuda.device_count() < 2, reason="there are not two CUDA devices"
)
_RUNNING = threading.RLock()


class Stream:
    def __init__(self, index=0):
        self.index, self._work, self._done = index, deque(), 0

    def enqueue(self, work):
        self._work.append(work)

    def run(self, until):
        with _RUNNING:
            while self._done < until:
                self._work.popleft()()
                self._done += 1

    def record_event(self):
        with _RUNNING:
            return Event(self, self._done + len(self._work))

    def wait_event(self, event):
        self.enqueue(lambda: event.stream.run(event.position))

    def synchronize(self):
        self.run(self.record_event().position)


class Event(NamedTuple):
    stream: Stream
    position: int

    def synchronize(self):
        self.stream.run(self.position)


class _Current(threading.local):
    def __init__(self, default_streams):
        self.index, self.streams = 0, list(default_streams)


class SimulatedCuda(TorchFunctionMode):
    """Patches `torch.cuda`, and while entered, takes over the tensor calls that involve a GPU.

    Attributes:
        contexts: The devices, of four, that a context has been opened on.
        pinners: The threads that have asked for pinned memory.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self._here = _Current([Stream(index) for index in range(4)])
        self.contexts, self.pinners = set(), set()
        self.pinned, self.transfers = [], []
        self._users = {}  # by address of device memory: the streams that its allocator knows of
        self._kept = []  # so that no address is used twice
        functions = {
            "is_available": lambda: True,
            "is_initialized": lambda: bool(self.contexts),
            "current_device": lambda: self._here.index,
            "current_stream": self._current_stream,
            "set_device": self._set_device,
            "set_stream": self._set_stream,
            "device": self._on_device,
            "stream": self.using,
            "Stream": lambda device: Stream(device.index),
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        if hasattr(torch, "accelerator"):
            cuda = torch.device("cuda")
            monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: cuda)
        run = threading.Thread.run

        def run_within(thread):  # a mode holds only for the thread that has entered it
            with self:
                run(thread)

        monkeypatch.setattr(threading.Thread, "run", run_within)
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda tensor, on: self._users[_address(tensor)].add(on)
        )

    @property
    def current(self):
        return self._here.streams[self._here.index]

    def _current_stream(self, device=None):
        return self.current if device is None else self._here.streams[device.index]

    def _set_device(self, index):
        self._here.index = index
        self.contexts.add(index)

    def _set_stream(self, stream):
        if stream.index != self._here.index:
            self._set_device(stream.index)
        self._here.streams[stream.index] = stream

    @contextlib.contextmanager
    def _on_device(self, device):
        previous = self._here.index
        self._set_device(device.index)
        try:
            yield
        finally:
            self._here.index = previous  # with no context opened

    @contextlib.contextmanager
    def using(self, stream):
        previous = self._here.streams[stream.index], self.current
        self._set_stream(stream)
        try:
            yield
        finally:
            for former in previous:
                self._set_stream(former)

    def holds(self, tensor):
        return tensor.layout is torch.strided and _address(tensor) in self._users

    def read(self, tensor):
        """What a kernel on its device's current stream would see in a device tensor."""
        assert self.holds(tensor), "it is not on the device"
        users = self._users[_address(tensor)]
        stream = self._here.streams[next(iter(users)).index]
        assert stream in users, "record_stream was not called"
        stream.synchronize()
        return torch.empty_like(tensor).copy_(tensor)

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.empty and options.get("pin_memory"):
            assert options["device"] == "cpu"
            return self._pin(torch.empty(*arguments, **options | {"pin_memory": False}))
        if function is torch.Tensor.pin_memory:
            return self._pin(arguments[0].clone())
        if function is torch.Tensor.is_pinned:
            return _address(arguments[0]) in map(_address, self.pinned)
        if function is torch.Tensor.to and getattr(arguments[-1], "type", None) == "cuda":
            source = arguments[0]
            self.transfers.append(source.nbytes)
            copy = self._copy_later(source)
            if not (options.get("non_blocking") and _address(source) in map(_address, self.pinned)):
                self.current.synchronize()
            return copy
        if function is torch.Tensor.clone and self.holds(arguments[0]):
            return self._copy_later(arguments[0])
        return function(*arguments, **options)

    def _pin(self, tensor):
        self.contexts.add(self._here.index)
        self.pinners.add(threading.current_thread())
        self.pinned.append(tensor)
        return tensor

    def _copy_later(self, source):
        copy = torch.empty_like(source)
        copy.untyped_storage().fill_(GARBAGE)
        self._users[_address(copy)] = {self.current}
        self._kept.append(copy)

        def work():
            with torch.inference_mode():
                copy.copy_(source)

        self.current.enqueue(work)
        return copy


@contextlib.contextmanager
def simulating(monkeypatch):
    transfer.side_stream.cache_clear()
    with SimulatedCuda(monkeypatch) as cuda:
        yield cuda
    transfer.side_stream.cache_clear()


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
