import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchline as bl
from tests.files.helpers import reader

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
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert read(text.encode(encoding), "DATA.JSONL") == {"x": ["é", "b"]}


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
        ('{"x": 5}', "but a list above"),
        ('{"x": ["a"]}', "columns="),
        ('{"x": [1], "y": "\\ud83d"}', "surrogate"),
        (f'{{"x": [0.5, {2**60}]}}', "a float would round"),
        ('{"x": ' + "[" * 5000 + "]" * 5000 + "}", "limit of 32 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_record_gives_its_line(read, blocks, line, message):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{message}"):
        read(f'{{"x": [1]}}\n\n{line}\n{{"x": [1]}}\n')


def test_data_used_as_keys_is_refused(read):
    with pytest.raises(ValueError, match="20,001 different keys"):
        read(lines(*({"counts": {f"word{n}": 1}} for n in range(20_000))))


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
