"""What a seeded loader shows as its `sampler`, so that trainers treat it rightly.

Trainers announce epochs only through `loader.sampler.set_epoch`, and decide by the sampler's class
whether to shuffle and whether to shard.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, Sampler, SequentialSampler

from batchline.engine.ordering import Ordering
from batchline.engine.progress import Progress


class Relay(Sampler[Any]):
    """Passes epochs on to the loader. Iterating it gives the loader's order, before sharding."""

    def __init__(self, ordering: Ordering, progress: Progress, seed: int) -> None:
        self.ordering, self._progress, self._seed = ordering, progress, seed
        self.data_source = ordering.dataset

    def set_epoch(self, epoch: int) -> None:
        """Only moves forward, since some trainers count from 0 again after a resume."""
        self._progress.move_forward(epoch)

    def __len__(self) -> int:
        return len(self.data_source if self.ordering.whole_batches else self.ordering)

    def __iter__(self) -> Iterator[Any]:
        yield from self.ordering.keys(self._seed, self._progress.epoch)


class _Shuffled(Relay, RandomSampler):
    replacement, generator, _num_samples = False, None, None


class _InOrder(Relay, SequentialSampler):
    pass


class _Sharded(Relay, DistributedSampler[Any]):
    """Trainers leave a loader with one of these as it is, instead of sharding it again."""


def relay_for(ordering: Ordering, progress: Progress, seed: int, sharded: bool) -> Relay:
    kind: type[Relay] = Relay
    if sharded or isinstance(ordering.sampler, DistributedSampler):
        kind = _Sharded
    elif ordering.sampler is None:
        kind = _Shuffled if ordering.shuffle else _InOrder
    return kind(ordering, progress, seed)
