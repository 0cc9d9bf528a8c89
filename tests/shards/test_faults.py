"""A fault costs time, heals, or ends in an error that names the URL and the remedy."""

import json
import os
import pickle
import traceback

import numpy as np
import psutil
import pytest

import batchline as bl
from batchline.blocks import StorageError
from batchline.numpy import DataLoader
from tests.helpers import assert_same, run_python
from tests.shards.writers import batch_of, everything, numbers_in, write_rows, write_shards
from tests.storage.server import KEY, SECRET
from tests.storage.test_cache import held_in

URL = "s3://bucket/data"


@pytest.mark.parametrize("fault", [429, 500, 502, 503, "cut", "stall"])
def test_passing_faults_cost_no_data(fault, data, server):
    write_shards(data, "parquet")
    options = {**server.options, "client_options": {"read_timeout": "500ms"}}
    shards = bl.Shards(URL, storage_options=options)
    server.faults.extend([fault] * 3)
    assert shards[0]["cls"] == 0 and not server.faults
    assert shards._stored_blocks().transfers().retries >= 1
    server.faults.extend([fault, None] * 4)
    assert_same(everything(shards), batch_of("parquet", range(150)))


@pytest.mark.parametrize("where", ["local", "s3", "no If-Match", "weak ETag", "fsspec"])
@pytest.mark.parametrize("harm", ["changed", "short", "missing"])
@pytest.mark.parametrize("kind", ["tar", "npy"])
def test_a_file_that_is_no_longer_as_it_was(kind, harm, where, data, server):
    options, path, urls = write_shards(data, kind), data / f"part-1.{kind}", str(data)
    server.heeds_if_match = where != "no If-Match"
    if where == "fsspec":
        options = {**options, "filesystem": pytest.importorskip("fsspec").filesystem("file")}
    elif where == "weak ETag":
        server.etag, urls = 'W/"{}"', f"{server.url}/bucket/data/part-{{0..2}}.{kind}"
    elif where != "local":
        options, urls = {**options, "storage_options": server.options}, URL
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


def shown(caught):
    return "".join(traceback.format_exception(caught.value))


def test_wrong_keys(data, server):
    write_shards(data, "tar")
    with pytest.raises(
        StorageError, match=f"access to {URL}.* was denied. Check the keys"
    ) as caught:
        bl.Shards(URL, storage_options={**server.options, "access_key_id": KEY.upper()})
    assert KEY.upper() not in shown(caught) and len(server.requests) == 1


def test_a_lasting_fault_is_named_and_quotes_no_key(data, server):
    write_shards(data, "tar")
    shards = bl.Shards(URL, storage_options={**server.options, "retry_config": {"max_retries": 1}})
    server.faults.extend([500] * 3)
    with pytest.raises(StorageError, match=r"data/part-0\.tar .*500.*Check the network") as caught:
        shards[0]
    assert KEY not in shown(caught)
    assert shards[0]["cls"] == 0


def test_mistakes_about_the_server(data, server):
    write_shards(data, "tar")
    with pytest.raises(ValueError, match=r"storage_options= does not suit.*colour"):
        bl.Shards(URL, storage_options={**server.options, "colour": "red"})
    with pytest.raises(FileNotFoundError, match="HTTP cannot list"):
        bl.Shards(f"{server.url}/bucket/data/*.tar")
    for url in (f"{server.url}/a.tar?token={SECRET}", server.url.replace("//", f"//me:{SECRET}@")):
        with pytest.raises(ValueError, match="a password or a query") as caught:
            bl.Shards(url)
        assert SECRET not in shown(caught)
    server.has_ranges = False
    with pytest.raises(StorageError, match="answers range requests"):
        bl.Shards(f"{server.url}/bucket/data/part-0.tar")[0]


def test_keys_reach_no_state_index_or_cache(data, server, cache):
    write_shards(data, "tar")
    shards = bl.Shards(URL, storage_options=server.options)
    loader = DataLoader(shards, 50, shuffle=True, seed=0)
    texts = [json.dumps(loader.state_dict()) for _ in loader] + [repr(shards), str(loader.report())]
    texts += [f"{path} {path.is_file() and path.read_bytes()}" for path in cache.rglob("*")]
    assert not [text for text in texts if KEY in text or SECRET in text]


def test_keys_from_the_environment_as_it_is_now(data, server, monkeypatch):
    write_shards(data, "tar")
    for name, value in {**server.options, "access_key_id": "wrong"}.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    with pytest.raises(StorageError, match="denied"):
        bl.Shards(URL)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    assert len(bl.Shards(URL)) == 150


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
    with pytest.raises(ValueError, match=f"too small for {data}.*1,001 bytes"):
        shards._stored_blocks().check_room(1001)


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


def test_a_downloader_ends_with_its_parent_despite_a_fork(data, server):
    write_shards(data, "parquet")
    (data / "pickled").write_bytes(pickle.dumps(bl.Shards(URL, storage_options=server.options)))
    code = f"""
        import os, pickle, psutil, sys, time
        pickle.load(open({str(data / "pickled")!r}, "rb"))[0]
        assert "obstore" not in sys.modules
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
