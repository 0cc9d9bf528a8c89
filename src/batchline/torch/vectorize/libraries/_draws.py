"""torch's `randint` and `rand` for one number, singly or from words that are drawn in bulk."""

from functools import cache
from operator import length_hint

import numpy as np
import torch

from batchline.generators import preserved_globals
from batchline.torch.vectorize.runtime import require

_LARGEST = 1 << 28  # from which torch takes two words for an integer


class Draws:
    """Takes each number from torch's generator when it is asked for."""

    def below(self, stop: int) -> int:
        return int(torch.randint(stop, ()))

    def unit(self) -> float:
        return float(torch.rand(()))

    def settle(self) -> None:
        """Leaves the generator where the numbers so far would have left it."""


class BulkDraws(Draws):
    """Gives at most `most` numbers. Nothing else may use the generator until it has settled."""

    def __init__(self, most: int) -> None:
        state = torch.default_generator.get_state()
        pairs = torch.empty((most + 1) // 2, dtype=torch.int64).random_(-(1 << 63), None).numpy()
        torch.default_generator.set_state(state)
        words: list[int] = pairs.astype(">i8").view(">u4").tolist()
        self._count, self._words = len(words), iter(words)

    def below(self, stop: int) -> int:
        require(0 < stop < _LARGEST, "there is nothing to draw from")
        return next(self._words) % stop

    def unit(self) -> float:
        return (next(self._words) & 0xFFFFFF) * 2.0**-24

    def settle(self) -> None:
        torch.empty(self._count - length_hint(self._words), dtype=torch.int32).random_()


def draws_for(most: int | None) -> Draws:
    """`most` is None where other code draws too."""
    return BulkDraws(most) if most and _agrees_in_bulk() else Draws()


@cache
def _agrees_in_bulk() -> bool:
    outcomes = []
    for make in (Draws, lambda: BulkDraws(40)):
        with preserved_globals():
            torch.default_generator.manual_seed(0)
            draws = make()
            numbers = [(draws.below(9), draws.unit(), draws.below(1)) for _ in range(9)]
            draws.settle()
            outcomes.append((numbers, torch.get_rng_state().numpy().tobytes()))
    return outcomes[0] == outcomes[1]


def as_float32(number: float) -> float:
    """What torch compares a drawn number with."""
    return float(np.float32(number))
