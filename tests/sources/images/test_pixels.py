"""Every kind of file comes out as the picture that it holds."""

import json

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from batchline import Images
from tests.sources.images.pictures import bilinear, difference, encode, load, opened, photo, tiff

KINDS = [
    *[("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")],
    *[("JPEG", mode, {"progressive": True}) for mode in ("RGB", "L", "CMYK")],
    ("JPEG", "RGB", {"subsampling": 0}),
    ("JPEG", "RGB", {"subsampling": 1}),
    ("JPEG", "RGB", {"keep_rgb": True}),
    *[("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
    *[("TIFF", mode, {}) for mode in ("1", "RGB", "CMYK")],
    *[(kind, "RGB", {}) for kind in ("BMP", "GIF", "PPM", "WEBP")],
]


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize(("kind", "stored", "options"), KINDS)
def test_formats_match_pillow(kind, stored, options, mode):
    data = encode(photo().convert(stored), kind, **options)
    expected = opened(data).convert(mode)
    assert difference(load(data, (60, 80), mode=mode), expected) < 0.5
    assert difference(load(data, (13, 17), mode=mode), bilinear(expected, (13, 17))) < 3


def test_cmyk_is_not_inverted():
    assert difference(load(encode(photo().convert("CMYK"), "JPEG"), (60, 80)), photo()) < 3


def test_the_format_comes_from_the_content(tmp_path):
    (tmp_path / "really-png.jpg").write_bytes(encode(photo()))
    (tmp_path / "really-jpeg.png").write_bytes(encode(photo(), "JPEG", quality=100, subsampling=0))
    assert difference(load(tmp_path / "really-png.jpg", (60, 80)), photo()) == 0
    assert difference(load(tmp_path / "really-jpeg.png", (60, 80)), photo()) < 1


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    grey = np.asarray(photo().convert("L"))
    data = encode(Image.fromarray(grey.astype(np.uint16) * 257), kind)
    assert difference(load(data, (60, 80)), grey) == 0


@pytest.mark.parametrize(
    "data",
    [
        tiff(4, 1, 12, bytes.fromhex("000 333 CCC FFF".replace(" ", ""))),
        tiff(4, 1, 16, bytes.fromhex("FFFF CCCC 3333 0000"), white_is_zero=True),
        tiff(4, 1, 8, bytes.fromhex("FF CC 33 00"), white_is_zero=True),
        tiff(4, 1, 4, bytes.fromhex("03 CF")),
        b"P5 4 1 1000\n" + np.array([0, 200, 800, 1000], ">u2").tobytes(),
    ],
    ids=["12 bits", "16 bits, inverted", "8 bits, inverted", "4 bits", "PGM up to 1000"],
)
def test_greys_run_from_the_files_own_black_to_its_own_white(data):
    assert load(data, (1, 4), mode="L").ravel().tolist() == [0, 51, 204, 255]


def test_one_bit_images_are_antialiased():
    stripes = Image.fromarray(np.tile([True, False], (64, 32)))
    assert abs(load(encode(stripes), 8, mode="L").astype(int) - 128).max() < 8


def test_alpha_is_dropped_kept_or_filled():
    data = encode(Image.new("RGBA", (4, 4), (200, 100, 0, 51)))
    assert load(data, 4)[0, 0].tolist() == [200, 100, 0]
    assert load(data, 4, mode="RGBA")[0, 0].tolist() == [200, 100, 0, 51]
    assert load(data, 4, background=255)[0, 0].tolist() == [244, 224, 204]
    assert load(data, 4, background=(0, 0, 100))[0, 0].tolist() == [40, 20, 80]


def test_invisible_colours_do_not_bleed_when_alpha_is_kept():
    pixels = np.tile(np.array([[255, 0, 0, 255], [0, 255, 0, 0]], np.uint8), (16, 8, 1))
    assert load(encode(Image.fromarray(pixels)), 4, mode="RGBA")[..., 1].max() == 0


def test_an_animation_gives_its_first_frame():
    data = encode(photo(), "PNG", save_all=True, append_images=[photo(seed=1)])
    assert difference(load(data, (60, 80)), photo()) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_unless_turned_off(kind, orientation):
    data = encode(photo(), kind, orientation)
    upright = ImageOps.exif_transpose(opened(data))
    assert difference(load(data, upright.size[::-1]), upright) < 0.5
    assert difference(load(data, (60, 80), exif=False), opened(data)) < 0.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_once(orientation):
    upright = ImageOps.exif_transpose(opened(encode(photo(), "PNG", orientation)))
    assert difference(load(encode(photo(), "TIFF", orientation), upright.size[::-1]), upright) == 0


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decoding_does_not_shift_a_turned_picture(orientation, mode):
    data = encode(photo(161, 201), "JPEG", orientation, quality=95, subsampling=0)
    upright = ImageOps.exif_transpose(opened(data)).convert(mode)
    assert difference(load(data, (12, 12), mode=mode), bilinear(upright, (12, 12))) < 1.5


def test_broken_metadata_leaves_the_picture_as_stored():
    data = encode(photo(), "JPEG", exif=b"Exif\0\0not a TIFF header")
    assert difference(load(data, (60, 80)), opened(data)) < 0.5


@pytest.mark.parametrize(("side", "decoded"), [(224, 400), (100, 200), (50, 100), (20, 50)])
def test_jpegs_are_decoded_at_a_reduced_size(monkeypatch, side, decoded):
    decode, results = simplejpeg.decode_jpeg, []

    def spy(*arguments, **options):
        results.append(decode(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    load(encode(photo(400, 400), "JPEG"), side)
    assert [result.shape for result in results] == [(decoded, decoded, 3)]


sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(sizes, sizes)
def test_any_size_stretches_as_in_pillow(stored, size):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*stored, 3), np.uint8))
    assert difference(load(encode(noise), size), bilinear(noise, size)) == 0
    noise.putalpha(noise.getchannel(0))
    assert difference(load(encode(noise), size, mode="RGBA"), bilinear(noise, size)) == 0


@given(sizes, st.integers(1, 40), st.integers(0, 10))
def test_the_centre_crop_is_resize_then_crop(stored, side, extra):
    image, short = photo(*stored), side + extra
    height, width = (short * length // min(stored) for length in stored)
    top, left = round((height - side) / 2), round((width - side) / 2)
    expected = bilinear(image, (height, width)).crop((left, top, left + side, top + side))
    actual = load(encode(image), side, crop="center", center_fraction=side / short)
    assert difference(actual, expected) == 0


def test_the_centre_crop_keeps_the_shape_of_size():
    expected = bilinear(photo(), (30, 10), box=(30, 0, 50, 60))
    assert difference(load(encode(photo()), (30, 10), crop="center"), expected) < 0.5


@given(sizes, sizes, st.sampled_from(["center", "random", None]), st.integers(1, 8))
def test_a_plain_picture_stays_plain_at_any_size(stored, size, crop, orientation):
    data = encode(Image.new("L", (stored[0] * 5, stored[1] * 3), 128), "JPEG", orientation)
    assert np.unique(load(data, size, crop=crop)).tolist() == [128]


def test_values_are_scaled_then_normalised():
    items, pixels = [encode(photo())], np.asarray(photo(), np.float32).transpose(2, 0, 1)
    mean, std = np.float32([0.4, 0.5, 0.6]), np.float32([0.1, 0.2, 0.3])
    np.testing.assert_array_equal(Images(items, (60, 80))[0], pixels / 255, strict=True)
    expected = (pixels / 255 - mean[:, None, None]) / std[:, None, None]
    normalised = Images(items, (60, 80), mean=mean, std=std)[0]
    np.testing.assert_array_equal(normalised, expected, strict=True)


@pytest.mark.parametrize("shape", ["Landscape", "Portrait"])
def test_the_exif_suite(shared, shape):
    paths = [shared("data/exif_orientation") / f"{shape}_{tag}.jpg" for tag in range(9)]
    batch = Images(paths, (150, 200), crop=None, dtype="uint8").take(np.arange(9))
    for path, image in zip(paths, batch, strict=True):
        expected = bilinear(ImageOps.exif_transpose(Image.open(path)), (150, 200))
        assert difference(image.transpose(1, 2, 0), expected) <= 3, path
        assert difference(image, batch[1]) < 4, path


def test_the_png_suite(shared):
    folder, checked = shared("data/pngsuite"), 0
    for path in sorted((folder / "png").glob("[!x]*.png")):
        answers = folder / "json" / f"{path.stem}_to8.json"
        answers = answers if answers.exists() else answers.with_name(f"{path.stem}.json")
        size = Image.open(path).size[::-1]
        expected = np.reshape(json.loads(answers.read_text()), (*size, 4))
        if expected.max() > 255:
            expected >>= 8
        rounding = 1 if path.stem.endswith("16") else 0  # 16 bits may be rounded or cut to 8
        for mode in "RGB", "RGBA":
            error = np.abs(load(path, size, mode=mode) - expected[..., : len(mode)]).max()
            assert error <= rounding, path.name
        checked += 1
    assert checked == 161


@pytest.mark.parametrize("side", [224, 100, 32])
def test_every_photograph_is_within_3_of_pillow(shared, side):
    for path in sorted(shared("data/flower_photos").glob("*/*.jpg")):
        expected = bilinear(Image.open(path), (side, side))
        assert difference(load(path, side), expected) <= 3, path
