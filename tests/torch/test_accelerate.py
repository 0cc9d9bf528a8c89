"""Accelerate, on one process and three: with two, filler is always last anyway."""

import gc
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils import data as stock

import batchline as bl
from batchline.torch import DataLoader
from batchline.torch.accelerate import prepare
from tests.helpers import assert_same
from tests.torch.ranks import Noisy, Ranks, epochs_of, from_all_ranks

ranks = Ranks(__name__, 3)
ROWS = 23
LENGTHS = np.arange(ROWS) % 5 + 1
KINDS = {
    "shuffled": lambda: (Noisy(ROWS), {"batch_size": 2, "shuffle": True}),
    "drop_last": lambda: (Noisy(ROWS), {"batch_size": 2, "shuffle": True, "drop_last": True}),
    "unbatched": lambda: (Noisy(5), {"batch_size": None, "shuffle": True}),
    "buckets": lambda: (Noisy(ROWS), {"batch_sampler": bl.BucketSampler(LENGTHS, max_tokens=12)}),
    "stream": lambda: (lambda: map(Noisy().__getitem__, range(ROWS)), {"batch_size": 2}),
    "workers": lambda: (Noisy(ROWS), {"batch_size": 4, "shuffle": True, "num_workers": 1}),
}


def seeded(kind, **options):
    dataset, defaults = KINDS[kind]()
    return DataLoader(dataset, seed=7, **defaults | options)


def new_accelerator(accumulate=1, **configuration):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulate,
        dataloader_config=DataLoaderConfiguration(**configuration),
    )


@pytest.fixture(autouse=True)
def leave_no_state():
    gc.freeze()  # Accelerate collects garbage often, which is slow with so much imported
    yield
    gc.collect()  # an epoch that an error cut short must end while the state is still there
    gc.unfreeze()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@ranks.one_and_several(*KINDS)
def test_a_seeded_loader_is_sharded_once_by_our_engine(place, kind):
    expected = epochs_of(seeded(kind, shard=place.shard, batch_transform=torch.neg), 2)
    for shard in (False, True, place.shard):
        accelerator = new_accelerator(use_seedable_sampler=True)
        loader = prepare(accelerator, seeded(kind, shard=shard, batch_transform=torch.neg))
        assert accelerator.prepare(loader) is prepare(accelerator, loader) is loader
        assert epochs_of(loader, 2) == expected
        assert loader.epoch == 2 and loader.report().batches == len(expected)
        assert kind == "stream" or len(loader) == len(expected) // 2


@pytest.mark.filterwarnings("ignore:A stream cannot seek")
@ranks.one_and_several("shuffled", "buckets", "stream", "unbatched")
def test_save_state_and_load_state_resume_at_every_step(place, kind):
    accelerator, unbroken = new_accelerator(), []
    original = seeded(kind)
    loader = prepare(accelerator, original)
    for _ in range(2):
        for batch in loader:
            unbroken.append(batch.tolist())
            assert original.state_dict() == loader.state_dict()
            accelerator.save_state(place.folder / str(len(unbroken)))
    accelerator.wait_for_everyone()
    for step in range(1, len(unbroken) + 1):
        accelerator = new_accelerator()
        loader = prepare(accelerator, seeded(kind))
        accelerator.load_state(place.folder / str(step))
        assert epochs_of(loader, 2 - loader.epoch) == unbroken[step:], step


@pytest.mark.filterwarnings("ignore:A stream cannot seek")
@ranks.one_and_several("rows", "resumed", "buckets", "stream", "resumed_stream")
def test_gather_for_metrics_gives_each_row_once(place, kind):
    for size in range(12, 25):
        accelerator, options, done = new_accelerator(), {"batch_size": 4, "shuffle": True}, []
        if kind == "buckets":
            options = {"batch_sampler": bl.BucketSampler(np.arange(size) % 5 + 1, max_tokens=12)}
        dataset = range(size)
        if "stream" in kind:
            dataset, options = partial(range, size), {"batch_size": 4}
        loader = prepare(accelerator, DataLoader(dataset, seed=0, **options))
        if "resumed" in kind:  # from one process, with another batch size
            earlier = DataLoader(dataset, seed=0, **options | {"batch_size": 5})
            done = next(iter(earlier)).tolist()
            loader.load_state_dict(earlier.state_dict())
        for batch in loader:
            if kind == "buckets":  # the ranks' batches differ in size
                done += accelerator.gather_for_metrics(batch.tolist(), use_gather_object=True)
            else:
                done += accelerator.gather_for_metrics(batch).tolist()
        assert sorted(done) == list(range(size)), (size, done)


@ranks.one_and_several("shuffled", "stream")
def test_gradients_are_synchronised_on_an_epochs_last_batch(place, kind):
    accelerator, synchronised = new_accelerator(accumulate=100), []
    loader = prepare(accelerator, seeded(kind))
    for _ in loader:
        with accelerator.accumulate():
            synchronised.append(accelerator.sync_gradients)
    assert synchronised == [False] * (len(synchronised) - 1) + [True]
    assert not accelerator.gradient_state.in_dataloader


class Counting(stock.IterableDataset):
    def __iter__(self):
        return iter(range(ROWS))


UNSEEDED = {
    "shuffled": lambda kind: kind(Noisy(ROWS), 2, True),
    "workers": lambda kind: kind(Noisy(ROWS), 4, True, num_workers=1),
    "drop_last": lambda kind: kind(range(ROWS), 2, drop_last=True),
    "sampler": lambda kind: kind(range(ROWS), 2, sampler=stock.RandomSampler(range(ROWS), True, 9)),
    "stream": lambda kind: kind(Counting(), 3),
}


@ranks.one_and_several(*UNSEEDED)
def test_an_unseeded_loader_gives_what_a_stock_one_does(place, kind):
    def run(prepare, kind_of_loader, configuration):
        torch.manual_seed(0)
        random.seed(0)
        loader = prepare(new_accelerator(**configuration), UNSEEDED[kind](kind_of_loader))
        return loader, (epochs_of(loader, 2), torch.get_rng_state())

    configurations = [{}, {"use_seedable_sampler": True}, {"dispatch_batches": kind != "stream"}]
    for configuration in [*configurations, {"even_batches": False}]:
        loader, ours = run(prepare, DataLoader, configuration)
        assert_same(ours, run(Accelerator.prepare, stock.DataLoader, configuration)[1])
        assert place.rank or loader.report().batches


@ranks.several()
def test_a_distributed_sampler_is_not_sharded_again(place):
    sampler, expected = stock.DistributedSampler(range(ROWS), seed=1), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += stock.BatchSampler(sampler, 2, False)
    for seed in (None, 0):
        sampler.set_epoch(0)
        loader = DataLoader(range(ROWS), 2, sampler=sampler, seed=seed)
        assert epochs_of(prepare(new_accelerator(), loader), 2) == expected


@ranks.one_and_several()
def test_what_accelerate_would_shard_wrongly_needs_a_seed(place):
    for make in (
        lambda: DataLoader(range(ROWS), None, sampler=[3, 1, 2]),
        lambda: DataLoader(range(ROWS), batch_sampler=bl.WeightedSampler(LENGTHS, 2, seed=0)),
    ):
        if place.world_size == 1:
            assert_same(list(prepare(new_accelerator(), make())), list(make()))
            continue
        with pytest.raises(ValueError, match="needs seed="):
            prepare(new_accelerator(), make())


@ranks.several()
def test_an_unseeded_reader_is_read_once_whatever_the_workers(place):
    loader = DataLoader(lambda: range(12), 2, num_workers=2)
    rows = epochs_of(prepare(new_accelerator(dispatch_batches=False), loader), 1)
    assert sorted(np.ravel(from_all_ranks(place, rows))) == list(range(12))


@ranks.several()
def test_lanes_are_not_dealt_out_by_accelerate(place):
    loader = DataLoader(bl.Lanes(np.arange(80), lanes=4, length=3), 4)
    with pytest.raises(ValueError, match="Lanes must be read in order"):
        list(prepare(new_accelerator(), loader))


@ranks.several()
def test_a_prepared_loader_does_not_claim_to_be_unsharded(place):
    loader = prepare(new_accelerator(), seeded("shuffled"))
    with warnings.catch_warnings(action="error"):
        loader.sampler.set_epoch(1)
    assert loader.epoch == 1


@ranks.one_and_several()
def test_a_subclasss_own_attributes_are_not_taken_for_options(place):
    class Own(DataLoader):
        seed, shard, return_step = None, 2, True

    loader = prepare(new_accelerator(), Own(Noisy(ROWS), 2, True, seed=7))
    assert epochs_of(loader, 1) == epochs_of(seeded("shuffled", shard=place.shard), 1)


@ranks.several()
def test_split_batches_divides_the_batch_size(place):
    accelerator = new_accelerator(split_batches=True)
    loader = prepare(accelerator, seeded("shuffled", batch_size=6))
    assert loader.total_batch_size == 6
    assert epochs_of(loader, 1) == epochs_of(seeded("shuffled", shard=True), 1)
    for kind in ("shuffled", "buckets"):
        with pytest.raises(ValueError, match="split_batches=True needs a batch_size"):
            prepare(accelerator, seeded(kind))


@ranks.one_and_several("shuffled", "buckets")
def test_skip_first_batches_keeps_this_ranks_rows(place, kind):
    def rows(batches):
        return [[index for index, _ in batch] for batch in batches]

    accelerator, steps = new_accelerator(), len(seeded(kind, shard=place.shard))
    expected = epochs_of(seeded(kind, shard=place.shard), 3)[steps:]
    loader = prepare(accelerator, seeded(kind))
    loader.set_epoch(1)
    with pytest.warns(UserWarning, match="A stock loader is reading this epoch"):
        skipped = epochs_of(accelerator.skip_first_batches(loader, 2), 1)
    assert rows(skipped) == rows(expected[2:steps])
    assert epochs_of(loader, 1) == expected[steps:]


@pytest.mark.parametrize(
    "make",
    [
        partial(seeded, "stream"),
        partial(seeded, "shuffled", return_step=True),
        partial(DataLoader, range(9), batch_transform=torch.neg),
    ],
)
@pytest.mark.filterwarnings("ignore:A stock loader")
def test_skip_first_batches_raises_where_its_batches_would_be_wrong(make):
    accelerator = new_accelerator()
    with pytest.raises(RuntimeError, match="cannot make this loader's batches"):
        list(accelerator.skip_first_batches(prepare(accelerator, make()), 1))


@ranks.one_and_several()
def test_plain_prepare_still_shards_once_and_pads(place):
    table = bl.Table(
        {"row": np.arange(24), "tokens": bl.Ragged([[1] * (n % 5) for n in range(24)])}
    )
    for shard in (False, place.shard):
        with pytest.warns(UserWarning, match="ignores batchline's options"):
            loader = new_accelerator().prepare(DataLoader(table, 2, True, seed=0, shard=shard))
        epochs = [list(loader), list(loader)]
        rows = [[row for batch in epoch for row in batch["row"].tolist()] for epoch in epochs]
        everyone = [row for part in from_all_ranks(place, rows[1]) for row in part]
        assert rows[0] != rows[1] and sorted(everyone) == list(range(24))
        assert all(batch["tokens"].lengths.equal(batch["row"] % 5) for batch in epochs[0])


@pytest.mark.filterwarnings("error:accelerator.prepare replaces")
def test_no_warning_where_no_option_is_lost():
    plain = new_accelerator().prepare(DataLoader(range(2), 2))
    kept = prepare(new_accelerator(), DataLoader(range(2), 2, batch_transform=torch.neg))
    assert [batch.tolist() for batch in (*plain, *kept)] == [[0, 1], [0, -1]]


def test_epochs_follow_the_loaders_rules():
    loader, expected = prepare(new_accelerator(), seeded("shuffled")), seeded("shuffled")
    for each in (loader, expected):
        next(iter(each))
    assert loader.state_dict() == expected.state_dict()
    assert epochs_of(loader, 1) == epochs_of(expected, 1)
    for each in (loader, expected):
        each.set_epoch(0)
    for _, ours, theirs in zip(range(30), loader.cycle(), expected.cycle(), strict=False):
        assert ours.equal(theirs) and loader.epoch == expected.epoch


def test_an_error_comes_after_the_batch_before_it():
    loader = DataLoader([1, 2, 0], None, seed=0, batch_transform=lambda value: 2 // value)
    batches = iter(prepare(new_accelerator(), loader))
    assert [next(batches), next(batches)] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.state_dict()["cursor"] == 2


def test_batches_go_to_the_device_and_lengths_stay():
    accelerator = new_accelerator()
    accelerator.state.device = torch.device("meta")
    (batch,) = prepare(accelerator, DataLoader(bl.Ragged([[1], [2, 3]]), 2, seed=0))
    assert batch.values.is_meta and batch.mask.is_meta and batch.lengths.tolist() == [1, 2]


def test_only_our_loader_is_taken():
    with pytest.raises(TypeError, match="Give anything else to accelerator"):
        prepare(new_accelerator(), stock.DataLoader(range(3)))
