"""Making each batch torch's way and then ours, from the same state, and comparing the two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from torch.utils import data as stock

from batchline.engine.streams import StreamAdapter
from batchline.errors import warn
from batchline.generators import global_generators, preserved_globals
from batchline.introspection import (
    attributes_of,
    generator_state,
    held_objects,
    is_generator,
    is_plumbing,
    preserved,
)
from batchline.snapshots import Snapshot
from batchline.torch.installed.differences import difference
from batchline.torch.installed.ledger import Entry
from batchline.torch.installed.twins import twin_of
from batchline.torch.loader import DataLoader, is_plain

Start = Callable[[Any], Any]
_UNREPEATABLE = (
    "If the pipeline gives other results each time that it is run from the same seeds, as with "
    "np.random.default_rng() or the time, it cannot be checked. Otherwise this is a fault of "
    "batchline's: please report it, and use batchline.torch.DataLoader(vectorize=False) meanwhile."
)


class _Outcome(NamedTuple):
    value: Any
    error: Exception | None
    generators: Any


def checked(loader: DataLoader[Any], ours: Start, torchs: Start, entry: Entry) -> Any:
    """An epoch of `loader`, which `ours` begins. `torchs` begins one of a stock loader."""
    if obstacle := _obstacle(loader):
        if obstacle != entry.unchecked:
            warn(f"batchline cannot check {entry.title}, since {obstacle}.")
        entry.unchecked = obstacle
        return ours(loader)
    return _Checked(loader, ours, torchs, entry)


def _obstacle(loader: DataLoader[Any]) -> str | None:
    dataset = loader.dataset
    if not is_plain(loader) or isinstance(dataset, StreamAdapter):
        return "it uses what torch's loader does not have"
    if loader.num_workers and not loader.in_order:
        return "with in_order=False, batches come in any order"
    if isinstance(dataset, stock.IterDataPipe):
        return "torch itself reads a DataPipe"
    if isinstance(dataset, stock.IterableDataset) and not loader.num_workers:
        if any(isinstance(held, Iterator) for _, held in held_objects(dataset)):
            return "its stream is used up by reading"
    elif not _samplers(loader).whole:
        return "its sampler is used up by reading"
    return None


def _samplers(loader: DataLoader[Any]) -> Snapshot:
    return Snapshot([loader.sampler, loader.batch_sampler], without=loader.dataset, bare=True)


class _Checked:
    """Our iterator, beside torch's."""

    def __init__(self, loader: DataLoader[Any], ours: Start, torchs: Start, entry: Entry) -> None:
        self._loader, self._entry, self._number = loader, entry, 0
        twin = twin_of(loader, stock.DataLoader)
        if loader._iterator is None:  # persistent workers are started and stopped together
            twin._iterator = None
        self._ours, self._torchs = self._both(lambda: ours(loader), lambda: torchs(twin))

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._ours)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_ours"), name)

    def __next__(self) -> Any:
        try:
            batch, expected = self._both(self._ours.__next__, self._torchs.__next__)
            self._require(difference(batch, expected, "batch"))
        finally:
            self._number += 1
        self._entry.compared += 1
        return batch

    def _both(self, ours: Callable[[], Any], torchs: Callable[[], Any]) -> tuple[Any, Any]:
        loader = self._loader
        held = [x for _, x in held_objects([loader.dataset, loader.collate_fn, loader.generator])]
        generators = [*filter(is_generator, held)]
        with preserved_globals(), preserved(generators), _undoing(held, _samplers(loader)):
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
                f"{problem}. {_UNREPEATABLE}"
            ) from cause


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


@contextmanager
def _undoing(held: list[Any], samplers: Snapshot) -> Iterator[None]:
    """Puts back the samplers, and the attributes of the dataset and of what it holds."""
    owners = (attributes_of(each) for each in held if not is_plumbing(each))
    saved = [(attributes, attributes.copy()) for attributes in owners if attributes]
    try:
        yield
    finally:
        samplers.restore()
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)
