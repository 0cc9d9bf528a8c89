"""The contract of a format's reader."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from batchline.errors import whole_number

if TYPE_CHECKING:  # it imports pyarrow, which the command line's --help does without
    from batchline.files.opening import File

MAX_COLUMNS = 100_000
ALIGNED = r"\s+"
"""The delimiter of columns that are lined up with spaces."""
QUOTED = r"""(?<![\w'"])b?(?:'(?>[^'\\]|\\.)*+'|"(?>[^"\\]|\\.)*+")"""
"""Matches the text of a file within a message, as `excerpt` puts it there."""

Known = TypeVar("Known")


@dataclass(frozen=True)
class Options:
    """What the user said about the files. `read` documents each option."""

    columns: Sequence[str] | None = None
    types: Any = None
    missing: Any = ()
    fill: Mapping[str, Any] | None = None
    names: Sequence[str] | None = None
    format: str | None = None
    field: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quoted: bool | None = None
    header: bool | None = None
    skip_rows: int | None = None
    empty_rows: bool | None = None

    def __post_init__(self) -> None:
        for option, names in (("columns", self.columns), ("names", self.names)):
            if names is not None and (
                isinstance(names, str) or not 0 < len({*names}) == len(names)
            ):
                raise ValueError(f"{option}= takes a list of distinct names, not {names!r}")
        if not isinstance(self.fill, Mapping | None):
            raise TypeError(f"fill= takes a value for each column's name, not {self.fill!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal= is '.' or ',', not {self.decimal!r}")
        mark = self.delimiter
        if mark not in (None, ALIGNED) and not re.fullmatch(r'\\|[^"\r\n\0\\]+', mark or ""):
            raise ValueError(
                f"delimiter= is what stands between fields, or {ALIGNED}, not {mark!r}"
            )
        if self.skip_rows is not None:
            whole_number("skip_rows", self.skip_rows, minimum=0)
        if self.header is False and self.names is None:
            raise ValueError("a file without a header needs names= for its columns")

    def type_of(self, column: str) -> Any:
        """What `types=` asks for in this column, or None."""
        return self.types.get(column) if isinstance(self.types, Mapping) else self.types

    def missing_in(self, column: str) -> list[str]:
        """The spellings of a missing value in this column."""
        words = self.missing.get(column, ()) if isinstance(self.missing, Mapping) else self.missing
        return [str(word) for word in ([words] if isinstance(words, str | int | float) else words)]

    def wants(self, column: str) -> bool:
        return self.columns is None or column in self.columns


class Piece(NamedTuple):
    """Consecutive rows of a file."""

    table: Any
    """A pyarrow table."""
    where: Callable[[int], str]
    """Names the file and the line of one of its rows."""


class Reader(ABC, Generic[Known]):
    """Reads files of one format as the parts of one table.

    A reader starts from the narrowest types and widens them as it meets values that do not fit.
    Whenever its `verdict` changes, the pieces before are out of date, and are read again.
    `partitions` are the columns that the names of folders supply.
    """

    def __init__(self, options: Options, partitions: Sequence[str]) -> None:
        self.options, self._partitions = options, partitions
        self.known: dict[str, Known] = {}
        """What each wanted column has shown of its type."""
        self.found: dict[str, Collection[str]] = {}
        """The names of each file's columns."""
        self.warnings: dict[str, str] = {}
        """For some columns and files, what the user should know about them."""
        self.bounded = True
        """Whether pieces must be small. That can cost time, and is no use if all are kept."""
        self.ragged: Mapping[str, Mapping[str, Any]] = {}
        """By column, the padding that the user has chosen over that of the files."""

    @abstractmethod
    def pieces(self, file: "File") -> Iterator[Piece]:
        """All of a file's rows, in at least one piece."""

    def verdict(self) -> object:
        """How values are being read, in a form that compares with ==."""
        return [*self.known.items()]

    def settle(self) -> None:
        """Decide what only the whole of the files can tell."""

    def check_columns(self, path: str, where: str, found: Collection[str]) -> None:
        """Raise unless a file has the columns that the options name, and those of the others."""
        for option in ("columns", "types", "missing", "fill"):
            given = getattr(self.options, option) or ()
            for name in given if option == "columns" or isinstance(given, Mapping) else ():
                if name not in found and name not in self._partitions and self.options.wants(name):
                    raise ValueError(
                        f"{path} has no column {name!r}, which {option}= names. "
                        f"Its columns are {excerpt([*found, *self._partitions], 300)}."
                    )
        self.found[path] = found
        first, expected = next(iter(self.found.items()))
        if self.options.columns is None and {*found} != {*expected}:
            raise ValueError(
                f"{where}: the columns are {excerpt([*found], 300)}, but {first} has "
                f"{excerpt([*expected], 300)}. Choose those that all files share with columns=."
            )


def grouped(parts: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Tables or record batches in groups of about `size` bytes. The last group may be empty."""
    group, held = list[Any](), 0
    for part in parts:
        group.append(part)
        if (held := held + part.get_total_buffer_size()) >= size:
            yield group
            group.clear()
            held = 0
    yield group


def name_row(path: str, numbers: Sequence[int], row: int, unit: str = "line") -> str:
    return f"{path}, {unit} {numbers[row] if row < len(numbers) else 1}"


def excerpt(value: object, limit: int = 60) -> str:
    """Something from a file, cut short, in quotes and with its control characters escaped."""
    text = repr(value[:limit] if isinstance(value, str | bytes | list) else value)
    if len(text) <= limit:
        return text
    open_quote = re.search("['\"]|$", re.sub(QUOTED, "", text := text[: limit - 4]))
    return f"{text}...{open_quote and open_quote[0]}"


def printable(text: object) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
