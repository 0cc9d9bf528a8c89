"""Batches of rows drawn in proportion to their weights.

The only floating-point operations here are those that IEEE 754 defines to the last bit.
"""

from typing import Any

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Array, Indices, permute
from batchline.samplers.arrays import digest, number_for_each_row, stable_order
from batchline.samplers.base import Batches, PlannedSampler
from batchline.seeding import derive_key, permutation

LN_2 = 0.6931471805599453
SMALLEST_SHARE = 1e-300  # of the largest weight; dividing by less could overflow


class WeightedSampler(PlannedSampler):
    """Draws rows in proportion to their weights, from any number of rows.

    Args:
        weights: A finite number from 0 for each row. They need not add up to 1. A row of weight 0
            is never drawn.
        batch_size: Rows in a batch. The last batch may be short.
        num_samples: Rows drawn in an epoch. By default as many as there are weights, or without
            replacement, as many as there are weights above 0.
        replacement: False draws each row at most once an epoch, each time in proportion to the
            weights that are left.
        seed: By default the loader's seed, else one drawn once.

    Examples:
        >>> list(WeightedSampler([0, 3, 1], batch_size=4, num_samples=6, seed=0))
        [[1, 1, 1, 1], [1, 2]]

    Pass it as `batch_sampler=`. With replacement, weights are rounded up to a multiple of the
    largest times `len(weights) / 2**61` or less.
    """

    def __init__(
        self,
        weights: Any,
        batch_size: int,
        *,
        num_samples: int | None = None,
        replacement: bool = True,
        seed: int | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self.replacement = bool(replacement)
        weights = _checked_weights(weights)
        self._rows = np.flatnonzero(weights)
        if num_samples is None:
            num_samples = len(weights if replacement else self._rows)
        self.num_samples = whole_number("num_samples", num_samples)
        if not replacement and self.num_samples > len(self._rows):
            raise ValueError(
                f"cannot draw {self.num_samples:,} samples without replacement from "
                f"{len(self._rows):,} rows of positive weight. Lower num_samples, or pass "
                "replacement=True."
            )
        super().__init__(len(weights), seed)
        self._digest = digest(weights)
        self._shares = np.maximum(weights[self._rows] / weights.max(), SMALLEST_SHARE)

    def __len__(self) -> int:
        return -(-self.num_samples // self.batch_size)

    def _plan(self, key: int) -> Batches:
        drawn = self._raffle(key) if self.replacement else self._race(key)
        offsets = np.minimum(np.arange(len(self) + 1) * self.batch_size, self.num_samples)
        return Batches(drawn, offsets)

    def _raffle(self, key: int) -> Indices:
        """Rows hold tickets by weight: so many, that those already drawn change no odds."""
        most = float(1 << (62 - len(self._rows).bit_length()))
        ends = np.cumsum(np.ceil(self._shares * most).astype(np.int64))
        tickets = permute(int(ends[-1]), derive_key(key, "tickets"), np.arange(self.num_samples))
        tickets.sort()  # finding their holders in order, then shuffling, spares the cache
        winners = self._rows[np.searchsorted(ends, tickets, "right")]
        return winners[permutation(self.num_samples, derive_key(key, "order"))]

    def _race(self, key: int) -> Indices:
        """Each row waits an exponential time, at its weight's rate. The first to arrive win."""
        uniform = (permute(1 << 52, derive_key(key, "times"), self._rows) + 0.5) / (1 << 52)
        times = _minus_log(uniform) / self._shares
        # Positive floats sort as their bits do. The lowest bits make way for a tie-break.
        order = stable_order(times.view(np.int64) >> len(times).bit_length())
        return self._rows[order[: self.num_samples]]

    def _settings(self) -> dict[str, Any]:
        return {
            "weights": self._digest,
            "batch_size": self.batch_size,
            "num_samples": self.num_samples,
            "replacement": self.replacement,
        }


def _checked_weights(given: Any) -> Array:
    weights = number_for_each_row("weights", given).astype(np.float64, copy=False)
    if (wrong := ~np.isfinite(weights) | (weights < 0)).any():
        row = wrong.argmax()
        raise ValueError(
            f"weights must be finite and not negative, but row {row} has {weights[row]}. "
            "To leave a row out, give it weight 0."
        )
    if not weights.any():
        problem = f"all {len(weights):,} weights are zero" if len(weights) else "weights is empty"
        raise ValueError(f"{problem}: at least one row needs a weight above 0")
    return weights


def _minus_log(values: Array) -> Array:
    """`-np.log(values)` between 0 and 1, to eight digits. NumPy's last bits vary by processor."""
    fractions, exponents = np.frexp(values)
    ratio = (1 - fractions) / (1 + fractions)  # -log(fraction) is 2 * atanh(ratio)
    square = ratio * ratio
    series: Array = np.zeros_like(ratio)
    for odd in range(15, 0, -2):
        series *= square
        series += 2 / odd
    series *= ratio
    series -= exponents * LN_2
    return series
