"""Taking tensors to a CUDA device in one transfer, from a pinned buffer, on a side stream."""

from collections import deque
from functools import cache
from typing import Any, NamedTuple

import torch

_IN_TRANSFER = 2  # buffers: one is filled while the other is read
_ALIGNMENT = 64  # a multiple of every dtype's size


class _Place(NamedTuple):
    """Where a tensor lies in a buffer of bytes."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        offset = self.start // self.dtype.itemsize
        return buffer.view(self.dtype).as_strided(self.shape, self.strides, offset)


class Load(NamedTuple):
    """Tensors in the first `size` bytes of a pinned buffer."""

    buffer: torch.Tensor
    size: int
    places: list[_Place]


class Copier:
    """One thread may `pack` while another does `send`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, side_stream(device)
        self._sent: deque[tuple[torch.Tensor, Any]] = deque()  # buffers, with their copies' events

    def pack(self, tensors: list[torch.Tensor]) -> Load:
        """Copy `tensors` into a pinned buffer. They are free again at once."""
        places, size = [], 0
        for tensor in tensors:
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor)  # as `to` does
            places.append(_Place(tensor.dtype, tensor.shape, dense.stride(), size))
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        # The mode of this call is not the one that the buffer, or a batch sent ahead, is used in.
        with torch.inference_mode(False), torch.cuda.device(self._device):
            buffer = self._free_buffer(size)
            for tensor, place in zip(tensors, places, strict=True):
                place.within(buffer).copy_(tensor)
        return Load(buffer, size, places)

    def send(self, load: Load) -> tuple[list[torch.Tensor], Any]:
        """The tensors on the device, and the event after which they are whole."""
        # Leaving the stream's context sets the former device, which opens a CUDA context on it.
        # Leaving the device's does not, so that one goes outside.
        with (
            torch.inference_mode(False),
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
        ):
            block = load.buffer[: load.size].to(self._device, non_blocking=True)
            # Views of the block would share its life and its autograd version: keeping a batch's
            # labels would keep its images. A copy within the device costs little.
            copies = [place.within(block).clone() for place in load.places]
            event = self._stream.record_event()
        self._sent.append((load.buffer, event))
        return copies, event

    def _free_buffer(self, size: int) -> torch.Tensor:
        """At least `size` pinned bytes that no transfer is reading."""
        if len(self._sent) >= _IN_TRANSFER:
            buffer, event = self._sent.popleft()
            event.synchronize()
            if len(buffer) >= size:
                return buffer
        capacity = 1 << (size - 1).bit_length()  # torch's allocator rounds up to this anyway
        return torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True)

    def release(self) -> None:
        """Give the buffers back to torch, which lends none out while a transfer is reading it."""
        self._sent.clear()


@cache
def side_stream(device: torch.device) -> Any:
    """One for all epochs and loaders, since torch caches freed device memory stream by stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
