"""Data-parallel training that can be stopped at any time and resumed, on any number of ranks.

    torchrun --nproc-per-node=2 examples/distributed.py --checkpoint spirals.pt

Run the same command again to carry on from the checkpoint. The task is to tell three generated
spirals apart, on the CPU.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import batchline as bl
from batchline.torch import DataLoader

ARMS = 3


def spirals(rows: int, seed: int) -> bl.Table:
    """Points in the plane, and the arm that each lies on."""
    generator = np.random.default_rng(seed)
    arms, radii = generator.integers(ARMS, size=rows), generator.uniform(0.2, 2, rows)
    angles = 2 * np.pi * arms / ARMS + 3 * radii + generator.normal(0, 0.3, rows)
    points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)
    return bl.Table((points.astype(np.float32), arms))


def jitter(batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Augmentation. The loader seeds it, so a resumed run draws what an unbroken one would."""
    points, arms = batch
    return points + 0.02 * torch.randn_like(points), arms


def save(parts: dict, path: Path) -> None:
    """Every rank holds the same state, so one writes it. A kill cannot leave half a file."""
    if dist.get_rank() == 0:
        unfinished = path.with_name(f"{path.name}.partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(path)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(model: nn.Module, options: argparse.Namespace) -> None:
    loader = DataLoader(
        spirals(3001, seed=0),
        batch_size=options.batch_size,
        shuffle=True,
        seed=0,
        shard=True,
        batch_transform=jitter,
        return_step=True,
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint).items():
            parts[name].load_state_dict(state)
        say(f"resuming in epoch {loader.epoch}")

    parallel = DistributedDataParallel(model)
    for epoch in range(loader.epoch, options.epochs):
        for (points, arms), step in loader:
            # Filler rows in an epoch's last step get no weight, but every rank must call backward.
            losses = nn.functional.cross_entropy(parallel(points), arms, reduction="none")
            loss = losses[: step.num_real].sum() / options.batch_size
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if options.checkpoint and (step.number + 1) % options.save_every == 0:
                save(parts, options.checkpoint)
        if options.checkpoint:
            save(parts, options.checkpoint)
        say(f"finished epoch {epoch}")


@torch.no_grad()
def evaluate(model: nn.Module, batch_size: int) -> tuple[int, int]:
    """How many test samples the model gets right, and how many there are, over all ranks."""
    loader = DataLoader(spirals(1001, seed=1), batch_size, seed=0, shard=True, return_step=True)
    totals = torch.zeros(2, dtype=torch.int64)
    for (points, arms), step in loader:
        hits = (model(points).argmax(1) == arms)[: step.num_real]
        totals += torch.tensor([hits.sum(), len(hits)])
    dist.all_reduce(totals)
    return int(totals[0]), int(totals[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from if it exists")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=32, help="rows for each rank")
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this script with torchrun")

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS)
    )
    train(model, options)
    correct, counted = evaluate(model.eval(), options.batch_size)
    say(f"test accuracy: {correct / counted:.1%} of {counted} samples")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
