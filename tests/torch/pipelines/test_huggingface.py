"""Hugging Face datasets and collators, with generated rows, against the libraries themselves."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import active_children

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data as stock
from transformers.trainer_utils import RemoveColumnsCollator

from batchline.torch import DataLoader
from tests.helpers import run_python
from tests.torch.pipelines.checks import (
    as_torch,
    assert_batched,
    assert_same_history,
    facts,
    history,
)
from tests.torch.pipelines.tokenizers import tokenizer

ROWS = 14
seeds = st.integers(0, 2**16)
formats = st.sampled_from([None, "torch", "numpy"])
VIEWS = {
    "whole": lambda data: data,
    "shuffle": lambda data: data.shuffle(seed=0),
    "select": lambda data: data.select([5, 5, 1, 13, 0, 7, 8, 2, 9]),
    "range": lambda data: data.select(range(3, 13)),
    "filter": lambda data: data.filter(lambda _, row: row % 4, with_indices=True, batch_size=5),
    "split": lambda data: data.shuffle(seed=1).train_test_split(0.2, seed=0)["train"],
    "chunks": lambda data: datasets.concatenate_datasets([data.select(range(4, 9)), data]),
    "shard": lambda data: data.shard(2, 1, contiguous=False),
}
views = st.sampled_from([*VIEWS.values()])


def tokens(seed, even=False, extra=()):
    rng = np.random.default_rng(seed)
    lengths = [6] * ROWS if even else rng.integers(2, 12, ROWS)
    ids = [rng.integers(0, 40, length).tolist() for length in lengths]
    columns = {
        "attention_mask": [[1] * len(row) for row in ids],
        "token_type_ids": [[value % 2 for value in row] for row in ids],
        "special_tokens_mask": [[int(value < 5) for value in row] for row in ids],
        "label": rng.integers(0, 3, ROWS).tolist(),
        "score": rng.random(ROWS).tolist(),
        "tags": [[value % 7 for value in row] for row in ids],
        "summary": [rng.integers(1, 40, length).tolist() for length in rng.integers(1, 9, ROWS)],
        "text": [f"row {row}" for row in range(ROWS)],
    }
    named = {name.split(":")[0]: columns[name.split(":")[-1]] for name in extra}
    names = rng.permutation(["input_ids", *named]).tolist()
    return datasets.Dataset.from_dict({name: named.get(name, ids) for name in names})


def some_of(*names):
    return st.lists(st.sampled_from(names), unique=True)


masks = some_of("attention_mask", "token_type_ids", "special_tokens_mask")
sides = st.sampled_from(["left", "right"])
paddings = st.fixed_dictionaries(
    {},
    optional={
        "padding": st.sampled_from([True, "longest", "max_length"]),
        "pad_to_multiple_of": st.sampled_from([None, 8]),
    },
).map(lambda x: x | {"max_length": 13} if x.get("padding") == "max_length" else x)

COLUMNS = {
    **{
        name: pa.array(np.arange(ROWS).astype(name)) for name in ("int8", "uint8", "int32", "int64")
    },
    **{name: pa.array((np.arange(ROWS) / 3).astype(name)) for name in ("float32", "float64")},
    "bool": pa.array([row % 3 == 0 for row in range(ROWS)]),
    "str": pa.array([f"é{row}" * row for row in range(ROWS)]),
    "ints": pa.array([[row, -row, 2**40] for row in range(ROWS)]),
    "narrow": pa.array([[row, 1] for row in range(ROWS)], pa.list_(pa.int8())),
    "floats": pa.array([[row / 3, 0.1] for row in range(ROWS)]),
    "bools": pa.array([[row % 2 == 0, True] for row in range(ROWS)]),
    "fixed": pa.array([[row / 3, 1] for row in range(ROWS)], pa.list_(pa.float32(), 2)),
    "large": pa.array([[row, 1] for row in range(ROWS)], pa.large_list(pa.int32())),
}
ODD_COLUMNS = {
    "null": pa.array([None if row == 9 else row for row in range(ROWS)]),
    "null inside": pa.array([[1, None if row == 9 else row] for row in range(ROWS)]),
    "nan": pa.array([np.nan if row == 9 else row for row in range(ROWS)]),
    "nans": pa.array([[1.0, np.nan if row == 9 else row] for row in range(ROWS)]),
    "huge": pa.array([1e300 if row == 9 else 1.0 for row in range(ROWS)]),
    "uint64": pa.array([2**63 + 1 if row == 9 else row for row in range(ROWS)], pa.uint64()),
    "empty": pa.array([[] if row in (8, 9, 10, 11) else [row] for row in range(ROWS)]),
    "uneven": pa.array([[1] * (2 + (row == 9)) for row in range(ROWS)]),
    "nested": pa.array([[[row, 1], [2, 3]] for row in range(ROWS)]),
    "struct": pa.array([{"a": row, "b": [0.5]} for row in range(ROWS)]),
    "words": pa.array([["a", str(row)] for row in range(ROWS)]),
    "bytes": pa.array([bytes(row) for row in range(ROWS)]),
}


@settings(max_examples=60)
@given(some_of(*COLUMNS).filter(bool), formats, views)
def test_columns_of_every_plain_type(names, form, view):
    data = view(datasets.Dataset(pa.table({name: COLUMNS[name] for name in names})))
    assert_batched(as_torch(data.with_format(form), epochs=2))


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
@pytest.mark.parametrize("name", ODD_COLUMNS)
def test_odd_columns(name, form):
    data = datasets.Dataset(pa.table({"x": COLUMNS["int64"], name: ODD_COLUMNS[name]}))
    for collate_fn in (None, list, hf.default_data_collator):
        as_torch(data.with_format(form), collate_fn, shuffle=False, epochs=1, fails=None)


@pytest.mark.parametrize("output_all_columns", [False, True])
def test_a_format_for_some_columns(output_all_columns):
    data = datasets.Dataset(pa.table(COLUMNS))
    assert_batched(as_torch(data.with_format("torch", ["floats", "int8"], output_all_columns)))


@pytest.mark.parametrize("form", ["pandas", "arrow"])
def test_formats_of_tables_fail_as_under_torch(form):
    as_torch(tokens(0).with_format(form), list, fails=None)


@settings(max_examples=60)
@given(seeds, masks, some_of("label", "weight:score"), formats, views, sides, paddings)
def test_with_padding(seed, masks, others, form, view, side, options):
    data = view(tokens(seed, extra=masks + others)).with_format(form)
    collator = hf.DataCollatorWithPadding(tokenizer(padding_side=side), **options)
    assert_batched(as_torch(data, collator, epochs=2))


@settings(max_examples=40)
@given(seeds, masks, st.sampled_from(["label", "label:score", "labels:tags", "text"]), formats)
def test_default_collator(seed, masks, other, form):
    data = tokens(seed, even=True, extra=[*masks, other]).with_format(form)
    for collator in (hf.default_data_collator, hf.DefaultDataCollator()):
        assert_batched(as_torch(data, collator, epochs=2))


@settings(max_examples=40)
@given(seeds, masks, st.sampled_from(["labels:tags", "label:tags"]), formats, sides, paddings)
def test_token_classification(seed, masks, label, form, side, options):
    collator = hf.DataCollatorForTokenClassification(tokenizer(padding_side=side), **options)
    assert_batched(as_torch(tokens(seed, extra=[*masks, label]).with_format(form), collator))


MODELS = {
    None: lambda: None,
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=50, d_model=4, d_ff=4, num_layers=1, decoder_start_token_id=3)
    ),
    "mbart": lambda: hf.MBartForConditionalGeneration(
        hf.MBartConfig(vocab_size=50, d_model=16, encoder_layers=0, decoder_layers=0)
    ),
}


@settings(max_examples=40)
@given(seeds, masks, st.sampled_from([*MODELS]), formats, sides, paddings, st.integers(-100, -99))
def test_seq2seq(seed, masks, model, form, side, options, ignored):
    data = tokens(seed, extra=[*masks, "labels:summary"]).with_format(form)
    collator = hf.DataCollatorForSeq2Seq(
        tokenizer("t5", padding_side=side), MODELS[model](), label_pad_token_id=ignored, **options
    )
    assert_batched(as_torch(data, collator, epochs=2, fails=None))  # mBART needs a label of its own


@settings(max_examples=40)
@given(seeds, masks, st.booleans(), formats, sides, st.sampled_from([None, 8]))
def test_language_modelling(seed, masks, mlm, form, side, multiple):
    collator = hf.DataCollatorForLanguageModeling(
        tokenizer(padding_side=side), mlm=mlm, mlm_probability=0.4, pad_to_multiple_of=multiple
    )
    assert_batched(as_torch(tokens(seed, extra=masks).with_format(form), collator, epochs=2))


@pytest.mark.parametrize("workers", [1, 3])
def test_the_masks_of_workers_are_drawn_without_them(workers):
    report = as_torch(
        tokens(0), hf.DataCollatorForLanguageModeling(tokenizer()), num_workers=workers
    )
    assert report.executor == "inline"


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("first", [0, 3])
def test_workers_take_over_from_a_thread_that_would_disturb_the_loops_draws(seed, first):
    arguments = {"collate_fn": hf.DataCollatorForLanguageModeling(tokenizer()), "num_workers": 2}
    torch.manual_seed(0)
    oracle = stock.DataLoader if seed is None else partial(DataLoader, seed=seed, vectorize=False)
    expected = facts([dict(batch) for batch in oracle(tokens(0), 2, **arguments)])
    torch.manual_seed(0)
    batches = iter(DataLoader(tokens(0), 2, seed=seed, **arguments))
    found, others = [*islice(batches, first)], {*active_children()}
    with ThreadPoolExecutor(1) as thread:
        found.append(thread.submit(next, batches).result())
        assert len({*active_children()} - others) == 2
        found += thread.submit(list, batches).result()
    assert facts([*map(dict, found)]) == expected


def test_a_collator_with_a_generator_of_its_own():
    loaders = [
        kind(tokens(0), 4, collate_fn=hf.DataCollatorForLanguageModeling(tokenizer(), seed=3))
        for kind in (DataLoader, stock.DataLoader)
    ]
    assert_same_history(*map(history, loaders))


def test_the_wrapper_of_trainer():
    inner = hf.DataCollatorWithPadding(tokenizer())
    collator = RemoveColumnsCollator(inner, ["input_ids", "label"])
    assert_batched(as_torch(tokens(0, extra=["text", "label"]), collator))


@pytest.mark.parametrize("hold", [list, lambda rows: stock.Subset(rows, range(1, 12))])
def test_collators_take_rows_from_anywhere(hold):
    data = hold(tokens(0, extra=["attention_mask", "label"]))
    assert_batched(as_torch(data, hf.DataCollatorWithPadding(tokenizer())))


class Shifting(hf.DataCollatorWithPadding):
    def __call__(self, features):
        batch = super().__call__(features)
        batch["input_ids"][:, 0] += torch.randint(5, ())
        return batch


class Overriding(hf.DataCollatorForLanguageModeling):
    def torch_mask_tokens(self, inputs, *args, **options):
        return inputs + 1, inputs


def test_subclasses_of_collators():
    assert "DataCollatorWithPadding" in as_torch(tokens(0), Shifting(tokenizer())).program
    as_torch(tokens(0), Overriding(tokenizer()))


def test_a_subclass_of_the_dataset():
    class Doubled(datasets.Dataset):
        def _getitem(self, key, **options):
            return {"x": [value * 2 for value in super()._getitem(key, **options)["int64"]]}

    as_torch(Doubled(pa.table(COLUMNS)))


CHANGES = {
    "format": lambda data, collator, patch: data.set_format("torch", ["input_ids"]),
    "transform": lambda data, collator, patch: data.set_transform(lambda x: x | {"y": x["label"]}),
    "side": lambda data, collator, patch: setattr(collator.tokenizer, "padding_side", "left"),
    "token": lambda data, collator, patch: setattr(collator.tokenizer, "pad_token", "[SEP]"),
    "multiple": lambda data, collator, patch: setattr(collator, "pad_to_multiple_of", 16),
    "tokenizer": lambda data, collator, patch: setattr(collator, "tokenizer", tokenizer("t5")),
    "patched collator": lambda data, collator, patch: patch.setattr(
        type(collator), "__call__", lambda self, rows: len(rows)
    ),
    "patched pad": lambda data, collator, patch: patch.setattr(
        type(collator.tokenizer), "pad", lambda *args, **options: {}
    ),
    "patched dataset": lambda data, collator, patch: patch.setattr(
        datasets.Dataset, "__getitems__", lambda self, rows: [{"input_ids": rows}]
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_batch(change, monkeypatch):
    data, collator = tokens(0, extra=["label"]), hf.DataCollatorWithPadding(tokenizer())
    loaders = [kind(data, 2, collate_fn=collator) for kind in (DataLoader, stock.DataLoader)]
    for number, (ours, theirs) in enumerate(zip(*loaders, strict=True)):
        assert facts(ours) == facts(theirs)
        if number == 2:
            CHANGES[change](data, collator, monkeypatch)


def test_a_dataset_on_disk(tmp_path):
    tokens(0, extra=["label"]).save_to_disk(tmp_path, num_shards=3)
    data = datasets.load_from_disk(tmp_path).shuffle(seed=0)
    assert_batched(as_torch(data, hf.DataCollatorWithPadding(tokenizer())))


def test_no_library_is_imported_that_the_user_has_not():
    code = """
        import sys, torch
        from batchline.torch import DataLoader
        list(DataLoader([torch.ones(2)] * 8, 2, collate_fn=torch.nn.utils.rnn.pad_sequence))
        print(sorted({"datasets", "h5py", "tokenizers", "transformers"} & sys.modules.keys()))
    """
    assert run_python(code=code).stdout == "[]\n"
