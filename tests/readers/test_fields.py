import numpy as np
import pytest

from batchline import Padded
from batchline.readers import batch, feed
from tests.helpers import assert_same

FIELDS = {"image": ("float32", [2, 2]), "label": ("int64", [1])}


def fed(samples, fields=FIELDS, batch_size=2):
    return list(feed(batch(lambda: samples, batch_size), fields)())


@pytest.mark.parametrize("batch_axis", [[], [-1], [None]])
def test_fields_are_cast_and_reshaped(batch_axis):
    fields = {name: (dtype, [*batch_axis, *shape]) for name, (dtype, shape) in FIELDS.items()}
    samples = [([1, 2, 3, 4], 7), [np.eye(2), [8.0]], {"label": 9, "image": np.ones(4), "id": "x"}]
    assert_same(
        fed(samples, fields),
        [
            {"image": np.float32([[[1, 2], [3, 4]], np.eye(2)]), "label": np.array([[7], [8]])},
            {"image": np.ones((1, 2, 2), np.float32), "label": np.array([[9]])},
        ],
    )


def test_a_lone_field_needs_no_tuple():
    assert_same(fed([1, 2], {"x": (np.int32, ())}), [{"x": np.int32([1, 2])}])


def test_a_varying_length_is_padded():
    (words,) = fed([([5, 6],), ([],)], {"words": ("int32", [-1, -1, 1])})
    values, mask = np.int32([[[5], [6]], [[0], [0]]]), np.array([[True, True], [False, False]])
    assert_same(words, {"words": Padded(values, np.array([2, 0]), mask)})


@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        (([1, 2, 3], 0), ValueError, r"'image' of sample 1 has shape \(3,\).* as \(2, 2\)"),
        ((np.ones((1, 4)), 0), ValueError, r"has shape \(1, 4\)"),
        (([[1, 2], [3]], 0), ValueError, "rows of differing shape"),
        ((np.eye(2), 0.5), ValueError, "'label' of sample 1 holds 0.5, which int64 cannot"),
        (([1, 2, None, 4], 0), TypeError, "not made of numbers"),
        ((np.eye(2),), ValueError, r"has 1 values, but the fields are \['image', 'label'\]"),
        ({"image": np.eye(2)}, ValueError, "no field 'label'"),
    ],
)
def test_a_bad_sample_is_named(sample, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*\(in batch 1\)"):
        fed([(np.eye(2), 0)] * 3 + [sample])


def test_an_unbatched_reader_is_refused():
    with pytest.raises(TypeError, match=r"batch\(\) first"):
        next(feed(lambda: [(np.eye(2), 0)], FIELDS)())


@pytest.mark.parametrize("field", ["int64", ([1], "int64"), ("int64", [2, -1]), (str, [1])])
def test_a_bad_declaration_is_refused_at_once(field):
    with pytest.raises((TypeError, ValueError), match="field 'x'"):
        feed(list, {"x": field})
