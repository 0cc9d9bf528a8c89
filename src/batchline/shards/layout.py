"""Where the rows of some shards lie, and how to open the block of any. It never changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.blocks import StorageError
from batchline.errors import warn
from batchline.kernels import Indices
from batchline.shards.contents import Contents
from batchline.shards.fetching import LAYOUT, Fetch, cached
from batchline.shards.indexing import Indexed
from batchline.shards.leaves import Misfit, leaves_of
from batchline.storage.cache import Cache, name_for, on_disk
from batchline.storage.stores import LocalStore


class Layout:
    """The chosen `columns` of indexed files. `counts` and `sizes` are those of `Blocks`."""

    def __init__(self, files: Indexed, columns: Sequence[str] | None, cache: Cache) -> None:
        contents = Contents.from_json(files.index.about["contents"])
        self.files, self.cache, self.schema = files, cache, contents.chosen(columns)
        self.leaves = [*leaves_of(self.schema, contents, files.format.widens)]
        self.counts = files.index.of_blocks("rows")
        self.ends = self.counts.cumsum()
        self.rows = int(self.ends[-1])
        self.is_in_place = isinstance(files.store, LocalStore) and not contents.is_packed
        chosen = sum(contents.weights[name] for name in self.schema.names)
        share = chosen / max(contents.weights.total(), 1)
        sizes = on_disk(np.ceil(files.index.of_blocks("size") * share).astype(np.int64) + 1)
        self.sizes: Indices = np.zeros_like(sizes) if self.is_in_place else sizes
        self._kind = name_for(LAYOUT, files.format.settings(), self.schema.serialize().to_pybytes())
        for remark in files.format.remarks(self.schema):
            warn(remark)

    def blocks_of(self, rows: Indices) -> Indices:
        return self.ends.searchsorted(rows, "right")

    def fetch(self, number: int) -> Fetch:
        files, (file, block) = self.files, self.files.index.block(number)
        entry, head = files.index.entry(files.folder, file), files.index.head(file)
        name = name_for(self._kind, *entry, *block[:4])
        return Fetch(files.store, files.format, self.cache, self.schema, entry, head, block, name)

    def open(self, number: int) -> list[list[Any]] | None:
        """Each leaf's parts of a block. None if it has to be fetched first."""
        fetch = self.fetch(number)
        batches = (
            fetch.in_place() if self.is_in_place else cached(self.cache, fetch.name, self.schema)
        )
        if batches is None:
            return None
        parts = []
        for leaf in self.leaves:
            try:
                parts.append([leaf.part(leaf.array_in(batch)) for batch in batches])
            except (Misfit, ValueError) as error:
                problem = (
                    str(error) or "a list lacks an item, or is missing where its size is fixed"
                )
                raise StorageError(
                    f"{fetch.entry.url} cannot be batched in the column {'.'.join(leaf.path)!r}: "
                    f"{problem}. Write it again, or leave the column out with columns=."
                ) from None
        return parts
