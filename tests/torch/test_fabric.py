"""Lightning Fabric, on one process and two."""

import warnings

import lightning
import pytest
import torch
from torch.utils import data as stock

from batchline.torch import DataLoader
from tests.torch.ranks import Ranks, epochs_of
from tests.torch.test_lightning import OPTIONS, ORDERS, least_shard, seeded

ranks = Ranks(__name__, 2)


def fabric_for(place):
    strategy = "ddp" if place.world_size > 1 else "auto"
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=place.world_size)
    fabric.launch()
    return fabric


@ranks.one_and_several(*ORDERS)
def test_a_seeded_loader_is_sharded_once_and_keeps_its_order(place, order):
    fabric, expected = fabric_for(place), epochs_of(seeded(order, shard=place.shard), 2)
    for shard in {least_shard(place, order), place.world_size > 1}:
        assert epochs_of(fabric.setup_dataloaders(seeded(order, shard=shard)), 2) == expected


@ranks.several()
def test_a_loader_that_nothing_shards_says_so(place):
    fabric = fabric_for(place)
    with pytest.raises(TypeError, match="batch sampler"):
        fabric.setup_dataloaders(seeded("buckets"))
    loader = fabric.setup_dataloaders(seeded("buckets"), use_distributed_sampler=False)
    with pytest.warns(UserWarning, match="all 2 ranks get the same batches"):
        list(loader)


@ranks.several()
def test_the_rebuild_keeps_every_option(place):
    loader = DataLoader(range(22), 4, True, **OPTIONS)
    rebuilt = fabric_for(place).setup_dataloaders(loader)._dataloader
    assert type(rebuilt) is DataLoader and rebuilt is not loader
    assert {name: getattr(rebuilt, name) for name in OPTIONS} == OPTIONS


@ranks.one_and_several("shuffled", "num_samples", "buckets")
def test_save_and_load_resume_at_every_step(place, order):
    """Fabric's own count of epochs starts again from 0, after the state has been loaded."""
    fabric, unbroken = fabric_for(place), []
    wrapper = fabric.setup_dataloaders(seeded(order, shard=least_shard(place, order)))
    for _ in range(3):
        for batch in wrapper:
            unbroken.append(batch.tolist())
            fabric.save(place.folder / f"{len(unbroken)}.ckpt", {"loader": wrapper})
    for step in range(1, len(unbroken) + 1):
        loader = seeded(order, shard=least_shard(place, order))
        wrapper = fabric.setup_dataloaders(loader)
        fabric.load(place.folder / f"{step}.ckpt", {"loader": wrapper})
        assert epochs_of(wrapper, 3 - loader.epoch) == unbroken[step:], step


@ranks.one_and_several()
def test_a_wrapper_that_has_run_goes_back_to_a_checkpoint(place):
    """Fabric's count of epochs is then ahead of the state's."""
    fabric, loader = fabric_for(place), seeded("shuffled")
    wrapper = fabric.setup_dataloaders(loader)
    batches = iter(wrapper)
    first = next(batches).tolist()
    fabric.save(place.folder / "1.ckpt", {"loader": wrapper})
    rest = epochs_of(batches, 1) + epochs_of(wrapper, 1)
    fabric.load(place.folder / "1.ckpt", {"loader": wrapper})
    assert epochs_of(wrapper, 2) == rest
    loader.set_epoch(0)
    assert epochs_of(wrapper, 2) == [first, *rest]


@ranks.several()
def test_the_loader_given_to_fabric_does_not_claim_to_be_unsharded(place):
    loader = seeded("shuffled")
    fabric_for(place).setup_dataloaders(loader)
    with warnings.catch_warnings(action="error"):
        loader.sampler.set_epoch(1)


@ranks.one_and_several("before", "after")
def test_the_loader_given_to_fabric_keeps_the_position(place, when):
    fabric, first, second = fabric_for(place), seeded("shuffled"), seeded("shuffled")
    batches = iter(fabric.setup_dataloaders(first))
    next(batches)
    if when == "before":
        second.load_state_dict(first.state_dict())
    wrapper = fabric.setup_dataloaders(second)
    if when == "after":
        second.load_state_dict(first.state_dict())
    assert epochs_of(wrapper, 1) == epochs_of(batches, 1) != []
    assert first.epoch == second.epoch == 1


@ranks.one_and_several("shuffled", "in_order", "num_samples")
def test_an_unseeded_loader_is_torchs(place, order):
    def run(kind):
        torch.manual_seed(0)
        return epochs_of(fabric_for(place).setup_dataloaders(kind(range(22), **ORDERS[order]())), 2)

    assert run(DataLoader) == run(stock.DataLoader)
