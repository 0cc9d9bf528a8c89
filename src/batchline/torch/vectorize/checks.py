"""Comparing a program's batches with those made the slow way, and deciding when to."""

from collections import UserDict
from typing import Any

import numpy as np
import torch

MAX_ANALYSES = 4  # in one epoch; a dataset that changes more often is faster sample by sample
_MIN_COMPARED = 2  # samples, since one alone shows no mistake about the batch's axis
_LONG_RUN = 1024  # batches
_GRACE = 3  # batches that may be redone before their share counts
_MAX_REDONE_SHARE = 0.25


class Checks:
    """When one program is to be compared: in its 1st, 2nd, 4th... epoch, and in a long run."""

    def __init__(self) -> None:
        self.is_due = True
        self._compared = self.batches = 0
        self._epochs, self._next = 1, _LONG_RUN

    def begin_epoch(self) -> bool:
        """Returns whether this is one of those epochs."""
        self._epochs += 1
        if is_one := self._epochs.bit_count() == 1:
            self.is_due, self._compared = True, 0
        return is_one

    def count_batch(self) -> None:
        self.batches += 1
        if self.batches == self._next:
            self.is_due, self._compared, self._next = True, 0, 4 * self._next

    def passed(self, samples: int) -> None:
        self._compared += samples
        self.is_due = self._compared < _MIN_COMPARED


class Backoff:
    """When to analyse again what has come to nothing: after 1, 2, 4... epochs."""

    def __init__(self) -> None:
        self._failures = self._wait = 0

    def fail(self) -> None:
        self._wait, self._failures = 1 << self._failures, self._failures + 1

    def is_over(self) -> bool:
        """To be asked once an epoch."""
        self._wait -= 1
        return self._wait <= 0


def is_too_often(redone: int, batches: int) -> bool:
    """Whether so many batches are irregular that the program costs more than it saves."""
    return redone > _GRACE + _MAX_REDONE_SHARE * batches


def identical(ours: Any, theirs: Any) -> bool:
    """Whether two batches agree in containers, dtypes, shapes, layout and every bit."""
    if ours is theirs:
        return True
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, torch.Tensor):
        layouts = ((x.dtype, x.shape, x.is_contiguous() or x.stride()) for x in (ours, theirs))
        return len({*layouts}) == 1 and torch.equal(_bytes(ours), _bytes(theirs))
    if isinstance(ours, np.ndarray | np.generic):
        facts = ((x.dtype, x.shape, x.flags.c_contiguous, x.tobytes()) for x in (ours, theirs))
        return len({*facts}) == 1
    if isinstance(ours, UserDict):
        return identical(vars(ours), vars(theirs))
    if type(ours).__module__ == "tokenizers":  # an `Encoding`, which is equal to no other
        return (ours.ids, ours.offsets) == (theirs.ids, theirs.offsets)
    if isinstance(ours, dict):
        return identical([*ours.items()], [*theirs.items()])
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(identical, ours, theirs))
    return ours.hex() == theirs.hex() if type(ours) is float else (ours == theirs) is True


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat.new_empty(len(flat)).copy_(flat).view(torch.uint8)
