"""A stand-in for CUDA that runs on the CPU, and does everything as late as CUDA would allow.

"Device" memory is CPU memory that starts as garbage. Work on a stream happens only when something
waits for it, so a missing wait, or a pinned buffer overwritten too soon, gives wrong values.
It shows that the calls are ordered rightly. It cannot show that a real GPU accepts them.
"""

import contextlib
from collections import deque
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

GARBAGE = 0xA5


class Stream:
    def __init__(self):
        self._work, self._done = deque(), 0

    def enqueue(self, work):
        self._work.append(work)

    def run(self, until):
        while self._done < until:
            self._work.popleft()()
            self._done += 1

    def record_event(self):
        return Event(self, self._done + len(self._work))

    def wait_event(self, event):
        self.enqueue(lambda: event.stream.run(event.position))

    def synchronize(self):
        self.run(self._done + len(self._work))


class Event(NamedTuple):
    stream: Stream
    position: int

    def synchronize(self):
        self.stream.run(self.position)


class SimulatedCuda(TorchFunctionMode):
    """Patches `torch.cuda`, and while entered, takes over the tensor calls that involve a GPU."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.current = Stream()
        self.pinned, self.transfers = [], []
        self._users = {}  # by address of device memory: the streams that its allocator knows of
        self._kept = []  # so that no address is used twice
        side = Stream()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.using)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: side)
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda tensor, on: self._users[_address(tensor)].add(on)
        )

    @contextlib.contextmanager
    def using(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def holds(self, tensor):
        return tensor.layout is torch.strided and _address(tensor) in self._users

    def read(self, tensor):
        """What a kernel on the current stream would see in a device tensor."""
        assert self.holds(tensor), "it is not on the device"
        assert self.current in self._users[_address(tensor)], "record_stream was not called"
        self.current.synchronize()
        return torch.empty_like(tensor).copy_(tensor)

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.empty and options.get("pin_memory"):
            assert options["device"] == "cpu"
            self.pinned.append(torch.empty(*arguments, **options | {"pin_memory": False}))
            return self.pinned[-1]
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


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
