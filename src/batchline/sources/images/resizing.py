"""Antialiased resizing of a part of an image."""

import math

import numpy as np

from batchline.kernels import Array
from batchline.sources.images.decoding import Pixels
from batchline.sources.images.geometry import Box, Size

# A JPEG's reduced decoding is a crude filter, so the resizer is left at least this much to do. On
# sharp photographs, that keeps the mean difference from a full decoding under 3/255; 1.25 does not.
_LEAST_SHRINKING = 1.5


def best_reduction(box: Box, size: Size) -> int:
    """By how much a JPEG may be reduced while it is decoded, if `box` is to be resized to `size`.

    libjpeg offers other eighths too, but decodes them more slowly than the next larger of these.
    """
    room = min(box.height / size[0], box.width / size[1]) / _LEAST_SHRINKING
    return next((reduction for reduction in (8, 4, 2) if reduction <= room), 1)


def resize(pixels: Pixels, box: Box, size: Size) -> Array:
    """The original's `box` at `size`, through the filter that Pillow calls bilinear."""
    import cykooz_resizer as fast

    array, reduction, (origin_y, origin_x) = pixels
    top, left, height, width = (number / reduction for number in box)
    top, left = top + origin_y, left + origin_x
    if (height, width) == size == pixels.size:
        return array

    # The resizer copies its input, so it gets only the rows that the filter reaches.
    reach = max(height / size[0], 1) + 1
    first = max(int(top - reach), 0)
    array, top = array[first : math.ceil(top + height + reach)], top - first
    rows, columns, channels = array.shape
    # Rounding must not push the box over the edge.
    height, width = min(height, rows - top - 1e-9), min(width, columns - left - 1e-9)

    kind = {1: fast.PixelType.U8, 3: fast.PixelType.U8x3, 4: fast.PixelType.U8x4}[channels]
    result = fast.ImageData(size[1], size[0], kind)
    options = fast.ResizeOptions(
        fast.ResizeAlg.convolution(fast.FilterType.bilinear),
        crop_box=fast.CropBox(left, top, width, height),
    )
    fast.Resizer().resize(fast.ImageData(columns, rows, kind, array.tobytes()), result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(*size, channels)
