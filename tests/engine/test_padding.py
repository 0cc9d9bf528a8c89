"""The padding that the report finds in plain arrays is what a plain count gives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.diagnostics.padding import padding_of

FORMS = {
    "attention_mask": lambda x, mask, n: {"input_ids": x, "attention_mask": mask * 1},
    "a tuple with a mask": lambda x, mask, n: (x, mask),
    "padded on the left": lambda x, mask, n: (x[:, ::-1].copy(), mask[:, ::-1].copy()),
    "True for padding": lambda x, mask, n: {"x": x, "padding_mask": ~mask},
    "lengths": lambda x, mask, n: (x, n),
    "time first": lambda x, mask, n: {"x": x.swapaxes(0, 1), "lengths": n},
    "nested, with a loss mask": lambda x, mask, n: [{"x": x, "loss_mask": ~mask, "mask": mask}],
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.booleans())
def test_it_agrees_with_a_count(form, lengths, as_tensors):
    lengths = np.array([*lengths, 13])
    mask = np.arange(13) < lengths[:, None]
    batch = FORMS[form](np.where(mask[..., None], [5.0, 6.0], 0), mask, lengths)
    if as_tensors:
        batch = torch.utils.data.default_convert(batch)
    found = padding_of(batch, expected=False)
    assert (found.real, found.padded) == (sum(lengths), 13 * len(lengths))


RANDOM = np.random.default_rng(0)
NOT_PADDED = {
    "labels that reach the number of channels": (
        RANDOM.random((4, 3, 8, 8)),
        np.array([1, 3, 2, 1]),
    ),
    "one label below the width": (RANDOM.random((2, 3)), np.array([1, 3])),
    "a segmentation mask": {"image": np.ones((4, 8, 8)), "mask": np.tri(8, dtype=bool)[None]},
    "missing values": {"x": np.ones((8, 30)), "mask": RANDOM.random((8, 30)) < 0.7},
    "one-hot labels": (np.ones((3, 3)), np.eye(3, dtype=bool)),
    "type ids": (np.ones((2, 4)), np.array([[0, 0, 1, 1], [0, 1, 1, 1]])),
    "a mask on a device": {"attention_mask": torch.ones(2, 3, dtype=torch.bool, device="meta")},
    "text": ["a", "b"],
    "nothing": {"attention_mask": np.ones((0, 0), int)},
}


@pytest.mark.parametrize("name", NOT_PADDED)
def test_other_arrays_are_not_taken_for_masks(name):
    assert padding_of(NOT_PADDED[name], expected=False) is None


def test_a_batch_that_holds_itself():
    batch = []
    batch.append(batch)
    assert padding_of(batch, expected=True) is None
