"""Making each batch torch's way and then ours, from the same state, and comparing the two."""

import copy
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch.utils import data as stock

from batchline.engine.streams import StreamAdapter
from batchline.errors import warn
from batchline.generators import global_generators
from batchline.introspection import generator_state, is_generator
from batchline.snapshots import Snapshot
from batchline.torch.installed.differences import difference
from batchline.torch.installed.ledger import Entry
from batchline.torch.installed.rewinding import reachable, rewinding
from batchline.torch.installed.twins import torchs_twin
from batchline.torch.loader import DataLoader, is_plain

Start = Callable[[Any], Any]
_CAUSES = (
    "A pipeline also differs from itself if it draws from an unseeded source, or, without workers, "
    "edits its stored samples as it reads them: check that one with num_workers=1. Otherwise this "
    "is a fault of batchline's. Please report it, and use torch's loader meanwhile."
)


class _Outcome(NamedTuple):
    value: Any
    error: Exception | None
    generators: Any


class Checked:
    """An epoch of `loader`, which `ours` begins. `torchs` begins one of a stock loader."""

    def __init__(self, loader: DataLoader[Any], ours: Start, torchs: Start, entry: Entry) -> None:
        self._loader, self._entry, self._number = loader, entry, 0
        self._torchs: Any = None
        twin = torchs_twin(loader)
        if loader._iterator is None:  # persistent workers are started and stopped together
            twin._iterator = None
        samplers = self._samplers()
        if self._is_hindered(_obstacle(loader) or _own_stream(twin) or _passing_obstacle(samplers)):
            self._ours = ours(loader)
        else:
            self._ours, self._torchs = self._both(
                lambda: ours(loader), lambda: torchs(twin), samplers
            )

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._ours)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_ours"), name)

    def __next__(self) -> Any:
        if self._torchs is None or self._is_hindered(
            _passing_obstacle(samplers := self._samplers())
        ):
            self._torchs = None
            return next(self._ours)
        try:
            batch, expected = self._both(self._ours.__next__, self._next_copy, samplers)
            self._require(difference(batch, expected, "batch"))
        finally:
            self._number += 1
        self._entry.compared += 1
        return batch

    def _next_copy(self) -> Any:
        return _in_new_containers(next(self._torchs))

    def _samplers(self) -> Snapshot:
        loader = self._loader
        return Snapshot([loader.sampler, loader.batch_sampler], without=loader.dataset, bare=True)

    def _is_hindered(self, obstacle: str | None) -> bool:
        if obstacle and obstacle != self._entry.unchecked:
            self._entry.unchecked = obstacle
            warn(f"batchline cannot check {self._entry.title}, since {obstacle}.")
        return bool(obstacle)

    def _both(
        self, ours: Callable[[], Any], torchs: Callable[[], Any], samplers: Snapshot
    ) -> tuple[Any, Any]:
        loader = self._loader
        is_shared = not (loader.num_workers or isinstance(loader.dataset, stock.IterableDataset))
        code = loader.dataset if is_shared else type(loader.dataset), loader.collate_fn
        objects = reachable(loader.generator, *(() if loader.num_workers else code))
        generators = [*filter(is_generator, objects)]
        with rewinding(objects, samplers):
            expected = _attempt(torchs, generators)
        found = _attempt(ours, generators)
        if type(found.error) is not type(expected.error):
            endings = map(_ending, (found.error, expected.error))
            self._require(
                "batchline {}, and torch {}".format(*endings), found.error or expected.error
            )
        if difference(found.generators, expected.generators, "state"):
            self._require("other random numbers have been drawn")
        if found.error:
            raise found.error
        return found.value, expected.value

    def _require(self, problem: str | None, cause: Exception | None = None) -> None:
        if problem:
            self._entry.has_differed = True
            raise RuntimeError(
                f"Step {self._number} of this epoch differs from torch's, in {self._entry.title}: "
                f"{problem}. {_CAUSES}"
            ) from cause


def _obstacle(loader: DataLoader[Any]) -> str | None:
    if not is_plain(loader) or isinstance(loader.dataset, StreamAdapter):
        return "it uses what torch's loader does not have"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, batches come in any order"
    return "torch reads a DataPipe" if isinstance(loader.dataset, stock.IterDataPipe) else None


def _own_stream(twin: Any) -> str | None:
    """Gives torch's side a copy of a stream that no worker copies, or says why it cannot."""
    if isinstance(twin.dataset, stock.IterableDataset) and not twin.num_workers:
        try:
            vars(twin)["dataset"] = copy.deepcopy(twin.dataset)
        except Exception:
            return "its stream cannot be copied, to be read twice"
    return None


def _passing_obstacle(samplers: Snapshot) -> str | None:
    if threading.current_thread() is not threading.main_thread():
        return "it is read on a thread, while others may draw random numbers"
    return None if samplers.whole else "its sampler is used up by reading"


def _in_new_containers(batch: Any, depth: int = 4) -> Any:
    """The second pass may edit a list that both batches hold, which would hide the difference."""
    if depth and type(batch) is dict:
        return {key: _in_new_containers(item, depth - 1) for key, item in batch.items()}
    if depth and type(batch) in (list, tuple):
        return type(batch)(_in_new_containers(item, depth - 1) for item in batch)
    return batch


def _attempt(step: Callable[[], Any], generators: list[Any]) -> _Outcome:
    value = error = None
    try:
        value = step()
    except Exception as raised:
        error = raised
    states = [state for _, state in global_generators().save()]
    return _Outcome(value, error, [states, [*map(generator_state, generators)]])


def _ending(error: Exception | None) -> str:
    if isinstance(error, StopIteration):
        return "ends the epoch"
    return "goes on" if error is None else f"raises {error!r}"
