"""The contract of a format: how it cuts a file into blocks, and unpacks one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from batchline.blocks import StorageError
from batchline.files.base import excerpt
from batchline.files.opening import File
from batchline.shards.contents import Contents, promoted
from batchline.sources.arrow_types import plain_type
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile

BLOCK_BYTES = 4 << 20
"""Where a format can be cut anywhere, a block ends with the first row that reaches this size.

Stored states count on it.
"""
MAX_BLOCK_BYTES = 2 << 30
"""The most that a block may unpack to."""


class Survey(NamedTuple):
    """What the index says of one file."""

    blocks: Any
    """A list of `Block`s, or an array with a row for each."""
    contents: Contents
    head: int = 0


class Format(ABC):
    """One kind of file. It holds only settings, and travels to the downloader with each job."""

    name: ClassVar[str]
    extensions: ClassVar[tuple[str, ...]]
    is_scanned: ClassVar[bool] = True
    """Whether a survey reads all of a file."""
    widens: ClassVar[bool] = False
    """Whether integers are ids, which batch as int64."""

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes

    def settings(self) -> list[Any]:
        """All that blocks depend on beside the files, as JSON values."""
        return [self.name, self.block_bytes]

    @abstractmethod
    def survey(self, file: RangedFile) -> Survey:
        """Cut a file into blocks, and find out what it holds."""

    @abstractmethod
    def unpack(self, file: RangedFile, head: int, block: Block, schema: Any) -> Any:
        """A block as a pyarrow table, with at least those columns of `schema` that it has."""

    def shared_type(self, ours: Any, theirs: Any) -> Any:
        """The type that holds two files' column, or None. A file that lacks it has None."""
        if ours is None or theirs is None:
            return None
        return promoted(plain_type(ours), plain_type(theirs))

    def remarks(self, schema: Any) -> list[str]:
        """What the user should be warned of in these columns."""
        return []


def check_size(url: str, size: int, remedy: str) -> None:
    if size > MAX_BLOCK_BYTES:
        raise StorageError(
            f"a block of {url} unpacks to more than the limit of {MAX_BLOCK_BYTES >> 20:,} MiB. "
            f"{remedy}."
        )


def is_packed(file: RangedFile) -> bool:
    """Whether a whole file is compressed, and so is a single block."""
    return File(file.url, file.range(0, 16).to_pybytes()).compression is not None


def unpacked(url: str, data: Any) -> bytes:
    """`data`, decompressed if it is compressed."""
    if (file := File(url, data)).compression is None:
        return bytes(data)
    parts, size = [], 0
    for part in file.unpack(lambda: BLOCK_BYTES):
        parts.append(part)
        size += len(part)
        check_size(url, size, "A compressed file is one block: unpack it, or split it")
    return b"".join(parts)


@contextmanager
def blaming(url: str, format: Format) -> Iterator[None]:
    """Makes whatever a decoder raises a ValueError that names the file."""
    try:
        yield
    except (StorageError, MemoryError):
        raise
    except Exception as error:
        if url in str(error) and not isinstance(error, pa.ArrowException):
            raise
        raise ValueError(
            f"{url} is cut short, damaged or not {format.name} ({excerpt(str(error), 200)}). "
            "Write it again, or name its format with format=."
        ) from None
