"""The native kernels against NumPy. `make sanitize` runs this file alone, without torch."""

import gc
import itertools
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.kernels import (
    Fingerprint,
    Gather,
    Seeder,
    Sequences,
    Store,
    checked_rows,
    join_ints,
    lookup,
    pad_runs,
    permute,
    randperm,
)
from batchline.structure import Padded

NARROW = ["i1", "u1", "i2", "u2", "i4", "u4"]
DTYPES = [*NARROW, "?", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16", "M8[ns]", "m8[D]"]
DTYPES += [">i4", ">f8", "S3", "U2", "V5", "i2,f4"]
LAYOUTS = ["plain", "fortran", "stepped", "reversed", "broadcast", "unaligned"]


def noise(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def laid_out(shape, dtype, layout, seed=0):
    if layout == "stepped":
        return noise([2 * n for n in shape], dtype, seed)[(slice(1, None, 2),) * len(shape)]
    array = noise(shape, dtype, seed)
    if layout == "unaligned":
        return np.frombuffer(b"\0" + array.tobytes(), dtype, offset=1).reshape(shape)
    if layout == "broadcast":
        return np.broadcast_to(array[..., :1], shape)
    return {"plain": array, "fortran": np.asfortranarray(array), "reversed": np.flip(array)}[layout]


@st.composite
def stores(draw):
    """A store, its arrays, and the one array that it stands for."""
    widen = draw(st.booleans())
    dtype = np.dtype(draw(st.sampled_from(NARROW if widen else DTYPES)))
    row_shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 0]), max_size=3))
    layouts = st.tuples(st.integers(0, 9), st.sampled_from(LAYOUTS))
    chunks = [
        laid_out((rows, *row_shape), dtype, layout, seed)
        for seed, (rows, layout) in enumerate(draw(st.lists(layouts, min_size=1, max_size=4)))
    ]
    return Store(chunks, widen), chunks, np.concatenate(chunks, dtype=np.int64 if widen else dtype)


def rows_of(size):
    return st.lists(st.integers(-size, size - 1), max_size=20) if size else st.just([])


def assert_bytes(actual, expected):
    assert type(actual) is np.ndarray and actual.flags.c_contiguous and actual.flags.owndata
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == np.longdouble:  # NumPy need not copy its unused bytes
        actual, expected = (a.reshape(-1, 1).view("u1")[:, :10] for a in (actual, expected))
    assert actual.tobytes() == expected.tobytes()


@settings(max_examples=400)
@given(stores(), st.data())
def test_take(made, data):
    store, _, whole = made
    indices = data.draw(rows_of(len(whole)))
    assert len(store) == len(whole)
    assert_bytes(store.take(indices), whole[np.array(indices, int)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_take_of_every_dtype(layout):
    for dtype, shape in itertools.product(DTYPES, [(7,), (7, 3), (7, 2, 1, 3)]):
        array = laid_out(shape, dtype, layout)
        assert_bytes(Store([array]).take([6, 0, -2, 0]), array[[6, 0, -2, 0]])
        if dtype in NARROW:
            assert_bytes(Store([array], True).take([6, 1]), array[[6, 1]].astype(np.int64))


@settings(max_examples=200)
@given(stores(), st.data())
def test_windows_cross_chunks(made, data):
    store, _, whole = made
    length = data.draw(st.integers(0, len(whole)))
    starts = np.array(data.draw(st.lists(st.integers(0, len(whole) - length), max_size=5)), int)
    assert_bytes(store.windows(starts, length), whole[starts[:, None] + np.arange(length)])


@given(stores(), st.data())
def test_copy_spans_writes_its_spans_and_nothing_else(made, data):
    store, _, whole = made
    out = noise((12, *whole.shape[1:]), whole.dtype, seed=9)
    expected, spans = out.copy(), np.empty((data.draw(st.integers(0, 4)), 3), int)
    for span in spans:
        length = data.draw(st.integers(0, min(len(whole), 12)))
        start, target = (data.draw(st.integers(0, size - length)) for size in (len(whole), 12))
        expected[target : target + length] = whole[start : start + length]
        span[:] = start, length, target
    store.copy_spans(*spans.T, out)
    assert_bytes(out, expected)


def padded(rows, whole, fill, left):
    width = max(map(len, rows), default=0)
    values = np.empty((len(rows), width, *whole.shape[1:]), whole.dtype)
    values[...] = fill
    mask = np.zeros((len(rows), width), bool)
    for number, row in enumerate(rows):
        place = slice(width - len(row), width) if left else slice(len(row))
        values[number, place], mask[number, place] = row, True
    return values, np.array([len(row) for row in rows], np.int64), mask


@settings(max_examples=300)
@given(stores(), st.data(), st.integers(0, 10), st.booleans(), st.booleans())
def test_pad_and_spans(made, data, limit, left, zeros):
    store, chunks, whole = made
    offsets, spans, first = [], [], 0
    for chunk in chunks:
        cuts = sorted(data.draw(st.lists(st.integers(0, len(chunk)), min_size=1, max_size=5)))
        dtype, step = data.draw(st.sampled_from([("i4", 1), ("i8", 1), ("i4", 2), ("i8", 3)]))
        memory = b"\0" + np.repeat(cuts, step).astype(dtype).tobytes()
        offsets.append(np.frombuffer(memory, dtype, offset=1)[::step])
        spans += [(first + start, stop - start) for start, stop in itertools.pairwise(cuts)]
        first += len(chunk)
    sequences = Sequences(store, offsets)
    indices = data.draw(rows_of(len(spans)))
    chosen = [spans[index] for index in indices]
    fill = np.zeros(1, whole.dtype) if zeros else noise((1,), whole.dtype, seed=7)

    assert len(sequences) == len(spans)
    assert list(zip(*sequences.spans(indices), strict=True)) == chosen
    rows = [whole[start : start + min(length, limit)] for start, length in chosen]
    batch = sequences.pad(indices, fill.tobytes(), limit, left)
    for actual, expected in zip(batch, padded(rows, whole, fill, left), strict=True):
        assert_bytes(actual, expected)


@given(st.lists(st.lists(st.text(), max_size=4), min_size=1, max_size=3), st.data())
def test_strings(chunks, data):
    encoded = [[text.encode() for text in chunk] for chunk in chunks]
    sequences = Sequences(
        Store([np.frombuffer(b"".join(chunk), "u1") for chunk in encoded]),
        [np.cumsum([0, *map(len, chunk)]) for chunk in encoded],
    )
    texts = [text for chunk in chunks for text in chunk]
    indices = data.draw(rows_of(len(texts)))
    assert sequences.strings(indices, True) == [texts[i] for i in indices]
    assert sequences.strings(indices, False) == [texts[i].encode() for i in indices]


def test_a_mapped_file_is_read_in_place(tmp_path):
    data = noise((50, 3), "f8")
    (tmp_path / "data").write_bytes(b"abc" + data.tobytes())
    mapped = np.memmap(tmp_path / "data", "f8", "r+", offset=3, shape=data.shape)
    store = Store([mapped])
    mapped[49] = data[49] = 5
    del mapped
    assert_bytes(store.take([49, 0]), data[[49, 0]])


@pytest.mark.parametrize(("layout", "widen"), [("plain", False), ("reversed", True)])
def test_copies_large_enough_for_threads(layout, widen):
    array = laid_out((3000, 1000), "i4", layout)
    store, whole = Store([array[:1001], array[1001:]], widen), array.astype("i8" if widen else "i4")
    order = np.random.default_rng(0).permutation(3000)
    assert_bytes(store.take(order), whole[order])
    assert_bytes(store.windows([1], 2999), whole[None, 1:])
    fill = np.array([-7], whole.dtype)
    sequences = Sequences(store, [np.array([0, 1, 1001]), np.array([0, 1999])])
    expected = padded([whole[1001:], whole[:1], whole[1:1001]], whole, fill, True)
    assert_bytes(sequences.pad([2, 0, 1], fill.tobytes(), 5000, True)[0], expected[0])


def test_more_spans_than_are_planned_at_once():
    array = noise((200_000,), "i2")
    assert_bytes(Store([array]).take(np.arange(200_000)[::-1]), array[::-1])


def test_python_threads_share_a_store():
    array = noise((500, 500), "f4")
    orders = [np.random.default_rng(seed).permutation(500) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for order, batch in zip(orders, pool.map(Store([array]).take, orders), strict=True):
            assert_bytes(batch, array[order])


def test_the_kernel_holds_on_to_its_arrays_and_their_layout():
    values, offsets = np.arange(6), np.array([0, 2, 6])
    given = [values]
    sequences = Sequences(Store(given), [offsets])
    given.clear()
    values.shape = (2, 3)
    del values, offsets
    gc.collect()
    assert sequences.pad([1], bytes(8), 9, False)[0].tolist() == [[2, 3, 4, 5]]


def test_rows_of_no_bytes_may_be_countless():
    nothing = np.empty((2**62, 0), "u1")
    Store([nothing]).copy_spans([0] * 4, [2**62] * 4, [0] * 4, nothing)
    assert Store([nothing]).take([2**62 - 1]).shape == (1, 0)


def test_copying_onto_the_source_stays_in_bounds():
    memory = np.arange(100)
    Store([memory[:90]]).copy_spans([0], [89], [1], memory[:90])
    assert memory.tolist() == [0, *range(89), *range(90, 100)]


GOOD_INDICES = [(2, 0), range(2, -1, -2), np.array([2, 1, 0])[::2]]
GOOD_INDICES += [np.array([2, 0], dtype) for dtype in ("u1", "i4", ">i8", "u8")]
GOOD_INDICES += [np.frombuffer(b"\0" + np.array([2, 0]).tobytes(), "i8", offset=1)]
OUT_OF_RANGE = [[3], [-4], [0, 2**63 - 1], [-(2**63)], np.array([2**64 - 1], "u8")]
NOT_INDICES = [None, 1, "01", [0.0], [True], [[0]], [None], {0}, np.zeros((0, 1), int), [2**64]]
BYTES = Store([np.arange(3, dtype="u1")])
THREE_ROWS = Sequences(BYTES, [np.arange(4)])
READERS = {
    "take": BYTES.take,
    "spans": lambda indices: THREE_ROWS.spans(indices)[0],
    "pad": lambda indices: THREE_ROWS.pad(indices, b"\0", 1, False)[0][:, 0],
    "strings": lambda indices: [ord(text) for text in THREE_ROWS.strings(indices, True)],
    "lookup": lambda indices: lookup([0, 1, np.int64(2)], indices),
    "permute": lambda indices: np.argsort(permute(3, 0, range(3)))[permute(3, 0, indices)],
    "checked_rows": lambda indices: checked_rows(indices, 3),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_indices(read):
    for indices in [*GOOD_INDICES, [-1, -3]]:
        assert list(read(indices)) == [2, 0]
    for indices in OUT_OF_RANGE:
        with pytest.raises(IndexError, match="out of range"):
            read(indices)
    for indices in NOT_INDICES:
        with pytest.raises(TypeError):
            read(indices)


def read_only(array):
    array.flags.writeable = False
    return array


def copy_into(out, start=0, length=1, target=0):
    BYTES.copy_spans([start], [length], [target], out)


def cut(*offsets, values=BYTES):
    return Sequences(values, [np.array(offsets)])


HUGE = np.broadcast_to(np.uint8(0), (2**62,))
BAD_CALLS = {
    TypeError: [
        lambda: Store(np.zeros(3)),
        lambda: Store([[1, 2]]),
        lambda: Store([None]),
        lambda: Store([np.array([None])]),
        lambda: Store([np.zeros(1, "i4,O")]),
        lambda: Store([np.array(["a"], "T")]),
        lambda: Store([np.zeros(1, [])]),
        *(lambda dtype=dtype: Store([np.zeros(1, dtype)], True) for dtype in ("f4", "i8", ">i2")),
        lambda: BYTES.windows([0], 2**63),
        lambda: copy_into([0]),
        lambda: Sequences(None, [np.arange(2)]),
        lambda: Sequences(BYTES, [[0, 1]]),
        *(
            lambda dtype=dtype: Sequences(BYTES, [np.arange(2, dtype=dtype)])
            for dtype in ("f8", "u8", "i2", ">i8", "m8[s]")
        ),
        lambda: Sequences(BYTES, [np.zeros(0, int)]),
        lambda: Sequences(BYTES, [np.zeros((2, 2), int)]),
        lambda: cut(0, 2, values=Store([np.zeros(2, "i4")])).strings([0], False),
        lambda: cut(0, 2, values=Store([np.zeros(2, "u1")[::-1]])).strings([0], False),
        lambda: lookup([1.0], [0]),
        lambda: lookup([True], [0]),
        lambda: lookup((1,), [0]),
        lambda: permute(3, -1, [0]),
        lambda: permute(3, 2**64, [0]),
        lambda: permute(2**63, 0, [0]),
    ],
    ValueError: [
        lambda: Store([]),
        lambda: Store([np.array(1)]),
        lambda: Store([np.zeros(1, "i4"), np.zeros(1, "f4")]),
        lambda: Store([np.zeros(1, "i4"), np.zeros(1, ">i4")]),
        lambda: Store([np.zeros((1, 2)), np.zeros((1, 3))]),
        lambda: Store([HUGE, HUGE]),
        lambda: Store([HUGE[None]], True),
        lambda: Store([HUGE[None]]).take([0] * 4),
        lambda: Store([np.zeros((1,) * 64)]).windows([0], 1),
        lambda: BYTES.windows([0], -1),
        lambda: BYTES.copy_spans([0, 1], [1], [0], np.zeros(3, "u1")),
        lambda: copy_into(np.zeros(3, "i1")),
        lambda: copy_into(np.zeros((3, 1), "u1")),
        lambda: copy_into(np.zeros((), "u1")),
        lambda: copy_into(np.zeros(6, "u1")[::2]),
        lambda: copy_into(read_only(np.zeros(3, "u1"))),
        lambda: Sequences(BYTES, []),
        lambda: Sequences(BYTES, [np.arange(2)] * 2),
        lambda: THREE_ROWS.pad([0], b"", 1, False),
        lambda: THREE_ROWS.pad([0], b"\0", -1, False),
        lambda: cut(0, 1, values=Store([np.array([255], "u1")])).strings([0], True),
        lambda: permute(-1, 0, []),
    ],
    IndexError: [
        lambda: BYTES.windows([-1], 1),
        lambda: BYTES.windows([2], 2),
        lambda: BYTES.windows([2**63 - 1], 2),
        lambda: copy_into(np.zeros(3, "u1"), length=-1),
        lambda: copy_into(np.zeros(3, "u1"), target=3),
        lambda: copy_into(np.zeros(3, "u1"), target=-1),
        lambda: copy_into(np.zeros(9, "u1"), length=4),
        lambda: copy_into(np.zeros(3, "u1"), 2**63 - 1, 2**63 - 1, 2**63 - 1),
        lambda: Store([np.zeros(0)]).take([0]),
        lambda: permute(0, 0, [0]),
    ],
    OverflowError: [lambda: lookup([2**63], [0])],
    MemoryError: [lambda: Store([HUGE]).windows([0], 2**60)],
}


@pytest.mark.parametrize(
    ("error", "call"), [(error, call) for error, calls in BAD_CALLS.items() for call in calls]
)
def test_bad_arguments_raise(error, call):
    with pytest.raises(error):
        call()


EXTREMES = st.integers(-2, 5) | st.sampled_from([-(2**63), 2**31, 2**63 - 1])


@given(EXTREMES, EXTREMES)
def test_offsets_are_checked_as_they_are_used(start, stop):
    offsets = np.array([0, 0, 0])
    sequences = Sequences(BYTES, [offsets])
    offsets[1:] = start, stop
    if 0 <= start <= stop <= 3:
        assert sequences.strings([1], False) == [bytes(range(start, stop))]
        return
    for read, *options in (
        [sequences.spans],
        [sequences.strings, False],
        [sequences.pad, b"0", 9, True],
    ):
        with pytest.raises(ValueError, match=f"row 1 has bad offsets: {start} to {stop}"):
            read([1], *options)


KEYS = st.integers(0, 2**64 - 1)


@given(st.integers(0, 3000) | st.sampled_from([255, 256, 257, 65536, 65537]), KEYS)
def test_permute_is_a_bijection_that_can_be_read_in_any_order(size, key):
    order = permute(size, key, np.arange(size))
    assert_bytes(np.sort(order), np.arange(size))
    assert_bytes(permute(size, key, order[::3]), order[order[::3]])


@given(st.integers(2**20, 2**63 - 1), KEYS)
def test_permute_stays_in_range_and_distinct_at_huge_sizes(size, key):
    values = permute(size, key, np.arange(-500, 500))
    assert values.min() >= 0 and values.max() < size and len(set(values.tolist())) == 1000


def assert_uniform(counts, cells):
    """A chi-squared test, at about 4.5 standard deviations by Wilson and Hilferty's transform."""
    counts = np.array([*counts, *[0] * (cells - len(counts))])
    freedom = cells - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean() / freedom
    assert abs(np.cbrt(statistic) - 1 + 2 / (9 * freedom)) < 4.5 * math.sqrt(2 / (9 * freedom))


@pytest.mark.parametrize("size", [3, 4, 5, 6])
def test_every_order_of_a_few_rows_is_equally_likely(size):
    positions = np.arange(size)
    orders = Counter(permute(size, key, positions).tobytes() for key in range(20_000))
    assert_uniform(orders.values(), math.factorial(size))


@pytest.mark.parametrize("size", [256, 300, 1000, 2**16, 10**6, 2**40 + 1])
def test_pairs_of_positions_are_independent(size):
    positions = np.array([0, 1, 16, size // 2, size - 1])
    values = np.array([permute(size, key, positions) for key in range(20_000)])
    # Two rows never coincide, which would bias the last bits of small sizes.
    views = [values * 4 // size] + ([values % 8] if size > 1000 else [])
    for view in views:
        for first, second in itertools.combinations(view.T, 2):
            assert_uniform(Counter((first * 8 + second).tolist()).values(), (view.max() + 1) ** 2)


@pytest.mark.parametrize("size", [1000, 2**16])
def test_neighbours_within_one_permutation_are_unrelated(size):
    order = permute(size, 1, np.arange(size)) * 8 // size
    assert_uniform(Counter((order[::2] * 8 + order[1::2]).tolist()).values(), 64)


@pytest.mark.parametrize(
    ("size", "key", "expected"),
    [
        (5, 0, [3, 0, 1, 4]),
        (256, 1, [39, 99, 144, 127]),
        (257, 1, [125, 238, 50, 169]),
        (50000, 2**64 - 1, [3582, 31510, 6281, 30150]),
        (2**32, 7, [2974449383, 2618150929, 949860020, 294872284]),
        (10**12, 2**63, [485561026832, 192694281435, 941382151373, 308954993394]),
        (
            2**63 - 1,
            42,
            [1592912565540345078, 2060194247027742646, 5806167879872370325, 207725075608083787],
        ),
    ],
)
def test_permute_never_changes(size, key, expected):
    """Saved loader states and splits depend on these values."""
    assert permute(size, key, [0, 1, size // 2, size - 1]).tolist() == expected


@given(st.integers(0, 2000), st.integers(0, 2**32 - 1))
def test_randperm_is_fisher_yates_on_a_mersenne_twister(size, seed):
    words = np.frombuffer(np.random.RandomState(seed).bytes(4 * size + 4), "<u4").tolist()
    rows = list(range(size))
    for place in range(size):
        other = place + words[place] % (size - place)
        rows[place], rows[other] = rows[other], rows[place]
    randperm(out := np.empty(size, np.int64), seed)
    assert out.tolist() == rows


@given(st.lists(st.integers(0, 2**40), min_size=1, max_size=70), st.data())
def test_a_seeder_writes_what_python_and_numpy_would(positions, data):
    words, seed_word = np.zeros((3, 624), np.uint32), np.zeros(1, np.uint32)
    seeder = Seeder([(id, words[0], None), (id, words[1], None), (id, words[2], seed_word)])
    for row in data.draw(st.lists(st.integers(-1, len(positions) - 1), max_size=6)):
        seeder.seed((1, 2, 3), positions, row)
        slot = (2 * positions[max(row, 0)] + (row < 0)) % 2**32
        seeds = [int(permute(2**32, key, [slot])[0]) for key in (1, 2, 3)]
        assert tuple(words[0]) == random.Random(seeds[0]).getstate()[1][:624]
        for library in (1, 2):
            assert (words[library] == np.random.RandomState(seeds[library]).get_state()[1]).all()
        assert seed_word[0] == seeds[2]
    with pytest.raises(IndexError):
        seeder.seed((1, 2, 3), positions, len(positions))
    with pytest.raises(ValueError, match="its own size"):
        Seeder([(id, words[0, :5], None)])


@given(st.sampled_from(["f4", "i8"]), st.integers(2, 20), st.integers(0, 150), st.booleans())
def test_windows_of_a_column_major_array(dtype, columns, length, backwards):
    array = np.arange(200 * columns).astype(dtype).reshape(columns, 200).T
    array = array[:, ::-1] if backwards else array
    expected = [array[start : start + length] for start in (50, 0, 7)]
    np.testing.assert_array_equal(Store([array]).windows([50, 0, 7], length), expected)


def fingerprint_of(value, max_items=1000):
    running = Fingerprint(repr, max_items)
    assert running.add(value) is value
    return running.value


def test_fingerprints_tell_values_apart_and_never_change():
    grid = np.arange(12).reshape(3, 4)
    values = [None, 0, 1, 1.0, "1", b"1", "é", [], [1], [1, 2], [2, 1], [[1], 2], {"a": 1}]
    values += [{"a": 2}, grid, grid.T, grid[::-1], np.array(["a", 1], object), np.int8(1), 1j]
    assert len({*map(fingerprint_of, values)}) == len(values)
    assert fingerprint_of({"a": 1, "b": 2}) == fingerprint_of({"b": 2, "a": 1})
    assert (fingerprint_of(values), fingerprint_of(values, 4)) == (
        1338213485501049860,
        13553652286162302981,
    )
    values.append(values)
    assert fingerprint_of(values, 1) and fingerprint_of([values[-1][-1:]])  # a circle ends


@given(st.lists(st.integers(-9, 12), max_size=80), st.integers(0, 5), st.integers(0, 5))
def test_a_gather_is_its_columns_or_none(order, start, count):
    """The indices are a slice of a longer order, whose rest is read ahead and may be anything."""
    labels, view, offsets = np.arange(10.0), np.arange(10)[::-1].copy(), np.arange(11) ** 2
    sequences = Sequences(Store([np.arange(100)]), [offsets])
    padded = Gather.padded(
        sequences, bytes(8), 99, False, None, np.negative if not count else None, Padded
    )
    pair = Gather.group([Gather.dense(Store([labels]), np.negative), padded], tuple, "ab")
    indices = np.array(order, np.int64)[start : start + count + 1]
    batch = Gather.group([pair], dict, ["pair"]).take(indices)
    if (indices > 9).any():
        assert batch is None
    elif count:
        assert batch["pair"][0].tolist() == (-labels[indices]).tolist()
        expected = sequences.pad(indices.copy(), bytes(8), 99, False)
        assert all(map(np.array_equal, batch["pair"][1], expected))
    else:
        assert batch is None  # a mask cannot be negated
    plain = Gather.dense(Store([labels]), None).after(Store([view]).take)
    assert plain.while_equal(labels.sum, 45).take(np.arange(2)).tolist() == [9, 8]
    assert plain.while_equal(labels.sum, 0).take(np.arange(2)) is None
    assert plain.while_same(labels, "base", view).take(np.arange(2)) is None
    assert plain.take([0, -1]).tolist() == [9, 0]
    assert plain.take([True]) is plain.take([1 << 70]) is plain.take(np.zeros(1, np.int32)) is None
    watching = plain.while_unwritten(labels.ctypes, "data", 8, 16)
    labels[0] = 1
    assert watching.take([0]).tolist() == [9]
    labels[1] = 0
    assert watching.take([0]) is None


@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=6), max_size=6),
    st.integers(0, 3),
    st.sampled_from([0, -1, 300]),
    st.booleans(),
)
def test_joining_and_padding_lists(lists, spare, fill, left):
    values, starts, lengths, longest = join_ints(lists)
    assert values.tolist() == [*itertools.chain(*lists)]
    assert longest == max(map(len, lists), default=0)
    width = longest + spare
    gaps = [[fill] * (width - len(row)) for row in lists]
    expected = [gap + row if left else row + gap for row, gap in zip(lists, gaps, strict=True)]
    fill = np.int64(fill).tobytes()
    assert pad_runs(values, starts, lengths, width, fill, left).tolist() == expected
    twice = np.stack([values, values]).T
    assert pad_runs(twice, starts, lengths, width, fill, left)[..., 1].tolist() == expected


@given(st.lists(st.integers(-4, 3), max_size=6))
def test_joining_stored_sequences(rows):
    chunks = [np.arange(5, dtype=np.int16), np.arange(5, 8, dtype=np.int16)]
    sequences = Sequences(Store(chunks, widen=True), [np.array([0, 0, 2, 5]), np.array([1, 3])])
    expected = join_ints([[[], [0, 1], [2, 3, 4], [6, 7]][row] for row in rows])
    for ours, theirs in zip(sequences.join(rows), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda: join_ints([(1,)])),
        (TypeError, lambda: join_ints([[True]])),
        (OverflowError, lambda: join_ints([[2**63]])),
        (IndexError, lambda: pad_runs(np.zeros(3, "u1"), [2], [2], 2, b"0", False)),
        (IndexError, lambda: pad_runs(np.zeros(3, "u1"), [0], [-1], 2, b"0", False)),
        (ValueError, lambda: pad_runs(np.zeros(3, "u1"), [0], [3], 2, b"0", False)),
        (ValueError, lambda: pad_runs(np.zeros(3, "u1"), [0], [1], -1, b"0", False)),
        (ValueError, lambda: pad_runs(np.zeros(3, "u1"), [0], [1, 1], 2, b"0", False)),
        (ValueError, lambda: pad_runs(np.zeros(3, "u1"), [0], [1], 2, b"00", False)),
    ],
)
def test_runs_that_make_no_sense(error, call):
    with pytest.raises(error):
        call()
