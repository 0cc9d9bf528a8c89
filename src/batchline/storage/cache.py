"""One bounded folder that all processes of a machine share, and that any of them may die in.

All coordination is by `flock`, which the kernel releases when its holder dies.

- A file is written under the folder's lock, to one draft, and renamed. So the folder holds only
  whole files, and a draft that the next writer replaces.
- The file `used` is never less than what the folder holds: it rises before a write, and falls only
  when the folder has been counted. That happens when it seems full.
- A mapped file holds a shared lock, for as long as it is mapped. Removing it would free no disk.
- A file ends in a checksum, and has a modification time made from its name and size: its seal.
  Any write breaks the seal, and only then, or after a restart, must the checksum be computed.
"""

import errno
import hashlib
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import pyarrow as pa

from batchline.blocks import StorageError
from batchline.errors import whole_number
from batchline.kernels import Indices

Size = TypeVar("Size", int, Indices)

DEFAULT_LIMIT = 50 * 10**9
LASTING = ".index"
"""Ends the name of a file that is dear to make again, and so outlasts the others by a month."""

_OURS = re.compile(r"[0-9a-f]{32}(\.index)?")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
_PASSING = (errno.ENOENT, errno.ENOSPC, errno.EDQUOT)  # the folder was deleted, or is full
_PAGE, _CHECKSUM, _MONTH = 4096, 4, 30 * 86400


def name_for(*facts: object) -> str:
    """A file's name. Nothing from a listing or an archive is ever part of a path."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


class Cache:
    """Files by name. The least recently used go when the folder would exceed `limit` bytes."""

    def __init__(self, folder: str | os.PathLike[str] | None, limit: int | str | None) -> None:
        if os.name != "posix":
            raise NotImplementedError("Shards needs Linux or macOS. On Windows, use WSL.")
        if folder is None:
            caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
            folder = os.environ.get("BATCHLINE_CACHE") or os.path.join(caches, "batchline")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.limit = DEFAULT_LIMIT if limit is None else _bytes_in(limit)

    def fits(self, size: int) -> bool:
        return on_disk(size + _CHECKSUM) + _PAGE <= self.limit

    def capacity(self) -> int:
        """The limit, or less on a disk that has no room for it and a tenth more."""
        folder, held = self.folder, 0
        with suppress(OSError, ValueError), open(f"{folder}/used", "rb") as ledger:
            held = int(ledger.read(20))
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        with suppress(OSError):
            if (disk := shutil.disk_usage(folder)).total:  # some network mounts tell nothing
                return min(self.limit, max(held, (held + disk.free) * 9 // 10))
        return self.limit

    def has(self, name: str) -> bool:
        """Whether a file is there and seems whole. It then counts as just used."""
        with suppress(OSError):
            if _is_sealed(name, status := os.stat(path := self._path(name))):
                _seal(path, name, status.st_size)
                return True
        return False

    def get(self, name: str) -> Any:
        """A file's bytes as a mapped Arrow buffer. None if it is missing, or was damaged."""
        import fcntl

        try:
            with pa.memory_map(self._path(name)) as file:
                fcntl.flock(descriptor := file.fileno(), fcntl.LOCK_SH)
                status, whole = os.fstat(descriptor), file.read_buffer()
                if not status.st_nlink:  # evicted before the lock was had
                    return None
                data = whole[: max(len(whole) - _CHECKSUM, 0)]
                if _is_sealed(name, status) or whole[len(data) :] == _checksum(name, data):
                    with suppress(PermissionError):  # another user's
                        _seal(descriptor, name, status.st_size)
                    return data
        except OSError:
            pass  # whatever is wrong with the folder, `put` will say
        return None

    def put(self, name: str, data: Any, url: str) -> None:
        """Keep `data`, which came from `url`."""
        if not self.fits(len(data)):
            raise StorageError(
                f"a block of {url} takes {len(data):,} bytes, too many for cache_limit="
                f"{self.limit:,}. Raise the limit to many times that."
            )
        checksum, limit = _checksum(name, data), self.capacity()
        for tries_left in reversed(range(3)):
            with self._locked("used", url) as ledger:
                try:
                    return self._write(ledger, name, data, checksum, limit)
                except OSError as error:
                    if not tries_left or error.errno not in _PASSING:
                        raise
                    os.makedirs(self._path(""), exist_ok=True)
                    if error.errno != errno.ENOENT:
                        limit = sum(size for _, size, _ in self._files()) * 3 // 4

    @contextmanager
    def making(self, name: str, url: str) -> Iterator[None]:
        """Keeps others from making the same file meanwhile. Never nest these."""
        with self._locked(f"locks/{int(name[:3], 16) % 1024:03x}", url):
            yield

    def _path(self, name: str) -> str:
        return f"{self.folder}/blocks/{name}"

    @contextmanager
    def _locked(self, name: str, url: str) -> Iterator[int]:
        import fcntl

        try:
            descriptor = self._lock_file(name)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield descriptor
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may have copied the descriptor
                os.close(descriptor)
        except OSError as error:
            if isinstance(error, StorageError):
                raise
            raise StorageError(
                f"cannot keep {url} in the cache {self.folder}: {error.strerror or error}. Free "
                "some space there, or name a folder on another disk with cache=."
            ) from None

    def _lock_file(self, name: str) -> int:
        with suppress(FileNotFoundError):
            return os.open(f"{self.folder}/{name}", os.O_RDWR | os.O_CREAT, 0o666)
        os.makedirs(f"{self.folder}/locks", exist_ok=True)
        return os.open(f"{self.folder}/{name}", os.O_RDWR | os.O_CREAT, 0o666)

    def _write(self, ledger: int, name: str, data: Any, checksum: bytes, limit: int) -> None:
        draft, size = self._path("draft"), len(data) + _CHECKSUM
        for path in (draft, self._path(name)):
            with suppress(FileNotFoundError):
                os.unlink(path)
        room, used = limit - _PAGE - on_disk(size), os.pread(ledger, 20, 0)
        fits = used.isdigit() and int(used) <= room
        held = int(used) if fits else self._evict(room, limit // 32)
        os.pwrite(ledger, b"%020d" % (held + on_disk(size)), 0)
        try:
            with open(draft, "wb") as file:
                file.write(data)
                file.write(checksum)
            _seal(draft, name, size)
            os.replace(draft, self._path(name))
        except OSError:
            with suppress(FileNotFoundError):
                os.unlink(draft)
            raise

    def _evict(self, room: int, extra: int) -> int:
        """Remove files until at most `room` bytes are left, and say how many are.

        Freeing some `extra` spreads the cost of counting over many writes.
        """
        sizes = {path: size for _, size, path in sorted(self._files())}
        held, paths = sum(sizes.values()), [*sizes]
        # Mapped files are spared, but not at the cost of what has only just been fetched.
        older = paths[: len(paths) * 7 // 8]
        for candidates, goal, spare in ((older, room - extra, True), (paths, room, False)):
            for path in candidates:
                if held <= goal:
                    break
                if _removed(path, unless_mapped=spare):
                    held -= sizes.pop(path, 0)
        return held

    def _files(self) -> Iterator[tuple[float, int, str]]:
        """When each file was last used, the disk that it takes, and its path."""
        for item in os.scandir(self._path("")):
            if _OURS.fullmatch(item.name):
                with suppress(FileNotFoundError):
                    status, grace = item.stat(), _MONTH * item.name.endswith(LASTING)
                    yield status.st_ctime + grace, on_disk(status.st_size), item.path


def _bytes_in(limit: int | str | float) -> int:
    if isinstance(limit, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*((?:[kmgt]i?)?)b?\s*", limit.lower())
        if not match:
            raise ValueError(f"cache_limit= is a number of bytes, or like '20GB', not {limit!r}")
        limit = int(float(match[1]) * _UNITS[match[2]])
    is_whole = isinstance(limit, float) and limit.is_integer()
    return whole_number("cache_limit", int(limit) if is_whole else limit)


def on_disk(size: Size) -> Size:
    return -(-size // _PAGE) * _PAGE


def _checksum(name: str, data: Any) -> bytes:
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM)


def _seal_of(name: str, size: int) -> int:
    return (zlib.crc32(f"{name}{size}".encode()) >> 2) * 10**9


def _seal(file: str | int, name: str, size: int) -> None:
    """This also sets the time of its last change, which is the time of its last use."""
    os.utime(file, ns=(time.time_ns(), _seal_of(name, size)))


def _is_sealed(name: str, status: os.stat_result) -> bool:
    """Nothing is flushed, so a file from before the machine started may have lost some bytes."""
    started = time.time() - time.monotonic()
    return status.st_mtime_ns == _seal_of(name, status.st_size) and status.st_ctime > started


def _removed(path: str, unless_mapped: bool) -> bool:
    import fcntl

    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if unless_mapped:
                return False
        try:
            os.unlink(path)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
    return True
