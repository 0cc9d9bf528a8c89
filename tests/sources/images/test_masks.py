"""Masks follow their images, and keep their class ids."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import batchline as bl
import batchline.torch
from batchline.numpy import DataLoader
from tests.helpers import assert_same, check_resume
from tests.sources.images.pictures import encode, photo, tiff

IDS = np.random.default_rng(0).choice(np.uint8([1, 2, 7, 255]), (60, 80))
PHOTO = encode(photo())
AUGMENTED = {"crop": "random", "flip": True, "pad": 3}


def mask_of(mask, image=PHOTO, size=(60, 80), **options):
    return bl.Images([image], size, masks=[mask], **{"crop": None, **options})[0][1]


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        *[(encode(Image.fromarray(IDS), kind), IDS) for kind in ("PNG", "TIFF", "BMP", "PPM")],
        (encode(with_palette(IDS), transparency=2), IDS),
        (encode(with_palette(IDS % 4), bits=2), IDS % 4),
        *[(encode(Image.fromarray(IDS).convert(mode)), IDS) for mode in ("LA", "RGB", "RGBA")],
        (encode(Image.fromarray(IDS), "WEBP", lossless=True), IDS),
        (encode(Image.fromarray(IDS > 2)), IDS > 2),
        (encode(Image.fromarray(IDS * np.uint16(200))), IDS * np.uint16(200)),
        (encode(Image.fromarray(IDS * np.int32(-9999)), "TIFF"), IDS * np.int32(-9999)),
        (b"P5 80 60 7\n" + (IDS % 8).tobytes(), IDS % 8),
        (b"P5 80 60 999\n" + IDS.astype(">u2").tobytes(), IDS),
        (tiff(80, 60, 4, bytes([0x1E]) * 2400), np.tile([1, 14], (60, 40))),
        (IDS > 2, IDS > 2),
        (IDS[..., None], IDS),
        (IDS.astype(">i2") - 5, IDS.astype(int) - 5),
        (np.asfortranarray(IDS * np.int64(2**40)), IDS * np.int64(2**40)),
        (torch.from_numpy(IDS), IDS),
    ],
    ids=lambda value: "",
)
def test_ids_are_read_as_stored(mask, ids):
    assert_same(mask_of(mask), ids.astype(np.int64))
    assert_same(mask_of(mask, size=(20, 16)), ids[1::3, 2::5].astype(np.int64))


@given(st.tuples(st.integers(1, 90), st.integers(1, 90)), st.integers(1, 40), st.integers(0, 10))
def test_the_centre_crop_is_pillows_nearest_then_a_crop(stored, side, extra):
    ids, short = np.arange(np.prod(stored), dtype=np.int32).reshape(stored), side + extra
    height, width = (short * length // min(stored) for length in stored)
    top, left = round((height - side) / 2), round((width - side) / 2)
    whole = np.asarray(Image.fromarray(ids).resize((width, height), Image.Resampling.NEAREST))
    actual = mask_of(ids, encode(photo(*stored)), side, crop="center", center_fraction=side / short)
    assert_same(actual, whole[top : top + side, left : left + side].astype(np.int64))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("cache", [False, True])
def test_each_id_lies_where_its_pixel_does(kind, cache):
    y, x = np.mgrid[:200, :250]
    ruler = Image.fromarray(np.dstack([y, x, x * 0 + 255]).astype(np.uint8))
    items = [encode(ruler, kind, quality=100, subsampling=0)] * 40
    options = {**AUGMENTED, "dtype": "uint8", "cache": cache}
    images = bl.Images(items, (24, 32), masks=[y * 1000 + x] * 40, mask_fill=-100, **options)
    loader = DataLoader(images, batch_size=40, seed=0)
    unmasked = DataLoader(bl.Images(items, (24, 32), **options), batch_size=40, seed=0)
    for _ in range(2):
        ((pixels, masks),) = loader
        assert_same([pixels], list(unmasked))
        inside = masks != -100
        assert_same(inside, pixels[:, 2] > 0)
        assert not inside.all()
        assert np.abs(masks // 1000 - pixels[:, 0])[inside].max() <= 3
        assert np.abs(masks % 1000 - pixels[:, 1])[inside].max() <= 3


def test_no_step_invents_an_id():
    options = {**AUGMENTED, "erase": 1.0, "transform": np.invert, "mask_fill": 255}
    images = bl.Images([PHOTO] * 30, 50, masks=[IDS] * 30, **options)
    assert np.unique(images.take(np.arange(30))[1]).tolist() == [1, 2, 7, 255]


def test_a_mask_is_turned_by_its_own_orientation():
    image, upright = encode(photo(), "JPEG", 6), np.rot90(IDS, -1).astype(np.int64)
    assert_same(mask_of(encode(Image.fromarray(IDS), "PNG", 6), image, (80, 60)), upright)
    assert_same(mask_of(upright, image, (80, 60)), upright)
    with pytest.raises(ValueError, match="exif=False"):
        mask_of(IDS, image)
    assert_same(mask_of(IDS, image, exif=False), IDS.astype(np.int64))


@pytest.mark.parametrize("cache", [False, True])
def test_torch_batches_views_and_resume(cache):
    masks = np.stack([IDS + row for row in range(6)])
    images = bl.Images([PHOTO] * 6, 8, masks=masks, mask_fill=-1, cache=cache, **AUGMENTED)

    def loader(**options):
        view = images.select([0, 1, 2, 4, 5])
        return batchline.torch.DataLoader(view, batch_size=2, shuffle=True, seed=0, **options)

    pixels, ids = check_resume(loader, lambda: loader(num_workers=2))[0]
    assert (pixels.shape, ids.shape, ids.dtype) == ((2, 3, 8, 8), (2, 8, 8), torch.int64)
    assert [part.shape for part in images.take([])] == [(0, 3, 8, 8), (0, 8, 8)]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (encode(Image.fromarray(IDS), "JPEG"), "lossy JPEG.*PNG"),
        (encode(Image.fromarray(IDS), "WEBP"), "lossy WEBP"),
        (encode(Image.fromarray(IDS), "TIFF", compression="jpeg"), "lossy TIFF"),
        (PHOTO, "colours"),
        (encode(Image.fromarray(IDS).convert("F"), "TIFF"), "floating-point"),
        (encode(Image.fromarray(IDS[1:])), "59 × 80 pixels, but the image in row 0 has 60 × 80"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_mask_is_named(tmp_path, data, reason):
    (tmp_path / "mask.png").write_bytes(data)
    with pytest.raises(ValueError, match=rf"mask\.png: .*{reason}"):
        mask_of(tmp_path / "mask.png")
    with pytest.raises(ValueError, match=f"the mask in row 0: .*{reason}"):
        mask_of(data)


def test_a_missing_mask_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        mask_of(tmp_path / "gone.png")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"masks": [IDS, IDS]}, "1 images but 2 masks"),
        ({"masks": "masks/"}, "one mask for each image"),
        ({"masks": [IDS / 1]}, "astype"),
        ({"masks": [np.dstack([IDS] * 3)]}, "argmax"),
        ({"masks": [IDS], "pad": 1}, "needs mask_fill"),
        ({"masks": [IDS], "pad": 1, "mask_fill": 0.5}, "mask_fill must be an int"),
        ({"mask_fill": 255}, "needs masks"),
    ],
)
def test_bad_options_are_explained(options, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        bl.Images([PHOTO], 8, **options)
