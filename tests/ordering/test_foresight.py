"""Fetching ahead, the cache's room, the report, and the warnings when rows are scattered."""

import dataclasses
import json
import warnings

import numpy as np
import pytest
import torch

import batchline as bl
from batchline.blocks import StorageError, Transfers
from batchline.diagnostics.report import Report
from batchline.torch import DataLoader as TorchLoader
from tests.ordering.stored import BLOCK_BYTES, Stored, Wrapping, rows_of, shuffled, state_after

LOADERS = {
    "shuffled": lambda data, **options: shuffled(data, 16, **options),
    "a rank": lambda data, **options: shuffled(data, 5, shard=(1, 3), **options),
    "in order": lambda data, **options: shuffled(data, 16, shuffle=False, **options),
    "unseeded": lambda data, **options: TorchLoader(data, 16, **options),
    "a sampler in order": lambda data, **options: TorchLoader(
        data, 16, sampler=range(300, 4000, 2), **options
    ),
    "mixed": lambda data, **options: shuffled(_mixed(data), 16, **options),
    "mixed in order": lambda data, **options: shuffled(_mixed(data), 16, shuffle=False, **options),
}


def _mixed(data):
    return bl.Mix({"local": np.arange(50), "far": data}, {"local": 1, "far": 4}, num_samples=7000)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("executor", [None, "threads", "processes"])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_no_read_comes_to_a_block_that_its_process_did_not_expect(make, executor):
    options = {"num_workers": 2, "executor": executor} if executor else {}
    loader = make(data := Stored([0, 7, 13, 20] * 100), **options)
    assert len(list(loader)) == len(loader)
    transfers = loader.report().transfers
    assert transfers.waits == 0 < transfers.blocks
    assert bool(data.ledger.log.expected) == (executor != "processes")
    assert not any(number % 4 == 0 for number in data.ledger.log.expected)  # they have no rows


def test_the_next_window_is_asked_for_a_window_early_and_no_sooner():
    data = Stored([50] * 1024)
    log, asked, read = data.ledger.log, {}, {}
    for step, _ in enumerate(shuffled(data, 64)):
        asked = dict.fromkeys(log.expected, step) | asked
        read = dict.fromkeys(log.read, step) | read
    leads = [read[number] - asked[number] for number in log.expected[128:]]
    assert min(leads) >= 95 and max(leads) <= 120  # a window lasts 100 steps
    assert sorted(log.expected) == list(range(1024))
    assert max(read[number] for number in log.expected[:128]) < 20


def test_a_pass_in_order_reads_less_far_ahead_in_a_small_cache():
    def ahead(limit):
        state_after(shuffled(data := Stored([10] * 99, limit=limit), 5, shuffle=False), 1)
        return data.ledger.log.expected

    assert ahead(None) == list(range(32))
    assert ahead(10 * BLOCK_BYTES) == list(range(4))
    with pytest.raises(ValueError, match="needs 8,000,000 bytes"):
        ahead(BLOCK_BYTES)


def test_a_cache_below_three_windows_is_refused_before_anything_is_fetched(monkeypatch):
    data = Stored([4] * 1024, limit=383 * BLOCK_BYTES)
    with pytest.raises(ValueError, match="needs 1,536,000,000 bytes"):
        next(iter(shuffled(data, 8)))
    assert not data.ledger.log.held
    next(iter(shuffled(data, 8, shard=(0, 2))))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="needs 1,536,000,000 bytes"):
        next(iter(shuffled(data, 8, shard=(0, 2))))


def test_sources_that_share_a_cache_must_fit_it_together():
    def start(caches, weights):
        parts = (Stored([4] * 1024, limit=450 * BLOCK_BYTES, cache=cache) for cache in caches)
        return next(iter(shuffled(bl.Mix(dict(zip("ab", parts, strict=True)), weights), 8)))

    start("xy", {"a": 1, "b": 1})
    start("xx", {0: {"a": 1}, 100: {"b": 1}})
    start("xx", {"a": 99, "b": 1})
    with pytest.raises(ValueError, match="needs 3,072,000,000 bytes"):
        start("xx", {"a": 1, "b": 1})


def test_the_report_adds_up_workers_and_counts_a_shared_dataset_once():
    loader = shuffled(Stored([10] * 30), 10, num_workers=2, executor="processes")
    list(loader)
    assert loader.report().transfers[:2] == (60 * BLOCK_BYTES, 60)  # these workers share no cache

    halves = dict(zip("ab", Stored([10] * 30).split([0.5, 0.5]), strict=True))
    loader = shuffled(bl.Mix(halves, {"a": 1, "b": 1}), 10)
    list(loader)
    report = loader.report()
    assert report.transfers[:2] == (30 * BLOCK_BYTES, 30)
    assert "fetched  120.0 MB in 30 blocks, with 0 refetches, 0 retries and 0 waits" in str(report)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["sources"]["a"] == [150, 1.0]


def test_the_advice_tells_a_small_cache_from_a_slow_store():
    def advice(**counts):
        transfers = Transfers(blocks=100, **counts)
        return Report(batches=9, loop_seconds=1, waiting_seconds=0.5, transfers=transfers).advice

    assert "Raise cache_limit" in advice(wait_seconds=0.4, refetches=50)
    assert "waits for blocks to be fetched" in advice(wait_seconds=0.4)
    assert "blocks" not in advice(wait_seconds=0.001, refetches=50)


def test_looking_at_the_dataset_fetches_nothing():
    data = Stored([10] * 1024)
    loader = shuffled(data, 8, num_workers=2)
    assert len(loader) and loader.state_dict() and not data.ledger.log.held
    state_after(loader, 1)
    assert data.ledger.log.waits == 0


SCATTERING = {
    "no seed": ({"shuffle": True}, "Pass seed="),
    "a sampler": ({"sampler": np.random.default_rng(0).permutation(400).tolist()}, "In place of"),
    "one of ours": (
        {"batch_sampler": bl.WeightedSampler(np.ones(400), 8), "batch_size": 1, "seed": 0},
        "batchline.Mix",
    ),
}


@pytest.mark.parametrize(("options", "remedy"), SCATTERING.values(), ids=SCATTERING)
def test_an_order_that_defeats_locality_is_warned_of_once(options, remedy):
    options = {"batch_size": 8, **options}
    with pytest.warns(UserWarning, match=f"jump between the blocks.*{remedy}") as caught:
        assert len(rows_of(TorchLoader(Stored([10] * 40), **options))) == 400
    assert len(caught) == 1 and caught[0].filename.endswith("stored.py")
    with warnings.catch_warnings(action="error"):  # nothing is fetched for data that is in place
        list(TorchLoader(Stored([10] * 40, size=0), **options))
        list(TorchLoader(Stored([100] * 4), **options))  # and so few blocks are all open anyway


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sampler_that_keeps_to_one_block_at_a_time_is_not():
    blocks = np.random.default_rng(0).permutation(np.arange(1000).reshape(50, 20))
    assert rows_of(TorchLoader(Stored([20] * 50), 8, sampler=blocks.ravel().tolist()))


def test_a_leaping_sampler_has_few_blocks_fetched_in_vain():
    data = Stored([10] * 1000)
    assert rows_of(TorchLoader(data, 2, sampler=range(0, 10_000, 1000))) == [
        *range(0, 10_000, 1000)
    ]
    assert len(data.ledger.log.held) <= 32 + 2 * 9


def test_a_class_that_hides_the_blocks_is_warned_of():
    with pytest.warns(UserWarning, match=r"which rows of Wrapping\.rows .* map"):
        loader = shuffled(torch.utils.data.Subset(Wrapping(Stored([10] * 9)), range(50)), 8)
    assert sorted(rows_of(loader)) == list(range(50))
    with warnings.catch_warnings(action="error"):
        shuffled(Wrapping(Stored([10] * 9, size=0)), 8)


PASSES = {
    "filter": lambda data, folder: data.filter(lambda batch: batch["a"] > 5),
    "write": lambda data, folder: bl.write(data, folder / "a.arrow"),
    "a map's column": lambda data, folder: data.map(dict)["a"],
}


@pytest.mark.parametrize("read", PASSES.values(), ids=PASSES)
def test_a_pass_without_a_loader_fetches_ahead_too(read, tmp_path):
    read(bl.Table({"a": (data := Stored([100] * 50))}), tmp_path)
    assert data.ledger.log.expected == list(range(50)) and data.ledger.log.waits == 0


def test_datasets_side_by_side_go_by_the_largest_and_are_all_fetched_ahead():
    images, labels = Stored([8] * 512), Stored([0, 1000, 3000, 96], size=9000)
    loader = shuffled(bl.Table({"label": labels}).with_columns({"image": images}), 64)
    rows = [row for batch in loader for row in batch["label"].tolist()]
    assert rows == rows_of(shuffled(Stored([8] * 512), 64))
    assert loader.report().transfers[:2] == (512 * BLOCK_BYTES + 3 * 9000, 515)
    assert loader.report().transfers.waits == 0
    relabelled = bl.Table({"label": Stored([4096], size=9000), "image": images})
    with pytest.raises(ValueError, match="cannot resume"):
        shuffled(relabelled, 64).load_state_dict(loader.state_dict())


@pytest.mark.filterwarnings("ignore:The loader cannot tell")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "wrap",
    [lambda data: data, lambda data: data.map(abs, rows=True), Wrapping],
    ids=["source", "map", "dataset"],
)
def test_a_storage_error_is_never_skipped(wrap, workers):
    options = {"on_error": "skip", "num_workers": workers, "executor": "processes"}
    loader = shuffled(wrap(Stored([4] * 10, missing=[7])), 4, **options)
    with pytest.raises(StorageError, match="block 7 is missing"):
        list(loader)
    assert loader.errors == []


def test_a_bad_row_is_still_skipped():
    data = Stored([4] * 10).map(lambda row: 1 // int(row - 13), rows=True)
    loader = shuffled(data, 4, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped sample 13"):
        assert len(rows_of(loader)) == 39
