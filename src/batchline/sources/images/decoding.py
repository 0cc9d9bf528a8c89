"""From a file's bytes to upright 8-bit pixels, of shape (height, width, channels).

simplejpeg decodes JPEGs, where it is installed. Pillow reads their metadata, and all else.
"""

import io
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchline.kernels import Array

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}

_JPEG_START, _JPEG_METADATA, _JPEG_PIXELS = b"\xff\xd8", b"\xff\xe1", b"\xff\xda"
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# libjpeg only warns of these, and makes up the pixels that it could not read.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
_MOST_PIXELS = 80_000_000
_PILLOWS_MOST_PIXELS = 2**30 // 12  # MAX_IMAGE_PIXELS, until the user sets it
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_SAMPLE_FORMAT = 258, 262, 339
_WHITE_IS_ZERO, _SIGNED = 0, 2


class Pixels(NamedTuple):
    """A decoded image. The original's point (y, x) lies at `origin + (y, x) / reduction` in it."""

    array: Array
    reduction: int = 1
    origin: tuple[float, float] = (0.0, 0.0)

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[0], self.array.shape[1]

    @property
    def nbytes(self) -> int:
        return self.array.nbytes


class Jpeg(NamedTuple):
    """A JPEG that is not decoded until the size that is needed of it is known."""

    data: bytes
    stored_size: tuple[int, int]
    orientation: int
    cmyk: bool

    @property
    def size(self) -> tuple[int, int]:
        """The upright height and width."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size

    @property
    def nbytes(self) -> int:
        return len(self.data)


@dataclass(frozen=True)
class Decoder:
    """Decodes to one mode. The fields are the options of `Images` that have the same names."""

    mode: str
    exif: bool
    background: tuple[int, ...] | None
    max_pixels: int | None

    def open(self, data: bytes) -> Jpeg | Pixels:
        """Check an image's header. A JPEG is left for `decode`; anything else is decoded now."""
        if (jpeg := _plain_jpeg(data)) and not _over_users_limit(*jpeg.size):
            self._check_size(*jpeg.size)
            return jpeg
        image = self.header(data)
        if image.format in ("JPEG", "MPO"):
            return Jpeg(data, image.size[::-1], self.orientation(image), image.mode == "CMYK")
        _scale_transparent_colour(image)
        image.load()
        return Pixels(_array(turned(self._converted(image), self.orientation(image))))

    def adopt(self, array: Array) -> Pixels:
        """Pixels that need no decoding, in this mode."""
        from PIL import Image

        channels = array.shape[2]
        if channels == CHANNELS[self.mode] and (channels < 4 or self.background is None):
            return Pixels(array)
        image = Image.fromarray(array[..., 0] if channels == 1 else array)
        return Pixels(_array(self._converted(image)))

    def decode(self, jpeg: Jpeg, reduction: int) -> Pixels:
        """A JPEG at 1, 1/2, 1/4 or 1/8 of its size."""
        from PIL import Image

        array = (self._decode_quickly if quick_decoder() else self._draft)(jpeg, reduction)
        if array is None:
            array, reduction = _array(self._converted(self.header(jpeg.data))), 1
        if jpeg.orientation == 1:
            return Pixels(array, reduction)
        image = Image.fromarray(array[..., 0] if self.mode == "L" else array)
        # A reduced image's last row and column may be partly empty, and a turn may put them first.
        empty_y, empty_x = (-side % reduction / reduction for side in jpeg.size)
        origin = (
            empty_y if jpeg.orientation in (3, 4, 7, 8) else 0.0,
            empty_x if jpeg.orientation in (2, 3, 6, 7) else 0.0,
        )
        return Pixels(_array(turned(image, jpeg.orientation)), reduction, origin)

    def _decode_quickly(self, jpeg: Jpeg, reduction: int) -> Array | None:
        """The stored pixels, or None for an irregular JPEG, which Pillow may still read."""
        from PIL import Image, ImageFile

        height, width = (-(-side // reduction) for side in jpeg.stored_size)
        least = {"min_height": height, "min_width": width} if reduction > 1 else {}
        colours = "CMYK" if jpeg.cmyk else "GRAY" if self.mode == "L" else self.mode
        try:
            array: Array = quick_decoder().decode_jpeg(jpeg.data, colours, **least)
        except ValueError as error:
            lost = any(sign in str(error).lower() for sign in _LOST_PIXELS)
            if lost and not ImageFile.LOAD_TRUNCATED_IMAGES:
                raise OSError(
                    f"the JPEG is truncated or damaged ({error}). To load what is left of such "
                    "files, set PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True"
                ) from None
            return None
        if array.shape[:2] != (height, width):
            return None
        if jpeg.cmyk:  # which JPEG files store inverted
            return _array(self._converted(Image.frombytes("CMYK", (width, height), (~array).data)))
        return array

    def _draft(self, jpeg: Jpeg, reduction: int) -> Array | None:
        """The same pixels, by Pillow. None if it will not reduce them so."""
        image, (height, width) = self.header(jpeg.data), jpeg.stored_size
        image.draft(self.mode, (max(1, width // reduction), max(1, height // reduction)))
        reduced = -(-width // reduction), -(-height // reduction)
        return _array(self._converted(image)) if image.size == reduced else None

    def header(self, data: bytes) -> "Image":
        """An opened image that may be decoded, but is not yet."""
        from PIL import Image, UnidentifiedImageError

        if not data:
            raise OSError("it is empty")
        try:
            image = Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            raise OSError(
                f"it is damaged, or in no format that Pillow reads (it starts with {data[:16]!r})"
            ) from None
        except Image.DecompressionBombError as error:
            raise ValueError(
                f"{error} If you trust it, raise PIL.Image.MAX_IMAGE_PIXELS, and any max_pixels"
            ) from None
        self._check_size(image.height, image.width)
        if image.format == "EPS":
            raise ValueError("it is PostScript, which would run as a program. Convert it to PNG")
        return image

    def _check_size(self, height: int, width: int) -> None:
        from PIL import Image

        limit = self.max_pixels
        if limit is None and Image.MAX_IMAGE_PIXELS == _PILLOWS_MOST_PIXELS:
            limit = _MOST_PIXELS
        if limit is not None and height * width > limit:
            raise ValueError(
                f"it has {height:,} × {width:,} pixels, more than max_pixels={limit:,}. "
                "If you trust it, raise max_pixels"
            )

    def orientation(self, image: "Image") -> int:
        """The EXIF orientation that is to be applied."""
        try:
            orientation = image.getexif().get(_ORIENTATION_TAG) if self.exif else 1
        except Exception:  # viewers, too, show a picture whose metadata is broken as it is stored
            return 1
        return int(orientation) if orientation in _TURNS else 1

    def _converted(self, image: "Image") -> "Image":
        from PIL import Image

        image = _eight_bit(image)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if self.background is not None:
                image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image)
        return image if image.mode == self.mode else image.convert(self.mode)


@cache
def quick_decoder() -> Any:
    """The simplejpeg module, or None: it has no wheels for some systems."""
    try:
        import simplejpeg
    except ImportError:
        return None
    return simplejpeg


def _over_users_limit(height: int, width: int) -> bool:
    """Whether the user has set Pillow's limit below this size. It is then for Pillow to object."""
    from PIL import Image

    limit = Image.MAX_IMAGE_PIXELS
    return limit is not None and limit != _PILLOWS_MOST_PIXELS and height * width > limit


def _plain_jpeg(data: bytes) -> Jpeg | None:
    """A regular JPEG without metadata, found without Pillow, which holds the GIL for far longer."""
    if not (simplejpeg := quick_decoder()):
        return None
    at = 2 if data.startswith(_JPEG_START) else len(data)
    while (marker := data[at : at + 2]) != _JPEG_PIXELS:
        if marker == _JPEG_METADATA or not b"\xff\xc0" <= marker <= b"\xff\xfe":
            return None
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (KeyError, ValueError):  # KeyError: a rare subsampling that it has no name for
        return None
    return Jpeg(data, (height, width), 1, colours in ("CMYK", "YCCK"))


def raw_layout(image: "Image") -> str:
    """Pillow's name for the way that a PNG or a TIFF stores pixels. Loading forgets it."""
    if image.format not in ("PNG", "TIFF"):
        return ""
    arguments = image.tile[0].args  # type: ignore[attr-defined]
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _scale_transparent_colour(image: "Image") -> None:
    """Pillow widens a PNG's 2-bit and 4-bit greys and narrows its 16-bit colours, but not this."""
    key = image.info.get("transparency")
    if image.format != "PNG" or key is None:
        return
    layout = raw_layout(image)
    if layout == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif layout in ("L;2", "L;4") and key < 16:
        image.info["transparency"] = key * (85 if layout == "L;2" else 17)


def _eight_bit(image: "Image") -> "Image":
    """Deep greys scaled to 8 bits, where Pillow's `convert` would clip them."""
    from PIL import Image

    tags = getattr(image, "tag_v2", {})
    is_deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    is_signed = _SIGNED in tags.get(_TIFF_SAMPLE_FORMAT, ()) or (is_deep and image.format == "FITS")
    if is_signed or (image.mode in ("I", "F") and not is_deep):
        raise ValueError(
            "its pixels are signed, 32-bit or floating-point numbers, which have no fixed "
            "white. Save it with 8 or 16 unsigned bits, or read it in a dataset of your own"
        )
    if not is_deep:
        return image
    # Pillow stretches the deep greys of other formats to 16 bits, but leaves a TIFF's as stored.
    deep, white = np.asarray(image), 2 ** tags.get(_TIFF_BITS, (16,))[0] - 1
    levels = np.rint(deep * (255 / white)).astype(np.uint8)
    grey = Image.fromarray(~levels if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(deep != image.info["transparency"]))
    return grey


def turned(image: "Image", orientation: int) -> "Image":
    from PIL.Image import Transpose

    return image if orientation == 1 else image.transpose(Transpose[_TURNS[orientation]])


def _array(image: "Image") -> Array:
    return np.asarray(image).reshape(image.height, image.width, -1)
