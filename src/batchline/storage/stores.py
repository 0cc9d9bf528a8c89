"""The contract of a store, and the two that need no client of ours: local folders and fsspec."""

import os
import random
import re
import stat
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from batchline.atomic import replacing
from batchline.blocks import StorageError
from batchline.kernels import Array
from batchline.sources.mapped import map_file
from batchline.storage import downloader

Result = TypeVar("Result")

_PAUSES_S = (0.1, 0.2, 0.5, 1, 2, 4, 8)


class Entry(NamedTuple):
    """A file as it was when it was listed. A local file's URL is its absolute path."""

    url: str
    size: int
    version: str
    """Changes when the file is written again: an ETag or a time. Empty if the store has neither."""


class Unreachable(StorageError):
    """A file is missing, or may not be read. Object stores often do not tell which."""


class Store(ABC):
    """Files under URLs. It holds credentials, so it is pickled for workers and never shown.

    Call its methods only from within a job that `run` was given.
    """

    def run(self, job: Callable[[], Result], background: bool = False) -> Result:
        """Run a picklable `job` where this store works. With `background`, training goes on."""
        return job()

    @abstractmethod
    def stat(self, url: str) -> Entry | None:
        """None if there is no such file. It may be a folder."""

    @abstractmethod
    def list(self, folder: str, depth: int | None) -> list[Entry]:
        """At least the files up to `depth` levels below `folder`, which ends in a slash."""

    @abstractmethod
    def read(self, entry: Entry, start: int, stop: int, retried: Callable[[], None]) -> Any:
        """A buffer of these bytes, or a StorageError if the file is no longer as it was listed."""

    def read_all(self, url: str) -> Any:
        """A whole file as it is now, or None."""
        entry = self.stat(url)
        return entry and self.read(entry, 0, entry.size, lambda: None)

    @abstractmethod
    def write(self, url: str, data: Any) -> None:
        """Save a whole file."""


def missing(url: str) -> Unreachable:
    return Unreachable(f"{url} is missing. Put it back, or open the shards again without it.")


def changed(url: str) -> StorageError:
    return StorageError(
        f"{url} has changed since it was listed. Put it back as it was, or open the shards again. "
        "If they have a saved index, first run `batchline index` again."
    )


def without_secrets(text: object, secrets: Any = ()) -> str:
    """The first line of a client's message, less the server's answer and what URLs may carry."""
    line = re.split(r"[\n<{]", str(text), maxsplit=1)[0]
    line = re.sub(r"(?<=://)[^/\s]*@|(?<=\S)\?\S*", "", line)
    for secret in secrets:
        line = line.replace(secret, "***")
    return "".join(filter(str.isprintable, line))[:300].rstrip(":. ")


def secrets_in(options: Any, name: str = "") -> Iterator[str]:
    """The values in nested options whose names suggest that they are secret."""
    if isinstance(options, dict):
        for key, value in options.items():
            yield from secrets_in(value, f"{name} {key}")
    elif isinstance(options, str) and options and re.search("(?i)key|secret|token|pass|head", name):
        yield options


class LocalStore(Store):
    """Files that this machine can open, on its own disks or on a network's."""

    def run(self, job: Callable[[], Result], background: bool = False) -> Result:
        # Unpacking would take the GIL from training, and might hold a lock while workers fork.
        return downloader.call(job) if background else job()

    def stat(self, url: str) -> Entry | None:
        if not os.path.exists(url) or stat.S_ISDIR((status := os.stat(url)).st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{url} is a pipe or a device, which cannot be read twice. Save it.")
        return _local_entry(url, status)

    def list(self, folder: str, depth: int | None) -> list[Entry]:
        found = []
        with _local_errors(folder):
            for item in os.scandir(folder) if os.path.isdir(folder) else ():
                if not item.is_dir():
                    with _local_errors(item.path):  # a link may lead nowhere
                        found.append(_local_entry(folder + item.name, item.stat()))
                elif depth != 1 and not item.name.startswith("."):
                    found += self.list(f"{folder}{item.name}/", depth and depth - 1)
        return found

    def read(self, entry: Entry, start: int, stop: int, retried: Callable[[], None]) -> Any:
        with _local_errors(entry.url), open(entry.url, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
        self.check(entry)
        return data

    def write(self, url: str, data: Any) -> None:
        with replacing(url) as file:
            file.write(data)

    def map(self, entry: Entry) -> Array:
        """All of a file's bytes, in place."""
        if (mapping := _mappings.get(entry)) is None:
            with _local_errors(entry.url):
                mapping = map_file(entry.url)
        self.check(entry)
        _mappings[entry] = mapping
        return mapping

    def check(self, entry: Entry) -> None:
        """Raise unless a file is as it was listed."""
        with _local_errors(entry.url):
            now = _local_entry(entry.url, os.stat(entry.url))
        if now != entry:
            raise changed(entry.url)


# A process has only so many addresses, so the blocks of one file share a mapping.
_mappings: weakref.WeakValueDictionary[Entry, Array] = weakref.WeakValueDictionary()


def _local_entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, str(status.st_mtime_ns))


@contextmanager
def _local_errors(path: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except FileNotFoundError:
        raise missing(path) from None
    except OSError as error:
        raise StorageError(
            f"cannot read {path}: {error.strerror or error}. Check its permissions and its disk."
        ) from None


class FsspecStore(Store):
    """The user's own filesystem. It stays in this process, since it may hold its files there."""

    _VERSIONS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")

    def __init__(self, filesystem: Any) -> None:
        if not hasattr(filesystem, "cat_file"):
            raise TypeError(
                f"filesystem= takes an fsspec filesystem, not {type(filesystem).__name__}. Wrap "
                "one of pyarrow's in fsspec.implementations.arrow.ArrowFSWrapper."
            )
        self._filesystem, self._pid = filesystem, os.getpid()

    @property
    def _files(self) -> Any:
        if self._pid != os.getpid():  # most filesystems refuse to work after a fork
            remake, arguments = self._filesystem.__reduce__()[:2]
            self._filesystem, self._pid = remake(*arguments), os.getpid()
        return self._filesystem

    def stat(self, url: str) -> Entry | None:
        with self._errors(url):
            try:
                info = self._files.info(url)
            except FileNotFoundError:
                return None
        return None if info["type"] == "directory" else self._entry(url, info)

    def list(self, folder: str, depth: int | None) -> list[Entry]:
        with self._errors(folder):
            self._files.invalidate_cache(folder)
            found = self._files.find(folder, maxdepth=depth, detail=True)
        above = len(self._files._strip_protocol(folder).strip("/"))
        return [
            self._entry(folder + path.lstrip("/")[above:].lstrip("/"), info)
            for path, info in found.items()
        ]

    def read(self, entry: Entry, start: int, stop: int, retried: Callable[[], None]) -> Any:
        def attempt() -> tuple[Any, Entry]:
            data = self._files.cat_file(entry.url, start=start, end=stop)
            self._files.invalidate_cache(entry.url)
            return data, self._entry(entry.url, self._files.info(entry.url))

        with self._errors(entry.url):
            data, now = _insisting(attempt, retried)
        if now.size != entry.size or (now.version and entry.version not in ("", now.version)):
            raise changed(entry.url)
        return data

    def write(self, url: str, data: Any) -> None:
        with self._errors(url):
            self._files.pipe_file(url, bytes(data))

    def _entry(self, url: str, info: dict[str, Any]) -> Entry:
        version = next((info[key] for key in self._VERSIONS if info.get(key)), "")
        version = version.timestamp() if hasattr(version, "timestamp") else version
        return Entry(url, int(info["size"]), str(version).strip('"'))

    @contextmanager
    def _errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise missing(url) from None
        except Exception as error:
            secrets = secrets_in(getattr(self._filesystem, "storage_options", None))
            raise (Unreachable if isinstance(error, PermissionError) else StorageError)(
                f"cannot reach {url} ({type(error).__name__}: {without_secrets(error, secrets)}). "
                "Check the filesystem's address and keys."
            ) from None


def _insisting(attempt: Callable[[], Result], retried: Callable[[], None]) -> Result:
    """Not every filesystem retries, and each has errors of its own for a fault that will pass."""
    for pause in _PAUSES_S:
        try:
            return attempt()
        except (FileNotFoundError, PermissionError, TypeError):
            raise
        except Exception:
            retried()
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
    return attempt()
