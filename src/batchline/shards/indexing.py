"""Finding the index of some files: where it was saved, in the cache, or by reading them."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from batchline.errors import warn
from batchline.kernels import usable_cores
from batchline.shards.base import Format, blaming
from batchline.shards.contents import Contents
from batchline.shards.formats import data_in, format_by_name, format_of
from batchline.storage import listing
from batchline.storage.cache import LASTING, Cache, name_for
from batchline.storage.index import VERSION, Block, Index
from batchline.storage.jobs import THREADS, in_parallel
from batchline.storage.ranged import RangedFile
from batchline.storage.stores import Entry, LocalStore, Store, Unreachable

READ_AHEAD = 8 << 20
MUCH_TO_SCAN = 5 * 10**9


@dataclass(frozen=True)
class Indexed:
    """Files, and all that it takes to read any block of them."""

    store: Store
    folder: str
    format: Format
    index: Index


class Indexer:
    """For the files that `urls` stand for. The options are those of `Shards`.

    A saved index is named after its files, and has to agree with their listing. But where it was
    made of the very same `urls`, and no new file could match them or the user has named the index,
    nothing is listed: each read checks its own file.
    """

    def __init__(
        self,
        urls: listing.Urls,
        cache: Cache,
        format: str | None = None,
        dtype: Any = None,
        length: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
    ) -> None:
        self._patterns = listing.patterns_in(urls, filesystem is None)
        self._store = listing.store_for(self._patterns[0], storage_options, filesystem)
        self._cache, self._options, self._filesystem = cache, storage_options, filesystem
        self._format_of = partial(format_of, name=format, dtype=dtype, length=length)
        self._choose = partial(data_in, format=format)
        self._given = format, None if dtype is None else np.dtype(dtype).str, length

    def find(self, saved_at: str | os.PathLike[str] | None) -> Indexed:
        """Looks at `saved_at`, or else beside the files and in the cache, before it reads them."""
        if saved_at is not None:
            return self._named(*self._place(saved_at))
        saved = None
        if are_names := self._are_remote_names():
            folder, format = listing.common_folder(self._patterns), self._format_of(self._patterns)
            saved = self._load(self._store, _beside(folder, self._patterns, format))
            if saved and saved.about["urls"] == self._asked():
                return Indexed(self._store, folder, format, saved)
        folder, format, entries = self._list()
        url = _beside(folder, [entry.url for entry in entries], format)
        saved = saved if are_names else self._load(self._store, url)
        if saved and (index := _relisted(saved, folder, format, entries)):
            return Indexed(self._store, folder, format, index)
        if saved:
            warn(f"Files have changed since {url} was saved. Run `batchline index` again.")
        name = name_for(VERSION, format.settings(), entries) + LASTING
        if (data := self._cache.get(name)) is not None:
            return Indexed(self._store, folder, format, Index.from_bytes(data.to_pybytes(), name))
        size = sum(entry.size for entry in entries)
        if format.is_scanned and size > MUCH_TO_SCAN and not isinstance(self._store, LocalStore):
            warn(
                f"Each machine reads all {size / 1e9:,.0f} GB of {folder} to count its rows. Run "
                "`batchline index` once, and none has to."
            )
        index = self._build(folder, format, entries)
        if not _is_quick(self._store, format) and self._cache.fits(
            4 * len(data := index.to_bytes())
        ):
            self._cache.put(name, data, folder)
        return Indexed(self._store, folder, format, index)

    def save(self, to: str | os.PathLike[str] | None) -> tuple[str, Index]:
        """Index the files as they are now. Returns where the index was saved, and the index."""
        folder, format, entries = self._list()
        index = self._build(folder, format, entries)
        beside = _beside(folder, [entry.url for entry in entries], format)
        store, url = (self._store, beside) if to is None else self._place(to)
        if any(entry.url == url for entry in entries):
            raise ValueError(f"{url} is one of the files to index. Name another place.")
        try:
            store.run(partial(store.write, url, index.to_bytes()))
        except OSError as error:
            error.add_note("To save the index elsewhere, pass --output, and give Shards index=.")
            raise
        return url, index

    def _named(self, store: Store, url: str) -> Indexed:
        if (saved := self._load(store, url, must_exist=True)) is None:
            raise FileNotFoundError(
                f"there is no index at {url}. Save one with `batchline index URL --output {url}`."
            )
        if saved.about["urls"] == self._asked():
            base, below = self._base(), saved.about["below"]
            if ".." not in below.split("/"):
                format = self._format_of([saved.entry(base, 0).url])
                return Indexed(self._store, base + below, format, saved)
        folder, format, entries = self._list()
        if not (index := _relisted(saved, folder, format, entries)):
            raise ValueError(
                f"{url} is not the index of the files in {folder} as they are now, with this "
                "format=, dtype= and length=. Run `batchline index` again."
            )
        return Indexed(self._store, folder, format, index)

    def _list(self) -> tuple[str, Format, list[Entry]]:
        entries = listing.list_files(self._store, self._patterns, self._choose)
        urls = [entry.url for entry in entries]
        return listing.common_folder(urls), self._format_of(urls), entries

    def _build(self, folder: str, format: Format, entries: list[Entry]) -> Index:
        from tqdm import tqdm

        store, heads, blocks, contents = self._store, [], [], None
        run: Callable[[Entry], Any] = partial(_survey, store, format)
        if not _is_quick(store, format):
            run = partial(_run_survey, store, format, self._cache)
        # Unpacking is bound by the processor, and a compressed file takes much memory.
        threads = min(THREADS, 4 * usable_cores()) if format.is_scanned else THREADS
        surveys = in_parallel(run, entries, 1 if isinstance(store, LocalStore) else threads)
        bar = tqdm(surveys, "indexing", len(entries), False, unit="file", delay=2, disable=None)
        for entry, (some, found, head) in zip(entries, bar, strict=True):
            heads.append(head)
            blocks.append(some)
            if len(some) and contents:
                contents.add(found, entry.url[len(folder) :], format.shared_type)
            elif len(some):
                contents = found
        if contents is None:
            raise ValueError(f"there is not one whole row in the files of {self._patterns[0]}")
        about = {
            "format": format.settings(),
            "contents": contents.to_json(),
            "folder": name_for(folder),
            "urls": self._asked(),
            "below": folder[len(self._base()) :],
        }
        return Index.of(folder, entries, heads, blocks, about)

    def _are_remote_names(self) -> bool:
        return not isinstance(self._store, LocalStore) and all(
            format_by_name(url) and not listing.is_wild(url) for url in self._patterns
        )

    def _asked(self) -> str:
        return name_for(self._patterns, self._given)

    def _base(self) -> str:
        """The folder that all files are known to lie below, without a listing."""
        return listing.common_folder(map(listing.fixed_folder, self._patterns))

    def _place(self, given: str | os.PathLike[str]) -> tuple[Store, str]:
        """Only a URL is looked for in the store of the data."""
        is_remote = "://" in (url := listing.absolute(given, True))
        return listing.store_for(url, self._options, self._filesystem if is_remote else None), url

    @staticmethod
    def _load(store: Store, url: str, must_exist: bool = False) -> Index | None:
        with suppress(*() if must_exist else (Unreachable,)):
            if (data := store.run(partial(store.read_all, url))) is not None:
                return Index.from_bytes(data, url)
        return None


def _beside(folder: str, urls: Iterable[str], format: Format) -> str:
    """Readers of Parquet folders pass over a name that starts with an underscore."""
    name = name_for([url[len(folder) :] for url in urls], format.settings())
    return f"{folder}_batchline-{name[:12]}.index"


def _relisted(saved: Index, folder: str, format: Format, entries: list[Entry]) -> Index | None:
    if saved.about["format"] != format.settings():
        return None
    return saved.relisted(folder, entries, is_copy=saved.about["folder"] != name_for(folder))


def _is_quick(store: Store, format: Format) -> bool:
    """Whether a file is surveyed in less time than it takes to keep the result."""
    return format.name == "bin" or (isinstance(store, LocalStore) and format.name == "npy")


def _survey(store: Store, format: Format, entry: Entry) -> Any:
    file = RangedFile(store, entry, in_place=format.is_scanned)
    file.ahead = READ_AHEAD * format.is_scanned
    with blaming(entry.url, format):
        return format.survey(file)


def _run_survey(store: Store, format: Format, cache: Cache, entry: Entry) -> Any:
    data = store.run(partial(_kept_survey, store, format, cache, entry))
    index = Index.from_bytes(data, entry.url)
    blocks = np.column_stack([*map(index.of_blocks, Block._fields)])
    return blocks, Contents.from_json(index.about), index.head(0)


def _kept_survey(store: Store, format: Format, cache: Cache, entry: Entry) -> bytes:
    """The index of one file. It is kept, so that ranks share the work and a restart goes on."""
    name = name_for(VERSION, format.settings(), entry)
    with cache.making(name, entry.url):
        if (data := cache.get(name)) is None:
            blocks, contents, head = _survey(store, format, entry)
            folder = listing.common_folder([entry.url])
            data = Index.of(folder, [entry], [head], [blocks], contents.to_json()).to_bytes()
            if cache.fits(len(data)):
                cache.put(name, data, entry.url)
    return bytes(data)
