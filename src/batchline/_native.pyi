from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

_T = TypeVar("_T")
_Finish: TypeAlias = Callable[[NDArray[Any]], Any] | None
_Runs: TypeAlias = tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64], int]
_Words: TypeAlias = NDArray[np.uint32] | None

class Store:
    """Arrays that agree in dtype and row shape, seen as one run of rows. Nothing is copied.

    With `widen`, integers of up to 32 bits are delivered as int64. Every method checks its bounds.
    """

    def __init__(self, arrays: list[NDArray[Any]], widen: bool = False) -> None: ...
    def __len__(self) -> int: ...
    def take(self, indices: ArrayLike, /) -> NDArray[Any]:
        """These rows, in a new array. Negative indices count from the end."""
    def windows(self, starts: ArrayLike, length: int, /) -> NDArray[Any]:
        """`length` rows from each start, in a new array of shape (starts, length, ...)."""
    def slide(
        self, indices: ArrayLike, count: int, first: int, stride: int, length: int, /
    ) -> NDArray[Any]:
        """Some of `count` evenly spaced windows. Window `i` starts at `first + i * stride`."""
    def copy_spans(
        self, starts: ArrayLike, lengths: ArrayLike, targets: ArrayLike, out: NDArray[Any], /
    ) -> None:
        """For each span, `out[target : target + length] = rows[start : start + length]`."""

class Sequences:
    """A store cut into rows of varying length, by one array of offsets for each of its arrays."""

    def __init__(self, values: Store, offsets: list[NDArray[Any]], /) -> None: ...
    def __len__(self) -> int: ...
    def spans(self, indices: ArrayLike, /) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where these rows start in the store, and their lengths."""
    def pad(
        self, indices: ArrayLike, fill: bytes, max_length: int, left: bool, /
    ) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.bool_]]:
        """Values, lengths and mask of these rows. `fill` is one delivered item."""
    def join(self, indices: ArrayLike, /) -> _Runs:
        """These rows end to end, where each starts, their lengths, and the greatest of those."""
    def strings(self, indices: ArrayLike, decode: bool, /) -> list[Any]:
        """These rows of a store of bytes: decoded from UTF-8, or as `bytes`."""

class Gather:
    """A batch of several columns, made in one call. A `finish` is called on each new array."""

    @staticmethod
    def dense(store: Store, finish: _Finish) -> Gather: ...
    @staticmethod
    def padded(
        sequences: Sequences,
        fill: bytes,
        max_length: int,
        left: bool,
        finish: _Finish,
        finish_rest: _Finish,
        kind: type[tuple[Any, ...]],
    ) -> Gather:
        """`Sequences.pad`, as a named tuple. `finish_rest` is for the lengths and the mask."""
    @staticmethod
    def group(parts: list[Gather], kind: type, names: Sequence[Any], /) -> Gather:
        """Side by side, in a list, a tuple, or a dict with these names."""
    def after(self, rows_of: Callable[[Any], Any], /) -> Gather:
        """For a view: its indices are first given to `rows_of`."""
    def while_same(self, owner: object, name: str, value: object) -> Gather:
        """With the guard `getattr(owner, name) is value`."""
    def while_equal(self, function: Callable[[], object], value: object, /) -> Gather:
        """With the guard `function() == value`."""
    def while_unwritten(self, owner: object, name: str, start: int, stop: int, /) -> Gather:
        """With the guard that the address `getattr(owner, name)`, and these bytes there, stay."""
    def take(self, indices: object) -> Any:
        """Takes int64 or a list of ints. None for anything else, a failed guard or an error."""

class Seeder:
    """Seeds the Mersenne Twisters of Python, NumPy and, if given, torch, in that order.

    Each is `(reset, words, seed_word)`. `words` views its 624 words, and `seed_word` the place
    where it keeps its seed, if it does. `reset(seed)` is called before they are written if the
    twister has been used. With no `words`, it must do all the seeding.
    """

    def __init__(
        self, twisters: list[tuple[Callable[[int], object], _Words, _Words]], /
    ) -> None: ...
    def seed(self, keys: tuple[int, ...], positions: Sequence[int], row: int, /) -> None:
        """Seed each with `permute(2**32, its key, [2 * positions[row]])`.

        Row -1 is the whole batch, and stands for `2 * positions[0] + 1`. `positions` must not be
        changed afterwards: the rows that follow are prepared along with this one.
        """

class Fingerprint:
    """A running hash of numbers, text and arrays, in any nesting of tuples, lists and dicts.

    `plain` turns anything else into those. Of a long sequence or array, it reads `max_items` items
    or 8-byte words at each end, and as many between. Of one value, it reads 32 times as many parts.
    """

    def __init__(self, plain: Callable[[Any], object], max_items: int, /) -> None: ...
    def add(self, value: _T) -> _T:
        """Returns `value`."""
    @property
    def value(self) -> int: ...

def best_fit(sizes: ArrayLike, capacity: int, /) -> NDArray[np.int64]:
    """The bin of each size, when each in turn goes into the fullest bin that can still take it."""

def join_ints(lists: list[list[int]], /) -> _Runs:
    """As `Sequences.join`, for lists of ints. Any other type is a TypeError."""

def lookup(items: list[int], indices: ArrayLike, /) -> NDArray[np.int64]:
    """The ints at `indices` of a list. Any other item is a TypeError."""

def pad_runs(
    values: NDArray[Any],
    starts: ArrayLike,
    lengths: ArrayLike,
    width: int,
    fill: bytes,
    left: bool,
    /,
) -> NDArray[Any]:
    """Each `values[start : start + length]`, filled up to `width` steps. `fill` is one item."""

def permute(size: int, key: int, positions: ArrayLike, /) -> NDArray[np.int64]:
    """What the permutation of `range(size)` chosen by the 64-bit `key` holds at `positions`."""

def randperm(out: NDArray[np.int64], seed: int, /) -> None:
    """Write the shuffle of `range(len(out))` that torch makes with a newly seeded CPU generator."""

def resize_pixels(
    pixels: NDArray[np.uint8],
    box: tuple[float, float, float, float],
    size: tuple[int, int],
    window: tuple[int, int, int, int],
    resample: int,
    vertical_first: bool,
    portable: bool = False,
) -> NDArray[np.uint8]:
    """The `window` of what `box` becomes at `size`. Both are (top, left, height, width).

    The filter reaches beyond the box, as far as there are pixels. `portable` does without AVX2, and
    gives the same bytes. `pixels.resize` describes the rest.
    """

def write_planes(
    pictures: Sequence[NDArray[np.uint8]] | NDArray[np.uint8],
    table: NDArray[Any],
    out: NDArray[Any] | None,
) -> NDArray[Any]:
    """`out[n, c, y, x] = table[c, pictures[n][y, x, c]]`, as `pixels.write` describes."""
