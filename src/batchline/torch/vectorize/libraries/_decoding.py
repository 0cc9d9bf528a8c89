"""The pixels that Pillow would give for a file, sooner where that is a plain JPEG."""

import io
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from batchline.kernels import Array
from batchline.torch.vectorize.libraries._geometry import Later, later
from batchline.torch.vectorize.runtime import require

_SAMPLINGS = [[(1, 1)], *([first, (1, 1), (1, 1)] for first in [(1, 1), (2, 1), (2, 2)])]


def decode(path: Any, mode: str, converts: bool) -> Later:
    """`Image.open(path)`, which has `mode` or is converted to it. Only the header is read now."""
    with open(path, "rb", buffering=0) as file:
        data = file.read()
    image = Image.open(io.BytesIO(data))
    require(converts or image.mode == mode, "the images differ in mode")
    shape, found = (image.height, image.width, Image.getmodebands(mode)), list[Array]()

    def pixels() -> Array:
        if not found:
            if (made := _quickly(image, data, mode)) is None:
                made = pixels_of(image if image.mode == mode else image.convert(mode))
            found.append(made)
            require(found[0].shape == shape, "an image changes its size as it is read")
        return found[0]

    return later(shape, pixels)


def _quickly(image: Any, data: bytes, mode: str) -> Array | None:
    """For an image that has been opened from `data`. None if it is for Pillow to decode."""
    if image.format != "JPEG" or mode not in (image.mode, "RGB") or image.mode not in ("L", "RGB"):
        return None
    if [layer[1:3] for layer in image.layer] in _SAMPLINGS and _decoders_agree():
        with suppress(ValueError):  # any damage
            return _decode_jpeg(data, mode)
    return None


def pixels_of(image: Any) -> Array:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def image_of(pixels: Array) -> Any:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _decode_jpeg(data: bytes, mode: str) -> Array:
    space = "RGB" if mode == "RGB" else "GRAY"
    pixels: Array = simplejpeg.decode_jpeg(
        data, space, fastdct=False, fastupsample=False, strict=True
    )
    return pixels


@cache
def _decoders_agree() -> bool:
    """Pillow may have been built with another libjpeg, which rounds in other ways."""
    noise = np.random.default_rng(0).integers(0, 256, (19, 21, 3), np.uint8)
    for subsampling in range(3):
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        if not np.array_equal(_decode_jpeg(file.getvalue(), "RGB"), np.asarray(Image.open(file))):
            return False
    return True
