"""Real shards and a mixture of them under each trainer. The oracle is a bare loop on one rank."""

from functools import partial

import pytest
import torch

from batchline.torch import DataLoader
from batchline.torch.accelerate import prepare
from tests.helpers import assert_same
from tests.ordering import corpus
from tests.ordering.corpus import KINDS, ROWS, numbers_in
from tests.torch.ranks import Ranks, from_all_ranks
from tests.torch.test_accelerate import leave_no_state, new_accelerator  # noqa: F401
from tests.torch.test_lightning import checkpoints, fit
from tests.torch.test_transformers import resumes, trainer_for

ranks = Ranks(__name__, 3)
SIZE = 4


def opened(place, kind):
    """All ranks share the files and the cache."""
    if place.rank == 0:
        corpus.write(place.folder)
    from_all_ranks(place, "written")
    return corpus.dataset_in(place.folder, kind)


def numbers(batch):
    return torch.tensor(numbers_in(batch["input_ids"]))


def loader_of(dataset, size=SIZE, **options):
    return DataLoader(dataset, size, True, seed=42, batch_transform=numbers, **options)


def check_two_epochs(place, dataset, seen):
    """Each step's rows are the next of the one order, and this rank has its own share of them."""
    whole, own = loader_of(dataset, SIZE * place.world_size), loader_of(dataset, shard=place.shard)
    steps = zip(*from_all_ranks(place, seen), strict=True)
    assert [set().union(*step) for step in steps] == [set(x.tolist()) for x in (*whole, *whole)]
    assert seen == [batch.tolist() for batch in (*own, *own)]


@pytest.mark.filterwarnings("ignore")
@ranks.one_and_several(*KINDS)
def test_lightning_shards_and_resumes_them(place, kind):
    make = partial(loader_of, dataset := opened(place, kind), num_workers=1)
    saving = checkpoints(place, every_n_train_steps=2)
    seen, loader = fit(place, make, max_epochs=2, callbacks=[saving])
    check_two_epochs(place, dataset, seen)
    assert sum(from_all_ranks(place, loader.report().transfers.blocks)) > 0
    for step in (2, 8):
        checkpoint = place.folder / f"step={step}.ckpt"
        assert fit(place, make, checkpoint=checkpoint, max_epochs=2)[0] == seen[step:]


@ranks.one_and_several(*KINDS)
def test_accelerate_shards_and_resumes_them(place, kind):
    dataset, accelerator, seen = opened(place, kind), new_accelerator(), []
    loader = prepare(accelerator, loader_of(dataset))
    for batch in loader.cycle():
        seen.append(batch.tolist())
        if len(seen) == 3:
            accelerator.save_state(place.folder / "saved")
        if len(seen) == 2 * len(loader):
            break
    check_two_epochs(place, dataset, seen)
    loader = prepare(accelerator := new_accelerator(), loader_of(dataset))
    accelerator.load_state(place.folder / "saved")
    assert [batch.tolist() for batch in (*loader, *loader)] == seen[3:]


@ranks.several(*KINDS)
def test_accelerate_gathers_each_row_once_whatever_the_last_step_holds(place, kind):
    dataset = opened(place, kind)
    expected = sorted(next(iter(loader_of(dataset, ROWS))).tolist())
    for done in range(1, 13):  # on one process, so that the last step has every size
        first, accelerator = loader_of(dataset, done), new_accelerator()
        rows, loader = next(iter(first)).tolist(), prepare(accelerator, loader_of(dataset))
        loader.load_state_dict(first.state_dict())
        rows += [row for batch in loader for row in accelerator.gather_for_metrics(batch).tolist()]
        assert sorted(rows) == expected, done


@resumes
@ranks.one_and_several(*KINDS)
def test_our_trainer_shards_and_resumes_them(place, kind):
    dataset, saving = opened(place, kind), {"save_strategy": "steps", "save_steps": 3}
    (unbroken := trainer_for(place, dataset, saving)).train()
    check_two_epochs(place, dataset, [numbers_in(batch["input_ids"]) for batch in unbroken.seen])
    for step in (3, 6):
        (resumed := trainer_for(place, dataset)).train(str(place.folder / f"checkpoint-{step}"))
        assert resumed.seen == unbroken.seen[step:]
        assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


@ranks.one_and_several()
def test_our_trainer_predicts_shards_in_their_order(place):
    shards = opened(place, "shards")
    predicted = trainer_for(place, None).predict(shards.with_columns({"label": [1] * 7 + [0] * 43}))
    assert predicted.label_ids.tolist() == [1] * 7 + [0] * 43
