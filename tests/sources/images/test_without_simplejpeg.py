"""Where simplejpeg is not installed, Pillow gives the same pixels."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline.sources.images.decoding import quick_decoder
from tests.sources.images.pictures import encode, load, photo


@contextmanager
def no_simplejpeg():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "simplejpeg", None)
        quick_decoder.cache_clear()
        try:
            assert quick_decoder() is None
            yield
        finally:
            quick_decoder.cache_clear()


@given(
    stored_size=st.tuples(st.integers(8, 200), st.integers(8, 200)),
    size=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    stored=st.sampled_from(["RGB", "L", "CMYK"]),
    mode=st.sampled_from(["RGB", "L", "RGBA"]),
    orientation=st.sampled_from([None, 3, 6]),
    subsampling=st.integers(0, 2),
)
def test_the_pixels_are_the_same(stored_size, size, stored, mode, orientation, subsampling):
    if stored == "CMYK":
        subsampling = 0  # simplejpeg leaves Pillow's other kinds to Pillow, at their full size
    data = encode(photo(*stored_size).convert(stored), "JPEG", orientation, subsampling=subsampling)
    expected = load(data, size, mode=mode)
    with no_simplejpeg():
        np.testing.assert_array_equal(load(data, size, mode=mode), expected)


def test_a_truncated_file_is_refused():
    data = encode(photo(200, 200), "JPEG")
    with no_simplejpeg(), pytest.raises(OSError, match="truncated"):
        load(data[: len(data) // 2], 16)
