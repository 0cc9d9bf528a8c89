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
_NO_RANGES = "non-partial response|Range request not supported"
_BROKEN_OFF, _TRIES = "response body|body error", 8


class CloudStore(Store):
    """`options` are the keywords of `obstore.store.from_url`, and an AWS `profile`."""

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
                found = _whole(lambda: client.list_with_delimiter(prefix or None)["objects"])
            else:
                found = _whole(lambda: client.list(prefix or None).collect())
        return [_entry(f"{host}/{meta['path']}", meta) for meta in found]

    def read(self, entry: Entry, start: int, stop: int, retried: Callable[[], None]) -> Any:
        from obstore.exceptions import GenericError

        with self._errors(entry.url):
            # obstore does not tell when it retries. So the first try is made without, to count it.
            with suppress(GenericError):
                return self._get(entry, start, stop, _NEVER)
            retried()
            return _whole(lambda: self._get(entry, start, stop, _PATIENTLY))

    def read_all(self, url: str) -> Any:
        with self._errors(url), suppress(FileNotFoundError):
            return bytes(_whole(lambda: self._client(url, _BRIEFLY).get(_split(url)[1]).bytes()))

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
            if isinstance(error, ImportError):
                raise ImportError(f"{url} needs a package that is missing ({reason})") from None
            remedy = "Check the network, and the endpoint, region and keys or profile in use"
            if re.search(_NO_RANGES, str(error)):
                remedy = "Use a server that answers range requests"
            raise StorageError(f"cannot reach {url} ({reason}). {remedy}.") from None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _whole(request: Callable[[], Result]) -> Result:
    """obstore gives up on an answer that breaks off, if it is a listing or has no ETag."""
    for _ in range(_TRIES - 1):
        try:
            return request()
        except Exception as error:
            if not re.search(_BROKEN_OFF, str(error)):
                raise
    return request()


@lru_cache(64)
def _client(host: str, pickled: bytes, retries: tuple[tuple[str, Any], ...]) -> Any:
    from obstore import store

    options = cloudpickle.loads(pickled)
    options["client_options"] = {**_CLIENT, **options.get("client_options", {})}
    given = {} if dict(retries) == _NEVER else options.get("retry_config", {})
    options["retry_config"] = {**dict(retries), **given}
    if host.startswith("s3") and (profile := _profile(options)):
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = boto3.Session(profile_name=profile)
        options["credential_provider"] = Boto3CredentialProvider(session)
    return store.HTTPStore(host, **options) if is_http(host) else store.from_url(host, **options)


def _profile(options: dict[str, Any]) -> str | None:
    """Takes out the AWS profile, which obstore does not read. Keys come first, as in boto3."""
    named = " ".join([*options, *options.get("config", ())]).lower()
    has_keys = "AWS_ACCESS_KEY_ID" in os.environ or re.search("key|credential|skip_sig", named)
    return options.pop("profile", None if has_keys else os.environ.get("AWS_PROFILE"))  # type: ignore[no-any-return]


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
