import threading
from itertools import count
from operator import neg

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline.readers import batch, buffered, compose, map_readers, shuffle, xmap_readers
from tests.helpers import run_python

THREADED = {
    "buffered": lambda reader: buffered(reader, 2),
    "unbounded": lambda reader: buffered(reader, 0),
    "ordered": lambda reader: xmap_readers(int, reader, 3, 2, order=True),
    "unordered": lambda reader: xmap_readers(int, reader, 3, 2),
    "nested": lambda reader: shuffle(buffered(xmap_readers(int, buffered(reader, 1), 2, 2), 2), 2),
}


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "batchline-reader"]


def fail_at_five(number):
    if number == 5:
        raise KeyError("sample five")
    return number


@given(st.integers(0, 30), st.integers(1, 4), st.integers(0, 5), st.booleans())
def test_every_sample_arrives_once(size, threads, buffer_size, order):
    results = list(xmap_readers(neg, lambda: range(size), threads, buffer_size, order)())
    assert (results if order else sorted(results, reverse=True)) == [-n for n in range(size)]
    assert list(buffered(lambda: range(size), buffer_size)()) == list(range(size))
    assert not reader_threads()


def test_any_object_is_a_sample():
    samples = [np.arange(3), None, (), ValueError("only data")]
    assert list(map(id, buffered(lambda: samples, 2)())) == list(map(id, samples))


def test_buffered_reads_ahead_but_only_so_far():
    read, ahead = [], threading.Event()

    def reader():
        for number in count():
            read.append(number)
            if number == 4:
                ahead.set()
            yield number

    samples = buffered(reader, 3)()
    assert next(samples) == 0
    assert ahead.wait(30)
    samples.close()
    assert read == [0, 1, 2, 3, 4]


def test_unordered_results_overtake_a_slow_one():
    release = threading.Event()
    samples = xmap_readers(lambda n: n or release.wait(30), lambda: range(3), 2, 4)()
    assert [next(samples), next(samples)] == [1, 2]
    release.set()
    assert list(samples) == [True]


def test_the_source_of_xmap_stays_on_one_thread():
    def reader():
        return (threading.get_ident() for _ in range(200))

    assert len(set(xmap_readers(int, reader, 4, 2)())) == 1


@pytest.mark.parametrize("name", THREADED)
def test_a_readers_error_reaches_the_caller(name):
    with pytest.raises(KeyError, match="sample five") as caught:
        list(THREADED[name](lambda: map(fail_at_five, count()))())
    assert caught.traceback[-1].name == "fail_at_five"
    assert not reader_threads()


@pytest.mark.parametrize("order", [True, False])
def test_a_mappers_error_reaches_the_caller(order):
    seen = []
    with pytest.raises(KeyError, match="sample five"):
        seen.extend(xmap_readers(fail_at_five, buffered(count, 2), 3, 2, order)())
    assert not order or seen == [0, 1, 2, 3, 4]
    assert not reader_threads()


def test_an_error_further_down_stops_the_threads_too():
    for reader in (
        map_readers(fail_at_five, buffered(count, 2)),
        compose(buffered(count, 2), lambda: map(fail_at_five, count())),
    ):
        with pytest.raises(KeyError) as caught:
            list(reader())
        assert caught.tb and not reader_threads()


@pytest.mark.parametrize("name", THREADED)
def test_an_abandoned_reader_leaves_no_thread_and_cleans_up(name):
    closed = []

    def endless():
        try:
            yield from count()
        finally:
            closed.append(True)

    reader = batch(THREADED[name](endless), 2)
    reader()  # never started
    for _ in reader():
        assert reader_threads()
        break
    assert not reader_threads() and closed == [True]


def test_a_program_can_end_in_the_middle_of_a_reader():
    code = """
        from itertools import count
        from batchline.readers import xmap_readers
        samples = xmap_readers(str, count, 2, 2, order=True)()
        print(next(samples))
    """
    result = run_python(code=code)
    assert (result.stdout, result.stderr) == ("0\n", "")
