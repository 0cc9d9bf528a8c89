"""The transformers Trainer, on one process and two, with a tiny model built from its config."""

import random
import warnings
from functools import partial

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import batchline as bl
from batchline.torch import DataLoader, collate
from batchline.torch.transformers import Seq2SeqTrainer, Trainer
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
T5_CONFIG = {
    "vocab_size": 32,
    "d_model": 8,
    "d_kv": 4,
    "d_ff": 8,
    "num_layers": 1,
    "num_heads": 1,
    "decoder_start_token_id": 0,
    "dropout_rate": 0.0,
}
HAS_STRATEGIES = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
BY_LENGTH = (
    {"train_sampling_strategy": "group_by_length"} if HAS_STRATEGIES else {"group_by_length": True}
)
REBALANCED = ["rebalanced"] * hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler")
IN_ORDER = {"shuffle": False}
resumes = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="transformers refuses to load a checkpoint before torch 2.6"
)

# On several CPU processes, transformers 4.57 loads any checkpoint onto "cpu:0", unknown to torch.
torch.serialization.register_package(
    99, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        row = range(ROWS)[index]  # the Trainer finds lengths by reading until an IndexError
        return {"input_ids": [row + 1, random.randrange(32)], "label": row % 2, "unused": 0}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Augmented()[row] for row in range(10))


class Rotating(torch.utils.data.Sampler):
    """Each pass starts one row further on, so a resume must make up for the earlier ones."""

    start = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.start += 1
        return iter(np.roll(np.arange(ROWS), self.start).tolist())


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
    if issubclass(kind, transformers.Seq2SeqTrainer):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**T5_CONFIG))
        settings = transformers.Seq2SeqTrainingArguments
    else:
        model = getattr(transformers, f"BertFor{task}")(transformers.BertConfig(**CONFIG))
        settings = transformers.TrainingArguments
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "no"}
    arguments = settings(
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
        "accumulated_stream": (Stream(), {"max_steps": 6, "gradient_accumulation_steps": 2}, {}),
        "by_length": (Augmented(), BY_LENGTH, {}),
        "rotating": (Augmented(), {}, {"sampler": Rotating()}),
        "rebalanced": (Augmented(), {"train_sampling_strategy": "batch_rebalance"}, {}),
        "buckets": (
            TABLE,
            {},
            {"batch_sampler": bl.BucketSampler(TABLE["input_ids"].lengths, max_tokens=12)},
        ),
    }[kind]


@resumes
@ranks.one_and_several(
    "augmented",
    "accumulated",
    "stream",
    "accumulated_stream",
    "by_length",
    "rotating",
    "buckets",
    *REBALANCED,
)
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


@resumes
def test_a_resume_with_another_batch_size_says_that_it_is_not_exact(alone):
    trainer_for(alone, TABLE, {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}).train()
    trainer = trainer_for(alone, TABLE, {"gradient_accumulation_steps": 2, "max_steps": 3})
    with pytest.warns(UserWarning, match="saved with 4 rows to an update, but this run has 8"):
        trainer.train(str(alone.folder / "checkpoint-2"))


@resumes
def test_a_resume_with_other_data_says_so_and_goes_on(alone):
    trainer_for(alone, TABLE, {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}).train()
    fewer = torch.utils.data.Subset(TABLE, range(20))
    trainer = trainer_for(alone, fewer, {"num_train_epochs": 1})
    with pytest.warns(UserWarning, match="saved for 21 samples, but this dataset has 20"):
        trainer.train(resume_from_checkpoint=True)
    assert len(trainer.seen) == 3


@resumes
def test_ignore_data_skip_starts_the_epoch_again(alone):
    unbroken = trainer_for(alone, TABLE, {"save_strategy": "steps", "save_steps": 8})
    unbroken.train()
    resumed = trainer_for(alone, TABLE, {"ignore_data_skip": True, "max_steps": 10})
    resumed.train(str(alone.folder / "checkpoint-8"))
    assert resumed.seen == unbroken.seen[6:8]


@resumes
@pytest.mark.parametrize("own_loader", [False, True])
def test_a_stock_loader_still_resumes_the_stock_way(alone, own_loader):
    class Own(Trainer):
        def get_train_dataloader(self):
            collator = transformers.default_data_collator
            return self.accelerator.prepare(
                torch.utils.data.DataLoader(rows, 4, collate_fn=collator)
            )

    rows = [{"input_ids": [row], "label": row % 2} for row in range(ROWS)]
    make = partial(trainer_for, alone, rows, kind=Own if own_loader else transformers.Trainer)
    unbroken = make({"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 1})
    unbroken.train()
    resumed = make({"num_train_epochs": 1})
    resumed.train(str(alone.folder / "checkpoint-2"))
    assert resumed.seen == unbroken.seen[2:]


@resumes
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


@resumes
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
    options = {"task": "TokenClassification", "loader_options": IN_ORDER}
    for tokenizer in (None, tokenizer_with(0)):
        trainer = trainer_for(alone, table, {"max_steps": 1}, processing_class=tokenizer, **options)
        trainer.train()
        assert trainer.seen[0]["labels"] == padded(labels[:4], -100)


def tokenizer_with(pad_id, side="right"):
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(32)}, "w1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token=f"w{pad_id}", padding_side=side
    )


def first_batch(trainer, dataset):
    batch = next(iter(trainer.get_test_dataloader(dataset)))
    return {name: (column.dtype, column.tolist()) for name, column in batch.items()}


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ({"pad_value": 9}, [[1, 9], [2, 3]]),
        ({"side": "left"}, [[0, 1], [2, 3]]),
        ({"pad_value": 9, "side": "left"}, [[9, 1], [2, 3]]),
    ],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tables_own_padding_outranks_the_tokenizers(alone, padding, expected, side):
    table = bl.Table({"input_ids": bl.Ragged([[1], [2, 3]], **padding)})
    batch = first_batch(trainer_for(alone, None, processing_class=tokenizer_with(31, side)), table)
    assert batch["input_ids"][1] == expected
    assert batch["attention_mask"][1] == [[token in (1, 2, 3) for token in x] for x in expected]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_table_with_the_default_padding_gets_the_tokenizers(alone, side):
    generator, tokenizer = random.Random(0), tokenizer_with(31, side)
    stock = trainer_for(alone, None, kind=transformers.Trainer, processing_class=tokenizer)
    ours = trainer_for(alone, None, processing_class=tokenizer)
    for _ in range(20):
        ids = [generator.choices(range(3), k=generator.randint(1, 4)) for _ in range(4)]
        table = bl.Table({"input_ids": bl.Ragged(ids, dtype=np.uint16), "label": [0, 1, 1, 0]})
        rows = datasets.Dataset.from_dict({"input_ids": ids, "label": [0, 1, 1, 0]})
        assert first_batch(ours, table) == first_batch(stock, rows)


def test_labels_move_with_the_ids_that_a_tokenizer_pads_on_the_left(alone):
    labels = bl.Ragged([[4], [5, 6]], dtype=np.uint16)
    table = bl.Table({"input_ids": bl.Ragged([[1], [2, 3]]), "labels": labels})
    batch = first_batch(
        trainer_for(alone, None, processing_class=tokenizer_with(31, "left")), table
    )
    assert batch["input_ids"][1] == [[31, 1], [2, 3]] and batch["labels"][1] == [[-100, 4], [5, 6]]


def test_with_a_tokenizer_a_transform_gets_what_its_collator_would_give(alone):
    def flip(batch):
        return {**batch, "input_ids": batch.input_ids.flip(1), "labels": 1 - batch["labels"]}

    table = bl.Table({"input_ids": bl.Ragged([[1], [2, 3]]), "label": [0, 1]})
    options = {"processing_class": tokenizer_with(31), "loader_options": {"batch_transform": flip}}
    batch = first_batch(trainer_for(alone, None, **options), table)
    assert batch["input_ids"][1] == [[31, 1], [3, 2]] and batch["labels"][1] == [1, 0]


def test_a_collator_that_the_user_names_has_the_last_word(alone):
    table, tokenizer = (
        bl.Table({"input_ids": bl.Ragged([[1], [2, 3]], pad_value=9)}),
        tokenizer_with(31),
    )
    collator = transformers.DataCollatorWithPadding(tokenizer)
    named = trainer_for(alone, None, processing_class=tokenizer, data_collator=collator)
    by_position = Trainer(named.model, named.args, collator, processing_class=tokenizer)
    assigned = trainer_for(alone, None, processing_class=tokenizer)
    assigned.data_collator = collator
    for trainer in (named, by_position, assigned):
        assert first_batch(trainer, table)["input_ids"][1] == [[1, 31], [2, 3]]
    zeros = trainer_for(alone, None, processing_class=tokenizer, data_collator=collate)
    assert first_batch(zeros, TABLE)["input_ids"][1] == padded(SENTENCES[:4])


PAIRS = {"input_ids": SENTENCES, "labels": [[row + 2] * (row % 3 + 1) for row in range(ROWS)]}
PAIRS_TABLE = bl.Table({name: bl.Ragged(rows) for name, rows in PAIRS.items()})


@ranks.one_and_several("plain", "smoothed")
def test_seq2seq_trains_and_generates_as_the_stock_trainer_does(place, kind):
    class InOrder(transformers.Seq2SeqTrainer):
        def _get_train_sampler(self, dataset):
            return torch.utils.data.SequentialSampler(dataset)

    arguments = {"max_steps": 2, "predict_with_generate": True, "generation_max_length": 4}
    arguments["label_smoothing_factor"] = 0.1 * (kind == "smoothed")
    rows, tokenizer = datasets.Dataset.from_dict(PAIRS), tokenizer_with(0)
    make = partial(trainer_for, place, arguments=arguments, processing_class=tokenizer)
    stock = make(rows, kind=InOrder)
    stock.data_collator = transformers.DataCollatorForSeq2Seq(tokenizer, stock.model)
    expected = stock.predict(rows)
    ours = make(PAIRS_TABLE, kind=Seq2SeqTrainer, loader_options=IN_ORDER)
    assert_same(ours.predict(PAIRS_TABLE)[:2], expected[:2])
    assert ours.callback_handler.eval_dataloader.report().batches
    if place.world_size == 1:  # on more, rows are dealt differently
        for trainer in (stock, ours):
            trainer.train()
        assert_same(ours.model.state_dict(), stock.model.state_dict())


@resumes
def test_seq2seq_resumes(alone):
    make = partial(trainer_for, alone, PAIRS_TABLE, kind=Seq2SeqTrainer)
    unbroken = make({"save_strategy": "steps", "save_steps": 8})
    unbroken.train()
    resumed = make()
    resumed.train(resume_from_checkpoint=str(alone.folder / "checkpoint-8"))
    assert resumed.seen == unbroken.seen[8:]
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


def test_batches_must_be_dicts_or_be_made_dicts(alone):
    def named(batch):
        return {"input_ids": batch[0], "label": batch[1]}

    table = bl.Table((bl.Ragged(SENTENCES), np.arange(ROWS) % 2))
    with pytest.raises(TypeError, match="needs a dict of its arguments, not a tuple"):
        trainer_for(alone, table).train()
    ours = trainer_for(alone, table, loader_options={"batch_transform": named})
    expected = trainer_for(alone, TABLE)
    for trainer in (ours, expected):
        trainer.train()
        trainer.evaluate(trainer.train_dataset)
        trainer.predict(trainer.train_dataset)
    assert ours.seen == expected.seen


def shifted(by, batch):
    return {**batch, "input_ids": batch["input_ids"] + by()}


@pytest.mark.parametrize("dataset", [Counted(), [{"input_ids": [row, row]} for row in range(4)]])
def test_evaluation_has_trainings_transform_unless_it_names_one(alone, dataset):
    training = {"batch_transform": partial(shifted, lambda: 1)}
    for options, first in (
        ({"num_workers": 0}, 1),
        ({"batch_transform": None}, 0),
        ({"batch_transform": partial(shifted, lambda: 2)}, 2),
    ):
        trainer = trainer_for(alone, None, loader_options=training, eval_loader_options=options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert first_batch(trainer, dataset)["input_ids"][1][0] == [first, first]
        assert not any("random" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, partial(torch.rand, ()), lambda: bl.rng().random()]
)
def test_evaluation_says_when_it_has_taken_over_an_augmentation(alone, draw):
    options = {"batch_transform": partial(shifted, draw)}
    with pytest.warns(UserWarning, match="loader_options, which draws random numbers"):
        first_batch(trainer_for(alone, None, loader_options=options), Counted())


def test_evaluation_keeps_persistent_workers(alone):
    arguments = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = trainer_for(alone, None, arguments, eval_dataset=TABLE)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    loader = trainer.get_eval_dataloader()
    assert loader.report().batches == 12
    assert len(trainer.get_eval_dataloader(torch.utils.data.Subset(TABLE, range(4)))) == 1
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
    trainer = make(alone, source, arguments, data_collator=labelled)
    trainer.train()
    rows = [row for batch in trainer.seen for row, _ in batch["input_ids"]]
    assert len(set(rows)) == 8
    assert trainer.seen == [
        {"input_ids": [[row, row] for row in part], "labels": [row % 2 for row in part]}
        for part in (rows[:4], rows[4:])
    ]
    assert set(source.sizes) == {1 if remove_unused_columns else 4}
