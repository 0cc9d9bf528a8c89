"""Shared memory that has no name, so that nothing can be left behind."""

import ctypes
import mmap
import os
import tempfile
import weakref
from functools import cache

import numpy as np

from batchline.kernels import Array

_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value


class Segment:
    """A mapping of a whole file, whose `descriptor` it takes over."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close_descriptor = weakref.finalize(self, os.close, descriptor)
        self.size = os.fstat(descriptor).st_size
        self.address = self._map(None, mmap.MAP_SHARED)
        weakref.finalize(self, _libc().munmap, self.address, self.size).atexit = False

    @classmethod
    def create(cls, size: int) -> "Segment":
        """Raises OSError if the memory is not to be had. The size of /dev/shm plays no part."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("batchline")
            try:
                os.ftruncate(descriptor, size)
            except OSError:
                os.close(descriptor)
                raise
            return cls(descriptor)
        with tempfile.TemporaryFile() as file:
            file.write(bytes(size))  # a full disk is an error now, and not a SIGBUS later
            file.flush()
            return cls(os.dup(file.fileno()))

    def bytes(self) -> Array:
        """The memory, as a new array that every view of it keeps alive."""
        return np.asarray(_Exposed(self))

    def make_private(self) -> None:
        """Keep the contents and the address, but let no other process see what is written now."""
        self._map(self.address, mmap.MAP_PRIVATE | _MAP_FIXED)
        self.close_descriptor()

    def _map(self, address: int | None, flags: int) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        mapped: int = _libc().mmap(address, self.size, access, flags, self.descriptor, 0)
        if mapped == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map shared memory: {os.strerror(code)}")
        return mapped


@cache
def _libc() -> ctypes.CDLL:
    """Python's mmap would hold a descriptor as long as a batch is kept, and cannot map in place."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Exposed:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.__array_interface__ = {
            "version": 3,
            "shape": (segment.size,),
            "typestr": "|u1",
            "data": (segment.address, False),
        }
