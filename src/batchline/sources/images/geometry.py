"""Choosing rectangles: the part of an image to keep, where it lands, and the part to erase.

The random ones draw nothing but `generator.random`, whose stream NumPy does not change.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from batchline.kernels import Array

Size: TypeAlias = tuple[int, int]
Range: TypeAlias = tuple[float, float]

_ATTEMPTS = 10


class Box(NamedTuple):
    """A rectangle, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, array: Array) -> Array:
        """This part of an array whose first axes are height and width."""
        return array[self.top : self.top + self.height, self.left : self.left + self.width]


class Cut(NamedTuple):
    """An image's `box` is resized to `scaled`, and `window` is the part of that to keep."""

    box: Box
    scaled: Size
    window: Box


def stretching(box: Box, size: Size) -> Cut:
    return Cut(box, size, Box(0, 0, *size))


def center_cut(image: Size, size: Size, fraction: float) -> Cut:
    """Scales an image to cover `size / fraction`, and keeps the middle.

    Both steps round to whole pixels as torchvision's do, so that the two agree.
    """
    (height, width), (least_height, least_width) = image, (round(side / fraction) for side in size)
    scaled_height = max(least_height, least_width * height // width)
    scaled_width = max(least_width, least_height * width // height)
    top, left = round((scaled_height - size[0]) / 2), round((scaled_width - size[1]) / 2)
    return Cut(Box(0, 0, *image), (scaled_height, scaled_width), Box(top, left, *size))


def random_box(generator: "np.random.Generator", image: Size, scale: Range, ratio: Range) -> Box:
    """A random rectangle, or the largest central one of an allowed shape if none would fit."""
    if found := random_rectangle(generator, image, scale, ratio):
        return Box(*found)
    height = min(image[0], max(round(image[1] / ratio[0]), 1))
    width = min(image[1], max(round(image[0] * ratio[1]), 1))
    return Box((image[0] - height) // 2, (image[1] - width) // 2, height, width)


def random_rectangle(
    generator: "np.random.Generator", image: Size, scale: Range, ratio: Range
) -> tuple[int, int, int, int] | None:
    """Top, left, height and width of a rectangle in `image`, or None if no attempt fitted.

    Its share of the area is uniform over `scale`, and its width over its height is log-uniform
    over `ratio`.
    """
    for _ in range(_ATTEMPTS):
        for_area, for_shape, for_top, for_left = generator.random(4).tolist()
        area = image[0] * image[1] * (scale[0] + (scale[1] - scale[0]) * for_area)
        shape = ratio[0] * (ratio[1] / ratio[0]) ** for_shape
        height, width = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < height <= image[0] and 0 < width <= image[1]:
            top = int(for_top * (image[0] - height + 1))
            return top, int(for_left * (image[1] - width + 1)), height, width
    return None


def placed(array: Array, flip: bool, down: int, right: int, fill: int) -> Array:
    """An image or a mask, mirrored if `flip`, and then moved over a ground of `fill`."""
    if down or right:
        # Mirroring comes last, as a view, since copying pixels backwards is slow.
        (height, width), right = array.shape[:2], -right if flip else right
        rows, columns = max(height - abs(down), 0), max(width - abs(right), 0)
        kept = Box(max(-down, 0), max(-right, 0), rows, columns).of(array)
        array = np.full(array.shape, fill, array.dtype)
        Box(max(down, 0), max(right, 0), rows, columns).of(array)[...] = kept
    return array[:, ::-1] if flip else array
