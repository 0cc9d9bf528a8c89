"""Text files, in any encoding and gzipped or not, as blocks of whole lines in UTF-8."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchline.files.base import Piece, Reader
from batchline.files.encodings import announced_encoding, has_utf8, legacy_encoding

BLOCK_BYTES = 2 << 20
MAX_ROW_BYTES = 64 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}


class Block(NamedTuple):
    """Whole lines, the last one included with its line end."""

    data: bytes
    line: int
    """The number of the first, from 1."""
    position: int
    """How many bytes of the file have been read."""

    def line_at(self, offset: int) -> int:
        return self.line + count_lines(self.data[:offset])

    def after(self, offset: int) -> "Block":
        """The lines from `offset` on."""
        return Block(self.data[offset:], self.line_at(offset), self.position)


class TextFile:
    """A text file. Its `encoding` and `gzipped` are known once it has been read."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.path, self._given = path, encoding and codecs.lookup(encoding).name
        self.encoding, self.gzipped = self._given, False
        self.scale = 1
        """Later blocks are this many times the usual size."""

    def detected(self) -> dict[str, Any]:
        return {"encoding": self.encoding or "utf-8", "gzipped": self.gzipped}

    def blocks(self) -> Iterator[Block]:
        """The whole file, in at least one block."""
        self.encoding, line, rest, only_cr = self._given, 1, b"", None
        try:
            for data, position, last in self._chunks():
                if only_cr is None:  # no line has ended yet
                    data, rest = rest + data, b""
                    if b"\n" in data or b"\r" in data[:-1] or last:
                        only_cr = b"\n" not in data and b"\r" in data
                if only_cr:
                    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                if last:
                    data, rest = (rest + data).removesuffix(b"\x1a"), b""  # DOS ends files so
                    if data.endswith(bytes(16)):
                        raise ValueError(
                            f"{self.path}, line {line}: the file ends in zero bytes, as a tar "
                            "archive or an unfinished copy does. Unpack it, or fetch it again."
                        )
                if last and data and not data.endswith(b"\n"):
                    data += b"\n"
                end = data.rfind(b"\n") + 1
                self.check_row(len(rest) + (data.find(b"\n") if end else len(data)), line)
                if not end:
                    rest += data
                    continue
                block = Block(self._as_utf8(rest + memoryview(data)[:end], line), line, position)
                yield block
                line, rest = line + count_lines(block.data), data[end:]
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(
                f"{self.path}, line {line} or later: the gzip data is cut short or damaged "
                f"({error}). Fetch the file again."
            ) from None
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise ValueError(
                f"{self.path}, line {line}: this is not valid {self.encoding}. The file is "
                "damaged or cut short, or encoding= must name another encoding."
            ) from None
        if line == 1:
            raise ValueError(f"{self.path} is empty")

    def check_row(self, size: int, line: int) -> None:
        if size > MAX_ROW_BYTES:
            raise ValueError(
                f"{self.path}, line {line}: this row is over the limit of {MAX_ROW_BYTES >> 20} "
                "MiB. Look for a quote that never closes, or for missing line ends."
            )

    def _chunks(self) -> Iterator[tuple[bytes, int, bool]]:
        """Unpacked bytes in which a newline is one byte, the position, and whether they end."""
        with open(self.path, "rb") as file:
            self.gzipped = file.peek(2).startswith(b"\x1f\x8b")
            read = (gzip.GzipFile(fileobj=file) if self.gzipped else file).read
            data = read(max(BLOCK_BYTES, 4))
            for magic, what in _NOT_TEXT.items():
                if data.startswith(magic):
                    raise ValueError(f"{self.path} is {what}.")
            self.encoding = self._given or announced_encoding(data)
            decoder = codecs.getincrementaldecoder(self.encoding or "utf-8")()
            first = True
            while True:
                last = not data
                if self._is_wide():
                    data = decoder.decode(data, last).encode()
                yield data.removeprefix(codecs.BOM_UTF8) if first else data, file.tell(), last
                if last:
                    return
                data, first = read(BLOCK_BYTES * self.scale), False

    def _is_wide(self) -> bool:
        return (self.encoding or "").startswith(("utf-16", "utf-32"))

    def _as_utf8(self, data: bytes, line: int) -> bytes:
        """The encoding stays open for as long as the file is ASCII, which all candidates share."""
        if self._is_wide() or (self._given is None and data.isascii()):
            return data
        if self.encoding in (None, "utf-8") and _is_utf8(data):
            self.encoding = "utf-8"
            return data
        if self.encoding is None:
            self.encoding = "utf-8" if has_utf8(data) else legacy_encoding(data)
        elif self._given is None and self.encoding == "cp1252" and has_utf8(data):
            raise UnicodeError
        if self.encoding is None:
            line += data.count(b"\n", 0, int((np.frombuffer(data, np.uint8) > 127).argmax()))
            raise ValueError(
                f"{self.path}, line {line}: this is not UTF-8, and its encoding is unclear. Name "
                "it with encoding=, such as 'cp1252', 'cp1251', 'gbk', 'big5', 'cp932' or 'cp949'."
            )
        return data.decode(self.encoding).encode()


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _is_utf8(data: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


class Lines(Reader):
    """Plain text: a row for each line. Only the blank lines that end a file are left out."""

    accepts = ("names", "encoding")

    def pieces(self, path: str) -> Iterator[Piece]:
        names = [*(self.options.names or ["text"])]
        if len(names) != 1:
            raise ValueError(f"plain text has one column, not {len(names)}. Pass format='csv'.")
        self.check_columns(path, path, names)
        file, blanks = TextFile(path, self.options.encoding), list[bytes]()
        for block in file.blocks():
            first = block.line - len(blanks)
            lines = blanks + block.data.replace(b"\r\n", b"\n").split(b"\n")[:-1]
            end = len(lines)
            while end > len(blanks) and not lines[end - 1].strip():
                end -= 1
            end = end if end > len(blanks) else 0
            table = pa.table([pa.array(lines[:end], pa.large_string())], names)
            blanks = lines[end:]
            yield Piece(table, partial(_where, path, first), block.position)
        self.detected[path] = file.detected()


def _where(path: str, first: int, row: int) -> str:
    return f"{path}, line {first + row}"
