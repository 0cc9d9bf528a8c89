"""Data that comes in blocks and takes no memory, and ranks that are played in one process."""

import hashlib
import os

import numpy as np

import batchline as bl
from batchline.blocks import Blocks, StorageError, Transfers
from batchline.numpy import DataLoader
from batchline.sources.base import Column, Work

BLOCK_BYTES = 4_000_000


class Ledger(Blocks):
    """Keeps what one process has been told to expect, and what it has read."""

    def __init__(self, counts, size=BLOCK_BYTES, limit=None, cache=None, missing=()):
        self.counts = np.array(counts, np.int64)
        self.sizes = self.stored_sizes = np.full(len(counts), size, np.int64)
        self.digest = hashlib.sha256(self.counts.astype("<i8").tobytes()).hexdigest()[:8]
        self.limit, self.cache, self.missing = limit, cache, set(missing)
        self.ends = self.counts.cumsum()

    @property
    def log(self):
        """Kept outside, as a loader takes any change in a dataset for an edit."""
        return _logs.setdefault((os.getpid(), self), Log())

    def homes(self, rows):
        return self.ends.searchsorted(rows, "right")

    def expect(self, numbers):
        self.log.expected += numbers.tolist()
        self.log.held.update(numbers.tolist())

    def read(self, rows):
        homes = set(self.homes(rows).tolist())
        if homes & self.missing:
            raise StorageError(f"block {min(homes & self.missing)} is missing")
        self.log.waits += bool(homes - self.log.held)
        self.log.held |= homes
        self.log.read |= homes

    def check_room(self, needed):
        if self.limit is not None and needed > self.limit:
            raise ValueError(f"the cache needs {needed:,} bytes")

    def transfers(self):
        held = len(self.log.held)
        return Transfers(held * int(self.sizes[0]), held, waits=self.log.waits)


class Log:
    def __init__(self):
        self.expected, self.held, self.read, self.waits = [], set(), set(), 0


_logs = {}


class Stored(Column):
    """Row `i` is `first + i`."""

    def __init__(self, counts, first=0, **options):
        self.ledger, self.first = Ledger(counts, **options), first

    def __len__(self):
        return int(self.ledger.ends[-1])

    def take(self, indices):
        self.ledger.read(indices)
        return np.asarray(indices) + self.first

    def _work(self):
        return Work.GATHER

    def _stored_blocks(self):
        return self.ledger


class Wrapping:
    """A dataset of the user's own."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def shuffled(dataset, batch_size, **options):
    return DataLoader(dataset, batch_size, **{"shuffle": True, "seed": 0, **options})


def rows_of(loader):
    return [row for batch in loader for row in batch.tolist()]


def on_ranks(dataset, batch_size, world_size, state=None, **options):
    """For each rank, the real rows of each step of one epoch."""
    ranks = []
    for rank in range(world_size):
        shard = rank, world_size
        loader = shuffled(dataset, batch_size, shard=shard, return_step=True, **options)
        if state is not None:
            loader.load_state_dict(state)
        ranks.append([batch[: step.num_real].tolist() for batch, step in loader])
    return ranks


def global_batches(ranks):
    return [sorted(row for rows in step for row in rows) for step in zip(*ranks, strict=True)]


def cut(rows, size):
    return [sorted(rows[start : start + size]) for start in range(0, len(rows), size)]


def state_after(loader, steps):
    batches = iter(loader)
    for _ in range(steps):
        next(batches)
    return loader.state_dict()


def numbered(sizes, weights, **options):
    """A mixture whose rows tell their source: the first has 0, 1, ..., the next 1000, 1001, ..."""
    sources = {name: np.arange(size) + 1000 * n for n, (name, size) in enumerate(sizes.items())}
    return bl.Mix(sources, weights, **options)
