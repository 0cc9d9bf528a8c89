"""Shards in every format whose rows vouch for themselves: all of a row follows from its number."""

import contextlib
import gzip
import hashlib
import io
import json
import shutil
import tarfile
import threading

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import batchline as bl
from batchline.numpy import DataLoader

FORMATS = ("parquet", "arrow", "tar", "jsonl", "jsonl.gz", "bin", "npy")
LENGTH = 64


def text_of(row):
    return hashlib.shake_128(b"%d" % row).hexdigest(100)


def tokens_of(rows):
    return np.add.outer(np.asarray(rows, np.uint32), np.arange(LENGTH, dtype=np.uint32))


def tar_of(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def encoded(format, rows, group=64):
    """A file of these rows. In Parquet and Arrow, `group` of them lie together."""
    sink, table = io.BytesIO(), pa.table({"cls": rows, "txt": [*map(text_of, rows)]})
    match format:
        case "parquet":
            parquet.write_table(table, sink, group, compression="none", write_statistics=["cls"])
        case "arrow":
            with pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_table(table, group)
        case "tar":
            fields = [(f"{row['cls']}.{x}", str(row[x])) for row in table.to_pylist() for x in row]
            return tar_of((name, text.encode()) for name, text in fields)
        case "jsonl":
            return "".join(f"{json.dumps(row)}\n" for row in table.to_pylist()).encode()
        case "jsonl.gz":
            return gzip.compress(encoded("jsonl", rows), mtime=0)
        case "bin":
            return tokens_of(rows).tobytes()
        case "npy":
            np.save(sink, tokens_of(rows))
    return sink.getvalue()


def rows_in(batch):
    """The numbers of a batch's rows, once it is sure that they are intact."""
    if "tokens" in batch:
        rows = batch["tokens"][:, 0].tolist()
        np.testing.assert_array_equal(batch["tokens"], tokens_of(rows))
    else:
        rows = batch["cls"].tolist()
        assert list(batch["txt"]) == [*map(text_of, rows)]
    return rows


def read(loader):
    """The rows of what is left of an epoch, without filler."""
    with loader:
        return [row for batch, step in loader for row in rows_in(batch)[: step.num_real]]


class Corpus:
    """`files` files of `each` rows on a store, numbered from `first`."""

    def __init__(self, store, cache, format="parquet", files=4, each=256, group=64, first=0):
        self.store, self.cache, self.format = store, cache, format
        self.names = [f"{first}-{file:03}.{format}" for file in range(files)]
        self.pattern = f"{first}-*.{format}"
        self.range = f"{first}-{{000..{files - 1:03}}}.{format}"
        self.rows, self.bytes = [*range(first, first + files * each)], 0
        for file, name in enumerate(self.names):
            store.put(name, data := encoded(format, self.rows[file * each :][:each], group))
            self.bytes += len(data)

    def open(self, scheme="s3", **options):
        tokens = {"dtype": "uint32", "length": LENGTH} if self.format == "bin" else {}
        options = {"cache": self.cache, **tokens, **options}
        if scheme == "http":
            return bl.Shards(self.store.http(self.range), **options)
        keys = self.store.options | options.pop("storage_options", {})
        return bl.Shards(self.store.s3(self.pattern), storage_options=keys, **options)


def loader_of(source, batch_size=32, state=None, **options):
    loader = DataLoader(source, batch_size, True, seed=0, return_step=True, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@contextlib.contextmanager
def watching(disk):
    """What a disk holds, again and again. That includes files that are unlinked but mapped."""
    used, done = [], threading.Event()

    def watch():
        while not done.wait(0.001):
            used.append(shutil.disk_usage(disk).used)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield used
    finally:
        done.set()
        thread.join()
