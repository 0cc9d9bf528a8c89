import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchline import BucketSampler
from batchline.numpy import DataLoader
from tests.helpers import check_resume


def padding_share(batches, lengths):
    return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)


@given(
    lengths=st.lists(st.integers(0, 120), max_size=80),
    limits=st.tuples(st.none() | st.integers(120, 600), st.none() | st.integers(1, 20)).filter(any),
    shuffle=st.booleans(),
    seed=st.integers(0, 2**70),
)
def test_every_row_comes_once_within_the_limits(lengths, limits, shuffle, seed):
    tokens, rows = limits
    options = {"max_tokens": tokens, "max_batch_size": rows, "shuffle": shuffle}
    sampler = BucketSampler(lengths, seed=seed, **options)
    for _ in range(2):
        batches = list(sampler)
        assert len(batches) == len(sampler) == len(BucketSampler(lengths, seed=0, **options))
        assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
        for batch in batches:
            assert 0 < len(batch) <= (rows or len(lengths))
            assert tokens is None or len(batch) * max(lengths[row] for row in batch) <= tokens


def test_batches_are_full_and_their_sizes_are_fixed():
    lengths = np.random.default_rng(0).integers(1, 500, 5000)
    sampler = BucketSampler(lengths, max_tokens=8192, seed=0)
    assert len(sampler) < 1.1 * lengths.sum() / 8192
    assert sorted(map(len, sampler)) == sorted(map(len, sampler))
    sizes = sorted(map(len, BucketSampler(lengths, max_batch_size=64)))
    assert sizes == [5000 % 64] + [64] * (5000 // 64)


def test_little_padding_and_new_company_every_epoch():
    lengths = np.random.default_rng(0).lognormal(4, 0.7, 20_000).astype(int)
    sampler = BucketSampler(lengths, max_tokens=4096, seed=0)
    first, second = list(sampler), list(sampler)
    assert padding_share(first, lengths) < 0.05
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.05 * len(first)
    longest = [lengths[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.2


@pytest.mark.parametrize("limit", [{"max_tokens": 1024}, {"max_batch_size": 64}])
def test_padding_on_tweets(shared, limit):
    text = shared("data/olid/olid-training-v1.0.tsv").read_text(encoding="utf-8")
    lines = text.rstrip("\n").split("\n")[1:]
    lengths = np.array([len(line.split("\t")[1].split()) for line in lines])
    assert len(lengths) == 13_240
    sampler = BucketSampler(lengths, seed=0, **limit)
    first, second = list(sampler), list(sampler)
    assert padding_share(np.array_split(np.arange(13_240), 13_240 // 64), lengths) > 0.55
    assert padding_share(first, lengths) < 0.05
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.05 * len(first)


def test_without_shuffle_the_longest_come_first_in_every_epoch():
    sampler = BucketSampler([1, 5, 3, 5, 9], max_batch_size=2, shuffle=False)
    assert list(sampler) == list(sampler) == [[4, 1], [3, 2], [0]]


def test_lengths_of_any_kind():
    lengths = [3, 1, 4, 1, 5, 9, 2, 6]
    expected = list(BucketSampler(lengths, max_tokens=12, seed=1))
    for same in (np.uint8(lengths), np.float32(lengths), torch.tensor(lengths), tuple(lengths)):
        assert list(BucketSampler(same, max_tokens=12, seed=1)) == expected
    assert list(BucketSampler([1, 2**62], max_tokens=2**62, shuffle=False)) == [[1], [0]]


@given(
    rows=st.lists(st.tuples(st.floats(0, 30), st.integers(0, 99), st.integers(0, 9)), max_size=60),
    seconds=st.floats(30, 200),
    tokens=st.none() | st.integers(99, 500),
    most=st.none() | st.integers(1, 20),
    count=st.integers(1, 3),
)
def test_seconds_and_several_lengths_keep_every_limit(rows, seconds, tokens, most, count):
    lengths = tuple([row[number] for row in rows] for number in range(count))
    limits = {"max_seconds": seconds, "max_tokens": tokens if count > 1 else None}
    sampler = BucketSampler(lengths, max_batch_size=most, seed=0, **limits)
    for _ in range(2):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
        for batch in batches:
            assert 0 < len(batch) <= (most or len(rows))
            for each, limit in zip(lengths, [seconds, tokens, tokens], strict=False):
                assert limit is None or len(batch) * max(each[row] for row in batch) <= limit


@pytest.mark.parametrize("unit", [1, 1e-4])
def test_seconds_give_full_batches_with_little_padding(unit):
    seconds = np.random.default_rng(0).uniform(0.3, 16, 10_000) * unit
    batches = list(BucketSampler(seconds, max_seconds=200 * unit, seed=0))
    assert padding_share(batches, seconds) < 0.03
    assert len(batches) < 1.1 * seconds.sum() / (200 * unit)


def test_a_second_length_is_padded_little_too():
    generator = np.random.default_rng(0)
    source = generator.lognormal(3, 0.5, 50_000).astype(int) + 1
    target = (source * generator.lognormal(0, 0.3, 50_000)).astype(int) + 1
    by_one = list(BucketSampler(source, max_tokens=2048, seed=0))
    by_both = list(BucketSampler((source, target), max_tokens=2048, seed=0))
    assert padding_share(by_one, target) > 0.45
    assert padding_share(by_both, source) < 0.03 and padding_share(by_both, target) < 0.12
    assert max(len(batch) * target[batch].max() for batch in by_both) <= 2048
    assert len(by_both) < 1.2 * np.maximum(source, target).sum() / 2048


SECONDS = [1.5, 0.25, 3.75, 1.52, 2.0, 0.26, 3.7, 1.49]
LETTERS = [9, 2, 30, 20, 11, 1, 18, 9]


def test_the_order_of_seconds_and_of_several_lengths_never_changes():
    assert list(BucketSampler(SECONDS, max_seconds=7.5, seed=0)) == [[7, 5, 1], [6, 2], [4, 3, 0]]
    both = BucketSampler((SECONDS, LETTERS), max_seconds=7.5, max_tokens=40, seed=0)
    assert list(both) == [[2], [7, 5, 1], [6, 4], [3, 0]]


def test_a_state_is_resumed_only_with_the_same_lengths_and_limits():
    def make(lengths=(SECONDS, LETTERS), seconds=7.5):
        sampler = BucketSampler(lengths, max_seconds=seconds)
        return DataLoader(np.arange(8), batch_sampler=sampler, seed=0)

    check_resume(make)
    for other in make(seconds=8), make(SECONDS), make((SECONDS, LETTERS[::-1])):
        with pytest.raises(ValueError, match="cannot resume"):
            other.load_state_dict(make().state_dict())


def test_no_batch_size_attribute():
    assert not hasattr(BucketSampler([1], max_batch_size=4), "batch_size")


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([3, 50, 11], {"max_tokens": 10}, ValueError, "row 1 has length 50.* over max_tokens=10"),
        ([3], {}, ValueError, "needs max_tokens, max_batch_size or both"),
        ([3], {"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ([3], {"max_batch_size": 2.0}, TypeError, "max_batch_size must be an int"),
        ([3, -1], {"max_tokens": 9}, ValueError, "row 1 has -1"),
        ([3, np.inf], {"max_batch_size": 9}, ValueError, "row 1 has inf"),
        ([3, 9.5], {"max_seconds": 9}, ValueError, "row 1 has length 9.5.* over max_seconds=9"),
        ([3], {"max_seconds": 0}, ValueError, "max_seconds must be above 0"),
        ([3], {"max_seconds": np.nan}, ValueError, "max_seconds must be above 0"),
        ([3], {"max_seconds": "9"}, TypeError, "max_seconds must be a number"),
        ([3], {"max_seconds": 9, "max_tokens": 9}, ValueError, "limit the same lengths"),
        (([3, 1], [2]), {"max_tokens": 9}, ValueError, r"lengths\[1\] has 1 entries, but .* 2"),
        (([3, 1], [2, 12]), {"max_tokens": 9}, ValueError, r"row 1 has length 12 in lengths\[1\]"),
        ([np.nan], {"max_tokens": 9}, ValueError, "row 0 has nan"),
        ([[1, 2]], {"max_tokens": 9}, ValueError, r"one number for each row, not shape \(1, 2\)"),
        (["3"], {"max_tokens": 9}, TypeError, "lengths must be numbers"),
        ([3], {"max_tokens": 9, "seed": -1}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_input(lengths, options, error, message):
    with pytest.raises(error, match=message):
        BucketSampler(lengths, **options)
