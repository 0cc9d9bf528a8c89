"""What each of torchvision's geometric transforms does to one picture, and what it draws.

A function here takes the transform and gives a `Move`, with the most numbers that it draws.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from batchline.pixels import BICUBIC, BILINEAR, NEAREST
from batchline.torch.vectorize.libraries import _geometry as geometry
from batchline.torch.vectorize.libraries._draws import Draws, as_float32
from batchline.torch.vectorize.libraries._pictures import Move
from batchline.torch.vectorize.libraries.PIL import require_exact_resize
from batchline.torch.vectorize.runtime import require
from batchline.torch.vectorize.values import Declined

Made = tuple[Move, int | None]

_FILTERS = {"nearest": NEAREST, "nearest-exact": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}


def is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


@lru_cache(maxsize=1024)
def outline(rows: int, columns: int, channels: int) -> torch.Tensor:
    """Stands for a picture where only its size is read."""
    return torch.zeros(()).expand(channels, rows, columns)


def flip(transform: Any) -> Made:
    chance = as_float32(transform.p)
    axes = (slice(None),) * ("Horizontal" in type(transform).__name__) + (slice(None, None, -1),)
    return lambda x, draws: geometry.flipped(x, axes) if draws.unit() < chance else x, 1


def _pair(size: Any) -> tuple[int, int]:
    sizes = [size] if type(size) is int else [*size]
    if {*map(type, sizes)} != {int} or len(sizes) > 2:
        raise Declined("a size is not one or two ints")
    return sizes[0], sizes[-1]


def _filter(transform: Any) -> int:
    if transform.antialias is False:
        raise Declined("antialias=False gives a warning")
    mode = transform.interpolation
    return require_exact_resize(
        mode if type(mode) is int else _FILTERS.get(getattr(mode, "value", mode))
    )


def resize(transform: Any) -> Made:
    (height, width), resample = _pair(transform.size), _filter(transform)
    is_one, most = type(transform.size) is int or len(transform.size) == 1, transform.max_size

    def move(picture: Any, _: Draws) -> Any:
        if not is_one:
            return geometry.resized(picture, height, width, resample)
        rows, columns, _channels = picture.shape
        short, long = height, int(height * max(rows, columns) / min(rows, columns))
        if most is not None and long > most:
            short, long = int(most * short / long), most
        return geometry.resized(
            picture, *((long, short) if columns <= rows else (short, long)), resample
        )

    return move, 0


def center_crop(transform: Any) -> Made:
    height, width = _pair(transform.size)

    def start(spare: int) -> int:
        return round(spare / 2) if spare >= 0 else -(-spare // 2)

    def move(picture: Any, _: Draws) -> Any:
        rows, columns, _channels = picture.shape
        return geometry.cut(picture, start(rows - height), start(columns - width), height, width)

    return move, 0


def _margins(padding: Any) -> geometry.Margins:
    sides: list[int] = [padding] if type(padding) is int else [*padding]
    if {*map(type, sides)} != {int} or min(sides) < 0 or len(sides) not in (1, 2, 4):
        raise Declined("padding is not one, two or four ints that are not negative")
    left, top, right, bottom = sides * (4 // len(sides))
    return left, top, right, bottom


def _fill(transform: Any) -> tuple[int, ...]:
    fill: Any = transform.fill or 0
    levels = (*fill,) if type(fill) in (tuple, list) else (fill,)
    if not all(type(level) is int and 0 <= level < 256 for level in levels):
        raise Declined("a fill is not made of levels from 0 to 255")
    return levels


def pad(transform: Any) -> Made:
    margins, fill, mode = _margins(transform.padding), _fill(transform), transform.padding_mode
    return lambda picture, _: geometry.padded(picture, margins, fill, mode), 0


def pad_before_crop(transform: Any) -> Callable[[Any], Any]:
    """The first half of `RandomCrop`, which draws nothing, and so can take a whole batch."""
    left, top, right, bottom = _margins(transform.padding)
    if is_v2(transform):  # which keeps them as left, right, top and bottom
        top, right = right, top
    margins, fill, mode = (left, top, right, bottom), _fill(transform), transform.padding_mode
    return partial(geometry.padded, margins=margins, fill=fill, mode=mode)


def random_crop(transform: Any) -> Made:
    """The second half, for a picture that has been padded."""
    (height, width), fill, mode = _pair(transform.size), _fill(transform), transform.padding_mode
    each_axis, grows = is_v2(transform), transform.pad_if_needed
    if grows and mode != "constant":
        raise Declined("pad_if_needed is used with a mode other than constant")

    def move(picture: Any, draws: Draws) -> Any:
        rows, columns, _channels = picture.shape
        below, beside = rows - height, columns - width
        if below < 0 or beside < 0:
            require(grows, "a picture is smaller than its crop")
            picture = geometry.padded(picture, (max(-beside, 0), max(-below, 0)) * 2, fill, mode)
            below, beside = abs(below), abs(beside)
        top = draws.below(below + 1) if below or (beside and not each_axis) else 0
        left = draws.below(beside + 1) if beside or (below and not each_axis) else 0
        if type(picture) is geometry.Later:
            return geometry.cut(picture, top, left, height, width)
        return picture[top : top + height, left : left + width]

    return move, 2


def _drawn(transform: Any, like: Any) -> Any:
    """What a v2 transform draws for a picture. Before torchvision 0.21 the method was private."""
    return (getattr(transform, "make_params", None) or transform._get_params)([like]).values()


def random_resized_crop(transform: Any) -> Made:
    """Its window comes from torchvision, since NumPy's `exp` rounds in another way than torch's."""
    (height, width), resample, is_new = _pair(transform.size), _filter(transform), is_v2(transform)

    def move(picture: Any, _: Draws) -> Any:
        like = outline(*picture.shape)
        if is_new:
            window = _drawn(transform, like)
        else:
            window = transform.get_params(like, transform.scale, transform.ratio)
        return geometry.resized(geometry.cut(picture, *window), height, width, resample)

    return move, None


def grayscale(transform: Any) -> Made:
    finish = geometry.coloured if transform.num_output_channels == 3 else geometry.whole
    return lambda picture, _: finish(geometry.grey(picture)), 0


def erasing(transform: Any) -> Made:
    """This one gives a patch for the finished picture."""
    chance, is_new, value = as_float32(transform.p), is_v2(transform), transform.value
    if not is_new:
        values = value if type(value) in (list, tuple) else [value]
        value = None if type(value) is str else [*map(float, values)]

    def move(picture: Any, draws: Draws) -> Any:
        if draws.unit() >= chance:
            return None
        like = outline(*picture.shape)
        if is_new:
            *place, contents = _drawn(transform, like)
        else:
            *place, contents = transform.get_params(like, transform.scale, transform.ratio, value)
        return None if contents is None or contents is like else (*place, contents)

    return move, None
