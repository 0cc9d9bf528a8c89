"""Every format over S3 and HTTP, and what reading it fetches."""

import math
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import batchline as bl
from batchline.shards import indexing
from tests.helpers import assert_same
from tests.shards.test_files import PATTERNS, write_tree
from tests.shards.writers import KINDS, batch_of, everything, write_shards
from tests.stores.data import loader_of, read
from tests.stores.server import KEY, SECRET


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_that_were_written(store, tmp_path, kind, scheme):
    options = write_shards(tmp_path, kind)
    store.upload(tmp_path)
    if scheme == "s3":
        shards = bl.Shards(store.s3(f"*.{kind}"), storage_options=store.options, **options)
    else:
        shards = bl.Shards(store.http(f"part-{{0..2}}.{kind}"), **options)
    for rows in ([149], np.random.default_rng(0).integers(150, size=40), range(150)):
        assert_same(shards.take(np.array(rows)), batch_of(kind, rows))
    assert "obstore" not in sys.modules


def test_the_client_for_gcs_reads_a_public_bucket(store, upload):
    """That part of its protocol is S3's."""
    corpus, url = upload(), store.s3("*.parquet").replace("s3:", "gs:")
    shards = bl.Shards(url, storage_options={"base_url": store.relay.url, "skip_signature": True})
    assert sorted(read(loader_of(shards))) == corpus.rows


def test_patterns(store, tmp_path):
    write_tree(tmp_path)
    store.upload(tmp_path)
    for urls, expected in PATTERNS:
        shards = bl.Shards([*map(store.s3, urls)], storage_options=store.options)
        assert shards["n"].tolist() == expected


def test_each_block_is_fetched_once_whoever_asks(store, upload):
    corpus = upload("tar")
    first, second = corpus.open(), corpus.open()
    store.relay.reset()
    (blocks := first._stored_blocks()).expect(np.arange(len(blocks.counts)))
    assert_same(everything(second), everything(first))
    assert store.relay.bytes == blocks.stored_sizes.sum()


def test_only_the_chosen_columns_of_parquet_are_fetched(store, tmp_path):
    blobs = [np.random.default_rng(row).bytes(20_000) for row in range(40)]
    parquet.write_table(pa.table({"blob": blobs, "cls": range(40)}), tmp_path / "a.parquet", 10)
    store.upload(tmp_path)
    shards = bl.Shards(store.http("a.parquet"), columns=["cls"])
    assert shards["cls"].tolist() == [*range(40)]
    assert 0 < shards._stored_blocks().transfers().bytes < store.relay.bytes < 8000


@pytest.mark.parametrize("server_has", ["no etag", "weak etag"])
def test_servers_without_a_strong_etag(store, upload, server_has):
    corpus = upload("bin")
    store.relay.inject(server_has, math.inf, lambda request: True)
    shards = corpus.open("http")
    store.put(corpus.names[1], store.get(corpus.names[1]) * 2)
    assert shards[0]["tokens"][0] == 0
    with pytest.raises(OSError, match=f"{corpus.names[1]} has changed"):
        shards[300]


def test_keys_come_from_the_environment_as_it_is_now(store, upload, monkeypatch):
    corpus = upload()
    for key in ("FIRSTKEYID", store.options["access_key_id"]):
        for name, value in {**store.environment, "AWS_ACCESS_KEY_ID": key}.items():
            monkeypatch.setenv(name, value)
        store.relay.reset()
        store.relay.inject(403)
        with pytest.raises(OSError, match="denied"):
            bl.Shards(store.s3(corpus.pattern))
        assert f"Credential={key}/" in store.relay.log[0].headers["Authorization"]
    assert len(bl.Shards(store.s3(corpus.pattern))) == len(corpus.rows)


def test_keys_come_from_an_aws_profile(store, upload, monkeypatch, tmp_path):
    upload()
    place = {"endpoint": store.relay.url}
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
    (tmp_path / "credentials").write_text(f"[lab]\n{keys}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    assert bl.Shards(store.s3(), storage_options={**place, "profile": "lab"})[3]["cls"] == 3
    assert f"Credential={KEY}/" in store.relay.log[0].headers["Authorization"]
    with pytest.raises(OSError, match=r"other.*could not be found"):
        bl.Shards(store.s3(), storage_options={**place, "profile": "other"})


def test_scanning_much_data_for_an_index_is_warned_of(upload, monkeypatch):
    monkeypatch.setattr(indexing, "MUCH_TO_SCAN", 1000)
    with pytest.warns(UserWarning, match="Run `batchline index` once"):
        upload("tar").open()


def test_mistakes_about_the_server(store, upload):
    with pytest.raises(ValueError, match=r"storage_options= does not suit.*colour"):
        upload().open(storage_options={"colour": "red"})
    with pytest.raises(FileNotFoundError, match="HTTP cannot list"):
        bl.Shards(store.http("*.tar"))
