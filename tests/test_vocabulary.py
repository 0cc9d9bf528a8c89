import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import Table, Vocabulary
from tests.helpers import assert_same

VERSION_1 = """{
 "format": "batchline.Vocabulary",
 "version": 1,
 "unknown": "<unk>",
 "tokens": [
  "<pad>",
  "<unk>",
  "naïve",
  "7",
  7
 ]
}
"""
TEXT = [["b", "c", "a", "b"], [], ["c", "d", "b"]]
texts = st.lists(st.lists(st.text("abé", max_size=2), max_size=6), max_size=6)


@given(texts)
def test_ids_follow_falling_count_then_string_order(lines):
    words = [word for line in lines for word in line]
    expected = sorted(sorted(set(words)), key=words.count, reverse=True)
    vocabulary = Vocabulary.build(iter(line) for line in lines)
    assert list(vocabulary) == expected
    assert [vocabulary.decode(row) for row in vocabulary.encode(map(iter, lines))] == lines


@given(texts, texts)
def test_unseen_words_become_unknown_and_are_never_dropped(known, lines):
    vocabulary = Vocabulary.build(known, unknown="?")
    ids = {token: number for number, token in enumerate(vocabulary.tokens)}
    expected = [[ids.get(word, ids["?"]) for word in line] for line in lines]
    assert [row.tolist() for row in vocabulary.encode(lines)] == expected
    assert [vocabulary.ids(line).tolist() for line in lines] == expected
    assert [[vocabulary[word] for word in line] for line in lines] == expected


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, "bcad"),
        ({"specials": ["_", "a"]}, "_abcd"),
        ({"min_count": 2}, "bc"),
        ({"specials": ["_"], "unknown": "?", "max_size": 3}, "_?b"),
        ({"specials": ["?", "_"], "unknown": "?"}, "?_bcad"),
        ({"unknown": "c"}, "bcad"),
        ({"unknown": "d", "max_size": 2}, "db"),
        ({"unknown": "d", "min_count": 2}, "dbc"),
    ],
)
def test_build_options(options, tokens):
    assert Vocabulary.build(TEXT, **options).tokens == tuple(tokens)


def test_encode_gives_a_ragged_with_its_options():
    batch = Vocabulary.build(TEXT).encode(TEXT, pad_value=-1, max_length=2).take([0, 1])
    assert_same(batch.values, np.array([[0, 1], [-1, -1]]))


@pytest.mark.parametrize(
    "labels",
    [
        ["y", None, "x", "y"],
        ["y", float("nan"), "x", "y"],
        pd.Series(["y", None, "x", "y"], dtype="string"),
        Table({"label": ["y", None, "x", "y"]})["label"],
    ],
)
def test_missing_labels(labels):
    vocabulary = Vocabulary.build([labels], unknown="?")
    assert vocabulary.tokens == ("?", "y", "x")
    assert_same(vocabulary.ids(labels), np.array([1, -100, 2, 1]))
    assert vocabulary.ids(labels, missing=-1)[1] == -1
    assert vocabulary.ids(labels, missing="unknown").tolist() == [1, 0, 2, 1]


def test_missing_labels_need_an_unknown_token_to_become():
    assert Vocabulary([7, 8, 0], unknown=0).ids([None, 7], missing="unknown").tolist() == [2, 0]
    with pytest.raises(ValueError, match="make it with unknown="):
        Vocabulary(["a"]).ids(["a"], missing="unknown")
    with pytest.raises(ValueError, match=r"missing=vocabulary\['a'\]"):
        Vocabulary(["a"]).ids([None], missing="a")


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
def test_integer_labels(kind):
    vocabulary = Vocabulary.build([kind([30, 10, 9, 30])])
    assert vocabulary.tokens == (30, 9, 10)
    assert vocabulary.ids(kind([10, 30])).tolist() == [2, 0]
    assert vocabulary.decode(kind([[1], [2]])) == [[9], [10]]


@given(st.lists(st.text(st.characters(), max_size=3) | st.integers(), unique=True))
def test_save_and_load(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "vocabulary.json"
    vocabulary = Vocabulary(tokens, unknown=tokens[-1] if tokens else None)
    vocabulary.save(path)
    assert Vocabulary.load(path) == vocabulary == pickle.loads(pickle.dumps(vocabulary))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_version_1_loads(tmp_path, encoding):
    (tmp_path / "saved").write_text(VERSION_1, encoding, newline="\r\n")
    vocabulary = Vocabulary.load(tmp_path / "saved")
    assert vocabulary.tokens == ("<pad>", "<unk>", "naïve", "7", 7)
    assert vocabulary["new"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("the\ncat\n", "is not a saved Vocabulary"),
        (VERSION_1[:-9], "is not a saved Vocabulary.*line"),
        (json.dumps({"the": 0}), "was not written by Vocabulary.save"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (VERSION_1.replace("<pad>", "7"), "damaged.*'7' 2 times"),
        (VERSION_1.replace("tokens", "words"), "no list of tokens"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, text, message):
    (tmp_path / "saved").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=f"saved .*{message}"):
        Vocabulary.load(tmp_path / "saved")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v: v["z"], KeyError, "'z' is not in the vocabulary.*unknown="),
        (lambda v: v.encode([["a"], ["a", "z"]]), KeyError, r"'z' \(in sequence 1\)"),
        (lambda v: v.ids(["a", "z"]), KeyError, r"'z' \(in row 1\)"),
        (lambda v: v.encode(["a b"]), TypeError, r"text.split\(\)"),
        (lambda v: v.ids("ab"), TypeError, "must be a list"),
        (lambda v: v.decode([-100]), IndexError, "no token has id -100"),
        (lambda v: v.decode([4]), IndexError, "no token has id 4"),
        (lambda v: v.decode([1.0]), TypeError, "ids are integers"),
        (lambda v: v.build(["a", "b"]), TypeError, r"\[labels\]"),
        (lambda v: v.build(TEXT, specials="<pad>"), TypeError, "specials must be a list"),
        (lambda v: v.build(TEXT, specials=["_"], unknown="?", max_size=1), ValueError, "no room"),
        (lambda _: Vocabulary(["a", "a"]), ValueError, "'a' 2 times"),
        (lambda _: Vocabulary({"a", "b"}), TypeError, "sorted"),
        (lambda _: Vocabulary({"a": 1, "b": 0}), ValueError, "ids"),
        (lambda _: Vocabulary([b"a"]), TypeError, "a string or an int"),
        (lambda _: Vocabulary(["a"], unknown="?"), ValueError, "one of the tokens"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(Vocabulary.build(TEXT))


@pytest.mark.parametrize("column", [pa.array, lambda rows: pa.chunked_array([rows])])
def test_arrow_columns_do_not_turn_into_unknown_words(column):
    lines = column([["b", "a", "b"], []])
    vocabulary = Vocabulary.build(lines, unknown="<unk>")
    assert [row.tolist() for row in vocabulary.encode(lines)] == [[1, 2, 1], []]
    assert vocabulary.encode([column(["a", "z"])])[0].tolist() == [2, 0]
    assert vocabulary.ids(column(["a", None])).tolist() == [2, -100]
    assert vocabulary.decode(column([2, 1])) == ["a", "b"]


@pytest.mark.parametrize("token", [b"a", torch.tensor(5), pa.scalar("a"), ("a", "b")], ids=repr)
def test_what_is_no_token_does_not_pass_for_an_unknown_word(token):
    vocabulary = Vocabulary(["<unk>", "a", 5], unknown="<unk>")
    with pytest.raises(TypeError, match="a string or an int"):
        vocabulary[token]
    with pytest.raises(TypeError, match="a string or an int"):
        vocabulary.ids(["a", token])
    with pytest.raises(TypeError, match="a string or an int"):
        vocabulary.encode([[], [token]])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_decodes_without_its_padding(side):
    vocabulary, lines = Vocabulary(["a", "b"]), [["b"], [], ["a", "b"]]
    assert vocabulary.decode(vocabulary.encode(lines, side=side).take([0, 1, 2])) == lines
