"""Hugging Face datasets, with the collators of `transformers`."""

from itertools import chain

import datasets
import torch
import transformers
from transformers.trainer_utils import RemoveColumnsCollator

from benchmarks.pipelines.catalogue import pipeline


def tokenized(data, tokenizer, **options):
    tweets = datasets.Dataset.from_pandas(data.tweets)
    return tweets.map(lambda x: tokenizer(x["text"], truncation=True, **options), batched=True)


def blocks(data, tokenizer, **options):
    def group(examples):
        joined = {key: [*chain(*examples[key])] for key in examples}
        starts = range(0, len(joined["input_ids"]) - 127, 128)
        return {key: [steps[i : i + 128] for i in starts] for key, steps in joined.items()}

    lines = datasets.Dataset.from_dict({"text": data.sentences * 4})
    lines = lines.map(
        lambda x: tokenizer(x["text"], **options), batched=True, remove_columns="text"
    )
    return lines.map(group, batched=True)


@pipeline("Hugging Face: fixed length, torch format", 20)
def torch_format(data):
    dataset = tokenized(data, data.tokenizer("bert"), padding="max_length", max_length=128)
    dataset.set_format("torch", columns=["input_ids", "token_type_ids", "attention_mask", "label"])
    return {"dataset": dataset}


@pipeline("Hugging Face: DataCollatorWithPadding", 20)
def with_padding(data):
    tokenizer = data.tokenizer("bert")
    dataset = tokenized(data, tokenizer).remove_columns("text")
    return {"dataset": dataset, "collate_fn": transformers.DataCollatorWithPadding(tokenizer)}


@pipeline("Hugging Face: shuffled, split, torch format, DataCollatorWithPadding", 20)
def shuffled_and_split(data):
    tokenizer = data.tokenizer("bert")
    dataset = tokenized(data, tokenizer).remove_columns("text").rename_column("label", "labels")
    dataset = dataset.shuffle(seed=42).train_test_split(0.1, seed=0)["train"].with_format("torch")
    collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    return {"dataset": dataset, "collate_fn": collator}


@pipeline("Hugging Face: as Trainer wraps its collator", 20)
def trainer(data):
    tokenizer = data.tokenizer("bert")
    wanted = ["input_ids", "token_type_ids", "attention_mask", "label", "labels"]
    collator = RemoveColumnsCollator(transformers.DataCollatorWithPadding(tokenizer), wanted)
    return {"dataset": tokenized(data, tokenizer), "collate_fn": collator}


@pipeline("Hugging Face: tokenizer.pad in a collate_fn", 20)
def pad_in_function(data):
    tokenizer = data.tokenizer("bert")

    def collate_fn(examples):
        return tokenizer.pad(examples, padding="longest", return_tensors="pt")

    dataset = tokenized(data, tokenizer).remove_columns("text").rename_column("label", "labels")
    return {"dataset": dataset, "collate_fn": collate_fn}


@pipeline("Hugging Face: blocks of text, default_data_collator", 20)
def causal_blocks(data):
    dataset = blocks(data, data.tokenizer("gpt2"))
    dataset = dataset.map(lambda x: {"labels": x["input_ids"]}, batched=True)
    return {"dataset": dataset, "collate_fn": transformers.default_data_collator}


@pipeline("Hugging Face: causal language modelling, padded on the left", 20)
def causal_left(data):
    tokenizer = data.tokenizer("gpt2")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    dataset = tokenized(data, tokenizer).remove_columns(["text", "label"])
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return {"dataset": dataset, "collate_fn": collator}


@pipeline("Hugging Face: masked language modelling", 6)
def masked(data):
    tokenizer = data.tokenizer("bert")
    dataset = blocks(data, tokenizer, return_special_tokens_mask=True)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)
    return {"dataset": dataset, "collate_fn": collator}


@pipeline("Hugging Face: masked language modelling, line by line", 6)
def masked_lines(data):
    tokenizer = data.tokenizer("bert")
    dataset = tokenized(data, tokenizer).remove_columns(["text", "label"])
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    return {"dataset": dataset, "collate_fn": collator}


@pipeline("Hugging Face: DataCollatorForSeq2Seq", 20)
def seq2seq(data):
    tokenizer = data.tokenizer("t5")

    def preprocess(examples):
        inputs = tokenizer([f"summarize: {text}" for text in examples["text"]], truncation=True)
        inputs["labels"] = tokenizer(examples["text"], max_length=24, truncation=True)["input_ids"]
        return inputs

    dataset = datasets.Dataset.from_pandas(data.tweets)
    dataset = dataset.map(preprocess, batched=True, remove_columns=dataset.column_names)
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    return {"dataset": dataset, "collate_fn": transformers.DataCollatorForSeq2Seq(tokenizer, model)}


@pipeline("Hugging Face: DataCollatorForTokenClassification", 20)
def token_classification(data):
    tokenizer = data.tokenizer("bert")

    def align(example):
        inputs = tokenizer(example["words"], is_split_into_words=True, truncation=True)
        tags = [len(word) % 9 for word in example["words"]]
        inputs["labels"] = [-100 if word is None else tags[word] for word in inputs.word_ids()]
        return inputs

    dataset = datasets.Dataset.from_dict({"words": [line.split() for line in data.sentences]})
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    return {"dataset": dataset.map(align, remove_columns="words"), "collate_fn": collator}


@pipeline("Hugging Face: raw text, tokenizer in a collate_fn")
def tokenizer_in_collate(data):
    tokenizer = data.tokenizer("bert")

    def collate_fn(batch):
        texts = [example["text"] for example in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        inputs["labels"] = torch.tensor([example["label"] for example in batch])
        return inputs

    return {"dataset": datasets.Dataset.from_pandas(data.tweets), "collate_fn": collate_fn}


@pipeline("Hugging Face: tokenizer in set_transform")
def transform(data):
    tokenizer = data.tokenizer("bert")
    dataset = datasets.Dataset.from_pandas(data.tweets)
    dataset.set_transform(lambda x: {**tokenizer(x["text"], truncation=True), "label": x["label"]})
    return {"dataset": dataset, "collate_fn": transformers.DataCollatorWithPadding(tokenizer)}
