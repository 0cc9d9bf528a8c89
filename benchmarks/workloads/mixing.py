"""How far a mixture ever is from its weights: the worst source, at the worst of 200,000 prefixes.

Each row names its source, and a loader's rows are counted. Weights are drawn from a Pareto
distribution, and in each stage of a schedule about half of the sources are left out. Far into a
run, the counts before the first row are those of `report()`. Drawing each row's source at random,
with the same weights, is shown beside it.
"""

from fractions import Fraction

import numpy as np

import batchline as bl
from batchline.numpy import DataLoader
from benchmarks.harness import OURS, record

ROWS = 200_000


def errors(sources: int, stages: int, epoch: int) -> dict[str, float]:
    generator, names = np.random.default_rng(0), [f"source {n}" for n in range(sources)]
    weights = (1000 * generator.pareto(1, (stages, sources))).astype(np.int64) + 1
    if stages > 1:
        weights *= generator.random(weights.shape) < 0.5
    length = ROWS // stages
    schedule = {n * length: dict(zip(names, x, strict=True)) for n, x in enumerate(weights)}
    data = {name: np.full(1000, number) for number, name in enumerate(names)}
    loader = DataLoader(bl.Mix(data, schedule, num_samples=ROWS), 1000, True, seed=0)
    loader.set_epoch(epoch)
    dues = (Fraction(epoch * ROWS * x, int(weights[0].sum())) for x in weights[0].tolist())
    before = [x.rows - due for x, due in zip(loader.report().sources.values(), dues, strict=True)]
    shares = weights / weights.sum(axis=1, keepdims=True)

    def worst(drawn: np.ndarray, before: list[Fraction]) -> float:
        gains = (((drawn == n) - shares[:, n].repeat(length)).cumsum() for n in range(sources))
        return max(np.abs(float(x) + y).max().item() for x, y in zip(before, gains, strict=True))

    at_random = np.concatenate([generator.choice(sources, length, p=x) for x in shares])
    return {
        OURS: worst(np.concatenate(list(loader)), before),
        "at random": worst(at_random, [Fraction()] * sources),
    }


def main() -> None:
    for work, settings in {
        "2 sources": (2, 1, 0),
        "32 sources": (32, 1, 0),
        "32 sources, 10¹¹ rows into the run": (32, 1, 10**11 // ROWS),
        "300 sources": (300, 1, 0),
        "32 sources in 10 stages": (32, 10, 0),
        "300 sources in 1,000 stages": (300, 1000, 0),
    }.items():
        record(work, "rows", errors(*settings), at_most=2)


if __name__ == "__main__":
    main()
