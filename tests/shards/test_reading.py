"""Every format, from a folder and through fsspec, alone and under a loader."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import batchline as bl
from batchline.numpy import DataLoader
from batchline.shards import reader
from batchline.sources.base import Work
from batchline.torch import DataLoader as TorchLoader
from tests.helpers import assert_same, check_resume
from tests.shards.writers import KINDS, batch_of, everything, numbers_in, write_shards, write_tar


@pytest.fixture(params=["local", "fsspec"])
def open_shards(request, data):
    """Opens the files in `data`."""

    def open_copy(**options):
        files = pytest.importorskip("fsspec").filesystem("memory")
        files.put(f"{data}/", f"memory://{data}", recursive=True)
        return bl.Shards(f"memory://{data}", filesystem=files, **options)

    return partial(bl.Shards, data) if request.param == "local" else open_copy


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_that_were_written(kind, data, open_shards):
    shards = open_shards(**write_shards(data, kind))
    assert len(shards) == 150 and len(shards._stored_blocks().counts) >= 3
    for rows in ([149], np.random.default_rng(0).integers(150, size=40), range(150), []):
        assert_same(shards.take(np.array(rows, np.int64)), batch_of(kind, rows))
    assert_same(shards[-2], {name: rows[0] for name, rows in batch_of(kind, [148]).items()})


@pytest.mark.parametrize("kind", KINDS)
def test_resume(kind, data):
    options = write_shards(data, kind)
    batches = check_resume(lambda: DataLoader(bl.Shards(data, **options), 40, True, seed=1))
    assert sorted(row for batch in batches for row in numbers_in(batch)) == sorted(
        [*range(150)] * 2
    )
    for batch in batches:
        assert_same(batch, batch_of(kind, numbers_in(batch)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*rows jump")
def test_forked_workers_read_after_their_parent_has(data, open_shards):
    write_shards(data, "parquet")
    shards = open_shards()
    assert shards[0]["cls"] == 0
    for loader in (torch.utils.data.DataLoader, TorchLoader):
        batches = [*loader(shards, 16, shuffle=True, num_workers=2, timeout=60)]
        assert sorted(row for batch in batches for row in numbers_in(batch)) == [*range(150)]


@pytest.mark.parametrize("stays_open", [True, False])
def test_any_rows_in_any_order_on_threads(data, monkeypatch, stays_open):
    monkeypatch.setattr(reader, "MAX_OPEN", 1024 if stays_open else 8)
    write_shards(data, "parquet", files=4, rows=100)
    shards, random = bl.Shards(data), np.random.default_rng(0)
    batches = [random.integers(-400, 400, size) for size in random.integers(1, 9, 300)]
    with ThreadPoolExecutor(4) as threads:
        for rows, batch in zip(batches, threads.map(shards.take, batches), strict=True):
            assert_same(batch, batch_of("parquet", rows % 400))
    for row in (400, -401, 2**62, -(2**62), -(2**63)):
        with pytest.raises(IndexError, match="out of range for 400 rows"):
            shards.take(np.array([row]))


def test_it_is_a_table(data):
    write_shards(data, "tar")
    shards = bl.Shards(data, columns=["txt", "cls"])
    assert isinstance(shards, bl.Table) and shards.column_names == ["txt", "cls"]
    assert shards["cls"].tolist() == [*range(150)]
    assert shards._work() is shards.select([1])._work() is Work.GATHER  # so it needs no workers
    assert (
        shards["cls"]._stored_blocks() is shards["txt"]._stored_blocks() is shards._stored_blocks()
    )
    wider = shards.drop("txt").with_columns({"twice": np.arange(150) * 2})
    assert_same(wider.take(np.array([7])), {"cls": np.array([7]), "twice": np.array([14])})
    assert numbers_in(everything(shards.select([9, 140, 3]).select([2, 1]))) == [3, 140]
    assert_same(everything(pickle.loads(pickle.dumps(shards))), everything(shards))


def test_images_of_a_column(data):
    files = [io.BytesIO() for _ in range(20)]
    for grey, file in enumerate(files):
        Image.new("RGB", (9, 9), (grey,) * 3).save(file, "PNG")
    write_tar(data / "a.tar", [(f"{n}.png", file.getvalue()) for n, file in enumerate(files)])
    images = bl.Images(bl.Shards(data)["png"], 4, dtype="uint8")
    assert images.take(np.array([19, 2]))[:, 0, 0, 0].tolist() == [19, 2]


@pytest.mark.parametrize("kind", ["arrow", "ipc", "bin", "npy"])
def test_local_files_that_need_no_unpacking_are_not_copied(kind, data):
    shards = bl.Shards(data, **write_shards(data, kind))
    everything(shards)
    assert (
        not shards._stored_blocks().sizes.any() and shards._stored_blocks().transfers().blocks == 0
    )


def test_splits_and_joins_are_tables_that_know_their_padding(data):
    table = bl.Table({"ids": bl.Ragged([[1], [2, 3], [4, 5, 6]], pad_value=-1, side="left")})
    bl.write(table, data / "a.arrow")
    shards = bl.Shards(data)
    part, expected = (whole.split([2, 1], seed=0)[0] for whole in (shards, table))
    assert part.column_names == ["ids"] and part._stored_blocks() is not None
    assert_same(everything(part), everything(expected))
    twice = bl.concat([shards, shards])
    assert isinstance(twice, bl.Table)
    assert_same(twice.take(np.array([0, 5])), table.take(np.array([0, 2])))


def test_derived_tables_keep_the_order_and_the_fetching_ahead(data, monkeypatch):
    write_shards(data, "parquet", files=8)
    shards, asked, expect = bl.Shards(data), [], reader.Reader.expect
    monkeypatch.setattr(reader.Reader, "expect", lambda *x: (asked.extend(x[1]), expect(*x)))
    order = [*map(numbers_in, DataLoader(shards, 20, True, seed=0))]
    for derived in (
        shards.drop("txt").with_columns({"more": np.arange(400)}),
        shards.map(lambda batch: {"cls": batch["cls"]}),
        bl.Table({"cls": shards["cls"]}),
    ):
        asked.clear()
        assert [*map(numbers_in, DataLoader(derived, 20, True, seed=0))] == order
        assert {*asked} == {*range(40)}


def test_a_map_that_gives_only_empty_lists_fetches_few_blocks_to_learn_their_kind(data):
    write_shards(data, "parquet", files=8)
    shards = bl.Shards(data)
    scores = shards.map(lambda row: [0.5] if row["cls"] == 399 else [], rows=True)
    assert scores.take(np.arange(2)).values.dtype == scores.take(np.array([399])).values.dtype
    assert shards._stored_blocks().transfers().blocks <= 4


def test_finished_blocks_close_though_the_next_were_opened_early(data, monkeypatch):
    monkeypatch.setattr(reader, "MAX_OPEN", 30)
    write_shards(data, "parquet", files=4, rows=100)
    everything(bl.Shards(data))  # so that all are in the cache
    shards = bl.Shards(data)
    blocks = shards._stored_blocks()
    blocks.expect(np.arange(20))
    shards.take(np.array([0]))
    assert len(blocks.reader()._window.blocks) == 20
    for row in range(blocks.counts[:20].sum()):
        shards.take(np.array([row]))
    assert blocks.reader()._window.blocks.keys().isdisjoint(range(4))
