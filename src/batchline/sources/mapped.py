"""Pickling memory-mapped arrays as their place in a file."""

import mmap
import os
import platform
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from batchline.kernels import Array

_MAPS = "/proc/self/maps"
_COMPARED_BYTES = 1 << 22


class _Identity(NamedTuple):
    """What tells a file from one that has taken its place."""

    size: int
    modified: int
    inode: int
    host: str

    @classmethod
    def of(cls, file: str | os.PathLike[str] | int) -> "_Identity":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, platform.node())

    def matches(self, other: "_Identity") -> bool:
        """Inodes count on one host only: another may see the same file under another number."""
        return self == other if self.host == other.host else self[:2] == other[:2]


def map_file(path: str | os.PathLike[str]) -> Array:
    """A file's bytes, mapped read-only. Views of the result can be pickled `by_reference`."""
    import pyarrow as pa  # Python's own mmap keeps a file descriptor open, and those run out

    with pa.memory_map(os.fspath(path)) as file:
        identity, data = _Identity.of(file.fileno()), file.read_buffer()
    if not identity.size:
        return np.empty(0, np.uint8)  # there is no such thing as an empty mapping
    mapping: Any = np.ndarray.__new__(np.memmap, data.size, np.uint8, data)
    mapping.filename, mapping.offset, mapping.mode = os.path.abspath(path), 0, "r"
    mapping.identity = identity
    return mapping  # type: ignore[no-any-return]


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
    is_mapped = hasattr(root, "identity") or isinstance(root.base, mmap.mmap)
    if not (is_mapped and isinstance(root, np.memmap)):
        return None
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None
    path = os.path.realpath(root.filename)
    identity = _Identity.of(path)
    if hasattr(root, "identity"):
        unchanged = root.identity == identity
    elif paths := mapped_paths():  # the user mapped it, so only the system knows which file it was
        address = root.ctypes.data
        unchanged = any(address in span for span, name in paths.items() if name == path)
    elif (unchanged := _holds(path, root)) and root.mode == "r":
        vars(root)["identity"] = identity
    return _Recipe(_map_again, path, identity) if unchanged else None


def _holds(path: str, mapping: Any) -> bool:
    """Whether the file has the bytes that are mapped. Only Linux can tell without reading it."""
    mapped = np.asarray(mapping).ravel("K").view(np.uint8)
    with open(path, "rb") as file:
        file.seek(mapping.offset)
        return all(
            file.read(len(part := mapped[start : start + _COMPARED_BYTES])) == part.tobytes()
            for start in range(0, len(mapped), _COMPARED_BYTES)
        )


def _mapped_paths() -> dict[range, str]:
    """Where each file that this process has mapped is now, by address. Empty without /proc."""
    try:
        with open(_MAPS, "rb") as maps:
            entries = [line.rstrip(b"\n").split(maxsplit=5) for line in maps]
    except OSError:
        return {}
    return {
        range(*(int(end, 16) for end in entry[0].split(b"-"))): os.fsdecode(entry[5])
        for entry in entries
        if len(entry) == 6
    }


# A process has only so many mappings, so the columns of one file share one.
_mappings: weakref.WeakValueDictionary[tuple[str, _Identity], Any] = weakref.WeakValueDictionary()


def _map_again(path: str, identity: _Identity) -> Array:
    mapping: Any = _mappings.get((path, _Identity.of(path)))
    if mapping is None:
        mapping = map_file(path)
    if not (mapping.size and identity.matches(mapping.identity)):
        raise OSError(f"{path} has changed since this dataset was pickled. Open it again.")
    _mappings[path, mapping.identity] = mapping
    return mapping  # type: ignore[no-any-return]
