"""Stand-ins that open, convert and resize a Pillow image which an opaque step needs.

Between two of them the pixels stay in an array, and only the last makes a real image.
"""

import io
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from batchline import pixels as kernels
from batchline.introspection import is_unpatched
from batchline.kernels import Array
from batchline.pixels import BICUBIC, BILINEAR
from batchline.torch.vectorize.libraries._decoding import image_of, pixels_of, quickly
from batchline.torch.vectorize.unfinished import Unfinished, finished, passes_on

_LARGE_PIXELS = 100 * 100  # below which copying the pixels costs what our resize saves
_PLAIN_CLASSES = Image.Image, JpegImageFile, PngImageFile
_RESIZING_TRANSFORMS = "Resize", "RandomResizedCrop"


class _Opened(Unfinished):
    """What `Image.open` has just given, and nobody else holds."""

    def __init__(self, image: Any) -> None:
        self.image, self._is_ours = image, True

    def finished(self) -> Any:
        self._is_ours = False
        return self.image

    def __del__(self) -> None:
        if self._is_ours:
            self.image.close()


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


def _for_resizing(image: Any) -> Any:
    """Its `_Pixels`, where our kernel may do the work and that pays. Otherwise the real image."""
    if not (is_unpatched(Image.Image, "resize") and is_unpatched(Image.Image, "crop")):
        return finished(image)
    if type(image) is _Opened:
        image = _converted(image.image, image.image.mode) or image.image
    is_plain = type(image) in _PLAIN_CLASSES and image.mode in ("L", "RGB")
    if is_plain and image.width * image.height >= _LARGE_PIXELS:
        return _Pixels(pixels_of(image), image.info)
    return image


def _converted(image: Any, mode: Any, data: bytes | None = None) -> _Pixels | None:
    """For an image that has only been opened. None if it is for Pillow to convert."""
    if type(image) is not JpegImageFile or not is_unpatched(Image.Image, "convert"):
        return None
    if data is None:
        file: Any = image.fp
        file.seek(0)
        data = file.read()
    if (pixels := quickly(image, data, mode, image.height)) is None:
        return None
    return _Pixels(pixels, image.info)


@passes_on
def open_one(*args: Any, **options: Any) -> Any:
    image = Image.open(*args, **options)
    return _Opened(image) if getattr(image, "filename", None) else image


def load_one(path: Any) -> Any:
    """The file as RGB."""
    with open(path, "rb") as file:
        data = file.read()
    image = Image.open(io.BytesIO(data))
    return _converted(image, "RGB", data) or image.convert("RGB")


@passes_on
def convert_one(image: Any, /, *args: Any, **options: Any) -> Any:
    is_plain = type(image) is _Opened and len(args) == 1 and not options
    if is_plain and (pixels := _converted(image.image, args[0])):
        return pixels
    return finished(image).convert(*args, **options)


@passes_on
def resize_one(image: Any, /, *args: Any, **options: Any) -> Any:
    is_ours = _resize_settings(*args, **options)
    return (_for_resizing(image) if is_ours else finished(image)).resize(*args, **options)


@passes_on
def transform_one(transform: Any, /, *args: Any, **options: Any) -> Any:
    """For torchvision's transforms that do no more to an image than to crop and resize it."""
    kind = type(transform)
    is_known = kind.__name__ in _RESIZING_TRANSFORMS and kind.__module__.startswith("torchvision.")
    if not is_known or len(args) != 1 or options:
        return transform(*map(finished, args), **{key: finished(x) for key, x in options.items()})
    made = transform(given := _for_resizing(args[0]))
    return args[0] if made is given else made
