"""Keys, and the randomness that follows from them.

Everything random in a seeded run comes from `derive_key`. Saved states rely on its values, and on
those of `permutation`: neither may ever change.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial

import numpy as np

from batchline.generators import States, global_generators, preserved_globals
from batchline.kernels import Indices, permute

WHOLE_BATCH = -1


def derive_key(*parts: int | str) -> int:
    """A 64-bit hash of `parts`. Unlike a sum, it keeps (seed 0, epoch 1) from (seed 1, epoch 0)."""
    text = "/".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def permutation(size: int, key: int) -> Indices:
    """All of the permutation of `range(size)` that `key` selects."""
    return permute(size, key, np.arange(size))


class RngContext:
    """The randomness of one batch, which `rng` finds while this thread is inside the context.

    Attributes:
        key: The epoch's key.
        positions: Each row's offset in the epoch's unsharded order.
        row: Which of the batch's rows is being fetched, or `WHOLE_BATCH`.
        seeds_globals: Whether the global generators are being seeded for this batch.
    """

    seeds_globals = False
    _seedings = 0
    rows: "list[RngContext] | None" = None
    _generators: "dict[int, np.random.Generator] | None" = None

    def __init__(self, key: int, positions: Sequence[int] = (0,)) -> None:
        self.key, self.positions, self.row = key, positions, WHOLE_BATCH

    def __enter__(self) -> "RngContext":
        _thread.contexts.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _thread.contexts.pop()

    def generator(self) -> "np.random.Generator":
        """The current row's generator, made on first use."""
        made = self._generators = self._generators or {}
        if self.row not in made:
            kind = "batch" if self.row == WHOLE_BATCH else "row"
            key = derive_key(self.key, kind, self.positions[max(self.row, 0)])
            made[self.row] = np.random.Generator(np.random.PCG64(key))
        return made[self.row]

    def seeder(self) -> Callable[[int], None]:
        """A function that seeds Python's, NumPy's and torch's global generators for a row."""
        self.seeds_globals = True
        return partial(global_generators().seed, _library_keys(self.key), self.positions)

    def seed_globals(self) -> None:
        """Seed the global generators for the current row."""
        self.seeds_globals = True
        global_generators().seed(_library_keys(self.key), self.positions, self.row)

    def seed_anew(self) -> None:
        """If the global generators are being seeded, do that for one more function of this row."""
        if self.seeds_globals:
            key = derive_key(self.key, "again", self._seedings) if self._seedings else self.key
            global_generators().seed(_library_keys(key), self.positions, self.row)
            self._seedings += 1


@lru_cache(maxsize=16)
def _library_keys(key: int) -> tuple[int, ...]:
    """One each, since NumPy and torch give the same numbers for the same seed."""
    return tuple(derive_key(key, library) for library in ("python", "numpy", "torch"))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[RngContext | None] = [None]


_thread = _Thread()


def rng() -> "np.random.Generator":
    """A NumPy generator for the sample or batch that is being loaded.

    In `__getitem__` it is keyed by the seed, the epoch and the sample's position in the epoch; in
    `take`, `collate_fn` and `batch_transform`, by the batch's first position. So it gives the same
    numbers on any executor, threads included, and after a resume. Outside a loader it is unseeded.
    """
    context = _thread.contexts[-1]
    return np.random.default_rng() if context is None else context.generator()


def is_loading() -> bool:
    """Whether this thread is making a batch for a batchline loader."""
    return _thread.contexts[-1] is not None


def row_contexts(count: int) -> list[RngContext]:
    """A context for each of the `count` rows that a source has been asked for.

    A source that treats rows one by one enters these, on any thread, so that a row's randomness
    does not depend on the batch it falls in.
    """
    outer = _thread.contexts[-1]
    if outer is not None and outer.row != WHOLE_BATCH and count == 1:
        return [outer]
    if outer is None or outer.row != WHOLE_BATCH or len(outer.positions) != count:
        outer = RngContext(int(rng().integers(1 << 63)), range(count))
    if outer.rows is None:  # kept, so that a second column draws on from where the first stopped
        outer.rows = [RngContext(outer.key, [position]) for position in outer.positions]
        for context in outer.rows:
            context.row, context.seeds_globals = 0, outer.seeds_globals
    return outer.rows


def context_for(rows: list[RngContext]) -> RngContext:
    """One for a source that is asked for only these of a batch's `row_contexts`."""
    context = RngContext(derive_key(rows[0].key, "part"), [row.positions[0] for row in rows])
    context.rows, context.seeds_globals = rows, rows[0].seeds_globals
    return context


@contextmanager
def aside() -> Iterator[None]:
    """For reading rows that are no part of the batch, which must not change its random numbers."""
    outer = _thread.contexts[-1]
    with preserved_globals() if outer and outer.seeds_globals else nullcontext(), RngContext(0):
        yield


class PrivateGlobals:
    """Global generators seeded from a key, which go on from where they were at each entry.

    Outside the block, the caller's own are in place. Entering it again from inside costs nothing.
    """

    def __init__(self, key: int) -> None:
        self._context = RngContext(key)
        self._inside: States | None = None
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        generators = global_generators()
        self._outside = generators.save()
        if self._inside is None:
            self._context.seed_globals()
        else:
            generators.restore(self._inside)
        self._context.__enter__()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._context.__exit__()
        generators = global_generators()
        self._inside = generators.save()
        generators.restore(self._outside)
