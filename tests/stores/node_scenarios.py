"""What the nodes of a cluster fetch. Each is a rank with a cache of its own."""

from itertools import islice

import pytest

import batchline as bl
from batchline.shards import base
from tests.stores.data import LENGTH, loader_of, read, rows_in

BLOCK_BYTES = 4096


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(base, "BLOCK_BYTES", BLOCK_BYTES)


def nodes_of(corpus, count, batch_size, state=None):
    for rank in range(count):
        shards = corpus.open(cache=corpus.cache / f"{rank} of {count}")
        yield loader_of(shards, batch_size, state, shard=(rank, count))


def data_bytes(relay):
    return sum(x.sent for x in relay.log if x.status < 300 and "list-type" not in x.path)


def test_three_nodes_together_fetch_little_more_than_the_data(store, upload):
    corpus = upload("bin", files=4, each=2048)
    rows = [row for node in nodes_of(corpus, 3, 256) for row in read(node)]
    assert sorted(rows) == corpus.rows
    assert data_bytes(store.relay) <= 1.15 * corpus.bytes


def test_a_resume_at_90_percent_on_more_nodes_fetches_what_is_open_or_left(store, upload, tmp_path):
    corpus, before = upload("bin", files=16, each=2048), []
    for name in corpus.names:  # the first 90% are read from a copy, which is quicker
        (tmp_path / name).write_bytes(store.get(name))
    copy = bl.Shards(tmp_path / corpus.pattern, dtype="uint32", length=LENGTH)
    for node in (loader_of(copy, 96, shard=(rank, 2)) for rank in range(2)):
        with node:
            for batch, _ in islice(node, len(node) * 9 // 10):
                before += rows_in(batch)
            state = node.state_dict()
    store.relay.reset()
    after = [row for node in nodes_of(corpus, 3, 64, state) for row in read(node)]
    assert sorted(before + after) == corpus.rows

    wanted = {row // 16 for row in after}
    fetched = {
        corpus.names.index(x.path.rpartition("/")[2]) * 128
        + int(x.headers["Range"].removeprefix("bytes=").partition("-")[0]) // BLOCK_BYTES
        for x in store.relay.log
        if "Range" in x.headers
    }
    assert wanted <= fetched
    assert len(fetched - wanted) <= 64  # the rest of each run's open window
    assert data_bytes(store.relay) <= 0.2 * corpus.bytes


def test_more_ranks_than_blocks_take_as_many_steps_each(upload):
    corpus = upload(files=1, each=100, group=50)
    nodes = [*nodes_of(corpus, 7, 4)]
    steps = [[rows_in(batch)[: step.num_real] for batch, step in node] for node in nodes]
    assert [*map(len, steps)] == [4] * 7
    assert sorted(row for some in steps for rows in some for row in rows) == corpus.rows


def test_a_state_from_the_store_resumes_on_a_local_copy(store, upload, tmp_path):
    corpus = upload("tar", each=32)
    whole = read(loader_of(corpus.open()))
    with loader_of(corpus.open("http")) as loader:
        before = [row for batch, _ in islice(loader, 2) for row in rows_in(batch)]
        state = loader.state_dict()
    for name in corpus.names:
        (tmp_path / name).write_bytes(store.get(name))
    assert before + read(loader_of(bl.Shards(tmp_path / corpus.pattern), state=state)) == whole


def test_a_mixture_changes_within_an_epoch_on_a_resume_onto_other_nodes(store, upload, tmp_path):
    web, code = (upload("bin", files=2, each=512, first=first) for first in (0, 100_000))

    def nodes(count, weights, state=None):
        for rank in range(count):
            cache = tmp_path / f"{rank} of {count}"
            sources = {"web": web.open(cache=cache), "code": code.open(cache=cache)}
            yield loader_of(bl.Mix(sources, weights), 96 // count, state, shard=(rank, count))

    schedule, before = {0: {"web": 3, "code": 1}}, []
    for node in nodes(2, schedule):
        with node:
            before += [row for batch, _ in islice(node, 8) for row in rows_in(batch)]
            state = node.state_dict()
    schedule[1024] = {"web": 1, "code": 3}
    after = [row for node in nodes(3, schedule, state) for row in read(node)]
    assert sum(row < 100_000 for row in before) == 8 * 96 * 3 // 4
    assert sorted(before + after) == web.rows + code.rows
