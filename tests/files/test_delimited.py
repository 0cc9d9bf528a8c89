import bz2
import csv
import gzip
import io
import json
import re
import warnings
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl
from tests.files.helpers import plain, reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'city,rain,days\nKöln,1.5,3\n"Zürich, HB",-0.25,14\n"the ""Hague""",1234.5,0\n'
EXPECTED = {
    "city": ["Köln", "Zürich, HB", 'the "Hague"'],
    "rain": [1.5, -0.25, 1234.5],
    "days": [3, 14, 0],
}
FILLER = 30_000  # rows, which reach well past the part of a file that its layout is judged by


def saved(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


ROWS = list(csv.reader(io.StringIO(CLEAN)))
SEMICOLONS = saved(ROWS, delimiter=";")
FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(CLEAN.encode()),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": saved(ROWS, delimiter="\t"),
    "tabs and decimal commas": saved(ROWS, delimiter="\t").replace(".", ","),
    "bars": saved(ROWS, delimiter="|"),
    "double colons": saved(ROWS, delimiter="|").replace("|", "::"),
    "aligned": re.sub(r",(?! )", "   ", CLEAN).replace("\n", " \n  "),
    "all quoted": saved(ROWS, quoting=csv.QUOTE_ALL),
    "spaced": re.sub(r",(?! )", ", ", CLEAN),
    "spaced, but not before quotes": re.sub(r',(?![ "])', ", ", saved(r[::-1] for r in ROWS)),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "title": "Rain in 2024\n" + CLEAN,
    "title set apart": "Rain, by city\n\n" + CLEAN,
    "padded title": "Rain,,\n,,\n" + CLEAN,
    "details": "Exported,today\nBy,script\nUnit,mm\n\n" + CLEAN,
    "comments": "# made by a script, today, here\n" + CLEAN,
    "padded comment": "# rain,,\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n" + CLEAN.replace("3\n", "3\n\n,,\n   \n") + ",,\n\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "spaces in the header": CLEAN.replace("rain", "rain "),
}


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "data.csv")


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_table(read, form, blocks):
    assert read(FORMS[form], "DATA.CSV") == EXPECTED


def test_a_spreadsheet_on_windows(read, blocks):
    with pytest.warns(UserWarning, match="line 2: .*'Köln.*encoding='cp1252'"):
        assert read(SEMICOLONS.replace(".", ",").encode("cp1252")) == EXPECTED
    assert read(SEMICOLONS.encode("cp1252"), encoding="cp1252") == EXPECTED


def test_files_that_common_readers_get_wrong(shared):
    warnings.filterwarnings("ignore", ".*this is not UTF-8")
    for name, case in json.loads(shared("inputs/expected.json").read_text()).items():
        if "columns" in case:
            assert plain(bl.read(shared(f"inputs/{name}"))) == case["columns"], case["why"]
        else:
            with pytest.raises(ValueError, match=r".*".join(case["error_names"])):
                bl.read(shared(f"inputs/{name}"))


def test_csv_spectrum(shared):
    paths = sorted(shared("data/csv_spectrum/csvs").iterdir())
    assert len(paths) == 11
    for path in paths:
        expected = json.loads(shared(f"data/csv_spectrum/json/{path.stem}.json").read_text())
        assert list(bl.read(path, types=str)) == expected, path.name


def test_olid(shared):
    """Every tweet that holds a quote is enclosed in quotes, with its own doubled."""
    for path in shared("data/olid").glob("*.tsv"):
        _, *rows = (line.split("\t") for line in path.read_text().rstrip("\n").split("\n"))
        raw = [row[1] for row in rows]
        assert all(re.fullmatch(r'[^"]*|"([^"]*"")+[^"]*"', tweet) for tweet in raw)
        tweets = [tweet[1:-1].replace('""', '"') if '"' in tweet else tweet for tweet in raw]
        assert bl.read(path)["tweet"].tolist() == tweets
        assert bl.read(path, quoted=False)["tweet"].tolist() == raw


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.text('ab ,;\t"\n\ré\u2028'), st.integers(-9, 2**62)), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    size=st.sampled_from([5, 1 << 20]),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, delimiter, quoting, size):
    read = reader(tmp_path_factory.mktemp("csv"), "data.csv")
    text = saved([("text", "n"), *rows], delimiter=delimiter, quoting=quoting)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchline.files.text.BLOCK_BYTES", size)
        patch.setattr("batchline.files.layout.SAMPLE_BYTES", size)
        assert list(zip(*read(text, quoted=True).values(), strict=True)) == rows


@pytest.mark.parametrize(
    "cells",
    [
        ["NA", "null", "None"],
        ["nan", "Infinity"],
        ["007", "8"],
        ["-01", "2"],
        ["00.5", "1.5"],
        ["+4930123456", "+4940654321"],
        ["12345678901234567890", "1"],
        ["9007199254740993", "0.5"],
        ["1e999", "1"],
        [" padded ", ""],
        ["1,2,3", "4,5"],
    ],
)
def test_text_stays_text(read, cells):
    assert read(saved([("x", "n"), *((cell, 1) for cell in cells)]))["x"] == cells


@pytest.mark.parametrize(
    ("cells", "values", "dtype"),
    [
        (["0", " -7 ", "+1", str(2**63 - 1)], [0, -7, 1, 2**63 - 1], "int64"),
        (["1", ".5", "1E3", "-inf", "NaN"], [1, 0.5, 1000, -np.inf, None], "float64"),
        (["1", "", " "], [1, None, None], "float64"),
        (["1\xa0200", "14"], [1200, 14], "int64"),
        (["1970-01-01T00:00:00.123456789"], [123456789], "datetime64[ns]"),
        (["TRUE", "false"], [True, False], "bool"),
        (["2024-01-02", ""], [date(2024, 1, 2), None], "datetime64[D]"),
        (
            ["2024-01-02", "2024-01-02 03:04"],
            [datetime(2024, 1, 2), datetime(2024, 1, 2, 3, 4)],
            "datetime64[us]",
        ),
        (["2024-01-02T03:00:00+02:00"], [datetime(2024, 1, 2, 1)], "datetime64[us]"),
    ],
)
def test_types_are_inferred(read, tmp_path, cells, values, dtype):
    assert read(saved([("x", "n"), *((cell, 1) for cell in cells)]))["x"] == values
    assert bl.read(tmp_path / "data.csv").take([0])["x"].dtype == dtype


@pytest.mark.parametrize(
    "cell",
    [
        "1/2/24",
        "1/2/2024 3:00 PM",
        "01/02/2024",
        "2.1.2024 10:30",
        "2 Jan 2024",
        "(1.5)",
        "5 kg",
        "\uff11\uff12",
    ],
)
def test_what_only_looks_like_a_date_or_a_number_is_text_with_a_warning(read, cell):
    with pytest.warns(UserWarning, match=f"line 2: .*{re.escape(cell)}.*types="):
        assert read(f"x,n\n{cell},1\n")["x"] == [cell]
    assert read(f"x,n\n{cell},1\n", types={"x": str})["x"] == [cell]


def test_a_row_of_totals_is_kept_and_pointed_out(read):
    with pytest.warns(UserWarning, match="line 4: 'Total' looks like a row of totals"):
        assert read("x,n\na,1\nb,2\nTotal,3\n")["n"] == [1, 2, 3]
    assert read("x,n\na,1\nTotal,3\n", types={"x": str})["n"] == [1, 3]


def test_a_large_id_beside_a_gap_stays_exact(read):
    assert read(f"id,n\n{2**60 + 1},1\n,2\n")["id"] == [2**60 + 1, None]


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [("1", "2.5", [1.0, 2.5]), ("", "2", [None, 2]), ("1.500", "2,5", [1500.0, 2.5])],
)
def test_a_type_may_change_late(read, monkeypatch, early, late, expected):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 1 << 14)
    column = read("x;n\n" + f"{early};1\n" * FILLER + f"{late};1\n")["x"]
    assert column == [expected[0]] * FILLER + [expected[1]]


@pytest.mark.parametrize("late", ["n/a", "007", "0x1F"])
def test_a_late_word_turns_numbers_back_into_their_text(read, monkeypatch, late):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 1 << 14)
    text = "x,n\n" + "1.50,1\n" * FILLER + f"{late},1\n"
    with pytest.warns(UserWarning, match=f"line {FILLER + 2}: .*'{late}'.*missing="):
        assert read(text)["x"] == ["1.50"] * FILLER + [late]
    assert read(text, missing=[late])["x"][-2:] == [1.5, None]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("101,OFF\n102,NOT\n", "line 1.*names=", {"names": ["x", "y"]}, [101, 102]),
        ("hi,pos\nho,neg\nha,pos\n", "names=", {"names": ["x", "y"]}, ["hi", "ho", "ha"]),
        ("NA,3\n1,2\n", "names=", {"names": ["x", "y"], "missing": "NA"}, [None, 1]),
        ("?,a\n1,b\n2,c\n", "names=", {"names": ["x", "y"], "missing": "?"}, [None, 1, 2]),
        ("a.jpg,cat\nb/c.JPG,dog\n", "names=", {"names": ["x", "y"]}, ["a.jpg", "b/c.JPG"]),
        ("id_017,cat\nid_4,dog\n", "names=", {"names": ["x", "y"]}, ["id_017", "id_4"]),
        (
            "a,it was a long dull film\nb,I would go and see it\n",
            "names=",
            {"names": ["x", "y"]},
            ["a", "b"],
        ),
        (
            "# n,x,y\n1,a,unknown\n2,b,3\n",
            "line 1 or line 2",
            {"skip_rows": 0, "missing": "unknown"},
            ["a", "b"],
        ),
        (
            "1,,\n2,a,b\n3,4,c\n5,6,d\n",
            "line 1 or line 2",
            {"names": ["x", "y", "z"], "types": str},
            ["1", "2", "3", "5"],
        ),
        ('x,y\n"12,2054",a\n', "types=", {"types": {"x": list[int]}}, [[12, 2054]]),
        ("x,2019\na,5\n", "header=True", {"header": True}, ["a"]),
        ("x,x\n1,2\n", "named 'x'.*names=", {"names": ["x", "y"], "header": True}, [1]),
        ("Title,\nx,y\na,b\n", "skip_rows=1", {"skip_rows": 1}, ["a"]),
        ("Title\nx,y\na,b\n", "line 2.*skip_rows=", {"skip_rows": 1}, ["a"]),
        ("x;y\n1,234;a\n", "line 2: '1,234'.*decimal=", {"decimal": ","}, [1.234]),
        ("x;y\n1.234;a\n", "line 2: '1.234'.*decimal=", {"decimal": ","}, [1234]),
        ('x,y\n"1,234",a\n', "decimal=", {"decimal": "."}, [1234]),
        ("x\ty\n8,20\ta\n", "types=", {"types": {"x": str}}, ["8,20"]),
        ('x\ty\n"hi"\t1\n', "line 2.*quoted=", {"quoted": False}, ['"hi"']),
        ('x\ty\n"a\t1\nb"\t2\n', "line 2.*quoted=", {"quoted": False}, ['"a', 'b"']),
        ('x\ty\n"a ""b"""\t1\n5" c\t2\n', "line 3.*quoted=", {"quoted": True}, ['a "b"', '5" c']),
        ('x,y\n"a,1\nb 5" c,2\n', "line 2.*quoted=False", {"quoted": False}, ['"a', 'b 5" c']),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(read, text, message, options, expected):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read(text)
    assert read(text, **options)["x"] == expected


def test_other_columns_settle_the_decimal_mark(read):
    assert read("x;y\n1.234;0,5\n") == {"x": [1234], "y": [0.5]}
    assert read("x;y\n1,234;0,5\n") == {"x": [1.234], "y": [0.5]}
    assert read("x;y\n1,234;0.5\n") == {"x": [1234], "y": [0.5]}
    assert read("x,y\n1.234,a\n")["x"] == [1.234]


def test_tsv_keeps_stray_quotes_and_undoes_a_spreadsheets(read, blocks):
    texts = ['"opens', "plain", 'a 5" screen', '"both"']
    assert read("x\tn\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv")["x"] == texts
    for texts in (['say "hi"', "b"], ["two\nlines", "b"], ["a\tb", "c"], ["a, b", "c"]):
        rows = [("x", "n"), *((text, 1) for text in texts)]
        assert (
            read(saved(rows, dialect="excel-tab").replace("a, b", '"a, b"'), "a.tsv")["x"] == texts
        )


def test_odd_but_sound_layouts(read):
    assert read('x,y\n5" screen,"a,b"\n') == {"x": ['5" screen'], "y": ["a,b"]}
    assert read(",x\n0,a\n1,b\n") == {"column_1": [0, 1], "x": ["a", "b"]}
    assert read("x,y\n") == {"x": [], "y": []}
    with pytest.warns(UserWarning, match="line 5: an empty row above"):
        assert read('x\n1\n""\n\n3\n') == {"x": [1, None, 3]}
    assert read('x\na;b\n"c,d"\n') == {"x": ["a;b", "c,d"]}
    assert read("x\na, b\nc, d\n", "a.tsv") == {"x": ["a, b", "c, d"]}
    assert read("x,y\n1,2\n", names=["x", "y"]) == {"x": [1], "y": [2]}
    assert read("x:y\n1:2\n", delimiter=":", columns=["y"]) == {"y": [2]}


@pytest.mark.parametrize("before", [0, FILLER])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a\nb,1\n", "has 1 field,"),
        ("a,1,2\nb,1\n", "has 3 fields"),
        ("a", "has 1 field,"),
        ('a,"cut', "not close"),
    ],
)
def test_a_bad_row_gives_its_line(read, monkeypatch, before, row, message):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 1 << 14)
    with pytest.raises(ValueError, match=f"data.csv, line {before + 5}: .*{message}"):
        read('x,y\n"two\nlines",1\n\n' + "a,1\n" * before + row)


def test_a_quoted_tsv_that_is_cut_short_is_refused(read):
    with pytest.raises(ValueError, match=r"line 3.*not close"):
        read('n\tx\n1\t"a ""b"""\n2\t"cut', "a.tsv")


def test_limits(read, monkeypatch):
    assert len(read("x,n\n" + "a" * (5 << 20) + ",1\n")["x"][0]) == 5 << 20
    with pytest.raises(ValueError, match="line 1: over the limit of 100,000 columns"):
        read("a," * 100_000 + "a\n")
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("batchline.files.text.MAX_ROW_BYTES", 1 << 20)
    for row in ("a" * (2 << 20), '"' + "a,1\n" * (1 << 19)):
        with pytest.raises(ValueError, match=r"line 3: .*limit of 1 MiB"):
            read("x,n\na,1\n" + row)


@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        (["2024-02-30", "2024-02-01"], 0),
        (["2024-01-02T00:00:00Z", "2024-01-02T00:00:00"], 1),
        (["2024-01-02", "2024-01-03 10:00", "NaT"], 2),
        (["True", "False", "NA"], 2),
        (["NA"] * 600 + ["1.5", "NA"], 0),
        (["1.5", "2,5", "3.5"], 1),
    ],
)
def test_a_cell_that_turns_its_column_into_text_is_named(read, cells, odd):
    with pytest.warns(UserWarning, match=f"line {odd + 2}: .*text, because '{cells[odd]}'"):
        assert read(saved([("x", "n"), *((cell, 1) for cell in cells)]))["x"] == cells


def test_lists_of_labels_stay_text_beside_decimal_points(read):
    assert read('x,y\n"1,2",0.5\n3,1.5\n')["x"] == ["1,2", "3"]


@pytest.mark.parametrize("text", ["x\n1\n\n3\n", "x,y\n1,1\n,\n3,3\n"], ids=["Polars", "pandas"])
def test_an_empty_row_may_be_missing_values(read, monkeypatch, blocks, text):
    monkeypatch.setattr("batchline.files.layout.SAMPLE_BYTES", 1)
    with pytest.warns(UserWarning, match="line 4: an empty row .*empty_rows=True"):
        assert read(text)["x"] == [1, 3]
    assert read(text, empty_rows=False)["x"] == [1, 3]
    assert read(text, empty_rows=True)["x"] == [1, None, 3]
    with pytest.raises(ValueError, match="line 4: 'x'"):
        read(text.replace("3", "x"), empty_rows=True, types=int, header=True)
    assert read("x\n1\n3\n\n\n")["x"] == [1, 3]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_repeated_header_is_pointed_out(read, mark):
    with pytest.warns(UserWarning, match="line 4: this row repeats the header"):
        assert len(read(f"x,y\na,b\nc,d\n{mark}x,y\ne,f\n")["x"]) == 4


def test_names_match_a_header_in_any_case(read):
    assert read("Text,Label\na,b\n", names=["text", "label"]) == {"text": ["a"], "label": ["b"]}


def test_a_number_type_follows_the_files_decimal_mark(read):
    assert read("x;y\n1.500;1,5\n2.250;2\n", types=float) == {"x": [1500, 2250], "y": [1.5, 2]}
    with pytest.raises(ValueError, match=r"line 2: '1.500'.*decimal="):
        read("x;y\n1.500;1\n", types="float32")


def test_thousands_marks_leave_integers_integers(read):
    for text in ('x,y\n"1,200",0.5\n', "x;y\n1.200;0,5\n"):
        assert repr(read(text)["x"]) == "[1200]"


def test_early_rows_settle_a_late_thousands_mark(read, monkeypatch):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 1 << 14)
    column = read("x;n\n0.5;1\n" + "1;1\n" * FILLER + "1,200;1\n")["x"]
    assert (column[0], column[-1]) == (0.5, 1200)


def test_spaces_after_delimiters_go_with_names_too(read, tmp_path):
    found = read("31, red, yes\n45, dark blue, no\n", "adult.data", names=["n", "hue", "label"])
    frame = pd.read_csv(tmp_path / "adult.data", names=[*found], skipinitialspace=True)
    assert found == frame.to_dict("list")


@pytest.mark.parametrize("text", ["# of items,y\nfew,a\n2,b\n3,c\n", "# id,y\na,b\nc,2\nd,3\n"])
def test_a_header_that_starts_like_a_comment_is_not_dropped(read, text):
    with pytest.raises(ValueError, match="line 1 or line 2"):
        read(text)
    assert len(read(text, skip_rows=0, types=str)["y"]) == 3


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_double_colons(read, blocks, end):
    rows = [[1, "Up: Two, The", "A|B"], [2, '"Big Nights" Cats', "B|C"], [3, 'a 5" disk', "A"]]
    text = "".join("::".join(map(str, row)) + end for row in rows)
    for options in ({"delimiter": "::"}, {"format": "csv"}):
        found = read(text, "movies.dat", names=["id", "title", "tags"], **options)
        assert [*map(list, zip(*found.values(), strict=True))] == rows
    with pytest.raises(ValueError, match=r"line 1.*looks like data"):
        read(text)
    with pytest.raises(ValueError, match=r"line 4: .*has 2 fields.*'::'"):
        read(text + "4::cut", names=["id", "title", "tags"], delimiter="::")
    assert read("a::b\nc::d\n", names=["x"]) == {"x": ["a::b", "c::d"]}


@settings(max_examples=25)
@given(data=st.data())
def test_aligned_columns_against_pandas(tmp_path_factory, data):
    number = st.integers(-9999, 9999).map(lambda n: n / 4)
    rows = data.draw(st.lists(st.tuples(number, number, st.integers(0, 99)), min_size=1))
    end = data.draw(st.sampled_from(["\n", "\r\n", "  \n"]))
    path = tmp_path_factory.mktemp("aligned") / "housing.data"
    path.write_bytes("".join(f"{a:9.2f} {b:<9.2f} {c:3}{end}" for a, b, c in rows).encode())
    expected = pd.read_csv(path, sep=r"\s+", names=[*"abc"]).to_dict("list")
    assert plain(bl.read(path, names=[*"abc"])) == expected


def test_runs_of_spaces_and_tabs_on_request(read):
    text = '18.0   8\t"ford  torino"\n9.5 4\t\tsaab\n'
    expected = {"a": [18, 9.5], "b": [8, 4], "c": ["ford  torino", "saab"]}
    assert read(text, names=[*"abc"], delimiter=r"\s+") == expected
    with pytest.raises(ValueError, match=re.escape(r"delimiter=r'\s+'")):
        read("a   b\n", names=[*"ab"], delimiter=" ")
    assert read("home town\n12 Main\n7 Elm\n", header=True) == {"home town": ["12 Main", "7 Elm"]}


@pytest.mark.parametrize("mark", ["\t", " "])
@pytest.mark.parametrize("gap", ["", "\r"])
@pytest.mark.parametrize("first", [['"', "so"], ["the", '"', '""', "kettle"]])
def test_a_quote_that_is_a_word(read, blocks, mark, gap, first):
    sentences = [first, ["boils", '"', "now"]]
    text = f"{gap}\n".join("".join(f"{word}{mark}O{gap}\n" for word in s) for s in sentences)
    found = read(text, names=["word", "tag"], delimiter=mark)
    assert found["word"] == first + sentences[1]


@pytest.mark.parametrize("above", ["Title\n\n", "x,y\n" + "1,2\n" * FILLER], ids=len)
def test_too_many_columns_further_down(read, above):
    with pytest.raises(ValueError, match=f"line {above.count(chr(10)) + 1}: over the limit"):
        read(above + "a," * 200_000 + "a\n")


def test_skipped_rows_may_span_blocks(read, blocks):
    with pytest.raises(ValueError, match=r"line 53: .*has 1 field"):
        read("note\n" * 50 + "x,y\n1,2\n3\n", skip_rows=50)
