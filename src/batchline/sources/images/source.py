"""The image column."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from batchline.blocks import Blocks, aligned
from batchline.errors import whole_number
from batchline.kernels import Array, Indices, checked_rows
from batchline.pixels import write
from batchline.seeding import rng, row_contexts
from batchline.sources.base import Column, ColumnView, Source, Work, selected_rows
from batchline.sources.images import options
from batchline.sources.images.cache import Cache
from batchline.sources.images.decoding import CHANNELS, Decoder, Jpeg, Pixels, quick_decoder
from batchline.sources.images.folder import LabelledImages, list_folder
from batchline.sources.images.geometry import (
    Box,
    Cut,
    Range,
    Size,
    center_cut,
    placed,
    random_box,
    random_rectangle,
    stretching,
)
from batchline.sources.images.items import (
    Item,
    Naming,
    checked_image,
    checked_mask,
    image_column,
    mask_column,
    name_of,
    read,
    taken,
)
from batchline.sources.images.masks import check_fit, decode_mask
from batchline.sources.images.pool import default_threads, spread
from batchline.sources.images.resizing import best_reduction, cut_image, cut_mask
from batchline.sources.images.transform import Transform

_ERASED_RATIO = (0.3, 1 / 0.3)
_PIXELS_WORTH_A_THREAD = 128 * 128  # on smaller images, threads mostly queue for the GIL
_NO_CACHE = Cache(0)


class _Sample(NamedTuple):
    """An image and any mask, cut and resized."""

    pixels: Array
    ids: Array | None

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (0 if self.ids is None else self.ids.nbytes)


class Images(Column):
    """Images, batched as (batch, channels, height, width): upright, resized and normalised.

    Each image is cropped and resized, given to `transform`, flipped, padded and cropped again,
    normalised, and partly erased, in that order. All that is random comes from `rng()`, so it
    depends on the seed, the epoch and the row's position alone.

    Args:
        items: Paths, encoded bytes or uint8 arrays of shape (height, width) or (height, width,
            channels), as a list, an array or a table's column.
        size: (height, width), or one number for both.
        masks: A class id for each pixel of each image: paths, encoded bytes or integer arrays. They
            are cut, flipped and padded with their images, and resized by nearest neighbour. A batch
            is then (images, masks), whose masks are int64 of shape (batch, height, width).
        mask_fill: The id of the pixels that `pad` adds to a mask.
        crop: "center" keeps the largest middle part that has the shape of `size`, "random" keeps a
            random part, and None stretches the whole image.
        center_fraction: Narrows the centre crop. 0.875 is "resize to 256, keep the middle 224".
        scale: The range of a random crop's share of the area.
        ratio: The range of a random crop's width over its height.
        flip: The probability of swapping left and right. True means 0.5.
        pad: Adds this many black pixels on every side, then cuts `size` out at a random place.
        erase: The probability of setting a random rectangle to 0. True means 0.5.
        erase_scale: The range of that rectangle's share of the area.
        transform: A function of one resized image, a uint8 array of shape (height, width,
            channels). It returns such an array, or a Pillow image of the same size and mode.
            A torchvision transform is given a Pillow image. Masks do not go through it.
        mean: Subtracted from values in 0..1: one number, or one for each channel.
        std: Then divides them.
        dtype: "float32", or "uint8" for values in 0..255 without `mean` and `std`.
        mode: "RGB", "L" (grey) or "RGBA".
        background: A grey or (red, green, blue), in 0..255, that shows through transparent pixels.
            With None, "RGB" and "L" drop the alpha channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: A larger image is refused before it is decoded. None means 80 million, or
            Pillow's own rule if you have set `PIL.Image.MAX_IMAGE_PIXELS`.
        cache: Keep decoded pixels in memory. The batches stay the same, augmentation included.
        cache_bytes: The most that the cache holds, in each process.
        threads: How many decode one batch. None means one for each core, up to 16, or just one
            if the images turn out to be thumbnails.

    Examples:
        >>> import io
        >>> from PIL import Image
        >>> file = io.BytesIO()
        >>> Image.new("RGB", (64, 48), "red").save(file, "PNG")
        >>> batch = Images([file.getvalue()], (24, 16)).take([0, 0])
        >>> batch.shape, batch[0, :, 0, 0].tolist()
        ((2, 3, 24, 16), [1.0, 0.0, 0.0])

    Pixels have 8 bits while they are resized, colour profiles are ignored, and an animation gives
    its first frame. A file that cannot be read raises an OSError, and one that is refused a
    ValueError; both name the file.
    """

    masks: Source | None = None  # and so for a pickle that has no such attribute

    def __init__(
        self,
        items: Any,
        size: int | Size,
        *,
        masks: Any = None,
        mask_fill: int | None = None,
        crop: Literal["center", "random"] | None = "center",
        center_fraction: float = 1.0,
        scale: Range = (0.08, 1.0),
        ratio: Range = (3 / 4, 4 / 3),
        flip: bool | float = False,
        pad: int = 0,
        erase: bool | float = False,
        erase_scale: Range = (0.02, 0.33),
        transform: Callable[[Any], Any] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        dtype: Any = "float32",
        mode: Literal["RGB", "L", "RGBA"] = "RGB",
        background: int | Sequence[int] | None = None,
        exif: bool = True,
        max_pixels: int | None = None,
        cache: bool = False,
        cache_bytes: int = 2 << 30,
        threads: int | None = None,
    ) -> None:
        self.items = image_column(items)
        self.masks = None if masks is None else mask_column(masks, len(self.items))
        self.size = options.size_of(size)
        self._crop = options.one_of("crop", crop, ("center", "random", None))
        if not 0 < center_fraction <= 1:
            raise ValueError(f"center_fraction must be over 0 and at most 1, not {center_fraction}")
        self._center_fraction = center_fraction
        self._scale = options.positive_range("scale", scale, most=1)
        self._ratio = options.positive_range("ratio", ratio)
        if crop != "center" and center_fraction != 1:
            raise ValueError(f'center_fraction needs crop="center", not crop={crop!r}')
        if crop != "random" and (self._scale, self._ratio) != ((0.08, 1.0), (3 / 4, 4 / 3)):
            raise ValueError(f'scale and ratio need crop="random", not crop={crop!r}')
        self._flip = options.probability("flip", flip)
        self._pad = whole_number("pad", pad, minimum=0)
        self._mask_fill = options.mask_fill(mask_fill, has_masks=masks is not None, pads=pad > 0)
        self._erase = options.probability("erase", erase)
        self._erase_scale = options.positive_range("erase_scale", erase_scale, most=1)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of one image, not {transform!r}")
        self._transform = transform

        self._channels = CHANNELS[options.one_of("mode", mode, tuple(CHANNELS))]
        self._dtype = options.output_dtype(dtype)
        if self._dtype == np.uint8 and not (mean is None and std is None):
            raise ValueError(
                'uint8 cannot hold normalised values: drop mean and std, or dtype="uint8"'
            )
        self._mean = options.per_channel("mean", 0 if mean is None else mean, self._channels)
        self._std = options.per_channel("std", 1 if std is None else std, self._channels)
        if (self._mean > 1).any():
            raise ValueError(
                f"mean={mean!r} is subtracted from values in 0..1: divide mean and std by 255"
            )
        if (self._std <= 0).any():
            raise ValueError(f"std must be positive, not {std!r}")

        backdrop = None if background is None else options.colour("background", background)
        limit = None if max_pixels is None else whole_number("max_pixels", max_pixels)
        self._decoder = Decoder(mode, exif, backdrop, limit)
        options.one_of("cache", cache, (True, False))
        self._cache = Cache(whole_number("cache_bytes", cache_bytes, minimum=0) if cache else 0)
        self._threads = None if threads is None else whole_number("threads", threads)
        self._most_pixels = 0  # of the images met so far, before or after resizing

    @classmethod
    def from_folder(
        cls,
        root: str | os.PathLike[str],
        size: int | Size,
        *,
        classes: Sequence[str] | None = None,
        **settings: Any,
    ) -> LabelledImages:
        """A table of "image" and "label", from a folder with a subfolder for each class.

        Classes and files come in the order of torchvision's `ImageFolder`, and the table has its
        `classes` and `class_to_idx`, and the rows' `paths`. Hidden files and folders are passed
        over, as are files that neither are named like an image nor start like one.

        Args:
            root: The folder.
            size: As for `Images`.
            classes: The names in label order. Pass the training set's, if this folder lacks some.
            **settings: Any other option of `Images`.
        """
        paths, labels, names = list_folder(os.path.abspath(os.path.expanduser(root)), classes)
        return LabelledImages(cls(paths, size, **settings), np.array(labels, np.int64), names)

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        shape = (self._channels, *self.size)
        masks = "" if self.masks is None else ", with masks"
        return f"<{type(self).__name__} of {len(self):,} rows, {self._dtype} {shape}{masks}>"

    # Comparing them as a column would decode every image.
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def select(self, indices: Any) -> "ImagesView":
        return ImagesView(self, selected_rows(indices, len(self)))

    def take(self, indices: Indices) -> Any:
        indices = checked_rows(indices, len(self))
        rows, items = indices.tolist(), taken(self.items, indices)
        masks = [None] * len(rows) if self.masks is None else taken(self.masks, indices)
        contexts = row_contexts(len(rows))
        batch = np.empty((len(rows), self._channels, *self.size), self._dtype)
        ids = np.empty((0 if self.masks is None else len(rows), *self.size), np.int64)
        resized: dict[int, _Sample] = {}

        def load(number: int) -> None:
            with contexts[number]:
                sample = self._load(rows[number], items[number], masks[number])
                if self._transform is None:
                    self._write(sample, batch, ids, number)
                else:
                    resized[number] = sample

        _import_libraries()
        small = 0 < self._most_pixels < _PIXELS_WORTH_A_THREAD
        spread(load, len(rows), self._threads or (1 if small else default_threads()))
        # The user's function may not be thread-safe, so it runs here, on one image at a time.
        for number, sample in sorted(resized.items()):
            with contexts[number] as context:
                name = name_of(rows[number], items[number])
                pixels = self._transformed(sample.pixels, context, name)
                self._write(_Sample(pixels, sample.ids), batch, ids, number)
        return batch if self.masks is None else (batch, ids)

    def _work(self) -> Work:
        own = Work.DECODE if self._transform is None else Work.USER
        return max(own, self.items._work(), own if self.masks is None else self.masks._work())

    def _stored_blocks(self) -> Blocks | None:
        return aligned(x._stored_blocks() for x in (self.items, self.masks) if x is not None)

    @cached_property
    def _transformed(self) -> Transform:
        assert self._transform is not None
        return Transform(self._transform)

    @cached_property
    def _table(self) -> Array:
        """What each level of each channel becomes. Dividing gives the bits that torch gives."""
        levels = np.tile(np.arange(256).astype(self._dtype), (self._channels, 1))
        if self._dtype == np.uint8:
            return levels
        table: Array = (levels / 255 - self._mean[:, None]) / self._std[:, None]
        return table

    def _load(self, row: int, item: Item, mask: Item) -> _Sample:
        if self._crop == "random":
            return self._resized(row, item, mask, self._cache)
        return self._cache.get(row, lambda: self._resized(row, item, mask, _NO_CACHE))

    def _resized(self, row: int, item: Item, mask: Item, cache: Cache) -> _Sample:
        with Naming(row, item, "image"):
            image: Jpeg | Pixels
            if isinstance(item, np.ndarray):
                image = self._decoder.adopt(checked_image(item))
            else:
                image = cache.get(row, lambda: self._decoder.open(read(item)))
            size = image.size
            self._most_pixels = max(self._most_pixels, math.prod(size), math.prod(self.size))
            cut = self._cut(size)
            if isinstance(image, Jpeg):
                jpeg, reduction = image, best_reduction(cut)
                image = cache.get((row, reduction), lambda: self._decoder.decode(jpeg, reduction))
            pixels = cut_image(image, cut)
        if self.masks is None:
            return _Sample(pixels, None)
        with Naming(row, mask, "mask"):
            if isinstance(mask, np.ndarray):
                ids = checked_mask(mask)
            else:
                ids = cache.get((row, "mask"), lambda: decode_mask(self._decoder, read(mask)))
            check_fit(ids, size, name_of(row, item))
            return _Sample(pixels, cut_mask(ids, cut))

    def _cut(self, image: Size) -> Cut:
        if self._crop == "random":
            return stretching(random_box(rng(), image, self._scale, self._ratio), self.size)
        if self._crop == "center":
            return center_cut(image, self.size, self._center_fraction)
        return stretching(Box(0, 0, *image), self.size)

    def _write(self, sample: _Sample, batch: Array, ids: Array, number: int) -> None:
        flip, down, right, erased = False, 0, 0, None
        if self._flip or self._pad or self._erase:
            generator = rng()
            for_flip, for_down, for_right, for_erase = generator.random(4).tolist()
            flip, places = for_flip < self._flip, 2 * self._pad + 1
            down, right = int(for_down * places) - self._pad, int(for_right * places) - self._pad
            if for_erase < self._erase:
                erased = random_rectangle(generator, self.size, self._erase_scale, _ERASED_RATIO)
        pixels = placed(sample.pixels, flip, down, right, 0)
        write([pixels], self._table, batch[number : number + 1])
        if erased:
            top, left, height, width = erased
            batch[number, :, top : top + height, left : left + width] = 0
        if sample.ids is not None:
            ids[number] = placed(sample.ids.astype(np.int64), flip, down, right, self._mask_fill)


class ImagesView(ColumnView):
    """Some rows of `Images`."""

    _work, _gather = ColumnView._work, ColumnView._gather
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    @property
    def items(self) -> Source:
        """The paths, bytes or arrays of these rows."""
        return self._source.items.select(self._rows)  # type: ignore[attr-defined,no-any-return]

    def select(self, indices: Any) -> "ImagesView":
        return ImagesView(self, selected_rows(indices, len(self)))


def _import_libraries() -> None:
    """Import on the caller's thread, so that no fork finds an import half done on another.

    That goes for all of Pillow's formats: a thread can miss one that another is just registering.
    """
    from PIL import Image

    quick_decoder()
    Image.init()
