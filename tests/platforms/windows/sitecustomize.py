"""With this folder on PYTHONPATH, a process and its workers lack what Python lacks on Windows.

Libraries that use those names whenever they are on Linux are imported first.
"""

import concurrent.futures.thread  # noqa: F401
import multiprocessing.resource_sharer
import multiprocessing.synchronize
import os
import platform
import select
import selectors  # noqa: F401
import signal
import socket
import sys

import pyarrow.compute  # noqa: F401
import torch  # noqa: F401

UNIX_ONLY = {
    os: "O_TMPFILE fchmod fdatasync fork memfd_create pread preadv pwrite register_at_fork "
    "sched_getaffinity set_blocking uname",
    select: "POLLHUP POLLIN POLLOUT poll",
    signal: "SIGKILL SIGURG",
    socket: "MSG_NOSIGNAL recv_fds send_fds",
}


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def unix_pipe(duplex=True, make=socket.socketpair):
    """Windows has named pipes for this, and no sockets."""
    ends = (end.detach() for end in make()) if duplex else os.pipe()
    return tuple(map(multiprocessing.connection.Connection, ends))


platform.uname()  # it has another way on Windows, and remembers
multiprocessing.process.BaseProcess.kill = lambda self, kill=os.kill: (
    self.is_alive() and kill(self.pid, 9)
)
multiprocessing.connection.Pipe, socket.socketpair = unix_pipe, tcp_pair
multiprocessing.set_start_method("spawn")
for module, names in UNIX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules["fcntl"] = sys.modules["resource"] = None
