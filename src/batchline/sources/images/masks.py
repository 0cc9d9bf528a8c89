"""From a mask's file to its class ids, which no conversion may change."""

from typing import TYPE_CHECKING

import numpy as np

from batchline.kernels import Array
from batchline.sources.images.decoding import Decoder, raw_layout, turned
from batchline.sources.images.geometry import Size

if TYPE_CHECKING:
    from PIL.Image import Image


def decode_mask(decoder: Decoder, data: bytes) -> Array:
    """The upright (height, width) array of a file's greys, or of its palette's indices."""
    image = decoder.header(data)
    if _is_lossy(image, data):
        raise ValueError(
            f"it is a lossy {image.format} file, which blurs class ids into ones that do not "
            "exist. Save the masks as PNG, or pass them as arrays"
        )
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers. Save the class ids as integers")
    largest = _largest_stored(image)
    image.load()
    ids = np.asarray(turned(image, decoder.orientation(image)))
    if ids.dtype == bool:
        return ids.astype(np.uint8)  # Pillow's True is a byte of 255
    if ids.ndim == 3:
        greys = 1 if image.mode in ("LA", "PA") else 3
        if (ids[..., :greys] != ids[..., :1]).any():
            raise ValueError(
                f"it holds colours ({image.mode}), and a mask needs one class id for each pixel. "
                "Map the colours to ids, and save those as a grey or palette PNG"
            )
        ids = ids[..., 0].copy()
    if largest:
        white = 65535 if image.mode == "I" else 255
        ids = np.rint(ids * (largest / white)).astype(ids.dtype)
    return ids


def check_fit(ids: Array, size: Size, image_name: str) -> None:
    if ids.shape == size:
        return
    advice = "Check that the masks are in the images' order, and have their sizes"
    if ids.shape == size[::-1]:
        advice = "If the masks ignore the images' EXIF orientation, pass exif=False"
    raise ValueError(
        f"it has {ids.shape[0]:,} × {ids.shape[1]:,} pixels, but {image_name} has "
        f"{size[0]:,} × {size[1]:,}. {advice}"
    )


def _is_lossy(image: "Image", data: bytes) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in data
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in str(image.info.get("compression"))


def _largest_stored(image: "Image") -> int | None:
    """The stored value that Pillow stretches to white, if it stretches this file's values."""
    if image.format == "PPM" and image.mode != "1":
        codec, _, _, arguments = image.tile[0]  # type: ignore[attr-defined]
        return None if codec == "raw" else int(arguments[-1])
    return {"L;2": 3, "L;4": 15}.get(raw_layout(image)[:3])
