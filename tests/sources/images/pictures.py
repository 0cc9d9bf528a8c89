"""Test pictures, and what Pillow makes of them."""

import io
import struct

import numpy as np
from PIL import Image

from batchline import Images


def photo(height=60, width=80, seed=0):
    """Smooth blotches of colour, with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="PNG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tiff(width, height, bits, pixels, *, white_is_zero=False, signed=False):
    """A grey TIFF with these packed bytes, of the kinds that Pillow does not write."""
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: 0 if white_is_zero else 1, 273: 8}
    tags |= {278: height, 279: len(pixels), 339: 2 if signed else 1}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(pixels))
    return start + pixels + struct.pack("<H", len(tags)) + entries + bytes(4)


def opened(data):
    return Image.open(io.BytesIO(data))


def load(item, size, **options):
    """One image from `Images`, stretched unless `crop` is given, as (height, width, channels)."""
    return Images([item], size, **{"crop": None, "dtype": "uint8", **options})[0].transpose(1, 2, 0)


def bilinear(image, size, box=None):
    return image.resize(size[::-1], Image.Resampling.BILINEAR, box)


def difference(actual, expected):
    """The mean absolute difference, out of 255."""
    return np.abs(np.atleast_3d(actual).astype(int) - np.atleast_3d(np.asarray(expected))).mean()
