"""Runs one DistributedDataParallel job four ways, for test_distributed.py to compare.

The ranks are forked from this process, so that torch is imported only once. They meet through a
file, and each logs the samples that it trains on.
"""

import json
import multiprocessing.connection
import os
import random
import signal
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from batchline.torch import DataLoader

ROWS, BATCH_SIZE, EPOCHS = 53, 4, 3  # two ranks take seven steps an epoch
SAVE_AT, KILL_AT = (1, 2), (1, 4)  # (epoch, step)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        noise = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
        return index, noise + index / ROWS


def run_rank(folder, job, rank, world_size):
    dist.init_process_group(
        "gloo", f"file://{folder / job}.rendezvous", timedelta(seconds=120), world_size, rank
    )
    train(folder, job, rank)  # torch may deadlock if a model outlives its process group
    dist.destroy_process_group()


def train(folder, job, rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    workers = 1 if job == "resumed" else 0
    loader = DataLoader(
        Noisy(), BATCH_SIZE, True, num_workers=workers, seed=5, shard=True, return_step=True
    )
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if job in ("resumed", "widened"):
        for name, state in torch.load(folder / "checkpoint.pt").items():
            parts[name].load_state_dict(state)

    parallel = nn.parallel.DistributedDataParallel(model)
    with (folder / f"{job}.{rank}.log").open("w", buffering=1) as log:
        for _ in range(loader.epoch, EPOCHS):
            for (indices, inputs), step in loader:
                errors = parallel(inputs)[:, 0] - indices % 2
                optimizer.zero_grad()
                (errors[: step.num_real].square().sum() / BATCH_SIZE).backward()
                optimizer.step()
                real = list(zip(indices.tolist(), inputs.tolist(), strict=True))[: step.num_real]
                print(json.dumps([step.epoch, step.number, real, loader.state_dict()]), file=log)
                if job == "killed" and (step.epoch, step.number) == SAVE_AT and rank == 0:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    torch.save(states, folder / "checkpoint.pt")
                if job == "killed" and (step.epoch, step.number) == KILL_AT:
                    (folder / f"ready.{rank}").touch()
                    signal.pause()
    torch.save(model.state_dict(), folder / f"{job}.{rank}.pt")


def run_job(folder, job, world_size):
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=run_rank, args=(folder, job, rank, world_size))
        for rank in range(world_size)
    ]
    for process in ranks:
        process.start()
    while any(process.is_alive() for process in ranks):
        multiprocessing.connection.wait([p.sentinel for p in ranks if p.is_alive()], 0.05)
        waiting = job == "killed" and len(list(folder.glob("ready.*"))) == world_size
        if waiting or any(process.exitcode for process in ranks):
            for process in ranks:
                process.kill()
    return [process.exitcode for process in ranks]


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch: do it once
    jobs = {"unbroken": 2, "killed": 2, "resumed": 2, "widened": 3}
    print(json.dumps({job: run_job(Path(sys.argv[1]), job, size) for job, size in jobs.items()}))
