import pickle
import random
from collections import UserDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import batchline as bl
from batchline import Padded, Ragged, Table
from batchline.torch import DataLoader
from tests.helpers import assert_same, check_resume

TEXTS = ["a bb", "", "ccc", "dd e ffff", "g h", "ii"]


def table():
    return Table({"text": TEXTS, "n": np.arange(6)})


def sizes(text):
    return [len(word) for word in text.split()]


def of_batch(batch):
    return {"ids": [sizes(text) for text in batch["text"]], "n": batch["n"] * 2}


def of_row(row):
    return {"ids": sizes(row["text"]), "n": row["n"] * 2}


BOTH = pytest.mark.parametrize(("function", "rows"), [(of_batch, False), (of_row, True)])


@BOTH
@given(indices=st.lists(st.integers(-6, 5), min_size=1))
def test_sequences_are_padded_whatever_their_lengths(function, rows, indices):
    batch = table().map(function, rows=rows, ragged={"ids": {"pad_value": -1}}).take(indices)
    each = [torch.tensor(sizes(TEXTS[row]), dtype=torch.int64) for row in indices]
    assert type(batch["ids"]) is Padded
    assert_same(batch["ids"].values, pad_sequence(each, True, -1).numpy())
    assert batch["ids"].lengths.tolist() == [*map(len, each)]
    assert_same(batch["n"], np.arange(6)[indices] * 2)


@BOTH
def test_a_map_is_a_source(function, rows):
    mapped = table().map(function, rows=rows)
    assert [row["ids"].tolist() for row in mapped] == [*map(sizes, TEXTS)]
    assert mapped.take([])["ids"].values.shape == (0, 0)
    assert_same(pickle.loads(pickle.dumps(mapped)).take([3, 0]), mapped.take([3, 0]))
    assert mapped[mapped["n"] > 6].indices.tolist() == [4, 5]
    assert mapped.select([3, 0])["ids"].lengths.tolist() == [3, 2]
    assert [len(part) for part in mapped.split([3, 3], groups="n")] == [3, 3]
    with pytest.raises(KeyError, match=r"no column 'text'.*'ids'"):
        mapped["text"]


def test_nothing_runs_until_rows_are_read():
    calls = []
    mapped = table().map(lambda batch: calls.append(batch["n"].tolist()) or batch)
    assert (len(mapped), calls) == (6, [])
    mapped.take([4, 1])
    assert calls == [[4, 1]]


def test_a_column_of_a_map_is_whole_however_many_pieces_made_it():
    numbers = Table({"n": np.arange(3000)})
    mapped = numbers.map(lambda row: {"ids": [1] * (row["n"] % 7), "s": str(row["n"])}, rows=True)
    assert type(mapped["ids"]) is Ragged
    assert_same(mapped["ids"].lengths, np.arange(3000) % 7)
    assert mapped["s"].tolist() == [str(n) for n in range(3000)]


@pytest.mark.parametrize("rows", [False, True])
@given(indices=st.lists(st.integers(0, 2), min_size=1, max_size=4))
def test_what_a_function_leaves_alone_stays_as_it_was(rows, indices, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "kinds.jsonl"
    path.write_text(
        '{"nested": [[1], [2, 3]], "any": 1, "meta": {"a": 1}, "gap": null}\n'
        '{"nested": [[4]], "any": "x", "meta": {"a": 2}, "gap": 1.5}\n'
        '{"nested": [], "any": {"k": [1]}, "meta": {"a": 3}, "gap": 2}\n'
    )
    source = bl.read(path, types={"any": object}).with_columns(
        {
            "tags": Ragged([[1], [2, 3], []], pad_value=-100, side="left", pad_to_multiple_of=4),
            "x": np.arange(6, dtype=np.float32).reshape(3, 2),
            "t": torch.arange(3, dtype=torch.int16),
            "words": [["a"], [], ["b", "c"]],
            "text": [None, "a", None],
            "day": np.arange(3).astype("M8[D]"),
        }
    )
    assert_same(source.map(lambda x: {**x}, rows=rows).take(indices), source.take(indices))


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("row", [0, 5])
def test_empty_lists_are_what_the_other_rows_are(rows, row):
    def one(n):
        return {"words": ["w"] * int(n == 3), "scores": [0.5] * int(n == 3)}

    def all_of(batch):
        return {name: [one(n)[name] for n in batch] for name in ("words", "scores")}

    batch = table()["n"].map(one if rows else all_of, rows=rows).take([row])
    assert batch["words"] == [[]]
    assert_same(batch["scores"].values, np.zeros((1, 0)))


def test_arrays_of_a_row_are_padded_unless_told_or_stacked_before():
    def function(row):
        return {"x": row["x"] + 1, "wave": np.ones(2), "fixed": [1, 2]}

    batch = Table({"x": np.eye(2)}).map(function, rows=True, ragged={"fixed": False}).take([0, 1])
    assert [type(column) for column in batch.values()] == [np.ndarray, Padded, np.ndarray]

    def trim(row):
        return {"x": np.trim_zeros(row["x"], "b")}

    with pytest.raises(ValueError, match=r"(?s)row 1 has shape.*ragged=.*column 'x'"):
        Table({"x": np.eye(2)}).map(trim, rows=True).take([0, 1])
    trimmed = Table({"x": np.eye(2)}).map(trim, rows=True, ragged={"x": {}})
    assert trimmed.take([0, 1])["x"].lengths.tolist() == [1, 2]


def test_ragged_options_apply_to_a_column_that_is_padded_already():
    source = Table({"ids": Ragged([[1, 2, 3], [4]], pad_value=9)})
    options = {"max_length": 2, "dtype": np.int32, "side": "left"}
    batch = source.map(lambda batch: batch, ragged={"ids": options}).take([0, 1])
    assert_same(batch["ids"].values, np.array([[1, 2], [9, 4]], np.int32))


@dataclass
class Record:
    ids: Any
    name: Any


def test_containers():
    ids, numbers = Ragged([[0], [1]]).take([0, 1]), Table((np.arange(2),))
    made = numbers.map(lambda row: (Record([row[0]], "a"), {"n": row[0]}), rows=True).take([0, 1])
    assert_same((made[0].ids, made[0].name, made[1]), (ids, ["a", "a"], {"n": np.arange(2)}))
    made = numbers.map(lambda batch: UserDict(ids=batch[0][:, None].tolist())).take([0, 1])
    assert_same(made, {"ids": ids})


def test_a_batch_shares_no_memory():
    kept, words = np.zeros(6), ["a"]

    def function(batch):
        return {"a": batch["ids"], "b": batch["ids"], "kept": kept[:1], "words": [words]}

    batch = Table({"ids": Ragged([[1]])}).map(function).take([0])
    batch["a"].values[:] = batch["kept"][:] = 7
    batch["words"][0].clear()
    assert (batch["b"].values.item(), kept[0], words) == (1, 0, ["a"])


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda b: {"n": b["n"][:1]}, {}, ValueError, r"(?s)1 rows .* of 3.*filter.*column 'n'"),
        (lambda b: [b["n"], b["n"]], {}, ValueError, "as a dict or a tuple"),
        (lambda b: {"n": 1}, {}, TypeError, "column 'n'"),
        (lambda b: None, {}, TypeError, "returned None"),
        (lambda row: None, {"rows": True}, TypeError, "returned None.*filter"),
        (lambda row: {int(row["n"]): 1}, {"rows": True}, KeyError, "row 1 .* fields"),
        (lambda row: 1 // int(row["n"] - 2), {"rows": True}, ZeroDivisionError, "sample 2 "),
        (of_batch, {"ragged": {"id": {}}}, ValueError, r"names 'id'.*\['ids', 'n'\]"),
        (of_batch, {"ragged": {"ids": {"pad": 1}}}, TypeError, "(?s)'pad'.*column 'ids'"),
        (of_batch, {"ragged": {"pad_value": 1}}, TypeError, "for each column"),
        ([True], {}, TypeError, "takes a function"),
    ],
)
def test_bad_maps(function, options, error, message):
    with pytest.raises(error, match=message):
        table().map(function, **options).take([0, 1, 2])


def draws(_):
    return {"own": bl.rng().random(), "python": random.random(), "torch": torch.rand(()).item()}


def epoch(source, **options):
    batches = list(DataLoader(source, **{"batch_size": 2, "shuffle": True, "seed": 3} | options))
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def test_a_row_draws_the_same_in_any_batch_on_any_worker():
    mapped = table().map(draws, rows=True)
    expected = epoch(mapped)
    assert len(torch.cat([*expected.values()]).unique()) == 18
    assert_same(epoch(mapped, batch_size=5), expected)
    assert_same(epoch(mapped, num_workers=2), expected)
    assert_same(epoch(mapped, num_workers=2, executor="threads")["own"], expected["own"])
    assert_same(epoch(bl.concat([mapped.select([0, 1]), mapped.select([2, 3, 4, 5])])), expected)
    assert not torch.equal(epoch(mapped, seed=4)["own"], expected["own"])


def test_two_maps_of_a_row_draw_apart():
    views = Table((table().map(draws, rows=True), table().map(draws, rows=True)))
    first, second = DataLoader(views, 6, seed=0).peek()
    assert all((first[name] != second[name]).all() for name in first)


def test_a_lambda_reaches_spawned_workers():
    mapped = table().map(lambda batch: {"n": batch["n"] + bl.rng().random(len(batch["n"]))})
    assert_same(epoch(mapped, num_workers=1, multiprocessing_context="spawn"), epoch(mapped))


def test_a_random_map_resumes():
    mapped = table().map(draws, rows=True)
    check_resume(lambda: DataLoader(mapped, batch_size=2, shuffle=True, seed=0))


@BOTH
@pytest.mark.filterwarnings("ignore:.*[sS]kip")
def test_a_row_that_fails_is_skipped(function, rows):
    mapped = Table({"text": [*TEXTS[:2], None, *TEXTS[3:]], "n": range(6)}).map(function, rows=rows)
    loader = DataLoader(mapped, batch_size=6, on_error="skip")
    (batch,) = loader
    assert batch["n"].tolist() == [0, 2, 6, 8, 10]
    assert batch["ids"].lengths.tolist() == [2, 0, 3, 2, 1]
    assert [(error.index, type(error.error)) for error in loader.errors] == [(2, AttributeError)]


def test_the_source_under_a_map_is_told_the_epoch():
    class Epochs(bl.Source):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 2

        def take(self, indices):
            return np.full(len(indices), self.epoch)

    loader = DataLoader(Epochs().select([1]).map(np.negative), seed=0)
    assert [batch.item() for _ in range(3) for batch in loader] == [0, -1, -2]


def test_a_map_passes_on_what_its_source_demands():
    with pytest.raises(ValueError, match="Lanes"):
        DataLoader(bl.Lanes(np.arange(99), lanes=2, length=3).map(lambda x: x), 2, shuffle=True)
    with pytest.warns(UserWarning, match="overlap"):
        bl.Windows(np.arange(20), 3).map(np.negative).folds(2)


@given(st.lists(st.integers(0, 9), max_size=200), st.integers(0, 10))
def test_filter_keeps_what_a_loop_would(numbers, limit):
    source = Table({"n": np.array(numbers, int), "ids": Ragged([[1] * n for n in numbers])})
    expected = [row for row, n in enumerate(numbers) if n < limit]
    for view in (
        source.filter(lambda batch: batch["ids"].lengths < limit),
        source.filter(lambda batch: [n < limit for n in batch["n"].tolist()]),
        source.filter(lambda row: len(row["ids"]) < limit, rows=True),
    ):
        assert type(view) is Table and view.indices.tolist() == expected


def test_a_batchs_text_compares_row_by_row():
    kept = table().filter(lambda batch: (batch["n"] > 0) & (batch["text"] != "ccc"))
    assert kept.indices.tolist() == [1, 3, 4, 5]
    mapped = table().map(lambda batch: {**batch, "n": batch["n"] * (batch["text"] == "ii")})
    assert_same(mapped.take([2, 5]), {"text": ["ccc", "ii"], "n": np.array([0, 5])})


def test_a_view_of_a_map_computes_only_its_own_rows():
    mapped = table().map(lambda row: {"share": 12 // int(row["n"])}, rows=True)
    assert mapped.select([3, 2])["share"].tolist() == [4, 6]


@pytest.mark.parametrize("predicate", [lambda b: "" in b["text"], lambda b: b["n"], lambda b: None])
def test_a_predicate_must_judge_each_row(predicate):
    with pytest.raises(TypeError, match=r"(?s)boolean for each.*rows=True.*rows 0 to 5"):
        table().filter(predicate)
