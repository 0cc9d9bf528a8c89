"""Workers as actors on the user's Ray cluster.

Most of Ray's functions start a cluster if there is none, so they are called only after `_session`
has shown that the one the actors were started on is still there.
"""

import io
import os
import pickle
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import AuthenticationError, connection
from typing import Any, NamedTuple, TypeAlias

from batchline.errors import Failure, warn
from batchline.executors.base import (
    Executor,
    Job,
    Launcher,
    Lost,
    Outcome,
    WorkerContext,
    raising,
    started,
)
from batchline.executors.pickling import quickened, setting_aside
from batchline.executors.ray_placement import capturing_group, find_room
from batchline.executors.threads import stack_of
from batchline.kernels import Array

_PLACEMENT_S = 15.0  # an actor that has not started by then is taken to be waiting for room
_CHECK_EVERY_S = 0.5
_STACK_WAIT_S = 15.0  # Ray may have to start a process to ask
_OUT_OF_BAND_BYTES = 32 << 10  # smaller arrays are quicker inside the pickle

_Parcel: TypeAlias = tuple[bytes, list[Array]]
"""A pickle, and the memory of its large arrays, which Ray carries without pickling it again."""


@dataclass(frozen=True, kw_only=True)
class RayExecutor(Launcher):
    """Runs a loader's workers as actors on the Ray cluster that this program is connected to.

    Pass it as `executor=`; `num_workers` is the number of actors. It only describes them, so it can
    be pickled, and shared between loaders. Each option is Ray's actor option of the same name, and
    applies to each actor.

    Examples:
        >>> RayExecutor(num_cpus=2, scheduling_strategy="SPREAD")
        RayExecutor(num_cpus=2, scheduling_strategy='SPREAD')

    It never starts Ray: call `ray.init()` before iterating. Every node needs batchline, and any
    file that the dataset reads, at the same path. Actors take seconds to start, so keep them with
    `persistent_workers=True`. Inside a Ray Tune trial they take the room that its placement group
    has to spare, and then the cluster's.
    """

    num_cpus: float = 1
    num_gpus: float | None = None
    memory: int | None = None
    resources: Mapping[str, float] | None = None
    label_selector: Mapping[str, str] | None = None
    scheduling_strategy: Any = None
    runtime_env: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options().items())
        return f"RayExecutor({options})"

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def launch(self, job: Job, size: int) -> Executor:
        if _session() is None:
            raise RuntimeError(
                "A RayExecutor needs a Ray cluster, and never starts one. Install batchline[ray], "
                "and call ray.init() before iterating over the loader."
            )
        return _Actors(job, size, self._options())


def _session() -> Hashable:
    """What tells this process's connection to Ray from any other. None if it has none."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_job_id()


class _Call(NamedTuple):
    ticket: int
    message: _Parcel
    answer: futures.Future[_Parcel]


class _Actor:
    """The caller's hold on one actor, and the calls whose answers it has yet to hand on."""

    def __init__(self, handle: Any, can_share: bool) -> None:
        self.handle, self.can_share = handle, can_share
        self.calls: deque[_Call] = deque()
        self.placed: futures.Future[tuple[str, Any, bytes]] = handle.address.remote().future()
        self.overdue_at = time.monotonic() + _PLACEMENT_S

    def call(self, ticket: int, message: _Parcel) -> None:
        # A future has its result brought to this node in the background, which ray.wait does not.
        self.calls.append(_Call(ticket, message, self.handle.answer.remote(message).future()))


class _Actors(Executor):
    """The job is put in the object store once. Every actor, and every replacement, reads that."""

    def __init__(self, job: Job, size: int, options: dict[str, Any]) -> None:
        import ray

        super().__init__(size)
        self._session, self._options = _session(), options
        try:
            parcel = _pack(job)
        except Exception as error:
            error.add_note(
                "Ray's actors get the dataset and the loader's functions by pickling. Open files "
                "and connections in worker_init_fn, not in __init__."
            )
            raise
        self._job: Any = ray.put(parcel)
        # Ray must not restart or retry by itself: only the engine knows what may be done twice.
        self._class = ray.remote(max_restarts=0)(LoadingActor)
        self._group = capturing_group(options)
        self._places = find_room(self._group, options, size) if self._group else [{}] * size
        if sharing := sum("num_cpus" in place for place in self._places):
            warn(
                f"Neither the placement group that this runs in nor the cluster has CPUs free for "
                f"{sharing} of {size} DataLoader workers, so those will share the group's. Give "
                "the group a bundle for each, or pass RayExecutor(num_cpus=0) to share on purpose."
            )
        self._actors: dict[int, _Actor] = {}
        self._stop = weakref.finalize(self, _stop, self._actors, self._session)
        for worker in range(size):
            self._start(worker, can_share=self._group is not None)

    def _start(self, worker: int, can_share: bool, **overrides: Any) -> _Actor:
        options = self._options | self._places[worker] | overrides
        cpus = options.get("num_cpus", 0)
        context = WorkerContext(worker, self.size, own_process=True, cores=max(1, int(cpus)))
        handle = self._class.options(**options).remote(self._job, context)
        self._actors[worker] = _Actor(handle, can_share and cpus > 0)
        return self._actors[worker]

    def submit(self, worker: int, ticket: int, message: Any) -> None:
        if _session() == self._session:  # otherwise `receive` says so, which ends the epoch
            actor = self._actors.get(worker) or self._start(worker, can_share=True)
            actor.call(ticket, _pack(message))

    def receive(self, timeout: float) -> list[tuple[int, Outcome] | Lost]:
        oldest = [actor.calls[0].answer for actor in self._actors.values() if actor.calls]
        futures.wait(oldest, min(timeout, _CHECK_EVERY_S), futures.FIRST_COMPLETED)
        if _session() != self._session:
            raise RuntimeError(
                "This iterator's actors are out of reach: Ray has been shut down, or this process "
                "is a fork. Call ray.init(), and start a new epoch."
            )
        events: list[tuple[int, Outcome] | Lost] = []
        for worker, actor in list(self._actors.items()):
            if time.monotonic() > actor.overdue_at and not actor.placed.done():
                self._hurry(worker, actor)
            else:
                events += self._events(worker, actor)
        return events

    def _events(self, worker: int, actor: _Actor) -> list[tuple[int, Outcome] | Lost]:
        """An actor's answers, strictly in order, so that a death is blamed on the right batch."""
        from ray import exceptions

        events: list[tuple[int, Outcome] | Lost] = []
        while actor.calls and actor.calls[0].answer.done():
            ticket, _, answer = actor.calls.popleft()
            error = answer.exception()
            if error is None:
                events.append((ticket, partial(_opened, answer.result())))
            elif isinstance(error, exceptions.RayTaskError):
                events.append((ticket, raising(error)))
            elif isinstance(
                error, exceptions.ActorUnschedulableError | exceptions.RuntimeEnvSetupError
            ):
                raise RuntimeError(f"Ray cannot start an actor with {self._options}: {error}")
            else:  # the actor has died, or its node has, perhaps with a finished batch on it
                _stop({worker: self._actors.pop(worker)}, self._session)
                cause = f"DataLoader worker {worker}, a Ray actor, was lost"
                return [*events, Lost(worker, cause, f"\n{error}")]
        return events

    def _hurry(self, worker: int, actor: _Actor) -> None:
        """Deal with an actor that Ray finds no room for.

        A replacement makes do with less, and so does one that a placement group's task started.
        """
        actor.overdue_at = float("inf")
        waiting = f"DataLoader worker {worker} has waited {_PLACEMENT_S:g} seconds to start"
        if actor.can_share:
            warn(f"{waiting}, so it will share the cluster's CPUs instead of reserving any.")
            _stop({worker: actor}, self._session)
            sharing = self._start(worker, can_share=False, num_cpus=0)
            for ticket, message, _ in actor.calls:
                sharing.call(ticket, message)
        else:
            warn(
                f"{waiting}. {self._shortage()} Lower num_workers or add nodes, or pass timeout= "
                "to make waiting an error."
            )

    def _shortage(self) -> str:
        import ray

        free = ray.available_resources()
        names = ["CPU", "GPU", *self._options.get("resources", ())]
        strategy = self._options.get("scheduling_strategy")
        group = self._group or getattr(strategy, "placement_group", None)
        beside = f", outside a placement group with bundles {group.bundle_specs}" if group else ""
        return (
            f"Each of {self.size} actors asks Ray for {self._options}, and the cluster has "
            f"{ {name: free.get(name, 0) for name in names} } free{beside}."
        )

    def stack(self, worker: int) -> str:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        actor = self._actors[worker]
        if not actor.placed.done():
            return f"(It has not started. {self._shortage()})"
        try:
            node, *listener = actor.placed.result()
            ask = ray.remote(_read_stack).options(
                num_cpus=0,
                max_retries=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env=self._options.get("runtime_env"),
            )
            return str(ask.remote(*listener).future().result(_STACK_WAIT_S))
        except Exception:
            return "(it does not answer)"

    def close(self, wait: bool = True) -> None:
        self.closed = True
        self._stop()
        self._job = None  # frees it in the object store


def _stop(actors: dict[int, _Actor], session: Hashable) -> None:
    if _session() == session:
        import ray

        for actor in actors.values():
            with suppress(Exception):  # the cluster may be out of reach
                ray.kill(actor.handle)
    actors.clear()


class LoadingActor:
    """What runs on the cluster. Ray's dashboard and logs show it by this name.

    Only an actor that takes one call at a time runs it on the main thread, which `signal.signal`
    needs. So a busy one cannot be asked where it is through Ray, and tells that on a local port.
    """

    def __init__(self, job: _Parcel, context: WorkerContext) -> None:
        self._job, self._seat = _Shipped(job), context
        self._where = f"DataLoader worker {context.worker}, a Ray actor on {socket.gethostname()}"
        self._answer: Callable[[Any], Any] | None = None
        self._key = os.urandom(32)
        self._listener = connection.Listener(("127.0.0.1", 0), authkey=self._key)
        threading.Thread(target=_tell_stack, args=(self._listener,), daemon=True).start()

    def address(self) -> tuple[str, Any, bytes]:
        """Its node, the address there that tells its stack, and the key to that."""
        import ray

        return ray.get_runtime_context().get_node_id(), self._listener.address, self._key

    def answer(self, message: _Parcel) -> _Parcel:
        if self._answer is None:  # not in __init__, whose time counts as waiting for room
            self._answer = started(self._job, self._seat)
        try:
            return _pack_batch(self._answer(_unpack(message)))
        except Exception as error:
            return _pack(Failure(error, f"Raised in {self._where}"))


def _tell_stack(listener: connection.Listener) -> None:
    while True:
        with suppress(AuthenticationError, ConnectionError, EOFError), listener.accept() as asker:
            asker.send(stack_of(threading.main_thread()))


def _read_stack(address: Any, key: bytes) -> str:
    """Runs on the actor's node."""
    with connection.Client(address, authkey=key) as actor:
        return str(actor.recv())


class _Shipped:
    def __init__(self, parcel: _Parcel) -> None:
        self._parcels = [parcel]

    def start(self, context: WorkerContext) -> Callable[[Any], Any]:
        try:
            job: Job = _unpack(self._parcels.pop())
        except OSError as error:
            error.add_note(
                "Mapped files travel as paths. Every node needs the same file at the same path: "
                "use a shared file system, or copy it with its modification time (cp -p, rsync -a)."
            )
            raise
        except ImportError as error:
            error.add_note(
                "Every node must be able to import the dataset's code. Install it there, or name "
                "it in the runtime_env of ray.init()."
            )
            raise
        return job.start(context)


def _pack_batch(batch: Any) -> _Parcel:
    try:
        return _pack(batch)
    except Exception as error:
        error.add_note(
            "This batch cannot be pickled, so it cannot leave its actor. Return tensors, arrays "
            "and plain Python values."
        )
        raise


def _pack(value: Any) -> _Parcel:
    from ray.cloudpickle import CloudPickler  # it knows Ray's references and handles

    file, large = io.BytesIO(), list[Array]()
    callback = setting_aside(large, _OUT_OF_BAND_BYTES)
    quickened(CloudPickler)(file, 5, buffer_callback=callback).dump(value)
    return file.getvalue(), large


def _unpack(parcel: _Parcel) -> Any:
    """The value, in memory of its own: the object store's is read-only, and scarce."""
    pickled, large = parcel
    return pickle.loads(pickled, buffers=[memory.copy() for memory in large])


def _opened(parcel: _Parcel) -> Any:
    answer = _unpack(parcel)
    if type(answer) is Failure:
        raise answer.rebuild()
    return answer
