"""Cutting, padding and resizing one picture, as a view where that is possible."""

from collections.abc import Callable
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from batchline import pixels as kernels
from batchline.kernels import Array
from batchline.torch.vectorize.runtime import require

_FILTER_REACH = 2  # the bicubic one's, in pixels of the smaller picture

Margins = tuple[int, int, int, int]
"""Left, top, right and bottom."""


Window = tuple[int, int, int, int]
"""Top, left, height and width."""


class Later(NamedTuple):
    """A picture of which only the size is known yet, which is all that drawing numbers needs.

    Attributes:
        compute: Gives a part of it. A resize works out no more than that.
        upper: Gives all of it, but with only so many rows filled in, if that is quicker.
    """

    shape: tuple[int, int, int]
    compute: Callable[[Window], Array]
    upper: Callable[[int], Array] | None = None


def whole(picture: Any) -> Array:
    return picture.compute((0, 0, *picture.shape[:2])) if type(picture) is Later else picture


def resized(picture: Any, height: int, width: int, resample: int) -> Any:
    require(height > 0 and width > 0, "a picture is resized to nothing")
    if picture.shape[:2] == (height, width):
        return picture

    def compute(window: Window) -> Array:
        if upper := getattr(picture, "upper", None):
            rows = picture.shape[0]
            reach = _FILTER_REACH * max(rows / height, 1)
            source = upper(min(rows, ceil((window[0] + window[2]) * rows / height + reach)))
        else:
            source = whole(picture)
        return kernels.resize(source, (height, width), resample, window)

    return Later((height, width, picture.shape[2]), compute)


def flipped(picture: Any, axes: tuple[slice, ...]) -> Any:
    if type(picture) is Later:
        return Later(picture.shape, lambda window: cut(whole(picture)[axes], *window))
    return picture[axes]


def cut(picture: Any, top: int, left: int, height: int, width: int) -> Any:
    """What lies outside the picture is black."""
    rows, columns, channels = picture.shape
    below, beside = top + height - rows, left + width - columns
    require(height > 0 and width > 0, "nothing is cut out")
    if top < 0 or left < 0 or below > 0 or beside > 0:
        margins = max(-left, 0), max(-top, 0), max(beside, 0), max(below, 0)
        picture, top, left = padded(picture, margins, (0,), "constant"), max(top, 0), max(left, 0)
    if type(picture) is Later:
        return Later(
            (height, width, channels),
            lambda part: picture.compute((top + part[0], left + part[1], *part[2:])),
        )
    return picture[top : top + height, left : left + width]


def padded(picture: Any, margins: Margins, fill: tuple[int, ...], mode: str) -> Array:
    """One picture, or an array of them, with margins."""
    picture, (left, top, right, bottom) = whole(picture), margins
    *count, rows, columns, channels = picture.shape
    if mode != "constant":
        require(max(top, bottom) < rows and max(left, right) < columns, "the padding is too wide")
        picture = picture.take(_sources(rows, top, bottom, mode), -3)
        return picture.take(_sources(columns, left, right, mode), -2)  # type: ignore[no-any-return]
    canvas = np.zeros((*count, top + rows + bottom, left + columns + right, channels), np.uint8)
    if any(fill):
        canvas[:] = fill
    canvas[..., top : top + rows, left : left + columns, :] = picture
    return canvas


@lru_cache(maxsize=64)
def _sources(count: int, before: int, after: int, mode: Any) -> Array:
    return np.pad(np.arange(count), (before, after), mode)


def grey(picture: Any) -> Array:
    """ITU-R 601 luma, in Pillow's fixed point."""
    picture = whole(picture)
    if picture.shape[2] == 1:
        return picture  # type: ignore[no-any-return]
    weights = np.array([19595, 38470, 7471], np.uint32)
    total: Any = sum(picture[..., channel] * weights[channel : channel + 1] for channel in range(3))
    return ((total + 0x8000) >> 16).astype(np.uint8)[..., None]  # type: ignore[no-any-return]


def coloured(picture: Any) -> Array:
    picture = whole(picture)
    return np.broadcast_to(picture, (*picture.shape[:2], 3))
