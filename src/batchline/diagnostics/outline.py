"""A batch program as the report tells of it."""

import re
from typing import NamedTuple

_RANDOM = re.compile(r"rand|shuffle|choice|uniform|normal|bernoulli|augment|noise", re.IGNORECASE)


class Line(NamedTuple):
    """A line of code that runs as it is written."""

    filename: str
    number: int
    text: str
    reason: str

    @property
    def where(self) -> str:
        return f"{self.filename}, line {self.number}"

    @property
    def hint(self) -> str:
        if _RANDOM.search(f"{self.text} {self.reason}"):
            return "If it draws random numbers, batch_transform= can do that for a whole batch."
        if self.text.startswith("try:"):
            return "Steps that are moved out of this block may be batched."
        return "If it gives the same in every epoch, do it once, before training."


class Outline(NamedTuple):
    """What runs how often.

    Attributes:
        reason: Why samples are read one at a time, if they are.
        batched: What the program does for the whole batch.
        each_sample, each_batch: The lines of the dataset and of the `collate_fn` that it leaves.
    """

    reason: str | None
    batched: tuple[str, ...] = ()
    each_sample: tuple[Line, ...] = ()
    each_batch: tuple[Line, ...] = ()

    @property
    def path(self) -> str:
        if not self.batched:
            return "one sample at a time"
        return "one batch program" + (", with steps for each sample" if self.reason else "")

    def __str__(self) -> str:
        rows = [("batched", text) for text in self.batched]
        for kind, lines in (("each sample", self.each_sample), ("each batch", self.each_batch)):
            for line in lines:
                rows += [(kind, f"{line.where}: {line.text}")]
                rows += [("", f"because {line.reason}")] if line.reason else []
                rows += [("", line.hint)] if lines is self.each_sample else []
        return "\n".join(f"{kind:<13}{text}" for kind, text in rows)
