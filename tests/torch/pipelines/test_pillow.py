"""Datasets that use Pillow alone, and files of every kind."""

import io
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torch.utils import data as stock

from batchline.torch import DataLoader
from batchline.torch.vectorize.libraries._decoding import _top_of_jpeg, decode
from batchline.torch.vectorize.libraries._geometry import resized, whole
from tests.torch.pipelines.checks import as_torch, assert_batched
from tests.torch.vectorize.checks import dataset

NOISE = np.random.default_rng(0).integers(0, 256, (20, 40, 50, 3), np.uint8)


def reading(body, **attributes):
    data = dataset(body, **attributes)
    type(data).__getitem__.__globals__.update(Image=Image, os=os)
    return data


@pytest.fixture
def paths(tmp_path):
    for number, pixels in enumerate(NOISE):
        image = Image.fromarray(pixels[number:, : 50 - number // 2])
        image.save(tmp_path / f"{number}.jpg", subsampling=number % 3, progressive=number % 2)
        image.quantize(5).save(tmp_path / f"{number}.png")
    return [tmp_path / f"{number}.jpg" for number in range(20)]


@pytest.mark.parametrize(
    "result",
    [
        "np.array(image.resize((9, 7)))",
        "np.array(image.convert('L').resize((9, 7), Image.BILINEAR))",
        "np.array(image.resize((9, 7), resample=Image.Resampling.NEAREST).convert('L'))[None]",
        "np.array(image.crop((-2, 3, 11, 30)).transpose(Image.FLIP_LEFT_RIGHT)) / 255.0",
        *(f"np.array(image.crop((0, 0, 5, 8)).transpose({way}))" for way in range(1, 6)),
        "torch.from_numpy(np.array(image.resize((9, 7)))).permute(2, 0, 1).float() / 127.5 - 1",
        "np.asarray(image.resize((90, 70)), dtype=np.float32).transpose(2, 0, 1) / 255",
        "torch.tensor(np.array(image.resize((9, 7)).convert('L'))).unsqueeze(0) > 100",
        "(np.array(image.resize((9, 7))) / 255 - self.mean).reshape(-1)",
        "np.array(image.resize((9, 7)))[1:, ::2, 0]",
    ],
)
def test_pillow_and_numpy(paths, result):
    body = f"image = Image.open(self.paths[i]).convert('RGB')\nreturn {result}"
    assert_batched(
        as_torch(reading(body, paths=paths, mean=np.array([0.1, 0.2, 0.3])), batch_size=7)
    )


@pytest.mark.parametrize(
    "path",
    [
        "os.path.join(self.root, self.frame.iloc[i, 0])",
        "self.root / self.frame['name'][i]",
        "f'{self.root}/{self.frame.number[i]}.jpg'",
        "f'{self.root}/{i:d}.png'",
    ],
)
def test_ways_to_make_a_path(paths, path):
    frame = pd.DataFrame({"name": [path.name for path in paths], "number": range(20)})
    body = f"return np.array(Image.open({path}).resize((6, 6)))"
    assert "decoding images" in as_torch(reading(body, root=paths[0].parent, frame=frame)).program


@pytest.mark.parametrize("convert", ["", ".convert('RGB')"])
@pytest.mark.parametrize("tolerant", [False, True])
@pytest.mark.parametrize("odd", ["cut", "junk", "empty", "missing", "L", "CMYK", "RGBA", "I;16"])
def test_an_odd_file_gives_what_pillow_gives(paths, odd, convert, tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    data = paths[13].read_bytes()
    if odd == "missing":
        paths[13].unlink()
    elif odd.islower():
        junk = data[:-200] + bytes(range(198)) + data[-2:]
        paths[13].write_bytes({"cut": data[:-100], "junk": junk, "empty": b""}[odd])
    else:
        image = Image.fromarray(NOISE[0, ..., 0]).convert(odd)
        image.save(paths[13], "JPEG" if odd in ("L", "CMYK") else "PNG")
    body = f"return np.array(Image.open(self.paths[i]){convert}.resize((6, 6)))"
    as_torch(reading(body, paths=paths), shuffle=False, epochs=1, fails=None)


@given(
    *(st.integers(1, 40), st.integers(1, 50), st.sampled_from(["L", "RGB"])),
    st.sampled_from(["L", "RGB"]),
    st.fixed_dictionaries(
        {
            "quality": st.integers(1, 100),
            "subsampling": st.integers(0, 2),
            "progressive": st.booleans(),
        }
    ),
)
def test_jpegs_decode_as_in_pillow(tmp_path_factory, height, width, stored, wanted, options):
    path = tmp_path_factory.getbasetemp() / "generated.jpg"
    Image.fromarray(NOISE[0, :height, :width]).convert(stored).save(path, **options)
    expected = Image.open(io.BytesIO(path.read_bytes())).convert(wanted)
    assert whole(decode(path, wanted, True)).tobytes() == expected.tobytes()


@pytest.mark.filterwarnings("ignore")
def test_real_files_decode_as_in_pillow(shared):
    for folder, pattern in [("pngsuite", "**/*.png"), ("exif_orientation", "*_[16].jpg")]:
        for path in shared(f"data/{folder}").glob(pattern):
            assert (
                whole(decode(path, "RGB", True)).tobytes()
                == Image.open(path).convert("RGB").tobytes()
            )


@pytest.mark.parametrize(
    "options", ["", ", Image.BILINEAR", ", Image.LANCZOS", ", box=(1, 1, 99, 99)"]
)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_an_image_that_an_opaque_step_needs_keeps_its_info(tmp_path, options, mode):
    Image.fromarray(NOISE[0]).resize((150, 120)).save(tmp_path / "x.jpg", comment="hello")
    body = f"""
        image = Image.open(self.paths[i]).convert('{mode}').resize((31, 17){options})
        image.putpixel((0, 0), np.random.randint(9))
        return np.array(image), image.info['comment']
    """
    assert "a quicker resize" in as_torch(reading(body, paths=[tmp_path / "x.jpg"] * 20)).program


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "steps",
    [
        "Image.open(self.paths[i]).convert('RGB')",
        "Image.open(self.paths[i]).convert('L').resize((8, 9))",
        "Image.open(self.paths[i]).resize((8, 9), Image.BILINEAR).resize((30, 9)).convert('L')",
        "Image.open(self.paths[i]).convert('RGB').resize((8, 9), Image.NEAREST)",
    ],
)
def test_an_opaque_step_gets_the_very_image_that_pillow_gives(paths, steps):
    paths[3] = paths[3].with_suffix(".png")
    Image.fromarray(NOISE[0, ..., 0]).save(paths[13])
    seen = []

    def look(image):
        seen.append((type(image), vars(image) | {"_im": None}, image.tobytes()))

    data = reading(f"self.look({steps})\nreturn i", paths=paths, look=look)
    assert "a quicker" in as_torch(data).program
    assert seen[:60] == seen[60:]


def test_an_image_that_only_another_branch_reads_is_still_whole(paths):
    body = """
        stored = Image.open(self.paths[i])
        image = stored.convert('RGB')
        self.count += 1
        if self.is_odd:
            stored.thumbnail((4, 4))  # which decodes in another way, if it has yet to
            return stored.tobytes() + stored.format.encode()
        self.is_odd = i == 13
        return image.resize((3, 3)).tobytes()
    """
    ours, theirs = (reading(body, paths=paths, count=0, is_odd=False) for _ in range(2))
    assert list(DataLoader(ours, 4)) == list(stock.DataLoader(theirs, 4))


@given(
    st.integers(1, 100),
    st.sampled_from(["L", "RGB"]),
    st.fixed_dictionaries(
        {
            "subsampling": st.integers(0, 2),
            "progressive": st.booleans(),
            "restart_marker_rows": st.sampled_from([0, 0, 0, 1]),
        }
    ),
    st.none() | st.tuples(st.floats(0, 0.999), st.binary(max_size=3), st.integers(0, 3000)),
)
@settings(max_examples=600)
@pytest.mark.filterwarnings("ignore")
def test_the_top_of_a_jpeg_is_pillows_even_if_it_is_damaged(
    tmp_path_factory, rows, mode, options, damage
):
    tall = NOISE[:3, :, :21].reshape(120, 21, 3)
    Image.fromarray(tall).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    data = bytearray(file.getvalue())
    if damage:
        share, junk, length = damage
        start = 300 + int(share * (len(data) - 300))
        data[start : start + length] = junk.replace(b"\0", b"\xff")
    (path := tmp_path_factory.getbasetemp() / "tall.jpg").write_bytes(data)
    try:
        expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))[:rows]
    except (OSError, SyntaxError) as error:
        with pytest.raises(type(error)):
            decode(path, "RGB", True).compute((0, 0, rows, 21))
    else:
        assert np.array_equal(decode(path, "RGB", True).compute((0, 0, rows, 21)), expected)


@given(st.integers(1, 200), st.floats(0, 1), st.sampled_from([0, 2, 3]))
def test_the_top_of_a_resized_jpeg(tmp_path_factory, height, share, resample):
    path, rows = tmp_path_factory.getbasetemp() / "tall.jpg", max(1, int(share * height))
    Image.fromarray(NOISE[:3].reshape(120, 50, 3)).save(path)
    expected = np.asarray(Image.open(path).resize((30, height), resample))[:rows]
    found = resized(decode(path, "RGB", True), height, 30, resample).compute((0, 0, rows, 30))
    assert np.array_equal(found, expected)


def test_only_the_top_of_a_plain_jpeg_is_decoded(paths):
    pytest.importorskip("simplejpeg")
    with Image.open(paths[0]) as image:
        assert _top_of_jpeg(image, paths[0].read_bytes(), "RGB", 10) is not None


BLOCKS = [
    "with Image.open(self.paths[i]) as image:",
    "with open(self.paths[i], 'rb') as file, Image.open(file) as image:",
    "with open(self.paths[i], mode='rb') as file:\n    image = Image.open(file)",
]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("inside", ["convert('RGB')", "resize((9, 9))"])
def test_a_file_that_is_opened_in_a_block(paths, block, inside):
    body = f"{block}\n    image = image.{inside}\nreturn np.array(image.resize((5, 6)))"
    assert_batched(as_torch(reading(body, paths=paths)))
    paths[13].unlink()
    as_torch(reading(body, paths=paths), shuffle=False, fails=True)


@pytest.mark.parametrize("block", BLOCKS)
def test_an_image_whose_file_has_been_closed_is_not_read(paths, block):
    body = f"{block}\n    pass\nreturn np.array(image.resize((5, 6)))"
    as_torch(reading(body, paths=paths), fails=True)


@pytest.mark.parametrize("inside", ["return i", "return file.read(3)", "return file.name"])
def test_other_uses_of_an_open_file_are_opaque(paths, inside):
    paths[13].unlink()
    body = f"with open(self.paths[i], 'rb') as file:\n    {inside}"
    as_torch(reading(body, paths=[*map(str, paths)]), shuffle=False, fails=True)


def test_a_cut_file_of_a_format_that_seeks_from_its_end(paths, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.fromarray(NOISE[0, ..., 0]).save(file := io.BytesIO(), "PCX")
    paths[13].write_bytes(file.getvalue()[:500])
    body = "return np.array(Image.open(self.paths[i]).convert('RGB').resize((6, 6)))"
    as_torch(reading(body, paths=paths), shuffle=False, fails=None)


def test_a_slice_that_cuts_only_later_images(paths):
    body = "x = np.array(Image.open(self.paths[19 - i]))[:30]\n"
    body += "return np.array(Image.fromarray(x).resize((5, 5)))"
    as_torch(reading(body, paths=np.array([*map(str, paths)])), shuffle=False)


def test_a_damaged_file_raises_though_its_image_goes_unused(paths):
    paths[13].write_bytes(paths[13].read_bytes()[:-100])
    body = "Image.open(self.paths[i]).convert('L')\n"
    as_torch(reading(body + "return i", paths=paths), shuffle=False, fails=True)
    body += "return np.array(Image.open(self.paths[i // 2]).resize((5, 5)))"
    as_torch(reading(body, paths=paths), shuffle=False, fails=True)
