"""Reading cells of text as numbers, booleans and times, only where nothing is lost by it."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.sources.exact import EXACT_IN_FLOAT

NO_VALUE = {"", "-", "?", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "inf", "-inf"}
"""In lower case, words that say nothing about the type of their column."""
MISFIT = (ValueError, NotImplementedError, OverflowError, RecursionError, pa.ArrowTypeError)
LONGEST = 1 << 20
"""A cell of so many bytes is text. Each try at it would take a second, and copies."""

_FIRST_CELLS = 16
_SPACES = "\xa0\u202f\u2009"


class Kind(NamedTuple):
    """One way to read a column. `parse` raises ValueError unless every cell fits."""

    name: str
    parse: Callable[[Any], Any]
    decimal: str | None = None

    def read(self, cells: Any) -> Any:
        """The values of `cells`, in which an empty one is missing. Raises as `parse` does."""
        _require(cells.nbytes < LONGEST or np.diff(_offsets(cells)).max() < LONGEST)
        if len(cells) > _FIRST_CELLS:
            self.read(cells[:_FIRST_CELLS])  # a cast that fails for every cell is slow
        try:
            return self.parse(cells := without_empty(cells))
        except ValueError:
            _require(not (tidied := tidy(cells)).equals(cells))
            return self.parse(tidied)


def without_empty(cells: Any) -> Any:
    empty = np.diff(_offsets(cells)) == 0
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
    _require(pc.all(matches(cells, number), min_count=0).as_py())
    cells = pc.replace_substring_regex(cells, f"[{group}{_SPACES}]", "")
    return pc.replace_substring(cells, decimal, ".")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _offsets(cells: Any) -> Any:
    dtype = np.int64 if cells.type == pa.large_string() else np.int32
    if not len(cells):
        return np.zeros(1, dtype)
    return np.frombuffer(cells.buffers()[1], dtype, cells.offset + len(cells) + 1)[cells.offset :]


def _refuse_codes(cells: Any) -> None:
    """Raise for 007, 0x1F and +4930123456: as numbers, they would lose something."""
    if cells.null_count == len(cells):
        return
    offsets, codes = _offsets(cells).astype(np.intp), np.frombuffer(cells.buffers()[2], np.uint8)
    first = codes.take(offsets[:-1], mode="clip")
    if (first == ord("+")).any():
        _require(not pc.any(matches(cells, r"^\+(\d+$|0\d)")).as_py())
    starts = offsets[:-1] + (first == ord("-"))
    second = codes.take(starts + 1, mode="clip")
    suspect = (codes.take(starts, mode="clip") == ord("0")) & (starts + 1 < offsets[1:])
    suspect &= (second != ord(".")) & (second | 0x20 != ord("e"))
    _require(not (suspect.any() and (suspect & cells.is_valid().to_numpy(False)).any()))


def _nothing(cells: Any) -> Any:
    _require(cells.null_count == len(cells))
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
        _require(not pc.any(matches(cells.filter(huge), r"^[-+]?\d+$")).as_py())
        _require(not pc.any(matches(cells.filter(np.isinf(sizes)), r"\d")).as_py())
    return values


def _grouped(parse: Callable[[Any], Any], decimal: str, cells: Any) -> Any:
    return parse(with_decimal_point(cells, decimal))


def _booleans(cells: Any) -> Any:
    lower = pc.ascii_lower(cells)
    values = pc.equal(lower, "true")
    _require(pc.all(pc.or_(values, pc.equal(lower, "false")), min_count=0).as_py())
    return values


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
