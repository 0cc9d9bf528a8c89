"""Choosing rectangles: the part of an image to keep, and the part to erase.

The random ones draw nothing but `generator.random`, whose stream NumPy does not change.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

Size: TypeAlias = tuple[int, int]
Range: TypeAlias = tuple[float, float]

_ATTEMPTS = 10


class Box(NamedTuple):
    """A rectangle, in pixels."""

    top: float
    left: float
    height: float
    width: float


def center_box(image: Size, size: Size, fraction: float) -> Box:
    """The middle of an image, in the shape of `size`.

    It is what scaling the image to cover `size / fraction`, and then cutting `size` out, would
    keep. Both steps round to whole pixels as torchvision's do, so that the two agree.
    """
    (height, width), (least_height, least_width) = image, (round(side / fraction) for side in size)
    scaled_height = max(least_height, least_width * height // width)
    scaled_width = max(least_width, least_height * width // height)
    step_y, step_x = height / scaled_height, width / scaled_width
    top, left = round((scaled_height - size[0]) / 2), round((scaled_width - size[1]) / 2)
    return Box(top * step_y, left * step_x, size[0] * step_y, size[1] * step_x)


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
