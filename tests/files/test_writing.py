import os
import pickle
import signal
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import batchline as bl
from tests.files.helpers import plain
from tests.helpers import assert_same, run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.arrow"


def mixed(size=200):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 6, size)
    return bl.Table(
        {
            "ids": bl.Ragged([range(n) for n in lengths], dtype="int32", pad_value=-1, side="left"),
            "frames": bl.Ragged(
                [rng.random((n, 2), np.float32) for n in lengths], pad_value=np.nan
            ),
            "cast": bl.Ragged.from_flat(
                np.ones(size, "f4"), range(size + 1), dtype="f8", pad_value=2
            ),
            "image": rng.integers(0, 256, (size, 2, 3), np.uint8),
            "half": rng.random(size).astype(np.float16),
            "flag": rng.random(size) < 0.5,
            "text": [None if n < 20 else "é" * n for n in range(size)],
            "at": np.arange(size).astype("datetime64[s]"),
            "meta": {"n": np.arange(size), "raw": [bytes([n % 256]) for n in range(size)]},
        }
    )


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -3), slice(0)])
def test_tables_and_views_come_back_as_they_were(path, monkeypatch, rows):
    monkeypatch.setattr("batchline.files.saving.BATCH_BYTES", 2000)
    monkeypatch.setattr("batchline.writing.tables._SMALL_BYTES", 0)
    table = mixed().select(rows)
    bl.write(table, path)
    everything = np.arange(len(table))
    assert_same(bl.read(path).take(everything), table.take(everything))
    assert pa.ipc.open_file(path).num_record_batches > 1 or not len(table)


def test_arrow_types_survive_a_round_trip(path):
    data = pa.table(
        {
            "gaps": pa.array([1, None], pa.int8()),
            "big": [2**60 + 1, None],
            "pair": pa.array([None, [1, 2]], pa.list_(pa.float32(), 2)),
            "words": pa.array([["a"], None], pa.large_list(pa.large_string())),
            "price": [Decimal("1.10"), None],
            "nothing": [None, None],
        }
    )
    bl.write(bl.Table.from_arrow(data), path)
    assert pa.ipc.open_file(path).read_all().equals(data)


def test_tensors_and_other_sources_are_stored_as_their_rows(path):
    series = np.arange(5.0)
    ragged = bl.Ragged([torch.ones(n) for n in (1, 2, 3)], max_length=2)
    bl.write({"t": torch.arange(3), "r": ragged, "w": bl.Windows(series, 3)}, path)
    windows = [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert plain(bl.read(path)) == {"t": [0, 1, 2], "r": [[1], [1, 1], [1, 1]], "w": windows}


def test_what_we_save_opens_elsewhere(path, tmp_path):
    import datasets

    table = mixed(30).drop("frames")
    bl.write(table, path)
    expected = plain(table)
    assert pa.ipc.open_file(path).read_all().to_pydict() == expected
    assert pl.read_ipc(path).to_dict(as_series=False) == expected
    assert [row.tolist() for row in pd.read_feather(path)["ids"]] == expected["ids"]
    assert datasets.Dataset(pa.ipc.open_file(pa.memory_map(str(path))).read_all())[:] == expected


def test_parts_are_written_as_they_come(path, monkeypatch):
    monkeypatch.setattr("batchline.files.saving.BATCH_BYTES", 1 << 16)
    held = []

    def parts():
        for number in range(100):
            held.append(pa.total_allocated_bytes())
            yield {"text": [f"{number:1000}"] * 50}
        yield pd.DataFrame({"text": ["last"]})

    bl.write(parts(), path)
    assert bl.read(path)["text"].tolist()[-2:] == [f"{99:1000}", "last"]
    assert max(held) - held[0] < 500_000 < os.path.getsize(path) / 10


def test_onto_the_file_being_read(path):
    bl.write({"n": np.arange(10_000)}, path)
    path.chmod(0o640)
    link = path.with_name("link.arrow")
    link.symlink_to(path)
    old = bl.read(path)
    bl.write(old.select(slice(None, None, -2)), link)
    assert bl.read(path)["n"].tolist() == list(range(9_999, 0, -2))
    assert old["n"].tolist() == pickle.loads(pickle.dumps(old))["n"].tolist() == list(range(10_000))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("setup", "ending", "status"),
    [
        ("", "os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))", "", 1),
    ],
    ids=["killed", "out of space"],
)
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, setup, ending, status):
    bl.write({"n": [1]}, path)
    code = f"""
        import os, resource, signal, numpy as np, batchline as bl
        def parts():
            yield {{"n": np.arange(5_000_000)}}
            {ending}
        {setup}
        bl.write(parts(), {str(path)!r})
    """
    result = run_python(code=code, check=False)
    assert result.returncode == status
    assert status < 0 or "is as it was" in result.stderr
    assert os.listdir(path.parent) == [path.name] and plain(bl.read(path)) == {"n": [1]}


@pytest.mark.parametrize("unnamed_files", [True, False])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"n": [1]}, {"m": [1]}], r"from row 1 has the columns \['m'\]"),
        ([{"n": [1]}, {"n": [0.5]}], "'n' is double from row 1"),
        ([{"n": [1]}, {"n": ["1"]}], "same dtype"),
        ([{"n": np.ones(1, np.float32)}, {"n": [0.1]}], "values would change"),
        ([], "nothing to write"),
        (bl.Table(([1], [2])), "need names"),
        (bl.Ragged([[1]]), "takes a Table"),
        ({"z": np.array([1j])}, "column 'z'"),
    ],
)
def test_what_cannot_be_stored_is_refused(path, monkeypatch, unnamed_files, data, message):
    if not unnamed_files:
        monkeypatch.delattr("os.O_TMPFILE")
    bl.write({"n": [7]}, path)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        bl.write(data, path)
    assert os.listdir(path.parent) == [path.name] and plain(bl.read(path)) == {"n": [7]}


def test_mistaken_paths(tmp_path):
    for name, message in (("a.csv", "end .* in .arrow"), ("no/a.arrow", "folder"), ("", "folder")):
        with pytest.raises((OSError, ValueError), match=message):
            bl.write({"n": [1]}, tmp_path / name)


@pytest.mark.parametrize("wrap", [dict, pa.table, pa.record_batch])
def test_parts_may_reuse_their_memory(path, wrap):
    def parts():
        buffer = np.empty(2, np.int64)
        for number in range(3):
            buffer[:] = number
            yield wrap({"n": buffer})

    bl.write(parts(), path)
    assert plain(bl.read(path)) == {"n": [0, 0, 1, 1, 2, 2]}


def test_an_empty_part_has_no_say_in_the_types(path):
    bl.write([{"n": [], "s": []}, {"n": [1], "s": ["a"]}, {"n": [], "s": []}], path)
    assert_same(bl.read(path).take([0]), {"n": np.array([1]), "s": ["a"]})


@pytest.mark.parametrize("dtype", ["M8[10s]", "M8[m]", "M8[M]", "M8[2D]", "m8[D]", "m8[5ms]"])
def test_times_in_units_that_arrow_lacks(path, dtype):
    times = np.array([3, -1], dtype)
    bl.write({"at": times}, path)
    assert (bl.read(path).take([0, 1])["at"] == times).all()


def test_polars_lists_of_categories(path):
    bl.write(pl.DataFrame({"x": pl.Series([["a"], ["b"]], dtype=pl.List(pl.Categorical))}), path)
    assert plain(bl.read(path)) == {"x": [["a"], ["b"]]}


def test_a_list_of_tensors(path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2))
    data = pa.table({"x": pa.ListArray.from_arrays([0, 1, 3], tensors)})
    bl.write(data, path)
    rows = np.arange(12).reshape(3, 2, 2).tolist()
    assert plain(bl.read(path)) == {"x": [rows[:1], rows[1:]]}


def test_only_json_needs_version_2_and_other_readers_get_its_text(path, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1, "x": [1, "é"]}\n{"n": 2}\n', "utf-8")
    table = bl.read(tmp_path / "a.jsonl")
    for part, version in ((table.drop("x"), b"1"), (table, b"2")):
        bl.write(part, path)
        assert pa.ipc.open_file(path).schema.metadata[b"batchline.version"] == version
        assert plain(bl.read(path)) == plain(part)
    assert pa.ipc.open_file(path).schema.field("x").type.extension_name == "arrow.json"
    assert pd.read_feather(path)["x"][0] == pl.read_ipc(path)["x"][0] == '[1, "é"]'


@pytest.mark.filterwarnings("error")
def test_files_that_were_written_with_other_padding_are_warned_of(tmp_path):
    paths = [tmp_path / "0.arrow", tmp_path / "1.arrow"]
    for path, pad_value in zip(paths, [7, -100], strict=True):
        bl.write(bl.Table({"ids": bl.Ragged([[1], [2, 3]], pad_value=pad_value)}), path)
    with pytest.warns(UserWarning, match=r"1\.arrow was written with other padding for 'ids'"):
        table = bl.read(paths)
    assert table.take([2, 3])["ids"].values.tolist() == [[1, 7], [2, 3]]
    with pytest.warns(UserWarning, match="other padding"):
        bl.read(paths, ragged={"ids": {"side": "left"}})
    table = bl.read(paths, ragged={"ids": {"pad_value": -100}})
    assert table.take([0, 1])["ids"].values.tolist() == [[1, -100], [2, 3]]
