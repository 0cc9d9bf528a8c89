"""The pixel kernels, against Pillow and NumPy. These tests also run under the sanitizers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from batchline import pixels
from batchline.kernels import resize_pixels
from batchline.pixels import BICUBIC, BILINEAR, NEAREST, resize, resize_is_exact, write

LAYOUTS = {
    "plain": lambda array: array.copy(),
    "cropped": lambda array: np.pad(array, [(1, 2), (3, 1), (0, 0)])[1:-2, 3:-1],
    "mirrored": lambda array: array[:, ::-1].copy()[:, ::-1],
    "upside down": lambda array: array[::-1].copy()[::-1],
    "channels reversed": lambda array: array[..., ::-1].copy()[..., ::-1],
    "with a spare channel": lambda array: np.pad(array, [(0, 0), (0, 0), (0, 1)])[..., :-1],
    "planar": lambda array: array.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "planar, mirrored": lambda array: LAYOUTS["planar"](array[:, ::-1])[:, ::-1],
    "column-major": np.asfortranarray,
    "read-only": lambda array: np.frombuffer(array.tobytes(), np.uint8).reshape(array.shape),
}
layouts = st.sampled_from(list(LAYOUTS))
sides = st.integers(1, 40) | st.integers(1, 150)
sizes = st.tuples(sides, sides)
channels = st.sampled_from([1, 3])
FILTERS = [NEAREST, BILINEAR, BICUBIC]
filters = st.sampled_from(FILTERS)


def noise(*shape, seed=0):
    """Random bytes, many of them black or white, which makes a cubic filter overshoot."""
    return np.random.default_rng(seed).integers(-128, 384, shape).clip(0, 255).astype(np.uint8)


def by_pillow(picture, size, resample, box=None):
    image = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    return np.atleast_3d(np.asarray(image.resize(size[::-1], resample, box)))


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.flags.c_contiguous and actual.flags.writeable


@st.composite
def spans(draw, length, least=0):
    count = draw(st.integers(least, length))
    return draw(st.integers(0, length - count)), count


@settings(max_examples=600)
@given(sizes, sizes, channels, filters, layouts)
def test_resize_is_pillows(stored, size, channels, resample, layout):
    picture = noise(*stored, channels)
    assert_equal(
        resize(LAYOUTS[layout](picture), size, resample), by_pillow(picture, size, resample)
    )


@settings(max_examples=400)
@given(sizes, sizes, channels, filters, layouts, st.data())
def test_a_window_is_that_part_of_the_whole(stored, size, channels, resample, layout, data):
    picture = noise(*stored, channels)
    (top, height), (left, width) = (data.draw(spans(side)) for side in size)
    expected = by_pillow(picture, size, resample)[top : top + height, left : left + width]
    actual = resize(LAYOUTS[layout](picture), size, resample, (top, left, height, width))
    assert_equal(actual, expected)


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize(
    ("stored", "size"),
    [
        ((375, 500), (224, 224)),
        ((500, 333), (384, 256)),
        ((40, 50), (40, 50)),
        ((40, 50), (40, 33)),
        ((40, 50), (33, 50)),
        *[((rows, 9), size) for rows in (900, 901) for size in ((50, 4), (899, 4), (950, 20))],
        ((30_000, 40), (2, 35)),
        ((40, 30_000), (35, 2)),
        ((2, 3), (3000, 37)),
    ],
)
def test_photographs_and_extreme_shapes(stored, size, resample):
    picture = noise(*stored, 3)
    actual = resize(picture, size, resample)
    assert_equal(actual, by_pillow(picture, size, resample))
    assert not np.shares_memory(actual, picture)


def test_a_broadcast_picture():
    picture = np.broadcast_to(noise(40, 1, 1), (40, 50, 3))
    assert_equal(resize(picture, (9, 70), BICUBIC), by_pillow(picture.copy(), (9, 70), BICUBIC))


@settings(max_examples=400)
@given(sizes, sizes, channels, st.sampled_from([BILINEAR, BICUBIC]), st.booleans(), st.data())
def test_both_instruction_sets_resize_a_box_in_either_order(
    stored, size, channels, resample, vertical_first, data
):
    picture = noise(*stored, channels)
    (top, height), (left, width) = (np.divide(data.draw(spans(4 * n, 1)), 4) for n in stored)
    expected = picture
    for vertical in vertical_first, not vertical_first:
        rows, columns, _ = expected.shape
        if vertical:
            step, box = (size[0], columns), (0, top, columns, top + height)
        else:
            step, box = (rows, size[1]), (left, 0, left + width, rows)
        expected = by_pillow(expected, step, resample, box)
    arguments = picture, (top, left, height, width), size, (0, 0, *size), resample, vertical_first
    for portable in False, True:
        assert_equal(resize_pixels(*arguments, portable=portable), expected)


def test_the_probe_accepts_this_pillow():
    assert resize_is_exact()


@pytest.mark.parametrize("version", [(11, 0), (12, 2), (13, 0)])
def test_the_probe_notices_another_order_of_passes(monkeypatch, version):
    def orders():
        return [pixels._vertical_first(*stored, 5, 5) for stored in ((50, 9), (999, 9))]

    installed = orders()
    monkeypatch.setattr(pixels, "_pillow_version", lambda: version)
    assert resize_is_exact.__wrapped__() == (orders() == installed)


@pytest.mark.parametrize(
    "wrong",
    [
        {"pixels": np.zeros((4, 5), np.uint8)},
        {"pixels": np.zeros((4, 5, 3), np.int8)},
        {"pixels": np.zeros((4, 5, 4), np.uint8)},
        {"pixels": np.zeros((0, 5, 3), np.uint8)},
        {"size": (0, 3)},
        {"size": (3, -1)},
        {"size": (3, 2**40)},
        {"resample": 1},
        {"window": (-1, 0, 2, 2)},
        {"window": (0, 2, 2, 2)},
        {"window": (0, 0, -1, 2)},
        {"window": (2**63 - 1, 0, 2**63 - 1, 2)},
    ],
)
def test_resize_refuses_what_does_not_fit(wrong):
    with pytest.raises(ValueError, match="must"):
        resize(**{"pixels": noise(4, 5, 3), "size": (3, 3), "resample": BILINEAR, **wrong})


@pytest.mark.parametrize("box", [(-1, 0, 2, 2), (0, 4, 2, 2), (0, 0, 0, 2), (np.nan, 0, 2, 2)])
def test_a_box_outside_the_picture_is_refused(box):
    with pytest.raises(ValueError, match="box must"):
        resize_pixels(noise(4, 5, 3), box, (2, 2), (0, 0, 2, 2), BILINEAR, False)


def looked_up(pictures, table):
    planes = np.asarray(pictures).transpose(0, 3, 1, 2)
    return table[np.arange(len(table))[:, None, None], planes]


@settings(max_examples=400)
@given(
    st.tuples(st.integers(0, 70), st.integers(0, 140)),
    st.sampled_from([(1, 1), (1, 3), (2, 2), (3, 3), (4, 4)]),
    st.sampled_from(["same", "u1", "i1", "f2", "f4", ">i4", "f8", "c8"]),
    st.lists(layouts, min_size=1, max_size=4),
)
def test_write_looks_up_each_byte(size, channels, dtype, layouts):
    pictures = noise(len(layouts), *size, channels[0])
    if dtype == "same":
        table = np.tile(np.arange(256, dtype=np.uint8), (channels[1], 1))
    else:
        table = np.random.default_rng(1).uniform(0, 127, (channels[1], 256)).astype(dtype)
    expected = looked_up(pictures, table)
    views = [LAYOUTS[name](picture) for name, picture in zip(layouts, pictures, strict=True)]
    assert_equal(write(views, table), expected)
    assert_equal(write(pictures[::-1, :, ::-1], table), expected[::-1, ..., ::-1])

    batch = np.full((len(views) + 2, *expected.shape[1:]), 7, table.dtype)
    middle = batch[1:-1]
    assert write(views, table, middle) is middle
    assert_equal(middle, expected)
    assert (batch[[0, -1]] == 7).all()


def test_a_table_that_changes_only_its_last_level():
    table = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
    table[2, 255] = 0
    assert_equal(write(noise(2, 9, 9, 3), table), looked_up(noise(2, 9, 9, 3), table))


def test_an_empty_array_of_pictures():
    assert write(noise(0, 4, 5, 1), np.zeros((3, 256))).shape == (0, 3, 4, 5)


@pytest.mark.parametrize(
    "wrong",
    [
        {"pictures": []},
        {"pictures": noise(4, 5, 3)},
        {"pictures": [noise(4, 5)]},
        {"pictures": [noise(4, 5, 2)]},
        {"pictures": [noise(4, 5, 3).astype(np.int16)]},
        *[{"pictures": [noise(4, 5, 3), noise(*shape)]} for shape in ((5, 4, 3), (4, 5, 1))],
        {"table": np.zeros((1, 256))},
        {"table": np.zeros((3, 255))},
        {"table": np.zeros((256, 3)).T},
        {"table": np.zeros((3, 256), object)},
        {"table": np.zeros((3, 256), np.complex128)},
        {"out": np.zeros((3, 4, 5))},
        {"out": np.zeros((1, 3, 5, 4))},
        {"out": np.zeros((1, 3, 4, 5), np.int64)},
        {"out": np.zeros((1, 3, 4, 5), np.dtype(float).newbyteorder())},
        {"out": np.zeros((1, 3, 4, 5))[:, ::-1]},
        {"out": np.frombuffer(bytes(480)).reshape(1, 3, 4, 5)},
    ],
)
def test_write_refuses_what_does_not_fit(wrong):
    with pytest.raises(ValueError, match="must"):
        write(**{"pictures": [noise(4, 5, 3)], "table": np.zeros((3, 256)), **wrong})
