from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
    def strings(self, indices: ArrayLike, decode: bool, /) -> list[Any]:
        """These rows of a store of bytes: decoded from UTF-8, or as `bytes`."""

def best_fit(sizes: ArrayLike, capacity: int, /) -> NDArray[np.int64]:
    """The bin of each size, when each in turn goes into the fullest bin that can still take it."""

def lookup(items: list[int], indices: ArrayLike, /) -> NDArray[np.int64]:
    """The ints at `indices` of a list. Any other item is a TypeError."""

def permute(size: int, key: int, positions: ArrayLike, /) -> NDArray[np.int64]:
    """What the permutation of `range(size)` chosen by the 64-bit `key` holds at `positions`."""

def write_image(
    pixels: NDArray[np.uint8],
    out: NDArray[Any],
    mean: NDArray[np.float32],
    std: NDArray[np.float32],
    flip: bool,
    down: int,
    right: int,
    /,
) -> None:
    """Write (height, width, channels) pixels into (channels, height, width) `out`, in one pass.

    They are mirrored if `flip`, then moved `down` and `right` over black. A float32 `out` gets
    `(value / 255 - mean) / std`, and a uint8 one the values themselves.
    """
