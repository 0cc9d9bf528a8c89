"""Getting at a file's bytes, whatever format they are in."""

import gzip
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from batchline.kernels import Array
from batchline.sources.mapped import map_file

_CODECS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9]1AY&SY", "zstd": rb"\x28\xb5\x2f\xfd|P\*M\x18"}
LINE_BYTES = 1 << 16


class File:
    """The bytes of the local file `name`, or `data` that came from elsewhere under that name."""

    def __init__(self, name: str, data: bytes | None = None) -> None:
        self.name, self._data = name, data
        with self.open() as stored:
            self.size, self.start = stored.size(), stored.read(16)
        self.compression = next((c for c in _CODECS if re.match(_CODECS[c], self.start)), None)
        self.mapping: Array | None = None
        self.position = 0
        """How many of the stored bytes have been read."""
        self.detected: dict[str, Any] = {}
        """What reading has found out."""

    def open(self) -> Any:
        """A pyarrow file of the bytes as they are stored."""
        return pa.OSFile(self.name) if self._data is None else pa.BufferReader(self._data)

    def buffer(self) -> Any:
        """All the bytes in place. For a local file, they lie in `mapping`."""
        if self._data is None and self.mapping is None:
            self.mapping = map_file(self.name)
        return pa.py_buffer(self.mapping if self._data is None else self._data)

    def unpack(self, size: Callable[[], int]) -> Iterator[bytes]:
        """About `size()` bytes at a time, up to a line end if one is near."""
        with self.open() as stored:
            stream: io.BufferedIOBase
            if self.compression == "gzip":  # pyarrow refuses the zeros that some writers pad with
                stream = gzip.GzipFile(fileobj=stored, mode="rb")
            else:
                stream = io.BufferedReader(pa.input_stream(stored, self.compression))
            while data := stream.read(size()) + stream.readline(LINE_BYTES):
                self.position = stored.tell()
                yield data
