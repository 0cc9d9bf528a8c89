"""Types: a batch is what a table of all the rows gives, whichever blocks are open."""

import datetime
import decimal
import warnings

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import batchline as bl
from batchline.blocks import StorageError
from batchline.shards import base
from tests.helpers import assert_same
from tests.shards.writers import everything, write_lines, write_table

ROWS = range(30)


def late_gap(values):
    return [*values[:-1], None]


COLUMNS = {
    "int": pa.array(ROWS, pa.int16()),
    "int with a gap": late_gap([*ROWS]),
    "huge with a gap": late_gap([2**60 + row for row in ROWS]),
    "float": pa.array(late_gap([*ROWS]), pa.float32()),
    "bool": [row % 3 == 0 for row in ROWS],
    "bool with a gap": late_gap([row % 3 == 0 for row in ROWS]),
    "date": late_gap([datetime.date(2020, 1, row + 1) for row in ROWS]),
    "time": [datetime.datetime(2020, 1, 1, 1, row) for row in ROWS],
    "decimal": [decimal.Decimal(row) for row in ROWS],
    "text": late_gap(["é" * row for row in ROWS]),
    "empty text": [""] * 30,
    "bytes": pa.array([bytes(row) for row in ROWS], pa.large_binary()),
    "coded": pa.array(late_gap([f"{row % 4}" for row in ROWS])).dictionary_encode(),
    "ids": pa.array([[*range(row % 5)] for row in ROWS], pa.list_(pa.int32())),
    "flags": [[True] * (row % 3) for row in ROWS],
    "vector": pa.array([[row, 1] for row in ROWS], pa.list_(pa.float32(), 2)),
    "frames": pa.array([[[row, 1]] * (row % 3) for row in ROWS], pa.list_(pa.list_(pa.int8(), 2))),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(180).reshape(30, 2, 3)),
    "words": [["a"] * (row % 3) for row in ROWS],
    "struct": late_gap([{"n": row, "in": {"bytes": b"x" * row}} for row in ROWS]),
    "messages": [[{"role": "user", "n": row}] for row in ROWS],
    "nothing": [None] * 30,
}


def check_each_row(files, table):
    """Each from shards that have no other block open, and then all together."""
    for rows in ([0], [13, 14], [len(table) - 1], range(len(table))):
        assert_same(bl.Shards(files).take(np.array(rows)), table.take(np.array(rows)))
    assert_same(bl.Shards(files)[14], table[14])


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_types_batch_as_in_a_table(kind, data, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_BYTES", 1)
    table = pa.table(COLUMNS)
    write_table(data / f"0.{kind}", table[:12], 5)
    write_table(data / f"1.{kind}", table[12:], 5)
    check_each_row(data, bl.Table.from_arrow(table))


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize("name", ["int with a gap", "decimal", "text", "ids", "words", "struct"])
def test_an_extension_type_batches_as_its_storage(kind, name, data):
    table = pa.table({"a": COLUMNS[name]})
    storage = table["a"].combine_chunks()
    wrapped = pa.ExtensionArray.from_storage(pa.opaque(storage.type, "thing", "maker"), storage)
    write_table(data / f"0.{kind}", pa.table({"a": wrapped}), 5)
    check_each_row(data, bl.Table.from_arrow(table))


@pytest.mark.parametrize(
    "storage",
    [
        pa.array(["", "abc", "longer than twelve bytes"], pa.string_view()),
        pa.array([{"n": 1, "text": "abc"}] * 3, pa.struct({"n": "int8", "text": pa.string_view()})),
        pa.array(["a", "b", "a"]).dictionary_encode(),
        pa.array([[1], [], [2, 3]], pa.list_view(pa.int32())),
    ],
    ids=lambda storage: str(storage.type),
)
def test_an_extension_type_may_hide_views_and_dictionaries(storage, data):
    wrapped = pa.ExtensionArray.from_storage(pa.opaque(storage.type, "thing", "maker"), storage)
    write_table(path := data / "0.arrow", pa.table({"a": wrapped}))
    expected = everything(bl.Table.from_arrow(pa.table({"a": storage})))
    assert_same(everything(bl.Shards(path)), expected)
    assert_same(everything(bl.read(path)), expected)


def test_json_may_be_stored_in_views(data):
    texts = pa.array(['{"a": 1}', "[2]"], pa.string_view())
    column = pa.ExtensionArray.from_storage(pa.json_(texts.type), texts)
    write_table(data / "0.arrow", pa.table({"a": column}))
    assert bl.Shards(data)["a"].tolist() == [{"a": 1}, [2]]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_uuids_are_bytes_as_in_a_table(kind, data):
    values = [bytes([row]) * 16 for row in ROWS]
    write_table(path := data / f"0.{kind}", pa.table({"id": pa.array(values, pa.uuid())}), 5)
    assert bl.Shards(path)["id"].tolist() == bl.read(path)["id"].tolist() == values


def test_gaps_are_found_in_parquet_without_statistics(data):
    table = pa.table(COLUMNS).select(["int", "int with a gap", "huge with a gap", "struct"])
    parquet.write_table(table, data / "a.parquet", 5, write_statistics=False)
    check_each_row(data, bl.Table.from_arrow(table))


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_files_agree_on_the_wider_type(kind, data):
    write_table(data / f"0.{kind}", pa.table({"a": pa.array([1], pa.int8()), "b": [None]}))
    write_table(data / f"1.{kind}", pa.table({"b": [3], "a": [0.5]}))
    assert_same(bl.Shards(data).take(np.array([0])), {"a": np.ones(1), "b": np.array([np.nan])})


@pytest.mark.filterwarnings("ignore:Column .* lacks a list")
@pytest.mark.parametrize("kind", ["parquet", "arrow"])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    "values",
    [
        [{"h": 1}, {"h": 2, "ids": [4], "in": {"z": True}, "y": 3}],
        [None, [1, 2]],
        [None, {"n": 1, "ids": [2]}],
    ],
)
def test_what_one_file_has_no_value_of(kind, step, values, data):
    for number, value in enumerate(values[::step]):
        write_table(data / f"{number}.{kind}", pa.table({"a": [value]}))
    expected = bl.Table.from_arrow(pa.table({"a": values[::step]}))
    assert_same(everything(bl.Shards(data)), everything(expected))


@pytest.mark.parametrize("absent", [{}, {"ids": None}])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("cut", [0, 1])
def test_ids_stay_integers_though_a_block_of_lines_has_none(absent, step, cut, data):
    records = [{"pad": "." * 5000, **record} for record in (absent, {"ids": [1, 2]})][::step]
    write_lines(data / "0.jsonl", records[:cut])
    write_lines(data / "1.jsonl", records[cut:])
    with pytest.warns(UserWarning, match="'ids' lacks a list"):
        ids = everything(bl.Shards(data))["ids"]
    assert_same(ids, everything(bl.Ragged([[], [1, 2]][::step])))


def test_the_fields_of_a_struct_go_by_their_names(data):
    for number, names in enumerate(["xy", "yx"]):
        pair = pa.StructArray.from_arrays([[1], [2]], [*names])
        write_table(data / f"{number}.parquet", pa.table({"a": pair}))
    assert_same(everything(bl.Shards(data)), {"a": {"x": np.array([1, 2]), "y": np.array([2, 1])}})


@pytest.mark.parametrize("other", [{"pad_value": -100}, {"side": "left"}])
@pytest.mark.parametrize("nest", [lambda column: column, lambda column: {"in": column}])
def test_a_column_that_files_pad_differently_must_be_left_out(other, nest, data):
    for number, options in enumerate([other, other, {}]):
        alike = bl.Ragged([[0.5], []], pad_value=np.nan)
        table = bl.Table({"ids": nest(bl.Ragged([[1], [2, 3]], **options)), "alike": alike})
        bl.write(table, data / f"{number}.arrow")
    with pytest.raises(ValueError, match=r"2\.arrow was written with other padding for 'ids'"):
        bl.Shards(data)
    assert np.isnan(everything(bl.Shards(data, columns=["alike"]))["alike"].values[1::2]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("read", [bl.Shards, bl.read])
def test_a_file_without_a_padding_or_with_a_rounded_one_agrees(read, data):
    for number, dtype in enumerate(["float64", "float32"]):
        column = bl.Ragged([[1.0], [2.0, 3.0]], pad_value=0.1, dtype=dtype)
        bl.write(bl.Table({"x": column}), data / f"{number}.arrow")
    write_table(data / "2.arrow", pa.table({"x": [[4.0]]}))
    assert read(data / "*.arrow").take([4, 1])["x"].values.tolist() == [[4, 0.1], [2, 3]]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_batch_without_rows_has_every_type_and_fetches_nothing(kind, data):
    write_table(path := data / f"0.{kind}", table := pa.table(COLUMNS), 5)
    shards, none = bl.Shards(path), np.arange(0)
    path.unlink()
    assert_same(shards.take(none), bl.Table.from_arrow(table).take(none))


@pytest.mark.parametrize("name", COLUMNS)
def test_shards_join_a_table_of_the_same_columns(name, data):
    write_table(data / "0.parquet", table := pa.table(COLUMNS).select([name]), 5)
    held = bl.Table.from_arrow(table)
    joined = bl.concat([bl.Shards(data), held, bl.Shards(data)])
    assert_same(everything(joined), everything(bl.concat([held] * 3)))


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "told"),
    [
        (np.zeros((2, 8), int), np.zeros((2, 9), int), r"shape \(8,\).*shape \(9,\)"),
        (np.zeros(2, np.int32), np.zeros(2), "int32.*float64"),
        (np.zeros(2), ["a", "b"], "float64.*list of rows"),
        (bl.Ragged([[1], []]), bl.Ragged([[1], []], pad_value=-100), "=0.*=-100"),
    ],
)
def test_unlike_sources_are_refused_before_they_meet_in_a_batch(first, second, told, is_held, data):
    bl.write(bl.Table({"x": first}), data / "a.arrow")
    bl.write(bl.Table({"x": second}), data / "b.arrow")
    sources = {
        "a": bl.Shards(data / "a.arrow"),
        "b": (bl.read if is_held else bl.Shards)(data / "b.arrow"),
    }
    with pytest.raises(TypeError, match=f"differ in column 'x'.*{told}"):
        bl.Mix(sources, {0: {"a": 1}, 10**9: {"b": 1}})


def test_columns_that_files_do_not_share_must_be_left_out(data):
    write_table(data / "0.parquet", pa.table({"a": [1], "b": [1], "c": [1]}))
    write_table(data / "1.parquet", pa.table({"a": [2], "b": ["x"], "d": [1]}))
    problems = {"b": "has 'b' as string", "c": "lacks the column 'c'", "d": "is the first file"}
    for name, problem in problems.items():
        with pytest.raises(ValueError, match=f"1.parquet {problem}.*columns="):
            bl.Shards(data, columns=["a", name])
    with pytest.raises(ValueError, match=r"no column 'e'.*\['a', 'b', 'c', 'd'\]"):
        bl.Shards(data, columns=["e"])
    assert bl.Shards(data, columns=["a"])["a"].tolist() == [1, 2]


def test_a_value_that_the_wider_type_cannot_hold_is_not_called_damage(data):
    write_table(data / "0.parquet", pa.table({"a": [2**60 + 1]}))
    write_table(data / "1.parquet", pa.table({"a": [0.5]}))
    with pytest.raises(StorageError, match=r"0.parquet has values of 'a' that double.*columns="):
        everything(bl.Shards(data))


def test_a_missing_list_is_empty_and_says_so(data):
    write_table(data / "a.parquet", pa.table({"ids": [[1, 2], None]}))
    with pytest.warns(UserWarning, match="'ids' lacks a list"):
        assert everything(bl.Shards(data))["ids"].lengths.tolist() == [2, 0]


def test_a_gap_that_parquet_does_not_announce_is_an_error(data):
    write_table(data / "a.parquet", pa.table({"ids": [[1], [2, None]]}), 1)
    with pytest.raises(StorageError, match=r"a.parquet.*'ids': a list lacks an item"):
        everything(bl.Shards(data))


def test_what_write_stored_keeps_its_padding(data):
    table = bl.Table({"ids": bl.Ragged([[1], [2, 3]], pad_value=-1, side="left")})
    bl.write(table, data / "a.arrow")
    assert_same(everything(bl.Shards(data)), everything(table))


def test_files_of_polars_and_datasets(data, tmp_path):
    polars, datasets = pytest.importorskip("polars"), pytest.importorskip("datasets")
    columns = {"n": [*ROWS], "text": ["long enough for a view " * row for row in ROWS]}
    polars.DataFrame(columns).write_ipc(data / "a.arrow")
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved", num_shards=2)
    for folder in (data, tmp_path / "saved"):
        check_each_row(folder, bl.Table(columns))


SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | st.sampled_from(["", "é"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
)


@settings(max_examples=150)
@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(0, 4), st.booleans())
def test_json_lines_batch_as_read_gives_them(tmp_path_factory, values, cut, by_blocks):
    folder = tmp_path_factory.mktemp("lines")
    records = [{"n": n, "pad": "." * 4096 * by_blocks, "v": v} for n, v in enumerate(values)]
    write_lines(folder / "0.jsonl", records[:cut])
    write_lines(folder / "1.jsonl", records[cut:])
    write_lines(whole := folder / "_whole.jsonl", records)
    with warnings.catch_warnings(action="ignore"):
        shards, table = bl.Shards(folder), bl.read(whole)
        batch, expected = everything(shards), everything(table)
    if any(isinstance(v, list) and any(isinstance(item, list) for item in v) for v in values):
        return  # whether such lists share one width is not in the index
    assert_same(batch, expected)


def test_a_key_that_only_some_records_have(data):
    write_lines(data / "0.jsonl", [{"pad": "." * 5000}, {"pad": "", "n": 1, "in": {"x": 2}}])
    write_lines(data / "1.jsonl", [{"pad": "", "s": "x"}])
    batch = everything(bl.Shards(data, columns=["n", "in", "s"]))
    n = np.array([np.nan, 1, np.nan])
    assert_same(batch, {"n": n, "in": [None, {"x": 2}, None], "s": [None, None, "x"]})


def test_numbers_among_words_are_text_with_a_warning(data):
    write_lines(data / "0.jsonl", [{"id": 1}])
    write_lines(data / "1.jsonl", [{"id": "x"}])
    with pytest.warns(UserWarning, match="'id' is read as text"):
        assert bl.Shards(data)["id"].tolist() == ["1", "x"]


def test_rows_of_more_blocks_than_the_cache_holds(data):
    write_table(data / "a.parquet", table := pa.table(COLUMNS), 2)
    rows = np.random.default_rng(0).permutation(30)
    limit = int(bl.Shards(data)._stored_blocks().sizes.sum())
    shards, expected = bl.Shards(data, cache_limit=max(limit, 50_000)), bl.Table.from_arrow(table)
    reader = shards._stored_blocks().reader()
    reader._room, reader._kept = limit // 3, None  # as if it had been made with that room
    assert_same(everything(shards.select(rows)), expected.take(rows))
    assert_same(shards["ids"].take(rows), expected["ids"].take(rows))
    assert len(shards._stored_blocks().reader()._window.blocks) < 8
