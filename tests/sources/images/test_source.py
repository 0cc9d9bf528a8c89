"""`Images` as a source: its items, its cache and its threads."""

import multiprocessing
import os
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchline as bl
from batchline.numpy import DataLoader
from batchline.sources.images import source
from batchline.sources.images.pool import spread
from tests.helpers import assert_same, run_python
from tests.sources.images.pictures import encode, photo

ITEMS = [encode(photo(120, 160, seed), "JPEG" if seed % 2 else "PNG") for seed in range(8)]
ROWS = np.arange(8)


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"blüte {row}.img" for row in ROWS]
    for path, data in zip(paths, ITEMS, strict=True):
        path.write_bytes(data)
    return paths


def test_items_may_be_paths_bytes_or_columns(paths):
    expected = bl.Images(ITEMS, 16).take(ROWS)
    names = [str(path) for path in paths]
    chunks = pa.chunked_array([ITEMS[:3], ITEMS[3:]], pa.binary())
    table = bl.Table.from_arrow(pa.table({"data": chunks, "path": names}))
    for items in paths, names, tuple(names), np.array(names), chunks, table["data"], table["path"]:
        assert_same(bl.Images(items, 16).take(ROWS), expected)
    assert_same(bl.Images(table.select([6, 1])["data"], 16).take([0, 1]), expected[[6, 1]])


def test_rows_views_and_bounds():
    images = bl.Images(ITEMS, (16, 12), dtype=torch.uint8)
    batch = images.take(ROWS)
    assert (len(images), batch.shape, batch.dtype) == (8, (8, 3, 16, 12), np.uint8)
    assert_same(images[-1], batch[7])
    assert_same(images.select([5, 2]).take([1]), batch[[2]])
    assert images.take([]).shape == (0, 3, 16, 12)
    with pytest.raises(IndexError, match="row 8"):
        images.take([8])


def test_a_stock_loader_gives_the_same_batches():
    images = bl.Images(ITEMS, 16)
    batches = list(torch.utils.data.DataLoader(images, batch_size=8))
    assert_same(batches, [torch.from_numpy(images.take(ROWS))])


@pytest.mark.parametrize("crop", ["center", "random", None])
def test_the_cache_spares_the_files_and_changes_no_batch(paths, crop):
    def loader(items, cache):
        images = bl.Images(items, 16, crop=crop, flip=True, pad=1, erase=True, cache=cache)
        return DataLoader(images, batch_size=8, seed=0)

    cached, plain = loader(paths, True), loader(ITEMS, False)
    seen = set()
    for _ in range(4):
        (batch,) = cached
        assert_same([batch], list(plain))
        seen.add(batch.tobytes())
        batch[:] = 0
        for path in paths:
            path.unlink(missing_ok=True)
    assert len(seen) == 4


@pytest.mark.parametrize("crop", ["center", "random"])
def test_the_cache_is_bounded(crop):
    images = bl.Images(ITEMS * 25, 64, crop=crop, cache=True, cache_bytes=500_000)
    bl.Images(ITEMS, 64, crop=crop).take(ROWS)
    tracemalloc.start()
    try:
        images.take(np.arange(200))
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 400_000 < kept < 600_000


def test_a_pickled_copy_leaves_the_cache_behind(paths):
    images = bl.Images(paths, 64, cache=True)
    expected, pickled = images.take(ROWS), pickle.dumps(images)
    assert len(pickled) < 64 * 64 * 3
    assert_same(pickle.loads(pickled).take(ROWS), expected)


def test_takes_may_overlap():
    images = bl.Images(ITEMS, 100, cache=True, cache_bytes=100_000, threads=3)
    expected = bl.Images(ITEMS, 100, threads=1).take(ROWS)
    orders = [np.random.default_rng(seed).permutation(8) for seed in range(24)]
    with ThreadPoolExecutor(6) as callers:
        assert_same(list(callers.map(images.take, orders)), [expected[rows] for rows in orders])


@pytest.mark.parametrize(("stored", "size", "threads"), [(32, 32, 1), (200, 32, 5), (32, 200, 5)])
def test_only_thumbnails_stay_on_one_thread(monkeypatch, stored, size, threads):
    images, asked = bl.Images([encode(photo(stored, stored))], size), []
    images.take([0])
    monkeypatch.setattr(source, "default_threads", lambda: 5)
    monkeypatch.setattr(source, "spread", lambda job, count, threads: asked.append(threads))
    images.take([0, 0])
    assert asked == [threads]


def meet_on_three_threads():
    barrier = threading.Barrier(3, timeout=30)
    spread(lambda number: barrier.wait(), 3, threads=3)
    return bl.Images(ITEMS, 16, threads=3).take(ROWS)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_jobs_run_side_by_side_before_and_after_a_fork():
    expected = meet_on_three_threads()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert_same(child.apply_async(meet_on_three_threads).get(60), expected)


def test_a_transform_moves_the_work_to_processes():
    def stamp(image):
        return np.full_like(image, os.getpid() != parent)

    parent, images = os.getpid(), bl.Images(ITEMS, 4, dtype="uint8", transform=stamp)
    with DataLoader(images, batch_size=4, num_workers=2) as loader:
        assert [batch.min() for batch in loader] == [1, 1]


def test_decoders_are_imported_on_first_use_and_work_while_python_exits(paths):
    code = """
        import atexit, sys
        import batchline as bl
        images = bl.Images(sys.argv[1:], 8, threads=2)
        assert not {"PIL", "simplejpeg"} & set(sys.modules)
        images[0]
        atexit.register(lambda: print(images.take([0, 1]).shape))
    """
    assert run_python(*paths, code=code).stdout == "(2, 3, 8, 8)\n"


def test_no_format_is_imported_on_a_decoding_thread(tmp_path):
    photo().save(tmp_path / "photo.webp")
    code = """
        import sys
        import batchline as bl
        from batchline.sources.images import source

        def spread(*arguments, real=source.spread):
            before = set(sys.modules)
            real(*arguments)
            print([name for name in set(sys.modules) - before if name.startswith("PIL")])

        source.spread = spread
        bl.Images(sys.argv[1:], 8, threads=2).take([0, 0])
    """
    assert run_python(tmp_path / "photo.webp", code=code).stdout == "[]\n"
