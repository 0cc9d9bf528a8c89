"""Telling which encoding a text file is in.

General detectors always answer, and on a few words they often answer wrongly. These rules know
only the encodings that they can recognise, and say so when the bytes could be anything else.
"""

import codecs
import re

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NON_ASCII_LINE = re.compile(rb"(?<![^\n])[^\n\x80-\xff]*+[\x80-\xff][^\n]*")
_RUN = re.compile(r"([A-Za-z]?)([^\x00-\x7f]+)(?=([A-Za-z]?))")
_PUNCTUATION = "\xa0\xad‘’“”„«»–—…•·´°ºª®©™€£"  # noqa: RUF001
_TURKISH = {*"ðýþÐÝÞ"}  # in cp1252 these are Icelandic, but cp1254 has common letters there
_SAMPLE_BYTES = 1 << 16
_PLAUSIBLE = 0.9


def announced_encoding(start: bytes) -> str | None:
    """The encoding that a file's first bytes show, by a byte-order mark or by UTF-16's zeros."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0:1024:2].count(0), start[1:1024:2].count(0)
    if max(even, odd) > max(1, min(len(start), 1024) // 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def has_utf8(data: bytes) -> bool:
    """Whether `data` has UTF-8 beyond ASCII, and more of it than chance would give."""
    text = _sample(data).decode("utf-8", "replace")
    wide = len(text) - len(text.encode("ascii", "ignore"))
    return wide > 0 and 2 * text.count("\ufffd") <= wide


def legacy_encoding(data: bytes) -> str | None:
    """cp1252 or GB 18030, which includes GBK, if `data` makes sense in exactly one of them."""
    sample = _sample(data)
    western, chinese = _is_western(sample), _is_chinese(sample)
    return None if western == chinese else "cp1252" if western else "gb18030"


def _sample(data: bytes) -> bytes:
    return b"\n".join(_NON_ASCII_LINE.findall(data))[:_SAMPLE_BYTES]


def _is_western(sample: bytes) -> bool:
    """Western text has its accents one or two at a time, among plain letters."""
    runs = _RUN.findall(sample.decode("cp1252", "replace"))
    return sum(_is_western_run(*run) for run in runs) >= _PLAUSIBLE * len(runs)


def _is_western_run(before: str, run: str, after: str) -> bool:
    if "\ufffd" in run or _TURKISH & {*run} or (before.islower() and run[0].isupper()):
        return False
    if not (letters := run.strip(_PUNCTUATION)):
        return True
    if letters.isalpha():
        return len(letters) <= (3 if before or after else 1)
    return len(letters) == 1 and not (before and after)


def _is_chinese(sample: bytes) -> bool:
    """Chinese text keeps to the common characters and the punctuation of GB 2312."""
    text = sample.decode("gb18030", "replace")
    codes = [char.encode("gb18030") for char in text if not char.isascii()]
    rows = [code[0] for code in codes if len(code) == 2 and code[1] > 0xA0]
    common = [row for row in rows if 0xB0 <= row <= 0xD7]
    korean = len(common) >= 4 and sum(row <= 0xC8 for row in common) > 0.95 * len(common)
    known = len(common) + sum(0xA1 <= row <= 0xA3 for row in rows)
    return not korean and known >= _PLAUSIBLE * len(codes)
