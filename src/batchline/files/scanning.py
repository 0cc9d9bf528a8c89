"""One pass over files of any format, as pyarrow tables that share a schema."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, Self, TypeVar

import pyarrow as pa

from batchline.errors import warn
from batchline.files.base import Options, Piece, Reader, excerpt
from batchline.files.formats import FORMATS, Partition, Path, find_files, format_of
from batchline.files.opening import File

_FOR_ALL_FORMATS = ("columns", "types", "missing", "fill", "format")

Result = TypeVar("Result")


class _Revised(Exception):
    """The types that a pass began with did not hold to its end."""


class Scan:
    """Files that make one table, read in bounded memory."""

    def __init__(
        self, files: Sequence[File], options: Options, partitions: Sequence[Partition] = ()
    ) -> None:
        self.files, self.options = files, options
        kind, first = format_of(files[0].name, files[0].start, options), files[0].name
        for file in files:
            other = file.detected["format"] = format_of(file.name, file.start, options)
            if FORMATS[other].reader != FORMATS[kind].reader:
                raise ValueError(
                    f"{file.name} is {other}, but {first} is {kind}. Convert them to one format."
                )
        for option, value in vars(options).items():
            if value is not None and option not in (*_FOR_ALL_FORMATS, *FORMATS[kind].options):
                raise ValueError(
                    f"{option}= does not apply to {first}, which is {kind}. If it is in another "
                    "format, pass format=."
                )
        keys = dict.fromkeys(key for partition in partitions for key in partition)
        self._partitions = {key: _values_of(key, partitions, options) for key in keys}
        reader = resolve_name(f"batchline.files.{FORMATS[kind].reader}")
        self.reader: Reader[Any] = reader(options, [*keys])

    @classmethod
    def of_paths(cls, paths: Path | Iterable[Path], options: Options) -> Self:
        found = find_files(paths)
        return cls([File(path) for path, _ in found], options, [keys for _, keys in found])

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
        for number, file in enumerate(self.files):
            for piece in self.reader.pieces(file):
                piece = piece._replace(table=self._with_partitions(piece.table, number))
                if names is None:
                    names, verdict = piece.table.column_names, self.reader.verdict()
                    self._look_for_lost_partitions(names)
                # Once a type has changed, the rest of this pass only finds out what else does.
                if verdict == self.reader.verdict():
                    yield self._apply_options(piece, names)
                progress(done + file.position)
            done += file.size
        if verdict == self.reader.verdict():  # else the early rows have yet to have their say
            self.reader.settle()
        if verdict != self.reader.verdict():
            raise _Revised

    def _with_partitions(self, table: Any, number: int) -> Any:
        if self._partitions and self.options.columns and not table.num_columns:
            raise ValueError("columns= must name a column of the files, beside those of folders")
        for key, values in self._partitions.items():
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(values[number], len(table)))
        return table

    def _look_for_lost_partitions(self, names: list[str]) -> None:
        folders = {part for file in self.files for part in file.name.split(os.sep)[:-1]}
        keys = Counter(part.partition("=")[0] for part in folders if "=" in part)
        lost = sorted(key for key, count in keys.items() if count > 1 and key not in names)
        if lost and self.options.columns is None:
            self.reader.warnings["partitions"] = (
                f"{excerpt(lost)} is only in the names of folders, and is not read as a column. "
                "Name the folder above them to get it, or pass columns= to confirm."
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

        fields, columns = [], []
        for field, column in zip(table.schema, table.columns, strict=True):
            if words := options.missing_in(name := field.name):
                column = blank_out(column, words)
            if (wanted := options.type_of(name)) is not None:
                column = convert(name, column, wanted, piece.where, options.decimal)
            if options.fill and name in options.fill:
                column = fill_in(name, column, options.fill[name])
            fields.append(field.with_type(column.type))
            columns.append(column)
        return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _values_of(key: str, partitions: Sequence[Partition], options: Options) -> Any:
    """One key's value for each file. They are integers, if nothing is lost by that."""
    texts = pa.array([partition.get(key) for partition in partitions], pa.string())
    whole = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", text) for text in texts.drop_null().tolist())
    return texts.cast(pa.int64()) if whole and options.type_of(key) is None else texts
