"""Label tweets at three levels with one encoder: offensive or not, targeted or not, and at whom.

    python examples/multitask.py --data olid

The folder holds the original files of OLID (Zampieri et al., NAACL 2019), from
scholar.harvard.edu/malmasi/olid. The tweets contain offensive language. Most of them have no label
at the lower two levels, and the loss ignores those.
"""

import argparse
import copy
import re
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import batchline as bl
from batchline.torch import DataLoader, masked

LABELS = {
    "a": bl.Vocabulary(["NOT", "OFF"]),
    "b": bl.Vocabulary(["TIN", "UNT"]),
    "c": bl.Vocabulary(["GRP", "IND", "OTH"]),
}
TASK_WEIGHTS = {"a": 1.0, "b": 0.5, "c": 0.5}
NO_LABEL = -100
WIDTH, BATCH_SIZE = 64, 32


class Tagger(nn.Module):
    """Two LSTMs, one reading each way, pooled over the real words, under a head for each task."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.forwards = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.backwards = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.dropout = nn.Dropout(0.3)
        self.heads = nn.ModuleDict(
            {task: nn.Linear(2 * WIDTH, len(labels)) for task, labels in LABELS.items()}
        )

    def forward(self, tokens: bl.Padded) -> dict[str, Tensor]:
        words = self.dropout(self.embedding(tokens.values))
        # Reversed within its own length, a row still has its padding last, where it does no harm.
        states = self.forwards(words)[0], self.backwards(masked.reverse(words, tokens.mask))[0]
        pooled = self.dropout(masked.max(torch.cat(states, dim=2), tokens.mask))
        return {task: head(pooled) for task, head in self.heads.items()}


def words_of(tweets: bl.Table) -> list[list[str]]:
    return [re.findall(r"\w+|[^\w\s]", tweet.lower()) for tweet in tweets["tweet"].tolist()]


def load_tables(folder: Path) -> tuple[bl.Table, bl.Table, dict[str, bl.Table], bl.Vocabulary]:
    """The training set, a tenth of it held out, a test set for each task, and the vocabulary."""
    levels = {f"subtask_{task}": ["NULL"] for task in LABELS}
    tweets = bl.read(folder / "olid-training-v1.0.tsv", missing=levels)
    train, held_out = tweets.split([0.9, 0.1], stratify="subtask_a")
    vocabulary = bl.Vocabulary.build(
        words_of(train), specials=["<pad>"], unknown="<unk>", min_count=2
    )

    def encode(part: bl.Table, labels: dict[str, list[str | None]]) -> bl.Table:
        ids = {task: LABELS[task].ids(names, missing=NO_LABEL) for task, names in labels.items()}
        return bl.Table({"tokens": vocabulary.encode(words_of(part)), **ids})

    tests = {}
    for task in LABELS:
        test = bl.read(folder / f"testset-level{task}.tsv")
        answers = bl.read(folder / f"labels-level{task}.csv", names=["id", "label"])
        by_id = {row["id"]: row["label"] for row in answers}
        tests[task] = encode(test, {task: [by_id[number] for number in test["id"].tolist()]})
    train, held_out = (
        encode(part, {task: part[f"subtask_{task}"].tolist() for task in LABELS})
        for part in (train, held_out)
    )
    return train, held_out, tests, vocabulary


def in_buckets(table: bl.Table, seed: int = 0) -> DataLoader:
    sampler = bl.BucketSampler(table["tokens"].lengths, max_batch_size=BATCH_SIZE)
    return DataLoader(table, batch_sampler=sampler, seed=seed)


def label_counts(table: bl.Table, task: str) -> np.ndarray:
    labels = np.asarray(table[task])
    return np.bincount(labels[labels != NO_LABEL], minlength=len(LABELS[task]))


def class_weights(train: bl.Table) -> dict[str, Tensor]:
    """Weights under which a task's classes count alike, and its loss averages 1 over all rows."""
    counts = {task: torch.tensor(label_counts(train, task)).clamp(min=1) for task in LABELS}
    return {task: len(train) / (len(count) * count) for task, count in counts.items()}


def total_loss(
    scores: dict[str, Tensor], batch: dict[str, Tensor], weights: dict[str, Tensor]
) -> Tensor:
    """Summed, since the mean over a batch in which no row has a task's label would be NaN."""
    losses = [
        share
        * nn.functional.cross_entropy(
            scores[task], batch[task], weights[task], ignore_index=NO_LABEL, reduction="sum"
        )
        for task, share in TASK_WEIGHTS.items()
    ]
    return torch.stack(losses).sum() / BATCH_SIZE


def train_epoch(
    model: Tagger, optimizer: torch.optim.Optimizer, loader: DataLoader, quiet: bool = False
) -> None:
    weights = class_weights(loader.dataset)
    model.train()
    for batch in tqdm(loader, desc=f"epoch {loader.epoch + 1}", leave=False, disable=quiet):
        optimizer.zero_grad()
        total_loss(model(batch["tokens"]), batch, weights).backward()
        optimizer.step()


def macro_f1(truth: np.ndarray, guesses: np.ndarray) -> float:
    guesses, truth = guesses[truth != NO_LABEL], truth[truth != NO_LABEL]
    scores = [
        2
        * np.sum((truth == label) & (guesses == label))
        / np.sum([truth == label, guesses == label])
        for label in np.union1d(truth, guesses)
    ]
    return float(np.mean(scores))


@torch.no_grad()
def evaluate(model: Tagger, table: bl.Table) -> dict[str, float]:
    """The macro-F1 of each task that `table` has labels for."""
    model.eval()
    batches = [(batch, model(batch["tokens"])) for batch in in_buckets(table)]
    return {
        task: macro_f1(
            np.concatenate([batch[task].numpy() for batch, _ in batches]),
            np.concatenate([scores[task].argmax(1).numpy() for _, scores in batches]),
        )
        for task in LABELS
        if task in table
    }


def make_optimizer(model: Tagger) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 2e-3, fused=True)


def fit(model: Tagger, loader: DataLoader, held_out: bl.Table, epochs: int) -> None:
    """Train, and keep the weights of the epoch that does best on the held-out rows."""
    optimizer, best = make_optimizer(model), (-1.0, model.state_dict())
    for _ in range(epochs):
        train_epoch(model, optimizer, loader)
        scores = evaluate(model, held_out)
        score = sum(TASK_WEIGHTS[task] * value for task, value in scores.items())
        if score > best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default="olid", help="the folder of OLID's files")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="scores are averaged")
    options = parser.parse_args(arguments)
    try:
        train, held_out, tests, vocabulary = load_tables(options.data)
    except (OSError, ValueError) as error:
        sys.exit(
            f"{error}\nDownload OLID from https://scholar.harvard.edu/malmasi/olid, unpack it, and "
            "name its folder with --data."
        )

    torch.set_num_threads(1)  # the model is too small to gain from more
    runs = []
    for seed in options.seeds:
        torch.manual_seed(seed)
        model = Tagger(len(vocabulary))
        fit(model, in_buckets(train, seed), held_out, options.epochs)
        runs.append({task: evaluate(model, test)[task] for task, test in tests.items()})
        print(f"seed {seed}:", *(f"{task.upper()} {f1:.3f}" for task, f1 in runs[-1].items()))
    for task, test in tests.items():
        truth = np.asarray(test[task])
        majority = macro_f1(truth, np.full_like(truth, label_counts(train, task).argmax()))
        mean = np.mean([run[task] for run in runs])
        print(f"task {task.upper()}: macro-F1 {mean:.3f} (majority class: {majority:.3f})")


if __name__ == "__main__":
    main()
