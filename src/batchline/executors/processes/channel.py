"""Messages over a local socket, each with at most one file descriptor."""

import os
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable

CARRIES_DESCRIPTORS = hasattr(socket, "send_fds")

_HEADER = struct.Struct("<Q?")  # the message's size, and whether a descriptor came with it
_CHUNK_BYTES = 1 << 16
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a connection. On a socket that does not block, neither does anything here."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self._received = bytearray()
        self._descriptors: deque[int] = deque()
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # as a pair is on Windows
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def send(self, message: bytes, descriptor: int | None = None) -> None:
        """Send as much as the socket will take. A `descriptor` needs a socket that blocks."""
        header = _HEADER.pack(len(message), descriptor is not None)
        if descriptor is not None:
            header = header[socket.send_fds(self.socket, [header], [descriptor], _NO_SIGNAL) :]
        self.unsent += header
        self.unsent += message
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _NO_SIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # the other end is gone, which `receive` will report
            self.unsent.clear()

    def receive(self) -> list[tuple[bytearray, int | None]]:
        """Read once, and return the messages that this completes. EOFError if the peer is gone."""
        try:
            data = self._read()
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        received, messages = self._received, []
        received += data
        while len(received) >= _HEADER.size:
            size, has_descriptor = _HEADER.unpack_from(received)
            end = _HEADER.size + size
            if len(received) < end:
                break
            attached = self._descriptors.popleft() if has_descriptor else None
            messages.append((received[_HEADER.size : end], attached))
            del received[:end]
        return messages

    def _read(self) -> bytes:
        if not CARRIES_DESCRIPTORS:
            return self.socket.recv(_CHUNK_BYTES)
        data, descriptors, flags, _ = socket.recv_fds(self.socket, _CHUNK_BYTES, 1)
        if int(flags) & int(socket.MSG_CTRUNC):
            raise OSError("too many open files to take a worker's batch: raise `ulimit -n`")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self._descriptors.append(descriptor)
        return data

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


def ready(channels: Iterable[Channel], timeout: float) -> list[int]:
    """Wait until some channels can be read, or can send what is left. Gives their descriptors."""
    if not hasattr(select, "poll"):  # elsewhere than on Windows, `select` fails past number 1023
        numbers = {channel.socket.fileno(): channel for channel in channels}
        sending = [number for number, channel in numbers.items() if channel.unsent]
        readable, writable, _ = select.select(numbers, sending, [], timeout)
        return list({*readable, *writable})
    poller = select.poll()
    for channel in channels:
        poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    return [number for number, _ in poller.poll(1000 * timeout)]
