"""What a loader has seen of its own running, and has warned of."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from batchline.diagnostics.findings import Findings, Setting
from batchline.diagnostics.hazards import Concern
from batchline.diagnostics.outline import Outline
from batchline.diagnostics.report import Report
from batchline.errors import Skipped, name_samples, warn
from batchline.sources.base import Work

_MAX_SIGNS = 1024
_PATHS = {
    Work.GATHER: "one gather a column",
    Work.DECODE: "decoded straight into the batch",
    Work.USER: "one call to the source's take",
}


class Route(NamedTuple):
    """How and where an epoch's batches are made.

    Attributes:
        outline: Given unless they are taken from a source.
    """

    work: Work
    outline: Outline | None
    executor: str = "inline"
    workers: int = 0


class Monitor:
    """Keeps the report, and sees that each warning is given once.

    Attributes:
        errors: The samples that the latest epoch has skipped.
    """

    def __init__(self, report: Report) -> None:
        self.report = report
        self.errors: list[Skipped] = []
        self._warned: set[str] = set()
        self._signs: set[Hashable] = set()

    def note_route(self, route: Route, setting: Setting) -> None:
        report = self.report
        report.executor, report.workers = route.executor, route.workers
        report.path, report.reason, report._outline = _PATHS[route.work], None, None
        if setting != report._findings.setting:
            sampling = report._findings.sampling_seconds  # workers' first tasks are drawn by now
            report._findings = Findings(setting, sampling_seconds=sampling)
        if route.outline:
            self.note_outline(route.outline)

    def note_outline(self, outline: Outline) -> None:
        report = self.report
        report.path, report.reason, report._outline = outline.path, outline.reason, outline

    def note_concerns(self, concerns: Iterable[Concern]) -> None:
        for topic, message, sign in concerns:
            if topic in self._warned:
                continue
            if sign is None or sign in self._signs:
                self._warned.add(topic)
                warn(message)
            elif len(self._signs) < _MAX_SIGNS:
                self._signs.add(sign)

    def note_skipped(self, skipped: list[Skipped], quietly: bool) -> None:
        self.report.skipped += len(skipped)
        if quietly:
            return
        index, error = skipped[0]
        message = (
            f"Skipped {name_samples([index])}: {type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}. loader.errors lists the samples skipped. "
            "A batch that loses all its samples repeats another row, with Step.num_real == 0."
        )
        self.note_concerns([Concern("skipped", message)])
