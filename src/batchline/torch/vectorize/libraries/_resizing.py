"""Stand-ins that resize a real Pillow image, which an opaque step needs, with our kernel."""

from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from batchline import pixels as kernels
from batchline.introspection import is_unpatched
from batchline.pixels import BICUBIC, BILINEAR
from batchline.torch.vectorize.libraries._decoding import image_of, pixels_of

_LARGE_PIXELS = 100 * 100  # below which copying the pixels costs what our resize saves
_PLAIN_CLASSES = Image.Image, JpegImageFile, PngImageFile


def resize_one(image: Any, /, *args: Any, **options: Any) -> Any:
    """A stand-in for `image.resize`, for an image that an opaque step needs."""
    if type(image) in _PLAIN_CLASSES and is_unpatched(Image.Image, "resize"):
        return _quickly_resized(image, *args, **options)
    return image.resize(*args, **options)


def _quickly_resized(
    image: Any, size: Any, resample: Any = None, *args: Any, **options: Any
) -> Any:
    is_plain = image.mode in ("L", "RGB") and not (args or options) and type(size) in (tuple, list)
    if is_plain and [*map(type, size)] == [int, int] and min(size) > 0 and (*size,) != image.size:
        is_large = image.width * image.height >= _LARGE_PIXELS
        if is_large and resample in (None, BILINEAR, BICUBIC) and kernels.resize_is_exact():
            pixels = kernels.resize(pixels_of(image), (size[1], size[0]), int(resample or BICUBIC))
            (made := image_of(pixels).copy()).info = image.info.copy()
            return made
    return Image.Image.resize(image, size, resample, *args, **options)


class _Quick(Image.Image):
    """An image that resizes with our kernel, and so do its crops."""

    resize = _quickly_resized

    def crop(self, box: Any = None) -> Any:
        (part := super().crop(box)).__class__ = _Quick
        return part


def resizing_quickly(transform: Any, /, *args: Any, **options: Any) -> Any:
    """A stand-in for a transform that does no more to an image than to crop and resize it."""
    is_plain = len(args) == 1 and type(args[0]) is Image.Image and not options
    if not (is_plain and is_unpatched(Image.Image, "resize")):
        return transform(*args, **options)
    image = args[0]
    (twin := _Quick()).__dict__.update(vars(image))
    made = transform(twin)
    return image if made is twin else made
