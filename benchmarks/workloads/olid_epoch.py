"""One training epoch of examples/multitask.py on OLID, end to end, on one thread.

Both contenders train the same model on the same rows in batches of 32, from batchline's loader. One
draws rows at random and pads each batch to its longest; the other uses a BucketSampler. The gain
comes from the model's having less padding to compute, not from quicker loading.
"""

from collections.abc import Callable

import torch

from batchline.torch import DataLoader
from benchmarks.harness import race, record, shared
from examples import multitask


def training(loader: DataLoader, words: int) -> Callable[[], int]:
    torch.manual_seed(0)
    model = multitask.Tagger(words)
    optimizer = multitask.make_optimizer(model)

    def run() -> int:
        multitask.train_epoch(model, optimizer, loader, quiet=True)
        return 1

    return run


def main() -> None:
    torch.set_num_threads(1)
    train, _, _, vocabulary = multitask.load_tables(shared("data/olid"))
    loaders = {
        "batchline": multitask.in_buckets(train),
        "per-batch padding": DataLoader(train, multitask.BATCH_SIZE, shuffle=True, seed=0),
    }
    expected = sorted(row.tolist() for row in train["tokens"])
    for loader in loaders.values():
        batches = (batch["tokens"] for batch in loader)
        rows = [
            row[:n].tolist() for b in batches for row, n in zip(b.values, b.lengths, strict=True)
        ]
        assert sorted(rows) == expected and len(loader) == len(loaders["batchline"])

    contenders = {name: training(loader, len(vocabulary)) for name, loader in loaders.items()}
    times = race(contenders, "s", rounds=2, patience_s=20)
    record(
        "An OLID training epoch in length buckets", "s", times, speedups={"per-batch padding": 2}
    )


if __name__ == "__main__":
    main()
