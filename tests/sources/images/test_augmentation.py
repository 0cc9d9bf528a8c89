"""Augmentations do what they say, and depend on the seed and the position alone."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import batchline as bl
import batchline.torch
from batchline.numpy import DataLoader
from tests.helpers import assert_same, check_resume, generator_states
from tests.sources.images.pictures import encode, photo

ITEMS = [encode(photo(seed=seed), "JPEG" if seed % 2 else "PNG") for seed in range(12)]
EVERYTHING = {"crop": "random", "flip": True, "pad": 2, "erase": True, "mean": 0.5, "std": 0.2}


def epoch(images, batch_size=4, seed=0, **options):
    with DataLoader(images, batch_size=batch_size, seed=seed, **options) as loader:
        return np.concatenate(list(loader))


def draws(image, count, size=None, **options):
    """`count` augmentations of one picture, each (height, width, channels)."""
    images = bl.Images([encode(image)] * count, size or image.size[::-1], dtype="uint8", **options)
    return epoch(images, count).transpose(0, 2, 3, 1)


@pytest.mark.parametrize(("flip", "share"), [(False, 0), (True, 0.5), (0.2, 0.2), (1.0, 1)])
def test_flip(flip, share):
    image = photo(6, 8)
    batch = draws(image, 400, flip=flip)
    mirrored = (batch == np.asarray(ImageOps.mirror(image))).all(axis=(1, 2, 3))
    assert (batch[~mirrored] == np.asarray(image)).all()
    assert mirrored.mean() == pytest.approx(share, abs=0.07 if 0 < share < 1 else 0)


def test_pad_and_crop_reaches_every_place_and_no_other():
    padded = np.asarray(ImageOps.expand(photo(6, 8), 2))
    places = {padded[y : y + 6, x : x + 8].tobytes() for y in range(5) for x in range(5)}
    assert {image.tobytes() for image in draws(photo(6, 8), 400, pad=2)} == places


def test_erasing_zeroes_one_rectangle_after_normalising():
    items = [encode(Image.new("RGB", (40, 60), "white"))] * 300
    batch = epoch(bl.Images(items, (60, 40), erase=0.7, erase_scale=(0.1, 0.2), mean=0.5), 100)
    assert np.unique(batch).tolist() == [0, 0.5]
    holes = [hole for hole in (batch == 0).all(axis=1) if hole.any()]
    assert len(holes) / 300 == pytest.approx(0.7, abs=0.08)
    for hole in holes:
        assert hole.sum() == hole.any(axis=0).sum() * hole.any(axis=1).sum()
        assert 0.09 < hole.mean() < 0.22
    assert np.any(holes, axis=0).mean() > 0.99


def test_random_crops_cover_the_ranges_of_scale_and_ratio():
    y, x = np.mgrid[:200, :250].astype(np.uint8)
    ruler = Image.fromarray(np.dstack([y, x, x]))
    batch = draws(ruler, 400, 64, crop="random", scale=(0.1, 0.4), ratio=(0.5, 2)).astype(int)
    first, last = batch[:, 0, 0, :2], batch[:, -1, -1, :2]
    height, width = ((last - first) * 64 / 63).T
    areas, shapes = height * width / (200 * 250), np.log2(width / height)
    np.testing.assert_allclose(np.quantile(areas, [0, 0.5, 1]), [0.1, 0.25, 0.4], atol=0.025)
    np.testing.assert_allclose(np.quantile(shapes, [0, 0.5, 1]), [-1, 0, 1], atol=0.12)
    assert first.min(axis=0).max() <= 2 and (last.max(axis=0) >= (197, 247)).all()


def test_a_seed_gives_the_crops_flips_and_holes_of_version_1():
    y, x = np.mgrid[:200, :250].astype(np.uint8)
    items = [encode(Image.fromarray(np.dstack([y, x, x * 0 + 255])))] * 6
    images = bl.Images(items, 16, crop="random", flip=True, pad=3, erase=True, dtype="uint8")
    batch = epoch(images, 6, seed=7)
    assert batch[:, :2, [4, 11], [4, 11]].reshape(6, 4).tolist() == [
        [89, 0, 148, 0],
        [95, 178, 155, 75],
        [91, 152, 112, 193],
        [63, 0, 40, 0],
        [82, 143, 66, 145],
        [103, 167, 197, 142],
    ]
    assert (batch[:, 2] == 0).sum(axis=(1, 2)).tolist() == [98, 87, 73, 41, 31, 76]


def test_a_crop_that_cannot_fit_falls_back_to_the_middle():
    image = photo(10, 200)
    batch = draws(image, 3, 10, crop="random", scale=(0.9, 1), ratio=(1, 1))
    assert (batch == np.asarray(image)[:, 95:105]).all()


def keyed_noise(image):
    return image ^ bl.rng().integers(0, 8, image.shape, np.uint8)


def global_noise(image):
    return image ^ np.uint8(
        random.randrange(8) + np.random.randint(8) + torch.randint(8, ()).item()
    )


@pytest.mark.parametrize("transform", [None, keyed_noise])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 5},
        {"num_workers": 2, "executor": "threads"},
        {"num_workers": 2, "executor": "processes"},
        {"collate_fn": np.stack},
    ],
    ids=lambda options: str([*options.values()][-1])[:12],
)
def test_the_same_on_any_executor_and_batch_size(options, transform):
    expected = epoch(bl.Images(ITEMS, 16, transform=transform, threads=1, **EVERYTHING))
    images = bl.Images(ITEMS, 16, transform=transform, threads=3, **EVERYTHING)
    assert_same(epoch(images, **options), expected)


@pytest.mark.parametrize("options", [{"batch_size": 5}, {"num_workers": 2}], ids=str)
def test_a_transform_may_use_the_global_generators(options):
    images, before = bl.Images(ITEMS[:1] * 12, 16, transform=global_noise), generator_states()
    expected = epoch(images)
    assert generator_states() == before
    assert len(np.unique(expected, axis=0)) > 4
    assert_same(epoch(images, **options), expected)


def test_two_views_get_different_global_draws():
    images = bl.Images(ITEMS, 16, transform=global_noise)
    ((first, second),) = DataLoader(bl.Table((images, images)), batch_size=12, seed=0)
    assert (first != second).any()


def test_the_same_on_any_number_of_ranks():
    images = bl.Images(ITEMS, 16, **EVERYTHING)
    for rank in range(2):
        assert_same(epoch(images, 2, shard=(rank, 2)), epoch(images)[rank::2].copy())


def test_seeds_epochs_rows_and_columns_all_differ():
    views = [bl.Images(ITEMS[:1] * 4, 16, **EVERYTHING) for _ in range(2)]
    seen = []
    for seed in range(2):
        loader = DataLoader(bl.Table(tuple(views)), batch_size=2, seed=seed)
        seen += [view for _ in range(2) for batch in loader for view in batch]
    assert len(np.unique(np.concatenate(seen), axis=0)) == 32


@pytest.mark.parametrize("front_end", [DataLoader, batchline.torch.DataLoader])
@pytest.mark.parametrize("cache", [False, True])
def test_resume(front_end, cache):
    def loader(**options):
        images = bl.Images(ITEMS, 16, cache=cache, **EVERYTHING)
        return front_end(images, batch_size=5, shuffle=True, seed=3, **options)

    check_resume(loader, lambda: loader(num_workers=2))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_transform_may_work_in_place_or_through_pillow(mode):
    def in_place(image):
        return np.subtract(255, image, out=image)

    def through_pillow(image):
        return ImageOps.invert(Image.fromarray(image.squeeze()))

    expected = 255 - epoch(bl.Images(ITEMS, 16, mode=mode, dtype="uint8"))
    for transform in in_place, through_pillow:
        images = bl.Images(ITEMS, 16, mode=mode, dtype="uint8", transform=transform, cache=True)
        assert_same([epoch(images), epoch(images)], [expected, expected])


def test_a_failing_transform_names_the_image():
    with pytest.raises(ZeroDivisionError, match="transform of the image in row 3"):
        bl.Images(ITEMS, 16, transform=lambda image: 1 / 0)[3]
    for transform in (lambda image: image / 255, lambda image: image[1:], lambda image: None):
        with pytest.raises(ValueError, match=r"must return uint8 of shape \(16, 16, 3\).*row 3"):
            bl.Images(ITEMS, 16, transform=transform)[3]
