"""Which files some URLs stand for: names, lists, brace ranges, globs and folders."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, TypeAlias
from urllib.parse import unquote

from batchline.storage.cloud import SCHEMES, CloudStore, is_http
from batchline.storage.jobs import in_parallel
from batchline.storage.stores import Entry, FsspecStore, LocalStore, Store, without_secrets

Urls: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Chooser: TypeAlias = Callable[[str, list[Entry]], list[Entry]]
"""Given a folder and all that is in it, picks the data."""

MAX_FILES = 1_000_000
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILD = re.compile(r"[*?]|\[[^/]+\]")
# A password may hold a slash, as AWS's often do. Over HTTP, a lone name is mostly a token.
_LOGIN = re.compile(r"://[^/]*:[^/]*@|://[^/:\[{]*:(?!\d+/|\{).*@|^https?://[^/]*@")


def store_for(url: str, options: Mapping[str, Any] | None, filesystem: Any) -> Store:
    if filesystem is not None:
        if options:
            raise ValueError("a filesystem= has its own options: leave out storage_options=")
        return FsspecStore(filesystem)
    if "://" not in url:
        return LocalStore()
    if (scheme := url.partition("://")[0]) not in SCHEMES:
        raise ValueError(
            f"{without_secrets(url)} needs filesystem=, such as fsspec.filesystem({scheme!r}). "
            f"Without it, URLs start with one of {', '.join(SCHEMES)}."
        )
    return CloudStore(options or {})


def absolute(given: str | os.PathLike[str], is_local: bool) -> str:
    """A URL or a path in one spelling, which is sure to hold no credentials."""
    if not isinstance(given, str | os.PathLike) or not (url := os.fspath(given)):
        raise TypeError(f"expected a path or a URL, not {given!r:.60}")
    if is_local and url.startswith("file://"):
        url = unquote(url.removeprefix("file://"))
    if "://" not in url:
        return os.path.abspath(os.path.expanduser(url)) if is_local else url
    if _LOGIN.search(url) or re.search(r"\?\w[^/]*=", url) or (is_http(url) and "?" in url):
        bare = re.sub("://.*@", "://", url) if _LOGIN.search(url) else url
        raise ValueError(
            f"{without_secrets(bare)} comes with a password or a query, which messages would show. "
            "Pass keys in storage_options=; for HTTP, {'client_options': {'default_headers': {}}}."
        )
    return url


def patterns_in(urls: Urls, is_local: bool) -> list[str]:
    """`urls`, absolute and with their braces expanded."""
    given = [urls] if isinstance(urls, str | bytes | os.PathLike) else urls
    if isinstance(given, set | frozenset | Mapping):
        raise TypeError(f"the order of the files matters: pass a list, not a {type(urls).__name__}")
    expanded = chain.from_iterable(_expanded(absolute(url, is_local)) for url in given)
    patterns = _within_limit([*islice(expanded, MAX_FILES + 1)])
    if not patterns:
        raise ValueError("the list of files is empty")
    if is_local and len({url.rpartition("://")[0] for url in patterns}) > 1:
        raise ValueError("the files are in several kinds of store. Open each kind, and use Mix.")
    return patterns


def is_wild(pattern: str) -> bool:
    return bool(_WILD.search(pattern.split("/", 3)[-1] if "://" in pattern else pattern))


def common_folder(urls: Iterable[str]) -> str:
    """The longest start that they share, and that ends in a slash."""
    start = os.path.commonprefix([*urls])  # noqa: RUF071
    return start[: start.rfind("/") + 1]


def fixed_folder(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    return common_folder([_WILD.split(pattern)[0]])


def list_files(store: Store, patterns: list[str], choose: Chooser) -> list[Entry]:
    """The files of each pattern in turn. Its matches come in natural order."""

    def find(pattern: str) -> list[Entry]:
        named, found = store.run(partial(_find, store, pattern))
        if found and not named:
            found = found if is_wild(pattern) else choose(pattern.rstrip("/") + "/", found)
        if not found:
            raise FileNotFoundError(f"there is no file that matches {pattern}")
        return sorted(found, key=lambda entry: _natural(entry.url))

    entries = _within_limit([*chain.from_iterable(in_parallel(find, patterns))])
    url, count = Counter(entry.url for entry in entries).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{url} is named {count} times. To repeat data, give it weight in a Mix.")
    return entries


def _find(store: Store, pattern: str) -> tuple[bool, list[Entry]]:
    """Whether `pattern` is a file's name, and what it stands for."""
    is_name = not is_wild(pattern) or (isinstance(store, LocalStore) and os.path.exists(pattern))
    if is_name and (entry := store.stat(pattern)):
        return True, [entry]
    if is_name:
        return False, store.list(pattern.rstrip("/") + "/", None)
    folder = fixed_folder(pattern)
    parts = pattern[len(folder) :].split("/")
    found = store.list(folder, None if "**" in parts else len(parts))
    return False, [entry for entry in found if _matches(entry.url[len(folder) :].split("/"), parts)]


def _matches(names: list[str], parts: list[str]) -> bool:
    """As for glob, but that a wildcard also passes over a leading _, as in _SUCCESS."""
    if not (names and parts):
        return not names and parts in ([], ["**"])
    is_hidden = names[0].startswith((".", "_")) and names[0][0] != parts[0][:1]
    if parts[0] == "**":
        return _matches(names, parts[1:]) or (not is_hidden and _matches(names[1:], parts))
    fits = not is_hidden and fnmatch.fnmatchcase(names[0], parts[0])
    return fits and _matches(names[1:], parts[1:])


def _expanded(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)) or os.path.exists(pattern):
        yield pattern
        return
    first, last, words = match.groups()
    if words is None:
        width = max(len(end) if re.match(r"0\d", end) else 0 for end in (first, last))
        step = 1 if int(first) <= int(last) else -1
        choices = (f"{number:0{width}}" for number in range(int(first), int(last) + step, step))
    for choice in choices if words is None else words.split(","):
        yield from _expanded(pattern[: match.start()] + choice + pattern[match.end() :])


def _within_limit(files: list[Any]) -> list[Any]:
    if len(files) > MAX_FILES:
        raise ValueError(f"that is over the limit of {MAX_FILES:,} files. Write larger ones.")
    return files


def _natural(url: str) -> tuple[str, str]:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), url), url
