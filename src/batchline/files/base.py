"""The contract of a format's reader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchline.kernels import Array


@dataclass(frozen=True)
class Options:
    """What the user said about the files. `read` documents each option."""

    columns: Sequence[str] | None = None
    types: Any = None
    missing: Any = ()
    fill: Mapping[str, Any] = field(default_factory=dict)
    names: Sequence[str] | None = None
    format: str | None = None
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
        if not isinstance(self.fill, Mapping):
            raise TypeError(f"fill= takes a value for each column's name, not {self.fill!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal= is '.' or ',', not {self.decimal!r}")
        if self.delimiter is not None and (
            len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n\0'
        ):
            raise ValueError(f"delimiter= is one ASCII character, not {self.delimiter!r}")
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

    def check_names(self, path: str, found: Sequence[str]) -> None:
        """Raise if an option names a column that is not among those `found` in `path`."""
        by_name = {"types": self.types, "missing": self.missing, "fill": self.fill}
        named = {
            option: [*value] for option, value in by_name.items() if isinstance(value, Mapping)
        }
        for option, names in {"columns": self.columns or [], **named}.items():
            for name in names:
                if name not in found and self.wants(name):
                    raise ValueError(
                        f"{path} has no column {name!r}, which {option}= names. "
                        f"Its columns are {excerpt([*found], 300)}."
                    )


LAYOUT_OPTIONS = (
    "names",
    "encoding",
    "delimiter",
    "decimal",
    "quoted",
    "header",
    "skip_rows",
    "empty_rows",
)
"""The options that only some formats take."""


class Piece(NamedTuple):
    """Consecutive rows of a file."""

    table: Any
    """A pyarrow table."""
    where: Callable[[int], str]
    """Names the file and the line of one of its rows."""
    position: int
    """How many bytes of the file have been read."""


class Reader(ABC):
    """Reads files of one format as the parts of one table.

    A reader starts from the narrowest types and widens them as it meets values that do not fit.
    Whenever its `verdict` changes, the pieces before are out of date, and are read again.
    """

    accepts: tuple[str, ...] = ()
    """Which of the `LAYOUT_OPTIONS` apply to this format."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.detected: dict[str, dict[str, Any]] = {}
        """For each file, what was found out about it."""
        self.warnings: dict[str, str] = {}
        """For some columns and files, what the user should know about them."""
        self.mapped: dict[str, Array] = {}
        """The files that pieces point into."""
        self._first: tuple[str, Sequence[str]] | None = None

    @abstractmethod
    def pieces(self, path: str) -> Iterator[Piece]:
        """All of a file's rows, in at least one piece."""

    def verdict(self) -> object:
        """How values are being read, in a form that compares with ==."""
        return None

    def settle(self) -> None:  # noqa: B027
        """Decide what only the whole of the files can tell."""

    def check_columns(self, path: str, where: str, found: Sequence[str]) -> None:
        """Raise unless a file has the columns that the options name, and those of the others."""
        self.options.check_names(path, found)
        if self._first is None or self._first[0] == path:
            self._first = path, found
        first, expected = self._first
        if self.options.columns is None and {*found} != {*expected}:
            raise ValueError(
                f"{where}: the columns are {excerpt([*found], 300)}, but {first} has "
                f"{excerpt([*expected], 300)}. Choose those that all files share with columns=."
            )


def excerpt(value: object, limit: int = 60) -> str:
    """Something from a file, cut short and with its control characters escaped."""
    text = repr(value[:limit] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def printable(text: object) -> str:
    """`text` on one line, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
