"""Reading a column of text as numbers, booleans or times, only where nothing is lost by it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.files.base import excerpt
from batchline.sources.exact import EXACT_IN_FLOAT

NO_VALUE = {"", "-", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "inf", "-inf"}
"""In lower case, words that say nothing about the type of their column."""
MISFIT = (
    ValueError,
    NotImplementedError,
    OverflowError,
    SyntaxError,
    RecursionError,
    pa.ArrowTypeError,
)
LONGEST = 1 << 20
"""A cell of so many bytes is text. Each try at it would take a second, and copies."""
GLANCE = 500
"""So many cells usually answer a question that would be slow to put to all of them."""

_FIRST_CELLS = 16
_SPACES = "\xa0\u202f\u2009"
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


class Kind(NamedTuple):
    """One way to read a column. `parse` raises ValueError unless every cell fits."""

    name: str
    parse: Callable[[Any], Any]
    decimal: str | None = None

    def read(self, cells: Any) -> Any:
        """The values of `cells`, in which an empty one is missing. Raises as `parse` does."""
        require(cells.nbytes < LONGEST or (pc.max(pc.binary_length(cells)).as_py() or 0) < LONGEST)
        if len(cells) > _FIRST_CELLS:
            self.read(cells[:_FIRST_CELLS])  # a cast that fails for every cell is slow
        try:
            return self.parse(cells := without_empty(cells))
        except ValueError:
            require(not (tidied := tidy(cells)).equals(cells))
            return self.parse(tidied)


def without_empty(cells: Any) -> Any:
    empty = pc.binary_length(cells).to_numpy(zero_copy_only=False) == 0
    return pc.if_else(empty, pa.scalar(None, cells.type), cells) if empty.any() else cells


def tidy(cells: Any) -> Any:
    """`cells` without spaces around them, typographic minus signs, or a small number's plus."""
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")
    return without_empty(pc.replace_substring_regex(cells, r"^\+(\d{1,6})$", r"\1"))


def first_misfit(cells: Any, parse: Callable[[Any], Any]) -> int:
    """The first row of `cells` that `parse` raises for, given that there is one."""
    low, high = 0, len(cells)
    while high - low > 1:
        try:
            parse(cells[low : (middle := (low + high) // 2)])
            low = middle
        except MISFIT:
            high = middle
    return low


def matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def with_decimal_point(cells: Any, decimal: str) -> Any:
    """Numbers like 1,234.5 or 1.234,5 as 1234.5. Raises if their groups are not of three."""
    mark, group = (r"\.", ",") if decimal == "." else (",", ".")
    whole = rf"(\d*|[1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+)"
    number = rf"^[-+]?({whole}({mark}\d*)?([eE][-+]?\d+)?|(?i:nan|inf|infinity))$"
    require(pc.all(matches(cells, number), min_count=0).as_py())
    cells = pc.replace_substring_regex(cells, f"[{group}{_SPACES}]", "")
    return pc.replace_substring(cells, decimal, ".")


def require(condition: object) -> None:
    if not condition:
        raise ValueError


def _refuse_codes(cells: Any) -> None:
    """Raise for 007, 0x1F and +4930123456: as numbers, they would lose something."""
    if cells.null_count == len(cells):
        return
    # The pattern takes longer than the numbers do, so it sees only the cells that start like these.
    bounds = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
    byte_at = partial(np.frombuffer(cells.buffers()[2], np.uint8).take, mode="clip")
    starts = bounds[:-1] + (byte_at(bounds[:-1]) == ord("-"))
    zero = (byte_at(starts) == ord("0")) & (byte_at(starts + 1) != ord("."))
    if (suspect := (byte_at(starts) == ord("+")) | (zero & (starts + 1 < bounds[1:]))).any():
        require(not pc.any(matches(cells.filter(suspect), r"^(\+\d+$|[-+]?0[^.eE])")).as_py())


def _nothing(cells: Any) -> Any:
    require(cells.null_count == len(cells))
    return cells


def _integers(cells: Any) -> Any:
    values = cells.cast(pa.int64())
    _refuse_codes(cells)
    return values


def _floats(cells: Any) -> Any:
    values = cells.cast(pa.float64())
    _refuse_codes(cells)
    sizes = np.abs(values.to_numpy(zero_copy_only=False))
    if (huge := sizes >= EXACT_IN_FLOAT).any():
        require(not pc.any(matches(cells.filter(huge), r"^[-+]?\d+$")).as_py())
        require(not pc.any(matches(cells.filter(np.isinf(sizes)), r"\d")).as_py())
    return values


def _grouped(parse: Callable[[Any], Any], decimal: str, cells: Any) -> Any:
    return parse(with_decimal_point(cells, decimal))


def _booleans(cells: Any) -> Any:
    require(pc.all(pc.ascii_is_alpha(cells), min_count=0).as_py())  # Arrow also takes 0 and 1
    return cells.cast(pa.bool_())


EMPTY = Kind("empty", _nothing)
INTEGER = Kind("integer", _integers)
FLOAT = Kind("float", _floats, ".")
COMMA = Kind("float with a decimal comma", partial(_grouped, _floats, ","), ",")
NUMBERS = (
    INTEGER,
    FLOAT,
    Kind("integer with thousands commas", partial(_grouped, _integers, "."), "."),
    Kind("float with thousands commas", partial(_grouped, _floats, "."), "."),
    Kind("integer with thousands points", partial(_grouped, _integers, ","), ","),
    COMMA,
)
BOOLEAN = Kind("boolean", _booleans)
_TIMESTAMPS = (pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns"))
TIMES = [Kind(str(kind), methodcaller("cast", kind)) for kind in (pa.date32(), *_TIMESTAMPS)]
KINDS = (EMPTY, *NUMBERS, BOOLEAN, *TIMES)
"""In the order in which they are tried. A column that fits none is text."""
Attempt: TypeAlias = tuple[Any, Kind | None, Any]  # cells, a kind, and the values that it gives


class Guess:
    """The first kind that fits all the cells that a column has shown. None stands for text.

    A column that the user has `typed` stays text, and only its decimal mark is guessed.
    """

    def __init__(self, name: str, decimal: str | None, typed: bool) -> None:
        self.name, self.typed, self.warning = name, typed, ""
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
                return cells, kind, kind.read(cells)
        return cells, None, cells

    def read(self, attempt: Attempt, where: Callable[[int], str]) -> Any:
        """The values of the cells, after giving up each kind that they do not fit."""
        kinds, (cells, kind, values) = self._kinds, attempt
        if kind and kind not in kinds:  # given up since the attempt
            _, kind, values = self.attempt(cells)
        if kind is not self.kind:
            self._kinds = kinds[kinds.index(kind) :] if kind else []
            self.proven, self.doubt = False, ""
        if kind is None and kinds and not self.typed:
            self._explain_text(cells, where, kinds)
        self._fitted = kind
        for part in (cells[:GLANCE], cells) if kind in NUMBERS else ():
            self._has_digits = self._has_digits or bool(pc.any(matches(part, r"\d")).as_py())
            if kind is not INTEGER and not self.proven:
                self._weigh_marks(part, where)
        if self.typed and kind and kind.decimal and kind is not FLOAT:
            return with_decimal_point(tidy(cells), kind.decimal)
        return cells if self.typed or kind is EMPTY else values

    def rule_out(self, decimal: str | None) -> None:
        self._kinds = [kind for kind in self._kinds if kind.decimal != decimal]
        self._fitted, self.doubt = EMPTY, ""

    def settle(self) -> None:
        if self.kind is FLOAT and not self._has_digits:  # only words, such as nan and Infinity
            self._kinds = []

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
        guess.rule_out(guess.kind.decimal)
