"""Where an epoch's steps come from, and which generators the user's code sees.

This is all that differs between a seeded loader and one that follows torch, whose schedule is in
`batchline.torch.schedule`.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from batchline.audience import Announcement, Listener, restored
from batchline.diagnostics.hazards import Concern
from batchline.engine.progress import Progress
from batchline.engine.spec import Epoch, Spec
from batchline.engine.state import check_match, position_of, state_of
from batchline.order import Plan, Position
from batchline.samplers.foreign import ForeignOrder
from batchline.seeding import derive_key
from batchline.steps import Task

MAX_SPARES = 1024


class Agenda(NamedTuple):
    """One epoch's work.

    Attributes:
        base_seed: What the global generators of new worker processes are seeded from.
        start: Where it starts.
        marks: What a state from inside the epoch holds.
        identity: Equal for agendas that have the same tasks, given the same `epoch`.
        following: Looks at the next epoch's agenda, if that can be known in advance.
    """

    epoch: Epoch
    tasks: Iterator[Task]
    base_seed: int
    start: Position = Position()
    marks: Mapping[str, Any] = {}
    identity: Hashable = None
    following: "Callable[[], Agenda | None] | None" = None


class Lineage(NamedTuple):
    """The base seed of lasting workers' first epoch, and how many epochs they have begun."""

    base_seed: int = 0
    passes: int = 0


class Schedule(ABC):
    """One mode's rules. It holds no state: that is in the loader's `Progress` and its pool.

    Attributes:
        opens_at_iter: Whether an epoch begins in `iter()`, and not at the first `next()`.
        follows_edits: Whether workers must see the dataset as it is when an epoch begins.
            Otherwise they keep it as it was when they started.
    """

    opens_at_iter: bool
    follows_edits: bool

    @abstractmethod
    def steps(self, spec: Spec) -> int:
        """The loader's length."""

    @abstractmethod
    def set_epoch(self, spec: Spec, epoch: int) -> None:
        """The user has named the next epoch."""

    @abstractmethod
    def announce(self, spec: Spec, progress: Progress, lineage: Lineage) -> list[Concern]:
        """An epoch is about to begin: agree on its number with the sampler and the dataset."""

    @abstractmethod
    def begin(self, spec: Spec, at: Position, lineage: Lineage) -> Agenda:
        """The work of the epoch that is beginning."""

    @abstractmethod
    def preview(self, spec: Spec, at: Position) -> Agenda:
        """What `begin` would give. Looking at it changes no epoch's order."""

    @abstractmethod
    def state(self, spec: Spec, at: Position) -> dict[str, Any]:
        """The state that saves `at`."""

    @abstractmethod
    def resume(self, spec: Spec, state: Mapping[str, Any]) -> Position:
        """Where to go on from. Raises, and changes nothing, if `state` does not fit."""


def epoch_of(spec: Spec, key: int, told: Announcement, keys: Callable[[], Iterator[Any]]) -> Epoch:
    """`keys` gives the epoch's first, of which enough are kept that one must load."""
    options, spares = spec.options, []
    if spec.recipe.skipping:
        spares = list(islice(keys(), min(options.max_errors + 1, MAX_SPARES)))
    return Epoch(key, options.seed is not None, told, spares, spec.batching, options.shuffle_buffer)


class SeededSchedule(Schedule):
    """Everything follows from the seed and the epoch."""

    opens_at_iter, follows_edits = False, True

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def steps(self, spec: Spec) -> int:
        return spec.order.steps(spec.batching)

    def set_epoch(self, spec: Spec, epoch: int) -> None:
        _take_over(spec)  # everyone gets this epoch when it begins

    def announce(self, spec: Spec, progress: Progress, lineage: Lineage) -> list[Concern]:
        audience, stream = spec.recipe.audience, spec.recipe.stream
        if stream and progress.upcoming.cursor and not progress.upcoming.marks:
            _take_over(spec)  # a state with no digest is of a stream that had the loader's epoch
        samplers = [listener for listener in _samplers(spec) if listener.notice()]
        # After a resume the user may be counting from somewhere else.
        for listener in samplers if spec.order.ranks is not None or not progress.resumed else ():
            progress.move_forward(listener.epoch or 0)
        epoch = progress.upcoming.epoch
        kept = [x for x in audience.listeners if x.notice() or _is_in_use(x, progress)]
        audience.latest = self._announcement(spec, epoch, kept)
        for listener in set(audience.listeners).difference(kept):
            listener.teller = weakref.ref(progress)
        if not stream:  # its reader tells it, since the draws there are the stream's
            audience.hear(audience.latest)
        others = (x for x in (*samplers, *kept) if x.epoch not in (None, epoch))
        return [_disagreement(listener, epoch, listener in kept) for listener in others]

    def begin(self, spec: Spec, at: Position, lineage: Lineage) -> Agenda:
        plan = spec.order.begin(self._seed, at)
        if not spec.recipe.stream:
            spec.recipe.audience.settle()  # a sampler may have passed the epoch on
        return self._agenda(spec, at, plan, spec.recipe.audience.latest)

    def preview(self, spec: Spec, at: Position) -> Agenda:
        return self._agenda(spec, at, spec.order.plan(self._seed, at), spec.recipe.audience.latest)

    def recall(self, spec: Spec, at: Position) -> Agenda | None:
        """The work from any place in the run, if there is any. The dataset is told that epoch."""
        audience, told = spec.recipe.audience, self._announcement(spec, at.epoch)
        if told.key == (latest := audience.latest).key:  # some may have kept their own epoch then
            held = zip(audience.listeners, latest.epochs, strict=True)
            has_moved = any(listener.epoch not in (None, epoch) for listener, epoch in held)
            told = latest._replace(serial=told.serial) if has_moved else latest
        if not spec.recipe.stream:
            audience.hear(told)
        plan = spec.order.recall(self._seed, at.epoch)
        is_inside = spec.recipe.stream or at.cursor < plan.count
        return self._agenda(spec, at, plan, told) if is_inside else None

    def _following(self, spec: Spec, at: Position) -> Agenda | None:
        if not spec.order.can_look_ahead():
            return None
        plan = spec.order.plan(self._seed, at)
        return self._agenda(spec, at, plan, self._announcement(spec, at.epoch))

    def _announcement(self, spec: Spec, epoch: int, kept: Iterable[Listener] = ()) -> Announcement:
        key = derive_key(derive_key(self._seed, epoch), "stream")
        return spec.recipe.audience.draft(epoch, key, kept)._replace(afresh=not spec.recipe.stream)

    def _agenda(self, spec: Spec, at: Position, plan: Plan, told: Announcement) -> Agenda:
        key = derive_key(self._seed, at.epoch, *(spec.order.ranks or ()))
        return Agenda(
            epoch_of(spec, key, told, plan.all_keys),
            plan.tasks(at.cursor, spec.batching),
            base_seed=derive_key(key, "workers", spec.batching.shard.rank) >> 2,
            start=at,
            marks=plan.marks,
            identity=(at.cursor, spec.order.describe(), plan.count, plan.digest),
            following=partial(self._following, spec, Position(at.epoch + 1)),
        )

    def state(self, spec: Spec, at: Position) -> dict[str, Any]:
        return {**self._identity(spec, at), **spec.order.marks(self._seed, at)}

    def resume(self, spec: Spec, state: Mapping[str, Any]) -> Position:
        position_of(state, self._seed)  # an order is shown only a state that is whole
        at = position_of(state := spec.order.adapted(state), self._seed)
        with restored(spec.recipe.audience, on_error_only=True):
            if not spec.recipe.stream and state["length"] != state_of(spec, at)["length"]:
                # Its length may follow the epoch that it was last told.
                told = self._announcement(spec, max(at.epoch - (not at.cursor), 0))
                spec.recipe.audience.latest = told
                spec.recipe.audience.hear(told)
            check_match(state, self._identity(spec, at))
            spec.order.resume(self._seed, at)
        _take_over(spec)
        return at

    def _identity(self, spec: Spec, at: Position) -> dict[str, Any]:
        settings = "; ".join(filter(None, [spec.order.settings(), *spec.row_settings]))
        return state_of(spec, at) | ({"settings": settings} if settings else {})


def _samplers(spec: Spec) -> list[Listener]:
    return spec.order.audience.listeners if isinstance(spec.order, ForeignOrder) else []


def _take_over(spec: Spec) -> None:
    """From now on the loader tells sampler and dataset the epoch, whatever the user told them."""
    for listener in (*_samplers(spec), *spec.recipe.audience.listeners):
        listener.take_over()


def _is_in_use(listener: Listener, progress: Progress) -> bool:
    """Whether another loader has told it the epoch that it is now in the middle of."""
    other = listener.teller and listener.teller()
    return other is not None and other is not progress and other.is_running


def _disagreement(listener: Listener, epoch: int, kept: bool) -> Concern:
    outcome = "It keeps its own, which no state saves" if kept else "It gets the loader's"
    return Concern(
        "epoch",
        f"{type(listener.part).__name__} has been told epoch {listener.epoch}, but this loader is "
        f"at epoch {epoch}. {outcome}. loader.set_epoch tells everyone the same.",
    )
