"""Stand-ins that open, convert and resize a Pillow image which an opaque step needs.

Between two of them the pixels stay in an array, and only the last makes a real image.
"""

from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from batchline import pixels as kernels
from batchline.introspection import is_unpatched
from batchline.kernels import Array
from batchline.pixels import BICUBIC, BILINEAR
from batchline.torch.vectorize.libraries._decoding import image_of, open_bytes, pixels_of, quickly
from batchline.torch.vectorize.outside import hooks_of
from batchline.torch.vectorize.unfinished import Unfinished, finished, passes_on

_LARGE_PIXELS = 100 * 100  # below which copying the pixels costs what our resize saves
_PLAIN_CLASSES = Image.Image, JpegImageFile, PngImageFile
_RESIZING_TRANSFORMS = "Resize", "RandomResizedCrop"


class _Opened(Unfinished):
    """What `Image.open` has just given, and nobody else holds."""

    def __init__(self, image: Any) -> None:
        self._image, self._is_ours, self._counts_as_loaded = image, True, False

    def converted(self, mode: Any = None) -> "_Pixels | None":
        """None if it is for Pillow to do."""
        if type(image := self._image) is not JpegImageFile:
            return None
        file: Any = image.fp
        file.seek(0)
        pixels = _converted(image, file.read(), mode or image.mode)
        self._counts_as_loaded = pixels is not None
        return pixels

    def finished(self) -> Any:
        self._is_ours = False
        if self._counts_as_loaded:
            self._image.load()
        return self._image

    def __del__(self) -> None:
        if self._is_ours:
            self._image.close()


class _Pixels(Image.Image, Unfinished):
    """An array that crops and resizes as an image does. For anything else it becomes one."""

    def __init__(self, pixels: Array, info: dict[Any, Any]) -> None:
        super().__init__()
        self._pixels, self.info = pixels, info.copy()
        self._size = pixels.shape[1], pixels.shape[0]
        self._mode = "L" if pixels.shape[2] == 1 else "RGB"

    def finished(self) -> Any:
        image = image_of(self._pixels)
        image.info = self.info
        self.__dict__, self.__class__ = vars(image).copy(), Image.Image  # type: ignore[assignment]
        return self

    @property  # type: ignore[misc]
    def im(self) -> Any:
        return self.finished().im

    def load(self) -> Any:
        return self.finished().load()

    def crop(self, box: Any = None) -> Any:
        if _are_ints(box, 4):
            left, top, right, bottom = box
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                return _Pixels(self._pixels[top:bottom, left:right], self.info)
        return self.finished().crop(box)

    def resize(self, *args: Any, **options: Any) -> Any:
        if settings := _resize_settings(*args, **options):
            return _Pixels(kernels.resize(self._pixels, *settings), self.info)
        return self.finished().resize(*args, **options)


def _are_ints(numbers: Any, count: int) -> bool:
    return type(numbers) in (tuple, list) and [*map(type, numbers)] == [int] * count


def _resize_settings(size: Any = None, resample: Any = None, *args: Any, **options: Any) -> Any:
    """The kernel's arguments, if it can do what `Image.resize` does with these."""
    is_plain = _are_ints(size, 2) and min(size) > 0 and not (args or options)
    if is_plain and resample in (None, BILINEAR, BICUBIC) and kernels.resize_is_exact():
        return (size[1], size[0]), int(resample or BICUBIC)
    return None


def _can_resize() -> bool:
    return is_unpatched(Image.Image, "resize", "crop")


def _as_pixels(image: Any) -> Any:
    """Its `_Pixels` where that pays, and otherwise itself."""
    is_plain = type(image) in _PLAIN_CLASSES and image.mode in ("L", "RGB")
    if is_plain and image.width * image.height >= _LARGE_PIXELS:
        return _Pixels(pixels_of(image), image.info)
    return image


def _converted(image: Any, data: bytes, mode: Any) -> _Pixels | None:
    pixels = (
        quickly(image, data, mode, image.height) if is_unpatched(Image.Image, "convert") else None
    )
    return None if pixels is None else _Pixels(pixels, image.info)


@passes_on
def open_one(*args: Any, **options: Any) -> Any:
    image = Image.open(*args, **options)
    return _Opened(image) if getattr(image, "filename", None) else image


def load_one(path: Any) -> Any:
    """A JPEG or a PNG file as RGB, and None for any other."""
    with open(path, "rb") as file:
        data = file.read()
    image = open_bytes(data)
    return image and (_converted(image, data, "RGB") or image.convert("RGB"))


@passes_on
def convert_one(image: Any, /, *args: Any, **options: Any) -> Any:
    is_plain = type(image) is _Opened and len(args) == 1 and not options
    return (is_plain and image.converted(*args)) or finished(image).convert(*args, **options)


@passes_on
def resize_one(image: Any, /, *args: Any, **options: Any) -> Any:
    if not (_resize_settings(*args, **options) and _can_resize()):
        return finished(image).resize(*args, **options)
    if type(image) is _Opened:
        image = image.converted() or image.finished()
    return _as_pixels(image).resize(*args, **options)


@passes_on
def transform_one(transform: Any, /, *args: Any, **options: Any) -> Any:
    """For torchvision's transforms that do no more to an image than to crop and resize it."""
    kind = type(transform)
    is_known = kind.__name__ in _RESIZING_TRANSFORMS and kind.__module__.startswith("torchvision.")
    # A file's image is left alone, since the transform might not have loaded it.
    is_plain = len(args) == 1 and type(args[0]) in (Image.Image, _Pixels) and not options
    if not (is_known and is_plain and _can_resize()) or any(hooks_of(transform)):
        return transform(*map(finished, args), **{key: finished(x) for key, x in options.items()})
    made = transform(given := _as_pixels(args[0]))
    return args[0] if made is given else made
