"""Cutting JSON text into records: one on each line, or the items of an array of any size."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchline.files.base import excerpt
from batchline.files.text import Block
from batchline.kernels import Array

MAX_DEPTH = 32
ADVICE = "Name the key of a document's records with field=, or save it as an array of records."
_STRING = re.compile(rb'"[^"\\]*+(?>\\.[^"\\]*+)*+"')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_FIRST_ITEM, _NEXT_ITEM = re.compile(rb"\s*(?={)"), re.compile(rb"\s*,\s*(?={)")


class Record(NamedTuple):
    line: int
    text: bytes
    values: dict[str, Any]


def array_items(chunks: Iterator[Block], field: str | None) -> Iterator[tuple[Block, list[int]]]:
    """The items of the document's array, or of the one under `field`, as JSON Lines.

    With each block come the lines of the file on which its records start.
    """
    level = 1 if field is None else 2  # the depth within that array
    data, line, depth, ended, keys = b"", 1, 0, False, list[str | None]()
    expected = None  # within the array, what leads up to the next item
    for chunk in chunks:
        path, data, start, items, lines = chunk.path, data + chunk.data, 0, [], []
        ends, depths = _brackets(data)
        shallow = (depths := depths + depth) <= level
        for end, after in zip(ends[shallow].tolist(), depths[shallow].tolist(), strict=True):
            text, start = data[start:end], end
            if ended:
                raise _misfit(path, line, text, "comes after the end of the document")
            if expected and (gap := expected.match(text)):
                items.append(text[gap.end() :].replace(b"\n", b"\r"))
                lines.append(line + gap[0].count(b"\n"))
                Block(items[-1], lines[-1], path).check_size()
                expected = _NEXT_ITEM
            elif expected and text.strip() != b"]":
                raise _misfit(path, line, text, "is not the array's next object, or its end")
            elif depth < after == level and text.endswith(b"["):
                keys.append(_load(path, line, [b"null", *_STRING.findall(text)][-1]))
                expected = _FIRST_ITEM if keys[-1] == field else None
            else:
                expected = None
            line, depth, ended = line + text.count(b"\n"), after, after <= 0
        yield Block(b"\n".join([*items, b""]), line, path), lines
        Block(data := data[start:], line, path).check_size()
    if depth or data.strip():
        raise _misfit(path, line, data, "ends the file, which is cut short or damaged")
    if keys.count(field) != 1:
        raise ValueError(f"{path} has arrays under {excerpt(keys, 300)}. field= must name one.")


def load_records(path: str, data: bytes, lines: Sequence[int]) -> Iterator[Record]:
    """What Python makes of JSON Lines, which stand on these `lines` of a file."""
    for line, text in zip(lines, data.split(b"\n"), strict=False):
        if text and not text.isspace():
            if type(values := _load(path, line, text)) is not dict:
                what = "an array, not an object" if type(values) is list else "not an object"
                raise _misfit(path, line, text, f"is {what}")
            yield Record(line, text, values)


def _load(path: str, line: int, text: bytes) -> Any:
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH and (_brackets(text)[1] > MAX_DEPTH).any():
        raise ValueError(
            f"{path}, line {line}: this is nested deeper than the limit of {MAX_DEPTH} levels. "
            "Flatten it."
        )
    try:
        value = _DECODER.decode(text.decode())
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # raises for half a pair
    except ValueError as error:
        reason = getattr(error, "msg", None) or getattr(error, "reason", error)
        raise _misfit(path, line, text, f"is not a JSON Lines record ({reason})") from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _brackets(text: bytes) -> tuple[Array, Array]:
    """The offset just past each bracket that is outside strings, and the depth there."""
    codes = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    curly = codes | 0x20  # [ and { differ in that bit
    offsets = np.flatnonzero((curly == ord("{")) | (curly == ord("}")))
    offsets = offsets[np.flatnonzero(codes == ord('"')).searchsorted(offsets) % 2 == 0]
    return offsets + 1, np.where(curly[offsets] == ord("{"), 1, -1).cumsum()


def _misfit(path: str, line: int, text: bytes, problem: str) -> ValueError:
    shown = text.lstrip(b", \t\r\n")
    line += text.count(b"\n", 0, len(text) - len(shown))
    return ValueError(
        f"{path}, line {line}: {excerpt(shown[:200].decode(errors='replace').rstrip())} {problem}. "
        f"Each line, or each item of an array, must be one whole object. {ADVICE}"
    )
