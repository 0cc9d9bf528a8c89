"""Where the fields and rows of delimited text begin and end, and whether quotes have a say."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from batchline.files.base import ALIGNED, MAX_COLUMNS, excerpt
from batchline.files.text import MAX_ROW_BYTES, Block, TextFile, recut

# Before Python 3.11.5, a possessive repeat of a group matches wrongly unless the group is atomic.
_QUOTED = rb'"[^"]*+(?>""[^"]*+)*+"'
_OPEN_QUOTE = rb'"[^"]*+(?>""[^"]*+)*+\Z'
_LINE_END = rb"(?:\r\n|\n|\r)"
UNIT = "\x1f"
"""Stands in for a delimiter of several bytes, which pyarrow does not take."""


class Record(NamedTuple):
    """A row's fields, and its place in a block."""

    fields: list[str]
    start: int
    end: int
    filled: int
    """How many fields are not blank."""


class Dialect:
    """A way to cut text into fields.

    Args:
        delimiter: What stands between fields.
        quoted: Whether a field that starts with a quote runs to the closing quote.
        spaced: Whether spaces after a delimiter belong to it.
    """

    def __init__(self, delimiter: str, quoted: bool, spaced: bool = False) -> None:
        self.delimiter, self.quoted, self.spaced = delimiter, quoted, spaced
        mark = re.escape(delimiter.encode())
        plain = rb"[^%b\r\n]*+" % mark
        field = rb'(?:%b|(?!")%b)' % (_QUOTED, plain) if quoted else plain
        gap = mark + (b" *+" if spaced else b"")
        self._field = re.compile(rb"(%b)(?:(%b)|%b)" % (field, gap, _LINE_END))
        self._rows = re.compile(rb"(?>%b(?>%b%b)*+%b)*+" % (field, gap, field, _LINE_END))
        self._unfinished = re.compile(rb"(?>%b%b)*+%b" % (field, gap, _OPEN_QUOTE))
        self._spaces = re.compile(rb"(%b(?:%b|%b)) *+" % (field, mark, _LINE_END))

    def records(self, block: Block) -> Iterator[Record]:
        """Rows up to one that is malformed. Too slow for more than a look."""
        start = end = 0
        fields: list[str] = []
        while match := self._field.match(block.data, end):
            field, end = match[1].decode(), match.end()
            if self.quoted and field.startswith('"'):
                field = field[1:-1].replace('""', '"')
            fields.append(field)
            if len(fields) > MAX_COLUMNS:
                raise ValueError(f"{block.where(start)}: over the limit of {MAX_COLUMNS:,} columns")
            if not match[2]:
                yield Record(fields, start, end, sum(map(bool, map(str.strip, fields))))
                start, fields = end, []

    def without_spaces(self, data: bytes) -> bytes:
        return b"".join(self._spaces.findall(data)) if self.spaced else data

    def whole_rows(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """`blocks`, cut again so that none ends within quotes. Raises where quotes are broken."""
        rest = yield from recut(blocks, self._end_of_rows, may_end=self._unfinished.match)
        if rest.data:
            line = excerpt(rest.data[:200].splitlines()[0].decode(errors="replace"))
            raise ValueError(
                f"{rest.where()}: a quote in {line} does not close at the end of its field. The "
                "file may be cut short. If its quotes are plain text, pass quoted=False."
            )

    def _end_of_rows(self, data: bytes) -> int:
        if not self.quoted or b'"' not in data:
            return len(data)
        quotes, stray = _find_quotes(data, self.delimiter)
        if stray is None:
            return _end_outside_quotes(data, quotes)
        return self._rows.match(data).end()  # type: ignore[union-attr]


def respell(block: Block, delimiter: str, quoted: bool) -> Block:
    """`block` with `UNIT` between its fields, and without the quotes that enclose one."""
    mark, most = None if delimiter == ALIGNED else delimiter.encode(), MAX_COLUMNS
    gap = re.escape(mark) if mark else rb"\s+"
    field = re.compile(rb"(?:(%b)|(.*?))%b" % (_QUOTED, gap))

    def split(line: bytes) -> list[bytes]:
        if not quoted or b'"' not in line:
            return line.split(mark, most)
        found = islice(field.finditer(line + mark if mark else line.strip() + b" "), most + 1)
        return [match[1][1:-1].replace(b'""', b'"') if match[1] else match[2] for match in found]

    unit = UNIT.encode()
    lines = block.data.replace(b"\r\n", b"\n").split(b"\n")
    return block._replace(data=b"\n".join([unit.join(split(line)) for line in lines]))


def is_quoted(file: TextFile, delimiter: str) -> bool:
    """Whether quotes enclose fields. Between tabs or spaces, they are often just text."""
    if delimiter == " ":
        return not any(re.search(rb'(?m)^" [^"\n]*$', block.data) for block in file.blocks())
    if delimiter != "\t":
        return True
    # A program that quotes leaves no stray quote anywhere, and quotes only for a reason.
    reason = doubt = None  # the lines of a field that had a reason, and of one that shows none
    rest = Block(b"", 1, file.path)
    for block in file.blocks():
        block = Block(rest.data + block.data, rest.line if rest.data else block.line, file.path)
        if b'"' not in block.data:
            continue
        quotes, stray = _find_quotes(block.data, "\t")
        end = _end_outside_quotes(block.data[:stray], quotes)
        for match in () if reason else re.compile(_QUOTED).finditer(block.data, 0, end):
            inner = match[0][1:-1]
            if _encloses_rows(match):
                if inner[0] in b"\t\r\n" and inner[-1] in b"\t\n":  # each quote is a word
                    return False
            elif re.search(rb'["\t\n]', inner) or (
                block.line == 1 and match.start() < block.data.find(b"\n")
            ):
                reason = block.line_at(match.start())
                break
            if doubt is None and (b"\n" in inner or not re.search(rb"[,;]|^$", inner)):
                doubt = block.line_at(match.start())
        rest = block.after(end)
        if stray is not None or (not reason and len(rest.data) > MAX_ROW_BYTES):
            if not reason:
                return False
            raise ValueError(
                f"{file.path}: line {reason} is quoted as spreadsheets do it, but line "
                f"{block.line_at(stray or 0)} has a stray quote. Pass quoted=True or quoted=False."
            )
        rest.check_size()
    if reason or rest.data:
        return bool(reason)
    if doubt:
        raise ValueError(
            f"{file.path}, line {doubt}: the quotes here may be part of the text. Pass "
            "quoted=False to keep them, or quoted=True if they only enclose fields."
        )
    return True


def _encloses_rows(match: re.Match[bytes]) -> bool:
    """Whether the lines between two quotes are whole rows, apart from blank ones and comments."""
    if b"\n" not in match[0] or b"\t" not in match[0]:
        return False
    data = match.string
    lines = data[data.rfind(b"\n", 0, match.start()) + 1 : data.find(b"\n", match.end())]
    return len({line.count(b"\t") for line in re.findall(rb"(?m)^(?!# ).*\S.*", lines)}) == 1


def _find_quotes(data: bytes, delimiter: str) -> tuple[np.ndarray, int | None]:
    """The offsets of all quotes, and of the first that neither bounds a field nor is doubled."""
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    beside = quotes + 1
    beside[::2] -= 2  # before the first byte comes the last, which is a line end
    neighbours = codes.take(beside, mode="wrap").tobytes()
    if stray := neighbours.translate(None, f'{delimiter}"\r\n'.encode()):
        return quotes, int(quotes[neighbours.index(stray[0])])
    return quotes, None


def _end_outside_quotes(data: bytes, quotes: np.ndarray) -> int:
    end = data.rfind(b"\n") + 1
    while (before := int(quotes.searchsorted(end))) % 2:
        end = data.rfind(b"\n", 0, quotes[before - 1]) + 1
    return end
