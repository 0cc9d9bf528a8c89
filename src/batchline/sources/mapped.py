"""Pickling memory-mapped arrays as their place in a file."""

import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from batchline.kernels import Array


class _Identity(NamedTuple):
    """What tells a file from one that has taken its place."""

    size: int
    modified: int
    inode: int
    host: str

    @classmethod
    def of(cls, file: str | os.PathLike[str] | int) -> "_Identity":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, os.uname().nodename)

    def matches(self, other: "_Identity") -> bool:
        """Inodes count on one host only: another may see the same file under another number."""
        return self == other if self.host == other.host else self[:2] == other[:2]


def map_file(path: str | os.PathLike[str]) -> Array:
    """A file's bytes, mapped read-only. Views of the result can be pickled `by_reference`."""
    with open(path, "rb") as file:
        identity = _Identity.of(file.fileno())
        if not identity.size:
            return np.empty(0, np.uint8)  # there is no such thing as an empty mapping
        mapping = np.memmap(file, mode="r")
    mapping.identity = identity  # type: ignore[attr-defined]
    return mapping


def by_reference(arrays: Sequence[Array]) -> list[Any]:
    """Stand-ins that unpickle as `arrays`, and carry a path for each that is mapped from a file.

    If that path no longer holds what is mapped, the data itself travels. If it changes later,
    unpickling raises.
    """
    files: dict[int, _Recipe | None] = {}
    mapped_paths = cache(_mapped_paths)
    stand_ins: list[Any] = []
    for array in arrays:
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if id(root) not in files:
            files[id(root)] = _file_recipe(root, mapped_paths)
        if (file := files[id(root)]) and array.size:
            offset = root.offset + array.ctypes.data - root.ctypes.data
            stand_ins.append(
                _Recipe(np.ndarray, array.shape, array.dtype, file, offset, array.strides)
            )
        else:
            stand_ins.append(np.asarray(array))
    return stand_ins


class _Recipe:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.recipe = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def _file_recipe(root: Any, mapped_paths: Callable[[], dict[range, str]]) -> _Recipe | None:
    """How to map `root`'s file again. None if no file is known to hold its data."""
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        return None
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None
    path = os.path.realpath(root.filename)
    identity = _Identity.of(path)
    if hasattr(root, "identity"):
        unchanged = root.identity == identity
    else:  # the user mapped it, so only the system knows which file that was
        address = root.ctypes.data
        unchanged = any(address in span for span, name in mapped_paths().items() if name == path)
    return _Recipe(_map_again, path, identity) if unchanged else None


def _mapped_paths() -> dict[range, str]:
    """Where each file that this process has mapped is now, by address. Empty without /proc."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            entries = [line.rstrip(b"\n").split(maxsplit=5) for line in maps]
    except OSError:
        return {}
    return {
        range(*(int(end, 16) for end in entry[0].split(b"-"))): os.fsdecode(entry[5])
        for entry in entries
        if len(entry) == 6
    }


# Each mapping holds a file descriptor, so the columns of one file share one.
_mappings: weakref.WeakValueDictionary[tuple[str, _Identity], Any] = weakref.WeakValueDictionary()


def _map_again(path: str, identity: _Identity) -> Array:
    mapping: Any = _mappings.get((path, _Identity.of(path)))
    if mapping is None:
        mapping = map_file(path)
    if not (mapping.size and identity.matches(mapping.identity)):
        raise OSError(f"{path} has changed since this dataset was pickled. Open it again.")
    _mappings[path, mapping.identity] = mapping
    return mapping  # type: ignore[no-any-return]
