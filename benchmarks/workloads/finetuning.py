"""The training step of `examples/finetune.py`, on packed rows and on padded ones.

The model is SmolLM2-135M-Instruct, which is downloaded, in float32. Each contender trains for one
epoch on the same 18 chats of random tokens, and only real tokens count. Their lengths are the
quantiles of a log-normal distribution, median 64, cut at 256. Packed rows are 256 tokens long, two
to a step. Padded batches are four random chats, or length buckets of up to 512 tokens.
"""

import math
from functools import partial
from statistics import NormalDist

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import batchline as bl
from batchline.torch import DataLoader
from batchline.torch.transformers import model_inputs
from benchmarks.harness import OURS, race, record
from examples import finetune

CHATS, LENGTH = 18, 256


def make_chats() -> bl.Table:
    """The second half of each is the assistant's."""
    generator, spread = np.random.default_rng(0), NormalDist(math.log(64), 0.8)
    sizes = [min(int(math.exp(spread.inv_cdf((n + 0.5) / CHATS))), LENGTH) for n in range(CHATS)]
    ids = [generator.integers(100, 10_000, size) for size in sizes]
    labels = [np.where(np.arange(len(row)) < len(row) // 2, -100, row) for row in ids]
    return bl.Table({"input_ids": bl.Ragged(ids), "labels": bl.Ragged(labels)})


@torch.no_grad()
def total_loss(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]]) -> float:
    return sum(float(model(**x).loss * (x["labels"] != -100).sum()) for x in batches)


def main() -> None:
    chats, model = make_chats(), AutoModelForCausalLM.from_pretrained(finetune.MODEL).float()
    lengths, optimizer = chats["input_ids"].lengths, finetune.optimizer_for(model)
    buckets = bl.BucketSampler(lengths, max_tokens=2 * LENGTH)
    loaders = {
        f"{OURS}: packed": DataLoader(finetune.pack(chats, LENGTH), 2, shuffle=True, seed=0),
        "padded at random": DataLoader(chats, 4, shuffle=True, seed=0),
        "padded in buckets": DataLoader(chats, batch_sampler=buckets, seed=0),
    }
    epochs = {name: list(map(model_inputs, loader)) for name, loader in loaders.items()}
    losses = [total_loss(model, batches) for batches in epochs.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)

    def train(batches: list[dict[str, torch.Tensor]]) -> int:
        for batch in batches:
            finetune.train_step(model.train(), optimizer, batch)
        return int(lengths.sum())

    train(epochs[f"{OURS}: packed"][:1])  # the first step also makes the optimizer's state
    contenders = {name: partial(train, batches) for name, batches in epochs.items()}
    times = race(contenders, "ms", rounds=2, patience_s=60)
    record("Fine-tuning a model of 135M parameters", "ms a token", times)
    slots = {name: sum(x["input_ids"].numel() for x in epoch) for name, epoch in epochs.items()}
    paddings = {name: 100 * float(1 - lengths.sum() / count) for name, count in slots.items()}
    record("Fine-tuning: padding", "%", paddings)


if __name__ == "__main__":
    main()
