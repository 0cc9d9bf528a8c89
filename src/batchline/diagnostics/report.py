"""What a loader has measured about itself, and what follows from it."""

import textwrap
from dataclasses import dataclass, field, replace
from typing import Any

from batchline.blocks import Transfers
from batchline.diagnostics.advice import advise, on_transfers
from batchline.diagnostics.findings import Findings, Setting
from batchline.diagnostics.outline import Outline
from batchline.diagnostics.padding import Padding
from batchline.diagnostics.stopwatch import FUSED, SAMPLING, STAGES, Stage, total
from batchline.ordering.quotas import Usage

_WIDTH = 88
_PLACES = {"threads": ("thread", "threads"), "processes": ("process", "processes")}
_WORTHY_SHARE = 0.1  # of a stage, for a part of it to be printed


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
        real_steps, padded_steps: The steps of padded batches, without and with their padding.
        skipped: Samples left out by `on_error="skip"`.
        transfers: What this rank and its workers have fetched of `Shards`: `bytes`, `blocks`,
            `refetches`, `retries`, and the `waits` and `wait_seconds` of reads that came too soon.
        sources: For each source of a `Mix`, its `rows` and `laps` in the whole run, on all ranks.

    Where a step takes under 2 ms, waiting and padding are estimated from a sample of the batches.
    These fields cover all epochs. `stages` and `advice` go by those since the options last changed.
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
    _outline: Outline | None = None
    transfers: Transfers = field(default_factory=Transfers)
    sources: dict[str, Usage] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._findings = Findings()  # not a field, so that `asdict` gives plain values

    def __setstate__(self, state: dict[str, Any]) -> None:
        released = Findings(Setting(bucketed=state.get("_bucketed", False)))  # which kept none
        vars(self).update({**vars(Report()), "_findings": released, **state})

    def _snapshot(self, uncounted: int) -> "Report":
        snapshot = replace(self, batches=self.batches + uncounted)
        snapshot._findings = replace(self._findings)
        return snapshot

    @property
    def stages(self) -> dict[str, Stage]:
        """The seconds that an average batch spends in each stage, wherever it is made.

        The names are "reading", "collating" and "transforming"; "reading and collating" for what a
        source or a batch program does in one; and "sampling", if the sampler is slow. Each has
        `seconds`, the sum of its `computing`, `waiting` and `queued`.
        """
        return self._findings.stages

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
        """The share of delivered steps that were padding. None if no batch showed any."""
        return 1 - self.real_steps / self.padded_steps if self.padded_steps else None

    @property
    def advice(self) -> str:
        """The one change that would help most."""
        if not self.batches:
            return "Run some batches first."
        if self.skipped:
            return "Look at loader.errors: the model never saw the skipped samples."
        findings = self._findings
        if not findings.batches:  # then the totals are all that there is to go by
            totals = self.batches, self.loop_seconds, self.waiting_seconds
            padding = Padding(self.real_steps, self.padded_steps, is_uneven=True)
            findings = Findings(
                Setting(bucketed=findings.setting.bucketed), *totals, padding=padding
            )
        waits = self.transfers.wait_seconds / max(self.workers, 1)
        share = min(waits, self.waiting_seconds) / (self.loop_seconds or 1)
        return on_transfers(self.transfers, share) or advise(findings, self._outline)

    def __repr__(self) -> str:
        if self.path == Report.path:
            return _filled("path", f"{self.path}: no epoch has begun")
        padding = self.padding_share
        return "\n".join(
            line
            for line in (
                _filled("path", f"{self.path}, {self._place}"),
                _filled("because", self.reason),
                _filled("waiting", self._waiting),
                _verbatim("making", _table(self.stages)),
                padding is not None and _filled("padding", f"{padding:.1%} of the steps delivered"),
                self.skipped and _filled("skipped", _counted(self.skipped, "sample", "samples")),
                any(self.transfers) and _filled("fetched", _fetched(self.transfers)),
                _verbatim("sources", _sources(self.sources)),
                _verbatim("program", self.program),
                self.batches and _filled("advice", self.advice),
            )
            if line
        )

    @property
    def _place(self) -> str:
        names = _PLACES.get(self.executor, ("Ray actor", "Ray actors"))
        return f"on {_counted(self.workers, *names)}" if self.workers else "in the training process"

    @property
    def _waiting(self) -> str:
        if not self.batches:
            return "no batch has been delivered"
        text = (
            f"{self.waiting_share:.1%} of the loop ({_time(self.waiting_seconds)} of "
            f"{_time(self.loop_seconds)}, {_counted(self.batches, 'batch', 'batches')})"
        )
        starting = self._findings.starting_seconds
        if self.batches > self._findings.starts and starting > self.waiting_seconds / 2:
            text += f", {_time(starting)} of it for an epoch's first batch"
        return text


def _table(stages: dict[str, Stage]) -> str:
    """The time to make a batch, and each stage's part in it."""
    if not stages:
        return ""
    rows, width = [f"{_time(total(stages.values()).seconds)} a batch"], max(map(len, stages))
    for name in sorted(stages, key=STAGES.index):
        stage = stages[name]
        parts = zip(("computing", "waiting", "queued for a core"), stage, strict=False)
        notes = [
            f"{seconds / stage.seconds:.0%} {kind}"
            for kind, seconds in parts
            if seconds > _WORTHY_SHARE * stage.seconds
        ]
        notes = ["in the training process"] if name == SAMPLING else notes
        notes += ["in one pass"] if name == FUSED else []
        rows.append(f"{name:<{width}} {_time(stage.seconds):>8}  {', '.join(notes)}".rstrip())
    return "\n".join(rows)


def _fetched(transfers: Transfers) -> str:
    return (
        f"{transfers.bytes / 1e6:,.1f} MB in {_counted(transfers.blocks, 'block', 'blocks')}, with "
        f"{_counted(transfers.refetches, 'refetch', 'refetches')}, "
        f"{_counted(transfers.retries, 'retry', 'retries')} and "
        f"{_counted(transfers.waits, 'wait', 'waits')} ({_time(transfers.wait_seconds)})"
    )


def _sources(sources: dict[str, Usage]) -> str:
    counts = {name: f"{usage.rows:,}" for name, usage in sources.items()}
    left, right = (max(map(len, texts), default=0) for texts in (counts, counts.values()))
    return "\n".join(
        f"{name:<{left}}  {counts[name]:>{right}} rows, {usage.laps:,.2f} laps"
        for name, usage in sources.items()
    )


def _time(seconds: float) -> str:
    for unit, scale in ("us", 1e6), ("ms", 1e3), ("s", 1):  # ASCII, which any console can print
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.0f} s"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _filled(name: str, text: str | None) -> str:
    lines = textwrap.wrap(text or "", _WIDTH - 9, break_long_words=False, break_on_hyphens=False)
    return _verbatim(name, "\n".join(lines))


def _verbatim(name: str, text: str | None) -> str:
    return f"{name:<9}{textwrap.indent(text, ' ' * 9).lstrip()}" if text else ""
