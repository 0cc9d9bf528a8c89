"""Where a run stands, and the state that saves it."""

import weakref
from collections.abc import Mapping
from numbers import Integral
from typing import Any

STATE_VERSION = 1


class Claim:
    """An iterator's hold on an epoch.

    Attributes:
        cursor: Where the last delivered batch left off. None once the epoch is over.
        revoked: Whether a state has been loaded since.
        held: Whether the iterator still exists.
        overtaken_at: The cursor when another iterator last claimed an epoch.
    """

    __slots__ = ("__weakref__", "cursor", "epoch", "held", "overtaken_at", "revoked")

    def __init__(self, epoch: int, cursor: int) -> None:
        self.epoch = epoch
        self.cursor: int | None = cursor
        self.revoked, self.held = False, True
        self.overtaken_at: int | None = cursor


class Progress:
    """Hands out epochs, and follows the iterator that claimed one last."""

    def __init__(self, epoch: int = 0, cursor: int = 0) -> None:
        self.upcoming = epoch, cursor
        """Where the next iterator will start."""
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._latest: Claim | None = None
        self._overruled_at: int | None = -1  # the latest claim's cursor when set_epoch came

    def claim(self) -> Claim:
        for earlier in self._claims:
            earlier.overtaken_at = earlier.cursor
        self._latest, self._overruled_at = Claim(*self.upcoming), -1
        self._claims.add(self._latest)
        self.upcoming = self._latest.epoch + 1, 0
        return self._latest

    @property
    def position(self) -> tuple[int, int]:
        """The epoch and cursor after the last delivered batch."""
        claim = self._following()
        if claim is None or claim.cursor is None or claim.cursor == self._overruled_at:
            return self.upcoming
        return claim.epoch, claim.cursor

    @property
    def epoch(self) -> int:
        """The epoch that is running or comes next."""
        claim = self._following()
        return (self.position if claim and claim.held else self.upcoming)[0]

    def _following(self) -> Claim | None:
        """The latest claim, unless that was a passing look from inside a loop that has gone on."""
        if self._latest and not self._latest.held:
            for claim in self._claims:
                if claim.held and not claim.revoked and claim.cursor != claim.overtaken_at:
                    self._latest = claim
        return self._latest

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.upcoming[0]:  # naming the upcoming epoch keeps a loaded cursor
            self.upcoming = epoch, 0
        if self._latest:
            self._overruled_at = self._latest.cursor

    def move_forward(self, epoch: int) -> None:
        """As `set_epoch`, for trainers: they may count from 0 again after a resume."""
        if epoch > self.upcoming[0]:
            self.set_epoch(epoch)

    def load(self, epoch: int, cursor: int) -> None:
        for claim in self._claims:
            claim.revoked = True
        self.upcoming, self._latest = (epoch, cursor), None

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, self.upcoming


def check_state(state: Any, current: Mapping[str, Any]) -> None:
    """Raise unless `state` is whole, and was saved by a loader like the one that gave `current`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"cannot resume: expected the dict from state_dict(), not {state!r:.80}")
    version = _field(state, "version")
    if version != STATE_VERSION:
        raise ValueError(
            f"cannot resume: the state has format version {version}, but this batchline reads "
            f"version {STATE_VERSION}. Upgrade batchline."
        )
    epoch, _ = _field(state, "epoch"), _field(state, "cursor")
    seed, length = _field(state, "seed", optional=True), _field(state, "length", optional=True)
    if not isinstance(state.get("order"), str):
        raise ValueError(f"cannot resume: the state is damaged: order={state.get('order')!r}")
    if seed != current["seed"]:
        raise refusal(
            epoch, f"with seed={seed}, but this loader has seed={current['seed']}", "seed"
        )
    if length != current["length"]:
        saved, now = ("a stream" if n is None else f"{n:,}" for n in (length, current["length"]))
        raise refusal(epoch, f"for {saved} samples, but this dataset has {now}", "data")
    if state["order"] != current["order"]:
        difference = f"for {state['order']}, but this loader takes {current['order']}"
        raise refusal(epoch, difference, "sampler")


def refusal(epoch: int, difference: str, what: str) -> ValueError:
    return ValueError(
        f"cannot resume: the state was saved {difference}. Load it with the same {what}, or call "
        f"set_epoch({epoch}) to start that epoch afresh."
    )


def _field(state: Mapping[str, Any], name: str, optional: bool = False) -> Any:
    if name not in state:
        raise ValueError(
            f"cannot resume: the state has no {name!r}. It is damaged, or not a batchline loader's."
        )
    value = state[name]
    if not (
        (isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0)
        or (optional and value is None)
    ):
        raise ValueError(
            f"cannot resume: the state is damaged: {name} should be a whole number, not {value!r}"
        )
    return value
