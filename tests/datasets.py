"""Small datasets that tests of the engine share. Spawned workers can import them."""

import operator
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import batchline as bl


class Calls(Dataset):
    """Sample `i` is `function(i)`, called in a way that analysis cannot follow."""

    def __init__(self, size, function=lambda index: index):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return operator.call(self.function, index)


class Augmented(Dataset):
    """Draws from every global generator, as augmentation does, and from `bl.rng()` if `keyed`."""

    def __init__(self, size, keyed=False):
        self.size, self.keyed = size, keyed

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        sample = index, random.random(), np.random.normal(), torch.rand(2)
        return (*sample, bl.rng().random()) if self.keyed else sample


class Shares(IterableDataset):
    """Worker `w` yields `sizes[w]` random samples."""

    def __init__(self, *sizes):
        self.sizes = sizes

    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        for number in range(self.sizes[worker]):
            yield worker, number, torch.rand(())

    def __len__(self):
        return sum(self.sizes)


def failing_at(*bad, error=ValueError):
    def load(index):
        if index in bad:
            raise error("this one is broken")
        return index

    return load
