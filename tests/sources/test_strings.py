import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline import Table
from batchline.sources.strings import Strings

TEXT = st.text(st.characters(exclude_categories=()))  # lone surrogates too, as in file names


@given(st.sampled_from([TEXT, st.binary()]), st.data())
def test_every_string_comes_back_as_it_went_in(strings, data):
    items = [data.draw(strings), *data.draw(st.lists(strings | st.none()))]
    indices = data.draw(st.lists(st.integers(-len(items), len(items) - 1)))
    column = Table({"text": items})["text"]
    for copy in column, pickle.loads(pickle.dumps(column)):
        assert copy.take(indices) == [items[index] for index in indices]
        assert list(copy) == copy.tolist() == np.asarray(copy).tolist() == items
        assert copy.select(indices).tolist() == [items[index] for index in indices]


@pytest.mark.parametrize("dtype", ["U", "S", "T", object])
def test_arrays_of_text_are_batched_as_lists(dtype):
    if dtype == "T":
        pytest.importorskip("numpy", "2", "NumPy 1 has no StringDType")
    array = np.array(["a", "", "ccc"], dtype)
    assert Table({"text": array}).take([2, 1])["text"] == array[[2, 1]].tolist()


def test_text_is_stored_flat():
    column = Table({"text": ["é", "", "ab"]})["text"]
    assert [chunk.tobytes() for chunk in column.text.chunks] == ["éab".encode()]


def test_no_rows():
    assert Strings.from_list([]).tolist() == []


def test_text_and_bytes_do_not_mix():
    with pytest.raises(TypeError, match="column 'text': row 1 holds b'b', among rows of str"):
        Table({"text": ["a", b"b"]})
