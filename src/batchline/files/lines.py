"""Text without a header: a row for each line, or for each sentence of a word-per-line file."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain

import pyarrow as pa

from batchline.files.base import Piece, Reader, excerpt, name_row
from batchline.files.casting import blank_out, convert
from batchline.files.opening import File
from batchline.files.text import Block, TextFile, recut
from batchline.sources.arrow_types import lists_of

# Each of these is held until its end is seen, and takes many times its size.
BLANKS_LIMIT = 4 << 20, "this run of blank lines", "Remove it"
SENTENCE_LIMIT = 4 << 20, "this sentence", "Put a blank line after each sentence"

CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NO_WORD = re.compile(rb"\d+[-.]\d+")  # the id of a multiword token, or of an empty node
_NOTE = re.compile(rb"# [\w.]+ = ")
_DOCUMENT = b"-DOCSTART-"


class Lines(Reader[None]):
    """Plain text: a row for each line. Only the blank lines that end a file are left out."""

    def pieces(self, file: File) -> Iterator[Piece]:
        names = [*(self.options.names or ["text"])]
        if len(names) != 1:
            raise ValueError(f"plain text has one column, not {len(names)}. Pass format='csv'.")
        self.check_columns(file.name, file.name, names)
        text = TextFile(file, self.options.encoding, self.warnings)
        for block in recut(text.blocks(), _end_of_text, BLANKS_LIMIT):
            lines = block.data.replace(b"\r\n", b"\n").split(b"\n")[:-1]
            table = pa.table([pa.array(lines, pa.large_string())], names)
            where = partial(name_row, file.name, range(block.line, block.line + len(lines)))
            yield Piece(table, where)


class Conll(Reader[None]):
    """A word and its labels on each line, and a blank line after each sentence."""

    def pieces(self, file: File) -> Iterator[Piece]:
        text = TextFile(file, self.options.encoding, self.warnings)
        rows = (row.rstrip() for block in text.blocks() for row in block.data.split(b"\n"))
        first = next((row for row in rows if row and not row.startswith((b"#", _DOCUMENT))), None)
        if first is None:
            raise ValueError(f"{file.name} has no words")
        mark = b"\t" if b"\t" in first else None
        width = len(first.split(mark))
        universal = width == len(CONLL_U) and first[:1].isdigit()
        usual = ["words", *(f"column_{number}" for number in range(2, width)), "tags"][:width]
        names = [*(self.options.names or (CONLL_U if universal else usual))]
        if len(names) != width:
            raise ValueError(f"{file.name} has {width} fields a word, but names= has {len(names)}")
        self.check_columns(file.name, file.name, names)
        blocks = chain(text.blocks(), [Block(b"\n\n", 1, file.name)])
        for block in recut(blocks, _end_of_sentences, SENTENCE_LIMIT):
            words, lengths = _words(block, mark, width, universal)
            where, columns = partial(name_row, file.name, [*lengths]), {}
            for number, name in enumerate(names):
                items = pa.array([word[number] for word in words], pa.string())
                numeric = universal and CONLL_U[number] in ("id", "head")
                lists = lists_of(blank_out(items, ["_"]) if numeric else items, [*lengths.values()])
                columns[name] = convert(name, lists, list[int], where) if numeric else lists
            yield Piece(pa.table(columns), where)


def _end_of_text(data: bytes) -> int:
    filled = len(data.rstrip())
    return filled and max(filled, data.find(b"\n", filled) + 1)


def _end_of_sentences(data: bytes) -> int:
    return match.end() if (match := re.match(rb"(?s).*\n[ \t\r]*+\n", data)) else 0


def _words(
    block: Block, mark: bytes | None, width: int, universal: bool
) -> tuple[list[list[bytes]], Counter[int]]:
    """The fields of each word, and the length of each sentence by its first line."""
    words, lengths, start = [], Counter[int](), 0
    for line, row in enumerate(map(bytes.rstrip, block.data.split(b"\n")), block.line):
        fields = row.split(mark)
        # Since # is also a word, a comment must stand above its sentence and look like no word.
        comment = not start and row.startswith(b"#") and (len(fields) != width or _NOTE.match(row))
        if not row or comment or row.startswith(_DOCUMENT):
            start = 0
        elif len(fields) != width:
            raise ValueError(
                f"{block.path}, line {line}: {excerpt(row[:200].decode(errors='replace'))} has "
                f"{len(fields)} fields, but the first word has {width}. Mend this line."
            )
        elif not (universal and _NO_WORD.fullmatch(fields[0])):
            start = start or line
            words.append(fields)
            lengths[start] += 1
    return words, lengths
