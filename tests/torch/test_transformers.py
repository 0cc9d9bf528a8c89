"""The transformers Trainer, on one process and two, with a tiny model built from its config."""

import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import transformers

import batchline as bl
from batchline.torch import DataLoader, collate
from batchline.torch.transformers import Trainer
from tests.helpers import assert_same
from tests.torch.ranks import Place, Ranks, from_all_ranks
from tests.torch.test_accelerate import leave_no_state  # noqa: F401

ranks = Ranks(__name__, 2)
ROWS = 21
SENTENCES = [[row + 1] * (row % 4 + 1) for row in range(ROWS)]
TABLE = bl.Table(
    {
        "input_ids": bl.Ragged(SENTENCES),
        "label": np.arange(ROWS, dtype=np.int32) % 2,
        "text": [str(row) for row in range(ROWS)],
        "unused": np.zeros(ROWS),
    }
)
CONFIG = {
    "vocab_size": 32,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 4,
}


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        row = range(ROWS)[index]  # the Trainer finds lengths by reading until an IndexError
        return {"input_ids": [row + 1, random.randrange(32)], "label": row % 2, "unused": 0}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Augmented()[row] for row in range(10))


class Counted(bl.Source):
    def __init__(self):
        self.sizes = []

    def __len__(self):
        return ROWS

    def take(self, indices):
        self.sizes.append(len(indices))
        return {"input_ids": np.stack([indices, indices], axis=1), "label": indices % 2}


def trainer_for(
    place, dataset, arguments=(), kind=Trainer, task="SequenceClassification", **options
):
    """A trainer whose `seen` lists what its model is called with."""
    torch.manual_seed(0)
    model = getattr(transformers, f"BertFor{task}")(transformers.BertConfig(**CONFIG))
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        place.folder,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        per_device_eval_batch_size=4,
        **defaults | dict(arguments),
    )
    trainer = kind(model, arguments, train_dataset=dataset, **options)
    seen = trainer.seen = []

    def note(model, _, inputs):
        seen.append(
            {name: x.tolist() for name, x in inputs.items() if torch.is_tensor(x) and x.ndim}
        )

    model.register_forward_pre_hook(note, with_kwargs=True)
    return trainer


@pytest.fixture
def alone(tmp_path):
    return Place(0, 1, tmp_path)


def padded(rows, value=0):
    return [row + [value] * (max(map(len, rows)) - len(row)) for row in rows]


@ranks.one_and_several()
def test_a_table_trains_without_a_collator_and_is_sharded_once(place):
    trainer = trainer_for(place, TABLE, {"data_seed": 5})
    trainer.train()
    order = DataLoader(range(ROWS), 4, True, seed=5, shard=place.shard)
    assert trainer.seen == [
        {
            "input_ids": padded([SENTENCES[row] for row in rows]),
            "labels": [row % 2 for row in rows],
            "attention_mask": padded([[1] * len(SENTENCES[row]) for row in rows]),
        }
        for rows in (batch.tolist() for _ in range(2) for batch in order)
    ]


def setup_of(kind):
    return {
        "augmented": (Augmented(), {}, {}),
        "accumulated": (Augmented(), {"gradient_accumulation_steps": 2}, {}),
        "stream": (Stream(), {"max_steps": 6}, {}),  # which takes it through several epochs
        "by_length": (Augmented(), {"train_sampling_strategy": "group_by_length"}, {}),
        "rebalanced": (Augmented(), {"train_sampling_strategy": "batch_rebalance"}, {}),
        "buckets": (
            TABLE,
            {},
            {"batch_sampler": bl.BucketSampler(TABLE["input_ids"].lengths, max_tokens=12)},
        ),
    }[kind]


@ranks.one_and_several("augmented", "accumulated", "stream", "by_length", "rebalanced", "buckets")
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(place, kind):
    def train(checkpoint=None, **saving):
        dataset, arguments, options = setup_of(kind)
        trainer = trainer_for(place, dataset, arguments | saving, loader_options=options)
        trainer.train(checkpoint and str(place.folder / f"checkpoint-{checkpoint}"))
        assert trainer.callback_handler.train_dataloader.report().batches >= len(trainer.seen)
        return trainer

    unbroken = train(save_strategy="steps", save_steps=1)
    mine, *others = from_all_ranks(place, unbroken.seen)
    assert mine not in others
    half = unbroken.state.global_step // 2
    for step in (1, half, half + 1):
        resumed = train(step)
        assert resumed.seen and resumed.seen == unbroken.seen[-len(resumed.seen) :], step
        assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_a_resume_with_another_batch_size_says_that_it_is_not_exact(alone):
    trainer_for(alone, TABLE, {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}).train()
    trainer = trainer_for(alone, TABLE, {"gradient_accumulation_steps": 2, "max_steps": 3})
    with pytest.warns(UserWarning, match="saved with 4 rows to an update, but this run has 8"):
        trainer.train(str(alone.folder / "checkpoint-2"))


def test_a_stock_trainers_checkpoint_can_be_resumed(alone):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trainer_for(alone, Augmented(), saving, kind=transformers.Trainer).train()
    trainer = trainer_for(alone, Augmented(), {"num_train_epochs": 1})
    trainer.train(str(alone.folder / "checkpoint-1"))
    assert len(trainer.seen) == 5


@ranks.one_and_several("seed", "on_error")
def test_evaluation_refuses_options_that_would_spoil_gathering(place, name):
    options = {name: {"seed": 0, "on_error": "skip"}[name]}
    trainer = trainer_for(place, None, eval_loader_options=options)
    if place.world_size == 1:
        assert trainer.predict(TABLE).label_ids.tolist() == TABLE["label"].tolist()
        return
    with pytest.raises(ValueError, match=f"eval_loader_options cannot have {name}="):
        trainer.predict(TABLE)


@pytest.mark.parametrize("encoder", [bl.Ragged([[1], [2, 3]]), np.ones((2, 5), np.int64)])
def test_each_mask_comes_from_its_own_column(alone, encoder):
    columns = {"decoder_input_ids": [[1, 2, 3], [4]], "candidates": [[1], [1, 2, 3, 4]]}
    table = bl.Table({name: bl.Ragged(rows) for name, rows in columns.items()})
    table = table.with_columns({"input_ids": encoder})
    (batch,) = trainer_for(alone, None, {"remove_unused_columns": False}).get_test_dataloader(table)
    expected = {"decoder_attention_mask": [[1, 1, 1], [1, 0, 0]]}
    if isinstance(encoder, bl.Ragged):
        expected["attention_mask"] = [[1, 0], [1, 1]]
    assert {name: batch[name].tolist() for name in batch if "mask" in name} == expected


def test_a_resume_seeks_and_each_batch_is_one_gather(alone):
    trainer_for(alone, Counted(), {"save_strategy": "steps", "save_steps": 9}).train()
    source = Counted()
    trainer_for(alone, source).train(str(alone.folder / "checkpoint-9"))
    assert source.sizes == [4, 4, 1]


@ranks.one_and_several()
def test_predictions_are_the_stock_trainers(place):
    def pad(rows):
        inputs = [row["input_ids"] for row in rows]
        return {
            "input_ids": torch.tensor(padded(inputs)),
            "attention_mask": torch.tensor(padded([[1] * len(row) for row in inputs])),
            "labels": torch.tensor([row["label"] for row in rows]),
        }

    rows = datasets.Dataset.from_dict({"input_ids": SENTENCES, "label": np.arange(ROWS) % 2})
    expected = trainer_for(place, None, kind=transformers.Trainer, data_collator=pad).predict(rows)
    for dataset, collator in ((TABLE, None), (rows, pad)):
        trainer = trainer_for(place, None, data_collator=collator)
        assert_same(trainer.predict(dataset)[:2], expected[:2])
        assert trainer.callback_handler.eval_dataloader.report().batches == len(trainer.seen)


def test_padding_is_left_out_of_token_labels(alone):
    labels = [[token % 2 for token in row] for row in SENTENCES]
    table = bl.Table({"input_ids": bl.Ragged(SENTENCES), "labels": bl.Ragged(labels)})
    arguments = {"max_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = trainer_for(alone, table, arguments, task="TokenClassification")
    trainer.train()
    assert trainer.seen[0]["labels"] == padded(labels[:4], -100)


def test_batches_must_be_dicts_or_be_made_dicts(alone):
    def named(batch):
        return {"input_ids": batch[0], "label": batch[1]}

    table = bl.Table((bl.Ragged(SENTENCES), np.arange(ROWS) % 2))
    with pytest.raises(TypeError, match="needs a dict of the model's arguments, not a tuple"):
        trainer_for(alone, table).train()
    options = {"batch_transform": named}
    ours = trainer_for(alone, table, loader_options=options, eval_loader_options=options)
    expected = trainer_for(alone, TABLE)
    for trainer in (ours, expected):
        trainer.train()
        trainer.evaluate(trainer.train_dataset)
    assert ours.seen == expected.seen


def test_evaluation_keeps_persistent_workers(alone):
    arguments = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = trainer_for(alone, None, arguments, eval_dataset=TABLE)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    loader = trainer.get_eval_dataloader()
    assert loader.report().batches == 12
    loader.close()


def test_training_needs_a_seed(alone):
    with pytest.raises(ValueError, match="resuming needs a seed"):
        trainer_for(alone, TABLE, loader_options={"seed": None})


@pytest.mark.parametrize("remove_unused_columns", [False, True])
def test_a_source_is_correct_in_the_stock_trainer(alone, remove_unused_columns):
    def labelled(rows):
        batch = collate(rows)
        return {"input_ids": batch["input_ids"], "labels": batch["label"]}

    source, make = Counted(), partial(trainer_for, kind=transformers.Trainer)
    arguments = {"remove_unused_columns": remove_unused_columns, "max_steps": 2}
    arguments["train_sampling_strategy"] = "sequential"
    trainer = make(alone, source, arguments, data_collator=labelled)
    trainer.train()
    assert trainer.seen[1] == {"input_ids": [[n, n] for n in range(4, 8)], "labels": [0, 1, 0, 1]}
    assert set(source.sizes) == {1 if remove_unused_columns else 4}
