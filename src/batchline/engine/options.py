"""The options that batchline adds to those of torch's loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batchline.errors import whole_number


@dataclass(kw_only=True)
class Options:
    """They mean what `batchline.torch.DataLoader` says. A bad value is refused here."""

    seed: int | None
    shard: bool | tuple[int, int]
    batch_transform: Callable[[Any], Any] | None
    executor: Any
    on_error: str
    max_errors: int
    return_step: bool
    shuffle_buffer: int

    def __post_init__(self) -> None:
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, minimum=0)
        elif self.shard:
            raise ValueError("shard= needs seed=, so that all ranks agree on the order")
        if self.executor not in ("auto", "threads", "processes") and not hasattr(
            self.executor, "_start"
        ):
            raise ValueError(
                "executor must be 'auto', 'threads', 'processes' or a batchline.RayExecutor, not "
                f"{self.executor!r}"
            )
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}")
        if self.batch_transform is not None and not callable(self.batch_transform):
            raise TypeError(f"batch_transform must be a function, not {self.batch_transform!r}")
        whole_number("max_errors", self.max_errors, minimum=0)
        whole_number("shuffle_buffer", self.shuffle_buffer, minimum=0)
