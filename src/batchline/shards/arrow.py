"""Arrow files and streams. A block is some record batches, and a local one is read in place."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchline.files.stored import VERSION, VERSION_KEY
from batchline.shards.base import Format, Survey, check_size
from batchline.shards.contents import Contents
from batchline.sources.arrow_types import holds
from batchline.storage.index import Block
from batchline.storage.ranged import RangedFile

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_REMEDY = "Write smaller record batches"


class Arrow(Format):
    """A file's batches are numbered from 1. Those of a stream, which has no footer, are all 0."""

    name, extensions = "arrow", (".arrow", ".feather", ".ipc")

    def survey(self, file: RangedFile) -> Survey:
        is_stream = file.range(0, 6).to_pybytes() != b"ARROW1"
        if is_stream:
            reader = pa.ipc.open_stream(file, options=_OPTIONS)
            head, batches = file.tell(), _stream_batches(file, reader)
        else:
            reader = pa.ipc.open_file(file, options=_OPTIONS)
            head = int.from_bytes(file.range(file.size - 10, file.size - 6), "little") + 10
            batches = map(reader.get_batch, range(reader.num_record_batches))
        if int((reader.schema.metadata or {}).get(VERSION_KEY, 1)) > VERSION:
            raise ValueError(f"{file.url} was written by a later batchline. Upgrade batchline.")
        contents = Contents.of(file.url, reader.schema)
        contents.is_packed = contents.schema.types != reader.schema.types
        blocks, end = list[Block](), head if is_stream else 0
        for number, batch in enumerate(batches, 1):
            batch.validate()
            contents.note(batch)
            start, end, size = end, file.tell(), batch.get_total_buffer_size()
            if size > end - start:  # it is compressed
                contents.is_packed = True
                check_size(file.url, size, _REMEDY)
            block = Block(start, end, 0 if is_stream else number, len(batch), size)
            if blocks and blocks[-1].size < self.block_bytes:
                last = blocks.pop()
                block = last._replace(stop=end, rows=last.rows + len(batch), size=last.size + size)
            blocks.append(block)
        return Survey([block for block in blocks if block.rows], contents, head)

    def unpack(self, file: RangedFile, head: int, block: Block, schema: Any) -> Any:
        if not block.first:
            stored = pa.ipc.read_schema(file.range(0, head))
            messages = pa.ipc.MessageReader.open_stream(file.range(block.start, block.stop))
            return pa.Table.from_batches([pa.ipc.read_record_batch(m, stored) for m in messages])
        file.hold([(block.start, block.stop), (file.size - head, file.size)])
        reader, batches, rows = pa.ipc.open_file(file, options=_OPTIONS), list[Any](), 0
        while rows < block.rows:
            batches.append(reader.get_batch(block.first - 1 + len(batches)))
            rows += len(batches[-1])
        return pa.Table.from_batches(batches)


def _stream_batches(file: RangedFile, reader: Any) -> Iterator[Any]:
    if any(holds(kind, pa.types.is_dictionary) for kind in reader.schema.types):
        raise ValueError(
            f"{file.url} is an Arrow stream with dictionaries, whose batches cannot be read "
            "alone. Make a file of it with `batchline convert`."
        )
    end = file.tell()
    for batch in reader:
        end = file.tell()
        yield batch
    if file.tell() == end:  # pyarrow takes any end for the end
        raise ValueError("the stream lacks its end marker")
