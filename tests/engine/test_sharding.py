"""Ranks stay in step: nothing lost, nothing twice, on any world size before and after a resume."""

import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from batchline.numpy import DataLoader as NumPyLoader
from batchline.torch import DataLoader

worlds, sizes = st.integers(1, 6), st.integers(1, 5)


def run(make, world_size, state=None, steps=None):
    """The real rows of each step, in position order by rank, and the state that all ranks share."""
    loaders = [
        make(shard=(rank, world_size), seed=0, return_step=True) for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        with warnings.catch_warnings(action="ignore"):
            loader.load_state_dict(state)
    ranks = [list(islice(loader, steps)) for loader in loaders]
    states = [loader.state_dict() for loader in loaders]
    assert states == states[:1] * world_size
    return list(zip(*ranks, strict=True)), states[0]


def real_rows(steps):
    return [int(row) for step in steps for batch, info in step for row in batch[: info.num_real]]


@settings(max_examples=300)
@given(
    kind=st.sampled_from([DataLoader, NumPyLoader]),
    stream=st.booleans(),
    rows=st.integers(1, 40),
    before=st.tuples(worlds, sizes),
    after=st.tuples(worlds, sizes),
    stop=st.integers(0, 6),
    drop_last=st.booleans(),
)
def test_rows(kind, stream, rows, before, after, stop, drop_last):
    def make(size):
        if stream:
            return lambda **more: kind(
                lambda: range(rows), size, drop_last=drop_last, shuffle_buffer=7, **more
            )
        return lambda **more: kind(np.arange(rows), size, True, drop_last=drop_last, **more)

    order = real_rows(run(make(1), 1)[0])
    assert sorted(order) == list(range(rows))
    early, state = run(make(before[1]), before[0], steps=stop)
    late = [] if state["epoch"] else run(make(after[1]), after[0], state)[0]

    cursor = 0
    for steps, (world_size, size) in ((early, before), (late, after)):
        for step in steps:
            taken = order[cursor : cursor + world_size * size]
            assert len(taken) == world_size * size or not drop_last
            for rank, (batch, info) in enumerate(step):
                assert batch[: info.num_real].tolist() == taken[rank::world_size]
                assert len(batch) == len(step[0][0]) and set(batch.tolist()) <= set(taken)
            cursor += len(taken)
    last_world, last_size = before if state["epoch"] else after
    assert rows - cursor < (last_world * last_size if drop_last else 1)


@given(rows=st.integers(0, 40), world_size=worlds, size=sizes, drop_last=st.booleans())
def test_len_is_the_number_of_steps(rows, world_size, size, drop_last):
    for rank in range(world_size):
        loader = DataLoader(
            torch.arange(rows), size, drop_last=drop_last, seed=0, shard=(rank, world_size)
        )
        assert len(loader) == sum(1 for _ in loader)


@given(
    kind=st.sampled_from([DataLoader, NumPyLoader]),
    lengths=st.lists(sizes, min_size=1, max_size=15),
    before=worlds,
    after=worlds,
    stop=st.integers(0, 4),
    drop_last=st.booleans(),
)
def test_whole_batches(kind, lengths, before, after, stop, drop_last):
    batches = [part.tolist() for part in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])]

    def make(**options):
        return kind(np.arange(sum(lengths)), batch_sampler=batches, drop_last=drop_last, **options)

    early, state = run(make, before, steps=stop)
    late = [] if state["epoch"] else run(make, after, state)[0]
    dealt = [(batch.tolist(), info.num_real) for step in early + late for batch, info in step]
    assert all(batch in batches and real in (0, len(batch)) for batch, real in dealt)
    real = [batch for batch, real in dealt if real]
    assert real == batches[: len(real)]
    assert len(batches) - len(real) < ((before if state["epoch"] else after) if drop_last else 1)
    assert len(make(shard=(0, before), seed=0)) == len(run(make, before)[0])


def test_ranks_come_from_the_environment_at_first_use(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    loader = DataLoader(torch.arange(6), 3, seed=0, shard=True)
    with pytest.raises(RuntimeError, match="torchrun"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [batch.tolist() for batch in loader] == [[1, 3, 5]]


@pytest.mark.parametrize("kind", [DataLoader, NumPyLoader])
@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"shard": (2, 2), "seed": 0}, ValueError, "rank 2 is outside a world of size 2"),
        ({"shard": (-1, 2), "seed": 0}, ValueError, "rank must be at least 0"),
        ({"shard": 2, "seed": 0}, TypeError, r"\(rank, world_size\)"),
        ({"shard": True}, ValueError, "needs seed="),
        (
            {"shard": True, "seed": 0, "sampler": DistributedSampler(range(4), 2, 0)},
            ValueError,
            "twice",
        ),
    ],
)
def test_bad_shards(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(np.arange(4), **options)
