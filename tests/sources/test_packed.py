import pickle
from itertools import count, groupby

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import batchline as bl
from batchline.kernels import best_fit
from batchline.numpy import DataLoader as NumpyLoader
from batchline.torch import DataLoader
from tests.helpers import assert_same, check_resume


def numbered(sizes):
    """Documents in which no token repeats."""
    tokens = count(1)
    return [[next(tokens) for _ in range(size)] for size in sizes]


def everything(source):
    return source.take(np.arange(len(source)))


def expected_packs(rows, documents, length, pad_value=0):
    """What rows with these tokens must come with, worked out one token at a time."""
    owner = {token: number for number, document in enumerate(documents) for token in document}
    fields = []
    for row in rows:
        cells = [
            (token, token + 1 if owner.get(token + 1) == number else -100, position, segment)
            for segment, (number, tokens) in enumerate(groupby(row, owner.get), 1)
            for position, token in enumerate(tokens)
        ]
        fields.append(cells + [(pad_value, -100, 0, 0)] * (length - len(row)))
    return bl.Packs(*np.array(fields, np.int64).reshape(-1, length, 4).transpose(2, 0, 1))


def slow_best_fit(sizes, capacity):
    """How full each bin ends up."""
    bins = []
    for size in sizes:
        fitting = [filled for filled in bins if filled + size <= capacity]
        if fitting:
            bins[bins.index(max(fitting))] += size
        else:
            bins.append(size)
    return sorted(bins)


@given(st.lists(st.integers(0, 20), max_size=12), st.integers(1, 8))
def test_split_cuts_the_joined_documents_into_rows(sizes, length):
    documents, tokens = numbered(sizes), range(1, sum(sizes) + 1)
    rows = [tokens[at : at + length] for at in range(0, len(tokens), length)]
    packed = bl.Packed(documents, length, pad_value=-1)
    expected = expected_packs(rows, documents, length, pad_value=-1)
    assert_same(everything(packed), expected)
    some = np.random.default_rng(0).integers(-len(rows), len(rows), 5) if rows else []
    assert_same(packed.take(some), bl.Packs(*(field[some] for field in expected)))


@given(st.lists(st.integers(0, 10), max_size=30))
def test_best_fit_keeps_every_document_whole(sizes):
    documents = numbered(sizes)
    packed = bl.Packed(documents, 10, split=False)
    packs = everything(packed)
    rows = [row[row > 0].tolist() for row in packs.values]
    assert_same(packs, expected_packs(rows, documents, 10))
    found = [
        values[segments == number].tolist()
        for values, segments in zip(packs.values, packs.segments, strict=True)
        for number in range(1, segments.max() + 1)
    ]
    assert sorted(found) == [document for document in documents if document]
    assert sorted(map(len, rows)) == slow_best_fit(sorted(filter(None, sizes), reverse=True), 10)
    assert packed.padding_share == pytest.approx((packs.segments == 0).mean() if rows else 0)


@given(st.lists(st.integers(1, 50), max_size=60))
def test_the_kernel_fits_sizes_in_any_order(sizes):
    filled = np.bincount(best_fit(sizes, 50), sizes)
    assert sorted(filled) == slow_best_fit(sizes, 50)


@pytest.mark.parametrize("size", [0, -1, 51])
def test_the_kernel_refuses_sizes_that_cannot_fit(size):
    with pytest.raises(ValueError, match="from 1 to the capacity"):
        best_fit([size], 50)


def test_the_layout_that_saved_states_count_on():
    packed = bl.Packed(numbered([1, 3, 2, 3, 4, 1]), 5, split=False)
    rows = [[1, 10, 11, 12, 13], [2, 3, 4, 14, 0], [5, 6, 7, 8, 9]]
    assert everything(packed).values.tolist() == rows


def test_a_real_token_may_equal_the_padding():
    assert bl.Packed([[0, 0]], 3)[0].segments.tolist() == [1, 1, 0]


@pytest.mark.parametrize("split", [True, False])
def test_a_mapped_file_with_end_tokens_or_offsets(tmp_path, split):
    flat = np.random.default_rng(0).integers(65500, 65536, 2_200_000).astype(np.uint16)
    flat[(1 << 20) - 1 : (1 << 20) + 1] = 65535  # around the edge of a scanned block
    flat.tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "r")
    offsets = [0, *(np.flatnonzero(flat == 65535) + 1), len(flat)]
    by_offsets = bl.Packed(bl.Ragged.from_flat(flat.astype(np.int64), offsets), 1024, split=split)
    pickled = pickle.dumps(bl.Packed(tokens, 1024, split=split, end_token=65535))
    assert len(pickled) < flat.nbytes / 2
    assert_same(everything(pickle.loads(pickled)), everything(by_offsets))


def test_a_flat_file_of_billions_of_tokens_is_one_document(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=5_000_000_002)  # sparse
    tokens[-2:] = [65535, 7]
    last = bl.Packed(tokens, 4)[-1]
    assert (last.values.tolist(), last.targets[0]) == ([65535, 7, 0, 0], 7)


def test_every_form_of_documents_gives_the_same_packs():
    rows = [[1, 2], [3, 4], [5, 6]]
    expected = everything(bl.Packed(rows, 4))
    view = bl.Ragged([[5, 6, 9], [0], [1, 2], [3, 4]], max_length=2).select([2, 3, 0])
    for documents in (np.array(rows, np.uint8), iter(rows), list(np.array(rows, np.uint64)), view):
        assert_same(everything(bl.Packed(documents, 4)), expected)
    tensors = [torch.tensor(row, dtype=torch.int32) for row in rows]
    assert_same(everything(bl.Packed(tensors, 4)), bl.Packs(*map(torch.from_numpy, expected)))


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("Loader", [DataLoader, NumpyLoader])
def test_resume(Loader, split):
    packed = bl.Packed(numbered([3, 0, 6, 2, 5, 1, 4, 6, 2, 3]), 6, split=split)
    batches = check_resume(lambda: Loader(packed, batch_size=2, shuffle=True, seed=0))
    assert type(batches[0]) is bl.Packs


def test_ranks_see_every_token_once():
    packed = bl.Packed(numbered([5, 9, 2, 30, 7]), 5)
    options = {"batch_size": 2, "shuffle": True, "seed": 0, "return_step": True}
    ranks = [list(NumpyLoader(packed, shard=(rank, 2), **options)) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    rows = np.concatenate([packs.values[: step.num_real] for rank in ranks for packs, step in rank])
    assert sorted(rows[rows > 0]) == list(range(1, 54))


@pytest.mark.parametrize(
    ("documents", "options", "error", "message"),
    [
        ([[], [1] * 5], {"split": False}, ValueError, "document 1 has 5 tokens.*max_length=4"),
        ([[0.5]], {}, TypeError, "one integer id a step"),
        (["some text"], {}, TypeError, "Vocabulary"),
        ([["some", "words"]], {}, TypeError, "Vocabulary"),
        ([[1]], {"pad_value": 0.5}, TypeError, "pad_value must be an int"),
        ([[1]], {"end_token": 1}, ValueError, "documents already"),
    ],
)
def test_bad_input(documents, options, error, message):
    with pytest.raises(error, match=message):
        bl.Packed(documents, 4, **options)


def test_an_end_token_that_never_occurs_is_reported():
    with pytest.warns(UserWarning, match="end_token=100257 is not among the tokens"):
        bl.Packed(np.arange(9, dtype=np.uint16), 4, end_token=100257)


@pytest.mark.parametrize("documents", [[[1, 2], [], [3]], [1, 2, 3]])
def test_arrow_arrays_pack_as_lists_do(documents):
    for column in pa.array(documents), pa.chunked_array([documents[:1], documents[1:]]):
        assert_same(bl.Packed(column, 4).take([0]), bl.Packed(documents, 4).take([0]))


def labels_of(tokens):
    """Labels from which a test can tell their tokens. Every third has no loss."""
    tokens = np.asarray(tokens, np.int64)
    return np.where((tokens % 3 == 0) | (tokens < 0), -100, tokens + 1000)


@given(st.lists(st.integers(0, 8), max_size=12), st.integers(8, 12), st.booleans())
def test_labels_take_the_place_of_the_tokens_in_the_targets(sizes, length, split):
    documents = numbered(sizes)
    plain = everything(bl.Packed(documents, length, split=split))
    backwards = bl.Ragged([[7], *map(labels_of, documents[::-1])], dtype=np.int16)
    labels = backwards.select(range(len(sizes), 0, -1))  # stored elsewhere than the tokens
    packed = pickle.loads(pickle.dumps(bl.Packed(documents, length, labels=labels, split=split)))
    assert_same(everything(packed), plain._replace(targets=labels_of(plain.targets)))


@pytest.mark.parametrize("end_token", [None, 4])
def test_flat_tokens_take_flat_labels(end_token):
    tokens = np.array([1, 2, 4, 5, 6, 7, 4, 8, 10], np.uint16)
    plain = everything(bl.Packed(tokens, 4, end_token=end_token))
    packed = bl.Packed(tokens, 4, labels=labels_of(tokens), end_token=end_token)
    assert_same(everything(packed), plain._replace(targets=labels_of(plain.targets)))


@pytest.mark.parametrize(
    ("documents", "options", "error", "message"),
    [
        ([[1], [2, 3]], {"labels": [[1]]}, ValueError, "2 documents, but labels for 1"),
        ([[1], [2, 3]], {"labels": [0, 1]}, ValueError, "2 documents, but labels for 1"),
        ([[1], [2, 3]], {"labels": [[1], [2]]}, ValueError, "document 1 has 2 tokens, but 1 lab"),
        ([1, 2, 3], {"labels": [1, 2], "end_token": 2}, ValueError, "3 tokens, but 2 labels"),
        ([[1]], {"labels": [[True]]}, TypeError, "labels must hold one integer id a step"),
    ],
)
def test_labels_must_match_the_documents(documents, options, error, message):
    with pytest.raises(error, match=message):
        bl.Packed(documents, 4, **options)


def test_packs_move_to_a_device():
    packed = bl.Packed([[1, 2, 3]], 4)
    (packs,), (moved,) = DataLoader(packed), DataLoader(packed, device="meta")
    for there in (packs.to("meta", non_blocking=True), moved):
        assert type(there) is bl.Packs and all(field.is_meta for field in there)
    with pytest.raises(TypeError, match=r"Packs\.to needs tensors"):
        packed.take([0]).to("meta")
