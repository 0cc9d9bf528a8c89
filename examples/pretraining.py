"""Pretrains a small language model on a scheduled mixture, read from an object store.

    python examples/pretraining.py corpus --write
    torchrun --nproc-per-node=2 examples/pretraining.py corpus --checkpoint model.pt

The first command makes three sources of byte tokens: the code of Python's standard library, the
prose of its help pages, and generated sums. Train from that folder, or copy it to a bucket and name
that, as in s3://bucket/corpus, with the keys in the AWS_* variables. Kill the run at any time. The
same command goes on from the checkpoint, on any number of ranks that divides 48.
"""

import argparse
import json
import os
import random
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import batchline as bl
from batchline.torch import DataLoader

LENGTH, ROWS_A_STEP, ROWS_A_FILE = 64, 48, 64
SCHEDULE = {0: {"code": 3, "prose": 1}, 4608: {"code": 1, "prose": 1, "sums": 1}}
ROWS = {"code": 4480, "prose": 2176, "sums": 1024}  # just what the schedule takes of each


def write_corpus(folder: Path) -> None:
    from pydoc_data.topics import topics

    numbers = random.Random(0)
    pairs = (numbers.sample(range(50), 2) for _ in range(10_000))
    texts = {
        "code": b"".join(map(Path.read_bytes, sorted(Path(os.__file__).parent.glob("*.py")))),
        "prose": "".join(topics.values()).encode(),
        "sums": "".join(f"{a}+{b}={a + b}\n" for a, b in pairs).encode(),
    }
    size = ROWS_A_FILE * LENGTH
    for name, text in texts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(ROWS[name] // ROWS_A_FILE):
            (folder / name / f"{number:03}.bin").write_bytes(text[number * size :][:size])


class LanguageModel(nn.Module):
    """A causal transformer over bytes."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.output = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each token from those before it."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1)
        states = self.layer(self.tokens(inputs) + self.places.weight[:-1], mask, is_causal=True)
        return nn.functional.cross_entropy(self.output(states).flatten(0, 1), targets.flatten())


def save(parts: dict, path: Path) -> None:
    """A kill cannot leave half a file."""
    unfinished = path.with_name(f"{path.name}.partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(path)


def trace_rows(folder: Path, number: int, tokens: Tensor) -> None:
    checksums = [zlib.crc32(bytes(row)) for row in tokens.tolist()]
    with (folder / f"rank{dist.get_rank()}.jsonl").open("a") as file:
        print(json.dumps({"step": number, "rows": checksums}), file=file)


def train(options: argparse.Namespace) -> None:
    sources = {
        name: bl.Shards(f"{options.url}/{name}/*.bin", dtype="uint8", length=LENGTH)
        for name in ROWS
    }
    loader = DataLoader(
        bl.Mix(sources, SCHEDULE),
        batch_size=ROWS_A_STEP // dist.get_world_size(),
        shuffle=True,
        seed=0,
        shard=True,
        return_step=True,
    )
    torch.manual_seed(0)
    model, is_first = LanguageModel(), dist.get_rank() == 0
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint).items():
            parts[name].load_state_dict(state)

    parallel = DistributedDataParallel(model)
    for batch, step in loader if loader.epoch == 0 else ():
        loss = parallel(batch["tokens"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if options.trace:
            trace_rows(options.trace, step.number, batch["tokens"])
        if (step.number + 1) % options.save_every == 0 or step.number + 1 == len(loader):
            dist.all_reduce(mean := loss.detach() / dist.get_world_size())
            if is_first:
                if options.checkpoint:
                    save(parts, options.checkpoint)
                print(f"step {step.number + 1}: loss {mean:.3f}", flush=True)
    if is_first:
        print(loader.report())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="the corpus: a folder, here or in an object store")
    parser.add_argument("--write", action="store_true", help="make the corpus in a local folder")
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from if it exists")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--trace", type=Path, help="a folder for checksums of the rows trained on")
    options = parser.parse_args()
    if options.write:
        return write_corpus(Path(options.url))
    if not dist.is_torchelastic_launched():
        parser.error("start this script with torchrun")
    if ROWS_A_STEP % int(os.environ["WORLD_SIZE"]):
        parser.error(f"the number of ranks must divide {ROWS_A_STEP}")
    if options.trace:
        options.trace.mkdir(parents=True, exist_ok=True)

    dist.init_process_group("gloo")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
