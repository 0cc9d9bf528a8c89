"""Keeping workers from one epoch to the next, and replacing them when they no longer fit."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from batchline.diagnostics.hazards import Concern
from batchline.diagnostics.monitor import Route
from batchline.engine.feeds import Feed, Prefetch
from batchline.engine.schedule import Agenda, Lineage
from batchline.engine.spec import Spec
from batchline.engine.team import Team
from batchline.signature import Signature
from batchline.sources.base import Work

_RESTLESS = 3
_RESTARTS = (
    "The persistent workers are replaced in every epoch, because something that the dataset, "
    "collate_fn or batch_transform holds keeps changing, and with seed= they must see that. If it "
    "has no say in the batches, as a count of steps has not, keep it elsewhere."
)


class _Ahead(NamedTuple):
    """The next epoch, whose first batches are being made on the guess that nothing will change."""

    team: Team
    agenda: Agenda
    feed: Prefetch


class WorkerPool:
    """Gives each epoch the workers that suit its spec.

    Args:
        lasting: Whether it will be asked for the next epoch too, and so may start on that early.

    Attributes:
        lineage: That of its persistent workers.
        iterator: Refers weakly to the iterator that those are serving.
    """

    def __init__(self, lasting: bool) -> None:
        self.lineage, self._lasting, self._pid = Lineage(), lasting, os.getpid()
        self.iterator: Callable[[], Any] = lambda: None
        self._persistent: Team | None = None
        self._ahead: _Ahead | None = None
        self._signatures: weakref.WeakKeyDictionary[Team, int] = weakref.WeakKeyDictionary()
        self._edited = False  # whether the dataset was edited before the latest epoch
        self._edits_in_a_row, self._epoch = 0, -1

    @property
    def usable(self) -> bool:
        return self._pid == os.getpid() and not (self._persistent and self._persistent.broken)

    @contextmanager
    def announcing(self, spec: Spec) -> Iterator[None]:
        """What the dataset does when it is told the epoch, the workers' copies will do too."""
        self._edited = False
        self._dismiss_stale(spec)
        yield
        if self._signatures and spec.recipe.audience.listeners:
            self._signatures.update(dict.fromkeys(self._signatures, _signature(spec).value))

    def feed(self, spec: Spec, agenda: Agenda, follows_edits: bool) -> tuple[Feed, Route]:
        """Start on an epoch, or take over the start that has been made on it."""
        self._dismiss_stale(spec)
        if self._ahead and (self._ahead.feed.closed or not _is_same(self._ahead.agenda, agenda)):
            self._discard_ahead()
        feed: Feed
        if self._ahead:
            (team, _, feed), self._ahead = self._ahead, None
            feed.is_early, feed.timeout = False, spec.workers.timeout
        else:
            team = self._persistent or Team(spec, agenda.base_seed)
            feed = team.feed(spec, agenda, frozen=not follows_edits)
        if spec.workers.persistent:
            self._persistent = team
            base_seed, passes = self.lineage
            self.lineage = Lineage(base_seed if passes else agenda.base_seed, passes + 1)
            if follows_edits and team.has_workers and team not in self._signatures:
                self._signatures[team] = _signature(spec).value
        else:
            self._signatures.pop(team, None)
        if isinstance(feed, Prefetch):
            # Guess only while guessing has been right, or would have been.
            steady = not self._edited and self._epoch in (-1, agenda.start.epoch - 1)
            if self._lasting and agenda.following and steady:
                feed.start_successor = partial(self._start_ahead, team, spec, agenda.following)
            feed.fill()
        self._epoch = agenda.start.epoch
        self._edits_in_a_row = self._edits_in_a_row + 1 if self._edited else 0
        return feed, team.route

    def concerns(self) -> list[Concern]:
        restless = self._persistent and self._edits_in_a_row >= _RESTLESS
        return [Concern("restarts", _RESTARTS)] if restless else []

    def _start_ahead(
        self, team: Team, spec: Spec, following: Callable[[], Agenda | None]
    ) -> Prefetch | None:
        self._discard_ahead()
        if not (self._lasting and _can_be_checked(team, signature := _signature(spec))):
            return None
        with suppress(Exception):  # whatever is wrong will be raised when the epoch really begins
            if (agenda := following()) is None:
                return None
            if team is not self._persistent:
                team = Team(spec, agenda.base_seed)
                self._signatures[team] = signature.value
            if isinstance(feed := team.feed(spec, agenda, frozen=False), Prefetch):
                self._ahead, feed.is_early = _Ahead(team, agenda, feed), True
                return feed
        return None

    def _dismiss_stale(self, spec: Spec) -> None:
        """Stop the workers whose options or whose copy of the dataset are out of date."""
        signature = _signature(spec).value if self._signatures else None
        for team in {self._persistent, self._ahead and self._ahead.team} - {None}:
            assert team is not None
            edited = self._signatures.get(team, signature) != signature
            self._edited |= edited
            if edited or team.broken or not spec.suits_workers_of(team.spec):
                self._dismiss(team)

    def _discard_ahead(self) -> None:
        if self._ahead:
            (team, _, feed), self._ahead = self._ahead, None
            feed.close()
            if team is not self._persistent or team.spec.recipe.audience.listeners:
                self._dismiss(team)  # its copies have been told an epoch that does not come

    def _dismiss(self, team: Team) -> None:
        team.close()
        self._signatures.pop(team, None)
        if team is self._persistent:
            self._persistent = None
        if self._ahead and team is self._ahead.team:
            self._ahead = None

    def close(self) -> None:
        self._lasting = False
        self._discard_ahead()
        if self._persistent:
            self._dismiss(self._persistent)

    _shutdown_workers = close  # as in `loader._iterator._shutdown_workers()`, written for torch


def _can_be_checked(team: Team, signature: Signature) -> bool:
    """Whether batches made ahead do no harm, and any change that would show in them is seen."""
    listeners, on_threads = team.spec.recipe.audience.listeners, team.route.executor == "threads"
    if signature.shared or signature.has_generator or any(x.is_shared for x in listeners):
        return False
    if on_threads:  # they share the dataset, and the files that user code reads are not seen
        is_ours = team.route.work is not Work.USER and team.spec.recipe.transform is None
        return signature.whole and is_ours and not listeners
    return signature.whole or team.spec.workers.persistent  # those keep their copies anyway


def _is_same(guess: Agenda, actual: Agenda) -> bool:
    # Spares follow from the rest, and may be keys that cannot be compared.
    first, second = (
        epoch._replace(
            spares=range(len(epoch.spares)), announcement=epoch.announcement._replace(kept=())
        )
        for epoch in (guess.epoch, actual.epoch)
    )
    return first == second and guess.identity == actual.identity


def _signature(spec: Spec) -> Signature:
    recipe = spec.recipe
    epochs = recipe.audience.epoch_attributes
    return Signature(recipe.dataset, recipe.collate_fn, recipe.transform, ignored=epochs)
