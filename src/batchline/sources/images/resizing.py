"""Cutting and resizing: with antialiasing for an image, and by nearest neighbour for its mask."""

import numpy as np

from batchline.kernels import Array
from batchline.pixels import BILINEAR, NEAREST, resize, resize_box
from batchline.sources.images.decoding import Pixels
from batchline.sources.images.geometry import Cut

# A JPEG's reduced decoding is a crude filter, so the resizer is left at least this much to do. On
# sharp photographs, that keeps the mean difference from a full decoding under 3/255; 1.25 does not.
_LEAST_SHRINKING = 1.5


def best_reduction(cut: Cut) -> int:
    """By how much a JPEG may be reduced while it is decoded.

    libjpeg offers other eighths too, but decodes them more slowly than the next larger of these.
    """
    room = min(cut.box.height / cut.scaled[0], cut.box.width / cut.scaled[1]) / _LEAST_SHRINKING
    return next((reduction for reduction in (8, 4, 2) if reduction <= room), 1)


def cut_image(pixels: Pixels, cut: Cut) -> Array:
    """`cut` of the original, through the filter that Pillow calls bilinear."""
    array, reduction, (origin_y, origin_x) = pixels
    if cut.box[2:] == cut.scaled:
        kept = cut.window.of(cut.box.of(array))
        return array if kept.shape == array.shape else kept.copy()  # a view would keep it all alive
    top, left, height, width = (number / reduction for number in cut.box)
    box = top + origin_y, left + origin_x, height, width

    def resized(channels: Array) -> Array:
        return resize_box(channels, box, cut.scaled, BILINEAR, cut.window)

    if array.shape[2] < 4:
        return resized(array)
    weighted = _converted(array, "RGBA", "RGBa")  # so that invisible colours do not bleed
    weighted = np.dstack([resized(weighted[..., :3]), resized(weighted[..., 3:])])
    return _converted(weighted, "RGBa", "RGBA")


def cut_mask(ids: Array, cut: Cut) -> Array:
    """`cut` of a (height, width) array of class ids. Wide ids go through the kernel by the byte."""
    parts = cut.box.of(ids)[..., None].view(np.uint8)
    planes = [
        resize(parts[..., at, None], cut.scaled, NEAREST, cut.window) for at in range(ids.itemsize)
    ]
    return np.dstack(planes).view(ids.dtype)[..., 0]


def _converted(array: Array, mode: str, new_mode: str) -> Array:
    from PIL import Image

    image = Image.frombytes(mode, (array.shape[1], array.shape[0]), array.tobytes())
    return np.asarray(image.convert(new_mode))
