"""Users' own Dataset classes, unchanged, through torch's loader and through ours.

Each class is read for whole shuffled epochs at batch 32, and two also for very short ones. Analysis
is paid once, in the check that both give the same batches. torch counts at the better of no
workers and two persistent ones. Classes that are backed by arrays should be ten times as fast; the
others, one of which cannot be vectorised, should be no slower. Analysis is timed with its caches
emptied, for the slowest class.
"""

import time
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils import data as stock

from batchline.torch import DataLoader
from batchline.torch.vectorize import program, syntax, vectorize
from batchline.torch.vectorize.checks import identical
from benchmarks.harness import epoch, race, record

RNG = np.random.default_rng(0)


class Rows(stock.Dataset[Any]):
    rows = 32_000

    def __len__(self) -> int:
        return self.rows


class SeveralLabels(Rows):
    """tensors, a list and a dict of labels"""

    def __init__(self) -> None:
        self.input_ids = torch.tensor(RNG.integers(0, 30_000, (self.rows, 64)))
        self.lens = RNG.integers(1, 64, self.rows).tolist()
        self.mask = (self.input_ids > 5_000).long()
        self.labels = {name: torch.tensor(RNG.integers(0, 3, self.rows)) for name in "ab"}

    def __getitem__(self, idx: int) -> Any:
        ids, length = self.input_ids[idx], self.lens[idx]
        return ids, length, self.mask[idx], self.labels["a"][idx], self.labels["b"][idx]


class Arrays(Rows):
    """two NumPy arrays"""

    def __init__(self) -> None:
        self.x = RNG.random((self.rows, 20), np.float32)
        self.y = RNG.integers(0, 10, self.rows)

    def __getitem__(self, idx: int) -> Any:
        return self.x[idx], self.y[idx]


class Converted(Arrays):
    """arrays, standardised and converted"""

    mean, std = np.full(20, 0.5), np.full(20, 0.3)

    def __getitem__(self, idx: int) -> Any:
        x = torch.tensor((self.x[idx] - self.mean) / self.std, dtype=torch.float32)
        return {"x": x, "y": torch.tensor(self.y[idx], dtype=torch.long)}


class Forecast(Rows):
    """windows of a series"""

    def __init__(self) -> None:
        self.series, self.n = torch.tensor(RNG.random((self.rows + 60, 7), np.float32)), 48

    def __getitem__(self, i: int) -> Any:
        return self.series[i : i + self.n], self.series[i + self.n : i + self.n + 12, -1]


class Digits(Rows):
    """28 × 28 bytes, scaled"""

    rows = 16_000

    def __init__(self) -> None:
        self.images = RNG.integers(0, 256, (self.rows, 28, 28), np.uint8)
        self.labels = RNG.integers(0, 10, self.rows)

    def __getitem__(self, idx: int) -> Any:
        return torch.from_numpy(self.images[idx]).unsqueeze(0).float() / 255, self.labels[idx]


class Frame(Rows):
    """pandas .iloc"""

    rows = 6_400

    def __init__(self) -> None:
        self.df = pd.DataFrame(RNG.random((self.rows, 12))).add_prefix("x")
        self.df["label"] = RNG.integers(0, 2, self.rows)

    def __getitem__(self, idx: int) -> Any:
        x = torch.tensor(self.df.iloc[idx, :-1].values, dtype=torch.float32)
        return x, self.df.iloc[idx, -1]


class Tokenized(Rows):
    """a tokenizer's lists of lists"""

    rows = 6_400

    def __init__(self) -> None:
        ids = RNG.integers(0, 30_000, (self.rows, 64))
        self.encodings = {"input_ids": ids.tolist(), "mask": (ids > 5_000).astype(int).tolist()}

    def __getitem__(self, idx: int) -> Any:
        return {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}


class Records(Rows):
    """a list of records that hold tensors"""

    def __init__(self) -> None:
        self.records = [{"x": x, "name": "row"} for x in torch.zeros(self.rows, 20).unbind()]

    def __getitem__(self, idx: int) -> Any:
        return self.records[idx]


class Reduced(Arrays):
    """a class that is declined"""

    rows = 16_000

    def __getitem__(self, idx: int) -> Any:
        return self.x[idx] / self.x[idx].sum(), self.y[idx]


ARRAY_BACKED = [SeveralLabels, Arrays, Converted, Forecast, Digits, Frame]
OTHERS = [Tokenized, Records, Reduced]


def first_batches(loader: Any) -> list[Any]:
    torch.manual_seed(0)
    return list(islice(loader, 5))


def analysis_ms(dataset: Rows) -> float:
    times = []
    for _ in range(5):
        syntax._definition.cache_clear()
        program._compiled.cache_clear()
        start = time.perf_counter()
        vectorize(dataset)
        times.append(1e3 * (time.perf_counter() - start))
    return float(np.median(times))


def main() -> None:
    analyses = []
    for kind in ARRAY_BACKED + OTHERS:
        dataset = kind()
        ours = DataLoader(dataset, batch_size=32, shuffle=True)
        theirs = partial(stock.DataLoader, dataset, batch_size=32, shuffle=True)
        assert identical(first_batches(ours), first_batches(theirs()))
        contenders = {
            "batchline": epoch(ours),
            "torch: no workers": epoch(theirs()),
            "torch: 2 workers": epoch(theirs(num_workers=2, persistent_workers=True)),
        }
        figures = race(contenders)
        target = {"torch": 10 if kind in ARRAY_BACKED else 1}
        record(f"Own Dataset: {kind.__doc__}, batch 32", "µs a batch", figures, speedups=target)
        if kind is not Reduced:
            analyses.append(analysis_ms(dataset))
    for kind in (ARRAY_BACKED[0], Reduced):
        short = stock.Subset(kind(), range(5 * 32))
        kinds = {"batchline": DataLoader, "torch": stock.DataLoader}
        loaders = {name: loader(short, 32, shuffle=True) for name, loader in kinds.items()}
        assert identical(*map(first_batches, loaders.values()))
        figures = race({name: epoch(loader, 100) for name, loader in loaders.items()}, rounds=15)
        work = f"Own Dataset: {kind.__doc__}, epochs of five batches"
        record(work, "µs a batch", figures, speedups={"torch": 0.97})
    record("Own Dataset: analysing __getitem__", "ms", {"batchline": max(analyses)}, at_most=5)


if __name__ == "__main__":
    main()
