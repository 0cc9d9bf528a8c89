"""`Shards` once its blocks are cached, and what it keeps on disk when they do not fit.

The warm epochs are shuffled, in batches of 64, beside the same rows in one mapped Arrow file. The
data is 64 Parquet files of 4 to 5 MB, each one row group, or eight of 16 blobs. Where the cache has
room to spare, all blocks stay mapped. Where it only just holds them, they are mapped and unmapped a
window at a time, as for data of any size. The last row reads 8,192 row groups through a cache on a
disk of its own, whose use is sampled every millisecond. That counts files that have been removed
and are still mapped.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

import batchline as bl
from batchline.torch import DataLoader
from benchmarks.harness import OURS, epoch, race, record
from benchmarks.workloads._stores import (
    BATCH_SIZE,
    BLOBS,
    SHARDS,
    Data,
    isolated,
    our_loader,
    upload,
)
from tests.stores.data import watching

TABLE = "a mapped table"


def check(loader: Any, data: Data) -> None:
    ids = []
    for batch in loader:
        ids += batch["id"].tolist()
        assert batch["data"][-1] == data.payload(ids[-1])
    assert ids != sorted(ids) == [*range(data.rows)]


def warm(store: Any, name: str, data: Data, folder: Path) -> None:
    url, size = upload(store, f"{name}/{{}}.parquet", map(data.parquet, range(SHARDS)))
    parts = [pa.Table.from_pylist(data.shard(label)) for label in range(SHARDS)]
    bl.write(bl.Table.from_arrow(pa.concat_tables(parts)), folder / "table.arrow")
    local = DataLoader(bl.read(folder / "table.arrow"), BATCH_SIZE, shuffle=True, seed=0)
    for setting, limit in {"all mapped": None, "by windows": size * 7 // 5}.items():
        loaders = {OURS: our_loader(url, folder / "cache", limit), TABLE: local}
        for loader in loaders.values():
            check(loader, data)
        store.relay.reset()
        times = race({name: epoch(loader) for name, loader in loaders.items()})
        assert not store.relay.log
        record(f"A warm epoch of {name}, {setting}", "µs a batch", times, speedups={TABLE: 1 / 1.5})


def bounded(store: Any, disk: Path) -> None:
    data = Data(each=256, size=25_000, blocks=128)
    url, size = upload(store, "many/{}.parquet", map(data.parquet, range(SHARDS)))
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], check=True)
    try:
        store.relay.reset()
        with watching(disk) as used:
            check(our_loader(url, disk, limit := size // 10), data)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    work = "Data of ten times the cache's limit"
    record(f"{work}: most on disk", "× the limit", {OURS: max(used) / limit}, at_most=1)
    record(f"{work}: bytes fetched", "× the data", {OURS: store.relay.bytes / size}, at_most=1.15)


def main(store: Any) -> None:
    for name, data in {
        "200-byte records": Data(16384, 200, 1),
        "40 kB blobs": BLOBS._replace(blocks=1),
        "40 kB blobs in blocks of 16": BLOBS,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            warm(store, name, data, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        bounded(store, Path(folder))


if __name__ == "__main__":
    isolated(main)
