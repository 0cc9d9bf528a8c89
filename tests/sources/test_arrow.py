import pickle
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl
from batchline.numpy import DataLoader
from tests.files.helpers import plain
from tests.helpers import assert_same, check_resume

SMALL = st.integers(-100, 100)
PAIRS = st.lists(SMALL, min_size=2, max_size=2)
WORDS = st.text("aé", max_size=3)
COLUMNS = {
    pa.int8(): SMALL | st.none(),
    pa.int64(): st.integers(-(2**63), 2**63 - 1) | st.none(),
    pa.float32(): SMALL | st.none(),
    pa.bool_(): st.booleans(),
    pa.string(): WORDS | st.none(),
    pa.string_view(): WORDS | st.none(),
    pa.large_binary(): st.binary(max_size=3) | st.none(),
    pa.dictionary(pa.int8(), pa.string()): WORDS | st.none(),
    pa.date32(): st.dates() | st.none(),
    pa.timestamp("us"): st.datetimes() | st.none(),
    pa.list_(pa.int16()): st.lists(SMALL | st.none(), max_size=3),
    pa.large_list(pa.bool_()): st.lists(st.booleans(), max_size=3),
    pa.list_(pa.int32(), 2): PAIRS | st.lists(SMALL | st.none(), min_size=2, max_size=2),
    pa.list_(pa.list_(pa.int32(), 2)): st.lists(PAIRS, max_size=3),
    pa.list_(pa.list_(pa.int32())): st.lists(PAIRS | st.lists(SMALL, max_size=2), max_size=2),
    pa.list_(pa.string()): st.lists(WORDS, max_size=3) | st.none(),
    pa.struct({"a": pa.int8(), "b": pa.string()}): st.fixed_dictionaries({"a": SMALL, "b": WORDS}),
}


@pytest.mark.parametrize("kind", COLUMNS, ids=str)
@settings(max_examples=20)
@given(data=st.data())
def test_sliced_chunks_of_every_type(kind, data, tmp_path_factory):
    parts = data.draw(st.lists(st.lists(COLUMNS[kind], max_size=12), min_size=1, max_size=3))
    cut = data.draw(st.integers(0, 3))
    chunks = [pa.array(part, kind).slice(min(cut, len(part)), 8) for part in parts]
    table = bl.Table.from_arrow(pa.table({"x": pa.chunked_array(chunks, kind)}))
    expected = {"x": [value for part in parts for value in part[cut : cut + 8]]}
    assert plain(table) == plain(pickle.loads(pickle.dumps(table))) == expected
    path = tmp_path_factory.mktemp("arrow") / "a.arrow"
    bl.write(table, path)
    assert plain(bl.read(path)) == expected


def test_batches_have_the_documented_forms():
    matrices = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    data = {
        "gaps": [1, None],
        "flags": [None, True],
        "pairs": pa.array([None, [1, 2]], pa.list_(pa.int32(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(matrices),
        "frames": [[[1, 2], [3, 4]], [[5, 6]]],
        "at": pa.array([5, None], pa.timestamp("s", "Europe/Paris")),
        "day": [date(1970, 1, 3), date(1970, 1, 4)],
        "span": [timedelta(seconds=1), timedelta(0)],
        "words": [["a"], []],
        "price": [Decimal("1.10"), None],
    }
    frames = np.array([[[5, 6], [0, 0]], [[1, 2], [3, 4]]])
    expected = {
        "gaps": np.array([np.nan, 1]),
        "flags": np.array([1, np.nan]),
        "pairs": np.array([[1, 2], [np.nan, np.nan]]),
        "tensor": matrices[::-1],
        "frames": bl.Padded(frames, np.array([1, 2]), np.array([[True, False], [True, True]])),
        "at": np.array(["NaT", 5], "datetime64[s]"),
        "day": np.array([3, 2], "datetime64[D]"),
        "span": np.array([0, 1_000_000], "timedelta64[us]"),
        "words": [[], ["a"]],
        "price": [None, Decimal("1.10")],
    }
    table = bl.Table.from_arrow(pa.table(data))
    assert_same(table.take([1, 0]), expected)
    check_resume(lambda: DataLoader(table, batch_size=1, shuffle=True, seed=0))


def test_a_missing_list_shows_none_of_the_values_under_it():
    lists = pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=pa.array([True, False]))
    with pytest.warns(UserWarning, match="lacks a list"):
        assert plain(bl.Table.from_arrow(pa.table({"x": lists}))) == {"x": [[], [3]]}


def test_numbers_are_not_copied():
    values = np.arange(6)
    lists = pa.ListArray.from_arrays([0, 1, 6], values)
    table = bl.Table.from_arrow(pa.record_batch({"n": values[:2], "ids": lists}))
    values[0] = 9
    assert table[0]["n"] == table[0]["ids"][0] == 9


DATA = {
    "n": [3, 1, 2],
    "text": ["a", None, "c"],
    "kind": ["x", "y", "x"],
    "ids": [[1], [2, 3], []],
    "at": [datetime(2024, 1, day) for day in (1, 2, 3)],
}


def test_pandas():
    frame = pd.DataFrame(DATA).astype({"kind": "category", "at": "datetime64[us]"})
    assert plain(bl.Table.from_arrow(frame)) == DATA
    assert bl.Table.from_arrow(frame.sort_values("n")).column_names == list(DATA)
    assert bl.Table.from_arrow(frame.set_index("n"))["n"].tolist() == DATA["n"]


def test_polars_in_memory_and_in_its_own_files(tmp_path):
    frame = pl.DataFrame(DATA).cast({"kind": pl.Categorical})
    assert plain(bl.Table.from_arrow(frame)) == DATA
    frame.write_ipc(tmp_path / "a.arrow")
    assert plain(pickle.loads(pickle.dumps(bl.read(tmp_path / "a.arrow")))) == DATA
    for source in (bl.read(tmp_path / "a.arrow"), frame.to_arrow()):
        bl.write(source, tmp_path / "b.arrow")
        assert plain(bl.read(tmp_path / "b.arrow")) == DATA


def test_a_hugging_face_dataset_keeps_its_order_and_selection(tmp_path):
    import datasets

    rows = range(40)
    dataset = datasets.Dataset.from_dict(
        {"n": rows, "ids": [[n] * (n % 4) for n in rows], "grid": [[[n, 1], [2, 3]] for n in rows]}
    ).cast_column("grid", datasets.Array2D((2, 2), "int32"))
    chosen = dataset.shuffle(seed=0).filter(lambda row: row["n"] % 3)
    for part in chosen.train_test_split(0.25, seed=0).values():
        table = bl.Table.from_arrow(part)
        assert plain(table) == part[:]
        assert table["ids"].lengths.tolist() == [len(ids) for ids in part["ids"]]
        assert table.take([0])["grid"].shape == (1, 2, 2)
    chosen.save_to_disk(tmp_path / "saved")
    assert plain(bl.read(tmp_path / "saved" / "*.arrow")) == chosen[:]
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"n": 0})
    assert plain(bl.read(tmp_path / "saved")) == chosen[:]
    with pytest.raises(ValueError, match=r"also matches .*cache-"):
        bl.read(tmp_path / "saved" / "*.arrow")
    with pytest.warns(UserWarning, match="transform is not applied"):
        bl.Table.from_arrow(dataset.with_transform(dict))
    with pytest.raises(TypeError, match="one split"):
        bl.Table.from_arrow(datasets.DatasetDict(train=dataset))


def test_what_would_be_misread_is_refused():
    with pytest.raises(ValueError, match="2 columns are named 'x'"):
        bl.Table.from_arrow(pa.table([[1], [2]], ["x", "x"]))
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4)).transpose(0, 2, 1))
    with pytest.raises(TypeError, match="permuted"):
        bl.Table.from_arrow(pa.table({"x": permuted}))


def encodings(array):
    """The same values in each layout that Arrow has for them."""
    yield array
    codes = pa.array(np.arange(len(array))[::-1], pa.int8())
    yield pa.DictionaryArray.from_arrays(codes, array.take(codes))
    yield pa.RunEndEncodedArray.from_arrays(pa.array(range(1, len(array) + 1)), array)
    if pa.types.is_list(array.type):
        yield pa.array(array.to_pylist(), pa.list_view(array.type.value_type))
        for items in encodings(array.values):
            yield pa.ListArray.from_arrays(array.offsets, items)
    if array.type == pa.bool_():
        yield pa.ExtensionArray.from_storage(pa.bool8(), array.cast(pa.int8()))


@pytest.mark.parametrize(
    "values",
    [
        [None, 1, 2],
        [None, True, False],
        ["a", None, "é"],
        [[None], [1, 2], [3]],
        [[], [True], [False]],
        [[[1]], [[1, 2], [3, 4]], [[5, 6]]],
        [["a"], [], ["b", "a"]],
    ],
    ids=str,
)
def test_neither_the_encoding_nor_rows_outside_a_slice_matter(values, tmp_path):
    expected = bl.Table.from_arrow(pa.table({"x": values[1:]})).take([1, 0])
    for array in encodings(pa.array(values)):
        data = pa.table({"x": array[1:]})
        assert_same(bl.Table.from_arrow(data).take([1, 0]), expected, str(array.type))
        for source in (data, bl.Table.from_arrow(data)):
            bl.write(source, tmp_path / "a.arrow")
            assert_same(bl.read(tmp_path / "a.arrow").take([1, 0]), expected, str(array.type))


@pytest.mark.parametrize("cut", [0, 1, 2])
@pytest.mark.parametrize("nested", [False, True])
def test_a_missing_tensor_keeps_the_shape(cut, nested):
    expected = np.arange(12.0).reshape(3, 2, 2)
    expected[1] = np.nan
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 2])
    rows = pa.array([[0, 1, 2, 3], None, [8, 9, 10, 11]], kind.storage_type)
    rows = pa.ExtensionArray.from_storage(kind, rows)
    if nested:
        square = pa.list_(pa.list_(pa.int32(), 2), 2)
        rows = pa.array([[[0, 1], [2, 3]], None, [[8, 9], [10, 11]]], square)
    table = bl.Table.from_arrow(pa.table({"x": pa.chunked_array([rows[:cut], rows[cut:]])}))
    assert_same(table.take([0, 1, 2])["x"], expected)


def test_a_missing_array_of_a_hugging_face_dataset():
    import datasets

    features = datasets.Features({"x": datasets.Array2D((1, 2), "float32")})
    dataset = datasets.Dataset.from_dict({"x": [None, [[1, 2]]]}, features)
    expected = np.array([[[np.nan, np.nan]], [[1, 2]]], np.float32)
    assert_same(bl.Table.from_arrow(dataset).take([0, 1])["x"], expected)


def test_a_dictionary_of_text_is_not_decoded():
    codes = np.arange(300_000, dtype=np.int32) % 2
    chunks = [pa.DictionaryArray.from_arrays(codes, [word * 10_000, "z"]) for word in "ab"]
    table = bl.Table.from_arrow(pa.table({"x": pa.chunked_array(chunks)}))
    assert table.take([300_000, 1, 0])["x"] == ["b" * 10_000, "z", "a" * 10_000]
    assert len(pickle.dumps(table)) < 3 * codes.nbytes
    wrong = pa.DictionaryArray.from_arrays([1], ["a"], safe=False)
    with pytest.raises(ValueError, match="outside its dictionary"):
        bl.Table.from_arrow(pa.table({"x": pa.chunked_array([wrong, wrong])})).take([0])


def test_hugging_faces_json_arrives_decoded(tmp_path):
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no Json feature")
    rows = [{"any": {"a": 1}, "turns": [{"text": [1, "b"]}, {"text": "ok"}]}]
    kinds = {"any": datasets.Json(), "turns": datasets.List({"text": datasets.Json()})}
    dataset = datasets.Dataset.from_list(rows, datasets.Features(kinds))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    bl.write(dataset, tmp_path / "a.arrow")
    assert list(bl.Table.from_arrow(dataset)) == list(dataset) == rows
    for name in ("saved", "a.parquet", "a.arrow"):
        assert list(bl.read(tmp_path / name)) == rows


def test_many_columns_that_lack_lists_give_one_warning():
    with pytest.warns(UserWarning, match="'0' lacks a list in 1 .* 29 more columns") as caught:
        bl.Table.from_arrow(pa.table({str(number): [[1], None] for number in range(30)}))
    assert len(caught) == 1
