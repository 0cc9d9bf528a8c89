"""What `Images` takes as items and as masks: paths, encoded bytes or arrays."""

import os
from collections.abc import Iterator, Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from batchline.kernels import Array, Indices, checked_rows
from batchline.sources.base import Column, Source, Work
from batchline.sources.table import as_column
from batchline.tensors import is_tensor

Item: TypeAlias = str | bytes | Array | None


class Arrays(Column):
    """A list of arrays, which may differ in shape and are not copied."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = list(arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def take(self, indices: Indices) -> list[Any]:
        return [self._arrays[row] for row in checked_rows(indices, len(self)).tolist()]

    def __getitem__(self, index: Any) -> Any:
        return self._arrays[index]

    def _work(self) -> Work:
        return Work.GATHER


def image_column(items: Any) -> Source:
    column = _column("items", items)
    if isinstance(first := _first(column), np.ndarray):
        checked_image(first, TypeError)
    return column


def mask_column(masks: Any, count: int) -> Source:
    column = _column("masks", masks)
    if len(column) != count:
        raise ValueError(
            f"there are {count:,} images but {len(column):,} masks. "
            "Pass one mask for each image, in the same order."
        )
    if isinstance(first := _first(column), np.ndarray):
        checked_mask(first, TypeError)
    return column


def _first(column: Source) -> Item:
    """One to check early, unless every machine would have to fetch a block for it."""
    return _plain(column[0]) if len(column) and not column._stored_blocks() else None


def taken(column: Source, indices: Indices) -> list[Item]:
    return [_plain(item) for item in _plain(column.take(indices))]


def checked_image(array: Array, error: type[Exception] = ValueError) -> Array:
    """A row of an array of images, as (height, width, channels)."""
    if array.dtype != np.uint8:
        advice = "Scale them to 0..255, and convert them with astype(np.uint8)"
    elif array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        return array if array.ndim == 3 else array[..., None]
    elif array.ndim == 3 and array.shape[0] in (1, 3, 4):
        advice = "Put the channels last, as with np.moveaxis(items, 1, -1)"
    else:
        advice = "Reshape them, with the rows on the first axis"
    raise error(
        "Images takes paths or encoded bytes, or uint8 rows of shape (height, width) or (height, "
        f"width, 1, 3 or 4), not {array.dtype} rows of shape {array.shape}. {advice}."
    )


def checked_mask(array: Array, error: type[Exception] = ValueError) -> Array:
    """A row of an array of masks, as (height, width)."""
    if array.dtype.kind not in "biu":
        advice = "Convert them with astype(np.int64)"
    elif array.ndim == 2 or array.shape[2:] == (1,):
        return array.reshape(array.shape[:2])
    else:
        advice = "Give each pixel one class id, as with argmax over the channels"
    raise error(
        "masks takes paths or encoded bytes, or integer rows of shape (height, width), not "
        f"{array.dtype} rows of shape {array.shape}. {advice}."
    )


def read(item: str | bytes | None) -> bytes:
    if item is None:
        raise OSError("its value is missing")
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise ValueError(f"it is {type(item).__name__}, among arrays. Make it an array too")
    with open(item, "rb", buffering=0) as file:
        return file.read()


def name_of(row: int, item: Item, noun: str = "image") -> str:
    return item if isinstance(item, str) else f"the {noun} in row {row}"


class Naming:
    """Makes what goes wrong inside the block an OSError or a ValueError that names the item."""

    def __init__(self, row: int, item: Item, noun: str) -> None:
        self._row, self._item, self._noun = row, item, noun

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not isinstance(error, Exception) or isinstance(error, MemoryError):
            return
        if isinstance(error, OSError) and error.errno is not None:
            raise type(error)(error.errno, error.strerror, self._item) from None
        # Pillow's plug-ins raise all sorts on a damaged file.
        kind = ValueError if isinstance(error, ValueError) else OSError
        raise kind(f"cannot load {name_of(self._row, self._item, self._noun)}: {error}") from error


def _column(name: str, items: Any) -> Source:
    if isinstance(items, str | bytes | os.PathLike):
        advice = "For a folder of classes, use Images.from_folder."
        raise TypeError(
            f"Images takes a list of paths or of encoded images as {name}, not a single one. "
            + (advice if name == "items" else "Pass one mask for each image.")
        )
    if isinstance(items, Iterator | Set):  # such as Path.glob's, which differs between machines
        raise TypeError(f"Images needs its {name} in a fixed order: pass sorted(paths), or a list")
    if isinstance(items, np.ndarray) and items.dtype == object:
        items = items.tolist()
    if isinstance(items, list | tuple) and items:
        if isinstance(_plain(items[0]), np.ndarray):
            return Arrays(items)
        if hasattr(items[0], "getbands"):  # stacked, a palette's indices would pass for greys
            raise TypeError(
                f"Images cannot take Pillow images as {name}. Pass their paths, or arrays such as "
                + ('np.asarray(image.convert("RGB")).' if name == "items" else "np.asarray(mask).")
            )
    column = as_column(items)
    if len(column) and not isinstance(first := _plain(column[0]), str | bytes | np.ndarray | None):
        advice = f" Pick one of its fields: {list(first)}." if isinstance(first, dict) else ""
        raise TypeError(
            f"Images takes paths or encoded bytes, or arrays, as {name}, but row 0 is "
            f"{type(first).__name__}.{advice}"
        )
    return column


def _plain(value: Any) -> Any:
    return value.numpy(force=True) if is_tensor(value) else value
