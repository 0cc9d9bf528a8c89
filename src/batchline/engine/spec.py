"""The values that go down from a loader: what to load, by whom, and in which epoch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple, Protocol

from batchline.audience import Announcement, Audience
from batchline.blocks import Blocks
from batchline.diagnostics.outline import Outline
from batchline.engine.options import LoaderOptions, Where
from batchline.executors.base import Allocate
from batchline.kernels import Indices
from batchline.order import Order
from batchline.sources.wrapped import Wrapped
from batchline.steps import Batching, Keys

FEW_SAMPLES = 4  # for the spot check of a program whose samples are costly


class SlowWay(Protocol):
    """How one batch is made without a program. Each step seeds, and names samples in its errors."""

    seeds_each: bool

    def read(self, get: Callable[[Any], Any] | None = None) -> Any:
        """The samples. `get` stands in for the dataset's `__getitem__`."""

    def collate(self, samples: Any) -> Any: ...

    def collate_with(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` as the `collate_fn` would be called."""


class BatchProgram(Protocol):
    """One epoch's quicker way to do `collate_fn([dataset[key] for key in keys])`."""

    @property
    def outline(self) -> Outline: ...

    @property
    def is_idle(self) -> bool:
        """Whether it has nothing to offer."""

    @property
    def is_light(self) -> bool:
        """Whether it is quick, and runs none of the user's code once it `is_checked`."""

    @property
    def draws(self) -> bool:
        """Whether a light one takes numbers from the global generators."""

    @property
    def is_checked(self) -> bool: ...

    @property
    def wants_trial(self) -> bool:
        """Whether to load a few samples in vain first, to spare a whole batch the check."""

    def freeze(self) -> None:
        """Go on with the objects that the dataset and the `collate_fn` hold now."""

    def gather(self, keys: Keys) -> Any:
        """The batch, if it takes no seeding and nothing goes wrong. Else None."""

    def load(self, keys: Keys, slow: SlowWay) -> Any:
        """The batch, or torch's error. Any effect of the user's code happens once."""


class Backend(ABC):
    """What a front end tells the engine about its kind of batch."""

    @abstractmethod
    def collate(self, samples: list[Any]) -> Any:
        """The default collation."""

    @abstractmethod
    def convert(self, batch: Any) -> Any:
        """A source's batch, in this front end's array type."""

    @abstractmethod
    def convert_sample(self, sample: Any) -> Any:
        """What stands in for collation under `batch_size=None`."""

    @abstractmethod
    def wrap(self, dataset: Any) -> tuple[Wrapped, Callable[[Indices], Any]]:
        """`dataset` as a source, and a `take` that gives converted batches. May be `Declined`."""

    @abstractmethod
    def kernel(self, wrapped: Wrapped) -> Callable[[Any], Any] | None:
        """The kernel's `take` for `wrapped`, if its batches need no converting."""

    def program(self, dataset: Any, collate_fn: Any) -> BatchProgram | None:
        """For a dataset that cannot be wrapped, or that has a `collate_fn`."""
        return None

    def enter_worker(self, worker: int, count: int, seed: int, dataset: Any) -> None:  # noqa: B027
        """Set up a worker process."""

    def collate_into(self, allocate: Allocate) -> None:  # noqa: B027
        """In a worker, let `collate` take its memory from `allocate`."""

    def consulted(self, name: str) -> bool:
        """Whether the user's code in this worker has asked for its "id", or for "num_workers"."""
        return True


class Recipe(NamedTuple):
    """How a task becomes a batch. Each worker process gets a copy when it starts.

    Attributes:
        audience: The parts of the dataset that want to know the epoch.
        collate_fn: None for the backend's own.
        batched: False under `batch_size=None`.
        stream: Whether the dataset has no indices.
        read_once: Whether a stream has one reader, and not one in each worker as torch has it.
        blocks: The dataset's, if it is fetched a block at a time.
    """

    backend: Backend
    dataset: Any
    audience: Audience
    collate_fn: Callable[[Any], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    batched: bool = True
    skipping: bool = False
    stream: bool = False
    read_once: bool = True
    blocks: Blocks | None = None

    def transform_only(self) -> "Recipe":
        """For workers that are handed ready batches, and so have no dataset."""
        return Recipe(self.backend, None, Audience([]), transform=self.transform)


class Workers(NamedTuple):
    """Who makes the batches. The fields are the loader's arguments of like names."""

    number: int
    executor: Where
    prefetch_factor: int | None
    persistent: bool
    timeout: float
    in_order: bool
    init_fn: Callable[[int], object] | None
    context: Any

    @property
    def depth(self) -> int:
        """How many tasks each has at a time."""
        return self.prefetch_factor or 2


@dataclass(frozen=True, eq=False)
class Spec:
    """All that one epoch needs of its loader, as it stood when the epoch began."""

    recipe: Recipe
    workers: Workers
    order: Order
    batching: Batching
    options: LoaderOptions
    row_settings: tuple[str, ...]  # of the sources that cut their data into rows

    def suits_workers_of(self, other: "Spec") -> bool:
        """Whether workers that were started for `other` can serve this spec."""
        waiting: dict[str, Any] = {"timeout": 0, "in_order": True}  # which only the loader does
        ours, theirs = ((*x.recipe, *x.workers._replace(**waiting)) for x in (self, other))
        return all(map(same, ours, theirs))


def same(first: object, second: object) -> bool:
    comparable = isinstance(first, int | float | str | MethodType | Backend)
    return first is second or (comparable and type(first) is type(second) and first == second)


class Epoch(NamedTuple):
    """What a worker is told before its first task of an epoch.

    Attributes:
        key: All of the epoch's randomness follows from it.
        seeded: Whether user code runs under global generators that are seeded from the key.
        spares: Keys to try for a filler, when every row of a batch was skipped.
        batching, shuffle_buffer: Only a stream needs these, as it plans while it reads.
    """

    key: int
    seeded: bool
    announcement: Announcement
    spares: Sequence[Any]
    batching: Batching
    shuffle_buffer: int
