"""What the workloads on an object store share: the server, and rows that vouch for themselves."""

import compileall
import contextlib
import hashlib
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import parquet

import batchline as bl
from batchline.cli import main as command_line
from batchline.torch import DataLoader
from benchmarks.harness import ROOT
from tests.stores import server

LATENCY_S, BATCH_SIZE, SHARDS = 0.02, 64, 64
PEERS = ROOT / "build" / "streaming"
OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_DISABLE_PROGRESS_BARS", "LITDATA_DISABLE_VERSION_CHECK")


class Data(NamedTuple):
    """64 shards of `each` rows, in `blocks` row groups. A row's label is its shard's number."""

    each: int
    size: int
    blocks: int = 8

    @property
    def rows(self) -> int:
        return SHARDS * self.each

    def payload(self, row: int) -> bytes:
        return hashlib.shake_128(b"%d" % row).digest(self.size)

    def shard(self, label: int) -> list[dict[str, Any]]:
        rows = range(label * self.each, (label + 1) * self.each)
        return [{"id": row, "label": label, "data": self.payload(row)} for row in rows]

    def parquet(self, label: int) -> bytes:
        table, file = pa.Table.from_pylist(self.shard(label)), io.BytesIO()
        options = {"use_dictionary": False, "write_statistics": ["id", "label"]}
        parquet.write_table(table, file, self.each // self.blocks, compression="none", **options)
        return file.getvalue()


RECORDS, BLOBS = Data(4096, 200), Data(128, 40_000)


def isolated(main: Callable[[Any], None]) -> None:
    """Run this workload again where there is only loopback, and there give `main` a store."""
    if server.LAUNCHED in os.environ:
        with server.serve() as running, running.store(LATENCY_S) as store:
            os.environ.update(store.environment, S3_ENDPOINT_URL=store.relay.url)
            print(f"The server is {running.kind}.")
            return main(store)
    if not PEERS.exists():
        return print("skipped: `make bench` installs what this workload needs")
    compileall.compile_dir(Path(bl.__file__).parent, quiet=1)  # as installing does
    module = f"benchmarks.workloads.{Path(sys.argv[0]).stem}"
    env = {**dict.fromkeys(OFFLINE, "1"), "PYTHONPATH": PEERS}
    result = server.launch("-m", module, env=env, timeout=900, check=False)
    print(result.stdout, result.stderr if result.returncode else "", end="")
    sys.exit(result.returncode)


def upload(store: Any, name: str, files: Iterator[bytes]) -> tuple[str, int]:
    """Store and index the files of `name`, which is like "a/{}.tar". Gives their URL and size."""
    size = 0
    for number, data in enumerate(files):
        store.put(name.format(f"{number:02}"), data)
        size += len(data)
    url = store.s3(name.format(f"{{00..{number:02}}}"))
    with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stdout(io.StringIO()):
        assert command_line(["index", url, "--cache", cache]) == 0
    return url, size


def our_loader(url: str, cache: Any, limit: int | None = None, **options: Any) -> DataLoader:
    shards = bl.Shards(url, cache=cache, cache_limit=limit)
    return DataLoader(shards, BATCH_SIZE, shuffle=True, seed=0, **options)
