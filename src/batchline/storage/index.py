"""The index: which files there are, and where their blocks lie. It is data, in one Arrow file.

It has a row for each file, with a list of that file's blocks, and nothing for a sample. What holds
for all files is JSON in its metadata, beside the version and a checksum.
"""

import hashlib
import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchline.kernels import Indices
from batchline.storage.stores import Entry

VERSION = 1
_KEY = b"batchline.index"


class Block(NamedTuple):
    """Rows that are fetched together.

    Attributes:
        start: Its first byte in the file.
        stop: The byte after its last.
        first: The number of its first row group, record batch or line, where a format needs that.
        rows: How many it has.
        size: Its bytes once it is unpacked, with all its columns, or a guess.
    """

    start: int
    stop: int
    first: int
    rows: int
    size: int


_BLOCKS = pa.large_list(pa.struct([(name, pa.int64()) for name in Block._fields]))
_TEXT, _NUMBER = pa.large_binary(), pa.int64()
_SCHEMA = pa.schema(
    {"name": _TEXT, "size": _NUMBER, "version": _TEXT, "head": _NUMBER, "blocks": _BLOCKS}
)


class Index:
    """Files by their names below some folder, and their blocks, which are numbered throughout.

    A file's `head` is how many of its bytes describe the rest, and must be read with any block.
    """

    def __init__(self, files: Any, about: dict[str, Any]) -> None:
        self._files, self.about = files, about
        self._ends: Indices = files["blocks"].offsets.to_numpy()[1:]
        self._blocks = [part.to_numpy() for part in files["blocks"].values.flatten()]

    @classmethod
    def of(
        cls,
        folder: str,
        entries: Sequence[Entry],
        heads: Sequence[int],
        blocks: Sequence[Any],
        about: dict[str, Any],
    ) -> Self:
        """`blocks` has, for each file, a list of `Block`s or an array with a row for each."""
        arrays = [np.array(some, np.int64).reshape(-1, len(Block._fields)) for some in blocks]
        fields = pa.StructArray.from_arrays([*np.concatenate(arrays).T.copy()], Block._fields)
        lists = pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), fields)
        return cls(pa.record_batch([*_listed(folder, entries), heads, lists], _SCHEMA), about)

    @classmethod
    def from_bytes(cls, data: Any, url: str) -> Self:
        try:
            file = pa.ipc.open_file(data)
            header = json.loads(file.schema.metadata[_KEY])
            if header["version"] <= VERSION:
                if file.schema != _SCHEMA:
                    raise ValueError
                (files := file.get_batch(0)).validate(full=True)
                index = cls(files, header["about"])
                if index._checksum() != header["checksum"] or not index._is_sound():
                    raise ValueError
                return index
        except (pa.ArrowException, LookupError, OSError, TypeError, ValueError):
            raise ValueError(
                f"{url} is damaged, or is not an index. Write it again with `batchline index`."
            ) from None
        raise ValueError(
            f"{url} is an index of version {header['version']}, and this batchline reads up to "
            f"{VERSION}. Upgrade batchline."
        )

    def to_bytes(self) -> Any:
        header = {"version": VERSION, "checksum": self._checksum(), "about": self.about}
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, _SCHEMA.with_metadata({_KEY: json.dumps(header)})) as writer:
            writer.write_batch(self._files)
        return sink.getvalue()

    def __len__(self) -> int:
        """The number of files."""
        return len(self._files)

    def of_blocks(self, field: str) -> Indices:
        """One field of `Block`, for each."""
        return self._blocks[Block._fields.index(field)]  # type: ignore[no-any-return]

    def block(self, number: int) -> tuple[int, Block]:
        """The number of a block's file, and the block."""
        file = int(self._ends.searchsorted(number, "right"))
        return file, Block(*[field.item(number) for field in self._blocks])

    def entry(self, folder: str, file: int) -> Entry:
        name, size, version = (self._files.column(n)[file].as_py() for n in range(3))
        return Entry(folder + _decoded(name), size, _decoded(version))

    def head(self, file: int) -> int:
        return int(self._files["head"][file].as_py())

    def relisted(self, folder: str, entries: Sequence[Entry], is_copy: bool) -> Self | None:
        """This index for `entries`, if they are its files. A copy has versions of its own."""
        listed = _listed(folder, entries)
        if listed[: 3 - is_copy] != self._files.columns[: 3 - is_copy]:
            return None
        return type(self)(pa.record_batch([*listed, *self._files.columns[3:]], _SCHEMA), self.about)

    def digest(self) -> str:
        """Of the files' names and sizes, and of each block's rows. It may never change."""
        digest = hashlib.sha256()
        sizes = self._files["size"].to_numpy()
        for part in (*_flat(self._files["name"]), sizes, self._ends, self.of_blocks("rows")):
            digest.update(part.data)
        return digest.hexdigest()[:32]

    def _checksum(self) -> int:
        checksum = zlib.crc32(json.dumps(self.about).encode())
        texts = (*_flat(self._files["name"]), *_flat(self._files["version"]))
        numbers = (self._files[name].to_numpy() for name in ("size", "head"))
        for part in (*texts, *numbers, self._ends, *self._blocks):
            checksum = zlib.crc32(part.data, checksum)
        return checksum

    def _is_sound(self) -> bool:
        """Whether its numbers can be counts and places, and no name leads out of the folder."""
        ends, names = _flat(self._files["name"])
        steps = b"/%b/" % np.insert(names, ends[:-1], ord("/")).tobytes()
        return b"/../" not in steps and all(field.min(initial=0) >= 0 for field in self._blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files, self.about)


def _listed(folder: str, entries: Sequence[Entry]) -> list[Any]:
    names = [entry.url[len(folder) :].encode(errors="surrogateescape") for entry in entries]
    sizes, versions = [entry.size for entry in entries], [entry.version for entry in entries]
    return [pa.array(names, _TEXT), pa.array(sizes, _NUMBER), pa.array(versions, _TEXT)]


def _decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def _flat(texts: Any) -> tuple[Indices, Any]:
    """Where each text ends, and their bytes."""
    ends = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1)[1:]
    return ends, np.frombuffer(texts.buffers()[2], np.uint8, ends[-1])
