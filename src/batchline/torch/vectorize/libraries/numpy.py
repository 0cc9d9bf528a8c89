"""`np.load`, which spends most of its time on evaluating the header as Python."""

import os
import re
from functools import lru_cache
from pathlib import PosixPath
from typing import Any

import numpy as np

from batchline.kernels import Array

_PEEK_BYTES = 512  # enough for the header of any array of plain numbers

# The header that NumPy writes for an array of plain numbers in C order.
_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '([<|][biuf][1248])', 'fortran_order': False, "
    rb"'shape': \((\d+,|\d+(?:, \d+)+)\), \} *\n",
    re.DOTALL,
)


def load(file: Any, *args: Any, **options: Any) -> Any:
    """As `np.load`, which it leaves everything to but plain numbers in a file with a name."""
    if type(file) in (str, PosixPath) and not args and options.keys() <= {"allow_pickle"}:
        try:
            if (array := _read(os.fspath(file))) is not None:
                return array
        except (OSError, ValueError, TypeError, MemoryError):
            pass  # the real one says it in its own words
    return np.load(file, *args, **options)


def _read(path: str) -> Array | None:
    if not path.endswith(".npy"):
        return None
    descriptor = os.open(path, os.O_RDONLY)
    try:
        start = os.pread(descriptor, _PEEK_BYTES, 0)
        size = 10 + int.from_bytes(start[8:10], "little")
        if not (layout := _layout(start[:size])):
            return None
        array = np.empty(*layout)
        return array if os.preadv(descriptor, [array.data], size) == array.nbytes else None
    finally:
        os.close(descriptor)


@lru_cache(maxsize=4096)
def _layout(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    if not (found := _HEADER.fullmatch(header)):
        return None
    return tuple(map(int, found[2].rstrip(b",").split(b","))), np.dtype(found[1].decode())


STAND_INS = {np.load: load} if hasattr(os, "preadv") else {}
