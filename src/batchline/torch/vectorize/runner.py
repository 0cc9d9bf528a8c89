"""Analysing a dataset, and watching over the result while an epoch runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from batchline.engine.spec import FEW_SAMPLES
from batchline.kernels import Indices
from batchline.sources.base import Source, Work
from batchline.sources.layout import Holds, Path
from batchline.torch.vectorize import outside
from batchline.torch.vectorize.analysis import Analysis, explained
from batchline.torch.vectorize.checks import MAX_ANALYSES, Backoff, Checks, identical, is_too_often
from batchline.torch.vectorize.collation import Collation
from batchline.torch.vectorize.program import INDEX, Note, Program, Run
from batchline.torch.vectorize.values import INT64, Declined


def vectorize(dataset: Any) -> Callable[[Indices], Any]:
    """A function `take(indices)` that makes a whole batch of a map-style dataset at once.

    For a flat int64 array, it gives `default_collate([dataset[i] for i in indices.tolist()])`, bit
    for bit and in fresh memory. Analysis runs none of the dataset's code. Once the method is
    proved pure, `take` runs it for the first batch, to compare: for two, if that is one sample.

    `take` sees edits to the dataset, and may be called from several threads. If it raises, make
    that batch sample by sample; if it raises `Declined`, do so for the rest of the epoch.

    Raises:
        Declined: With the reason, the file and the line.
    """
    return Vectorized(dataset).take


@dataclass
class Analysed:
    """What one analysis has found, which stands for as long as `holds()`.

    Attributes:
        program: Or why there is none.
        backoff: For a refusal whose guards keep failing, as on a counter.
    """

    program: Run | str
    holds: Callable[[], bool]
    notes: list[Note] = field(default_factory=list)
    checks: Checks = field(default_factory=Checks)
    backoff: Backoff = field(default_factory=Backoff)


class Vectorized(Source):
    """One epoch's source, whose `take` `vectorize` describes.

    Args:
        kept: Where the dataset's latest analysis is kept from one epoch to the next, by its id.
    """

    def __init__(self, dataset: Any, kept: dict[int, Analysed] | None = None) -> None:
        self._dataset, self._kept = dataset, {} if kept is None else kept
        self._analyses = self._batches = self._redone = 0
        self._frozen = False
        earlier = self._kept.get(id(dataset))
        if earlier and (earlier.holds() or not earlier.backoff.is_over()):
            earlier.checks.begin_epoch()
            self._use(earlier)
            return
        analysed = self._analyse()
        if earlier and earlier.program == analysed.program:
            analysed.backoff = earlier.backoff
            analysed.backoff.fail()
        self._use(analysed)

    def _use(self, analysed: Analysed) -> None:
        self._analysed = self._kept[id(self._dataset)] = analysed
        if isinstance(analysed.program, str):
            raise Declined(analysed.program)

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def summaries(self) -> list[str]:
        return [note.text for note in self._analysed.notes if note.heavy]

    def _work(self) -> Work:
        return Work.USER if self.summaries else Work.GATHER

    def _layout(self, path: Path) -> Holds:
        return Holds.COLUMNS

    def _freeze(self) -> None:
        self._frozen = True

    def take(self, indices: Indices) -> Any:
        if indices.dtype != INT64:  # the real method would calculate in their dtype
            raise self._declined(f"the indices are {indices.dtype}, not int64")
        self._batches += 1
        try:
            run, checks = self._analysed.program, self._analysed.checks
            is_trusted = not checks.is_due and len(indices)
            batch = run(indices, self._frozen) if is_trusted else None  # type: ignore[operator]
            return self._take_and_compare(indices) if batch is None else batch
        except Declined:
            raise
        except Exception as error:
            self._redone += 1
            if is_too_often(self._redone, self._batches):
                raise self._declined(f"too many batches are irregular: {error}") from None
            raise

    def _take_and_compare(self, indices: Indices) -> Any:
        if not len(indices):
            raise IndexError("a batch has no samples")
        while (
            isinstance(run := self._analysed.program, str) or (batch := run(indices, False)) is None
        ):
            if self._analyses >= MAX_ANALYSES:
                raise self._declined("the dataset keeps changing during the epoch")
            self._use(self._analyse())
        ours = batch
        if len(indices) > FEW_SAMPLES and any(note.costly for note in self._analysed.notes):
            ours = run(indices := indices[:FEW_SAMPLES], False)
        if not identical(ours, default_collate([self._dataset[i] for i in indices.tolist()])):
            raise self._declined("the first batch differs from the one made sample by sample")
        self._analysed.checks.passed(len(indices))
        return batch

    def _analyse(self) -> Analysed:
        self._analyses += 1
        program = Program()
        program.may_draw = False
        try:
            outside.guard_modes(program)
            getitem = outside.method(program, self._dataset, "__getitem__")
            run = program.finish(Collation(program).of(Analysis(program).call(getitem, INDEX)))
        except Exception as error:
            return Analysed(explained(error, self._dataset), program.checker())
        return Analysed(run, program.checker(), program.notes)

    def _declined(self, reason: str) -> Declined:
        self._kept.pop(id(self._dataset), None)  # the next epoch may have other data to go by
        return Declined(explained(reason, self._dataset))
