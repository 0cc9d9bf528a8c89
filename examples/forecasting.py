"""Forecast 24 hours of a power transformer's load and oil temperature from the 96 before them.

    python examples/forecasting.py --data ETTh1.csv

The data is ETTh1, of Zhou et al. (2021), split by time as in their paper: 12 months to train on, 4
to choose the best epoch, and 4 to test. The model is one linear layer, shared by all 7 channels.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import batchline as bl
from batchline.torch import DataLoader

PAST, FUTURE = 96, 24
MONTH = 30 * 24
BOUNDS = [PAST, 12 * MONTH, 16 * MONTH, 20 * MONTH]  # of the hours that each part forecasts


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(PAST, FUTURE)

    def forward(self, past: Tensor) -> Tensor:
        """From (batch, PAST, channels) to (batch, FUTURE, channels)."""
        return self.linear(past.mT).mT


def repeat_yesterday(past: Tensor) -> Tensor:
    return past[:, -FUTURE:]


def load(path: Path) -> list[bl.Windows]:
    """Training, validation and test windows. No hour is forecast in more than one of them."""
    table = bl.read(path).drop("date")
    if len(table) < BOUNDS[-1]:
        sys.exit(f"{path} has {len(table):,} hours, but the split needs {BOUNDS[-1]:,}")
    series = np.stack([table[name] for name in table.column_names], axis=1)
    known = series[: BOUNDS[1]]  # statistics of later hours would leak the future
    series = ((series - known.mean(axis=0)) / known.std(axis=0)).astype(np.float32)
    return [
        bl.Windows(series[start - PAST : stop], PAST, horizon=FUTURE)
        for start, stop in pairwise(BOUNDS)
    ]


@torch.no_grad()
def mean_squared_error(forecast: Callable[[Tensor], Tensor], windows: bl.Windows) -> float:
    total = 0.0
    for past, future in DataLoader(windows, batch_size=512):
        total += mse_loss(forecast(past), future).item() * len(past)
    return total / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="ETTh1.csv", help="the file, or its folder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-steps", type=int, help="cut each epoch short after this many")
    options = parser.parse_args()
    path = options.data / "ETTh1.csv" if options.data.is_dir() else options.data
    if not path.is_file():
        sys.exit(
            f"There is no {path}. Download ETT-small/ETTh1.csv from "
            "https://github.com/zhouhaoyi/ETDataset, and name it with --data."
        )

    train, valid, test = load(path)
    torch.manual_seed(options.seed)
    model = Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loader = DataLoader(train, batch_size=32, shuffle=True, seed=options.seed)
    best, best_error = model, math.inf
    for epoch in range(1, options.epochs + 1):
        for past, future in islice(loader, options.max_steps):
            optimizer.zero_grad()
            mse_loss(model(past), future).backward()
            optimizer.step()
        error = mean_squared_error(model, valid)
        print(f"epoch {epoch}: valid MSE {error:.3f}")
        if error < best_error:
            best, best_error = copy.deepcopy(model), error
    print(f"repeating yesterday: MSE {mean_squared_error(repeat_yesterday, test):.3f}")
    print(f"test MSE {mean_squared_error(best, test):.3f}")


if __name__ == "__main__":
    main()
