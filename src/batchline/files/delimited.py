"""CSV and TSV. pyarrow cuts blocks into cells of text, and types are chosen afterwards."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, types

from batchline.files.base import ALIGNED, Piece, Reader, excerpt
from batchline.files.casting import arrow_type, blank_out
from batchline.files.cells import EMPTY, NUMBERS, Attempt, Guess, settle_decimal_mark
from batchline.files.dialect import Record
from batchline.files.layout import Layout, find_layout
from batchline.files.opening import File
from batchline.files.text import Block, TextFile
from batchline.kernels import Array
from batchline.sources.arrow_types import is_text

MAX_THREADS = 8
AHEAD_BYTES = 24 << 20
_TOTAL = re.compile(r"(?i) *((grand )?totals?|sum|summe|gesamt|totale|合计|总计):? *")


class Delimited(Reader[Guess]):
    def pieces(self, file: File) -> Iterator[Piece]:
        options, path = self.options, file.name
        text = TextFile(file, options.encoding, self.warnings)
        layout, blocks = find_layout(text, options)
        named = [n for n in layout.names if n not in layout.unnamed or n in (options.columns or ())]
        self.check_columns(path, f"{path}, line {layout.header_line or 1}", named)
        for name in layout.names:
            if options.wants(name) and self._needs_guess(name, layout):
                typed = options.type_of(name) is not None
                guess = self.known.setdefault(name, Guess(name, options.decimal, typed))
                guess.semicolons |= layout.dialect.delimiter == ";"
        text.scale = min(1 + len(layout.names) // 50, 4)  # each column of a block has a fixed cost
        threads = min(MAX_THREADS // text.scale, pa.cpu_count())
        last: Piece | None = None
        gap, after_gap = False, ""
        for block, (tried, gaps, repeat) in _ahead(partial(self._try, layout), blocks, threads):
            where = partial(_where, layout, block, gaps)
            piece = Piece(self._decide(tried, layout, where), where)
            last = piece if len(piece.table) else last
            gaps = [0] if gap else gaps
            if not after_gap and len(gaps) and gaps[0] < len(piece.table):
                after_gap = where(int(gaps[0]))
            gap = len(gaps) > 0
            if repeat is not None and "repeated header" not in self.warnings:
                self.warnings["repeated header"] = (
                    f"{where(repeat)}: this row repeats the header, and is read as data. "
                    "If files were joined or appended to, remove it, or read them as a list."
                )
            yield piece
        if after_gap and options.empty_rows is None and self._gaps_may_be_rows(layout):
            self.warnings["empty rows"] = (
                f"{after_gap}: an empty row above this one is left out, like all others. Pass "
                "empty_rows=True if they stand for missing values, or empty_rows=False to confirm."
            )
        marks = {guess.kind.decimal for guess in self.known.values() if guess.kind}
        file.detected["decimal"] = "," if "," in marks else "."
        if last:
            self._look_for_totals(path, last)

    def verdict(self) -> object:
        return [guess.kind for guess in self.known.values()]

    def settle(self) -> None:
        for name, guess in self.known.items():
            guess.settle()
            if guess.warning:
                self.warnings[name] = guess.warning
        if self.options.decimal is None:
            settle_decimal_mark(self.known)

    def _needs_guess(self, name: str, layout: Layout) -> bool:
        """Whether a column's type is open, or else the decimal mark of its numbers."""
        if (wanted := self.options.type_of(name)) is None:
            return True
        kind = arrow_type(wanted)
        numeric = types.is_integer(kind) or types.is_floating(kind)
        return numeric and self.options.decimal is None and layout.dialect.delimiter != ","

    def _gaps_may_be_rows(self, layout: Layout) -> bool:
        """pandas and Polars write a row of missing values as an empty one. Text is seldom so."""
        return len(layout.names) == 1 or not any(
            self.known[name].kind is None
            if (wanted := self.options.type_of(name)) is None
            else is_text(arrow_type(wanted))
            for name in filter(self.options.wants, layout.names)
        )

    def _look_for_totals(self, path: str, last: Piece) -> None:
        """Spreadsheets often end in a row of sums, which would pass for a sample."""
        row, name = len(last.table) - 1, last.table.column_names[0]
        label = last.table[name][row].as_py()
        numbers = any(guess.kind in NUMBERS for guess in self.known.values())
        if numbers and self.options.type_of(name) is None and _TOTAL.fullmatch(str(label)):
            self.warnings[path] = (
                f"{last.where(row)}: {excerpt(label)} looks like a row of totals. If it is, drop "
                f"it with select(slice(-1)). If not, pass types={{{excerpt(name)}: str}}."
            )

    def _try(self, layout: Layout, block: Block) -> tuple[dict[str, Attempt], Array, int | None]:
        """A try at each column, how many rows stand above each empty one, and a repeated header.

        It runs on threads, so it decides nothing.
        """
        table, columns = _parse(layout, block), {}
        empty = np.empty(0, np.intp) if self.options.empty_rows else _empty_rows(table)
        if len(empty):
            table = table.filter(np.isin(np.arange(len(table)), empty, invert=True))
        for name, chunks in zip(layout.names, table.columns, strict=True):
            if self.options.wants(name):
                cells = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
                guess = self.known.get(name)
                if guess and (words := self.options.missing_in(name)):
                    cells = blank_out(cells, words)
                columns[name] = guess.attempt(cells) if guess else (cells, None, cells)
        repeat = _repeated_header(table) if layout.header_line else None
        return columns, empty - np.arange(len(empty)), repeat

    def _decide(self, tried: dict[str, Attempt], layout: Layout, where: Any) -> Any:
        columns = {}
        for name, attempt in tried.items():
            cells = guess.read(attempt, where) if (guess := self.known.get(name)) else attempt[0]
            if guess and guess.kind is EMPTY and not guess.typed:
                if name in layout.unnamed and not self.options.columns:
                    continue  # what a delimiter at the end of each line leaves
                if name in (self.options.fill or ()):
                    cells = pa.nulls(len(cells))
            columns[name] = cells
        return pa.table(columns)


def _ahead(
    work: Callable[[Block], Any], blocks: Iterator[Block], threads: int
) -> Iterator[tuple[Block, Any]]:
    """Each block with the result of `work`, which threads compute a few blocks in advance."""
    waiting: deque[tuple[Block, Future[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in blocks:
            waiting.append((block, pool.submit(work, block)))
            while len(waiting) > threads + 1 or sum(len(b.data) for b, _ in waiting) > AHEAD_BYTES:
                block, result = waiting.popleft()
                yield block, result.result()
        yield from ((block, result.result()) for block, result in waiting)


def _parse(layout: Layout, block: Block) -> Any:
    """A block's rows as a table of text. With one column, a blank line is a row that holds null."""
    dialect, names = layout.dialect, layout.names
    data, single = dialect.without_spaces(block.data), len(names) == 1
    blank = f" \t{dialect.delimiter}"
    try:
        return csv.read_csv(
            pa.py_buffer(data or b"\n"),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 2),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quoted and '"',
                newlines_in_values=True,
                ignore_empty_lines=not (single and data),
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                check_utf8=False,
                null_values=[""],
                strings_can_be_null=single,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        for record in dialect.records(block):
            if len(record.fields) != len(names) and block.data[record.start : record.end].strip():
                raise _bad_width(layout, block, record) from None
        raise ValueError(f"{block.where()} or later: {excerpt(str(error), 200)}") from None


def _empty_rows(table: Any) -> Array:
    if table.num_columns == 1:  # here an empty cell may be written "", and is then a row
        return np.flatnonzero(pc.ascii_is_space(table.column(0)).fill_null(True).to_numpy())
    return _rows_with(table, dict.fromkeys(table.column_names, ""))


def _repeated_header(table: Any) -> int | None:
    first, *others = table.column_names
    spellings = (first, "", f"\ufeff{first}")  # an appended file brings its byte-order mark along
    rows = _rows_with(table, {name: name for name in others}) if others else ()
    return next((int(row) for row in rows if table[first][row].as_py() in spellings), None)


def _rows_with(table: Any, cells: dict[str, str]) -> Array:
    same = np.ones(len(table), bool)
    for name, cell in cells.items():
        if not (same := same & pc.equal(table[name], cell).to_numpy()).any():
            break
    return np.flatnonzero(same)


def _bad_width(layout: Layout, block: Block, record: Record) -> ValueError:
    count, expected = len(record.fields), len(layout.names)
    source = f"the header on line {layout.header_line}" if layout.header_line else "names="
    remedy = (
        "Quote a field that holds" if count > expected else "The file may be cut short, or lack"
    )
    aligned = f" Runs of spaces need delimiter=r'{ALIGNED}'." * (layout.delimiter == " ")
    return ValueError(
        f"{block.where(record.start)}: {excerpt(record.fields)} has {count} "
        f"field{'s' * (count != 1)}, but {source} has {expected}. {remedy} a "
        f"{layout.delimiter!r}. If the layout was misjudged, pass delimiter=, skip_rows= or "
        f"quoted=.{aligned}"
    )


def _where(layout: Layout, block: Block, gaps: Array, row: int) -> str:
    rows = (r for r in layout.dialect.records(block) if len(r.fields) == len(layout.names))
    record = next(islice(rows, row + int(gaps.searchsorted(row, "right")), None), None)
    return block.where(record.start if record else 0)
