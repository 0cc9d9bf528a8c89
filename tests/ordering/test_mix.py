"""Mixtures: exact at every prefix, seekable, and open to change from the present on."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import batchline as bl
from batchline.numpy import DataLoader
from batchline.torch import DataLoader as TorchLoader
from tests.helpers import assert_same, check_resume
from tests.ordering.stored import (
    Stored,
    Wrapping,
    cut,
    global_batches,
    numbered,
    on_ranks,
    rows_of,
    shuffled,
    state_after,
)

NAMES = "abcdef"
weight = st.one_of(st.integers(0, 9), st.floats(0.001, 50))
stages = st.lists(weight, min_size=6, max_size=6).filter(any).map(lambda x: dict(zip(NAMES, x)))  # noqa: B905
schedules = st.builds(
    lambda first, rest: {0: first, **rest}, stages, st.dictionaries(st.integers(1, 250), stages)
)


def worst_error(schedule, count):
    """Over every prefix and source, against the sum of each position's shares."""
    names = list(schedule[0])
    mix = numbered(dict.fromkeys(names, 5), schedule, num_samples=count)
    drawn = np.eye(len(names))[np.array(rows_of(shuffled(mix, count))) // 1000]
    shares = np.empty_like(drawn)
    for start in sorted(schedule):
        shares[start:] = np.array(list(schedule[start].values())) / sum(schedule[start].values())
    assert not drawn[shares == 0].any()
    return np.abs((drawn - shares).cumsum(axis=0)).max()


@given(schedules)
def test_every_prefix_is_within_two_rows_of_the_schedule(schedule):
    assert worst_error(schedule, 300) < 2


@pytest.mark.parametrize("sources", [2, 32, 200])
def test_so_it_is_for_any_number_of_sources(sources):
    generator = np.random.default_rng(sources)
    for weights in generator.random(sources), generator.pareto(1, sources), np.ones(sources):
        assert worst_error({0: {f"s{n}": x for n, x in enumerate(weights)}}, 5000) < 1.7


def test_roundings_do_not_add_up_over_many_stages():
    ramp = {7 * n: {"a": 300 - n, "b": n, "c": 20} for n in range(300)}
    assert worst_error(ramp, 2100) < 2


@pytest.mark.parametrize("seed", range(5))
def test_nor_do_they_fall_on_the_heaviest_source_when_others_come_and_go(seed):
    generator, schedule = np.random.default_rng(seed), {}
    for start in range(0, 2000, 50):
        weights = generator.pareto(0.5, 100) * (generator.random(100) < 0.5)
        schedule[start] = {f"s{n}": x for n, x in enumerate(weights)}
    assert worst_error(schedule, 2000) < 2


def test_it_is_exact_a_trillion_rows_in():
    weights = {"a": 0.123456789, "b": 0.3, "c": 0.576543211}
    loader = shuffled(numbered(dict.fromkeys("abc", 7), weights, num_samples=10**6), 100)
    loader.set_epoch(10**6)
    before = {name: usage.rows for name, usage in loader.report().sources.items()}
    assert before == {"a": 123_456_789_000, "b": 300_000_000_000, "c": 576_543_211_000}
    assert Counter(next(iter(loader)) // 1000) == {0: 12, 1: 30, 2: 58}


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_source_repeats_a_row_only_after_all_of_them_even_across_epochs(shuffle):
    sources = {"a": np.arange(13), "b": Stored([3, 0, 4] * 10, first=1000), "c": [2000]}
    schedule = {0: {"a": 1, "b": 2, "c": 1}, 90: {"a": 1}, 130: {"a": 1, "b": 9}}
    loader = shuffled(bl.Mix(sources, schedule, num_samples=50), 8, shuffle=shuffle)
    rows = np.array([row for _ in range(9) for row in rows_of(loader)])
    for number, size in enumerate([13, 70]):
        own = (rows[rows // 1000 == number] % 1000).tolist()
        laps = [own[start : start + size] for start in range(0, len(own) - size + 1, size)]
        assert len(laps) >= 3 and all(sorted(lap) == list(range(size)) for lap in laps)
        assert len(set(map(tuple, laps))) == (len(laps) if shuffle else 1)
    usage = loader.report().sources
    assert [x.rows for x in usage.values()] == np.bincount(rows // 1000).tolist()
    assert usage["b"].laps == usage["b"].rows / 70
    assert f"b  {usage['b'].rows} rows, {usage['b'].laps:.2f} laps" in str(loader.report())


def test_epochs_are_cuts_of_one_sequence():
    make = partial(numbered, {"a": 11, "b": 4}, {"a": 2, "b": 1})
    assert len(make()) == 15 and len(make(num_samples=7)) == 7
    short = shuffled(make(num_samples=7), 3)
    assert [row for _ in range(6) for row in rows_of(short)] == rows_of(
        shuffled(make(num_samples=42), 5)
    )


def test_the_order_of_the_dicts_and_the_scale_of_the_weights_do_not_count():
    a, b = np.arange(9), np.arange(100, 105)
    first = shuffled(bl.Mix({"a": a, "b": b}, {"a": 0.7, "b": 0.3}), 2, shard=(0, 2))
    second = shuffled(bl.Mix({"b": b, "a": a}, {0: {"b": 30, "a": 70}}), 2, shard=(0, 2))
    assert rows_of(first) == rows_of(second)
    assert first.state_dict() == second.state_dict()


def _mixed(schedule, **options):
    sources = {name: Stored([2, 3] * 6, first=1000 * n) for n, name in enumerate(NAMES[:3])}
    sources |= {name: np.arange(7) - 1000 * n for n, name in enumerate(NAMES[3:], 1)}
    return bl.Mix(sources, schedule, **{"num_samples": 130, **options})


@given(schedules, st.integers(0, 25), st.integers(1, 4), st.integers(1, 4))
def test_a_state_resumes_on_any_ranks(schedule, steps, batch_size, world_size):
    whole = rows_of(shuffled(_mixed(schedule), 130))
    state = state_after(shuffled(_mixed(schedule), 1, shard=(2, 5)), steps)
    rest = global_batches(on_ranks(_mixed(schedule), batch_size, world_size, state))
    assert rest == cut(whole[5 * steps :], batch_size * world_size)


def test_it_resumes_at_every_step_with_workers():
    mix = _mixed({0: dict.fromkeys(NAMES, 1), 30: {"a": 1, "f": 3}}, num_samples=25)
    make = partial(TorchLoader, mix, 4, shuffle=True, seed=0, shard=(1, 2))
    check_resume(make, partial(make, num_workers=2, executor="processes"))


@pytest.mark.parametrize(
    ("sources", "world_size", "batch_size"), [(2, 2, 1), (2, 2, 8), (3, 3, 1), (4, 8, 1), (6, 4, 3)]
)
def test_each_rank_gets_its_share_of_every_source(sources, world_size, batch_size):
    names = NAMES[:sources]
    mix = numbered(dict.fromkeys(names, 1), dict.fromkeys(names, 1), num_samples=4800)
    for steps in on_ranks(mix, batch_size, world_size):
        counts = np.bincount(np.concatenate(steps) // 1000, minlength=sources)
        assert counts / counts.sum() == pytest.approx([1 / sources] * sources, abs=0.03)


def test_each_node_fetches_about_its_share_of_a_mixture():
    fetched = 0
    for node in range(3):
        sources = {"a": Stored([16] * 1536), "b": Stored([16] * 512)}
        list(shuffled(bl.Mix(sources, {"a": 3, "b": 1}), 64, shard=(node, 3)))
        fetched += sum(len(source.ledger.log.held) for source in sources.values())
    assert fetched / 2048 <= 1.15


class TestChangingItOnResume:
    """LitData's mixtures cannot change in mid-epoch."""

    SIZES, WEIGHTS = {"a": 40, "b": 9}, {"a": 2, "b": 1}

    @pytest.fixture
    def state(self):
        loader = shuffled(numbered(self.SIZES, {0: self.WEIGHTS, 45: {"a": 1}}), 5)
        return json.loads(json.dumps(state_after(loader, 4)))

    @pytest.mark.parametrize("start", [20, 21, 70])
    def test_later_stages_new_sources_and_the_length_may_differ(self, state, start):
        schedule = {0: self.WEIGHTS, start: {"b": 1, "A": 3}}
        longer = numbered(self.SIZES | {"A": 30}, schedule, num_samples=100)
        whole, resumed = rows_of(shuffled(longer, 5)), shuffled(longer, 5)
        resumed.load_state_dict(state)
        assert rows_of(resumed) == whole[20:]
        assert whole[:20] == rows_of(shuffled(numbered(self.SIZES, self.WEIGHTS), 5))[:20]

    def test_a_finished_run_goes_on_in_a_longer_one(self):
        short, long = (
            shuffled(numbered(self.SIZES, self.WEIGHTS, num_samples=n), 5) for n in (30, 100)
        )
        first, whole = rows_of(short), rows_of(long)
        long.load_state_dict(short.state_dict())
        assert long.epoch == 0 and first + rows_of(long) == whole

    @pytest.mark.parametrize(
        ("sizes", "weights", "options", "message"),
        [
            (SIZES, {"a": 3, "b": 1}, {}, r"weights {'a': 2, 'b': 1} at row 0, but .*'a': 3"),
            (SIZES, {0: WEIGHTS, 19: {"a": 1}}, {}, "no new stage at row 19.*up to row 20"),
            ({"a": 40, "c": 9}, {"a": 2, "c": 1}, {}, "'c': 1"),
            ({"a": 39, "b": 10}, WEIGHTS, {}, "40 shuffled rows as 'a', but this Mix has 39"),
            (SIZES, WEIGHTS, {"shuffle": False}, "rows in order"),
            (SIZES, WEIGHTS, {"seed": 1}, "seed=0"),
        ],
    )
    def test_the_past_may_not(self, state, sizes, weights, options, message):
        loader = shuffled(numbered(sizes, weights), 5, **options)
        with pytest.raises(ValueError, match=f"cannot resume: .*{message}"):
            loader.load_state_dict(state)
        assert loader.state_dict()["cursor"] == 0

    @pytest.mark.parametrize(
        "damage",
        [{"mixture": x} for x in (None, "{", "[]", '{"stages": 3, "sources": {}}')]
        + [{"length": None}, {"length": 0}, {"cursor": 49}],
    )
    def test_a_damaged_state_is_refused(self, state, damage):
        with pytest.raises(ValueError, match="damaged"):
            shuffled(numbered(self.SIZES, self.WEIGHTS), 5).load_state_dict(state | damage)

    def test_so_is_a_state_of_another_order(self, state):
        mixed, plain = shuffled(numbered(self.SIZES, self.WEIGHTS), 5), shuffled(np.arange(49), 5)
        for loader, other in (mixed, plain.state_dict()), (plain, state):
            with pytest.raises(ValueError, match="a mixture"):
                loader.load_state_dict(other)


def test_sequences_and_text_are_batched_as_in_one_table():
    ids, text = [[1], [2, 3], [4, 5, 6], [7, 8, 9, 10]], list("wxyz")
    whole = bl.Table({"ids": bl.Ragged(ids, pad_value=-1), "text": text})
    sources = {"kept": whole.select([0, 1]), "made": whole.select([2, 3]).map(lambda x: x)}
    mix = bl.Mix(sources, {"kept": 1, "made": 2}, num_samples=30)
    for batch, step in shuffled(mix, 4, return_step=True):
        assert_same(batch, whole.take(step.indices))
        names, rows = mix.locate(step.indices)
        assert [sources[n][row]["text"] for n, row in zip(names, rows, strict=True)] == batch[
            "text"
        ]


class Told(torch.utils.data.Dataset):
    epoch = None

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return 100 * self.epoch + index

    def set_epoch(self, epoch):
        self.epoch = epoch + 1


@pytest.mark.parametrize("options", [{}, {"collate_fn": torch.tensor}])
def test_a_torch_dataset_can_be_a_source_and_is_told_the_epoch(options):
    mix = bl.Mix({"told": Told(), "plain": np.arange(5)}, {"told": 1, "plain": 1})
    loader = TorchLoader(mix, 4, shuffle=True, seed=0, **options)
    for hundreds in (100, 200):
        assert sorted(rows_of(loader)) == [*range(5), *range(hundreds, hundreds + 5)]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("executor", ["auto", "threads", "processes"])
def test_rows_can_be_read_one_at_a_time(executor, on_error):
    mix = numbered({"a": 5, "b": 3}, {"a": 1, "b": 2}, num_samples=12)
    options = {"executor": executor, "num_workers": int(executor != "auto"), "on_error": on_error}
    expected = rows_of(shuffled(mix, 4))
    assert rows_of(shuffled(mix, 4, collate_fn=np.stack, **options)) == expected
    assert list(shuffled(mix, None, **options)) == expected
    assert list(TorchLoader(mix, None, True, seed=0, **options)) == expected


def test_a_map_keeps_the_mixture():
    mix = numbered({"a": 5, "b": 3, "c": 2}, {"a": 1, "b": 2, "c": 0}, num_samples=40)
    assert rows_of(shuffled(mix.map(np.negative), 4)) == [-x for x in rows_of(shuffled(mix, 4))]


MISUSES = {
    "no seed": lambda mix: TorchLoader(mix, 2, shuffle=True),
    "a sampler": lambda mix: DataLoader(mix, 2, sampler=[0, 1], seed=0),
    "stock": lambda mix: list(torch.utils.data.DataLoader(mix, 2)),
    "stock, unbatched": lambda mix: list(torch.utils.data.DataLoader(mix, None)),
    "indexed": lambda mix: mix[0],
    "subset": lambda mix: DataLoader(torch.utils.data.Subset(mix, [0]), seed=0),
    "table": lambda mix: DataLoader(bl.Table({"x": mix}), seed=0),
    "nested": lambda mix: bl.Mix({"x": mix}, {"x": 1}),
    "split": lambda mix: mix.split([0.5, 0.5]),
    "filter": lambda mix: mix.filter(bool),
    "iterated": list,
    "written": lambda mix: bl.write(mix, "never.arrow"),
    "wrapped": lambda mix: DataLoader(Wrapping(mix), seed=0),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_whatever_would_ignore_the_weights_is_refused(misuse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match="loader with seed= and no sampler"):
        misuse(numbered({"a": 4, "b": 4}, {"a": 1, "b": 3}))


A, AB = {"a": [1]}, {"a": [1], "b": [2]}


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([[1], [2]], [1, 1], "dict of sources by name"),
        ({0: [1]}, {0: 1}, "name must be a string"),
        ({"a": "s3://bucket/*.tar"}, {"a": 1}, "batchline.Shards"),
        ({"a": iter([1])}, {"a": 1}, "no rows to index"),
        ({"a": []}, {"a": 1}, "'a' has no rows"),
        ({"a": {"x": [1]}, "b": {"y": [1]}}, {"a": 1, "b": 1}, "(?s)differ.*Mix of 'a', 'b'"),
        (AB, [1, 1], "dict of numbers by name"),
        (AB, {"a": 1}, "'b' has no weight"),
        (A, {"a": 1, "c": 1}, "weight for 'c'"),
        (A, {"a": -1}, "from 0 up"),
        (A, {"a": float("nan")}, "from 0 up"),
        (A, {"a": "1"}, "from 0 up"),
        (A, {"a": 0}, "above 0"),
        (A, {5: {"a": 1}}, "for row 0"),
        (A, {0: {"a": 1}, 0.5: {"a": 1}}, "first row must be an int"),
    ],
)
def test_bad_arguments_are_refused(sources, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bl.Mix(sources, weights)


def test_lanes_are_refused_as_they_need_their_own_order():
    mix = bl.Mix({"a": bl.Lanes(np.arange(100), lanes=2, length=5)}, {"a": 1})
    with pytest.raises(ValueError, match="Lanes"):
        DataLoader(mix, 2, seed=0)


def test_a_source_that_changes_its_length_is_refused():
    rows = list(range(5))
    loader = shuffled(bl.Mix({"a": Wrapping(rows), "b": [7]}, {"a": 1, "b": 1}), 2)
    rows.pop()
    with pytest.raises(ValueError, match="'a' had 5 rows when this Mix was made, and now has 4"):
        list(loader)


def test_any_batch_of_any_rank_can_be_made_again():
    mix = _mixed({0: dict.fromkeys(NAMES, 1), 150: {"a": 1, "f": 3}})
    mix = mix.map(lambda row: (row, bl.rng().random()), rows=True)
    loader, other = shuffled(mix, 6, shard=(2, 3), return_step=True), shuffled(mix, 6)
    for batch, step in [*loader, *loader]:
        assert_same(other.remake(step.epoch, step.number, shard=(2, 3)), (batch, step))
