"""Lightning's Trainer, on one process and two. The oracles are a bare loop, and torch's loader."""

import inspect
import os
import warnings
from functools import partial
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch.utils import data as stock

import batchline as bl
from batchline.torch import DataLoader
from tests.helpers import assert_same
from tests.torch.ranks import Noisy, Place, Ranks, epochs_of, from_all_ranks

ranks = Ranks(__name__, 2)
pytestmark = pytest.mark.filterwarnings("ignore")
LENGTHS = np.arange(22) % 5 + 1
ALONE = Place(0, 1, None)


class Model(lightning.LightningModule):
    """Notes the batches that it gets. With `make`, it builds its loaders inside the hooks."""

    def __init__(self, make=None):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []
        if make:
            self.train_dataloader = self.predict_dataloader = lambda: make()

    def training_step(self, batch):
        self.seen.append(batch.tolist() if torch.is_tensor(batch) else batch)
        return self.weight * 2

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Indices(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch")
        self.seen = []

    def write_on_batch_end(self, trainer, model, prediction, batch_indices, *_):
        self.seen.append(batch_indices)


def trainer_for(place, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=place.world_size,
        strategy="ddp" if place.world_size > 1 else "auto",
        logger=False,
        enable_checkpointing=any(
            isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ())
        ),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(place, make, hook=False, checkpoint=None, **options):
    model, trainer = Model(make if hook else None), trainer_for(place, **options)
    trainer.fit(model, None if hook else make(), ckpt_path=checkpoint)
    return model.seen, trainer.train_dataloader


def predict(place, make, hook=False, **options):
    indices = Indices()
    trainer = trainer_for(place, callbacks=[indices], **options)
    batches = trainer.predict(Model(make if hook else None), None if hook else make())
    return batches, indices.seen, trainer.predict_dataloaders


def checkpoints(place, **when):
    return ModelCheckpoint(place.folder, "{step}", save_top_k=-1, **when)


def our_warnings(caught):
    """Ours name an option or a method. Lightning's own are about worker counts and the like."""
    return [
        str(w.message) for w in caught if "seed=" in str(w.message) or "shard=" in str(w.message)
    ]


def buckets():
    return bl.BucketSampler(LENGTHS, max_tokens=12)


ORDERS = {
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "in_order": lambda: {"batch_size": 4},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "num_samples": lambda: {"batch_size": 4, "sampler": stock.RandomSampler(range(22), True, 13)},
    "torch_batches": lambda: {
        "batch_sampler": stock.BatchSampler(stock.RandomSampler(range(22)), 3, False)
    },
    "buckets": lambda: {"batch_sampler": buckets()},
    "identities": lambda: {
        "batch_sampler": bl.IdentitySampler(LENGTHS, identities_per_batch=2, samples_per_identity=2)
    },
}
NEED_SHARD = ("buckets", "identities")


def seeded(order, **options):
    return DataLoader(Noisy(), seed=7, **ORDERS[order](), **options)


def least_shard(place, order):
    return order in NEED_SHARD and place.world_size > 1


@ranks.one_and_several(*ORDERS)
def test_a_seeded_loader_is_sharded_once_and_keeps_its_order(place, order):
    expected = epochs_of(seeded(order, shard=place.shard), 2)
    for shard in {least_shard(place, order), place.world_size > 1}:
        for hook in (False, True):
            with warnings.catch_warnings(record=True, action="always") as caught:
                seen, _ = fit(place, partial(seeded, order, shard=shard), hook, max_epochs=2)
            assert seen == expected, (shard, hook, seen, expected)
            assert not our_warnings(caught)


@ranks.several()
def test_a_distributed_sampler_is_not_sharded_again(place):
    def make(**options):
        sampler = stock.DistributedSampler(range(22), seed=1)
        return DataLoader(range(22), 4, sampler=sampler, **options)

    sampler, expected = stock.DistributedSampler(range(22), seed=1), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += stock.BatchSampler(sampler, 4, False)
    assert fit(place, make, max_epochs=2)[0] == expected
    assert fit(place, partial(make, seed=0), max_epochs=2)[0] == expected


@ranks.several()
def test_a_loader_that_nothing_shards_says_so(place):
    with pytest.raises(TypeError, match="batch sampler"):
        fit(place, partial(seeded, "buckets"), max_epochs=1)
    by_hand = {"max_epochs": 1, "use_distributed_sampler": False}
    for run in (
        lambda: fit(place, partial(seeded, "buckets"), **by_hand),
        lambda: fit(place, partial(seeded, "shuffled"), **by_hand),
        lambda: fit(place, lambda: DataLoader(lambda: range(9), 2, seed=0), max_epochs=1),
        lambda: predict(place, partial(seeded, "buckets")),
    ):
        with pytest.warns(UserWarning, match="all 2 ranks get the same batches"):
            run()
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen, _ = fit(place, partial(seeded, "shuffled", shard=(0, 1)), max_epochs=1)
    assert seen == epochs_of(seeded("shuffled"), 1) and not our_warnings(caught)


def unchanged(batch):
    return batch


OPTIONS = {
    "seed": 7,
    "batch_transform": unchanged,
    "executor": "threads",
    "num_workers": 1,
    "prefetch_factor": 3,
    "on_error": "skip",
    "max_errors": 3,
    "return_step": True,
    "vectorize": False,
    "device": "cpu",
}


@ranks.one_and_several("outside", "hook")
def test_rebuilds_keep_every_option(place, where):
    added = inspect.signature(DataLoader).parameters.keys() - {"shard", "shuffle_buffer"}
    torchs = {*inspect.signature(stock.DataLoader).parameters, "in_order"}  # which came in 2.6
    assert added - torchs <= OPTIONS.keys()
    built, hook = [], where == "hook"

    def make():
        built.append(DataLoader(range(22), batch_size=4, shuffle=True, **OPTIONS))
        built[-1].timeout = 100
        return built[-1]

    loaders = [fit(place, make, hook, max_epochs=1, overfit_batches=2)[1]]
    loaders.append(predict(place, make, hook)[2])
    if place.world_size > 1:
        loaders.append(fit(place, make, hook, max_epochs=1)[1])
        assert built[-1].state_dict() == loaders[-1].state_dict()
        assert built[-1].report().batches == 3
    for loader in loaders:
        assert type(loader) is DataLoader and not any(loader is first for first in built)
        assert {name: getattr(loader, name) for name in OPTIONS} == OPTIONS
        assert loader.timeout == 100 and loader.report().batches


@ranks.one_and_several("shuffled", "in_order", "drop_last", "torch_batches", "buckets")
def test_predict_gives_each_row_once_with_its_index(place, order):
    for shard in {least_shard(place, order), place.world_size > 1}:
        for hook in (False, True):
            batches, indices, _ = predict(place, partial(seeded, order, shard=shard), hook)
            rows = [batch[:, 0].long().tolist() for batch in batches]
            everyone = [row for part in from_all_ranks(place, rows) for b in part for row in b]
            assert rows == indices and sorted(everyone) == list(range(22)), (shard, hook, everyone)
            if place.world_size == 1 and order != "drop_last":
                assert rows == [batch[:, 0].long().tolist() for batch in seeded(order)]


@ranks.one_and_several("shuffled", "in_order", "torch_batches")
def test_overfit_batches_repeats_the_first_rows(place, order):
    size = 3 if order == "torch_batches" else 4
    for shard in {False, place.world_size > 1}:
        seen, _ = fit(place, partial(seeded, order, shard=shard), max_epochs=2, overfit_batches=1)
        first, second = ([int(index) for index, _ in batch] for batch in seen)
        everyone = sorted(row for rows in from_all_ranks(place, first) for row in rows)
        assert first == second and everyone == list(range(size * place.world_size)), everyone


def test_overfit_batches_leaves_our_batch_samplers_alone():
    def make():
        sampler = bl.BucketSampler(LENGTHS, max_tokens=12, shuffle=False)
        return DataLoader(range(22), batch_sampler=sampler, seed=0)

    assert fit(ALONE, make, max_epochs=2, overfit_batches=2)[0] == epochs_of(make(), 1)[:2] * 2


class SizedStream(stock.IterableDataset):
    def __len__(self):
        return 22

    def __iter__(self):
        return iter(Noisy()[index] for index in range(22))


def resumable(place, kind):
    if kind == "stream":
        return DataLoader(SizedStream(), 4, seed=7, shuffle_buffer=5, shard=place.shard)
    if kind == "workers":
        return seeded("shuffled", num_workers=1, persistent_workers=True)
    return seeded(kind, shard=least_shard(place, kind))


@ranks.one_and_several("shuffled", "num_samples", "buckets", "stream", "workers")
def test_resuming_from_a_step_sees_what_an_unbroken_run_sees(place, kind):
    make = partial(resumable, place, kind)
    unbroken, _ = fit(
        place, make, max_epochs=3, callbacks=[checkpoints(place, every_n_train_steps=1)]
    )
    steps = len(unbroken) // 3
    for step in (1, steps, steps + 1, 2 * steps):  # mid-epoch, and on an epoch's last batch
        for limit in ({"max_epochs": 3}, {"max_steps": 3 * steps}):
            seen, _ = fit(place, make, checkpoint=place.folder / f"step={step}.ckpt", **limit)
            assert seen == unbroken[step:], (step, limit, seen, unbroken)


@ranks.one_and_several("shuffled", "buckets", "stream", "limited")
def test_resuming_from_an_epochs_end_sees_what_an_unbroken_run_sees(place, kind):
    make = partial(resumable, place, "shuffled" if kind == "limited" else kind)
    run = partial(fit, place, make, True, limit_train_batches=2 if kind == "limited" else None)
    unbroken, _ = run(max_epochs=3, callbacks=[checkpoints(place)])
    steps = len(unbroken) // 3
    for step in (steps, 2 * steps):
        path = place.folder / f"step={step}.ckpt"
        assert run(checkpoint=path, max_epochs=3)[0] == unbroken[step:]
        assert run(checkpoint=path, max_steps=3 * steps)[0] == unbroken[step:]


class BetweenEpochs(lightning.Callback):
    """Saves after the first epoch, in each hook that comes before the second's first batch."""

    def __init__(self, folder):
        self.folder, self.ends = folder, []

    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(self.folder / "start.ckpt")

    def on_train_epoch_end(self, trainer, _):
        self.ends.append((trainer.current_epoch, trainer.global_step))
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(self.folder / "end.ckpt")

    def on_train_end(self, trainer, _):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(self.folder / "after_fit.ckpt")


@pytest.mark.parametrize("kind", ["one", "reloaded", "two"])
def test_a_run_resumed_between_epochs_has_the_epochs_of_an_unbroken_one(tmp_path, kind):
    def make():
        loaders = [DataLoader(range(size), 2, True, seed=size) for size in (4, 6)]
        return loaders if kind == "two" else loaders[1]

    def run(name=None, **limits):
        noting = BetweenEpochs(tmp_path / "resumed" if name else tmp_path)
        options = {"callbacks": [noting], "reload_dataloaders_every_n_epochs": kind == "reloaded"}
        seen, _ = fit(ALONE, make, True, name and tmp_path / f"{name}.ckpt", **options | limits)
        return seen, noting.ends

    run(max_epochs=1)
    unbroken, ends = run(max_epochs=3)
    for name in ("end", "after_fit", "start"):
        assert_same(run(name, max_epochs=3, max_steps=9), (unbroken[3:], ends[1:]), name)


def test_a_resume_that_lightning_will_cut_short_says_so(tmp_path):
    place, path = Place(0, 1, tmp_path), tmp_path / "step=3.ckpt"
    make = partial(DataLoader, range(22), seed=0)
    fit(place, partial(make, 4), max_steps=3, callbacks=[checkpoints(place, every_n_train_steps=3)])
    with pytest.warns(UserWarning, match="has 2 steps left, but Lightning will end it after 1"):
        assert fit(place, partial(make, 6), checkpoint=path, max_epochs=1)[0] == [[*range(12, 18)]]
    for size in (2, 4):
        with warnings.catch_warnings(record=True, action="always") as caught:
            seen, _ = fit(place, partial(make, size), checkpoint=path, max_epochs=1)
        assert [row for batch in seen for row in batch] == list(range(12, 22))
        assert not any("steps left" in str(warning.message) for warning in caught)


@ranks.one_and_several()
def test_a_subclass_that_hides_the_seed_from_a_rebuild_says_so(place):
    class Hiding(DataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, **options)

    make = partial(Hiding, range(4), batch_size=2, seed=0)
    with pytest.warns(UserWarning, match="has been built again without seed="):
        predict(place, make) if place.world_size == 1 else fit(place, make, max_epochs=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert predict(place, make, hook=True)[2].seed == 0
    assert not our_warnings(caught)


def test_resuming_a_resumed_run(tmp_path):
    """After a stop in mid-epoch, Lightning's epoch numbers are one too high."""
    place, make = Place(0, 1, tmp_path), partial(seeded, "shuffled")
    seen, _ = fit(place, make, max_steps=6, callbacks=[checkpoints(place)])
    for step, stop in ((6, 8), (8, 12), (12, 20)):
        saving = [checkpoints(place, every_n_train_steps=8 if stop == 8 else None)]
        path = tmp_path / f"step={step}.ckpt"
        seen += fit(place, make, checkpoint=path, max_steps=stop, callbacks=saving)[0]
    assert seen == epochs_of(make(), 4)[:20]


def test_a_state_loaded_by_hand_loses_no_epoch():
    loader = seeded("shuffled")
    loader.load_state_dict({**loader.state_dict(), "epoch": 1})
    assert fit(ALONE, lambda: loader, max_epochs=2)[0] == epochs_of(seeded("shuffled"), 3)[6:]


@pytest.mark.parametrize("interval", [1.0, 2])
def test_resuming_a_run_that_validates(tmp_path, interval):
    class Validated(Model):
        def validation_step(self, batch):
            pass

    def run(checkpoint=None, **options):
        model, trainer = Validated(), trainer_for(ALONE, val_check_interval=interval, **options)
        trainer.fit(model, seeded("shuffled"), DataLoader(range(2)), ckpt_path=checkpoint)
        return model.seen

    unbroken = run(max_epochs=3, callbacks=[checkpoints(Place(0, 1, tmp_path))])
    for step in (6, 12) if interval == 1 else (2, 6, 8):
        for limit in ({"max_epochs": 3}, {"max_steps": 18}):
            assert run(tmp_path / f"step={step}.ckpt", **limit) == unbroken[step:], (step, limit)


@ranks.several()
def test_two_ranks_go_on_from_one_ranks_checkpoint(place):
    make, own = partial(seeded, "shuffled"), Place(0, 1, place.folder / str(place.rank))
    first = make()
    next(iter(first))
    fit(place, make, max_steps=1, callbacks=[checkpoints(place, every_n_train_steps=1)])
    saved = torch.load(place.folder / "step=1.ckpt", weights_only=True)
    saved["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [first.state_dict()]
    torch.save(saved, f"{own.folder}.ckpt")
    seen, _ = fit(place, make, checkpoint=f"{own.folder}.ckpt", max_steps=2)
    assert seen[0] == (epochs_of(make(), 1)[1] + epochs_of(make(), 1)[2])[place.rank :: 2]


def test_a_stream_without_a_length_is_saved_one_batch_ahead(tmp_path):
    """Lightning reads ahead to find the end. The manual says so, and asks for a `__len__`."""
    place, make = Place(0, 1, tmp_path), lambda: DataLoader(lambda: range(9), 2, seed=0)
    unbroken, _ = fit(
        place, make, max_epochs=1, callbacks=[checkpoints(place, every_n_train_steps=1)]
    )
    assert unbroken == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
    assert fit(place, make, checkpoint=tmp_path / "step=1.ckpt", max_epochs=1)[0] == unbroken[2:]


def test_a_seeded_run_refuses_a_checkpoint_of_other_data(tmp_path):
    place = Place(0, 1, tmp_path)
    saving = [checkpoints(place, every_n_train_steps=1)]
    fit(place, partial(seeded, "shuffled"), max_steps=1, callbacks=saving)
    other = partial(DataLoader, Noisy(30), 4, True, seed=7)
    with pytest.raises(ValueError, match="saved for 22 samples, but this dataset has 30"):
        fit(place, other, checkpoint=tmp_path / "step=1.ckpt", max_steps=2)


@ranks.one_and_several("shuffled", "in_order", "num_samples", "workers")
def test_an_unseeded_loader_is_torchs(place, order):
    def run(kind, hook):
        options = ORDERS["shuffled" if order == "workers" else order]()
        make = partial(kind, Noisy(), num_workers=order == "workers", **options)
        with mock.patch.dict(os.environ), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lightning.seed_everything(3, workers=True, verbose=False)
            seen, _ = fit(place, make, hook, max_epochs=2)
            batches, indices, _ = predict(place, make, hook)
        return seen, batches, indices, torch.get_rng_state(), {str(w.message) for w in caught}

    for hook in (False, True):
        assert_same(run(DataLoader, hook), run(stock.DataLoader, hook))


@ranks.one_and_several("same", "other_data", "sampler", "stream")
def test_an_unseeded_run_resumes_from_an_epochs_end_without_a_word(place, kind):
    def make(size):
        if kind == "stream":
            return DataLoader(SizedStream(), 4)
        sampler = stock.SubsetRandomSampler(range(size)) if kind == "sampler" else None
        return DataLoader(range(size), 4, sampler=sampler)

    first, _ = fit(place, partial(make, 22), max_epochs=1, callbacks=[checkpoints(place)])
    path, steps = place.folder / f"step={len(first)}.ckpt", len(first)
    again = partial(make, 23 if kind == "other_data" else 22)
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen, _ = fit(place, again, checkpoint=path, max_steps=2 * steps)
    assert len(seen) == steps and not our_warnings(caught), our_warnings(caught)


def test_an_unseeded_run_resumed_mid_epoch_warns(tmp_path):
    place, make = Place(0, 1, tmp_path), partial(DataLoader, range(22), 4)
    fit(place, make, max_steps=2, callbacks=[checkpoints(place, every_n_train_steps=2)])
    with pytest.warns(UserWarning, match="Without seed= a loader cannot resume mid-epoch"):
        seen, _ = fit(place, make, checkpoint=tmp_path / "step=2.ckpt", max_steps=3)
    assert seen == [[0, 1, 2, 3]]


@ranks.one_and_several()
def test_lanes_stay_in_order(place):
    lanes = bl.Lanes(np.arange(80), lanes=4, length=3)
    make = partial(DataLoader, lanes, 4 // place.world_size, seed=0, shard=place.shard)
    assert_same(fit(place, make, max_epochs=1)[0], list(make()))
    assert_same(fit(place, make, max_epochs=1, overfit_batches=2)[0], list(make())[:2])
    inputs = torch.cat([batch[0] for batch in predict(place, make)[0]], dim=1)
    assert len(inputs) == 4 // place.world_size and (inputs.diff() == 1).all()


@pytest.mark.parametrize("seed", [None, 0])
def test_padded_batches_and_readers_reach_the_model(seed):
    table = bl.Table({"tokens": bl.Ragged([[1, 2], [3], [4, 5, 6]])})
    make = partial(DataLoader, table, batch_size=2, seed=seed)
    assert_same(fit(ALONE, make, max_epochs=1)[0], list(make()))
    assert_same(predict(ALONE, make)[0], list(make()))
    make = partial(DataLoader, dataset=lambda: range(5), batch_size=2, seed=seed)
    for hook in (False, True):
        assert_same(predict(ALONE, make, hook)[0], list(make()))


def test_persistent_workers_last_through_fit_and_end_with_it():
    class Pids(Noisy):
        def __getitem__(self, index):
            return os.getpid()

    make = partial(DataLoader, Pids(2), seed=0, num_workers=1, persistent_workers=True)
    seen, loader = fit(ALONE, make, max_epochs=3)
    (pid,) = {pid for (pid,) in seen}
    assert pid != os.getpid() and loader._iterator is None
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
