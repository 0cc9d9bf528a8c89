"""The pixels that Pillow would give for a file, sooner where that is a plain JPEG."""

import io
import struct
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from batchline.kernels import Array
from batchline.sources.images.decoding import quick_decoder
from batchline.torch.vectorize.libraries._geometry import Later, cut
from batchline.torch.vectorize.runtime import require

_SAMPLINGS = [[(1, 1)], *([first, (1, 1), (1, 1)] for first in [(1, 1), (2, 1), (2, 2)])]
_BASELINE_FRAME, _RESTARTS, _SCAN = b"\xff\xc0", b"\xff\xdd\x00\x04", b"\xff\xda\x00"
_ONLY_ROWS_LEFT = "extraneous bytes before marker 0xd9"
_SIGNATURES = b"\xff\xd8", b"\x89PNG"
_UNWRITTEN = 0xA5


def decode(path: Any, mode: str, converts: bool) -> Later:
    """`Image.open(path)`, which has `mode` or is converted to it."""
    with open(path, "rb", buffering=0) as file:
        data = file.read()
    image = open_bytes(data) or _loaded(path)
    require(converts or image.mode == mode, "the images differ in mode")
    shape = image.height, image.width, Image.getmodebands(mode)
    found: Any = None
    filled = 0

    def upper(rows: int) -> Array:
        nonlocal found, filled
        if rows > filled:
            rows = shape[0] if filled else rows  # so that many crops of one file stay cheap
            found, filled = quickly(image, data, mode, rows), rows
            if found is None:
                found = pixels_of(image if image.mode == mode else image.convert(mode))
                filled = shape[0]
            require(found.shape == shape, "an image changes its size as it is read")
        return found  # type: ignore[no-any-return]

    return Later(shape, lambda part: cut(upper(part[0] + part[2]), *part), upper)


def open_bytes(data: bytes) -> Any:
    """None for the formats that Pillow may read in another way from memory than from a file."""
    return Image.open(io.BytesIO(data)) if data.startswith(_SIGNATURES) else None


def _loaded(path: Any) -> Any:
    with Image.open(path) as image:
        return image.copy()


def quickly(image: Any, data: bytes, mode: str, rows: int) -> Array | None:
    """The pixels of an image that was opened from `data`, of which the top `rows` are filled in.

    None if it is for Pillow to decode.
    """
    if image.format != "JPEG" or mode not in (image.mode, "RGB") or image.mode not in ("L", "RGB"):
        return None
    if [layer[1:3] for layer in image.layer] in _SAMPLINGS and _decoders_agree():
        with suppress(ValueError):  # any damage
            top = _top_of_jpeg(image, data, mode, rows)
            return _decode_jpeg(data, mode) if top is None else top
    return None


def pixels_of(image: Any) -> Array:
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def image_of(pixels: Array) -> Any:
    height, width, channels = pixels.shape
    mode = "L" if channels == 1 else "RGB"
    return Image.frombytes(mode, (width, height), np.ascontiguousarray(pixels).data)


def _top_of_jpeg(image: Any, data: bytes, mode: str, rows: int) -> Array | None:
    """Stops the decoder early, by telling it that the picture ends soon after `rows`.

    It writes those rows, skips to the end of the file, and complains of the bytes that it skipped.
    Any other complaint is damage. None where this would not work, or would gain nothing.
    """
    (width, height), bands = image.size, len(image.layer)
    rows += 2 + rows % 2  # a row's colours are blended with those of the next
    frame = _BASELINE_FRAME + struct.pack(">HBHH", 8 + 3 * bands, 8, height, width)
    if rows + 8 > height or (at := data.find(frame)) < 0:
        return None
    if data.find(_RESTARTS, 0, data.find(_SCAN, at)) >= 0:
        return None
    patched = bytearray(data)
    struct.pack_into(">H", patched, at + 5, rows)
    pixels = np.empty((height, width, Image.getmodebands(mode)), np.uint8)
    pixels[rows - 1] = _UNWRITTEN
    try:
        _decode_jpeg(patched, mode, pixels[:rows])
    except ValueError as complaint:
        if _ONLY_ROWS_LEFT not in str(complaint):
            return None
    return pixels if (pixels[rows - 1] != _UNWRITTEN).any() else None


def _decode_jpeg(data: bytes | bytearray, mode: str, out: Array | None = None) -> Array:
    space = "RGB" if mode == "RGB" else "GRAY"
    pixels: Array = quick_decoder().decode_jpeg(
        data, space, fastdct=False, fastupsample=False, strict=True, buffer=out
    )
    return pixels


@cache
def _decoders_agree() -> bool:
    """simplejpeg is optional, and Pillow's libjpeg may be one that rounds in other ways."""
    if quick_decoder() is None:
        return False
    noise = np.random.default_rng(0).integers(0, 256, (43, 21, 3), np.uint8)
    for subsampling in range(3):
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", subsampling=subsampling)
        data, expected = file.getvalue(), np.asarray(image := Image.open(file))
        found, top = _decode_jpeg(data, "RGB"), _top_of_jpeg(image, data, "RGB", 16)
        if (found != expected).any() or (top is not None and (top[:16] != expected[:16]).any()):
            return False
    return True
