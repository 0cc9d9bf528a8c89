"""S3, GCS, Azure and HTTP, through obstore, which is imported only in the downloader."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

import cloudpickle

from batchline.blocks import StorageError
from batchline.storage import downloader
from batchline.storage.stores import (
    Entry,
    Result,
    Store,
    Unreachable,
    changed,
    missing,
    secrets_in,
    without_secrets,
)

SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "http", "https")

# obstore's own limit of 30 s is for a whole request, which a large block on a busy link exceeds.
_CLIENT = {"allow_http": True, "read_timeout": "20s", "timeout": "1h"}
_NEVER = {"max_retries": 0}
_BRIEFLY = {"max_retries": 10, "retry_timeout": timedelta(seconds=30)}
_PATIENTLY = {"max_retries": 100, "retry_timeout": timedelta(minutes=3)}
_FSSPEC_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "anon": "skip_signature"}
_NO_RANGES = "Received non-partial response"


class CloudStore(Store):
    """`options` are the keywords of `obstore.store.from_url`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if find_spec("obstore") is None:
            raise ImportError("reading from a URL needs obstore: pip install 'batchline[cloud]'")
        named = {_FSSPEC_NAMES.get(name, name): value for name, value in options.items()}
        self._options: bytes = cloudpickle.dumps(named)

    def run(self, job: Callable[[], Result], background: bool = False) -> Result:
        return downloader.call(job)

    def stat(self, url: str) -> Entry | None:
        if not _split(url)[1] or url.endswith("/"):
            return None
        with self._errors(url), suppress(FileNotFoundError):
            return _entry(url, self._client(url, _BRIEFLY).head(_split(url)[1]))
        return None

    def list(self, folder: str, depth: int | None) -> list[Entry]:
        host, prefix = _split(folder)
        if is_http(folder):
            raise FileNotFoundError(
                f"{folder.rstrip('/')} is not a file, and HTTP cannot list a folder. Name the "
                "files in a list, or with a range such as part-{000..127}.tar."
            )
        found = []
        with self._errors(folder), suppress(FileNotFoundError):
            client = self._client(folder, _BRIEFLY)
            if depth == 1:
                found = client.list_with_delimiter(prefix or None)["objects"]
            else:
                found = client.list(prefix or None).collect()
        return [_entry(f"{host}/{meta['path']}", meta) for meta in found]

    def read(self, entry: Entry, start: int, stop: int, retried: Callable[[], None]) -> Any:
        from obstore.exceptions import GenericError

        with self._errors(entry.url):
            # obstore does not tell when it retries. So the first try is made without, to count it.
            for retries in (_NEVER, _PATIENTLY):
                try:
                    return self._get(entry, start, stop, retries)
                except GenericError:
                    if retries is _PATIENTLY:
                        raise
                    retried()

    def read_all(self, url: str) -> Any:
        with self._errors(url), suppress(FileNotFoundError):
            return bytes(self._client(url, _BRIEFLY).get(_split(url)[1]).bytes())

    def write(self, url: str, data: Any) -> None:
        with self._errors(url):
            self._client(url, _BRIEFLY).put(_split(url)[1], bytes(data))

    def _get(self, entry: Entry, start: int, stop: int, retries: Mapping[str, Any]) -> Any:
        options: dict[str, Any] = {} if stop - start == entry.size else {"range": (start, stop)}
        if entry.version.startswith('"'):  # a weak ETag matches nothing
            options["if_match"] = entry.version
        answer = self._client(entry.url, retries).get(_split(entry.url)[1], options=options)
        if _entry(entry.url, answer.meta) != entry:  # not every server heeds If-Match
            raise changed(entry.url)
        return answer.bytes()

    def _client(self, url: str, retries: Mapping[str, Any]) -> Any:
        return _client(_split(url)[0], self._options, tuple(retries.items()))

    @contextmanager
    def _errors(self, url: str) -> Iterator[None]:
        """obstore's messages quote the server, and servers quote keys. None is passed on whole."""
        from obstore import exceptions

        try:
            yield
        except StorageError:
            raise
        except FileNotFoundError:
            raise missing(url) from None
        except Exception as error:
            options = {**os.environ, **cloudpickle.loads(self._options)}
            reason = without_secrets(error, [s for s in secrets_in(options) if len(s) > 3])
            status = re.search(r"status code: (\d+)|$", reason)[1]  # type: ignore[index]
            if isinstance(error, exceptions.PreconditionError) or status in ("412", "416"):
                raise changed(url) from None
            denied = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
            if isinstance(error, denied) or status in ("401", "403"):
                raise Unreachable(
                    f"access to {url} was denied. Check the keys in storage_options= or in the "
                    "environment, and what they may do. A public bucket needs "
                    "storage_options={'skip_signature': True}."
                ) from None
            if isinstance(error, exceptions.UnknownConfigurationKeyError | TypeError):
                raise ValueError(
                    f"storage_options= does not suit {url} ({reason}). It takes the keywords of "
                    "obstore.store.from_url."
                ) from None
            remedy = "Check the network, and the endpoint, region and keys in storage_options="
            if _NO_RANGES in str(error):
                remedy = "Use a server that answers range requests"
            raise StorageError(f"cannot reach {url} ({reason}). {remedy}.") from None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


@lru_cache(64)
def _client(host: str, pickled: bytes, retries: tuple[tuple[str, Any], ...]) -> Any:
    from obstore import store

    options = cloudpickle.loads(pickled)
    options["client_options"] = {**_CLIENT, **options.get("client_options", {})}
    given = {} if dict(retries) == _NEVER else options.get("retry_config", {})
    options["retry_config"] = {**dict(retries), **given}
    return store.HTTPStore(host, **options) if is_http(host) else store.from_url(host, **options)


def _split(url: str) -> tuple[str, str]:
    """The bucket or host with its scheme, and the key."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}", unquote(key) if is_http(url) else key


def _entry(url: str, meta: Any) -> Entry:
    version = meta["e_tag"] or ""
    if version and not version.endswith('"'):  # Azure's listings leave the quotes out
        version = f'"{version}"'
    return Entry(url, meta["size"], version or meta["last_modified"].isoformat())
