"""A fault costs time and never data, or ends in an error that names the URL and a remedy."""

import itertools
import math
import os
import random
import re
import shutil
from datetime import timedelta

import fsspec
import pytest

import batchline as bl
from batchline.ordering import laps
from batchline.shards import base
from tests.stores.data import FORMATS, encoded, loader_of, read, rows_in, tar_of, text_of

PASSING = (429, 500, 502, 503, "drop", "cut", "silence", "stall")
SHORT_WAITS = {"init_backoff": timedelta(milliseconds=5), "max_backoff": timedelta(milliseconds=20)}
HASTY = {
    "client_options": {"read_timeout": "500ms"},
    "retry_config": {"backoff": {**SHORT_WAITS, "base": 2}},
}
WORKERS = {"num_workers": 2, "executor": "processes"}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(base, "BLOCK_BYTES", 16 << 10)


def says(url, remedy):
    return pytest.raises((OSError, ValueError), match=f"(?s){re.escape(url)}.*({remedy})")


def blocks_in(cache):
    return sorted(
        path for path in cache.rglob("*") if path.is_file() and path.stat().st_size > 9999
    )


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_changes_no_batch_and_is_counted(store, upload, tmp_path, fault, scheme):
    corpus = upload()
    expected = read(loader_of(corpus.open(scheme, cache=tmp_path / "calm")))
    loader = loader_of(corpus.open(scheme, storage_options=HASTY))
    store.relay.inject(fault, times=3, where=lambda request: corpus.names[2] in request.path)
    assert read(loader) == expected
    assert sorted(expected) == corpus.rows
    assert store.relay.faults == 3
    assert loader.report().transfers.retries > 0


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_in_a_listing_loses_no_file(store, upload, fault):
    corpus = upload()
    store.relay.inject(fault, times=2, where=lambda request: "list-type" in request.path)
    assert len(corpus.open(storage_options=HASTY)) == len(corpus.rows)
    assert store.relay.faults == 2


def test_answers_that_break_off_on_a_server_without_etags(store, upload):
    corpus = upload("bin", files=1, each=64)
    store.relay.inject("no etag", math.inf, lambda request: request.method == "HEAD")
    shards = corpus.open("http")
    store.relay.inject("cut, no etag", times=4)
    store.relay.inject("no etag", math.inf)
    assert sorted(read(loader_of(shards))) == corpus.rows


def test_an_fsspec_filesystem_that_does_not_retry_is_asked_again(store, upload):
    corpus = upload("bin")
    loader = loader_of(corpus.open("http", filesystem=fsspec.filesystem("http")))
    for fault in (503, "cut"):
        store.relay.inject(fault, times=2)
    assert sorted(read(loader)) == corpus.rows
    assert loader.report().transfers.retries == 4


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_indexed_and_read_while_a_third_of_all_requests_fail(store, upload, format):
    corpus, turns = upload(format), itertools.cycle([True, False, False])
    faults = itertools.cycle(("cut", 502, "drop", 503, 429, 500))
    store.relay.inject(lambda: next(faults), math.inf, lambda request: next(turns))
    assert sorted(read(loader_of(corpus.open(storage_options=HASTY)))) == corpus.rows
    assert store.relay.faults >= 2


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["inline", "workers"])
def test_sporadic_502s_do_not_end_a_run_with_the_default_settings(store, upload, options):
    """Nor do four in a row, for the first request."""
    corpus, rng = upload(files=8), random.Random(0)
    store.relay.inject(502, times=4)
    store.relay.inject(502, times=12, where=lambda request: rng.random() < 0.3)
    assert sorted(read(loader_of(corpus.open(), **options))) == corpus.rows
    assert store.relay.faults > 8


def test_an_outage_is_an_error_after_which_the_state_loses_no_row(store, upload):
    corpus = upload(files=8, each=256, group=16)
    impatient = {"retry_config": {**HASTY["retry_config"], "max_retries": 2}}
    shards, rows = corpus.open(storage_options=impatient), []
    store.relay.inject(503, math.inf, lambda request: len(rows) > 500)
    with loader_of(shards, on_error="skip") as loader, says(store.s3("0-"), "Check"):
        for batch, _ in loader:
            rows += rows_in(batch)
    store.relay.reset()
    assert 500 < len(rows) < len(corpus.rows)
    assert sorted(rows + read(loader_of(shards, state=loader.state_dict()))) == corpus.rows


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("harm", ["changed", "short", "missing"])
def test_an_object_that_is_harmed_after_opening_is_named_and_never_skipped(
    store, upload, format, harm
):
    corpus = upload(format, files=2, first=1000)
    shards, name = corpus.open(), corpus.names[1]
    match harm:
        case "changed":  # to as many bytes, in most formats
            store.put(name, encoded(format, [row + 5000 for row in corpus.rows[256:]]))
        case "short":
            store.put(name, store.get(name)[:1000])
        case "missing":
            store.delete(name)
    with says(store.s3(name), "Put it back"):
        read(loader_of(shards, on_error="skip"))


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["inline", "workers"])
def test_a_change_is_noticed_on_a_server_that_ignores_conditions(store, upload, options):
    corpus = upload("bin")
    shards, name = corpus.open("http"), corpus.names[1]
    store.put(name, encoded("bin", corpus.rows[:256]))
    store.relay.inject("no conditions", math.inf)
    with says(store.http(name), "has changed"):
        read(loader_of(shards, on_error="skip", **options))


def test_a_change_between_a_cut_and_its_retry_never_joins_two_versions(store, upload):
    corpus = upload("bin", files=1, each=64)
    shards, (name,) = corpus.open("http"), corpus.names

    def change(request):
        store.put(name, encoded("bin", [row + 5000 for row in corpus.rows]))
        return True

    store.relay.inject("cut", times=2)
    store.relay.inject("no conditions", math.inf, change)
    with says(store.http(name), "has changed"):
        read(loader_of(shards))


def test_a_warm_cache_never_stands_in_for_an_object_that_was_written_again(store, upload):
    corpus = upload("bin", files=1)
    read(loader_of(corpus.open()))
    store.put(corpus.names[0], encoded("bin", others := [row + 5000 for row in corpus.rows]))
    assert sorted(read(loader_of(corpus.open()))) == others


@pytest.mark.parametrize("format", FORMATS)
def test_an_object_that_was_uploaded_short_is_named_on_opening(store, upload, format):
    corpus = upload(format, files=2)
    whole = store.get(name := corpus.names[1])
    store.put(name, whole[: len(whole) // 2 | 1])
    with pytest.raises(ValueError, match=re.escape(store.s3(name))):
        corpus.open()


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_gap_in_a_range_of_names_is_named_on_opening(store, upload, scheme):
    corpus, url = upload(), getattr(store, scheme)
    store.delete(corpus.names[2])
    options = store.options if scheme == "s3" else None
    with pytest.raises(FileNotFoundError, match=re.escape(url(corpus.names[2]))):
        bl.Shards(url(corpus.range), cache=corpus.cache, storage_options=options)


def test_wrong_keys_are_an_error_without_a_retry(store, upload):
    corpus = upload()
    if store.server.kind == "moto":  # it takes any key
        store.relay.inject(403, math.inf)
    with says(store.s3(), "Check the keys"):
        corpus.open(storage_options={"secret_access_key": "not the secret"})
    assert [request.status for request in store.relay.log] == [403]


def test_keys_that_expire_in_a_run_are_an_error(store, upload):
    shards = upload().open()
    store.relay.inject(403, math.inf)
    with says(store.s3("0-"), "Check the keys"):
        read(loader_of(shards, on_error="skip", **WORKERS))


def test_a_server_without_ranges_is_named(store, upload):
    corpus = upload()
    store.relay.inject("no ranges", math.inf)
    with says(store.http("0-"), "range requests"):
        read(loader_of(corpus.open("http")))
    assert len(store.relay.log) < 8 * len(corpus.names)


def test_a_disk_that_fills_before_the_limit_is_reached_costs_no_row(upload, disk, monkeypatch):
    monkeypatch.setattr(laps, "_OPEN_BYTES", 256 << 10)
    corpus = upload("bin", files=8, each=2048)
    shards = corpus.open(cache=disk(corpus.bytes * 3 // 4))
    assert sorted(read(loader_of(shards))) == corpus.rows


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(store, upload, disk):
    corpus, folder = upload(each=512, group=512), disk(1 << 20)
    shards = corpus.open(cache=folder / "cache")
    (folder / "other").write_bytes(bytes(shutil.disk_usage(folder).free))
    with says(store.s3(), f"{folder}.*Free some space"):
        read(loader_of(shards, on_error="skip"))
    with says(store.s3("0-"), f"{folder}.*Free some space"):
        shards[0]
    (folder / "other").unlink()
    assert sorted(read(loader_of(shards))) == corpus.rows


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a flipped bit": _flip,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "removed": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_cache_heals_when_every_file_in_it_is_damaged(upload, damage):
    corpus = upload()
    expected = read(loader_of(corpus.open()))
    for path in [*corpus.cache.rglob("*")]:
        if path.is_file() and path.stat().st_size:
            DAMAGE[damage](path)
    assert read(loader_of(corpus.open())) == expected


def test_only_the_damaged_blocks_are_fetched_again(store, upload):
    corpus = upload()
    expected = read(loader_of(corpus.open()))
    first, second, third, *_ = blocks_in(corpus.cache)
    _flip(first)
    shutil.copy2(second, third)  # a whole block, but of other rows
    shards = corpus.open()
    store.relay.reset()
    assert read(loader_of(shards)) == expected
    assert len(store.relay.log) == 2


def test_a_cache_may_be_deleted_while_it_is_read(upload):
    corpus, rows = upload(files=8, each=256, group=16), []
    with loader_of(corpus.open()) as loader:
        for number, (batch, _) in enumerate(loader):
            rows += rows_in(batch)
            if number % 16 == 0:
                shutil.rmtree(corpus.cache, ignore_errors=True)
    assert sorted(rows) == corpus.rows


def test_a_limit_that_is_too_small_is_refused_at_once_with_one_that_will_do(store, upload):
    corpus = upload(files=16, each=512)
    shards = corpus.open(cache_limit=50_000)
    store.relay.reset()
    with says(store.s3(), "Raise the limit") as caught:
        read(loader_of(shards))
    assert not store.relay.log
    needed = max(int(x.replace(",", "")) for x in re.findall(r"\d[\d,]*", str(caught.value)))
    assert sorted(read(loader_of(corpus.open(cache_limit=needed)))) == corpus.rows
    assert store.relay.bytes < 1.5 * corpus.bytes


def test_names_in_a_tar_or_a_listing_are_only_text(store, tmp_path):
    cache = tmp_path / "deep" / "cache"
    keys = ["../../up", f"{tmp_path}/absolute", "a/../../../b", "$(touch x)", "back\\slash"]
    names = ["a b", "c%2F..%2Fd", "e#f", "g+h", "i/j", "k=é", "l;m&n"]
    for row, name in enumerate(names):
        members = [(f"{key}.txt", text_of(row).encode()) for key in keys]
        store.put(f"{name}.tar", tar_of(members))
    shards = bl.Shards(store.s3(), cache=cache, storage_options=store.options)
    rows = [(row["__key__"], row["txt"]) for row in map(shards.__getitem__, range(len(shards)))]
    assert rows == [(key, text_of(row)) for row in range(len(names)) for key in keys]
    made = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert made
    assert all(re.fullmatch(r"deep/cache/(used|\w+/[0-9a-f]+(\.index)?)", path) for path in made)
