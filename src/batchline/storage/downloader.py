"""A process that runs jobs for this one, each on a thread, and ends when their pipe closes.

obstore hangs in the child of any process that has used it, and sometimes in the parent. So it runs
only here, in a process that is executed and never forks.
"""

import atexit
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import connection
from typing import Any, TypeVar

from batchline.blocks import StorageError
from batchline.errors import Failure

Result = TypeVar("Result")

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_MAIN = "import sys; from batchline.storage.downloader import serve; serve(int(sys.argv[1]))"


class _Ended(Exception):
    """The downloader went away before it answered."""


class _Downloader:
    def __init__(self) -> None:
        self.pipe, theirs = connection.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the program, which may go on
            )
        self.ended = False
        self._waiting: dict[int, Future[Any]] = {}
        self._numbers, self._sending = itertools.count(), threading.Lock()
        threading.Thread(target=self._listen, name="batchline-downloads", daemon=True).start()

    def call(self, job: Callable[[], Any]) -> Any:
        pickled, answer = pickle.dumps(job, 5), Future[Any]()
        with self._sending, suppress(OSError):  # the listener notices that it has ended
            if self.ended:
                raise _Ended
            self._waiting[number := next(self._numbers)] = answer
            self.pipe.send((number, pickled))
        if isinstance(result := answer.result(), Failure):
            raise result.rebuild()
        return result

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result = self.pipe.recv()
                self._waiting.pop(number).set_result(result)
                del result
        with self._sending:
            self.ended = True
        self.pipe.close()
        self.process.wait()
        for answer in self._waiting.values():
            answer.set_exception(_Ended())


class _Downloaders:
    """This process's own. One reads its keys from the environment, so a change starts another."""

    def __init__(self) -> None:
        self._running: dict[tuple[Any, ...], _Downloader] = {}
        self._starting, self._exiting = threading.Lock(), False

    def current(self) -> _Downloader:
        names = sorted(name for name in os.environ if name.startswith(_SETTINGS))
        settings = tuple((name, os.environ.get(name)) for name in names)
        with self._starting:
            if self._exiting:
                raise _Ended
            if settings not in self._running or self._running[settings].ended:
                self._running[settings] = _Downloader()
            return self._running[settings]

    def end(self) -> None:
        with self._starting:
            self._exiting = True
        for downloader in self._running.values():
            downloader.process.kill()  # the cache is made to survive that
            downloader.process.wait()

    def hold(self) -> None:
        """A fork while one starts would keep the pipe on which Popen waits for it open."""
        self._starting.acquire()

    def release(self) -> None:
        self._starting.release()

    def disown(self) -> None:
        """In a forked child, whose copies of the pipes would keep them from ending."""
        for downloader in self._running.values():
            downloader.pipe.close()
            downloader.process.returncode = 0
        self._running.clear()
        self.release()


_ours = _Downloaders()
atexit.register(_ours.end)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_ours.hold, after_in_parent=_ours.release, after_in_child=_ours.disown
    )


def call(job: Callable[[], Result]) -> Result:
    """What `job` returns or raises in the downloader, which is started again if it has died."""
    for _ in range(3):
        with suppress(_Ended):
            return _ours.current().call(job)  # type: ignore[no-any-return]
    raise StorageError(
        "the process that fetches blocks ended three times. If it printed no error, it probably "
        "ran out of memory: give the job more, or write smaller shards."
    )


def serve(descriptor: int) -> None:
    pipe, sending = connection.Connection(descriptor), threading.Lock()

    def answer(number: int, pickled: bytes) -> None:
        try:
            message = pickle.dumps((number, pickle.loads(pickled)()), 5)
        except BaseException as error:  # a panic in Rust is no Exception
            message = pickle.dumps((number, Failure(error)))
        with sending:
            pipe.send_bytes(message)

    threads = ThreadPoolExecutor(1024)  # the caller decides how many jobs run at once
    with suppress(EOFError, OSError):
        while True:
            threads.submit(answer, *pipe.recv())
    os._exit(0)
