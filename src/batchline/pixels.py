"""The pixel kernels: Pillow's resize, and the writing of pictures into a batch.

A picture is a uint8 array of shape (height, width, channels). It may have any strides, so a crop
or a flip is a view, and costs nothing.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from batchline.kernels import Array, resize_pixels, write_planes

NEAREST, BILINEAR, BICUBIC = 0, 2, 3  # Pillow's numbers

# Stored and wanted sizes that lie on both sides of each rule in `_vertical_first`.
_PROBES = (
    ((19, 17), (8, 11)),
    ((19, 17), (8, 12)),
    ((18, 17), (8, 12)),
    ((9, 5), (8, 14)),
    ((6, 4), (7, 15)),
    ((303, 3), (301, 2)),
    ((303, 3), (7, 2)),
    ((300, 3), (7, 2)),
)


def resize(
    pixels: Array,
    size: tuple[int, int],
    resample: int,
    window: tuple[int, int, int, int] | None = None,
) -> Array:
    """A new picture, with the bytes that the installed Pillow's `Image.resize` gives.

    Args:
        pixels: A picture with 1 or 3 channels.
        size: (height, width).
        resample: `NEAREST`, `BILINEAR` or `BICUBIC`.
        window: (top, left, height, width) of the only part of the result that is wanted.

    Examples:
        >>> resize(np.uint8([[[0], [100]]]), (1, 4), BILINEAR).ravel().tolist()
        [0, 25, 75, 100]

    A later Pillow may compute other bytes: ask `resize_is_exact` where that matters.
    """
    if pixels.ndim != 3:
        raise ValueError(
            f"pixels must have the shape (height, width, channels), not {pixels.shape}"
        )
    height, width, _ = pixels.shape
    return resize_box(pixels, (0, 0, height, width), size, resample, window or (0, 0, *size))


def resize_box(
    pixels: Array,
    box: tuple[float, float, float, float],
    size: tuple[int, int],
    resample: int,
    window: tuple[int, int, int, int],
) -> Array:
    """As `resize`, for the (top, left, height, width) `box` of a picture, in fractions of pixels.

    The filter reaches over the box's edges, so this differs from resizing a crop. It has Pillow's
    very bytes only if the box is the whole picture.
    """
    return resize_pixels(pixels, box, size, window, resample, _vertical_first(*box[2:], *size))


@cache
def resize_is_exact() -> bool:
    """Whether `resize` agrees with the installed Pillow on a few telling shapes."""
    from PIL import Image

    noise = (np.arange(3000, dtype=np.uint32) ** 3 * np.uint32(2654435761) >> 24).astype(np.uint8)
    for number, (stored, size) in enumerate(_PROBES):
        channels = 1 if number % 3 == 2 else 3
        pixels = noise[: stored[0] * stored[1] * channels].reshape(*stored, channels)
        image = Image.frombytes("L" if channels == 1 else "RGB", stored[::-1], pixels.tobytes())
        for resample in NEAREST, BILINEAR, BICUBIC:
            expected = image.resize(size[::-1], resample).tobytes()
            if resize(pixels, size, resample).tobytes() != expected:
                return False
    return True


def write(pictures: Sequence[Array] | Array, table: Array, out: Array | None = None) -> Array:
    """A batch of shape (pictures, channels, height, width), with each byte looked up in `table`.

    Args:
        pictures: A list of pictures of one shape, or an array of them. They have as many channels
            as the table, or one, which then goes through each of the table's rows.
        table: What each of the 256 levels becomes: C-contiguous, of shape (channels, 256), with
            values of 1, 2, 4 or 8 bytes. The batch has its dtype.
        out: A C-contiguous array to fill and return, in place of a new one.

    Examples:
        >>> write([np.uint8([[[1], [4]]])], np.arange(256.0)[None] / 2).tolist()
        [[[[0.5, 2.0]]]]
    """
    return write_planes(pictures, table, out)


def _vertical_first(height: float, width: float, new_height: int, new_width: int) -> bool:
    """The order of Pillow's two passes. It shows, since pixels are rounded between them."""
    version = _pillow_version()
    if version >= (13, 0):
        return height - new_height > max(2 * (width - new_width), 0)
    return version >= (12, 2) and height > 100 * width and new_height < height


@cache
def _pillow_version() -> tuple[int, ...]:
    import PIL

    return tuple(int(number) for number in PIL.__version__.split(".")[:2])
