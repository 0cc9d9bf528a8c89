"""Keys, and the randomness that follows from them.

Everything random in a seeded run comes from `derive_key`. Saved states rely on its values, and on
those of `permutation`: neither may ever change.
"""

import hashlib
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from batchline.kernels import Indices, permute
from batchline.tensors import loaded_torch

WHOLE_BATCH = -1


def derive_key(*parts: int | str) -> int:
    """A 64-bit hash of `parts`. Unlike a sum, it keeps (seed 0, epoch 1) from (seed 1, epoch 0)."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def permutation(size: int, key: int) -> Indices:
    """All of the permutation of `range(size)` that `key` selects."""
    return permute(size, key, np.arange(size))


class Scope:
    """The randomness of one batch, which `rng` finds while this thread is inside the scope.

    Attributes:
        key: The epoch's key.
        positions: Each row's offset in the epoch's unsharded order.
        row: Which of the batch's rows is being fetched, or `WHOLE_BATCH`.
        seeds_globals: Whether the global generators are being seeded for this batch.
    """

    seeds_globals = False
    _rows: "list[Scope] | None" = None

    def __init__(self, key: int, positions: Sequence[int]) -> None:
        self.key, self.positions, self.row = key, positions, WHOLE_BATCH
        self._generators: dict[int, np.random.Generator] = {}
        self._seeds: list[list[int]] = []
        self._outer: list[Scope | None] = []

    def __enter__(self) -> "Scope":
        self._outer.append(_thread.scope)
        _thread.scope = self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.scope = self._outer.pop()

    def generator(self) -> "np.random.Generator":
        """The current row's generator, made on first use."""
        if self.row not in self._generators:
            kind = "batch" if self.row == WHOLE_BATCH else "row"
            key = derive_key(self.key, kind, self.positions[max(self.row, 0)])
            self._generators[self.row] = np.random.Generator(np.random.PCG64(key))
        return self._generators[self.row]

    def seed_globals(self) -> None:
        """Seed Python's, NumPy's and torch's global generators for the current row."""
        if not self._seeds:
            self.seeds_globals = True
            # torch uses 32 bits of a seed. Hashes that short would collide within an epoch, and
            # a permutation cannot. The last slot, which WHOLE_BATCH indexes, has no row's number.
            slots = np.array([*self.positions, self.positions[0]]) * 2
            slots[WHOLE_BATCH] += 1
            self._seeds = [
                permute(1 << 32, derive_key(self.key, library), slots % (1 << 32)).tolist()
                for library in ("python", "numpy", "torch")
            ]
        for_python, for_numpy, for_torch = self._seeds
        random.seed(for_python[self.row])
        np.random.seed(for_numpy[self.row])
        if torch := loaded_torch():
            torch.default_generator.manual_seed(for_torch[self.row])


class _Thread(threading.local):
    scope: Scope | None = None


_thread = _Thread()


def rng() -> "np.random.Generator":
    """A NumPy generator for the sample or batch that is being loaded.

    In `__getitem__` it is keyed by the seed, the epoch and the sample's position in the epoch; in
    `take`, `collate_fn` and `batch_transform`, by the batch's first position. So it gives the same
    numbers on any executor, threads included, and after a resume. Outside a loader it is unseeded.
    """
    scope = _thread.scope
    return np.random.default_rng() if scope is None else scope.generator()


def row_scopes(count: int) -> list[Scope]:
    """A scope for each of the `count` rows that a source has been asked for.

    A source that treats rows one by one enters these, on any thread, so that a row's randomness
    does not depend on the batch it falls in.
    """
    outer = _thread.scope
    if outer is not None and outer.row != WHOLE_BATCH and count == 1:
        return [outer]
    if outer is None or outer.row != WHOLE_BATCH or len(outer.positions) != count:
        outer = Scope(int(rng().integers(1 << 63)), range(count))
    if outer._rows is None:  # kept, so that a second column draws on from where the first stopped
        outer._rows = [Scope(outer.key, [position]) for position in outer.positions]
        for scope in outer._rows:
            scope.row, scope.seeds_globals = 0, outer.seeds_globals
    return outer._rows


def _get_globals() -> tuple[Any, ...]:
    torch = loaded_torch()
    of_torch = torch and torch.default_generator.get_state()
    return random.getstate(), np.random.get_state(legacy=False), of_torch


def _set_globals(states: tuple[Any, ...]) -> None:
    of_python, of_numpy, of_torch = states
    random.setstate(of_python)
    if of_numpy["bit_generator"] == "MT19937":  # NumPy reads a list many times faster
        of_numpy["state"]["key"] = np.asarray(of_numpy["state"]["key"]).tolist()
    np.random.set_state(of_numpy)
    if of_torch is not None:
        loaded_torch().default_generator.set_state(of_torch)


@contextmanager
def preserved_globals() -> Iterator[None]:
    """On leaving, put Python's, NumPy's and torch's global generators back as they were."""
    states = _get_globals()
    try:
        yield
    finally:
        _set_globals(states)


class PrivateGlobals:
    """Global generators seeded from a scope, which go on from where they were at each entry.

    Outside the block, the caller's own are in place.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._inside: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outside = _get_globals()
        if self._inside is None:
            self._scope.seed_globals()
        else:
            _set_globals(self._inside)

    def __exit__(self, *error: object) -> None:
        self._inside = _get_globals()
        _set_globals(self._outside)


@contextmanager
def seeded_globals(key: int) -> Iterator[None]:
    """Run a block under global generators seeded from `key`, then restore the caller's."""
    with Scope(key, [0]) as scope, PrivateGlobals(scope):
        yield
