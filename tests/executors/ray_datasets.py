"""What the Ray scenarios send to their actors. It is quick to import."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np

import batchline as bl


class Noisy:
    """Rows that depend on every generator. Counts how often it is pickled."""

    pickled = 0

    def __init__(self, rows=24, width=3, log=None):
        self.values = np.arange(rows * width, dtype=np.float32).reshape(rows, width)
        self.log = log

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as log:
                print(index, file=log)
        self.values[index] += 0  # a worker's copy can be written to
        noise = random.random() + np.random.rand() + bl.rng().random()
        return {"x": self.values[index] + np.float32(noise), "index": index}

    def __getstate__(self):
        Noisy.pickled += 1
        return vars(self)


class Faulty:
    """Row numbers, except for the rows that `faults` maps to a function."""

    def __init__(self, rows, faults):
        self.rows, self.faults = rows, faults

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.faults[index]() if index in self.faults else index


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def get_stuck():
    time.sleep(600)


def give_up_on_alarm():
    """The usual way to limit the time that decoding may take."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        get_stuck()
    except KeyboardInterrupt:
        return "gave up"


def reservation(batch):
    """A transform that gives the actor's placement group and CPUs."""
    import ray

    context = ray.get_runtime_context()
    return context.get_placement_group_id(), context.get_assigned_resources().get("CPU", 0)


def whereabouts(batch):
    """A transform that adds the actor's process and node."""
    import ray

    return batch, os.getpid(), ray.get_runtime_context().get_node_id()


def with_mapped_files(batch):
    return batch, Path("/proc/self/maps").read_text()


class OnArrival:
    """Calls a function where it is unpickled."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Behind:
    """A dataset that is unpickled only after `first` has been."""

    def __init__(self, first, dataset):
        self.first, self.dataset = first, dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def reader():
    for index in range(22):
        yield np.full(10_000, index + random.random(), np.float32)


def jitter(batch):
    batch += np.float32(bl.rng().random() + np.random.rand())
    return batch
