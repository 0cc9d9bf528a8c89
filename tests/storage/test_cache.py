"""The cache, among processes that are killed, on a full disk, and with damaged files."""

import errno
import fcntl
import multiprocessing
import os
import random
import time

import pytest

from batchline.blocks import StorageError
from batchline.storage import cache as module
from batchline.storage.cache import Cache, name_for


def held_in(folder):
    """Under the cache's own lock, since a walk would count files that never coexisted."""
    with Cache(folder, None)._locked("used", ""):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def content(number):
    return random.Random(number).randbytes(20_000 + number)


def make(cache, number, log=None):
    with cache.making(name := name_for(number), "url"):
        if cache.get(name) is None:
            cache.put(name, content(number), "url")
            if log:
                with open(log, "a") as file:
                    file.write(f"{number}\n")


def churn(cache, seed):
    numbers = random.Random(seed)
    while True:
        make(cache, numbers.randrange(200))


def make_all(cache, log):
    for number in range(60):
        make(cache, number, log)


def started(function, *arguments):
    (process := multiprocessing.Process(target=function, args=arguments, daemon=True)).start()
    return process


def test_processes_make_each_file_once(tmp_path):
    cache = Cache(tmp_path / "cache", None)
    for process in [started(make_all, cache, tmp_path / "log") for _ in range(4)]:
        process.join()
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == [*range(60)]


def test_it_stays_whole_and_bounded_while_processes_are_killed(tmp_path):
    cache, pauses = Cache(tmp_path, 400_000), random.Random(0)
    make_all(cache, None)
    processes = [started(churn, cache, seed) for seed in range(3)]
    try:
        for seed in range(3, 30):
            time.sleep(pauses.random() / 20)
            processes[0].kill()
            processes = [*processes[1:], started(churn, cache, seed)]
            assert held_in(tmp_path) <= 400_000
    finally:
        for process in processes:
            process.kill()
            process.join()
    found = {number: cache.get(name_for(number)) for number in range(200)}
    assert all(data is None or data == content(number) for number, data in found.items())
    assert sum(data is not None for data in found.values()) > 10
    make_all(cache, None)
    assert cache.get(name_for(59)) == content(59)


def test_what_is_mapped_or_lately_used_stays(tmp_path):
    cache = Cache(tmp_path, 250_000)
    make(cache, 0)
    mapped = cache.get(name_for(0))
    for number in range(1, 30):
        time.sleep(0.011)  # files keep coarse times
        make(cache, number)
        assert cache.has(name_for(1))
    assert cache.has(name_for(0)) and mapped == content(0) and not cache.has(name_for(2))


def test_a_mapped_file_goes_only_when_there_is_no_other_room(tmp_path):
    cache = Cache(tmp_path, 4096 * 129)  # one page is the ledger's
    mapped = []
    for number in range(127):
        cache.put(name_for(number), b"x", "url")
        mapped.append(cache.get(name_for(number)))
    cache.put(name_for(127), b"x", "url")
    cache.put(name_for(128), b"x", "url")
    assert len(os.listdir(tmp_path / "blocks")) == 128


def test_a_file_that_is_evicted_while_it_is_opened_is_not_held(tmp_path, monkeypatch):
    cache, flock = Cache(tmp_path, None), fcntl.flock
    make(cache, 0)
    path = tmp_path / "blocks" / name_for(0)
    monkeypatch.setattr(fcntl, "flock", lambda *x: (path.unlink(), flock(*x)))
    assert cache.get(name_for(0)) is None


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "blocks").mkdir()
    (mine := tmp_path / "blocks" / "mine.txt").write_text("mine")
    make_all(Cache(tmp_path, 100_000), None)
    assert mine.exists()


def test_counting_the_folder_is_rare(tmp_path, monkeypatch):
    cache, counts, files = Cache(tmp_path, 4096 * 500), [], Cache._files
    monkeypatch.setattr(Cache, "_files", lambda self: counts.append(1) or files(self))
    for number in range(1000):
        cache.put(name_for(number), b"x", "url")
    assert len(counts) < 40


def test_damage_is_noticed(tmp_path, monkeypatch):
    cache = Cache(tmp_path, None)
    make_all(cache, None)
    flipped, empty, moved, lost, touched = (tmp_path / "blocks" / name_for(n) for n in range(5))
    flipped.write_bytes(b"?" + flipped.read_bytes()[1:])
    empty.write_bytes(b"")
    os.replace(tmp_path / "blocks" / name_for(9), moved)
    touched.touch()
    status = lost.stat()
    lost.write_bytes(bytes(status.st_size))  # as a power cut may leave it
    os.utime(lost, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [cache.get(name_for(number)) for number in range(3)] == [None] * 3
    monkeypatch.setattr(module.time, "monotonic", lambda: -1)  # the machine has started since
    assert cache.get(name_for(3)) is None and cache.get(name_for(4)) == content(4)


def test_a_full_disk_heals_or_says_so(tmp_path, monkeypatch):
    cache, room, replace = Cache(tmp_path, None), 10, os.replace

    def replace_if_room(draft, path):
        if len(os.listdir(tmp_path / "blocks")) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(draft, path)

    monkeypatch.setattr(os, "replace", replace_if_room)
    make_all(cache, None)
    assert cache.get(name_for(59)) == content(59)
    room = 0
    with pytest.raises(StorageError, match=r"cannot keep url .*No space.*cache="):
        make(cache, 60)
    assert not (tmp_path / "blocks" / "draft").exists()


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"cannot keep url .*cache="):
        make(Cache(tmp_path / "file", None), 0)


def test_limits(tmp_path):
    for limit, size in {"1.5 GB": 1_500_000_000, "2MiB": 2 << 20, "7": 7, 1e9: 10**9}.items():
        assert Cache(tmp_path, limit).limit == size
    for limit in ("lots", 0, 0.5, True):
        with pytest.raises((TypeError, ValueError), match="cache_limit"):
            Cache(tmp_path, limit)
