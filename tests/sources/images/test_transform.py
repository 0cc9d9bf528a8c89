"""A transform takes effect, or the user hears of it."""

import sys
import warnings

import numpy as np
import pytest
import torch

import batchline as bl
from tests.helpers import assert_same
from tests.sources.images.pictures import photo

PIXELS = np.stack([photo(8, 8, seed) for seed in range(4)])


def transformed(transform, rows=range(4), mode="RGB"):
    items = PIXELS if mode == "RGB" else PIXELS[..., :1]
    images = bl.Images(items, 8, dtype="uint8", mode=mode, transform=transform)
    return images.take(np.array(rows)).transpose(0, 2, 3, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("version", ["transforms", "transforms.v2"])
def test_torchvisions_transforms_take_effect(version, mode):
    steps = pytest.importorskip(f"torchvision.{version}")
    invert = steps.RandomInvert(1.0)
    for transform in (
        invert,
        steps.Compose([steps.RandomApply([invert], 1.0)]),
        steps.RandomApply(torch.nn.ModuleList([invert]), 1.0),
        steps.RandomChoice([invert, invert]),
        torch.nn.Sequential(invert),
        steps.Compose([steps.ToPILImage(), invert]),
        steps.Compose([steps.Lambda(lambda array: array.astype(np.uint8)), np.invert]),
    ):
        actual = transformed(transform, mode=mode)
        assert_same(actual, 255 - PIXELS[..., : len(mode)], repr(transform))


def test_a_v2_step_that_is_given_an_array_further_in_warns_once():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    jitter = v2.ColorJitter(0.5)
    for transform in (
        lambda pixels: jitter(pixels),
        lambda pixels: np.invert(v2.Compose([jitter])(pixels)),
        v2.Compose([np.invert, jitter]),
    ):
        with pytest.warns(UserWarning, match="v2.ColorJitter is given a NumPy array") as caught:
            transformed(transform, [0] * 100)
        assert len(caught) == 1 and sys.getprofile() is None


def forgets_its_result(pixels):
    np.invert(pixels)
    return pixels


def test_a_transform_without_effect_warns_once():
    images = bl.Images(PIXELS, 8, transform=forgets_its_result)
    with pytest.warns(UserWarning, match="changed none of its first 64") as caught:
        for _ in range(40):
            images.take(np.arange(4))
    assert len(caught) == 1


def test_a_rare_transform_that_works_in_place_does_not_warn():
    calls = iter(range(200))

    def rare(pixels):
        return np.invert(pixels, out=pixels) if next(calls) == 50 else pixels

    with warnings.catch_warnings(action="error"):
        transformed(rare, [0] * 200)
