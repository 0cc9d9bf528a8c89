"""Finding out which rank this is."""

import os

from batchline.errors import whole_number
from batchline.steps import Shard
from batchline.tensors import loaded_torch


def resolve_shard(option: object) -> Shard:
    """The shard that a loader's `shard=` stands for, now."""
    if option is False or option is None:
        return Shard()
    if isinstance(option, Shard):
        return option
    if option is True and (option := _process_rank()) is None:
        raise RuntimeError(
            "shard=True found no ranks: torch.distributed is not initialised, and RANK and "
            "WORLD_SIZE are not both set to numbers. Start the job with torchrun, or pass "
            "shard=(rank, world_size)."
        )
    if not (isinstance(option, tuple | list) and len(option) == 2):
        raise TypeError(f"shard must be True, False or (rank, world_size), not {option!r}")
    rank = whole_number("the shard's rank", option[0], minimum=0)
    world_size = whole_number("the shard's world size", option[1])
    if rank >= world_size:
        raise ValueError(
            f"rank {rank} is outside a world of size {world_size}: the last is {world_size - 1}"
        )
    return Shard(rank, world_size)


def process_count() -> int:
    """How many processes this one's job has."""
    return (_process_rank() or (0, 1))[1]


def ranks_here() -> int:
    """How many of the job's processes are on this machine, if its launcher says. Else 1."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() else 1


def _process_rank() -> tuple[int, int] | None:
    """This process's rank and world size, if it is part of a distributed job."""
    distributed = getattr(loaded_torch(), "distributed", None)
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        return None
