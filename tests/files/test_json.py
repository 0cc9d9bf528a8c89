import json
import math
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl
from tests.files.helpers import plain, reader
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "data.jsonl")


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-02", "2024-01-03 04:05:06", "one\u2028two\x85", "007", "null"],
        [None, None, 1, 2.5],
        [[], [1], [2.5, 3]],
        [[], []],
        [[None], [None, 1], [2, None]],
        [[], [None, "a"], ["2024-01-02"]],
        [[[1, 2], [3, 4]], [[5, 6]]],
        [[[1], [2, 3]], []],
        [[{"a": 1}], [{"a": None}, {"a": 2}]],
        [{"a": "2024-01-02", "b": [1]}, {"a": None, "b": [2, 3]}],
        [True, False],
        [2**63 - 1, -5],
        [1e300, 1],
        ["[" * 100, "{" * 100 + '"'],
    ],
)
def test_values_come_back_as_they_were(read, blocks, values):
    assert read(lines(*({"x": value} for value in values))) == {"x": values}


@settings(max_examples=40)
@given(
    records=st.lists(
        st.fixed_dictionaries(
            {"ids": st.lists(st.integers(-5, 2**40), max_size=3)},
            optional={"text": st.none() | st.text(), "x": st.integers(0, 9) | st.floats(-9, 9)},
        ),
        min_size=1,
    ),
    size=st.sampled_from([40, 1 << 20]),
)
def test_against_the_json_module(tmp_path_factory, records, size):
    read = reader(tmp_path_factory.mktemp("json"), "data.jsonl")
    keys = {key for record in records for key in record}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchline.files.text.BLOCK_BYTES", size)
        assert read(lines(*records)) == {key: [row.get(key) for row in records] for key in keys}


def test_lists_become_ragged_or_fixed_columns(read, tmp_path):
    read(lines({"ids": [1, 2], "v": [1, 2.5]}, {"ids": [3], "v": [3, 4]}))
    table = bl.read(tmp_path / "data.jsonl", types={"v": ("float32", 2)})
    batch = table.take([1, 0])
    assert batch["ids"].values.tolist() == [[3, 0], [1, 2]]
    assert (batch["v"].dtype, batch["v"].tolist()) == ("float32", [[3, 4], [1, 2.5]])


def test_spacing_and_encodings_do_not_matter(read, blocks):
    text = '\n {"x": "é"} \r\n  \r\n{"x": "b"}'
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(text.encode(encoding), "DATA.JSONL") == {"x": ["é", "b"]}
    with pytest.warns(UserWarning, match="line 2: .*encoding='cp1252'"):
        assert read(text.encode("cp1252")) == {"x": ["é", "b"]}


def test_the_nan_and_infinity_that_python_writes(read, blocks):
    text = lines({"x": 1, "v": [1], "s": "NaN"}, {"x": math.nan, "v": [-math.inf], "s": "Infinity"})
    assert read(text) == {"x": [1, None], "v": [[1], [-math.inf]], "s": ["NaN", "Infinity"]}


def test_integers_that_fit_no_type_become_text(read, blocks):
    assert read(lines({"x": 1}, {"x": 2**64 + 1}))["x"] == ["1", str(2**64 + 1)]
    assert read(lines({"x": 2**53 + 1}, {"x": 0.5}))["x"] == [str(2**53 + 1), "0.5"]


def test_a_word_among_numbers(read, blocks):
    text = lines({"x": 1}, {"x": 2}, {"x": "n/a"})
    with pytest.warns(UserWarning, match="line 3: 'x' is 'n/a' here, but a number above"):
        assert read(text)["x"] == ["1", "2", "n/a"]
    assert read(text, missing=["n/a"])["x"] == [1, 2, None]
    assert read(lines({"x": "n/a"}, {"x": 1}), missing=["n/a"])["x"] == [None, 1]
    assert read(lines({"x": 1}, {"x": "2"}), types={"x": int})["x"] == [1, 2]


def test_a_key_of_mixed_shapes_can_be_kept_or_left(read, blocks):
    text = lines({"x": [1], "n": 1}, {"x": {"a": 1}, "n": 2})
    assert read(text, types={"x": str})["x"] == ["[1]", '{"a": 1}']
    assert read(text, columns=["n"]) == {"n": [1, 2]}
    assert read(lines({}, {"x": 1}, {"x": []}, {"n": 2}), columns=["n"]) == {"n": [None] * 3 + [2]}


def test_a_missing_list_is_empty_and_says_so(read):
    with pytest.warns(UserWarning, match="'ids' lacks a list in 1 of"):
        assert read(lines({"ids": [1]}, {}))["ids"] == [[1], []]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": [1', "not a JSON Lines record"),
        ('{"x": [1]}{"x": [2]}', "Extra data"),
        ('{"x":\n[1]}', "one whole object"),
        ('{"x": [1],}', "not a JSON Lines record"),
        ('{"x": [1], "x": [2]}', "twice"),
        ("null", "not an object"),
        ('[{"x": [1]}]', "an array"),
        ('{"x": [1], "y": "\\ud83d"}', "surrogate"),
        ('{"x": ' + "[" * 5000 + "]" * 5000 + "}", "limit of 32 levels"),
    ],
    ids=lambda text: text[:20],
)
@pytest.mark.parametrize("above", [1, 40])
def test_a_bad_record_gives_its_line(read, blocks, line, message, above):
    with pytest.raises(ValueError, match=f"data.jsonl, line {above + 2}: .*{message}"):
        read('{"x": [1]}\n' * above + f'\n{line}\n{{"x": [1]}}\n')


def test_data_used_as_keys(read):
    counts = [{f"word{n}": 1} for n in range(20_000)]
    assert read(lines(*({"counts": row} for row in counts))) == {"counts": counts}
    assert read(lines({"counts": counts})) == {"counts": [counts]}
    with pytest.raises(ValueError, match="20,000 different keys"):
        read(lines(*counts))


def test_values_that_are_kept_as_text_keep_their_spelling(read, blocks):
    for values in (["12345678901234", "1.10", "1e20"], ['{"a": 1}', '{"b": 2.5}'], ['[0, "PER"]']):
        assert read("".join(f'{{"x": {value}}}\n' for value in values), types=str)["x"] == values


@pytest.mark.parametrize(
    "document", [{"x": {"0": 1, "1": 2}}, {"x": [1, 2]}, {"version": 1, "x": [{"a": 1}, {"a": 2}]}]
)
def test_a_whole_document_does_not_pass_for_one_row(read, document):
    with pytest.raises(ValueError, match=r"one JSON document.*format='jsonl'"):
        read(lines(document), "data.json")
    assert read(lines(document), "data.json", format="jsonl")["x"] == [document["x"]]
    assert read(lines({"n": 1, "ids": [1, 2]}), "data.json")["n"] == [1]


def assert_exact(table, records):
    """Equal down to the order of keys, and to 1 against 1.0."""
    assert json.dumps(table.take(range(len(table)))["x"]) == json.dumps([r["x"] for r in records])


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([{"a": 1}], [{"b": 1}]),
        ([{"a": 1, "b": 2}], [{"a": 1}]),
        ([{"a": 1, "b": 2}], [{"b": 2, "a": 1}]),
        ([{"a": 1}], [{"a": 2.5}]),
        ([{"a": [2.5]}], [{"a": [1]}]),
        ([{"a": {"b": 1}}], [{"a": None}, None]),
        ([{"content": "ok"}], [{"content": [{"type": "text"}]}]),
        ({"a": 1}, {"a": 1, "b": None}),
        ({"a": 1, "b": "c"}, {"a": 1}),
        ({"a": 1}, None),
        ([[0, 3]], [[0, 3, "TAG"]]),
        ([1], 5),
        ("text", ["text"]),
        ([0.5], [2**60 + 1]),
        ([1], [2**64]),
        ([1], [True]),
    ],
    ids=str,
)
@pytest.mark.parametrize("place", [0, 20])
def test_an_irregular_value_is_what_json_loads_gives(tmp_path, blocks, usual, odd, place):
    records = [{"x": usual}] * 20
    records.insert(place, {"x": odd})
    (tmp_path / "a.jsonl").write_text(lines(*records))
    assert_exact(bl.read(tmp_path / "a.jsonl"), records)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text('a"\\[{},\né')
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=80)
@given(
    values=st.lists(VALUES, min_size=1, max_size=4),
    form=st.sampled_from(["lines", "array", "indented", "field"]),
    size=st.sampled_from([1, 1 << 20]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_value_in_any_layout(tmp_path_factory, values, form, size, encoding):
    records, folder = [{"x": [{"v": value}]} for value in values], tmp_path_factory.mktemp("json")
    text = {
        "lines": lines(*records),
        "array": json.dumps(records),
        "indented": json.dumps(records, indent=2, ensure_ascii=False),
        "field": json.dumps({"before": records, "a": {"data": []}, "data": records, "z": values}),
    }[form]
    (folder / "a.json").write_text(text, encoding, newline="\r\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchline.files.text.BLOCK_BYTES", size + 8)
        patch.setattr("batchline.files.opening.LINE_BYTES", size)
        patch.setattr("batchline.files.json_tables.FIRST_RECORDS", 1)
        field = "data" if form == "field" else None
        table = bl.read(folder / "a.json", format="json", field=field, encoding=encoding)
    bl.write(table, folder / "a.arrow")
    for copy in (table, bl.read(folder / "a.arrow"), pickle.loads(pickle.dumps(table))):
        assert_exact(copy, records)


def test_regular_objects_are_columns_unless_asked(read, tmp_path):
    records = [{"x": {"n": n, "p": n or 0.5}} for n in range(20)]
    read(lines(*records))
    batch = bl.read(tmp_path / "data.jsonl").take([0, 1])["x"]
    assert_same(batch, {"n": np.array([0, 1]), "p": np.array([0.5, 1])})
    assert_exact(bl.read(tmp_path / "data.jsonl", types=object), records)
    kind = pa.struct({"a": pa.int64(), "b": pa.string()})
    found = read(lines({"x": {"a": 1}}, {"x": {"b": "c"}}), types=kind)["x"]
    assert found == [{"a": 1, "b": None}, {"a": None, "b": "c"}]


def test_chosen_columns_pass_over_the_rest(read, blocks):
    text = lines(*({"n": n, "x": {"a": 1}, f"k{n}": [n, "a"]} for n in range(30)))
    assert read(text, columns=["n"]) == {"n": [*range(30)]}
    late = read(text + lines({"x": {"a": 1, "b": 2}}), columns=["x"])["x"]
    assert late[-2:] == [{"a": 1}, {"a": 1, "b": 2}]


def test_an_array_against_pandas(tmp_path, blocks):
    frame = pd.DataFrame({"n": range(40), "p": np.arange(40) / 4, "text": ["é]}, {", "\\"] * 20})
    for indent in (0, 2):
        frame.to_json(tmp_path / "a.json.gz", orient="records", indent=indent)
        assert plain(bl.read(tmp_path / "a.json.gz")) == frame.to_dict("list")


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ('[{"x": 1},\n{"x": 2', None, "line 2: .*cut short"),
        ('[{"x": 1},\n{"x": 2}', None, "line 2: .*cut short"),
        ('[{"x": 1}\n{"x": 2}]', None, "line 2: .*next object"),
        ('[{"x": 1},\n5, {"x": 2}]', None, "line 2: '5, .*next object"),
        ('[{"x": 1},\n]', None, "line 2: .*next object"),
        ('[{"x": 1},\n\n{"x": }]', None, "line 3: .*Expecting value"),
        ('[{"x": "a\nb"}]', None, "line 1: .*control character"),
        ('[{"x": 1}]\n[{"x": 2}]', None, "line 2: .*after the end"),
        ('[{"x": 1}]\n{"x": 2}', None, "line 2: .*after the end"),
        ('[{"x": 1}]\nmore', None, "line 2: 'more'"),
        ("[]", None, "no records"),
        ('{\n"data": [{"x": 1}]}', None, "line 1: .*field="),
        ('{"data": [{"x": 1}], "more": []}', "rows", r"arrays under \['data', 'more'\]"),
        ('{"data": [{"x": 1}]}\n{"data": [{"x": 1}]}', "data", "line 2: .*after the end"),
        ('[{"data": [{"x": 1}]}]', "data", "arrays under"),
    ],
)
def test_a_bad_document(read, blocks, text, field, message):
    with pytest.raises(ValueError, match=f"data.json.*{message}"):
        read(text, "data.json", field=field)


def test_an_array_gives_the_line_of_a_value(read, blocks):
    text = json.dumps([{"x": "1"}] * 30 + [{"x": "a"}], indent=1)
    with pytest.raises(ValueError, match="line 92: 'a' in column 'x'"):
        read(text, "data.json", types=int)


@pytest.mark.parametrize("save", [lambda records: lines(*records), json.dumps])
def test_the_limit_of_a_record(read, monkeypatch, save):
    texts = ["short"] * 20 + ["word " * 600_000, "short"]
    text = save([{"x": text} for text in texts])
    assert read(text)["x"] == texts
    monkeypatch.setattr("batchline.files.text.MAX_ROW_BYTES", 2 << 20)
    with pytest.raises(ValueError, match="over the limit of 2 MiB"):
        read(text)
