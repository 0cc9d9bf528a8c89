"""What travels with a batch from where it is made to where it is delivered."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchline.blocks import Transfers
from batchline.diagnostics.hazards import Concern
from batchline.diagnostics.meter import Making
from batchline.diagnostics.outline import Outline
from batchline.errors import Skipped
from batchline.signature import Stamp
from batchline.steps import Task


class Reading(NamedTuple):
    """The rows of a stream that were read for one step, and the digest of those before them."""

    start: int
    stop: int
    digest_before: str | None


@dataclass(slots=True)
class Result:
    """A batch with something to report. Most travel bare.

    Attributes:
        task: What the batch really holds, if not what was asked for.
        ended: There is no batch: this worker's stream is over.
        outline: How batches are made from now on, if that has changed.
        files: Those that were read for it, if it was made before its epoch began.
        making: Where its time went, if it is one of those that are timed.
        transfers: What its worker process has fetched since its last batch.
    """

    batch: Any = None
    task: Task | None = None
    skipped: list[Skipped] = field(default_factory=list)
    concerns: list[Concern] = field(default_factory=list)
    ended: bool = False
    outline: Outline | None = None
    reading: Reading | None = None
    files: dict[str | bytes, Stamp] = field(default_factory=dict)
    making: Making | None = None
    transfers: Transfers | None = None


def result_of(fetched: Any) -> Result:
    return fetched if type(fetched) is Result else Result(fetched)
