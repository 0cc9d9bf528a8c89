"""Text in any encoding, as blocks of UTF-8."""

import codecs
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from batchline.files.base import excerpt
from batchline.files.opening import File

BLOCK_BYTES = 2 << 20
MAX_ROW_BYTES = 64 << 20
Limit: TypeAlias = tuple[int, str, str]
"""A number of bytes, what may not exceed it, and the remedy."""
EndOf: TypeAlias = Callable[[bytes], int]
"""Tells where the last whole row of some text ends."""
_LONG_ROW = "Look for a quote that never closes or for missing line ends, or in JSON pass field="
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip, zstd or bzip2",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}
# On a few words, one encoding looks as good as another. So a rarer one must win by this margin.
_LATIN = {"cp1252": 0, "cp1250": 0.05, "cp1254": 0.05, "mac-roman": 0.05}
_SCRIPTS = {"cp1251": 0.05, "cp1253": 0.05, "cp932": 0.05, "big5hkscs": 0.05}
_SCRIPTS |= {"cp949": 0.1, "euc_jis_2004": 0.16}
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")


class Block(NamedTuple):
    """A stretch of a file's text."""

    data: bytes
    line: int
    """The number of its first line, from 1."""
    path: str

    def line_at(self, offset: int) -> int:
        return self.line + count_lines(self.data[:offset])

    def where(self, offset: int = 0) -> str:
        return f"{self.path}, line {self.line_at(offset)}"

    def after(self, offset: int) -> "Block":
        """The text from `offset` on."""
        return Block(self.data[offset:], self.line_at(offset), self.path)

    def check_size(self, end_of: EndOf = lambda data: 0, limit: Limit | None = None) -> None:
        """Raise unless the row that starts here ends within the limit. By default, it is all."""
        most, what, remedy = limit or (MAX_ROW_BYTES, "this row", _LONG_ROW)
        if len(self.data) > most and not end_of(self.data[: most + 1]):
            raise ValueError(
                f"{self.where()}: {what} is over the limit of {most >> 20} MiB. {remedy}."
            )


class TextFile:
    """A file's text. Its `encoding` stays None for as long as all of it has been ASCII.

    If that has to be guessed, `warnings` gains one that says so.
    """

    def __init__(self, file: File, encoding: str | None, warnings: dict[str, str]) -> None:
        self.file, self.path, self._warnings = file, file.name, warnings
        self.encoding, self._guessed = encoding and codecs.lookup(encoding).name, not encoding
        self.scale = 1
        """Later blocks are this many times the usual size."""
        file.detected.setdefault("encoding", self.encoding or "utf-8")
        file.detected |= {"gzipped": file.compression == "gzip", "compression": file.compression}

    def chunks(self) -> Iterator[Block]:
        """The whole text, in blocks that may end within a line."""
        line, decoder, only_cr = 1, None, None
        try:
            for number, data in enumerate(self.file.unpack(lambda: BLOCK_BYTES * self.scale)):
                for magic, what in () if number else _NOT_TEXT.items():
                    if data.startswith(magic):
                        raise ValueError(f"{self.path} is {what}.")
                if not self.encoding and (not data.isascii() or (not number and _has_zeros(data))):
                    self._detect(data, line)
                elif self._guessed and self.encoding in _LATIN and _is_utf8(data):
                    raise UnicodeError  # these would make letters of it
                data = data if number else data.removeprefix(codecs.BOM_UTF8)  # whatever follows
                if self.encoding:
                    decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                    if self.encoding != "utf-8" or decoder.getstate()[0] or not _is_valid(data):
                        data = decoder.decode(data).encode()
                data = data if number else data.removeprefix(codecs.BOM_UTF8)
                if only_cr is None and (b"\n" in data or b"\r" in data[:-1]):
                    only_cr = b"\n" not in data
                if only_cr:
                    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                yield Block(data, line, self.path)
                line += count_lines(data)
            if decoder:
                decoder.decode(b"", True)
        except (OSError, EOFError, zlib.error) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{self.path}, line {line} or later: the {self.file.compression} data is cut short "
                f"or damaged ({error}). Fetch the file again."
            ) from None
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise ValueError(
                f"{self.path}, line {line}: this is not valid {self.encoding}. The file is "
                "damaged or cut short, or encoding= must name another encoding."
            ) from None

    def blocks(self, chunks: Iterable[Block] | None = None) -> Iterator[Block]:
        """The text of `chunks`, by default all, in blocks of whole lines with their line ends."""
        rest = yield from recut(chunks or self.chunks(), lambda data: data.rfind(b"\n") + 1)
        if rest.data.endswith(bytes(16)):
            raise ValueError(
                f"{rest.where()}: the file ends in zero bytes, as a tar archive or an unfinished "
                "copy does. Unpack it, or fetch it again."
            )
        if data := rest.data.removesuffix(b"\x1a"):  # DOS ends files so
            yield rest._replace(data=data + b"\n")
        elif rest.line == 1:
            raise ValueError(f"{self.path} is empty")

    def _detect(self, data: bytes, line: int) -> None:
        self.encoding = "utf-8"
        if _is_utf8(data) and not _has_zeros(data):
            return
        cells = [cell for cell in re.split(rb'[,;"\t\r\n]', data) if not cell.isascii()]
        wide = data[: min(len(data) // 4 * 4, 4096)]  # whole characters; chardet wants several
        name = _guess(wide * 4 if _has_zeros(data) else b" ".join(dict.fromkeys(cells)))
        if name in _WIDE or (cells and not _is_utf8(data)):
            self.encoding = self.file.detected["encoding"] = name
        if self.encoding not in ("utf-8", *_WIDE):
            line += count_lines(data[: data.find(cells[0])])
            words = [word for cell in cells[:9] for word in cell.split() if not word.isascii()]
            warning = (
                f"{self.path}, line {line}: this is not UTF-8, and is read as {name}, which gives "
                f"{excerpt(b' '.join(words[:9]).decode(name, 'replace'))}. Confirm that with "
                f"encoding={name!r}, or name another."
            )
            self._warnings.setdefault(f"encoding {name}", warning)


def recut(
    blocks: Iterable[Block],
    end_of: EndOf,
    limit: Limit | None = None,
    may_end: Callable[[bytes], object] = bool,
) -> Generator[Block, None, Block]:
    """`blocks`, cut again so that each ends where `end_of` says.

    Returns what is left over, and does so early unless that `may_end` well with more text.
    """
    block, rest, end = Block(b"", 1, ""), Block(b"", 1, ""), 0
    for block in blocks:
        if rest.data:
            if not may_end(rest.data):
                return rest
            block = rest._replace(data=rest.data + block.data)
        block.check_size(end_of, limit)
        end = end_of(block.data)
        yield block._replace(data=block.data[:end])
        rest = block.after(end) if end < len(block.data) else block._replace(data=b"")
    return block.after(end)


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _guess(sample: bytes) -> str:
    import chardet

    # Other scripts have runs of such bytes. Alone, an Italian è would pass for a Russian word.
    margins = _LATIN | (_SCRIPTS if re.search(rb"[\x80-\xff]{2}", sample) else {})
    options: Any = {"include_encodings": [*margins, "gb18030", *_WIDE], "compat_names": False}
    found: Any = chardet.detect_all(sample, ignore_threshold=True, **options)
    scores = [(g["confidence"] - margins.get(g["encoding"], 0), g["encoding"] or "") for g in found]
    return codecs.lookup(max((0, "cp1252"), *scores)[1] or "cp1252").name


def _has_zeros(data: bytes) -> bool:
    """UTF-16 has them, and may yet be valid as UTF-8."""
    return b"\0" in data[:1024]


def _is_utf8(data: bytes) -> bool:
    """Whether most of what is not ASCII is UTF-8. If some is not, the file is damaged."""
    if _is_valid(data):
        return not data.isascii()
    text = data.decode(errors="replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _is_valid(data: bytes) -> bool:
    """Whether all of it is UTF-8. Arrow tells that ten times as fast as Python decodes."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
