"""Showing where a worker is in its code, and ending it once its parent has gone.

With Unix's signals, faulthandler writes the stack, even of a worker that crashes or holds the GIL.
On Windows a thread of the worker's answers for it.
"""

import faulthandler
import os
import re
import select
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from batchline.executors.base import GRACE_S

# Ignored by default, so it cannot kill a worker that is starting.
_STACK_SIGNAL = getattr(signal, "SIGURG", None)
_NOT_THE_JOB = re.compile(
    r"""
    Thread.*\n (?:\ .*\n)*? .*in\ _follow_parent\n (?:\ .*\n)*  # the watchdog's stack
    | .*processes.worker\.py.*in\ serve\n (?:\ .*\n)*           # frames inherited from the parent
    | Current\ thread's\ C\ stack.*\n (?:\ .*\n)*
    | Extension\ modules:.*
    """,
    re.VERBOSE,
)


class Stacks:
    """The parent's side.

    Attributes:
        theirs: The end of the pipe that the worker is to `watch` with.
    """

    def __init__(self) -> None:
        self._pipe, self.theirs = Pipe(duplex=_STACK_SIGNAL is None)

    def ask(self, pid: int) -> str:
        """Where the worker is now. Empty if it does not say."""
        if _STACK_SIGNAL is None:
            with suppress(OSError):
                self._pipe.send_bytes(b"?")
        else:
            os.kill(pid, _STACK_SIGNAL)
        return self.read(wait_s=1)

    def read(self, wait_s: float = 0) -> str:
        """What the worker has written of its threads' stacks, when asked or as it crashed."""
        text = b""
        with suppress(EOFError, OSError):
            while self._pipe.poll(wait_s) and (data := self._next()):
                text += data
                wait_s = min(wait_s, 0.05)
        return _NOT_THE_JOB.sub("", text.decode(errors="replace")).strip()

    def _next(self) -> bytes:
        if _STACK_SIGNAL is None:
            return self._pipe.recv_bytes()
        return os.read(self._pipe.fileno(), 1 << 16)

    def close(self) -> None:
        self._pipe.close()


def watch(stacks: Any, connection: socket.socket) -> None:
    """The worker's side, to be called on the thread that does the job."""
    if _STACK_SIGNAL is None:
        job = threading.get_ident()
        threading.Thread(target=_answer_parent, args=(stacks, job), daemon=True).start()
        return
    os.set_blocking(stacks.fileno(), False)  # a dying worker must not wait for a reader
    faulthandler.enable(stacks.fileno(), all_threads=False)
    faulthandler.register(_STACK_SIGNAL, stacks.fileno())
    threading.Thread(target=_follow_parent, args=(connection.dup(),), daemon=True).start()


def is_closed(connection: socket.socket, wait_s: float = 0) -> bool:
    """Whether the parent has hung up. Windows tells only once all that it sent has been read."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(1000 * wait_s))


def _follow_parent(connection: socket.socket) -> None:
    parent = os.getppid()
    while os.getppid() == parent and not is_closed(connection, 0.5):
        pass
    _end()


def _answer_parent(stacks: Any, job: int) -> None:
    with suppress(EOFError, OSError):  # nothing forks here, so the pipe closes with the parent
        while stacks.recv_bytes():
            frames = traceback.format_stack(sys._current_frames()[job])
            stacks.send_bytes("".join(["Most recent call first:\n", *frames[::-1]]).encode())
    _end()


def _end() -> None:
    """End this process, even if it is stuck in the dataset."""
    time.sleep(GRACE_S)
    os._exit(1)
