"""What has been measured of a loader since its options last changed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from batchline.diagnostics.padding import Lookout, Padding
from batchline.diagnostics.stopwatch import FUSED, SAMPLING, Stage, Timing

_LEAST_SAMPLING_SHARE = 0.1  # of the wait, for the sampler to be worth a mention
_LEAST_SAMPLING_S = 1e-4


class Setting(NamedTuple):
    """All that the advice needs to know of a loader's options.

    Attributes:
        bypassed: Whether it was asked for workers, and does without.
        pure: Whether making a batch is only a gather.
        holds_gil: Whether the user's code runs, which may.
        singly: Whether the dataset has indices, and no way to fetch many rows in a call.
        bucketed: Whether its batches are a `BucketSampler`'s.
        one_reader: Whether it reads a stream that workers cannot share.
        parts: Stands for the dataset, the `collate_fn` and the transform, to notice new ones by.
    """

    executor: str = "inline"
    workers: int = 0
    cores: int = 1
    persistent: bool = False
    bypassed: bool = False
    pure: bool = False
    holds_gil: bool = True
    singly: bool = False
    bucketed: bool = False
    stream: bool = False
    one_reader: bool = False
    parts: tuple[object, ...] = ()


@dataclass
class Findings:
    """An epoch's first batch is kept apart: it waits for workers to start, and for analysis.

    Attributes:
        batches, loop_seconds, waiting_seconds: As in the report.
        starts: How many epochs have delivered a batch.
        starting_seconds: The wait for their first batches. `restarting_seconds` leaves out the
            first epoch's.
        sampling_seconds: What a sampler that is not ours takes for a batch.
        timing, warm_up: Of ordinary batches; of a worker's first, and those that check a program.
        lookout: Finds the padding of delivered batches.
    """

    setting: Setting = field(default_factory=Setting)
    batches: int = 0
    loop_seconds: float = 0.0
    waiting_seconds: float = 0.0
    starts: int = 0
    starting_seconds: float = 0.0
    restarting_seconds: float = 0.0
    sampling_seconds: float = 0.0
    timing: Timing = field(default_factory=lambda: Timing({}))
    warm_up: Timing = field(default_factory=lambda: Timing({}))
    padding: Padding = field(default_factory=Padding)
    lookout: Lookout = field(default_factory=Lookout)

    @property
    def wait(self) -> float:
        """The seconds that the loop waits for a batch, once an epoch is under way."""
        later = self.batches - self.starts
        return max(self.waiting_seconds - self.starting_seconds, 0.0) / later if later else 0.0

    @property
    def step(self) -> float:
        """The seconds that the loop spends on a batch."""
        return max(self.loop_seconds - self.waiting_seconds, 0.0) / max(self.batches, 1)

    @property
    def has_slow_sampler(self) -> bool:
        return self.sampling_seconds > max(_LEAST_SAMPLING_SHARE * self.wait, _LEAST_SAMPLING_S)

    @property
    def stages(self) -> dict[str, Stage]:
        sampling = self.sampling_seconds if self.has_slow_sampler else 0.0
        stages = {SAMPLING: Stage(sampling, cpu=sampling)} if sampling else {}
        is_quick_gather = self.setting.pure and not self.setting.workers and not self.timing.batches
        if is_quick_gather and self.wait:  # which would take less time than timing it
            rest = max(self.wait - sampling, 0.0)
            return stages | {FUSED: Stage(rest, cpu=rest)}
        return stages | (self.timing if self.timing.batches else self.warm_up).stages()
