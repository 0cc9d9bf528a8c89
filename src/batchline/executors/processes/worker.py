"""The life of a worker process."""

import gc
import pickle
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from batchline.errors import Failure
from batchline.executors.base import Job, WorkerContext, started
from batchline.executors.processes.channel import Channel
from batchline.executors.processes.transport import Packer, Parcel
from batchline.executors.processes.watchdog import is_closed, watch


def serve(
    job: Job | None,
    context: WorkerContext,
    slots: int,
    connection: socket.socket,
    stacks: Connection,
) -> None:
    """Answer messages until the connection closes. With no `job`, the first message brings it."""
    gc.freeze()  # collecting inherited objects would copy their pages, and run their finalisers
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the parent to act on
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    watch(stacks, connection)

    channel = Channel(connection)
    messages, by_value = _messages(channel), False
    if job is None:
        by_value, pickled = next(messages, (False, b""))
        job = _Shipped(pickled)
    packer = Packer(slots, by_value)
    answer = started(job, context._replace(allocate=packer.allocate))
    where = f"Raised in DataLoader worker process {context.worker}"
    for ticket, returned, message in messages:
        packer.take_back(returned)
        try:
            parcel, descriptor = _packed(packer, answer(pickle.loads(message)))
        except Exception as error:
            parcel, descriptor = Parcel(pickle.dumps(Failure(error, where))), None
        with suppress(ConnectionError):
            channel.send(pickle.dumps((ticket, *parcel)), descriptor)
        if is_closed(connection):
            break


def _packed(packer: Packer, batch: Any) -> tuple[Parcel, int | None]:
    try:
        return packer.pack(batch)
    except Exception as error:
        error.add_note(
            "This batch cannot be pickled, so it cannot leave its worker. Return tensors, arrays "
            "and plain Python values, or pass executor='threads'."
        )
        raise


def _messages(channel: Channel) -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            for message, _ in channel.receive():
                yield pickle.loads(message)


class _Shipped:
    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def start(self, context: WorkerContext) -> Callable[[Any], Any]:
        job: Job = pickle.loads(vars(self).pop("_pickled"))
        return job.start(context)
