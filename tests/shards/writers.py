"""The same rows in every format, written by other libraries."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
from pyarrow import parquet

TOKEN_KINDS = {"bin": {"dtype": "uint16", "length": 50}, "npy": {"length": 50}}
KINDS = ["parquet", "arrow", "ipc", "feather", "tar", "tgz", "jsonl", "jsonl.gz", "jsonl.zst"]
KINDS += TOKEN_KINDS


def write_tar(path, members, mode="w", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_lines(path, records):
    text = "".join(f"{json.dumps(record)}\n" for record in records).encode()
    packers = {".gz": gzip.compress, ".zst": lambda text: pa.compress(text, "zstd", asbytes=True)}
    path.write_bytes(packers.get(path.suffix, bytes)(text))


def write_table(path, table, rows=10):
    if path.suffix == ".parquet":
        return parquet.write_table(table, path, row_group_size=rows)
    new = pa.ipc.new_stream if path.suffix == ".ipc" else pa.ipc.new_file
    options = pa.ipc.IpcWriteOptions(compression="zstd" if path.suffix == ".feather" else None)
    with new(path, table.schema, options=options) as writer:
        writer.write_table(table, rows)


def text_of(number):
    return f"row {number} é " * (number % 30)


def write_rows(path, kind, numbers):
    if kind in TOKEN_KINDS:
        tokens = (np.array(numbers)[:, None] + np.arange(50)).astype("uint16").ravel()
        return tokens.tofile(path) if kind == "bin" else np.save(path, tokens)
    records = [{"cls": number, "txt": text_of(number)} for number in numbers]
    if kind in ("tar", "tgz"):
        members = [(f"{r['cls']}.{key}", str(r[key]).encode()) for r in records for key in r]
        return write_tar(path, members, "w" if kind == "tar" else "w:gz")
    if kind.startswith("jsonl"):
        return write_lines(path, records)
    write_table(path, pa.Table.from_pylist(records))


def write_shards(folder, kind, files=3, rows=50):
    """Returns the options that `Shards` needs for them."""
    for file in range(files):
        write_rows(folder / f"part-{file}.{kind}", kind, range(file * rows, (file + 1) * rows))
    return TOKEN_KINDS.get(kind, {})


def batch_of(kind, numbers):
    """What `Shards.take` should give for these rows of `write_shards`."""
    numbers = np.array(numbers, np.int64)
    if kind in TOKEN_KINDS:
        return {"tokens": numbers[:, None] + np.arange(50)}
    keys = {"__key__": [*map(str, numbers)]} if kind in ("tar", "tgz") else {}
    return {**keys, "cls": numbers, "txt": [*map(text_of, numbers.tolist())]}


def numbers_in(batch):
    return np.asarray(batch["tokens"][:, 0] if "tokens" in batch else batch["cls"]).tolist()


def everything(source):
    return source.take(np.arange(len(source)))
