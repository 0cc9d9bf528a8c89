"""Choosing a type for each column of delimited text, from all of its cells."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from batchline.files.base import excerpt
from batchline.files.cells import (
    BOOLEAN,
    COMMA,
    EMPTY,
    FLOAT,
    INTEGER,
    KINDS,
    NO_VALUE,
    NUMBERS,
    TIMES,
    Kind,
    first_misfit,
    matches,
    tidy,
)

GLANCE = 500
"""So many cells usually answer a question that would be slow to put to all of them."""

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_DECORATED = r"^[($€£]?-?\d[\d.,]* ?([)%$€£-]|[kcm]?[gm])$|^[$€£]\d[\d.,]*$|^[\x{FF0D}-\x{FF19}]+$"
_DATE = (
    r"^(\d\d?[./-]\d\d?[./-]\d{4}|\d\d?/\d\d?/\d\d|\d{4}[./]\d\d?[./]\d\d?"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4})( [\d:]+( ?[AP]M)?)?$"
)
_ISO_DATE = r"^\d{4}-\d\d?-\d\d?([T ]\d\d?:[\d:.]+ ?(Z|UTC|[-+][\d:]+)?)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}([.,]\d{3})+$"
# Outside semicolon files, 3,14 may as well be a list of two labels. These may not.
_SURE_COMMA = r"^-\d+,|,0\d|,\d{7}|\D\d{3},"

Attempt: TypeAlias = tuple[Kind | None, Any]  # a kind, and the values that it gives


class Guess:
    """The first kind that fits all the cells that a column has shown. None stands for text."""

    def __init__(self, name: str, decimal: str | None) -> None:
        self.name, self.warning = name, ""
        self._kinds = [kind for kind in KINDS if decimal is None or kind.decimal in (None, decimal)]
        self._has_digits = False
        self._fitted: Kind | None = EMPTY  # the kind of the cells so far
        self.proven = False
        """Whether some cell leaves no doubt about the decimal mark."""
        self.doubt = ""
        """Names a cell that the other decimal mark would read differently."""
        self.semicolons = False

    @property
    def kind(self) -> Kind | None:
        return self._kinds[0] if self._kinds else None

    def attempt(self, cells: Any) -> Attempt:
        """The first of the remaining kinds that fits `cells`. Changes nothing."""
        for kind in self._kinds:
            with suppress(ValueError):
                values = kind.read(cells)
                return kind, cells if kind is EMPTY else values
        return None, cells

    def read(self, cells: Any, attempt: Attempt, where: Callable[[int], str]) -> Any:
        """The values of `cells`, after giving up each kind that they do not fit."""
        kinds, (kind, values) = self._kinds, attempt
        if kind and kind not in kinds:  # given up since the attempt
            kind, values = self.attempt(cells)
        if kind is not self.kind:
            self._kinds = kinds[kinds.index(kind) :] if kind else []
            self.proven, self.doubt = False, ""
        if kind is None and kinds:
            self._explain_text(cells, where, kinds)
        self._fitted = kind
        for part in (cells[:GLANCE], cells) if kind in NUMBERS else ():
            self._has_digits = self._has_digits or bool(pc.any(matches(part, r"\d")).as_py())
            if kind is not INTEGER and not self.proven:
                self._weigh_marks(part, where)
        return values

    def settle(self) -> None:
        if self.kind is FLOAT and not self._has_digits:  # only words, such as nan and Infinity
            self._kinds = []

    def rule_out(self, decimal: str) -> None:
        self._kinds = [kind for kind in self._kinds if kind.decimal != decimal]
        self._fitted, self.doubt = EMPTY, ""

    def _weigh_marks(self, cells: Any, where: Callable[[int], str]) -> None:
        cells = pc.utf8_trim_whitespace(cells)
        marked = matches(cells, "[.,]")
        sure = pc.and_not(marked, matches(cells, _THOUSANDS))
        if self.kind is COMMA and not self.semicolons:
            sure = pc.and_(sure, matches(cells, _SURE_COMMA))
        self.proven = bool(pc.any(sure).as_py())
        if not self.doubt and not self.proven and (row := pc.index(marked, True).as_py()) >= 0:
            self.doubt = f"{where(row)}: {excerpt(cells[row].as_py())}"

    def _explain_text(self, cells: Any, where: Callable[[int], str], tried: list[Kind]) -> None:
        """Have the user warned if this column looks as if it were meant to be something else."""

        def misfit(family: Sequence[Kind]) -> int:
            rows = (first_misfit(cells, kind.read) for kind in tried if kind in family)
            return max(rows, default=0)

        name, before = excerpt(self.name), self._fitted
        cells = pc.utf8_slice_codeunits(cells, 0, 1000)
        blank = pc.is_in(pc.ascii_lower(pc.ascii_trim_whitespace(cells)), pa.array(NO_VALUE))
        telling = tidy(cells.filter(pc.invert(blank))[:GLANCE])
        what, advice = "fit its numbers", "List it in missing= if it stands for no value"
        if before in NUMBERS and self._has_digits:
            row = misfit(NUMBERS)
        elif before in TIMES or _mostly(telling, _ISO_DATE):
            row, what = misfit(TIMES), "fit its dates"
        elif before is BOOLEAN or _mostly(telling, "(?i)^(true|false)$"):
            row, what = misfit([BOOLEAN]), "fit its booleans"
        elif _mostly(telling, _DATE):
            row, what = pc.index(matches(tidy(cells), _DATE), True).as_py(), "follow the ISO form"
            advice = "Give its format in types=, such as '%d/%m/%Y'"
        elif not _mostly(telling, f"{_NUMBER}|{_DECORATED}"):
            return
        elif (row := pc.index(matches(tidy(cells), _NUMBER), False).as_py()) < 0:
            if not all(pc.any(pc.match_substring(cells, mark)).as_py() for mark in ".,"):
                return  # a code such as 007 is no surprise, unless it comes late
            row = misfit(NUMBERS)
        header = " If this line is a header, pass skip_rows=." * (row == 0 and before is EMPTY)
        self.warning = (
            f"{where(row)}: column {name} is read as text, because {excerpt(cells[row].as_py())} "
            f"does not {what}. {advice}, or pass types={{{name}: str}} to confirm.{header}"
        )


def _mostly(cells: Any, pattern: str) -> bool:
    return bool((pc.mean(matches(cells, pattern)).as_py() or 0) > 0.5)


def settle_decimal_mark(guesses: Mapping[str, Guess]) -> None:
    """Read numbers like 1,234 and 1.234 as the other columns suggest, or raise."""
    marks = {guess.kind.decimal for guess in guesses.values() if guess.kind and guess.proven}
    for guess in guesses.values():
        if guess.kind is None or guess.proven or not guess.doubt or marks == {guess.kind.decimal}:
            continue
        if guess.kind is FLOAT and not guess.semicolons and "," not in marks:
            continue
        if len(marks) != 1:
            raise ValueError(
                f"{guess.doubt} in column {excerpt(guess.name)} can be read in more than one way. "
                "Name the decimal mark with decimal='.' or decimal=',', or keep the text with "
                f"types={{{excerpt(guess.name)}: str}}."
            )
        guess.rule_out(guess.kind.decimal or "")
