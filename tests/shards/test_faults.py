"""A fault costs time, heals, or ends in an error that names the URL and the remedy."""

import os

import numpy as np
import psutil
import pytest

import batchline as bl
from batchline.blocks import StorageError
from batchline.numpy import DataLoader
from tests.helpers import assert_same, run_python
from tests.shards.writers import batch_of, everything, numbers_in, write_rows, write_shards
from tests.storage.test_cache import held_in


@pytest.mark.parametrize("where", ["local", "fsspec"])
@pytest.mark.parametrize("harm", ["changed", "short", "missing"])
@pytest.mark.parametrize("kind", ["tar", "npy"])
def test_a_file_that_is_no_longer_as_it_was(kind, harm, where, data):
    options, path, urls = write_shards(data, kind), data / f"part-1.{kind}", str(data)
    if where == "fsspec":
        options = {**options, "filesystem": pytest.importorskip("fsspec").filesystem("file")}
    os.utime(path, (1, 1))
    shards = bl.Shards(urls, **options)
    write_rows(path, kind, range(100, 150))
    if harm != "changed":
        os.truncate(path, 100) if harm == "short" else path.unlink()
    assert numbers_in(shards.take(np.array([0]))) == [0]
    problem = "is missing. Put it back" if harm == "missing" else "has changed.*Put it back"
    with pytest.raises(StorageError, match=f"data/part-1.{kind} {problem}"):
        shards[99]


def test_a_missing_file_is_not_skipped(data):
    write_shards(data, "parquet")
    loader = DataLoader(bl.Shards(data), 10, on_error="skip")
    (data / "part-1.parquet").unlink()
    with pytest.raises(StorageError, match=r"part-1\.parquet is missing"):
        list(loader)


@pytest.mark.parametrize("damage", [lambda data: data[:9], lambda data: bytes(len(data))])
def test_damaged_cache_files_heal(damage, data, cache):
    write_shards(data, "parquet")
    everything(bl.Shards(data))
    for path in (*(cache / "blocks").iterdir(), cache / "used"):
        path.write_bytes(damage(path.read_bytes()))
    assert_same(everything(bl.Shards(data)), batch_of("parquet", range(150)))


def test_data_many_times_the_limit(data, cache):
    write_shards(data, "parquet", files=10, rows=300)
    shards = bl.Shards(data, cache_limit="100kB")
    for rows in (*np.arange(3000).reshape(-1, 25), np.arange(0, 3000, 30)):
        assert_same(shards.take(rows), batch_of("parquet", rows))
        assert held_in(cache) <= 100_000
    assert shards._stored_blocks().transfers().refetches
    assert len([*(cache / "blocks").glob("*.index")]) == 1


def test_a_limit_that_is_too_small(data):
    write_shards(data, "parquet")
    shards = bl.Shards(data, cache_limit=1000)
    with pytest.raises(StorageError, match=r"part-0.parquet takes .* cache_limit=1,000. Raise"):
        shards[0]
    with pytest.raises(ValueError, match=f"too small for {data}.*1,125 bytes"):
        shards._stored_blocks().check_room(1000)


def test_a_downloader_that_is_killed_is_replaced(data):
    write_shards(data, "parquet")
    code = f"""
        import numpy as np, psutil, batchline as bl
        shards = bl.Shards({str(data)!r})
        for block in (0, 1):
            shards._stored_blocks().expect(np.array([block]))
            while not (children := psutil.Process().children()): pass
            children[0].kill()
            print(shards[10 * block]["cls"])
    """
    assert run_python(code=code).stdout.split() == ["0", "10"]


def test_a_downloader_ends_with_its_parent_despite_a_fork(data):
    write_shards(data, "parquet")
    code = f"""
        import os, psutil, time, batchline as bl
        bl.Shards({str(data)!r})[0]
        print(psutil.Process().children()[0].pid, flush=True)
        if child := os.fork():
            print(child, flush=True)
            os.kill(os.getpid(), 9)
        os.closerange(0, 3)
        time.sleep(100)
    """
    result = run_python(code=code, check=False, timeout=60)  # it waits for the shared stderr
    assert result.returncode == -9, result.stderr
    psutil.Process(int(result.stdout.split()[1])).kill()
