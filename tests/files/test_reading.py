import os
import re
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import batchline as bl
from batchline.files.base import Options
from batchline.files.opening import File
from batchline.files.scanning import Scan
from tests.files.helpers import plain, reader
from tests.helpers import run_python


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "data.csv")


def test_patterns_match_in_natural_order_and_lists_keep_theirs(tmp_path):
    folder = tmp_path / "data [1]"
    folder.mkdir()
    for number in (10, 2, 1):
        (folder / f"part-{number}.csv").write_text(f"n\n{number}\n")
    assert bl.read(tmp_path / "**/part-*.csv")["n"].tolist() == [1, 2, 10]
    assert bl.read([folder / "part-2.csv", str(folder / "part-1.csv")])["n"].tolist() == [2, 1]


def test_shards_are_typed_together_and_matched_by_name(tmp_path):
    (tmp_path / "1.csv").write_text("id,x\n7,1\n")
    (tmp_path / "2.tsv").write_text("x\tid\n2.5\t007\n")
    (tmp_path / "3.csv").write_text("id,x\n")
    with pytest.warns(UserWarning, match="2.tsv, line 2"):
        assert plain(bl.read(tmp_path / "*")) == {"id": ["7", "007"], "x": [1, 2.5]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "arrow", "parquet"])
def test_shards_with_other_columns_are_refused(tmp_path, suffix):
    for number, name in enumerate("ab"):
        path, table = tmp_path / f"{number}.{suffix}", pa.table({"n": [number], name: [1]})
        {
            "csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
            "jsonl": lambda table, path: table.to_pandas().to_json(
                path, orient="records", lines=True
            ),
            "arrow": bl.write,
            "parquet": pq.write_table,
        }[suffix](table, path)
    with pytest.raises(ValueError, match=rf"1\.{suffix}.*'b'.*0\.{suffix}.*'a'.*columns="):
        bl.read(tmp_path / "*")
    assert plain(bl.read(tmp_path / "*", columns=["n"])) == {"n": [0, 1]}


@pytest.mark.parametrize(
    ("cell", "wanted", "value"),
    [
        ("007", int, 7),
        ("12.0", "int8", 12),
        ("18446744073709551615", np.uint64, 2**64 - 1),
        ("1.50", str, "1.50"),
        ("0.1", "float32", np.float32(0.1).item()),
        ("", float, None),
        ("1", bool, True),
        ("2024-01-02", date, date(2024, 1, 2)),
        ("2024-01-02 03:04:05", "datetime64[s]", datetime(2024, 1, 2, 3, 4, 5)),
        ("2024-01-02T03:00+01:00", datetime, datetime(2024, 1, 2, 2)),
        ("01/02/2024", "%d/%m/%Y", datetime(2024, 2, 1)),
        ("[1, 2, 3]", list[int], [1, 2, 3]),
        ("[]", list[int], []),
        ("[]", list[str], []),
        (r"['a b', 'c,[d]', 'it\'s']", list[str], ["a b", "c,[d]", "it's"]),
        ("['a' 'b']", list[str], ["a", "b"]),
        (r'[""\ud83d\ude00"", ""a\/b""]', list[str], ["\U0001f600", "a/b"]),
        ("[[1, 2], [3]]", list[list[int]], [[1, 2], [3]]),
        ("[[1. 2.]\n [3. 4.]]", ("float32", (2, 2)), [[1, 2], [3, 4]]),
        ("0.5 1", ("float32", 2), [0.5, 1]),
        ("5", pa.int16(), 5),
        ('[1, {""a"": null}]', object, [1, {"a": None}]),
    ],
)
def test_types(read, cell, wanted, value):
    assert read(f'x,y\n"{cell}",a\n', types={"x": wanted})["x"] == [value]


@pytest.mark.parametrize(
    ("good", "bad", "wanted"),
    [
        ("1", "NA", int),
        ("1", "1.5", int),
        ("1", "1.000", int),
        ("1", "0x1F", int),
        ("1", "300", "uint8"),
        ("1", "1e300", "float32"),
        ("01/02/2024", "30/02/2024", "%d/%m/%Y"),
        ("1 2", "1 2 3", ("int32", 2)),
        ("1 2", "1 0x1F", list[int]),
        ("1 2", "1 1e300", list[np.float32]),
        ("1 2", "1 ... 9", list[int]),
        ("['a']", "a b", list[str]),
        ("[1 2]", "[1 2", list[int]),
        ("[1 2]", "1]", list[int]),
        ("[1 2]", "[[1]]", list[int]),
        ("[1 2]", "[1 2)", list[int]),
        ("[[1]]", "[[1] [2", list[list[int]]),
        ("[1]", "[1", object),
    ],
)
def test_a_value_that_its_type_would_change_gives_its_line(read, good, bad, wanted):
    with pytest.raises(ValueError, match=re.escape(f"data.csv, line 6: '{bad}' in column 'x'")):
        read(f'x,y\n{good},"two\nlines"\n\n,\n{bad},a\n{good},a\n', types={"x": wanted})


def test_missing_and_fill(read, tmp_path):
    text = "word,label,x\nNA,1,-999\nb,NA,2.5\n"
    expected = {"word": [None, "b"], "label": [1, None], "x": [None, 2.5]}
    assert read(text, missing=["NA", -999]) == expected
    table = bl.read(tmp_path / "data.csv", missing={"label": "NA"}, fill={"label": -100})
    assert table["word"].tolist() == ["NA", "b"]
    np.testing.assert_array_equal(table["label"], np.array([1, -100]), strict=True)


def test_the_options_apply_to_stored_formats_too(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": [1.5, -999], "s": ["1", "NA"], "ids": [[1, 2, 3], [4]]}), path)
    options = {
        "missing": ["NA", -999],
        "types": {"s": int, "ids": list[np.uint8]},
        "fill": {"s": 0},
    }
    ragged = {"ids": {"pad_value": 9, "max_length": 2, "side": "left", "dtype": "int64"}}
    table = bl.read(path, columns=["s", "x", "ids"], ragged=ragged, **options)
    assert list(plain(table).items())[:2] == [("s", [1, 0]), ("x", [1.5, None])]
    ids = table.take([0, 1])["ids"].values
    np.testing.assert_array_equal(ids, np.array([[1, 2], [9, 4]]), strict=True)
    with pytest.raises(ValueError, match=r"a.parquet, row 0: 1.5 in column 'x'"):
        bl.read(path, types={"x": int})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["z"]}, r"no column 'z'.*\['x', 'y'\]"),
        ({"types": {"z": int}}, "no column 'z', which types= names"),
        ({"types": {"x": "number"}}, "types= cannot use 'number'"),
        ({"columns": "x"}, "list of distinct names"),
        ({"names": ["a"]}, "has 2 fields, but names= has 1"),
        ({"fill": {"x": "a"}}, "fill= gives 'a'"),
        ({"ragged": {"x": {}}}, "not a column of lists"),
        ({"delimiter": ""}, "what stands between fields"),
        ({"delimiter": r"\t+"}, "what stands between fields"),
        ({"field": "x"}, "field= does not apply"),
        ({"header": False}, "needs names="),
        ({"format": "xml"}, "format= is one of"),
        ({"format": "jsonl", "delimiter": ","}, "delimiter= does not apply"),
        ({"format": "arrow"}, "in another format"),
        ({"name": "data.dat"}, "Pass format="),
    ],
)
def test_mistaken_options(read, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read("x,y\n1,a\n", **options)


def test_mistaken_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"\*\.csv"):
        bl.read(tmp_path / "*.csv")
    with pytest.raises(IsADirectoryError, match="Name its files"):
        bl.read(tmp_path)
    (tmp_path / "a.csv").write_text("x\n1\n")
    (tmp_path / "b.jsonl").write_text('{"x": 1}\n')
    with pytest.raises(ValueError, match=r"b.jsonl is jsonl, but .*a.csv is csv"):
        bl.read(tmp_path / "*")
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(ValueError, match="is a pipe"):
        bl.read(tmp_path / "pipe.csv")


def test_pyarrow_is_imported_on_first_use():
    run_python(
        code="import sys; from batchline import read, write; assert 'pyarrow' not in sys.modules"
    )


@pytest.mark.parametrize(("cell", "options"), [("1,,2", {}), ("1,5 2,5", {"decimal": ","})])
def test_commas_that_would_shift_a_lists_items_are_refused(read, cell, options):
    with pytest.raises(ValueError, match=f"line 2: '{cell}'"):
        read(f"x;y\n{cell};a\n", types={"x": list[float]}, **options)


def test_options_change_no_stored_value_by_accident(tmp_path):
    def read(values, **options):
        pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
        return plain(bl.read(tmp_path / "a.parquet", **options))["x"]

    assert read([2**53, 2**53 + 1], missing=[2**53, "inf", 0.5]) == [None, 2**53 + 1]
    assert read(pa.array([1e20, 1], pa.float32()), missing=1e20) == [None, 1]
    assert read([1.0, np.nan], types=int, fill={"x": -100}) == [1, -100]
    assert read([1.5, np.nan], fill={"x": 0}) == [1.5, 0]
    assert read(pa.array(["a", None]).dictionary_encode(), fill={"x": "?"}) == ["a", "?"]
    assert read([20240102], types="%Y%m%d") == [datetime(2024, 1, 2)]
    assert read([86400], types="datetime64[s]") == [datetime(1970, 1, 2)]
    assert read([datetime(2024, 1, 2)], types=date) == [date(2024, 1, 2)]
    for value, wanted in ((datetime(2024, 1, 2, 10), date), (1_700_000_000, datetime)):
        with pytest.raises(ValueError, match=r"row 0: .* cannot be read as"):
            read([value], types=wanted)


def test_a_missing_shard_is_pointed_out(tmp_path):
    for number in (0, 2):
        (tmp_path / f"train-0000{number}-of-00003.csv").write_text("n\n1\n")
    with pytest.warns(UserWarning, match="only 2 of the 3 shards"):
        assert len(bl.read(tmp_path / "train-*")) == 2


def test_a_column_that_only_folders_hold_is_pointed_out(tmp_path):
    pq.write_to_dataset(pa.table({"n": [1, 2], "label": ["a", "b"]}), tmp_path, ["label"])
    with pytest.warns(UserWarning, match=r"\['label'\] is only in the names of folders"):
        assert plain(bl.read(tmp_path / "*/*.parquet")) == {"n": [1, 2]}


def test_a_spark_folder_against_pyarrow(tmp_path):
    data = {"n": range(5), "year": [9, 10, 10, 9, 9], "kind": ["a/b c", "x", None, "x", "a/b c"]}
    pq.write_to_dataset(pa.table(data), tmp_path, ["year", "kind"])
    for name in ("_SUCCESS", "._SUCCESS.crc", "year=9/.part-0.crc"):
        (tmp_path / name).touch()
    expected = ds.dataset(tmp_path, partitioning="hive").to_table().sort_by("n").to_pydict()
    for path in (tmp_path, tmp_path / "*"):
        table = bl.read(path)
        assert plain(table.select(np.argsort(table["n"]))) == expected
    chosen = bl.read(tmp_path, columns=["year", "n"], types={"year": str})
    assert (
        chosen.column_names == ["year", "n"] and chosen["year"].tolist() == ["9"] * 3 + ["10"] * 2
    )
    with pytest.raises(ValueError, match="must name a column of the files"):
        bl.read(tmp_path, columns=["year"])


def test_a_spark_folder_of_text_with_an_empty_part(tmp_path):
    for name, text in {"_SUCCESS": "", "part-0.json": "", "part-1.json": '{"n": 1}'}.items():
        (tmp_path / name).write_text(text)
    assert plain(bl.read(tmp_path)) == {"n": [1]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.parquet", "test.parquet"], r"\*\.parquet"),
        (["a.parquet", "more/b.parquet"], "may not be one table"),
        (["a.csv", "b.csv"], r"\*\.csv"),
        (["a.parquet", "_delta_log/0.json"], "Delta"),
    ],
)
def test_a_folder_that_may_not_be_one_table(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"n": [1]}), tmp_path / name)
    with pytest.raises((IsADirectoryError, ValueError), match=message):
        bl.read(tmp_path)


def test_bytes_from_elsewhere_decode_as_a_file_does():
    stored = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": [1]}), stored)
    packed = pa.compress(b'{"n": 1}', "zstd", asbytes=True)
    for file in (File("b/a.jsonl.zst", packed), File("b/a", stored.getvalue().to_pybytes())):
        assert pa.concat_tables(Scan([file], Options()).run(list)).to_pydict() == {"n": [1]}
