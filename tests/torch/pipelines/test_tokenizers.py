"""Tokenizers that are called for each sample, with generated texts."""

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as stock

from batchline.torch import DataLoader
from tests.torch.pipelines.checks import as_torch, assert_batched, facts
from tests.torch.pipelines.tokenizers import KINDS, WORDS, texts, tokenizer
from tests.torch.vectorize.checks import dataset, define

PIECES = [*WORDS, *"   \n\t\xa0\u2003\u0301\u200b\x00\x1c\x85Σ'_", "'s", "[SEP]", "<|end|>", "<x>"]
awkward = st.lists(
    st.sampled_from(PIECES) | st.just(" ") | st.characters(codec="utf-8"), max_size=20
)
columns = st.lists(awkward.map("".join), min_size=18, max_size=18).map(lambda x: texts(2) + x)
kinds = st.sampled_from([*KINDS])
sides = st.sampled_from(["left", "right"])


def padding_tokenizer(kind, **options):
    made = tokenizer(kind, **options)
    made.pad_token = made.pad_token or made.eos_token
    return made


@settings(max_examples=80)
@given(
    *(columns, kinds, sides, sides, st.booleans(), st.sampled_from([None, "pt", "np"])),
    st.fixed_dictionaries(
        {"max_length": st.integers(5, 30)},
        optional={
            "add_special_tokens": st.booleans(),
            "return_token_type_ids": st.booleans(),
            "return_attention_mask": st.booleans(),
            "return_special_tokens_mask": st.booleans(),
        },
    ),
)
def test_padded_to_a_length(column, kind, side, cut, is_pair, tensors, options):
    data = dataset(
        f"return self.tokenizer(self.a[i], {'self.b[i]' if is_pair else None}, **self.options)",
        tokenizer=padding_tokenizer(kind, padding_side=side, truncation_side=cut),
        a=column,
        b=column[::-1],
        options=options | {"padding": "max_length", "truncation": True, "return_tensors": tensors},
    )
    assert "the tokenizer" in as_torch(data, shuffle=False, epochs=1).program


@settings(max_examples=80)
@given(
    columns,
    kinds,
    st.fixed_dictionaries(
        dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], st.booleans())
    ),
    st.sampled_from(["<x>", "the a", "cat"]),
)
def test_unpadded_with_added_tokens(column, kind, flags, added):
    made = padding_tokenizer(kind)
    made.add_tokens([AddedToken(added, **flags)])
    data = dataset("return self.tokenizer(self.a[i])", tokenizer=made, a=column)
    assert_batched(as_torch(data, hf.DataCollatorWithPadding(made), shuffle=False, epochs=1))


CALL = "self.tokenizer(self.a[i], max_length=12, padding='max_length', truncation=True"


@pytest.mark.parametrize(
    "body",
    [
        f"return {{k: torch.tensor(v) for k, v in {CALL}).items()}}",
        f"e = {CALL}, return_tensors='pt')\nreturn e.input_ids[0], e.attention_mask.squeeze()",
        f"e = {CALL}, return_tensors='pt')\ne['y'] = torch.tensor(len(self.a[i]))\nreturn e",
        f"e = {CALL})\nreturn {{**e, 'n': 1}}",
        f"x = {CALL}, return_tensors='pt')['input_ids'].squeeze()\ny = x.clone()\n"
        "y[y == self.tokenizer.pad_token_id] = -100\nreturn {'x': x, 'labels': y}",
        f"x = {CALL}, return_tensors='pt')['input_ids'].squeeze()\n"
        "return x, x.masked_fill(x == 0, -100)",
        "ids = self.tokenizer.encode(self.a[i])[:9]\nwhile len(ids) < 9:\n    ids.append(0)\n"
        "return torch.tensor(ids)",
        "e = self.tokenizer(self.a[i], return_tensors='pt')\nreturn e.input_ids.sum()",
        f"e = {CALL}, return_tensors='pt')\ne['input_ids'][0, :2] = i\n"
        "return {k: v.squeeze().cumsum(0) for k, v in e.items()}",
        "return torch.tensor(self.tokenizer.encode(self.a[i].lower(), max_length=9, "
        "padding='max_length', truncation=True))",
        "text = f'say {self.a[i]}' if np.random.rand() < 0.5 else self.a[i]\n"
        f"return torch.tensor({CALL.replace('self.a[i]', 'text')})['input_ids'])",
        "e = self.tokenizer(text=self.a[i], text_pair=self.a[19 - i], max_length=12, "
        "padding='max_length', truncation=True, return_tensors='pt')\n"
        "return {k: v.flatten() for k, v in e.items()}",
    ],
)
def test_ways_to_use_the_result(body):
    data = dataset(body, tokenizer=tokenizer(), a=texts(20))
    assert "the tokenizer" in as_torch(data).program


@pytest.mark.parametrize("use", ["e.word_ids()[1]", "e[0].ids", "e.tokens()", "len(e.encodings)"])
def test_what_only_the_real_result_has(use):
    body = f"e = {CALL})\nreturn e['input_ids'], {use} if i > 8 else 0"
    as_torch(dataset(body, tokenizer=tokenizer(), a=texts(20)), list, shuffle=False)


@pytest.mark.parametrize(
    "options",
    [
        {"return_offsets_mapping": True},
        {"return_overflowing_tokens": True, "truncation": True, "max_length": 8, "stride": 2},
        {"padding": "max_length", "max_length": 20},
        {"padding": True, "pad_to_multiple_of": 8},
        {"truncation": "only_second", "max_length": 20},
        {"truncation": True, "max_length": 2},
        {"truncation": True, "max_length": 1},
    ],
)
def test_other_options(options):
    body = "return dict(self.tokenizer(self.a[i], **self.options))"
    data = dataset(body, tokenizer=tokenizer(), a=texts(20), options=options)
    as_torch(data, list, fails=None)


@pytest.mark.parametrize("odd", [None, float("nan"), ["two", "words"], "\ud800", ""])
def test_a_cell_that_is_no_text(odd):
    column = [*texts(13), odd, *texts(6)]
    data = dataset(f"return {CALL})['input_ids']", tokenizer=tokenizer(), a=column)
    as_torch(data, shuffle=False, fails=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda made: made.add_tokens(["unbelievable"]),
        lambda made: made.add_special_tokens({"pad_token": "<new>"}),
        lambda made: setattr(made, "padding_side", "left"),
        lambda made: setattr(made, "truncation_side", "left"),
        lambda made: setattr(made.backend_tokenizer, "normalizer", normalizers.NFC()),
        lambda made: setattr(made.backend_tokenizer.normalizer, "lowercase", False),
        lambda made: made("another call", max_length=3, truncation=True),
    ],
)
def test_a_change_shows_in_the_next_batch(change):
    data = dataset(f"return {CALL})['input_ids']", tokenizer=tokenizer(), a=texts(20))
    loaders = [kind(data, 3) for kind in (DataLoader, stock.DataLoader)]
    for number, (ours, theirs) in enumerate(zip(*loaders, strict=True)):
        assert facts(ours) == facts(theirs)
        if number == 2:
            change(data.tokenizer)


def test_a_setting_that_each_sample_makes_is_not_put_off():
    body = (
        f"self.tokenizer.padding_side = 'left' if i > 12 else 'right'\nreturn {CALL})['input_ids']"
    )
    as_torch(dataset(body, tokenizer=tokenizer(), a=["the cat"] * 20), shuffle=False)


def test_nor_is_one_that_a_helper_makes():
    data = dataset(
        f"if self.late[i]:\n    self.turn('left')\nx = {CALL})['input_ids']\n"
        "if self.late[i]:\n    self.turn('right')\nreturn torch.tensor(x)",
        tokenizer=tokenizer(),
        a=["the cat"] * 20,
        late=[row == 13 for row in range(20)],
    )
    type(data).turn = define("def turn(self, side): self.tokenizer.padding_side = side")["turn"]
    as_torch(data, shuffle=False)


def test_a_target_and_the_seq2seq_collator():
    body = "return self.tokenizer(self.a[i], text_target=self.a[19 - i], truncation=True)"
    data = dataset(body, tokenizer=tokenizer("t5"), a=texts(20))
    assert_batched(as_torch(data, hf.DataCollatorForSeq2Seq(data.tokenizer)))


def test_a_list_of_the_tokenizers_results():
    made = tokenizer()
    assert_batched(as_torch([*map(made, texts(20))], hf.DataCollatorWithPadding(made)))


def test_padding_with_the_tokenizers_id():
    made = tokenizer(pad_token="[MASK]")
    rows = [torch.tensor(made.encode(text)) for text in texts(20)]
    assert_batched(as_torch(rows, lambda batch: pad_sequence(batch, True, made.pad_token_id)))
