"""Bad files are named, and bad options are refused."""

import re
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from batchline import Images, Table
from batchline.numpy import DataLoader
from tests.sources.images.pictures import difference, encode, load, opened, photo, tiff

JPEG, PNG = encode(photo(), "JPEG", quality=95), encode(photo())
PROGRESSIVE = encode(photo(), "JPEG", progressive=True)
CMYK = encode(photo().convert("CMYK"), "JPEG", quality=95)
BAD = {
    "empty": (b"", "empty"),
    "text": (b"<html>404</html>", "no format.*<html>"),
    "half a JPEG": (JPEG[: len(JPEG) // 2], "truncated"),
    "half a JPEG with an end marker": (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "truncated"),
    "half a progressive JPEG": (PROGRESSIVE[: len(PROGRESSIVE) // 2], "truncated"),
    "half a CMYK JPEG": (CMYK[: len(CMYK) // 2], "truncated"),
    "half a CMYK JPEG with an end marker": (CMYK[: len(CMYK) // 2] + b"\xff\xd9", "truncated"),
    "half a PNG": (PNG[: len(PNG) // 2], "truncated"),
    "half a header": (JPEG[:30], "(damaged|Truncated)"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_raises_with_its_path(tmp_path, name):
    (data, reason), path = BAD[name], tmp_path / "bad.jpg"
    path.write_bytes(data)
    with pytest.raises(OSError, match=f"{re.escape(str(path))}: .*{reason}"):
        load(path, 8)
    with pytest.raises(OSError, match=f"row 1: .*{reason}"):
        Images([PNG, data], 8).take([0, 1])


@pytest.mark.parametrize("name", [name for name in BAD if BAD[name][1] == "truncated"])
def test_pillows_switch_for_truncated_files_is_followed(monkeypatch, name):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = BAD[name][0]
    assert difference(load(data, (60, 80)), opened(data).convert("RGB")) == 0
    assert load(data, 4).shape == (4, 4, 3)


def test_missing_files_and_values(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
        load(tmp_path / "gone.jpg", 8)
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        load(tmp_path, 8)
    with pytest.raises(OSError, match="row 1: its value is missing"):
        Images([PNG, None], 8)[1]


def test_the_first_bad_row_is_the_one_reported():
    images = Images([PNG, JPEG[:-200], b"", b""], 8, threads=4)
    for _ in range(20):
        with pytest.raises(OSError, match="row 1"):
            images.take([0, 1, 2, 3])


@pytest.mark.parametrize("num_workers", [0, 2])
def test_bad_files_are_skipped_and_listed(tmp_path, num_workers):
    contents = [JPEG, None, PNG, b"", JPEG[:-200], JPEG, b"text", PNG]
    paths = [tmp_path / f"{row}.jpg" for row in range(8)]
    for path, data in zip(paths, contents, strict=True):
        if data is not None:
            path.write_bytes(data)

    def loader(items, **options):
        table = Table({"image": Images(items, 8, crop="random", flip=True), "row": np.arange(8)})
        return DataLoader(table, batch_size=4, seed=0, **options)

    with (
        loader(paths, on_error="skip", num_workers=num_workers) as skipping,
        pytest.warns(UserWarning, match="1.jpg"),
    ):
        batches = list(skipping)
    assert [batch["row"].tolist() for batch in batches] == [[0, 2], [5, 7]]
    assert [skipped.index for skipped in skipping.errors] == [1, 3, 4, 6]
    assert all(str(paths[skipped.index]) in str(skipped.error) for skipped in skipping.errors)
    whole = np.concatenate(
        [batch["image"] for batch in loader([JPEG, JPEG, PNG, PNG, JPEG, JPEG, PNG, PNG])]
    )
    survivors = np.concatenate([batch["image"] for batch in batches])
    np.testing.assert_array_equal(survivors, whole[[0, 2, 5, 7]])


def test_stray_bytes_that_cost_no_pixels_are_forgiven():
    tables = JPEG.index(b"\xff\xdb")
    for data in JPEG + b"trailer", JPEG[:tables] + b"\0\0" + JPEG[tables:]:
        assert difference(load(data, (60, 80)), opened(JPEG)) < 0.5


def claiming(height, width):
    """A PNG whose header claims this size, and whose few pixels would not fill it."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side):
    with pytest.raises(ValueError, match=r"row 0.*max_pixels"):
        load(claiming(side, side), 8)


@pytest.mark.parametrize(
    "data", [JPEG, encode(photo(), "JPEG", 3), PNG], ids=["JPEG", "EXIF", "PNG"]
)
def test_the_pixel_limit_is_an_option(data):
    assert load(data, 8, max_pixels=4800).shape == (8, 8, 3)
    with pytest.raises(ValueError, match="60 × 80 pixels, more than max_pixels=4,799"):
        load(data, 8, max_pixels=4799)


@pytest.mark.parametrize("data", [JPEG, PNG], ids=["JPEG", "PNG"])
def test_pillows_limit_is_followed_once_it_is_lowered(monkeypatch, data):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)
    with pytest.warns(Image.DecompressionBombWarning):
        load(data, 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    with pytest.raises(ValueError, match=r"row 0.*MAX_IMAGE_PIXELS"):
        load(data, 8)


@pytest.mark.parametrize("limit", [None, 10**9])
def test_pillows_limit_is_followed_once_it_is_lifted(monkeypatch, limit):
    data = encode(Image.new("L", (9000, 9000), 77), "JPEG")
    with pytest.raises(ValueError, match="max_pixels=80,000,000"):
        load(data, 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert np.unique(load(data, 8)).tolist() == [77]
    with pytest.raises(ValueError, match="max_pixels=80,000,000"):
        load(data, 8, max_pixels=80_000_000)


def test_files_without_plain_pixels_are_refused():
    with pytest.raises(ValueError, match="floating-point"):
        load(encode(Image.new("F", (4, 4), 0.5), "TIFF"), 4)
    for bits in 8, 16:
        with pytest.raises(ValueError, match="signed"):
            load(tiff(2, 1, bits, bytes(4), signed=True), 4)
    with pytest.raises(ValueError, match="PostScript"):
        load(encode(photo(), "EPS"), 4)


@given(st.sampled_from([JPEG, PNG, PROGRESSIVE]), st.integers(0, 1200), st.integers(0, 255))
def test_a_changed_byte_gives_an_image_or_a_named_error(data, place, value):
    try:
        image = load(data[:place] + bytes([value]) + data[place + 1 :], 8, max_pixels=10**6)
    except (OSError, ValueError) as error:
        assert "row 0" in str(error)
    else:
        assert image.shape == (8, 8, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (3, 8, 8)},
        {"size": 8.5},
        {"crop": "centre"},
        {"center_fraction": 1.5},
        {"center_fraction": 0.5, "crop": None},
        {"scale": (0.5, 1.0)},
        {"scale": (0.5, 2.0), "crop": "random"},
        {"ratio": 1.0, "crop": "random"},
        {"flip": 2},
        {"erase": "yes"},
        {"erase_scale": (0.5, 0.1)},
        {"pad": -1},
        {"transform": "jitter"},
        {"mean": (0.5, 0.5)},
        {"mean": (0.5, 0.5, 0.5), "mode": "L"},
        {"mean": 0.5, "dtype": np.uint8},
        {"mean": 127.5, "std": 127.5},
        {"std": 0},
        {"dtype": "float64"},
        {"mode": "CMYK"},
        {"background": 0.5},
        {"background": (0, 0, 256)},
        {"cache": "disk"},
        {"threads": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Images([PNG], **{"size": 8, **options})


@pytest.mark.parametrize(
    ("items", "advice"),
    [
        ("photos/", "from_folder"),
        (iter(["a.png"]), "sorted"),
        ({"a.png"}, "sorted"),
        (np.zeros(2, np.uint8), "paths or encoded bytes"),
        (np.zeros((2, 8, 8), np.float32), "astype"),
        (np.zeros((2, 3, 8, 8), np.uint8), "channels last"),
        (np.zeros((2, 192), np.uint8), "Reshape"),
        ([photo()], "Pillow images.*np.asarray"),
        (Table({"bytes": [PNG], "path": ["a.png"]}), "one of its fields"),
    ],
)
def test_bad_items_are_explained(items, advice):
    with pytest.raises(TypeError, match=advice):
        Images(items, 8)
