import os
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import batchline as bl
from batchline import numpy as bl_numpy
from batchline.torch import DataLoader
from tests.helpers import assert_same, run_python

SIZE = 400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.arrow"


def everything(source):
    return source.take(np.arange(len(source)))


def prepare(row):
    n = int(row["n"])
    return {
        **row,
        "labels": list(range(n % 5 if n > 40 else 2)),
        "frames": np.ones((n % 3, 2), np.float32),
        "entities": ["é"] * (n // 100),
        "note": None if n < 100 else str(n),
        "chat": [{"role": "user"}, {"tool": {"n": np.int64(n)}}][: n % 3],
        "meta": {"half": n / 2, "raw": bytes([n % 256])},
    }


def mapped():
    tags = bl.Ragged([[1] * (n // 50) for n in range(SIZE)], pad_value=-1, dtype="int16")
    table = bl.Table({"n": np.arange(SIZE), "tags": tags, "words": [["a", "b"], ["c"]] * 200})
    return table.map(prepare, rows=True, ragged={"labels": {"pad_value": -100, "side": "left"}})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda source: source,
        lambda source: source.map(lambda batch: batch),
        lambda source: source.select(slice(None)),
        lambda source: bl.concat([source.select(slice(99)), source.select(slice(99, None))]),
        lambda source: DataLoader(source, batch_size=1),
        lambda source: DataLoader(source, batch_size=7, num_workers=2, return_step=True),
        lambda source: bl_numpy.DataLoader(source, batch_size=64),
    ],
    ids=["map", "map of a map", "view", "concat", "loader", "workers", "numpy"],
)
@pytest.mark.filterwarnings("error")
def test_a_map_comes_back_as_it_batches(path, wrap):
    bl.write(wrap(mapped()), path)
    stored, expected = everything(bl.read(path)), everything(mapped())
    assert stored.pop("chat") == expected.pop("chat")
    assert_same(stored, expected)


def test_a_table_with_a_mapped_column_and_lists(path):
    ids = bl.Table({"n": range(3)})["n"].map(
        lambda n: [7] * int(n), rows=True, ragged={None: {"pad_value": 1}}
    )
    table = bl.Table({"ids": ids, "meta": [{"a": 1}, {"b": 2}, None], "words": [["a"], [], None]})
    bl.write(table, path)
    assert_same(everything(bl.read(path)), everything(table))


def test_each_row_is_computed_once_and_by_the_workers(path):
    seen = []
    table = bl.Table({"n": np.arange(5000)})
    bl.write(table.map(lambda batch: seen.extend(batch["n"].tolist()) or batch), path)
    assert seen == list(range(5000))
    pids = table.map(lambda batch: {"pid": [os.getpid()] * len(batch["n"])})
    bl.write(DataLoader(pids, batch_size=500, num_workers=2), path)
    assert len(set(bl.read(path)["pid"].tolist()) - {os.getpid()}) == 2


def test_a_seeded_loader_writes_its_epochs_in_turn(path):
    def make():
        noisy = bl.Table({"n": range(9)}).map(
            lambda r: {"x": r["n"] + bl.rng().random()}, rows=True
        )
        return DataLoader(noisy, batch_size=4, shuffle=True, seed=0)

    loader, twin = make(), make()
    for _ in range(2):
        bl.write(loader, path)
        assert bl.read(path)["x"].tolist() == [x for batch in twin for x in batch["x"].tolist()]


@pytest.mark.filterwarnings("ignore:.*[sS]kip")
def test_fillers_are_not_written(path):
    table = bl.Table({"n": range(7)})
    failing = table.map(lambda row: {"n": [0, 1, 2][row["n"] // 2 * 2]}, rows=True)
    bl.write(DataLoader(failing, batch_size=2, on_error="skip"), path)
    assert bl.read(path)["n"].tolist() == [0, 0, 2, 2]
    rows = []
    for rank in range(3):
        bl.write(DataLoader(table, batch_size=2, seed=0, shard=(rank, 3)), path)
        rows += bl.read(path)["n"].tolist()
    assert sorted(rows) == list(range(7))


def test_a_plain_dataset_and_a_transform(path):
    samples = [{"ids": [1] * n, "x": torch.ones(2)} for n in (1, 1, 2, 3)]
    padding = bl.PadCollate(pad_value=9, fields="ids")
    with pytest.warns(UserWarning, match=r"ragged=\{'ids': \{'pad_value': 9"):
        bl.write(DataLoader(samples, batch_size=2, collate_fn=padding), path)
    assert bl.read(path)["ids"].lengths.tolist() == [1, 1, 2, 3]

    def halve(batch):
        return {"ids": [[n] * n for n in batch[::2].tolist()]}

    bl.write(DataLoader(torch.arange(1, 5), batch_size=2, batch_transform=halve), path)
    assert everything(bl.read(path))["ids"].values.tolist() == [[1, 0, 0], [3, 3, 3]]


def test_memory_does_not_grow_with_the_rows(path):
    wide = bl.Table({"n": np.arange(3000)}).map(lambda b: {"x": np.ones((len(b["n"]), 10_000))})
    tracemalloc.start()
    try:
        bl.write(wide, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize(path) / 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda t: t.map(lambda r: {"n": 1 // int(r["n"] - 30)}, rows=True), ArithmeticError, "30"),
        (lambda t: t.map(lambda b: b["n"]), TypeError, "return a dict"),
        (lambda t: t.map(lambda b: (b["n"], b["n"])), TypeError, "need names"),
        (lambda t: t.map(lambda r: {"x": [{1: 2}]}, rows=True), TypeError, "column 'x'"),
        (lambda t: t.map(lambda r: {"x": object()}, rows=True), TypeError, "column 'x'"),
        (lambda t: t.select([]).map(lambda b: b), ValueError, "nothing to write"),
        (lambda t: DataLoader(t, batch_size=None), ValueError, "batch_size"),
        (lambda t: DataLoader([{"x": [1, 2]}] * 2, batch_size=2), TypeError, "PadCollate"),
    ],
)
def test_a_failure_leaves_the_old_file(path, make, error, message):
    bl.write({"n": np.arange(50)}, path)
    with pytest.raises(error, match=message):
        bl.write(make(bl.read(path)), path)
    assert os.listdir(path.parent) == [path.name] and len(bl.read(path)) == 50


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_only_a_terminal_gets_a_progress_bar(path):
    code = f"""
        import os, pty, sys, termios, batchline as bl
        bl.write({{"n": [1]}}, {str(path)!r})
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        sys.stderr = open(theirs, "w")
        bl.write(bl.Table({{"n": range(321)}}), {str(path)!r})
        print(os.read(ours, 1000))
    """
    result = run_python(code=code)
    assert "/321" in result.stdout and not result.stderr
