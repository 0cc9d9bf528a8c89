"""WebDataset's tar files: neighbouring members that share a key are the fields of one sample.

Headers are read here, since `tarfile` takes twenty times as long. A name is only ever text.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from batchline.files.base import excerpt
from batchline.shards.base import Format, Survey, check_size, is_packed, unpacked
from batchline.shards.contents import Contents
from batchline.sources.arrow_types import JSON
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile

KEY = "__key__"
MAX_FIELDS = 1000
_TYPES = {"txt": pa.large_string(), "cls": pa.int64(), "json": JSON}
_RECORD = 512
_REMEDY = "Store such large samples as files of their own"
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|size|GNU\.sparse\.\w+)=([^\n]*)")
_WINDOW = 1 << 20

_Sample: TypeAlias = tuple[bytes, dict[bytes, tuple[int, int]], int]


class Tar(Format):
    name, extensions = "tar", (".tar", ".tgz")

    def survey(self, file: RangedFile) -> Survey:
        if whole := is_packed(file):
            data = unpacked(file.url, file.range(0, file.size))
            samples = _samples(file.url, lambda start, stop: data[start:stop], len(data))
        else:
            samples = _samples(file.url, lambda *span: file.range(*span).to_pybytes(), file.size)
        contents, blocks, counts = Contents(None), list[Block](), dict[bytes, list[int]]()
        start = end = rows = size = 0
        for key, fields, end in _unbroken(file.url, samples):
            rows, size = rows + 1, size + len(key) + 8
            for extension, (_, length) in fields.items():
                if (count := counts.get(extension)) is None:
                    count = counts[extension] = _new_field(file.url, len(counts))
                count[0] += 1
                count[1] += length + 8
                size += length + 8
            if end - start >= self.block_bytes and not whole:
                check_size(file.url, end - start, _REMEDY)
                blocks.append(Block(start, end, 0, rows, size))
                start, rows, size = end, 0, 0
        if rows:
            blocks.append(Block(start, file.size if whole else end, int(whole), rows, size))
        names = {_text(extension): count for extension, count in counts.items()}
        total = sum(block.rows for block in blocks)
        contents.schema = pa.schema({name: _type_of(name) for name in [KEY, *names]})
        contents.gaps = {name for name, (count, _) in names.items() if count < total}
        contents.weights.update({name: weight for name, (_, weight) in names.items()})
        contents.weights[KEY] = sum(block.size for block in blocks) - contents.weights.total()
        return Survey(blocks, contents)

    def unpack(self, file: RangedFile, head: int, block: Block, schema: Any) -> Any:
        stored = file.range(block.start, block.stop)
        data = unpacked(file.url, stored) if block.first else stored.to_pybytes()
        samples = [*_samples(file.url, lambda start, stop: data[start:stop], len(data), data)]
        columns = {}
        for name, kind in zip(schema.names, schema.types, strict=True):
            if name == KEY:
                columns[name] = pa.array([_text(key) for key, _, _ in samples], kind)
                continue
            extension = name.encode()
            spans = [fields.get(extension) for _, fields, _ in samples]
            if kind == pa.int64():
                pairs = zip(samples, spans, strict=True)
                labels = [
                    span and _label(file.url, each[0], name, data, *span) for each, span in pairs
                ]
                columns[name] = pa.array(labels, kind)
            else:
                columns[name] = _joined(memoryview(data), spans, kind)
        return pa.table(columns)

    def shared_type(self, ours: Any, theirs: Any) -> Any:
        return theirs if ours is None else ours


def _samples(
    url: str, read: Callable[[int, int], bytes], size: int, block: bytes | None = None
) -> Iterator[_Sample]:
    """Each sample's key, the place and length of each field, and the byte after the sample."""
    key, fields, end = None, dict[bytes, tuple[int, int]](), 0
    for name, start, length in _members(url, read, size, block):
        base = name.rfind(b"/") + 1
        if (dot := name.find(b".", base)) <= base:
            continue  # hidden, or with no extension: WebDataset passes over these too
        if name[:dot] != key:
            if key is not None:
                yield key, fields, end
            key, fields = name[:dot], {}
        if (extension := name[dot + 1 :].lower()) in fields or extension == b"__key__":
            raise ValueError(
                f"{url} has {excerpt(_text(name))} twice in one sample. Give each sample a key of "
                "its own, with no dot in it."
            )
        fields[extension], end = (start, length), start + -(-length // _RECORD) * _RECORD
    if key is not None:
        yield key, fields, end


def _unbroken(url: str, samples: Iterator[_Sample]) -> Iterator[_Sample]:
    """A key may come again as another sample, but not as the rest of an earlier one."""
    earlier, shared = dict[bytes, tuple[bytes, ...]](), dict[Any, tuple[bytes, ...]]()
    for sample in samples:
        key, extensions = sample[0], tuple(sample[1])
        if key in earlier and sample[1].keys().isdisjoint(earlier[key]):
            first, second = (_text(b"%b.%b" % (key, x[0])) for x in (earlier[key], extensions))
            raise ValueError(
                f"{url} has other samples between {excerpt(first)} and {excerpt(second)}, so these "
                "would be two rows. Pack each sample's files together, as with tar --sort=name."
            )
        earlier[key] = shared.setdefault(extensions, extensions)
        yield sample


def _members(
    url: str, read: Callable[[int, int], bytes], size: int, block: bytes | None
) -> Iterator[tuple[bytes, int, int]]:
    """The name, first byte and length of each regular file: of an archive, or of a `block`."""
    window, first, at = block or b"", 0, 0
    headers, extended, ended = list[int](), dict[bytes, bytes](), block is not None
    while at + _RECORD <= size:
        if at + _RECORD > first + len(window):
            _check_sums(window, headers, first)
            window, first, headers = read(at, at + _WINDOW), at, []
        here, at = at - first, at + _RECORD
        name, kind = window[here : here + 100].partition(b"\0")[0], window[here + 156]
        if not name and window.count(0, here, here + _RECORD) == _RECORD:
            ended = True  # or another archive follows, after a `cat`
            continue
        headers.append(here)
        length, ended = _number(window[here + 124 : here + 136]), block is not None
        if kind in b"xXL":
            text = read(at, at + min(length, _WINDOW))
            extended |= {b"path": text.rstrip(b"\0")} if kind == 76 else _PAX_FIELD.findall(text)
        elif kind not in b"gK":
            if window[here + 345] and window[here + 257 : here + 263] == b"ustar\0":
                name = window[here + 345 : here + 500].partition(b"\0")[0] + b"/" + name
            if extended:
                name, length = extended.pop(b"path", name), int(extended.pop(b"size", length))
            if kind in b"0\x007" and not extended and length >= 0:
                yield name, at, length
            elif kind not in b"5V":
                _check_sums(window, headers, first)
                raise ValueError(
                    f"{url} has {excerpt(_text(name))}, a link, a device or a sparse file. "
                    "Pack the data itself, as with tar --dereference --hard-dereference."
                )
            else:
                length = 0
        at += -(-length // _RECORD) * _RECORD
    _check_sums(window, headers, first)
    if at > size or not ended:
        raise ValueError("it ends too early")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.rstrip(b"\0 ").lstrip() or b"0"
    if not digits.isdigit():
        raise ValueError("a header has no size")
    return int(digits, 8)


def _check_sums(window: bytes, headers: list[int], first: int) -> None:
    records = np.frombuffer(window, np.uint8, len(window) // _RECORD * _RECORD)
    rows = records.reshape(-1, _RECORD)[np.array(headers, np.int64) // _RECORD]
    written = np.zeros(len(rows), np.uint32)
    for digits in (rows[:, 148:156] - np.uint8(ord("0"))).T:
        written = np.where(digits < 8, written * 8 + digits, written)
    rows[:, 148:156] = ord(" ")
    if (wrong := rows.sum(1, dtype=np.uint32) != written).any():
        raise ValueError(f"the header at byte {first + headers[wrong.argmax()]} has a wrong sum")


def _new_field(url: str, known: int) -> list[int]:
    if known == MAX_FIELDS:
        raise ValueError(
            f"{url} has over {MAX_FIELDS:,} extensions, each of which would be a column. A key "
            "ends at its first dot, so rename the members."
        )
    return [0, 0]


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _type_of(name: str) -> Any:
    last = name.rpartition(".")[2]
    return pa.large_string() if name == KEY else _TYPES.get(last, pa.large_binary())


def _label(url: str, key: bytes, name: str, data: bytes, start: int, length: int) -> int:
    try:
        return int(text := data[start : start + length])
    except ValueError:
        raise ValueError(
            f"{url}: {excerpt(f'{_text(key)}.{name}')} holds {excerpt(text)}, which is no "
            "integer. Correct it, or leave the column out with columns=."
        ) from None


def _joined(data: memoryview, spans: list[tuple[int, int] | None], kind: Any) -> Any:
    """Text is not checked here, so that a bad one costs only its own sample."""
    offsets = np.cumsum([0, *(span[1] if span else 0 for span in spans)], dtype=np.int64)
    values = b"".join([data[start : start + length] for start, length in filter(None, spans)])
    present = np.packbits([*map(bool, spans)], bitorder="little")
    buffers = [*map(pa.py_buffer, (present, offsets, values))]
    array = pa.Array.from_buffers(getattr(kind, "storage_type", kind), len(spans), buffers)
    return pa.ExtensionArray.from_storage(kind, array) if kind == JSON else array
