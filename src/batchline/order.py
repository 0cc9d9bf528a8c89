"""The contract of an order: which rows stand at which positions, and how they go to the ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from batchline.kernels import Indices
from batchline.steps import Batching, Task, key_list, row_tasks


class Position(NamedTuple):
    """A place in a run.

    Attributes:
        cursor: How much of the epoch all ranks together have received.
        marks: What a state must also hold for the order to be checked there, by key.
    """

    epoch: int = 0
    cursor: int = 0
    marks: Mapping[str, Any] = {}


class Plan(ABC):
    """One epoch of an order.

    Attributes:
        count: Where the cursor ends.
        marks: Those of every position inside the epoch.
        digest: Tells this plan from others of its order and epoch, if there can be others.
    """

    count: int
    marks: Mapping[str, Any] = {}
    digest: str | None = None

    @abstractmethod
    def tasks(self, cursor: int, batching: Batching) -> Iterator[Task]:
        """One rank's steps, from `cursor` on. This is the rule for dealing."""

    def all_keys(self) -> Iterator[Any]:
        """Every key, in the unsharded order."""
        return chain.from_iterable(key_list(task.keys) for task in self.tasks(0, Batching(1024)))


@dataclass
class RowPlan(Plan):
    """`count` rows, of which each step's are dealt to the ranks in turn."""

    count: int
    keys_at: Callable[[Indices], Any]

    def tasks(self, cursor: int, batching: Batching) -> Iterator[Task]:
        return row_tasks(self.keys_at, self.count, cursor, batching)


class Order(ABC):
    """A function from a seed and an epoch to a `Plan`. It knows no data.

    Attributes:
        whole_batches: Whether it makes the batches itself, so that the cursor counts those.
        sequential: Whether rows come in the dataset's own order.
        foresees: Whether its tasks name the blocks to fetch ahead.
        ranks: This process's rank, if the order is already one rank's share.
    """

    whole_batches = False
    sequential = False
    foresees = False
    ranks: tuple[int, ...] | None = None

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows in an epoch, or of batches."""

    @abstractmethod
    def describe(self) -> str:
        """What every state must match. Orders that describe themselves alike must be alike."""

    @abstractmethod
    def plan(self, seed: int, at: Position) -> Plan:
        """The epoch that `at` lies in. Looking at it changes no epoch's order."""

    def steps(self, batching: Batching) -> int:
        """The number of steps in an epoch, on every rank."""
        return batching.steps(len(self))

    def check_room(self, share: float) -> None:  # noqa: B027
        """If it `foresees`, raise unless the cache is enough for this share of the ranks."""

    # The rest matters only to an order that depends on more than its description.

    def begin(self, seed: int, at: Position) -> Plan:
        """As `plan`, for an epoch that is really run."""
        return self.plan(seed, at)

    def recall(self, seed: int, epoch: int) -> Plan:
        """As `plan`, for an epoch that may be long past or far off. It leaves no trace."""
        return self.plan(seed, Position(epoch))

    def can_look_ahead(self) -> bool:
        """Whether the next epoch's `plan` may be asked for while this one runs."""
        return True

    def settings(self) -> str | None:
        """What a state from the middle of an epoch must match as well."""
        return None

    def marks(self, seed: int, at: Position) -> Mapping[str, Any]:
        """The further keys of a state that is saved at `at`."""
        return {}

    def adapted(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """A saved state as this order would have saved it, if it can go on from another's."""
        return state

    def resume(self, seed: int, at: Position) -> None:
        """Get ready to go on from a loaded state, or raise and change nothing."""
        if at.cursor:
            check_cursor(at.cursor, len(self))


def check_cursor(cursor: int, count: int) -> None:
    if cursor >= count:
        raise ValueError(
            f"cannot resume: the state is damaged: its cursor is {cursor:,}, but an epoch ends at "
            f"{count:,}"
        )


def refusal(epoch: int, difference: str, what: str) -> ValueError:
    return ValueError(
        f"cannot resume: the state was saved {difference}. Load it with the same {what}, or call "
        f"set_epoch({epoch}) to start that epoch afresh."
    )
