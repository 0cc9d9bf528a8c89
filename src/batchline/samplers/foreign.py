"""Any sampler that is not ours, as an order.

It makes one pass an epoch, under seeded generators. What a pass leaves in it is of two kinds. A
shuffle in place is put back, so that no epoch depends on those before it. Any other trace, such as
a place or a count, stays as it would without a seed, and a resume brings a new sampler there by
going through the same passes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchline.audience import Audience, listens, restored
from batchline.errors import warn
from batchline.generators import global_generators
from batchline.introspection import (
    attributes_of,
    digest_of,
    generator_state,
    is_generator,
    is_unpatched,
    preserved,
    seed_generator,
)
from batchline.order import Order, Position, check_cursor, refusal
from batchline.samplers.listing import Listing
from batchline.seeding import PrivateGlobals, derive_key
from batchline.signature import Signature
from batchline.snapshots import Change, Snapshot

_SETTINGS = ("num_replicas", "seed", "shuffle", "drop_last", "batch_size")  # of torch's samplers
_SURE_ROTATION = 12  # so many items are not shuffled into a rotation by chance


@dataclass(frozen=True)
class _History:
    """The passes that a sampler has made.

    Attributes:
        remembers: Whether any has left a trace.
        last: The seed and epoch of the latest. It gave `listing`, left `traces`, and left the
            sampler with this `signature`.
        digest_before: That of the pass before the latest.
        origin: What undoes the traces of them all.
        whole: False if the sampler holds a live iterator, so that no pass can be undone.
        shuffles_stay: Whether it goes on through what it has shuffled. None until that is known.
    """

    passes: int = 0
    remembers: bool = False
    last: tuple[int, int] | None = None
    listing: Listing | None = None
    traces: tuple[Change, ...] = ()
    signature: int | None = None
    digest_before: str | None = None
    origin: tuple[Change, ...] = ()
    whole: bool = True
    shuffles_stay: bool | None = None


class ForeignOrder(Order):
    """The rows or batches that a sampler gives.

    Attributes:
        audience: The sampler, and the one inside it if it is a batch sampler like torch's.
    """

    def __init__(self, sampler: Iterable[Any], whole_batches: bool, dataset: object) -> None:
        self._sampler, self.whole_batches, self._dataset = sampler, whole_batches, dataset
        self._parts: tuple[Any, Any] = sampler, getattr(sampler, "sampler", None)
        self.audience, self._history = Audience(self._parts), _History()

    @property
    def ranks(self) -> tuple[int, ...] | None:  # type: ignore[override]
        if not any(hasattr(part, "num_replicas") for part in self._parts):
            return None
        return tuple(part.rank for part in self._parts if hasattr(part, "rank"))

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def describe(self) -> str:
        return f"{'batches' if self.whole_batches else 'rows'} of {type(self._sampler).__name__}"

    def settings(self) -> str | None:
        """An order that differs by rank can have no digest in the state, so it has these."""
        if self.ranks is None:
            return None
        found = [(name, getattr(part, name, None)) for part in self._parts for name in _SETTINGS]
        return ", ".join(f"{name}={x}" for name, x in found if isinstance(x, int | np.integer))

    # Listing.

    def can_look_ahead(self) -> bool:
        """Only torch's own samplers, and plain sequences, are known to leave no trace anywhere."""
        return _is_traceless(self._sampler)

    def plan(self, seed: int, at: Position) -> Listing:
        if not self.can_look_ahead() or self._is_listed(seed, at):
            return self.begin(seed, at)  # the pass is then kept for its epoch
        told = [(x, x.notice(), x.epoch or 0) for x in self.audience.listeners]
        try:
            listing = self._list(seed, at.epoch)[0]
        finally:
            for listener, is_users, epoch in told:
                listener.tell(epoch, afresh=False)
                listener.is_users = is_users
        listing.marks = {"digest": listing.digest}
        return listing

    def begin(self, seed: int, at: Position) -> Listing:
        history = self._history
        if history.listing and self._is_listed(seed, at):
            return history.listing
        if history.last == (seed, at.epoch):  # it has been edited since: that pass is made anew
            for change in history.traces:
                change.undo()
            self._history = replace(history, passes=history.passes - 1, last=None, listing=None)
        listing = self._make_pass(seed, at.epoch)
        if at.cursor and at.marks.get("digest"):  # this is not the sampler that it was loaded with
            _check_digest(at, listing)
        return listing

    def recall(self, seed: int, epoch: int) -> Listing:
        history = self._history
        if history.listing and history.last == (seed, epoch):
            return history.listing
        if self.can_look_ahead():
            return self.plan(seed, Position(epoch))
        if not (history.whole and self._snapshot().whole):
            raise ValueError(
                f"{type(self._sampler).__name__} holds an iterator, so only its latest epoch can "
                "be made again. Make a loader with a new sampler, and remake the batch with that."
            )
        with restored(self.audience), self._undoable() as undo:
            for epochs in [epoch], range(epoch + 1):  # all, if it remembers the earlier ones
                undo()
                for change in history.origin:
                    change.undo()
                self._history = _History()
                for number in epochs:
                    listing = self._make_pass(seed, number)
                if not self._history.remembers:
                    break
            undo()
        return listing

    def _is_listed(self, seed: int, at: Position) -> bool:
        """Whether the latest pass still stands for the epoch that `at` lies in."""
        history = self._history
        if history.last != (seed, at.epoch):
            return False
        return bool(at.cursor) or not history.whole or self._is_unedited()

    def _is_unedited(self) -> bool:
        return self._history.signature is not None and self._history.signature == self._signature()

    def _signature(self) -> int:
        return Signature(*self._parts, ignored=self.audience.epoch_attributes).value

    def _make_pass(self, seed: int, epoch: int) -> Listing:
        history, traceless = self._history, self.can_look_ahead()
        before = Snapshot() if traceless else self._snapshot()
        listing, at_random = self._list(seed, epoch)
        shuffles, traces = self._sorted(before.changes(), at_random)
        whole = before.whole and Snapshot(*(x.now for x in traces if x.is_entry), bare=True).whole
        stay = history.shuffles_stay
        if shuffles and stay is None and (traces or not whole):
            stay = not whole or self._goes_on(seed, epoch, shuffles, listing)
        if stay:
            traces += shuffles
        else:
            for change in shuffles:
                change.undo()
        passes = history.passes if history.remembers else 0
        listing.marks = {"digest": listing.digest} | ({"passes": passes} if passes else {})
        self._history = _History(
            passes=history.passes + 1,
            remembers=history.remembers or bool(traces) or not whole,
            last=(seed, epoch),
            listing=listing,
            traces=tuple(traces),
            signature=None if traceless else self._signature(),
            digest_before=history.listing.digest if history.listing else history.digest_before,
            origin=tuple({x.place: x for x in (*traces, *history.origin)}.values()),
            whole=whole,
            shuffles_stay=stay,
        )
        return listing

    def _list(self, seed: int, epoch: int) -> tuple[Listing, bool]:
        """Also says whether the pass drew any random numbers that can be seen."""
        key = derive_key(seed, epoch, "sampler")
        with PrivateGlobals(key), ExitStack() as stack:
            start, own = _states([]), list[Any]()
            for part in self._parts:
                if listens(part):
                    part.set_epoch(epoch)
                stack.enter_context(preserved(found := _own_generators(part)))
                for generator in found:
                    seed_generator(generator, key)
                own += found
            at_random, start = _states([]) != start, _states(own)
            listing = Listing(self._sampler, self.whole_batches)
            at_random |= _states(own) != start
        for listener in self.audience.listeners:
            listener.take_over()
        self.audience.settle()
        return listing, at_random

    def _sorted(self, changes: list[Change], at_random: bool) -> tuple[list[Change], list[Change]]:
        """A pass's shuffles, and its traces. The epoch that it was told is neither."""
        told = {(id(attributes_of(x.owner)), x.name) for x in self.audience.listeners}
        # With a `set_epoch`, it may have made a generator for this pass alone.
        may_shuffle = at_random or bool(told)
        shuffles, traces = list[Change](), list[Change]()
        for change in changes:
            if change.place in told:
                continue
            is_shuffle = may_shuffle and change.reordering()
            if is_shuffle and not (at_random and len(change.before) < _SURE_ROTATION):
                is_shuffle = not change.is_rotation()
            (shuffles if is_shuffle else traces).append(change)
        return shuffles, traces

    def _goes_on(self, seed: int, epoch: int, shuffles: list[Change], listing: Listing) -> bool:
        """Whether the same pass again gives other rows, even with its shuffles put back."""
        with self._undoable() as undo:
            for change in shuffles:
                change.undo()
            again, _ = self._list(seed, epoch)
            undo()
        return again.digest != listing.digest

    def _snapshot(self) -> Snapshot:
        return Snapshot(*self._parts, without=self._dataset)

    @contextmanager
    def _undoable(self) -> Iterator[Callable[[], None]]:
        """Yields what puts the sampler back, and what is known of it. An error does that too."""
        snapshot, history = Snapshot() if self.can_look_ahead() else self._snapshot(), self._history

        def undo() -> None:
            snapshot.restore()
            self._history = history
            self.audience.settle()

        try:
            yield undo
        except BaseException:
            undo()
            raise

    # Saving and resuming.

    def marks(self, seed: int, at: Position) -> Mapping[str, Any]:
        marks, history = dict(at.marks if at.cursor else {}), self._history
        if not at.cursor and (passes := self._passes_before(seed, at.epoch)):
            begun = history.last == (seed, at.epoch) or history.listing is None
            digest = history.digest_before if begun else history.listing and history.listing.digest
            by_rank = any(hasattr(part, "rank") for part in self._parts)
            marks = {"passes": passes, "digest": None if by_rank else digest}
        if self.ranks is not None:
            return {"passes": marks["passes"]} if "passes" in marks else {}
        return {"digest": None, **marks}  # even as None: some formats load only known keys

    def _passes_before(self, seed: int, epoch: int) -> int:
        """How many passes the sampler would remember when it began this epoch."""
        history = self._history
        return history.passes - (history.last == (seed, epoch)) if history.remembers else 0

    def resume(self, seed: int, at: Position) -> None:
        behind = at.marks.get("passes", 0) != self._passes_before(seed, at.epoch)
        if not (behind or at.cursor):
            return
        with self._undoable():
            reached = not behind or self._catch_up(seed, at)
            if at.cursor:
                listing = self.begin(seed, Position(at.epoch))
                if self.ranks is None:
                    _check_digest(at, listing)
                check_cursor(at.cursor, listing.count)
            elif not reached:
                warn(
                    f"{type(self._sampler).__name__} carries something from one epoch to the next, "
                    "and going through the earlier epochs again did not give the saved run's "
                    "order. It goes on as it stands, which is exact only if you have restored it "
                    "yourself, or if what it carries has no say in the order."
                )

    def _catch_up(self, seed: int, at: Position) -> bool:
        """Make the passes that the saved sampler had made. If they end otherwise, undo them."""
        if not self._history.whole:
            raise ValueError(
                f"cannot resume: {type(self._sampler).__name__} holds an iterator that earlier "
                "epochs have moved on. Load the state into a loader with a new sampler."
            )
        saved = at.marks.get("digest")
        epochs = range(at.epoch - at.marks.get("passes", 0), at.epoch + bool(at.cursor))
        # The last alone will do if it gives the same order, and leaves no count behind.
        shortcut = saved and len(epochs) > 1 and self._snapshot().whole
        for tried in (epochs[-1:], epochs) if shortcut else (epochs,):
            with self._undoable() as undo:
                for change in self._history.origin:
                    change.undo()
                self._history = _History(passes=len(epochs) - len(tried))
                digests = [self._make_pass(seed, max(epoch, 0)).digests for epoch in tried]
                counts = any(isinstance(x.now, int | float) for x in self._history.origin)
                if (not (saved and digests) or saved in digests[-1]) and not (
                    counts and tried is not epochs
                ):
                    if at.cursor and self._history.listing:
                        self._history.listing.marks = at.marks
                    return True
                undo()
        return False

    def __getstate__(self) -> dict[str, Any]:
        """What would undo a pass refers to this very sampler, and not to a copy of it."""
        history = replace(self._history, traces=(), origin=(), signature=None)
        return {**vars(self), "_history": history}


def _is_traceless(sampler: object) -> bool:
    if type(sampler).__module__.startswith("torch.utils.data."):
        inner = getattr(sampler, "sampler", None)
        return is_unpatched(type(sampler), "__iter__") and _is_traceless(inner)
    return type(sampler) in (type(None), list, tuple, range, np.ndarray)


def _states(generators: list[Any]) -> int:
    """A hash of the states of these generators and the global ones."""
    states = [state for _, state in global_generators().save()]
    return digest_of([*states, *map(generator_state, generators)])


def _check_digest(at: Position, listing: Listing) -> None:
    if (saved := at.marks.get("digest")) not in listing.digests:
        difference = f"for an order with digest {saved}, but the sampler now gives {listing.digest}"
        raise refusal(at.epoch, difference, "sampler")


def _own_generators(sampler: object) -> list[Any]:
    values = list(attributes_of(sampler).values())
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return [value for value in values if is_generator(value)]
