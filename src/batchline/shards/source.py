"""`Shards`: many files as one table, which is read a block at a time."""

import copy
import operator
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchline.blocks import Blocks, Transfers
from batchline.files.base import Options
from batchline.kernels import Indices
from batchline.shards.indexing import Indexer
from batchline.shards.layout import Layout
from batchline.shards.leaves import nested
from batchline.shards.reader import Reader, TooWide
from batchline.sources.base import Column, Source, Work
from batchline.sources.layout import Layout as BatchLayout
from batchline.sources.layout import Path, Taken
from batchline.sources.merging import merge
from batchline.sources.table import Table
from batchline.storage.cache import Cache
from batchline.storage.listing import Urls

# What a process has open is no part of a dataset: it is not pickled, and no child inherits it.
_readers: dict[int, Reader] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_readers.clear)


class Shards(Table):
    """A table over many files, local or in an object store, read where they are.

    Rows are fetched a block at a time, into one bounded cache that all workers, ranks and jobs of a
    machine share. With `shuffle=True` and `seed=`, a loader shuffles by blocks and fetches ahead.

    Args:
        urls: A path or a URL (s3, gs, az, http), or a list of them. Each names a file or a folder,
            or is a pattern with `*`, `**` or a range such as `{000..127}`.
        format: "parquet", "arrow", "tar", "jsonl", "bin" or "npy", if the names do not tell.
        columns: The columns to keep, in this order. Of Parquet, only those are fetched.
        dtype: How the tokens of a .bin file are stored, such as "uint16".
        length: How many tokens make a row. What is left at the end of each file is not read.
        index: Where `batchline index` saved the index, if not beside the files.
        cache: A folder on a local disk. By default `$BATCHLINE_CACHE`, or `~/.cache/batchline`.
        cache_limit: The most that the folder may hold, in bytes or like "20GB". By default 50 GB.
        storage_options: Keywords of `obstore.store.from_url`, such as `endpoint` and `region`,
            or an AWS `profile`.
        filesystem: An fsspec filesystem to read through instead.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.arange(7, dtype="uint16").tofile(f"{folder}/0.bin")
        ...     np.arange(10, 13, dtype="uint16").tofile(f"{folder}/1.bin")
        ...     Shards(f"{folder}/*.bin", dtype="uint16", length=3).take([2, 0])["tokens"].tolist()
        [[10, 11, 12], [0, 1, 2]]

    A row of a tar file has `"__key__"`, and a field for each extension: txt is str, cls is int,
    json is parsed, and the rest are bytes. Token files have the one column `"tokens"`, as int64.
    """

    def __init__(
        self,
        urls: Urls,
        *,
        format: str | None = None,
        columns: Sequence[str] | None = None,
        dtype: Any = None,
        length: int | None = None,
        index: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
    ) -> None:
        Options(columns=columns)  # checks them
        folder = Cache(cache, cache_limit)
        indexer = Indexer(urls, folder, format, dtype, length, storage_options, filesystem)
        layout = Layout(indexer.find(index), columns, folder)
        self._shards = ShardBlocks(layout)
        super().__init__(nested(layout.leaves, lambda leaf: ShardColumn(self._shards, leaf)))

    def _take_stored(self, indices: Indices) -> Any:
        try:
            return self._shards.reader().take(indices)
        except TooWide as wide:
            whole = copy.copy(self)
            whole._rows, whole._size = None, self._shards.layout.rows
            return _in_turns(whole, wide)

    def _work(self) -> Work:
        return Work.GATHER


class ShardColumn(Column):
    """One column of `Shards`."""

    def __init__(self, shards: "ShardBlocks", leaf: int) -> None:
        self._shards, self._leaf = shards, leaf

    def __len__(self) -> int:
        return self._shards.layout.rows

    def take(self, indices: Indices) -> Any:
        try:
            return self._shards.reader().take(indices, self._leaf)
        except TooWide as wide:
            return _in_turns(self, wide)

    def __getitem__(self, index: Any) -> Any:
        return self._shards.reader().row(operator.index(index), self._leaf)

    def _work(self) -> Work:
        return Work.GATHER

    def _layout(self, path: Path) -> BatchLayout:
        return self._shards.layout.leaves[self._leaf].padding or super()._layout(path)

    def _stored_blocks(self) -> Blocks:
        return self._shards


class ShardBlocks(Blocks):
    """What the columns of one `Shards` share."""

    def __init__(self, layout: Layout) -> None:
        index = layout.files.index
        self.layout, self.counts, self.sizes = layout, layout.counts, layout.sizes
        self.stored_sizes = index.of_blocks("stop") - index.of_blocks("start")
        self.digest, self.cache = index.digest(), layout.cache.folder

    def reader(self) -> Reader:
        if (reader := _readers.get(id(self))) is None:
            reader = _readers.setdefault(id(self), Reader(self.layout))
            weakref.finalize(self, _readers.pop, id(self), None)
        return reader

    def expect(self, numbers: Indices) -> None:
        self.reader().expect(np.asarray(numbers))

    def check_room(self, needed: int) -> None:
        cache, url = self.layout.cache, self.layout.files.folder
        needed += needed // 8  # sizes are guesses
        if needed > cache.limit:
            raise ValueError(
                f"cache_limit={cache.limit:,} is too small for {url}: its blocks that are open or "
                f"fetched ahead take {needed:,} bytes. Raise the limit to that, or choose fewer "
                "columns=."
            )
        if needed > cache.capacity():
            raise ValueError(
                f"the blocks of {url} that are open or fetched ahead take {needed:,} bytes, and "
                f"{cache.folder} has room for {cache.capacity():,}. Free some space there, or name "
                "a folder on another disk with cache=."
            )

    def transfers(self) -> Transfers:
        return self.reader().transfers


def _in_turns(source: Source, wide: TooWide) -> Any:
    """So that even a whole column can be read within the cache's limit."""
    order = np.argsort(wide.turns, kind="stable")
    turns = np.split(wide.rows[order], np.bincount(wide.turns).cumsum()[:-1])
    return merge([Taken(source, rows) for rows in turns], np.argsort(order))
