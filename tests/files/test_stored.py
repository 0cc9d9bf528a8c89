import os
import pickle
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import batchline as bl
from batchline.files.base import Options
from batchline.files.scanning import Scan
from batchline.sources.arrow_types import PART_BYTES, plain_parts
from batchline.torch import DataLoader
from tests.files.helpers import plain
from tests.helpers import assert_same, check_resume, run_python


def sample(start, stop):
    rows = range(start, stop)
    return pa.table(
        {
            "n": pa.array(rows, pa.int32()),
            "ids": pa.array([[n] * (n % 5) for n in rows], pa.list_(pa.uint16())),
            "pair": pa.array([[n, -n] for n in rows], pa.list_(pa.float32(), 2)),
            "text": [None if n % 7 == 3 else f"row {n}" for n in rows],
            "odd": [n % 2 == 1 for n in rows],
            "gaps": [None if n % 3 == 1 else n for n in rows],
            "words": [["w"] * (n % 3) + [str(n)] for n in rows],
        }
    )


def save(table, path, form="file", rows=10):
    if form == "parquet":
        return pq.write_table(table, path, row_group_size=rows)
    options = pa.ipc.IpcWriteOptions(compression="zstd" if form == "compressed" else None)
    new = pa.ipc.new_stream if form == "stream" else pa.ipc.new_file
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=rows)


FORMS = ["file", "stream", "compressed", "parquet"]


@pytest.mark.parametrize("form", FORMS)
def test_shards_of_many_record_batches(tmp_path, form):
    for number, (start, stop) in enumerate([(0, 35), (35, 36), (36, 100)]):
        save(sample(start, stop), tmp_path / f"shard-{number}", form)
    save(sample(0, 5).slice(0, 0), tmp_path / "shard-3", form)
    table, rows = bl.read(tmp_path / "shard-*"), np.random.default_rng(0).permutation(100)
    assert plain(table.select(rows)) == sample(0, 100).take(rows).to_pydict()
    assert_same(table.take(rows), bl.Table.from_arrow(sample(0, 100)).take(rows))


def test_a_mapped_table_is_pickled_as_its_path(tmp_path):
    for number in range(2):
        save(
            sample(number * 20_000, (number + 1) * 20_000), tmp_path / f"{number}.arrow", rows=9000
        )
    table = bl.read(tmp_path / "*.arrow")
    once = pickle.dumps(table)
    twice = pickle.dumps(pickle.loads(once))
    assert max(len(once), len(twice)) < 20_000
    assert_same(pickle.loads(twice).take([39_999, 3, 1]), table.take([39_999, 3, 1]))


def test_batches_are_fresh_memory_and_resume(tmp_path):
    save(sample(0, 20), tmp_path / "a.arrow", rows=7)
    table = bl.read(tmp_path / "a.arrow")
    for batch in check_resume(lambda: DataLoader(table, batch_size=6, shuffle=True, seed=0)):
        batch["n"].zero_(), batch["ids"].values.zero_()
    assert plain(table) == sample(0, 20).to_pydict()


def test_spawned_workers_map_the_file_themselves(tmp_path):
    save(sample(0, 20), tmp_path / "a.arrow", rows=7)
    table = bl.read(tmp_path / "a.arrow")
    options = {"num_workers": 1, "executor": "processes", "multiprocessing_context": "spawn"}
    with DataLoader(table, batch_size=6, **options) as loader:
        assert_same(list(loader), list(DataLoader(table, batch_size=6)))


def test_times_batch_as_counts_of_their_unit_in_torch(tmp_path):
    times = pa.array([1_700_000_000_000], pa.timestamp("ms", "Asia/Tokyo"))
    save(pa.table({"at": times, "day": pa.array([3], pa.date32())}), tmp_path / "a.arrow")
    (batch,) = DataLoader(bl.read(tmp_path / "a.arrow"))
    assert_same(batch, {"at": torch.tensor([1_700_000_000_000]), "day": torch.tensor([3])})


def test_shards_widen_to_one_type_or_are_refused(tmp_path):
    save(pa.table({"x": pa.array([1], pa.int32()), "s": [None]}), tmp_path / "0.arrow")
    save(pa.table({"s": ["a"], "x": [2**60 + 1]}), tmp_path / "1.parquet", "parquet")
    assert plain(bl.read(tmp_path / "*")) == {"x": [1, 2**60 + 1], "s": [None, "a"]}
    for value, culprit in (("text", "2.arrow"), (0.5, "1.parquet")):
        save(pa.table({"x": [value], "s": ["b"]}), tmp_path / "2.arrow")
        with pytest.raises(ValueError, match=f"{culprit} differs .* type"):
            bl.read(tmp_path / "*")


@pytest.mark.parametrize("form", FORMS)
def test_a_file_cut_anywhere_is_refused(tmp_path, form):
    save(sample(0, 30).select(["n", "text"]), tmp_path / "whole", form)
    whole = (tmp_path / "whole").read_bytes()
    for size in range(0, len(whole), 8):
        (tmp_path / "cut.arrow").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cut.arrow is (cut short|empty)"):
            bl.read(tmp_path / "cut.arrow")


@pytest.mark.parametrize("items", [["a", "b", "c"], [1, 2, 3]])
def test_damaged_offsets_raise(tmp_path, items):
    path = tmp_path / "a.arrow"
    save(pa.table({"x": [items[:2], items[2:]]}), path)
    good, bad = (np.array([0, middle, 3], np.int32).tobytes() for middle in (2, 1 << 30))
    path.write_bytes(path.read_bytes().replace(good, bad, 1))
    with pytest.raises(ValueError, match=r"(?i)offset"):
        bl.read(path).take([0])


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("form", ["file", "parquet"])
@pytest.mark.filterwarnings("ignore:.*PyExtensionType")
def test_reading_never_unpickles(tmp_path, form):
    payload = pickle.dumps(MakesFolder(str(tmp_path / "unpickled")), 0)
    extension = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": payload,
    }
    schema = pa.schema([pa.field("x", pa.int64(), metadata=extension)])
    save(pa.table([[1]], schema=schema), tmp_path / "a.arrow", form)
    assert plain(bl.read(tmp_path / "a.arrow")) == {"x": [1]}
    (tmp_path / "b.arrow").write_bytes(payload)
    with pytest.raises(ValueError, match="another format"):
        bl.read(tmp_path / "b.arrow")
    assert not (tmp_path / "unpickled").exists()


def test_version_1_of_the_stored_format_stays_readable():
    table = bl.read(Path(__file__).with_name("version_1.arrow"))
    assert plain(table) == {
        "tokens": [[5, 6, 7], [], [8]],
        "frames": [[[0.5, 1.5]], [[2.5, 3.5], [4.5, 5.5]], []],
        "image": [[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8, 9], [10, 11]]],
        "text": ["naïve", None, ""],
        "flag": [True, False, True],
        "at": [datetime(2024, 1, 2, 3, 4, 5), None, datetime(1969, 12, 31)],
        "meta": [{"id": 1, "raw": b"\x00"}, {"id": 2, "raw": b""}, {"id": 3, "raw": b"\xff"}],
    }
    expected = np.array([[5, 6, 7], [1, 1, 8]], np.uint16)
    np.testing.assert_array_equal(table.take([0, 2])["tokens"].values, expected, strict=True)


def test_version_2_of_the_stored_format_stays_readable():
    assert plain(bl.read(Path(__file__).with_name("version_2.arrow"))) == {
        "n": [1, 2, 3],
        "value": [[{"a": 1}, {"b": 2.5}], "naïve", None],
    }


def test_a_later_version_is_refused(tmp_path):
    save(sample(0, 1).replace_schema_metadata({"batchline.version": "3"}), tmp_path / "a.arrow")
    with pytest.raises(ValueError, match=r"version 3 .* Upgrade"):
        bl.read(tmp_path / "a.arrow")


@pytest.mark.parametrize("form", FORMS)
def test_a_pandas_index_that_only_metadata_holds(tmp_path, form):
    frame = pd.DataFrame({"x": range(25)}, pd.RangeIndex(100, 50, -2, name="id"))
    save(pa.Table.from_pandas(frame), tmp_path / "a.arrow", form)
    assert plain(bl.read(tmp_path / "a.arrow")) == frame.reset_index().to_dict("list")
    assert plain(bl.read(tmp_path / "a.arrow", columns=["id"])) == {"id": [*frame.index]}
    save(pa.Table.from_pandas(frame).slice(5), tmp_path / "b.arrow", form)
    assert bl.read(tmp_path / "b.arrow").column_names == ["x"]


def test_shards_may_lay_out_their_text_differently(tmp_path):
    texts = [pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.string_view()), ["c"]]
    for number, text in enumerate(texts):
        save(pa.table({"x": text}), tmp_path / f"{number}.arrow")
    assert plain(bl.read(tmp_path / "*")) == {"x": ["a", "b", "c"]}


def test_sparks_far_dates(tmp_path):
    table = pa.table({"at": [datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    assert plain(bl.read(tmp_path / "a")) == table.to_pydict()


def test_shards_in_two_time_zones(tmp_path):
    for number, zone in enumerate(["Asia/Tokyo", "Europe/Paris"]):
        save(pa.table({"at": pa.array([number], pa.timestamp("s", zone))}), tmp_path / f"{number}")
    assert_same(bl.read(tmp_path / "*").take([0, 1]), {"at": np.array([0, 1], "M8[s]")})


def test_a_stream_in_the_legacy_format(tmp_path):
    table, options = sample(0, 5), pa.ipc.IpcWriteOptions(use_legacy_format=True)
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    assert plain(bl.read(tmp_path / "a.arrow")) == table.to_pydict()


@pytest.mark.parametrize("claimed", [0, 2, 9])
def test_row_groups_are_trusted_over_the_footer(tmp_path, claimed):
    pq.write_table(pa.table({"n": range(6)}), path := tmp_path / "a.parquet")
    whole, total = path.read_bytes(), b"\x16%c\x19\x1c"  # twice the rows, then one row group
    assert whole.count(total % 12) == 1
    path.write_bytes(whole.replace(total % 12, total % (2 * claimed)))
    assert plain(bl.read(path)) == pq.read_table(path).to_pydict() == {"n": [*range(6)]}


def test_more_shards_than_file_descriptors(tmp_path):
    for number in range(200):
        save(pa.table({"n": [number]}), tmp_path / f"{number}.arrow")
    code = f"""
        import pickle, resource, batchline as bl
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        table = pickle.loads(pickle.dumps(bl.read({str(tmp_path / "*")!r})))
        assert table["n"].tolist() == list(range(200))
    """
    run_python(code=code)


@pytest.mark.parametrize("name", ["text", "categories", "lists of text", "numbers"])
def test_tightly_packed_parquet_is_unpacked_in_small_parts(tmp_path, name):
    column = pa.DictionaryArray.from_arrays(np.arange(2000) // 1000, ["a", "b" * 100_000])
    if name == "lists of text":
        column = pa.ListArray.from_arrays(np.arange(2001), column)
    if name == "numbers":
        column = pa.ListArray.from_arrays(np.arange(2001) * 5000, np.zeros(10**7, np.int64))
    options = {"store_schema": name == "categories"}
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet", **options)

    tables = Scan.of_paths(tmp_path / "a.parquet", Options()).run(list)
    parts = [part["x"].chunks for table in tables for part in plain_parts(table)]
    sizes = [pa.concat_arrays(chunks).nbytes for chunks in parts]
    assert sum(map(len, tables)) == 2000 and sum(sizes) > 80e6 and max(sizes) < 2 * PART_BYTES
    assert max(table.nbytes for table in tables) < 4 * PART_BYTES
