"""The same rows in each streaming library's own format, and its shuffling loader over them."""

import multiprocessing
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import litdata
import obstore.store
import streaming
import torch
import webdataset
from litdata.streaming import Cache, downloader

from benchmarks.harness import OURS, ROOT, race, record
from benchmarks.workloads._stores import BATCH_SIZE, SHARDS, Data, our_loader, upload
from tests.stores.server import BUCKET

Opener = Callable[[str], Iterable[Any]]
"""Makes a loader, given an empty folder for its cache."""

downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # LitData has no option for it
RAW = "raw GETs"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "batchline.shards.source", "s3fs"])


class Stored(NamedTuple):
    url: str
    size: int


def store_all(store: Any, data: Data) -> dict[str, Stored]:
    """The rows in each format. The files take long to write, and are kept in build/."""
    stored = {}
    for format, write in _WRITERS.items():
        folder = ROOT / "build" / "shards" / f"{data.each}x{data.size}" / format
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            write(draft := tempfile.mkdtemp(dir=folder.parent), data)
            Path(draft).rename(folder)
        paths = sorted(folder.iterdir())
        if extension := {"parquet": "parquet", "groups": "parquet", "tar": "tar"}.get(format):
            url, size = upload(store, f"{format}/{{}}.{extension}", map(Path.read_bytes, paths))
        else:
            assert len(paths) == SHARDS + 1
            store.upload(folder, f"{format}/")
            url, size = store.s3(format), sum(path.stat().st_size for path in paths)
        stored[format] = Stored(url, size)
    stored["tar by HTTP"] = stored["tar"]._replace(url=store.http(f"tar/{{00..{SHARDS - 1}}}.tar"))
    return stored


def _write_parquet(blocks: int, folder: str, data: Data) -> None:
    for label in range(SHARDS):
        Path(folder, f"{label:02}").write_bytes(data._replace(blocks=blocks).parquet(label))


def _write_tar(folder: str, data: Data) -> None:
    for label in range(SHARDS):
        with webdataset.TarWriter(f"{folder}/{label:02}", format=tarfile.USTAR_FORMAT) as writer:
            for row in data.shard(label):
                writer.write({"__key__": str(row["id"]), "cls": label, "data": row["data"]})


def _write_mds(folder: str, data: Data) -> None:
    columns = {"id": "int", "label": "int", "data": "bytes"}
    with streaming.MDSWriter(out=folder, columns=columns, size_limit=None) as writer:
        for label in range(SHARDS):
            if label:
                writer.flush_shard()
                writer._reset_cache()
            for row in data.shard(label):
                writer.write(row)


def _write_litdata(folder: str, data: Data) -> None:
    cache = Cache(folder, chunk_size=data.each)
    for label in range(SHARDS):
        for row in data.shard(label):
            cache[row["id"]] = row
    cache.done()
    cache.merge()


_WRITERS = {
    "parquet": partial(_write_parquet, 1),
    "groups": partial(_write_parquet, 8),
    "tar": _write_tar,
    "mds": _write_mds,
    "lit": _write_litdata,
}


def by_us_from_tar(url: str, cache: str) -> Any:
    return our_loader(url, cache, batch_transform=_from_tar)


def by_webdataset(url: str, cache: str, workers: int = 0) -> Any:
    samples = webdataset.WebDataset(url, shardshuffle=SHARDS, detshuffle=True, seed=0)
    batches = samples.shuffle(1000, seed=0).batched(BATCH_SIZE, collation_fn=_from_samples)
    return torch.utils.data.DataLoader(batches, None, **_workers(workers))


def by_litdata(url: str, cache: str, workers: int = 0, ahead: int = 2) -> Any:
    rows = litdata.StreamingDataset(url, cache, shuffle=True, max_pre_download=ahead)
    return litdata.StreamingDataLoader(rows, batch_size=BATCH_SIZE, **_workers(workers))


def by_mosaic(url: str, cache: str, workers: int = 0) -> Any:
    rows = streaming.StreamingDataset(remote=url, local=cache, shuffle=True, batch_size=BATCH_SIZE)
    rows.streams[0]._downloader.clean_up()  # or its workers would share one connection
    return streaming.StreamingDataLoader(rows, batch_size=BATCH_SIZE, **_workers(workers))


def by_datasets(url: str, cache: str, workers: int = 0) -> Any:
    pattern = f"{url.rpartition('/')[0]}/*.parquet"
    rows = datasets.load_dataset(
        "parquet", data_files=pattern, split="train", streaming=True, cache_dir=cache
    )
    return torch.utils.data.DataLoader(rows.shuffle(seed=0), BATCH_SIZE, **_workers(workers))


PEERS = {
    "WebDataset": (by_webdataset, "tar by HTTP"),
    "LitData": (by_litdata, "lit"),
    "Mosaic": (by_mosaic, "mds"),
    "Hugging Face datasets": (by_datasets, "parquet"),
}


def _workers(count: int) -> dict[str, Any]:
    return {"num_workers": count, "multiprocessing_context": "fork"} if count else {}


def _from_samples(samples: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {name: [sample[name] for sample in samples] for name in ("__key__", "cls", "data")}
    return _from_tar(columns | {"cls": torch.tensor([*map(int, columns["cls"])])})


def _from_tar(batch: dict[str, Any]) -> dict[str, Any]:
    ids = torch.tensor([*map(int, batch["__key__"])])
    return {"id": ids, "label": batch["cls"], "data": batch["data"]}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result in a new process, which has imported the libraries and used none."""
    with ProcessPoolExecutor(1, CONTEXT) as process:
        return process.submit(function, *arguments).result()


def cold_epoch(data: Data, open_loader: Opener) -> float:
    """The seconds from nothing to an epoch's last batch, if it has every row once and intact."""
    with tempfile.TemporaryDirectory() as cache:
        start, ids, kept = time.perf_counter(), [], []
        for number, batch in enumerate(open_loader(cache)):
            ids += batch["id"].tolist()
            if number % 16 == 0:
                kept.append((batch["id"].tolist(), batch["label"].tolist(), batch["data"]))
            seconds = time.perf_counter() - start
    assert ids != sorted(ids) == [*range(data.rows)]
    for rows, labels, payloads in kept:
        assert labels == [row // data.each for row in rows]
        assert [*map(bytes, payloads)] == [*map(data.payload, rows)]
    return seconds


def raw_gets(urls: list[str]) -> float:
    """The seconds to fetch these files and drop their bytes: whole, with obstore, 32 at a time."""
    start, bucket = time.perf_counter(), obstore.store.from_url(f"s3://{BUCKET}")
    with ThreadPoolExecutor(32) as threads:
        sizes = [*threads.map(lambda url: len(bucket.get(url.split("/", 3)[3]).bytes()), urls)]
    assert all(sizes)
    return time.perf_counter() - start


def race_cold(store: Any, rows: str, data: Data, settings: dict[str, list[dict[str, int]]]) -> None:
    """Record cold epochs of batchline, of raw GETs, and of each peer with each of its settings."""
    stored, elapsed = store_all(store, data), [0.0]

    def timed(*call: Any) -> int:
        elapsed[0] += apart(*call)
        return data.rows

    def epoch(opener: Any, format: str, **options: int) -> Callable[[], int]:
        return partial(timed, cold_epoch, data, partial(opener, stored[format].url, **options))

    def raw(format: str) -> Callable[[], int]:
        urls = [store.s3(f"{format}/{number:02}.{format}") for number in range(SHARDS)]
        return partial(timed, raw_gets, urls)

    ours = {
        "Parquet": (epoch(our_loader, "parquet"), raw("parquet")),
        "Parquet in eight row groups": (epoch(our_loader, "groups"), raw("parquet")),
        "tar": (epoch(by_us_from_tar, "tar"), raw("tar")),
    }
    contenders = {
        f"{who} {format}": run
        for format, pair in ours.items()
        for who, run in zip((OURS, RAW), pair, strict=True)
    }
    for name, (opener, format) in PEERS.items():
        for options in settings[name]:
            setting = ", ".join(f"{value} {option}" for option, value in options.items())
            contenders[f"{name}: {setting}"] = epoch(opener, format, **options)
    times = race(contenders, rounds=5, patience_s=6, clock=lambda: elapsed[0])
    for format in ours:
        peers = ["WebDataset"] if format == "tar" else [*PEERS]
        figures = {who: times[f"{who} {format}"] for who in (OURS, RAW)}
        figures |= {name: cost for name, cost in times.items() if name.partition(":")[0] in peers}
        speedups = {**dict.fromkeys(peers, 2), RAW: 0.8}
        record(f"A cold epoch of {rows}, from {format}", "µs a row", figures, speedups=speedups)
