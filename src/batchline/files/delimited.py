"""CSV and TSV. pyarrow cuts blocks into cells of text, and types are chosen afterwards."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, types

from batchline.files.base import ALIGNED, Options, Piece, Reader, excerpt
from batchline.files.casting import arrow_type, blank_out
from batchline.files.cells import EMPTY, FLOAT, NUMBERS, tidy, with_decimal_point
from batchline.files.dialect import Record
from batchline.files.inference import Attempt, Guess, settle_decimal_mark
from batchline.files.layout import Layout, check_width, find_layout
from batchline.files.opening import File
from batchline.files.text import Block, TextFile
from batchline.kernels import Array
from batchline.sources.arrow_types import is_text

MAX_THREADS = 8
AHEAD_BYTES = 24 << 20
_TOTAL = re.compile(r"(?i) *((grand )?totals?|sum|summe|gesamt|totale|合计|总计):? *")


class _Prepared(NamedTuple):
    """A block's rows, before their types are decided."""

    columns: dict[str, tuple[Any, Attempt]]
    """Each column's cells, and a try at their values."""
    gaps: Array
    """For each empty row that was left out, how many rows stand above it."""
    repeat: int | None
    """The first row that repeats the header."""


class Delimited(Reader):
    def __init__(self, options: Options, partitions: Sequence[str]) -> None:
        super().__init__(options, partitions)
        self._guesses: dict[str, Guess] = {}

    def pieces(self, file: File) -> Iterator[Piece]:
        options, path = self.options, file.name
        text = TextFile(file, options.encoding, self.warnings)
        layout, blocks = find_layout(text, options)
        named = [n for n in layout.names if n not in layout.unnamed or n in (options.columns or ())]
        self.check_columns(path, f"{path}, line {layout.header_line or 1}", named)
        for name in layout.names:
            if options.wants(name) and self._needs_guess(name, layout):
                guess = self._guesses.setdefault(name, Guess(name, options.decimal))
                guess.semicolons |= layout.dialect.delimiter == ";"
        text.scale = min(1 + len(layout.names) // 50, 4)  # each column of a block has a fixed cost
        threads = min(MAX_THREADS // text.scale, pa.cpu_count())
        last: Piece | None = None
        gap, after_gap = False, ""
        for block, prepared in _ahead(partial(self._prepare, layout), blocks, threads):
            where = partial(_where, layout, block, bool(options.empty_rows))
            piece = Piece(self._decide(prepared.columns, layout, where), where)
            last = piece if len(piece.table) else last
            gaps = [0] if gap else prepared.gaps
            if not after_gap and len(gaps) and gaps[0] < len(piece.table):
                after_gap = where(int(gaps[0]))
            gap = len(gaps) > 0
            if prepared.repeat is not None and "repeated header" not in self.warnings:
                self.warnings["repeated header"] = (
                    f"{where(prepared.repeat)}: this row repeats the header, and is read as data. "
                    "If files were joined or appended to, remove it, or read them as a list."
                )
            yield piece
        if after_gap and options.empty_rows is None and self._gaps_may_be_rows(layout):
            self.warnings["empty rows"] = (
                f"{after_gap}: an empty row above this one is left out, like all others. Pass "
                "empty_rows=True if they stand for missing values, or empty_rows=False to confirm."
            )
        if last:
            self._look_for_totals(path, last)

    def verdict(self) -> object:
        return [guess.kind for guess in self._guesses.values()]

    def settle(self) -> None:
        for name, guess in self._guesses.items():
            guess.settle()
            if guess.warning and self.options.type_of(name) is None:
                self.warnings[name] = guess.warning
        if self.options.decimal is None:
            settle_decimal_mark(self._guesses)
        if any(guess.kind and guess.kind.decimal == "," for guess in self._guesses.values()):
            self.detected["decimal"] = ","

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
            self._guesses[name].kind is None
            if (wanted := self.options.type_of(name)) is None
            else is_text(arrow_type(wanted))
            for name in filter(self.options.wants, layout.names)
        )

    def _look_for_totals(self, path: str, last: Piece) -> None:
        """Spreadsheets often end in a row of sums, which would pass for a sample."""
        row, name = len(last.table) - 1, last.table.column_names[0]
        label = last.table[name][row].as_py()
        numbers = any(guess.kind in NUMBERS for guess in self._guesses.values())
        if numbers and self.options.type_of(name) is None and _TOTAL.fullmatch(str(label)):
            self.warnings[path] = (
                f"{last.where(row)}: {excerpt(label)} looks like a row of totals. If it is, drop "
                f"it with select(slice(-1)). If not, pass types={{{excerpt(name)}: str}}."
            )

    def _prepare(self, layout: Layout, block: Block) -> _Prepared:
        """Runs on threads, so decides nothing."""
        table, columns = _parse(layout, block), {}
        empty = np.empty(0, np.intp) if self.options.empty_rows else _empty_rows(table)
        if len(empty):
            table = table.filter(np.isin(np.arange(len(table)), empty, invert=True))
        for name, chunks in zip(layout.names, table.columns, strict=True):
            if self.options.wants(name):
                cells = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
                guess = self._guesses.get(name)
                if guess and (words := self.options.missing_in(name)):
                    cells = blank_out(cells, words)
                columns[name] = cells, guess.attempt(cells) if guess else (None, cells)
        repeat = _repeated_header(table) if layout.header_line else None
        return _Prepared(columns, empty - np.arange(len(empty)), repeat)

    def _decide(self, prepared: dict[str, tuple[Any, Attempt]], layout: Layout, where: Any) -> Any:
        columns = {}
        for name, (cells, attempt) in prepared.items():
            guess = self._guesses.get(name)
            if guess and self.options.type_of(name) is not None:
                guess.read(cells, attempt, where)
                if guess.kind and guess.kind.decimal and guess.kind is not FLOAT:
                    cells = with_decimal_point(tidy(cells), guess.kind.decimal)
            elif guess:
                cells = guess.read(cells, attempt, where)
                if guess.kind is EMPTY and name in layout.unnamed and not self.options.columns:
                    continue  # what a delimiter at the end of each line leaves
                if guess.kind is EMPTY and name in (self.options.fill or ()):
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
        for record in dialect.records(block.data):
            check_width(block, record)
            if len(record.fields) != len(names) and block.data[record.start : record.end].strip():
                raise _bad_width(layout, block, record) from None
        raise ValueError(f"{block.where()} or later: {excerpt(str(error), 200)}") from None


def _empty_rows(table: Any) -> Array:
    if table.num_columns == 1:  # here an empty cell may be written "", and is then a row
        return np.flatnonzero(pc.ascii_is_space(table.column(0)).fill_null(True).to_numpy())
    empty = np.ones(len(table), bool)
    for column in table.columns:
        empty &= pc.binary_length(column).to_numpy() == 0
        if not empty.any():
            break
    return np.flatnonzero(empty)


def _repeated_header(table: Any) -> int | None:
    if table.num_columns == 1:
        return None
    same = None
    for name in reversed(table.column_names):
        here = pc.equal(table[name], name)
        if name == table.column_names[0]:  # an appended file brings its byte-order mark along
            here = pc.or_(here, pc.is_in(table[name], pa.array(["", f"\ufeff{name}"])))
        same = here if same is None else pc.and_(same, here)
        if not pc.any(same).as_py():
            return None
    return int(pc.index(same, True).as_py())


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


def _where(layout: Layout, block: Block, empty_rows: bool, row: int) -> str:
    def is_row(record: Record) -> bool:
        if len(layout.names) > 1:
            return len(record.fields) == len(layout.names) and (empty_rows or any(record.fields))
        return empty_rows or bool(record.filled) or block.data.startswith(b'""', record.start)

    record = next(islice(filter(is_row, layout.dialect.records(block.data)), row, None), None)
    return block.where(record.start if record else 0)
