"""One pass over files of any format, as pyarrow tables that share a schema."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import pyarrow as pa

from batchline.errors import warn, whole_number
from batchline.files.base import LAYOUT_OPTIONS, Options, Piece, Reader, excerpt
from batchline.files.formats import Path, find_files, format_of

Result = TypeVar("Result")


class _Revised(Exception):
    """The types that a pass began with did not hold to its end."""


class Scan:
    """Files that make one table, read in bounded memory."""

    def __init__(self, paths: Path | Iterable[Path], options: Options) -> None:
        self.paths, self.options = find_files(paths), options
        self.formats = {path: format_of(path, options.format) for path in self.paths}
        first = self.paths[0]
        self.reader = _reader_for(self.formats[first])(options)
        for path, name in self.formats.items():
            if _reader_for(name) is not type(self.reader):
                raise ValueError(
                    f"{path} is {name}, but {first} is {self.formats[first]}. Convert them to one "
                    "format first."
                )
        for option in LAYOUT_OPTIONS:
            if getattr(options, option) is not None and option not in self.reader.accepts:
                raise ValueError(
                    f"{option}= does not apply to {first}, which is {self.formats[first]}. If it "
                    "is in another format, pass format=."
                )
        if options.skip_rows is not None:
            whole_number("skip_rows", options.skip_rows, minimum=0)
        self.total_bytes = sum(map(os.path.getsize, self.paths))

    def run(
        self,
        consume: Callable[[Iterator[Any]], Result],
        progress: Callable[[int], object] = lambda done: None,
    ) -> Result:
        """What `consume` makes of the tables. `progress` is told how many bytes have been read.

        Most files take one pass. If a type changes on the way, the tables end with an exception,
        which `consume` must let through. It is then called afresh, with the wider types.
        """
        while True:
            with suppress(_Revised):
                result = consume(self._tables(progress))
                break
        for warning in self.reader.warnings.values():
            warn(warning)
        return result

    def _tables(self, progress: Callable[[int], object]) -> Iterator[Any]:
        names, verdict, done = None, None, 0
        for path in self.paths:
            for piece in self.reader.pieces(path):
                if names is None:
                    names, verdict = piece.table.column_names, self.reader.verdict()
                    self._look_for_partitions(names)
                # Once a type has changed, the rest of this pass only finds out what else does.
                if verdict == self.reader.verdict():
                    yield self._apply_options(piece, names)
                progress(done + piece.position)
            done += os.path.getsize(path)
        if verdict == self.reader.verdict():  # else the early rows have yet to have their say
            self.reader.settle()
        if verdict != self.reader.verdict():
            raise _Revised

    def _look_for_partitions(self, names: list[str]) -> None:
        """Spark and pandas move a partition's column out of its files, into a folder's name."""
        folders = {part for path in self.paths for part in os.path.dirname(path).split(os.sep)}
        keys = Counter(part.partition("=")[0] for part in folders if "=" in part)
        lost = sorted(key for key, count in keys.items() if count > 1 and key not in names)
        if lost and self.options.columns is None:
            self.reader.warnings["partitions"] = (
                f"{excerpt(lost)} is only in the names of folders, and is not read as a column. "
                "Table.from_arrow(pyarrow.parquet.read_table(folder)) has it. Or pass columns= to "
                "confirm."
            )

    def _apply_options(self, piece: Piece, names: list[str]) -> Any:
        options, table = self.options, piece.table
        if self.options.columns is None and {*names} != {*table.column_names}:
            raise ValueError(
                f"{piece.where(0)}: this file differs from the first in a column without a name. "
                "Choose the columns that all files share with columns=."
            )
        table = table.select([name for name in options.columns or names if name in names])
        if options.types is None and not options.missing and not options.fill:
            return table
        from batchline.files.casting import blank_out, convert, fill_in

        columns = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            if words := options.missing_in(name):
                column = blank_out(column, words)
            if (wanted := options.type_of(name)) is not None:
                column = convert(name, column, wanted, piece.where, options.decimal)
            columns.append(column)
        for number, name in enumerate(table.column_names):
            if name in options.fill:
                columns[number] = fill_in(name, columns[number], options.fill[name])
        fields = [f.with_type(column.type) for f, column in zip(table.schema, columns, strict=True)]
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _reader_for(name: str) -> type[Reader]:
    """Imports only what a format needs, so that opening an Arrow file is quick."""
    if name in ("arrow", "parquet"):
        from batchline.files.stored import Stored

        return Stored
    from batchline.files.delimited import Delimited
    from batchline.files.json_lines import JsonLines
    from batchline.files.text import Lines

    return {"csv": Delimited, "tsv": Delimited, "jsonl": JsonLines, "text": Lines}[name]
