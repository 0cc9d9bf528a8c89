"""An unseeded epoch's order, from the very draws that torch's loader would make, at the same times.

torch's loader lists a shuffled epoch as Python ints. Its two usual samplers are therefore replayed
here on arrays; any other is iterated as it is.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from batchline.engine.ordering import is_planned
from batchline.engine.plans import Shard, Task, batch_tasks, numbered_tasks, own_keys, row_tasks


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def start_tasks(sampler: Any, batched: bool) -> Iterator[Task]:
    """The equivalent of `iter(sampler)`: it draws whatever that would draw, and no more."""
    if not batched:
        return numbered_tasks([key] for key in iter(sampler))
    if is_planned(sampler):
        return _planned(sampler)
    if type(sampler) is BatchSampler:
        rows = sampler.sampler
        if type(rows) is SequentialSampler:
            return _in_order(rows, sampler.batch_size, sampler.drop_last)
        if (
            type(rows) is RandomSampler
            and not rows.replacement
            and len(rows) == len(rows.data_source) > 0
        ):
            return _shuffled(rows, sampler.batch_size, sampler.drop_last)
    return numbered_tasks(map(own_keys, sampler))


def _planned(sampler: Any) -> Iterator[Task]:
    plan = sampler._next_batches()
    yield from batch_tasks(plan.batch, plan.offsets, 0, Shard(), drop_last=False)


def _in_order(sampler: SequentialSampler, size: int, drop_last: bool) -> Iterator[Task]:
    yield from row_tasks(np.asarray, len(sampler), 0, size, Shard(), drop_last)


def _shuffled(sampler: RandomSampler, size: int, drop_last: bool) -> Iterator[Task]:
    total, generator = len(sampler), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    order = torch.randperm(total, generator=generator).numpy(force=True)
    whole = total - total % size
    end = whole if drop_last else total
    for number, start in enumerate(range(0, whole, size)):
        stop = start + size
        yield order[start:stop], range(start, stop), size, number, stop if stop < end else None
    if sampler.generator is not None:  # asked for a row past its last, torch's shuffles once more
        torch.randperm(total, generator=generator)
    if whole < end:
        yield order[whole:], range(whole, total), total - whole, whole // size, None
