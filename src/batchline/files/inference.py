"""Choosing a type for each column of delimited text, from all of its cells."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow.compute as pc

from batchline.files.base import excerpt
from batchline.files.cells import (
    COMMA,
    EMPTY,
    FLOAT,
    GROUPED,
    INTEGER,
    KINDS,
    Kind,
    first_misfit,
    matches,
    tidy,
)

NUMBERS = (INTEGER, FLOAT, GROUPED, COMMA)
GLANCE = 500
"""So many cells usually answer a question that would be slow to put to all of them."""

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_DECORATED = r"^[($€£]?-?\d[\d.,]* ?([)%$€£-]|[kcm]?[gm])$|^[$€£]\d[\d.,]*$|^[\x{FF0D}-\x{FF19}]+$"
_DATE = (
    r"^(\d\d?[./-]\d\d?[./-]\d{4}|\d{4}[./]\d\d?[./]\d\d?|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4})"
    r"( [\d:]+)?$"
)
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}([.,]\d{3})+$"
# Outside semicolon files, 3,14 may as well be a list of two labels. These may not.
_SURE_COMMA = r"^-\d+,|,0\d|,\d{4}|\D\d{3},"


class Attempt(NamedTuple):
    kind: Kind | None
    values: Any


class Guess:
    """The first kind that fits all the cells that a column has shown. None stands for text."""

    def __init__(self, name: str, decimal: str | None) -> None:
        self.name, self.warning = name, ""
        self._kinds = [kind for kind in KINDS if decimal is None or kind.decimal in (None, decimal)]
        self._has_digits = False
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
            if (values := kind.read(cells)) is not None:
                return Attempt(kind, cells if kind is EMPTY else values)
        return Attempt(None, cells)

    def read(self, cells: Any, attempt: Attempt, where: Callable[[int], str]) -> Any:
        """The values of `cells`, after giving up each kind that they do not fit."""
        before = self.kind
        if attempt.kind and attempt.kind not in self._kinds:  # given up since the attempt
            attempt = self.attempt(cells)
        kind = attempt.kind
        if kind is not before:
            self._kinds = self._kinds[self._kinds.index(kind) :] if kind else []
            self.proven, self.doubt = False, ""
        if kind is None and before is not None:
            self._explain_text(cells, where, before)
        for part in (cells[:GLANCE], cells) if kind in NUMBERS else ():
            self._has_digits = self._has_digits or bool(pc.any(matches(part, r"\d")).as_py())
            if kind is not INTEGER and not self.proven:
                self._weigh_marks(part, where)
        return attempt.values

    def settle(self) -> None:
        if self.kind is FLOAT and not self._has_digits:  # only words, such as nan and Infinity
            self._kinds = []

    def rule_out(self, decimal: str) -> None:
        self._kinds = [kind for kind in self._kinds if kind.decimal != decimal]
        self.doubt = ""

    def _weigh_marks(self, cells: Any, where: Callable[[int], str]) -> None:
        cells = pc.utf8_trim_whitespace(cells)
        marked = matches(cells, "[.,]")
        sure = pc.and_not(marked, matches(cells, _THOUSANDS))
        if self.kind is COMMA and not self.semicolons:
            sure = pc.and_(sure, matches(cells, _SURE_COMMA))
        self.proven = bool(pc.any(sure).as_py())
        if not self.doubt and not self.proven and (row := pc.index(marked, True).as_py()) >= 0:
            self.doubt = f"{where(row)}: {excerpt(cells[row].as_py())}"

    def _explain_text(self, cells: Any, where: Callable[[int], str], before: Kind) -> None:
        """Have the user warned if this column looks as if it were meant to be numbers or dates."""
        first, name = tidy(cells[:GLANCE]), excerpt(self.name)
        if _mostly(first, _DATE):
            row = pc.index(matches(first, _DATE), True).as_py()
            self.warning = (
                f"{where(row)}: column {name} is read as text, because the date "
                f"{excerpt(first[row].as_py())} is not in ISO form. Give its format in types=, "
                f"such as '%d/%m/%Y', or pass types={{{name}: str}} to confirm."
            )
        numeric = before in NUMBERS and self._has_digits
        if not numeric and not _mostly(first, f"{_NUMBER}|{_DECORATED}"):
            return
        numbers = matches(tidy(cells), _NUMBER)
        row = pc.index(numbers, False).as_py()
        if row < 0 and numeric:  # a code such as 007 is no surprise, unless it comes late
            row = first_misfit(cells, lambda part: before.read(part) is not None)
        if row >= 0:
            header = " If this line is a header, pass skip_rows=." * (row == 0 and not numeric)
            self.warning = (
                f"{where(row)}: column {name} is read as text, because "
                f"{excerpt(cells[row].as_py())} is not a plain number. List it in missing= if it "
                f"stands for no value, or pass types={{{name}: str}} to confirm.{header}"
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
