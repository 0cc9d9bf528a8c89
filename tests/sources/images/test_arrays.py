"""Arrays of pixels as items."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import batchline as bl
from batchline.numpy import DataLoader
from tests.helpers import assert_same, check_resume
from tests.sources.images.pictures import encode, photo

PIXELS = np.stack([photo(12, 16, seed) for seed in range(6)])


def epoch(items, size=(12, 16), **options):
    (batch,) = DataLoader(bl.Images(items, size, **options), batch_size=len(items), seed=0)
    return batch


def test_every_container_gives_the_pixels():
    planar = PIXELS.transpose(0, 3, 1, 2).copy()
    for items in (
        PIXELS,
        np.moveaxis(planar, 1, -1),
        list(PIXELS),
        tuple(PIXELS),
        torch.from_numpy(PIXELS),
        list(torch.from_numpy(PIXELS)),
        bl.Table({"x": PIXELS[::-1]}).select([5, 4, 3, 2, 1, 0])["x"],
    ):
        assert_same(epoch(items, dtype="uint8"), planar)
        assert_same(
            pickle.loads(pickle.dumps(bl.Images(items, (12, 16), dtype="uint8")))[2], planar[2]
        )


@pytest.mark.parametrize("stored", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize(
    "options",
    [
        {"flip": True, "pad": 4, "mean": 0.4, "std": 0.2},
        {"size": 7, "crop": "random", "erase": True, "mode": "L"},
        {"size": 9, "mode": "RGBA", "cache": True},
        {"size": 20, "mode": "RGBA", "background": 200},
    ],
    ids=str,
)
def test_arrays_give_what_their_files_give(stored, options):
    images = [photo(12, 16 + seed, seed).convert(stored) for seed in range(6)]
    if stored == "RGBA":
        images[0].putalpha(images[1].convert("L").resize(images[0].size))
    expected = epoch([encode(image) for image in images], **options)
    assert_same(epoch([np.asarray(image) for image in images], **options), expected)


def test_a_transform_cannot_change_the_users_array():
    items = list(PIXELS.copy())
    epoch(items, transform=lambda pixels: np.invert(pixels, out=pixels))
    assert_same(np.stack(items), PIXELS)


def test_a_later_row_that_is_no_image_is_named():
    images = bl.Images([PIXELS[0], PIXELS[1] / 255, Image.new("P", (4, 4))], 8)
    with pytest.raises(ValueError, match=r"row 1: .*float64.*astype"):
        images[1]
    with pytest.raises(ValueError, match=r"row 2: it is Image, among arrays"):
        images[2]


def test_resume():
    images = bl.Images(PIXELS, (12, 16), flip=True, pad=4)
    check_resume(lambda: DataLoader(images, batch_size=4, shuffle=True, seed=1))
