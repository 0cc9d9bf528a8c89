"""Text and other sequences, in classes and `collate_fn`s of the user's own."""

from collections import Counter
from functools import partial

import datasets
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from benchmarks.pipelines.catalogue import pipeline


class Reviews(Dataset):
    def __init__(self, texts, labels, tokenizer, max_len):
        self.texts, self.labels, self.tokenizer, self.max_len = texts, labels, tokenizer, max_len

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, item):
        text = str(self.texts[item])
        encoding = self.tokenizer(
            text,
            add_special_tokens=True,
            max_length=self.max_len,
            padding="max_length",
            truncation=True,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        return {
            "text": text,
            "input_ids": encoding["input_ids"].flatten(),
            "attention_mask": encoding["attention_mask"].flatten(),
            "labels": torch.tensor(self.labels[item], dtype=torch.long),
        }


@pipeline("Tokenizer in __getitem__, padded to max_length", 2.5)
def tokenizer_in_getitem(data):
    texts, labels = data.tweets.text.to_numpy(), data.tweets.label.to_numpy()
    return {"dataset": Reviews(texts, labels, data.tokenizer("bert"), 128)}


class FrameOfText(Dataset):
    def __init__(self, frame, tokenizer):
        self.data, self.tokenizer = frame, tokenizer

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        row = self.data.iloc[index]
        text = " ".join(row["text"].split())
        inputs = self.tokenizer(text, None, max_length=128, padding="max_length", truncation=True)
        return {
            "ids": torch.tensor(inputs["input_ids"], dtype=torch.long),
            "mask": torch.tensor(inputs["attention_mask"], dtype=torch.long),
            "targets": torch.tensor(row["label"], dtype=torch.float),
        }


@pipeline("Tokenizer in __getitem__, over a DataFrame", 2.5)
def tokenizer_over_frame(data):
    return {"dataset": FrameOfText(data.tweets, data.tokenizer("bert"))}


class Unpadded(Dataset):
    def __init__(self, records, tokenizer):
        self.records, self.tokenizer = records, tokenizer

    def __len__(self):
        return len(self.records)

    def __getitem__(self, idx):
        record = self.records[idx]
        item = self.tokenizer(f"Tweet: {record['text']}", truncation=True, max_length=128)
        item["labels"] = record["label"]
        return item


@pipeline("Tokenizer in __getitem__, DataCollatorWithPadding", 2.5)
def tokenizer_and_collator(data):
    tokenizer = data.tokenizer("bert")
    dataset = Unpadded(data.tweets.to_dict("records"), tokenizer)
    return {"dataset": dataset, "collate_fn": transformers.DataCollatorWithPadding(tokenizer)}


class Wrapper(Dataset):
    def __init__(self, rows, tokenizer):
        self.rows, self.tokenizer = rows, tokenizer

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, idx):
        row = self.rows[idx]
        encoded = self.tokenizer(
            row["text"], max_length=96, padding="max_length", truncation=True, return_tensors="pt"
        )
        item = {key: value.squeeze(0) for key, value in encoded.items()}
        item["labels"] = torch.tensor(row["label"])
        return item


@pipeline("Tokenizer in __getitem__, over a Hugging Face dataset", 2.5)
def tokenizer_over_arrow(data):
    return {"dataset": Wrapper(datasets.Dataset.from_pandas(data.tweets), data.tokenizer("bert"))}


class Summaries(Dataset):
    def __init__(self, texts, tokenizer):
        self.texts, self.tokenizer = texts, tokenizer

    def __len__(self):
        return len(self.texts)

    def encode(self, text, length):
        return self.tokenizer(
            text, max_length=length, padding="max_length", truncation=True, return_tensors="pt"
        )

    def __getitem__(self, index):
        source = self.encode("summarize: " + self.texts[index], 128)
        labels = self.encode(self.texts[index][:40], 32)["input_ids"]
        labels[labels == self.tokenizer.pad_token_id] = -100
        return {
            "input_ids": source["input_ids"].squeeze(),
            "attention_mask": source["attention_mask"].squeeze(),
            "labels": labels.squeeze(),
        }


@pipeline("Tokenizer in __getitem__, T5 with masked labels", 2.5)
def tokenizer_for_t5(data):
    return {"dataset": Summaries(data.tweets.text.tolist(), data.tokenizer("t5"))}


class Encodings(Dataset):
    def __init__(self, encodings, labels):
        self.encodings, self.labels = encodings, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, idx):
        item = {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[idx])
        return item


@pipeline("Encodings made beforehand")
def encodings(data):
    made = data.tokenizer("bert")(data.tweets.text.tolist(), truncation=True, padding=True)
    return {"dataset": Encodings(made, data.tweets.label.tolist())}


def vocabulary(texts):
    counts = Counter(word for text in texts for word in text.lower().split())
    words = ["<pad>", "<oov>", *(word for word, count in counts.items() if count > 1)]
    return {word: number for number, word in enumerate(words)}


def numbered(texts):
    words = vocabulary(texts)
    return [[words.get(word, 1) for word in text.lower().split()] for text in texts]


class Sentences(Dataset):
    def __init__(self, sequences, labels):
        self.sequences, self.labels = sequences, labels

    def __len__(self):
        return len(self.sequences)

    def __getitem__(self, idx):
        return torch.tensor(self.sequences[idx], dtype=torch.long), self.labels[idx]


def pad_collate(batch):
    sequences, labels = zip(*batch)  # noqa: B905
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return pad_sequence(sequences, batch_first=True, padding_value=0), lengths, torch.tensor(labels)


@pipeline("pad_sequence: lists of ids", 2.5)
def padded_ids(data):
    dataset = Sentences(numbered(data.tweets.text), data.tweets.label.tolist())
    return {"dataset": dataset, "collate_fn": pad_collate}


@pipeline("pad_sequence: a list of tensors", 2.5)
def padded_tensors(data):
    tensors = map(torch.tensor, numbered(data.tweets.text))
    pairs = [*zip(tensors, data.tweets.label.tolist(), strict=True)]
    return {"dataset": pairs, "collate_fn": pad_collate}


class Words(Dataset):
    def __init__(self, texts, labels):
        self.texts, self.labels, self.vocab = texts, labels, vocabulary(texts)

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, idx):
        ids = [self.vocab.get(word, 1) for word in self.texts[idx].lower().split()]
        return torch.tensor(ids), torch.tensor(self.labels[idx])


def sorted_collate(batch, pad_index):
    batch.sort(key=lambda pair: len(pair[0]), reverse=True)
    texts = [pair[0] for pair in batch]
    return {
        "text": pad_sequence(texts, batch_first=True, padding_value=pad_index),
        "lengths": torch.LongTensor([len(text) for text in texts]),
        "label": torch.stack([pair[1] for pair in batch]),
    }


@pipeline("pad_sequence: words looked up, sorted by length", 2.5)
def padded_words(data):
    dataset = Words(data.tweets.text.tolist(), data.tweets.label.tolist())
    return {"dataset": dataset, "collate_fn": partial(sorted_collate, pad_index=0)}


class PadPairs:
    def __init__(self, pad_index):
        self.pad_index = pad_index

    def __call__(self, batch):
        sources, targets = [], []
        for source, target in batch:
            sources.append(torch.tensor(source))
            targets.append(torch.tensor(target))
        sources = pad_sequence(sources, padding_value=self.pad_index)
        targets = pad_sequence(targets, padding_value=self.pad_index)
        return sources, targets


@pipeline("pad_sequence: translation pairs, time first", 2.5)
def padded_pairs(data):
    lines = numbered(data.sentences)
    pairs = [*zip(lines, reversed(lines), strict=True)]
    return {"dataset": pairs, "collate_fn": PadPairs(0)}


class Utterances(Dataset):
    def __init__(self, series):
        self.series = series

    def __len__(self):
        return len(self.series)

    def __getitem__(self, idx):
        frames, speaker = self.series[idx]
        return torch.from_numpy(frames), speaker


@pipeline("pad_sequence: frames of speech", 2.5)
def padded_frames(data):
    return {"dataset": Utterances(data.vowels), "collate_fn": pad_collate}


def fill_by_hand(batch):
    batch.sort(key=lambda pair: len(pair[0]), reverse=True)
    sequences, labels = zip(*batch)  # noqa: B905
    lengths = [len(sequence) for sequence in sequences]
    padded = torch.zeros(len(sequences), max(lengths)).long()
    for i, sequence in enumerate(sequences):
        padded[i, : lengths[i]] = sequence[: lengths[i]]
    return padded, lengths, torch.tensor(labels)


@pipeline("A tensor of zeros filled by hand")
def filled_by_hand(data):
    dataset = Sentences(numbered(data.tweets.text), data.tweets.label.tolist())
    return {"dataset": dataset, "collate_fn": fill_by_hand}


def pad_by_hand(batch):
    longest = max(len(ids) for ids, _ in batch)
    padded = [ids + [0] * (longest - len(ids)) for ids, _ in batch]
    mask = [[1] * len(ids) + [0] * (longest - len(ids)) for ids, _ in batch]
    return torch.tensor(padded), torch.tensor(mask), torch.tensor([label for _, label in batch])


@pipeline("Lists padded by hand")
def padded_by_hand(data):
    pairs = [*zip(numbered(data.tweets.text), data.tweets.label.tolist(), strict=True)]
    return {"dataset": pairs, "collate_fn": pad_by_hand}
