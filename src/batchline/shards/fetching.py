"""Getting a block into the cache, and from there or from its local file into memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from batchline.blocks import StorageError, Transfers
from batchline.shards.base import Format, blaming, check_size
from batchline.shards.contents import conformed
from batchline.storage.cache import Cache
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile
from batchline.storage.stores import Entry, Store, changed

LAYOUT = 1
"""Of a cached block: one record batch of Arrow's, without its schema. It is part of the name."""


class Fetch(NamedTuple):
    """All that it takes to fetch one block, in whichever process."""

    store: Store
    format: Format
    cache: Cache
    schema: Any
    entry: Entry
    head: int
    block: Block
    name: str

    def run(self) -> Transfers:
        """See that the block is in the cache."""
        with self.cache.making(self.name, self.entry.url):
            if self.cache.get(self.name) is not None:
                return Transfers()
            file = RangedFile(self.store, self.entry)
            table = self._unpack(file)
            check_size(file.url, table.nbytes, "Write smaller row groups or record batches")
            (batch,) = table.combine_chunks().to_batches()
            self.cache.put(self.name, batch.serialize(), file.url)
        return Transfers(file.fetched, 1, retries=file.retries)

    def in_place(self) -> Sequence[Any]:
        """The record batches of a local block that needs no unpacking."""
        table = self._unpack(RangedFile(self.store, self.entry, in_place=True))
        return [*filter(len, table.to_batches())]

    def _unpack(self, file: RangedFile) -> Any:
        try:
            with blaming(file.url, self.format):
                table = self.format.unpack(file, self.head, self.block, self.schema)
                if len(table) != self.block.rows:
                    raise changed(file.url)
                table.validate()
                return conformed(table, self.schema, file.url)
        except ValueError as error:  # no single sample is to blame
            raise StorageError(str(error)) from None


def cached(cache: Cache, name: str, schema: Any) -> Sequence[Any] | None:
    """The record batches of a block, if it is in the cache."""
    data = cache.get(name)
    return None if data is None else [pa.ipc.read_record_batch(data, schema)]
