"""Finding the delimiter, the title and the header at the top of delimited text."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, takewhile
from typing import NamedTuple

from batchline.files.base import ALIGNED, MAX_COLUMNS, Options, excerpt
from batchline.files.cells import NO_VALUE
from batchline.files.dialect import UNIT, Dialect, Record, is_quoted, respell
from batchline.files.text import Block, TextFile

SAMPLE_ROWS = 100
SAMPLE_BYTES = 1 << 16
_VALUE = re.compile(r"[-+]?[.,]?\d[\d.,:/ TZ+-]*([eE][-+]?\d+)?|(?i:true|false)")
_NUMBER = re.compile(rb"[-+]?\.?\d[\d.]*([eE][-+]?\d+)?")
_FILE_NAME = re.compile(r".*\w(\.[A-Za-z][A-Za-z0-9]{1,3})")
_SEPARATOR_LINE = re.compile(rb'"?sep=([^"\r\n])"?[,;\t]*\r?\n')


class Layout(NamedTuple):
    dialect: Dialect
    names: list[str]
    unnamed: set[str]
    """The names that stand in for empty cells of the header."""
    header_line: int | None
    delimiter: str
    """As the file spells it."""


def find_layout(file: TextFile, options: Options) -> tuple[Layout, Iterator[Block]]:
    """A file's layout, and the blocks of its rows."""
    blocks, delimiter = file.blocks(), options.delimiter
    top, tabs = _top(blocks, options.skip_rows or 0), file.file.detected["format"] == "tsv"
    if match := _SEPARATOR_LINE.match(top.data):
        top, delimiter = top.after(match.end()), delimiter or match[1].decode()
    if top.data.startswith(b"```"):
        raise ValueError(f"{top.where()}: remove this Markdown code fence")
    if top.data[:100].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ValueError(f"{file.path} is a web page. Did its download ask you to sign in?")
    delimiter = delimiter or _find_delimiter(top, tabs, len(options.names or ()) == 1)
    if len(delimiter.encode()) > 1:
        blocks = (respell(b, delimiter, options.quoted is not False) for b in chain([top], blocks))
        top, dialect = next(blocks), Dialect(UNIT, quoted=False)
    else:
        quoted = is_quoted(file, delimiter) if options.quoted is None else options.quoted
        dialect = Dialect(delimiter, quoted, _is_spaced(top.data, delimiter))
    names, line, start = _find_header(top, dialect, options)
    unnamed = {f"column_{number}" for number, name in enumerate(names, 1) if not name}
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{file.path}, line {line}: {count} columns are named {excerpt(name)}. Rename them "
            "with names= and header=True, or pass skip_rows= if the header is further down."
        )
    rows = dialect.whole_rows(chain([top.after(start)], blocks))
    file.file.detected |= {"delimiter": delimiter, "quoted": dialect.quoted, "header_line": line}
    return Layout(dialect, names, unnamed, line, delimiter), rows


def _top(blocks: Iterator[Block], skipped: int) -> Block:
    """Enough of a file to judge its layout by, from below the `skipped` lines."""
    data = b""
    for block in blocks:
        data += block.data.split(b"\n", max(skipped + 1 - block.line, 0))[-1]
        if len(data) >= SAMPLE_BYTES:
            break
    return Block(data, skipped + 1, block.path)


def _find_header(
    top: Block, dialect: Dialect, options: Options
) -> tuple[list[str], int | None, int]:
    """The names of the columns, their line if they have one, and where in `top` the rows begin."""
    records = _sample(dialect, top)
    rows = [record for record in records if record.filled]
    if options.names is not None and not options.header:
        first = [cell.casefold() for cell in _stripped(rows[0])] if rows else None
        if options.header is False or first != [name.casefold() for name in options.names]:
            return [*options.names], None, 0
    if not rows:
        list(dialect.whole_rows([top]))  # raises, if broken quotes are the cause
        raise ValueError(f"{top.path} has no header and no rows")

    header = rows[0] if options.skip_rows is not None else _below_title(top, records)
    line, names = top.line_at(header.start), [*(options.names or _stripped(header))]
    below = rows[rows.index(header) + 1 :]
    if options.names is None and options.header is None and _is_data(header, below):
        raise ValueError(
            f"{top.path}, line {line}: {excerpt(names)} looks like data, not like a header. Name "
            "the columns with names=, or pass header=True if these are their names."
        )
    return names, line, header.end


def _sample(dialect: Dialect, top: Block) -> list[Record]:
    records = islice(dialect.records(top), SAMPLE_ROWS)
    return [*islice(records, 10), *takewhile(lambda row: row.start <= SAMPLE_BYTES, records)]


def _find_delimiter(top: Block, tabs: bool, one_column: bool) -> str:
    """The delimiter under which the first rows, and above all the very first, agree in width."""

    def agreement(delimiter: str) -> float:
        best = 0.0
        for quoted in (True, False) if delimiter == "\t" else (True,):
            dialect = Dialect(delimiter, quoted, _is_spaced(sample, delimiter))
            widths = [len(row.fields) for row in _sample(dialect, start) if row.filled]
            if split := [width for width in widths if width > 1]:
                share = max(Counter(split).values()) / len(widths)
                best = max(best, share + (widths[0] > 1) if share >= 0.4 or widths[0] > 1 else 0)
        return best

    # In so few bytes, not even a wrong delimiter gives too many columns.
    sample = top.data[: MAX_COLUMNS - 1].decode(errors="ignore").encode()
    start = top._replace(data=sample + b"\n")
    if tabs and b"\t" in sample:
        return "\t"
    # A tie goes to the earlier: commas also turn up in text and numbers, and tabs hardly ever do.
    scores = {mark: agreement(mark) if mark.encode() in sample else 0 for mark in "\t;,|"}
    best = max(scores, key=scores.__getitem__)
    if tabs and scores[best] < 2:
        return "\t"
    lines = [line for line in sample.splitlines()[:SAMPLE_ROWS] if line.strip()]
    if scores[best] < 2 and lines and not one_column:
        lines = lines[:-1] if len(sample) < len(top.data) and lines[1:] else lines  # it is cut off
        if len({line.count(b"::") for line in lines}) == 1 and b"::" in lines[0]:
            return "::"
        rows = [re.sub(rb'"[^"]*"', b'"', line).split() for line in lines]
        numbers = [bool(_NUMBER.fullmatch(cell)) for row in rows[1:] or rows for cell in row]
        if len({*map(len, rows)}) == 1 and len(rows[0]) > 1 and 2 * sum(numbers) > len(numbers):
            return ALIGNED
    return best if scores[best] else ","


def _is_spaced(data: bytes, delimiter: str) -> bool:
    """Whether the first two lines have a space after every delimiter that no quote follows."""
    lines = re.sub(rb'"[^"]*"', b'"', data[:SAMPLE_BYTES]).split(b"\n", 2)[:2]
    mark = delimiter.encode()
    tight = re.search(re.escape(mark) + rb'[^ "]', b"\n".join(lines))
    return mark not in b" \t" and mark + b" " in lines[0] and not tight


def _below_title(top: Block, records: list[Record]) -> Record:
    """The header: the first row as wide as the table, if what stands above it is clearly no row."""
    rows = [record for record in records if record.filled]
    rest = list(dropwhile(lambda row: row.fields[0].startswith("# "), rows))
    if rest and _names_values(rest[0], rest[1:]):
        # numpy.savetxt and others put "# " before the header itself.
        for last in rows[: len(rows) - len(rest)][-1:]:
            spaced = [
                bool(re.search(rb"[,;|] ", top.data[r.start : r.end])) for r in (last, rest[0])
            ]
            remark = spaced == [True, False] or last.filled < max(rest[0].filled, 2)
            if len(last.fields) == len(rest[0].fields) and (
                not remark or _is_like(rest[0], rest[1:])
            ):
                raise _two_headers(top, last, rest[0])
        rows = rest
    widths = Counter(len(row.fields) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    full = [row for row in rows if len(row.fields) == width]
    extent = Counter(map(_extent, full)).most_common(1)[0][0]
    header = next(row for row in full if _extent(row) >= max(extent, min(width, 2)) or extent < 2)
    above, below = rows[: rows.index(header)], rows[rows.index(header) + 1 :]
    if not above or not below or _is_data(header, below):
        return rows[0]
    titles = [row for row in above if not row.fields[0].startswith("#")]
    if any(row.filled >= header.filled for row in titles):
        return rows[0]
    set_apart = not records[records.index(header) - 1].filled
    narrow = all(2 * row.filled <= width for row in titles)
    padded = width > 2 and all(row.filled == 1 and len(row.fields) == width for row in titles)
    if set_apart or padded or not titles or (narrow and _names_values(header, below)):
        if titles and not set_apart and _is_like(header, below):
            raise _two_headers(top, rows[0], header)
        return header
    if narrow and len(rows[0].fields) == width:
        raise _two_headers(top, rows[0], header)
    return rows[0]


def _two_headers(top: Block, *headers: Record) -> ValueError:
    first, second = (top.line_at(header.start) for header in headers)
    return ValueError(
        f"{top.path}: the header may be line {first} or line {second}. Pass "
        f"skip_rows={first - 1} for the first, or skip_rows={second - 1} for the second."
    )


def _is_data(first: Record, below: list[Record]) -> bool:
    return not _names_values(first, below) and _is_like(first, below)


def _is_like(first: Record, below: list[Record]) -> bool:
    """Whether `first` has a number above numbers, a label that recurs, or its column's `_form`."""
    for cell, column in _columns(first, below):
        if _VALUE.fullmatch(cell) and (not column or _are_values(column)):
            return True
        if cell and cell.lower() in NO_VALUE and _are_values(column):
            return True
        if cell in column and len({*column}) <= max(2, len(column) // 2):
            return True
        if (form := _form(cell)) and 2 * [*map(_form, column)].count(form) > len(column) > 0:
            return True
    return False


def _form(cell: str) -> str | None:
    """What file names, sentences or numbered ids share, and the name of their column does not."""
    if match := _FILE_NAME.fullmatch(cell):
        return match[1].lower()
    if cell.endswith(("!", "\u3002")) or (len(cell.split(None, 5)) > 5 and not cell.endswith("?")):
        return "a sentence"
    return re.sub(r"\d+", "0", cell) if re.search(r"\d", cell) else None


def _names_values(first: Record, below: list[Record]) -> bool:
    """Whether `first` has a word above a column of numbers or dates."""
    return any(
        cell.lower() not in NO_VALUE and not _VALUE.fullmatch(cell) and _are_values(column)
        for cell, column in _columns(first, below)
    )


def _columns(first: Record, below: list[Record]) -> list[tuple[str, list[str]]]:
    rows = [_stripped(row) for row in below if len(row.fields) == len(first.fields)]
    return [
        (cell, [row[number] for row in rows if row[number].lower() not in NO_VALUE])
        for number, cell in enumerate(_stripped(first))
    ]


def _are_values(cells: list[str]) -> bool:
    return 2 * sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > len(cells)


def _stripped(record: Record) -> list[str]:
    return [field.strip() for field in record.fields]


def _extent(record: Record) -> int:
    return max(number for number, field in enumerate(record.fields, 1) if field.strip())
