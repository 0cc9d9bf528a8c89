"""Where a run stands."""

import weakref
from collections.abc import Mapping
from typing import Any

from batchline.order import Position
from batchline.steps import Task


class Claim:
    """An iterator's hold on an epoch.

    Attributes:
        marks: Those of the epoch's plan.
        last: The task of the last delivered batch. One assignment moves the whole position.
        revoked: Whether a state has been loaded since.
        held: Whether the iterator still exists.
        overtaken_at: The cursor when another iterator last claimed an epoch.
    """

    __slots__ = ("__weakref__", "epoch", "held", "last", "marks", "overtaken_at", "revoked")

    def __init__(self, start: Position, marks: Mapping[str, Any]) -> None:
        self.epoch, self.marks = start.epoch, marks
        self.last = Task(cursor=start.cursor, digest=start.marks.get("digest"))
        self.revoked, self.held = False, True
        self.overtaken_at: int | None = start.cursor


class Progress:
    """Hands out epochs, and follows the iterator that claimed one last.

    Attributes:
        upcoming: Where the next iterator will start.
        resumed: Whether a state has ever been loaded.
        starts: By epoch, the cursor at which its latest iterator started, unless that was 0.
    """

    def __init__(self, *upcoming: Any) -> None:
        self.upcoming, self.resumed = Position(*upcoming), False
        self.starts: dict[int, int] = {}
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._latest: Claim | None = None
        self._overruled_at: int | None = -1  # the latest claim's cursor when set_epoch came

    def claim(self, marks: Mapping[str, Any]) -> Claim:
        for earlier in self._claims:
            earlier.overtaken_at = earlier.last.cursor
        self._latest, self._overruled_at = Claim(self.upcoming, marks), -1
        self._claims.add(self._latest)
        self.starts.pop(self.upcoming.epoch, None)
        if self.upcoming.cursor:
            self.starts[self.upcoming.epoch] = self.upcoming.cursor
        self.upcoming = Position(self._latest.epoch + 1)
        return self._latest

    @property
    def position(self) -> Position:
        """The place after the last delivered batch."""
        claim = self._following()
        if claim is None or (cursor := claim.last.cursor) in (None, self._overruled_at):
            return self.upcoming
        return Position(claim.epoch, cursor or 0, {"digest": claim.last.digest, **claim.marks})

    @property
    def epoch(self) -> int:
        """The epoch that is running or comes next."""
        claim = self._following()
        return (self.position if claim and claim.held else self.upcoming).epoch

    @property
    def is_running(self) -> bool:
        """Whether an iterator is in the middle of an epoch."""
        claim = self._following()
        return claim is not None and claim.held and claim.last.cursor is not None

    def _following(self) -> Claim | None:
        """The latest claim, unless that was a passing look from inside a loop that has gone on."""
        if self._latest and not self._latest.held:
            for claim in self._claims:
                if claim.held and not claim.revoked and claim.last.cursor != claim.overtaken_at:
                    self._latest = claim
        return self._latest

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.upcoming.epoch:  # naming the upcoming epoch keeps a loaded cursor
            self.upcoming = Position(epoch)
        if self._latest:
            self._overruled_at = self._latest.last.cursor

    def move_forward(self, epoch: int) -> None:
        """As `set_epoch`, for trainers: they may count from 0 again after a resume."""
        if epoch > self.upcoming.epoch:
            self.set_epoch(epoch)

    def load(self, position: Position) -> None:
        for claim in self._claims:
            claim.revoked = True
        self.upcoming, self._latest, self.resumed = position, None, True

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, tuple(self.upcoming)
