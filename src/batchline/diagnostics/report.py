"""What a loader has measured about itself, and what follows from it."""

import textwrap
from dataclasses import dataclass

from batchline.diagnostics.outline import Outline

_WORKER_WORTHY_SECONDS = 2e-3  # a quicker batch costs about as much to hand over as to make


@dataclass(repr=False)
class Report:
    """How loading has gone so far. Print it.

    Attributes:
        path: How batches are made.
        reason: Why they are not gathered whole. None if they are.
        executor: Where they are made: "inline", "threads", "processes" or "ray".
        workers: How many workers are in use.
        batches: How many have been delivered.
        loop_seconds: Time from asking for an epoch's first batch to getting its last, summed.
        waiting_seconds: The part of that spent waiting for a batch.
        real_steps, padded_steps: The steps of `Padded` batches, without and with their padding.
        skipped: Samples left out by `on_error="skip"`.

    Where a step takes under 2 ms, waiting and padding are estimated from a sample of the batches.
    """

    path: str = "not started"
    reason: str | None = None
    executor: str = "inline"
    workers: int = 0
    batches: int = 0
    loop_seconds: float = 0.0
    waiting_seconds: float = 0.0
    real_steps: int = 0
    padded_steps: int = 0
    skipped: int = 0
    _pure: bool = False
    _bucketed: bool = False
    _cores: int = 1
    _outline: Outline | None = None

    def _note_setting(self, pure: bool, bucketed: bool, cores: int) -> None:
        self._pure, self._bucketed, self._cores = pure, bucketed, cores

    @property
    def program(self) -> str | None:
        """What is batched, and which lines still run for each sample, if that is known."""
        return str(self._outline or "") or None

    @property
    def waiting_share(self) -> float:
        """The share of the loop's time spent waiting for data, from 0 to 1."""
        return min(1.0, self.waiting_seconds / self.loop_seconds) if self.loop_seconds else 0.0

    @property
    def padding_share(self) -> float | None:
        """The share of delivered steps that were padding. None if no batch held a `Padded`."""
        return 1 - self.real_steps / self.padded_steps if self.padded_steps else None

    @property
    def advice(self) -> str:
        """The one change that would help most."""
        padding = self.padding_share or 0
        if not self.batches:
            return "Run some batches first."
        if self.skipped:
            return "Look at loader.errors: the model never saw the skipped samples."
        if padding > max(0.2, self.waiting_share) and not self._bucketed:
            return (
                f"{padding:.0%} of what the model reads is padding. batch_sampler="
                "batchline.BucketSampler(lengths, max_tokens=...) would remove most of it."
            )
        if self.waiting_share < 0.1:
            return f"Nothing to tune: a faster loader could save at most {self.waiting_share:.1%}."
        if self._pure:
            return "Loading is only copying. A larger batch_size spreads its fixed cost further."
        wait, lines = (
            self.waiting_seconds / self.batches,
            self._outline and self._outline.each_sample,
        )
        if wait < 5e-4 and self.reason and not lines:
            return "Samples are cheap, so Python is the cost. Put the data in a batchline.Table."
        more = min(self._cores, 2 * self.workers or 4)
        workers_help = self.workers < self._cores and (
            self.workers or wait >= _WORKER_WORTHY_SECONDS
        )
        if lines and self.executor != "threads":
            otherwise = f" Otherwise, try num_workers={more}." if workers_help else ""
            return f"{lines[0].where} runs for each sample. {lines[0].hint}{otherwise}"
        if workers_help:
            return f"The loop waits for data. Try num_workers={more}."
        if self.workers < self._cores:
            return "Batches come too quickly for workers to help. Try a larger batch_size."
        if self.executor == "threads" and self.reason:
            return "The threads may be waiting for the GIL. Try executor='processes'."
        return (
            "Every core is loading. Do the repeated work once, ahead of training, or spread it "
            "over a cluster with batchline.RayExecutor."
        )

    def __repr__(self) -> str:
        where = f"on {self.workers} {self.executor}" if self.workers else "in the training process"
        padding = self.padding_share
        lines = {
            "path": f"{self.path}, {where.replace('ray', 'Ray actors')}",
            "because": self.reason,
            "waiting": f"{self.waiting_share:.1%} of the loop ({self.waiting_seconds:.3g} s of "
            f"{self.loop_seconds:.3g} s, {self.batches:,} batches)",
            "padding": None if padding is None else f"{padding:.1%} of the steps delivered",
            "skipped": f"{self.skipped:,} sample{'s' * (self.skipped > 1)}"
            if self.skipped
            else None,
            "advice": self.advice,
        }
        filled = [
            textwrap.fill(
                text,
                88,
                initial_indent=f"{name:<9}",
                subsequent_indent=" " * 9,
                break_long_words=False,
                break_on_hyphens=False,
            )
            for name, text in lines.items()
            if text
        ]
        if program := self.program:  # which has code in it, and so is not wrapped
            filled.insert(-1, "program  " + textwrap.indent(program, " " * 9).lstrip())
        return "\n".join(filled)
