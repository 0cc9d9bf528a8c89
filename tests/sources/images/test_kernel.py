"""The native pass that writes an image into its batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline.kernels import write_image

shifts = st.integers(-12, 12) | st.sampled_from([-(2**63), 2**63 - 1])
shapes = st.tuples(st.integers(0, 100), st.integers(0, 150), st.sampled_from([1, 3, 4]))


@given(shapes, st.booleans(), shifts, shifts, st.sampled_from([np.float32, np.uint8]))
def test_it_agrees_with_numpy_and_writes_nothing_else(shape, flip, down, right, dtype):
    height, width, channels = shape
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, shape, np.uint8)
    mean, std = generator.uniform(0.1, 1, (2, channels)).astype(np.float32)
    batch = np.full((3, channels, height, width), 7, dtype)
    write_image(pixels, batch[1], mean, std, flip, down, right)

    padded = np.pad(pixels[:, ::-1] if flip else pixels, [(150, 150), (150, 150), (0, 0)])
    top, left = (150 - max(min(shift, 150), -150) for shift in (down, right))
    expected = padded[top : top + height, left : left + width].astype(dtype)
    if dtype is np.float32:
        expected = (expected / 255 - mean) / std
    np.testing.assert_array_equal(batch[1], expected.transpose(2, 0, 1), strict=True)
    assert (batch[::2] == 7).all()


@pytest.mark.parametrize(
    "wrong",
    [
        {"pixels": np.zeros((4, 5), np.uint8)},
        {"pixels": np.zeros((4, 5, 3), np.int16)},
        {"pixels": np.zeros((4, 10, 3), np.uint8)[:, ::2]},
        {"pixels": np.zeros((4, 5, 2), np.uint8), "out": np.zeros((2, 4, 5), np.uint8)},
        {"out": np.zeros((3, 5, 4), np.float32)},
        {"out": np.zeros((1, 4, 5), np.float32)},
        {"out": np.zeros((3, 4, 5), np.float16)},
        {"out": np.zeros((3, 4, 5), np.dtype("f4").newbyteorder())},
        {"out": np.zeros((3, 4, 5), np.float32)[::-1]},
        {"out": np.frombuffer(bytes(60), np.uint8).reshape(3, 4, 5)},
        {"mean": np.zeros(2, np.float32)},
        {"std": np.ones(3)},
    ],
)
def test_arrays_that_do_not_fit_are_refused(wrong):
    arrays = {
        "pixels": np.zeros((4, 5, 3), np.uint8),
        "out": np.zeros((3, 4, 5), np.float32),
        "mean": np.zeros(3, np.float32),
        "std": np.ones(3, np.float32),
    }
    with pytest.raises(ValueError, match="must"):
        write_image(*{**arrays, **wrong}.values(), False, 0, 0)
