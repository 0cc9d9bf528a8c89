"""One cache for workers, ranks and jobs, any of which may be killed."""

import contextlib
import json
import multiprocessing
import random

import fsspec
import psutil
import pytest
import torch

from batchline.ordering import laps
from batchline.shards import base
from tests.executors.ray_cluster import eventually
from tests.stores.data import loader_of, read, rows_in, watching

WORKERS = {"num_workers": 2, "executor": "processes"}


class Job:
    """`function`, in a fork of this process."""

    def __init__(self, function, *arguments):
        self._answer, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=lambda: theirs.send(function(*arguments)))
        self.process.start()
        theirs.close()

    def result(self):
        result = self._answer.recv()
        self.process.join()
        return result

    def kill(self, whom):
        """Kills the job, "its children" or "both". Returns the children."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        if whom != "its children":
            self.process.kill()
            self.process.join()
        for child in children if whom != "the job" else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        return children


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("whom", ["the job", "both"])
def test_a_job_that_is_killed_in_a_download_leaves_nothing_to_hold_up_the_next(store, upload, whom):
    corpus = upload(files=8)
    shards = corpus.open()
    store.relay.inject("stall", times=4)
    job = Job(lambda: read(loader_of(shards, **WORKERS)))
    eventually(lambda: store.relay.faults == 4)
    children = job.kill(whom)
    assert children
    eventually(lambda: all(map(has_ended, children)))
    assert sorted(read(loader_of(corpus.open()))) == corpus.rows


def test_a_job_outlives_its_downloader(store, upload):
    corpus = upload(files=8)
    shards = corpus.open()
    store.relay.inject("stall", times=4)
    job = Job(lambda: read(loader_of(shards)))
    eventually(lambda: store.relay.faults == 4)
    assert job.kill("its children")
    assert sorted(job.result()) == corpus.rows


@pytest.fixture
def small_windows(monkeypatch):
    """Blocks of 64 rows, and 16 of them open at a time, so that little data is many windows."""
    monkeypatch.setattr(base, "BLOCK_BYTES", 16 << 10)
    monkeypatch.setattr(laps, "_OPEN_BYTES", 256 << 10)


def test_a_run_that_is_killed_again_and_again_sees_each_row_once_within_the_limit(
    store, upload, disk, tmp_path, small_windows
):
    corpus, rng = upload(files=16, each=1024), random.Random(0)
    folder, limit = disk(2 * corpus.bytes), corpus.bytes // 3
    (log := tmp_path / "log").touch()

    def steps():
        return [json.loads(line) for line in log.read_text().splitlines()]

    def train():
        shards, state = corpus.open(cache=folder, cache_limit=limit), [(0, None), *steps()][-1][1]
        with loader_of(shards, 128, state) as loader, log.open("ab", buffering=0) as file:
            for batch, _ in loader:
                file.write(f"{json.dumps([rows_in(batch), loader.state_dict()])}\n".encode())

    with watching(folder) as used:
        for requests in (8, *rng.sample(range(10, 50), 3)):  # the first while it indexes
            moment, job = len(store.relay.log) + requests, Job(train)
            eventually(lambda moment=moment: len(store.relay.log) >= moment)
            job.kill("both")
        Job(train).result()
    assert sorted(row for rows, _ in steps() for row in rows) == corpus.rows
    assert max(used) <= limit


def test_jobs_that_start_together_on_one_machine_index_and_fetch_once(store, upload):
    corpus = upload("jsonl", files=16)
    store.relay.latency_s = 0.02
    jobs = [Job(lambda: read(loader_of(corpus.open()))) for _ in range(3)]
    first, *others = [job.result() for job in jobs]
    assert sorted(first) == corpus.rows
    assert all(rows == first for rows in others)
    assert sum(x.sent for x in store.relay.log if "list-type" not in x.path) < 2.05 * corpus.bytes


@pytest.mark.parametrize("ranks, options", [(1, WORKERS), (2, {})])
def test_data_ten_times_the_limit_is_fetched_once_and_never_exceeds_it(
    store, upload, disk, ranks, options, small_windows, monkeypatch
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    corpus = upload("bin", files=24, each=2048)
    folder, limit = disk(corpus.bytes), corpus.bytes // 10
    shards = corpus.open(cache=folder, cache_limit=limit)

    def train(rank):
        rows = []
        with loader_of(shards, 64, shard=(rank, ranks), **options) as loader:
            for batch, step in loader:
                rows += rows_in(batch)[: step.num_real]
                in_step.wait(60)
        return rows

    in_step = multiprocessing.Barrier(ranks)
    store.relay.reset()
    jobs = [Job(train, rank) for rank in range(ranks)]
    with watching(folder) as used:
        assert sorted(row for job in jobs for row in job.result()) == corpus.rows
    assert limit / 2 < max(used) <= limit
    assert store.relay.bytes <= 1.15 * corpus.bytes


def test_a_whole_column_is_read_within_the_limit(upload, disk):
    corpus = upload(files=8, each=1024, group=128)
    folder, limit = disk(2 * corpus.bytes), corpus.bytes // 3
    with watching(folder) as used:
        assert corpus.open(cache=folder, cache_limit=limit)["cls"].tolist() == corpus.rows
    assert max(used) <= limit


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_start_after_this_process_has_downloaded_and_fetch_nothing_twice(
    store, upload, method
):
    corpus = upload("bin", files=16)
    shards = corpus.open()
    store.relay.reset()
    assert rows_in(shards.take([0])) == [0]
    for _ in range(2):
        loader = loader_of(shards, multiprocessing_context=method, **WORKERS)
        assert sorted(read(loader)) == corpus.rows
    assert store.relay.bytes == corpus.bytes


def test_torchs_own_loader_forks_workers_that_download(upload):
    corpus = upload()
    shards = corpus.open()
    assert shards[0]["cls"] == 0
    loader = torch.utils.data.DataLoader(shards, 32, num_workers=2, timeout=60)
    assert [row for batch in loader for row in rows_in(batch)] == corpus.rows


@pytest.mark.parametrize("options", [{}, WORKERS], ids=["inline", "workers"])
def test_an_asynchronous_fsspec_filesystem_works_across_a_fork(upload, options):
    pytest.importorskip("aiohttp")
    corpus = upload()
    shards = corpus.open("http", filesystem=fsspec.filesystem("http"))
    assert sorted(read(loader_of(shards, timeout=60 * bool(options), **options))) == corpus.rows
