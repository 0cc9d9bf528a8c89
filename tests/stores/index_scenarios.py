"""The saved index, and what may never be in it or in anything else that is kept or shown."""

import json
import math
import os
import pickle
import re
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pyarrow as pa
import pytest

import batchline as bl
from tests.helpers import run_python
from tests.stores.data import encoded, loader_of, read, rows_in
from tests.stores.server import KEY, SECRET

TOKEN = "made-up-token-91c7"


def save_index(corpus, name=None, *arguments):
    """Runs `batchline index`, and returns the name of the index on the store."""
    store = corpus.store
    result = run_python(
        *("-c", "from batchline.cli import main; main()", "index"),
        *(store.s3(name or corpus.pattern), *arguments),
        env=os.environ | store.environment | {"BATCHLINE_CACHE": f"{corpus.cache}-of-the-indexer"},
    )
    assert_no_secret(result.stdout + result.stderr)
    (name,) = {*store.names()} - {*corpus.names}
    return name


def assert_no_secret(text):
    text = text if isinstance(text, str) else text.decode("latin-1")
    assert not [secret for secret in (KEY, SECRET, TOKEN) if secret in text], text


def test_48_nodes_that_start_together_on_an_index_make_one_request_each(store, upload, tmp_path):
    corpus = upload("tar", files=16, each=16)
    save_index(corpus, corpus.range)
    store.relay.reset()
    store.relay.inject(503, times=24)

    def start(node):
        cache = tmp_path / f"node{node}"
        return len(bl.Shards(store.s3(corpus.range), cache=cache, storage_options=store.options))

    with ThreadPoolExecutor(48) as nodes:
        assert [*nodes.map(start, range(48))] == [len(corpus.rows)] * 48
    assert len(store.relay.log) == 48 + 24


def test_with_a_pattern_an_index_costs_a_listing_more_and_sees_new_files(store, upload, tmp_path):
    corpus = upload("tar")
    save_index(corpus)
    store.relay.reset()
    shards = corpus.open()
    assert len(store.relay.log) == 2
    assert sorted(read(loader_of(shards))) == corpus.rows
    store.put("0-999.tar", encoded("tar", [5000]))
    assert sorted(read(loader_of(corpus.open()))) == [*corpus.rows, 5000]


def test_a_stale_index_never_gives_a_wrong_row(store, upload):
    corpus = upload("jsonl", first=1000)
    save_index(corpus, corpus.range)
    store.put(corpus.names[3], encoded("jsonl", others := [*range(5000, 5256)]))
    shards = bl.Shards(store.s3(corpus.range), cache=corpus.cache, storage_options=store.options)
    with pytest.raises(OSError, match=f"{store.s3(corpus.names[3])}.*batchline index"):
        read(loader_of(shards))
    with pytest.warns(UserWarning, match="batchline index"):
        assert sorted(read(loader_of(corpus.open()))) == corpus.rows[:768] + others


def test_indexing_goes_on_where_it_was_stopped(store, upload):
    corpus = upload("tar", files=8)
    store.relay.inject(403, math.inf, lambda request: corpus.names[-1] in request.path)
    with pytest.raises(OSError, match="denied"):
        corpus.open()
    store.relay.reset()
    assert len(corpus.open()) == len(corpus.rows)
    assert store.relay.bytes < corpus.bytes / 4


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_index_is_versioned_data_and_is_never_unpickled(store, upload, tmp_path):
    corpus = upload()
    whole = store.get(name := save_index(corpus))
    table = pa.ipc.open_file(whole).read_all()
    ((key, header),) = table.schema.metadata.items()
    assert json.loads(header)["version"] == 1
    later = table.replace_schema_metadata({key: json.dumps(json.loads(header) | {"version": 2})})
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), later.schema) as writer:
        writer.write_table(later)
    for data, remedy in [
        (sink.getvalue(), "Upgrade"),
        (pickle.dumps(_Trap(str(tmp_path / "trap"))), "batchline index"),
        (whole[:-100], "batchline index"),
        (whole.replace(b"0-001", b"0-002"), "batchline index"),
    ]:
        store.put(name, data)
        with pytest.raises(ValueError, match=f"{re.escape(store.s3(name))}.*{remedy}"):
            corpus.open()
    assert not (tmp_path / "trap").exists()


def test_credentials_reach_no_state_index_cache_report_or_command_line(store, upload, capfd):
    corpus = upload()
    shards = corpus.open()
    loader = loader_of(bl.Mix({"a": shards}, {"a": 1}), num_workers=2, executor="processes")
    with loader:
        batch, step = next(iter(loader))
        commands = [child.cmdline() for child in psutil.Process().children(recursive=True)]
        shown = [
            loader.state_dict(),
            loader.report(),
            loader,
            step,
            shards,
            shards["txt"],
            commands,
        ]
    assert rows_in(batch)
    assert_no_secret(" ".join(f"{each} {each!r}" for each in shown) + "".join(capfd.readouterr()))
    assert_no_secret(store.get(save_index(corpus)))
    for path in corpus.cache.rglob("*"):
        assert_no_secret(path.read_bytes() if path.is_file() else str(path))


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("status", [400, 401, 403, 404, 412, 500])
def test_credentials_reach_no_error_though_the_server_quotes_them(store, upload, status, scheme):
    corpus = upload()
    options = {
        "client_options": {"default_headers": {"X-Api-Key": TOKEN}},
        "retry_config": {"max_retries": 0, "retry_timeout": timedelta(seconds=1)},
    }
    shards = corpus.open(scheme, storage_options=options)
    store.relay.inject(status, math.inf, lambda request: True)
    for attempt in (
        lambda: read(loader_of(shards)),
        lambda: corpus.open(scheme, storage_options=options),
    ):
        with pytest.raises(OSError, match=store.folder) as caught:
            attempt()
        assert_no_secret("".join(traceback.format_exception(caught.value)))
        assert_no_secret(pickle.dumps(caught.value))


def test_credentials_reach_no_error_about_a_url_or_an_option(store, upload):
    corpus = upload()
    for attempt in (
        lambda: bl.Shards(store.signed(corpus.names[0])),
        lambda: bl.Shards(store.http(corpus.range).replace("//", f"//{KEY}:{SECRET}@")),
        lambda: corpus.open(storage_options={"secret_acess_key": SECRET}),
        lambda: corpus.open(storage_options={"secret_access_key": SECRET.encode()}),
        lambda: corpus.open(storage_options={"aws_secret_access_key": SECRET}),
    ):
        with pytest.raises((OSError, TypeError, ValueError)) as caught:
            attempt()
        assert_no_secret("".join(traceback.format_exception(caught.value)))
