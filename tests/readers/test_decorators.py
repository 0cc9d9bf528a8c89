import random
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline import readers
from batchline.readers import batch, cache, chain, compose, firstn, map_readers, shuffle

DECORATORS = {
    "batch": lambda reader: batch(reader, 2),
    "shuffle": lambda reader: shuffle(reader, 1),
    "buffered": lambda reader: readers.buffered(reader, 2),
    "map_readers": lambda reader: map_readers(str, reader),
    "xmap_readers": lambda reader: readers.xmap_readers(str, reader, 2, 2, order=True),
    "chain": lambda reader: chain(lambda: "ab", reader),
    "compose": compose,
    "firstn": lambda reader: firstn(reader, 9),
}


def upto(size):
    return lambda: iter(range(size))


@given(st.integers(0, 20), st.integers(1, 6), st.booleans())
def test_batch(size, batch_size, drop_last):
    expected = [list(range(size))[at : at + batch_size] for at in range(0, size, batch_size)]
    if drop_last:
        expected = expected[: size // batch_size]
    assert list(batch(upto(size), batch_size, drop_last)()) == expected


def test_batch_size_is_checked_at_once():
    assert next(batch(upto(9), 2.0)()) == [0, 1]
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        batch(upto(9), 0)


def test_shuffle_mixes_blocks_with_the_global_generator():
    blocks = [list(range(10)), list(range(10, 20)), list(range(20, 25))]
    generator = random.Random(3)
    for block in blocks:
        generator.shuffle(block)
    random.seed(3)
    assert list(shuffle(upto(25), 10)()) == [sample for block in blocks for sample in block]
    assert list(shuffle(upto(5), 0)()) == [0, 1, 2, 3, 4]


def test_map_readers_stops_at_the_shortest():
    assert list(map_readers(pow, upto(9), upto(4))()) == [1, 1, 4, 27]


def test_a_stray_stop_iteration_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map_readers(lambda _: next(iter(())), upto(3))())


def test_chain():
    assert list(chain(upto(2), upto(0), upto(3))()) == [0, 1, 0, 1, 2]


def test_compose_splices_tuples_but_not_lists():
    composed = compose(lambda: [(1, 2)], lambda: [[3, 4]], lambda: [None])
    assert list(composed()) == [(1, 2, [3, 4], None)]


def test_compose_checks_alignment():
    with pytest.raises(readers.ComposeNotAligned, match="reader 1 ended after 2 samples"):
        list(compose(upto(3), upto(2))())
    assert list(compose(upto(3), upto(2), check_alignment=False)()) == [(0, 0), (1, 1)]


def test_firstn_takes_no_more_than_it_gives_and_leaves_the_source_open():
    endless = (number for number in count())
    reader = firstn(lambda: endless, 2)
    assert [list(reader()), list(reader())] == [[0, 1], [2, 3]]
    assert list(firstn(upto(3), -1)()) == [0, 1, 2]


def test_cache_reads_once_and_at_once():
    samples = [[1], [2]]
    source = iter(samples)
    reader = cache(lambda: source)
    assert list(source) == []
    assert list(reader()) == samples and next(reader()) is samples[0]


@pytest.mark.parametrize("name", DECORATORS)
def test_every_call_starts_afresh(name):
    reader = DECORATORS[name](upto(5))
    abandoned = reader()
    next(abandoned)
    first = list(reader())
    assert first and list(reader()) == first


@pytest.mark.parametrize("name", DECORATORS)
def test_an_exhausted_iterator_is_an_error_but_an_empty_reader_is_not(name):
    samples = iter(range(5))
    reader = DECORATORS[name](lambda: (sample for sample in samples))
    list(reader())
    with pytest.raises(RuntimeError, match="exhausted iterator"):
        list(reader())
    empty = DECORATORS[name](upto(0))
    assert list(empty()) == list(empty())


@pytest.mark.parametrize("name", DECORATORS)
def test_an_iterator_is_not_a_reader(name):
    with pytest.raises(TypeError, match="without calling it"):
        DECORATORS[name](upto(3)())
