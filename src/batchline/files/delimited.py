"""CSV and TSV. pyarrow cuts blocks into cells of text, and types are chosen afterwards."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from batchline.files.base import Options, Piece, Reader, excerpt, printable
from batchline.files.casting import blank_out
from batchline.files.cells import EMPTY
from batchline.files.dialect import Record
from batchline.files.inference import NUMBERS, Attempt, Guess, settle_decimal_mark
from batchline.files.layout import SAMPLE_BYTES, Layout, find_layout
from batchline.files.text import Block, TextFile, count_lines

MAX_THREADS = 8
_TOTAL = re.compile(r"(?i) *((grand )?totals?|sum|summe|gesamt|totale|合计|总计):? *")


class Delimited(Reader):
    accepts = ("names", "encoding", "delimiter", "decimal", "quoted", "header", "skip_rows")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._guesses: dict[str, Guess] = {}

    def pieces(self, path: str) -> Iterator[Piece]:
        options, file = self.options, TextFile(path, self.options.encoding)
        blocks = file.blocks()
        top, skipped = next(blocks), options.skip_rows or 0
        while len(top.data) < SAMPLE_BYTES or count_lines(top.data) <= skipped:
            if (more := next(blocks, None)) is None:
                break
            top = Block(top.data + more.data, 1, more.position)
        tabs = (options.format or path.lower().removesuffix(".gz")).endswith(("tsv", ".tab"))
        layout = find_layout(file, top, options, tabs)
        named = [n for n in layout.names if n not in layout.unnamed or n in (options.columns or ())]
        self.check_columns(path, f"{path}, line {layout.header_line or 1}", named)
        for name in layout.names:
            if options.wants(name) and options.type_of(name) is None:
                guess = self._guesses.setdefault(name, Guess(name, options.decimal))
                guess.semicolons |= layout.dialect.delimiter == ";"
        file.scale = min(1 + len(layout.names) // 50, 4)  # each column of a block has a fixed cost
        threads = min(MAX_THREADS // file.scale, pa.cpu_count())
        last: Piece | None = None
        blocks = layout.dialect.whole_rows(file, chain([top.after(layout.start)], blocks))
        for block, prepared in _ahead(partial(self._prepare, path, layout), blocks, threads):
            where = partial(_where, path, layout, block)
            piece = Piece(self._decide(prepared, layout, where), where, block.position)
            last = piece if len(piece.table) else last
            yield piece
        if last:
            self._look_for_totals(path, last)
        self.detected[path] = {
            **file.detected(),
            "delimiter": layout.dialect.delimiter,
            "quoted": layout.dialect.quoted,
            "header_line": layout.header_line,
        }

    def verdict(self) -> object:
        return [guess.kind for guess in self._guesses.values()]

    def settle(self) -> None:
        for name, guess in self._guesses.items():
            guess.settle()
            if guess.warning:
                self.warnings[name] = guess.warning
        if self.options.decimal is None:
            settle_decimal_mark(self._guesses)
        if any(guess.kind and guess.kind.decimal == "," for guess in self._guesses.values()):
            for detected in self.detected.values():
                detected["decimal"] = ","

    def _look_for_totals(self, path: str, last: Piece) -> None:
        """Spreadsheets often end in a row of sums, which would pass for a sample."""
        row, name = len(last.table) - 1, last.table.column_names[0]
        label = last.table[name][row].as_py()
        numbers = any(guess.kind in NUMBERS for guess in self._guesses.values())
        if numbers and name in self._guesses and _TOTAL.fullmatch(str(label)):
            self.warnings[path] = (
                f"{last.where(row)}: {excerpt(label)} looks like a row of totals. If it is, drop "
                f"it with select(slice(-1)). If not, pass types={{{excerpt(name)}: str}}."
            )

    def _prepare(self, path: str, layout: Layout, block: Block) -> dict[str, tuple[Any, Attempt]]:
        """Each column's cells, and a try at their values. Runs on threads, so decides nothing."""
        table, columns = _parse(path, layout, block), {}
        for name, chunks in zip(layout.names, table.columns, strict=True):
            if self.options.wants(name):
                cells = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
                guess = self._guesses.get(name)
                if guess and (words := self.options.missing_in(name)):
                    cells = blank_out(cells, words)
                columns[name] = cells, guess.attempt(cells) if guess else Attempt(None, cells)
        return columns

    def _decide(self, prepared: dict[str, tuple[Any, Attempt]], layout: Layout, where: Any) -> Any:
        columns = {}
        for name, (cells, attempt) in prepared.items():
            if guess := self._guesses.get(name):
                cells = guess.read(cells, attempt, where)
                if guess.kind is EMPTY and name in layout.unnamed and not self.options.columns:
                    continue  # what a delimiter at the end of each line leaves
                if guess.kind is EMPTY and name in self.options.fill:
                    cells = pa.nulls(len(cells))
            columns[name] = cells
        return pa.table(columns)


def _ahead(
    work: Callable[[Block], Any], blocks: Iterator[Block], threads: int
) -> Iterator[tuple[Block, Any]]:
    """Each block with the result of `work`, which threads compute a few blocks in advance."""
    waiting: deque[tuple[Block, Future[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while True:
            for block in islice(blocks, threads + 2 - len(waiting)):
                waiting.append((block, pool.submit(work, block)))
            if not waiting:
                return
            block, result = waiting.popleft()
            yield block, result.result()


def _parse(path: str, layout: Layout, block: Block) -> Any:
    """A block's rows as a table of text, without the empty ones."""
    dialect, names = layout.dialect, layout.names
    data = dialect.without_spaces(block.data) or b"\n"
    blank = f" \t{dialect.delimiter}"
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        for record in dialect.records(block.data):
            if len(record.fields) != len(names) and block.data[record.start : record.end].strip():
                raise _bad_width(path, layout, block, record) from None
        raise ValueError(f"{path}, line {block.line} or later: {printable(error)}") from None
    if len(names) == 1:  # here an empty cell is written "", and is a row
        return table.filter(pc.invert(pc.ascii_is_space(table.column(0))))
    empty = np.ones(len(table), bool)
    for column in table.columns:
        empty &= pc.binary_length(column).to_numpy() == 0
        if not empty.any():
            return table
    return table.filter(~empty)


def _bad_width(path: str, layout: Layout, block: Block, record: Record) -> ValueError:
    count, expected = len(record.fields), len(layout.names)
    source = f"the header on line {layout.header_line}" if layout.header_line else "names="
    remedy = (
        "Quote a field that holds" if count > expected else "The file may be cut short, or lack"
    )
    return ValueError(
        f"{path}, line {block.line_at(record.start)}: {excerpt(record.fields)} has {count} "
        f"field{'s' * (count != 1)}, but {source} has {expected}. {remedy} a "
        f"{layout.dialect.delimiter!r}. If the layout was misjudged, pass delimiter= or skip_rows=."
    )


def _where(path: str, layout: Layout, block: Block, row: int) -> str:
    def is_row(record: Record) -> bool:
        if len(layout.names) > 1:
            return len(record.fields) == len(layout.names) and any(record.fields)
        return bool(record.filled) or block.data.startswith(b'""', record.start)

    record = next(islice(filter(is_row, layout.dialect.records(block.data)), row, None), None)
    return f"{path}, line {block.line_at(record.start if record else 0)}"
