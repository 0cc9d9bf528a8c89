"""`model_inputs` on tiny random models. The oracle is the same model, on each document alone."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import batchline as bl
from batchline.torch import DataLoader
from batchline.torch.transformers import Trainer, model_inputs
from tests.helpers import assert_same, run_python
from tests.sources.test_packed import everything, numbered
from tests.torch.ranks import Ranks
from tests.torch.test_accelerate import leave_no_state  # noqa: F401
from tests.torch.test_transformers import T5_CONFIG, tokenizer_with

ranks = Ranks(__name__, 2)
DOCUMENTS = numbered([5, 2, 7, 1, 3, 4, 6])
ANSWERS = [[-100] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in DOCUMENTS]
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 1}
CONFIGS = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 3},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.3, "dropout": 0.0},
    "mpt": {},
    "bert": {"intermediate_size": 16},
    "mamba": {"state_size": 2},
}


def tiny(name, kind=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, initializer_range=0.3, **SIZES, **CONFIGS[name]
    )
    return kind.from_config(config, **options).eval()


def alone(model, documents, labels):
    """The logits of each document, and the mean loss of all their predictions."""
    logits = [model(input_ids=torch.tensor([ids])).logits[0].float() for ids in documents]
    targets = torch.tensor([label for row in labels for label in row[1:]])
    return torch.cat(logits), cross_entropy(torch.cat([rows[:-1] for rows in logits]), targets)


def pieces(packs):
    """What each segment holds, in the order of the rows."""
    rows = zip(packs.values, packs.segments, strict=True)
    return [ids[row == number].tolist() for ids, row in rows for number in range(1, row.max() + 1)]


def with_cache(forward, **inputs):
    return forward(**inputs | {"use_cache": True})


def check_packed(model, convert, split=False, labels=None, tolerance=1e-4):
    packed = bl.Packed(DOCUMENTS, 11, labels=labels, split=split)
    (packs,) = DataLoader(packed, batch_size=len(packed))
    label_of = dict(
        zip(np.concatenate(DOCUMENTS), np.concatenate(labels or DOCUMENTS), strict=True)
    )
    documents = pieces(packs)
    logits, loss = alone(model, documents, [[label_of[id] for id in ids] for ids in documents])
    output = model(**convert(packs))
    assert output.logits.isfinite().all()
    assert_close(output.logits[packs.segments > 0].float(), logits, atol=tolerance, rtol=0)
    assert_close(output.loss.float(), loss, atol=tolerance, rtol=0)
    joined = model(input_ids=packs.values).logits[packs.segments > 0]
    assert (joined - logits).abs().max() > 10 * tolerance  # so a leak would have shown


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.15)]
)
def test_packed_documents_have_the_logits_and_loss_of_each_alone(name, attention, dtype, tolerance):
    model = tiny(name, attn_implementation=attention, dtype=dtype)
    for convert in (model_inputs, partial(model_inputs, model=model)):
        for split in (False, True):
            for labels in (None, ANSWERS):
                check_packed(model, convert, split, labels, tolerance)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "opt"])
def test_under_autocast(name, attention):
    model = tiny(name, attn_implementation=attention)
    with torch.autocast("cpu", torch.bfloat16):
        check_packed(model, partial(model_inputs, model=model), tolerance=0.15)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_that_does_not_read_positions_gets_a_mask(attention):
    if transformers.__version__.startswith("4."):
        model = tiny("opt", attn_implementation=attention)
    elif attention == "eager":
        model = tiny("mpt")
    else:  # every model that has SDPA now reads them, unless it is handed a cache
        model = tiny("gpt2", attn_implementation=attention)
        model.forward = partial(with_cache, model.forward)
    check_packed(model, partial(model_inputs, model=model), labels=ANSWERS)
    assert model_inputs(bl.Packed(DOCUMENTS, 8).take([0]), model=model)["attention_mask"].ndim == 4


def test_a_sliding_window_is_kept_or_the_rows_are_refused():
    model = tiny("mistral")
    if "attention_mask" in model_inputs(bl.Packed(DOCUMENTS, 3).take([0]), model=model):
        with pytest.raises(ValueError, match="has 7 tokens, but this model looks back only 3"):
            check_packed(model, partial(model_inputs, model=model))
    else:
        check_packed(model, model_inputs)


@pytest.mark.parametrize(
    "make",
    [
        partial(tiny, "mamba"),
        partial(tiny, "bert", transformers.AutoModelForMaskedLM),
        partial(tiny, "llama", transformers.AutoModelForSequenceClassification),
        lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5_CONFIG)),
    ],
    ids=["recurrent", "masked", "classifier", "encoder-decoder"],
)
def test_a_model_that_cannot_keep_documents_apart_is_refused(make):
    with pytest.raises(ValueError, match=r"did not keep two packed documents apart.*Pad the"):
        model_inputs(bl.Packed(DOCUMENTS, 8).take([0]), model=make())


def test_a_model_is_tried_once_and_left_as_it_was():
    model, calls = tiny("gpt2").train(), []
    model.transformer.drop.p = 0.5
    model.transformer.h[0].eval()
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    modes, generator = [module.training for module in model.modules()], torch.get_rng_state()
    packs = bl.Packed(DOCUMENTS, 8).take([0])
    model_inputs(packs, model=model)
    tried = len(calls)
    model_inputs(packs, model=model)
    assert len(calls) == tried > 0
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 8))
def test_labels_and_bounds_follow_the_segments(sizes, length):
    packs = everything(bl.Packed(numbered(sizes), length))
    inputs, expected = model_inputs(packs), pieces(packs)
    real = torch.from_numpy(packs.segments > 0)
    assert inputs["labels"][real].tolist() == [x for ids in expected for x in [-100, *ids[1:]]]
    assert (inputs["labels"][~real] == -100).all()
    spans = inputs["input_ids"].flatten().split(inputs["cu_seq_lens_q"].diff().tolist())
    assert [span.tolist() for span in spans if span.any()] == expected
    assert inputs["cu_seq_lens_q"].dtype == torch.int32  # as FlashAttention wants them


def test_as_a_batch_transform_in_workers():
    packed = bl.Packed(DOCUMENTS, 8, labels=ANSWERS)
    loader = DataLoader(packed, 2, num_workers=1, batch_transform=model_inputs, device="cpu")
    assert_same(list(loader), [model_inputs(packs) for packs in DataLoader(packed, 2)])


def padded_batch(**columns):
    table = bl.Table({name: bl.Ragged(rows, dtype=np.int16) for name, rows in columns.items()})
    table = table.with_columns({"text": ["words"] * len(table)})
    (batch,) = DataLoader(table, batch_size=len(table), batch_transform=model_inputs)
    return batch


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_padded_rows_for_a_causal_model(name):
    model, batch = tiny(name), padded_batch(input_ids=DOCUMENTS, labels=ANSWERS)
    output = model(**batch)
    logits = output.logits[batch["attention_mask"] == 1]
    assert_close((logits, output.loss), alone(model, DOCUMENTS, ANSWERS), atol=1e-4, rtol=0)


def test_padded_rows_for_a_masked_model():
    model = tiny("bert", transformers.AutoModelForMaskedLM)
    logits, _ = alone(model, DOCUMENTS, ANSWERS)
    loss = model(**padded_batch(input_ids=DOCUMENTS, labels=ANSWERS)).loss
    assert_close(loss, cross_entropy(logits, torch.from_numpy(np.concatenate(ANSWERS))))


def test_padded_rows_for_an_encoder_and_decoder():
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**T5_CONFIG)).eval()
    targets = DOCUMENTS[::-1]
    total = sum(
        len(target) * model(torch.tensor([source]), labels=torch.tensor([target])).loss
        for source, target in zip(DOCUMENTS, targets, strict=True)
    )
    loss = model(**padded_batch(input_ids=DOCUMENTS, labels=targets)).loss
    assert_close(loss, total / sum(map(len, targets)))


def test_a_lone_padded_is_the_input_ids():
    inputs = model_inputs(bl.Ragged([[1, 0], [2]], dtype=np.uint16).take([0, 1]))
    expected = {"input_ids": [[1, 0], [2, 0]], "attention_mask": [[1, 1], [1, 0]]}
    assert_same(inputs, {name: torch.tensor(rows) for name, rows in expected.items()})


def test_labels_that_are_still_words_are_refused():
    batch = {"input_ids": bl.Ragged([[1]]).take([0]), "label": ["spam"]}
    with pytest.raises(TypeError, match=r"column 'label' is a list.*Vocabulary"):
        model_inputs(batch)
    assert model_inputs(batch | {"labels": np.ones(1, int)})["labels"].tolist() == [1]


def test_it_needs_no_accelerate():
    run_python(
        code="""
        import sys
        sys.modules["accelerate"] = None
        from batchline.torch.transformers import model_inputs
        """
    )


def trainer_for(folder, model, dataset, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        average_tokens_across_devices=True,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=dataset, **options)


@ranks.one_and_several("llama", "gpt2", "opt")
def test_the_trainers_step_on_packed_rows_is_that_on_each_document_alone(place, name):
    model, packed = tiny(name), bl.Packed(DOCUMENTS, 7, labels=ANSWERS, split=False)
    expected = copy.deepcopy(model)
    alone(expected, DOCUMENTS, ANSWERS)[1].backward()
    torch.optim.SGD(expected.parameters(), lr=1.0).step()
    assert len(packed) == 4  # one update, with no filler on two ranks
    trainer_for(place.folder, model, packed, processing_class=tokenizer_with(31, "left")).train()
    assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("transform", [None, model_inputs])
@pytest.mark.parametrize("name", ["llama", "opt"])
def test_the_trainer_evaluates_packed_rows(tmp_path, name, transform):
    model, packed = tiny(name), bl.Packed(DOCUMENTS, 11, labels=ANSWERS, split=False)
    trainer = trainer_for(tmp_path, model, None, loader_options={"batch_transform": transform})
    expected = alone(model, DOCUMENTS, ANSWERS)[1].item()
    assert trainer.evaluate(packed)["eval_loss"] == pytest.approx(expected, abs=1e-4)


def test_the_trainer_refuses_a_model_that_would_leak(tmp_path):
    with pytest.raises(ValueError, match="MambaForCausalLM did not keep two packed documents"):
        trainer_for(tmp_path, tiny("mamba"), bl.Packed(DOCUMENTS, 8)).train()


def test_a_packed_column_is_refused_with_the_remedy(tmp_path):
    packed = bl.Packed(DOCUMENTS, 8)
    table = bl.Table({"input_ids": packed, "labels": packed})
    with pytest.raises(TypeError, match=r"column 'input_ids' is packed\. Use the Packed itself"):
        trainer_for(tmp_path, tiny("gpt2"), table).train()
