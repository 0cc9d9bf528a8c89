import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import batchline as bl
from batchline.numpy import DataLoader as NumpyLoader
from batchline.torch import DataLoader
from tests.helpers import assert_same, check_resume


def reshaped(tokens, lanes, length):
    """The batches of the TensorFlow tutorial."""
    width = len(tokens) // lanes
    grid = np.asarray(tokens[: lanes * width], np.int64).reshape(lanes, width)
    starts = range(0, (width - 1) // length * length, length)
    return [(grid[:, at : at + length], grid[:, at + 1 : at + length + 1]) for at in starts]


def steps_of(source):
    return [source.take(rows) for rows in np.arange(len(source)).reshape(-1, source.lanes)]


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 80), st.sampled_from("BHhiqQ"))
def test_steps_equal_a_plain_reshape(lanes, length, extra, dtype):
    tokens = np.random.default_rng(extra).integers(200, size=lanes * (length + 1) + extra)
    source = bl.Lanes(tokens.astype(dtype), lanes=lanes, length=length)
    assert_same(steps_of(source), reshaped(tokens, lanes, length))


@given(st.integers(2, 120), st.integers(1, 7), st.integers(1, 7))
def test_keep_tail_scores_every_target_once_and_in_order(size, lanes, length):
    tokens = np.arange(1, size + 1, dtype=np.uint16)
    steps = steps_of(bl.Lanes(tokens, lanes=lanes, length=length, keep_tail=True))
    inputs, targets = (np.concatenate(part, axis=1) for part in zip(*steps, strict=True))
    real = targets != -100
    assert targets[real].tolist() == tokens[1:].tolist()
    assert inputs[real].tolist() == tokens[:-1].tolist()
    assert not inputs[~real].any()
    assert (real[:, :-1] >= real[:, 1:]).all(), "padding comes last in a lane"
    assert real[:, -length:].any(), "no step is all padding"


def test_the_penn_treebank_makes_the_published_steps(shared):
    train, valid, _, _ = bl.read_ptb(shared("data/ptb"))
    batches = list(NumpyLoader(bl.Lanes(train, lanes=20, length=20), batch_size=20))
    assert len(batches) == 2323
    np.testing.assert_array_equal(batches, reshaped(train, 20, 20), strict=True)
    tail = NumpyLoader(bl.Lanes(valid, lanes=20, length=20, keep_tail=True), batch_size=20)
    targets = np.concatenate([targets for _, targets in tail], axis=1)
    np.testing.assert_array_equal(targets[targets != -100], valid[1:])


@pytest.mark.parametrize("keep_tail", [False, True])
def test_tensors_give_int64_tensors(keep_tail):
    options = {"lanes": 2, "length": 4, "keep_tail": keep_tail}
    batch = bl.Lanes(torch.arange(20, dtype=torch.int16), **options).take([2, 3])
    assert_same(batch, tuple(map(torch.from_numpy, bl.Lanes(range(20), **options).take([2, 3]))))


def test_inputs_and_targets_share_no_memory():
    tokens = np.arange(30)
    inputs, targets = bl.Lanes(tokens, lanes=2, length=4).take([0, 1])
    inputs[:] = -1
    assert targets.min() == 1 and tokens.min() == 0


def test_a_mapped_file_of_billions_of_tokens(tmp_path):
    size = 5_000_000_000  # a sparse file: only its last page is written
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=size)
    tokens[-4:] = [65535, 2, 3, 4]
    pickled = pickle.dumps(bl.Lanes(tokens, lanes=2, length=3))
    assert len(pickled) < 2000
    inputs, targets = pickle.loads(pickled)[-1]
    assert_same((inputs, targets), (np.array([65535, 2, 3]), np.array([2, 3, 4])))


@pytest.mark.parametrize("keep_tail", [False, True])
@pytest.mark.parametrize("Loader", [DataLoader, NumpyLoader])
def test_resume(Loader, keep_tail):
    source = bl.Lanes(range(47), lanes=3, length=4, keep_tail=keep_tail)
    batches = check_resume(lambda: Loader(source, batch_size=3, seed=0))
    assert len(batches) == 2 * (3 + keep_tail)


@pytest.mark.parametrize("keep_tail", [False, True])
def test_each_rank_keeps_its_own_lanes(keep_tail):
    source = bl.Lanes(range(100), lanes=6, length=4, keep_tail=keep_tail)
    for rank in range(3):
        loader = NumpyLoader(source, batch_size=2, seed=0, shard=(rank, 3))
        assert_same(list(loader), [(x[rank::3], y[rank::3]) for x, y in steps_of(source)])


@pytest.mark.parametrize("in_table", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 3}, r"lanes=4, but batch_size \* world_size is 3"),
        ({"batch_size": 4, "seed": 0, "shard": (0, 2)}, "world_size is 8"),
        ({"batch_size": 4, "shuffle": True}, "must be read in order"),
        ({"batch_size": 4, "sampler": [1, 0, 2, 3]}, "must be read in order"),
        ({"batch_sampler": [[0, 1, 2, 3]]}, "must be read in order"),
        ({"batch_size": 4, "on_error": "skip"}, "skipped row"),
    ],
)
def test_a_loader_that_would_break_the_lanes_raises(options, message, in_table):
    source = bl.Lanes(range(100), lanes=4, length=5)
    with pytest.raises(ValueError, match=message):
        next(iter(DataLoader(bl.Table({"text": source}) if in_table else source, **options)))


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        (range(11), {}, ValueError, "11 tokens are too few .* needs 12"),
        ([], {}, ValueError, "0 tokens are too few"),
        ([7], {"keep_tail": True}, ValueError, "needs 2"),
        (range(99), {"lanes": 0}, ValueError, "lanes must be at least 1"),
        (range(99), {"length": 2.0}, TypeError, "length must be an int"),
        (np.zeros(99), {}, TypeError, "one integer id a step, not float64"),
        (torch.zeros(99, dtype=torch.bfloat16), {}, TypeError, "not torch.bfloat16"),
        (np.zeros((50, 2), int), {}, TypeError, r"shape \(50, 2\)"),
        (["a"] * 99, {}, TypeError, "Vocabulary"),
        ("tokens.bin", {}, TypeError, "np.memmap"),
        (bl.Ragged([[1, 2]]), {}, TypeError, "one flat stream"),
    ],
)
def test_bad_input(tokens, options, error, message):
    with pytest.raises(error, match=message):
        bl.Lanes(tokens, **{"lanes": 3, "length": 3, **options})


def test_rows_cannot_be_split_off_or_overrun():
    source = bl.Lanes(range(100), lanes=4, length=5)
    with pytest.raises(TypeError, match="Slice the tokens"):
        source.split([0.5, 0.5])
    with pytest.raises(IndexError):
        source.take([len(source)])


def test_no_wrapper_hides_lanes_from_the_check():
    source, data = bl.Lanes(range(100), lanes=4, length=5), torch.utils.data
    for dataset, options in [
        (data.random_split(source, [0.5, 0.5])[0], {}),
        (data.StackDataset(text=source), {"shuffle": True}),
        (data.ConcatDataset([source, source]), {"shuffle": True}),
        (bl.Table({"text": source}).split([0.5, 0.5])[0], {}),
        (source, {"num_workers": 2, "in_order": False}),
    ]:
        with pytest.raises(ValueError, match="must be read in order"):
            DataLoader(dataset, batch_size=4, **options)
    assert_same(list(DataLoader(data.Subset(source, range(4)), 4)), [DataLoader(source, 4).peek()])
