"""What nodes fetch from an S3 server, what a resume fetches, and how well a batch is mixed.

The data is that of `shards_records`: 64 shards of one class each, in eight row groups. Each node is
a rank with an empty cache of its own, and a relay counts the bytes that the server sends. A resume
starts on an empty cache from the state at 90% of an epoch. batchline goes from two nodes to three;
the peers stay on one process. A tenth of the rows is left, and the 128 open blocks are a quarter of
the data. WebDataset cannot resume, and has to read everything again. Peers shuffle with their
defaults, and WebDataset with a buffer of 1,000. A perfect shuffle gives 41 labels in a batch of 64.
"""

import tempfile
from collections import Counter
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from benchmarks.harness import OURS, record
from benchmarks.workloads._stores import BATCH_SIZE, RECORDS, isolated, our_loader

STOP = RECORDS.rows * 9 // 10 // (2 * BATCH_SIZE) * 2  # in batches
Batches = list[list[int]]


def our_nodes(url: str, count: int, state: Any = None, steps: int | None = None) -> Any:
    """The rows of each node's batches, and the state after them."""
    batches = []
    for rank in range(count):
        with tempfile.TemporaryDirectory() as cache:
            loader = our_loader(url, cache, shard=(rank, count), return_step=True)
            if state:
                loader.load_state_dict(state)
            batches += [x["id"][: step.num_real].tolist() for x, step in islice(loader, steps)]
    return batches, loader.state_dict()


def first_part(open_loader: Any, cache: str) -> tuple[Batches, Any]:
    loader = open_loader(cache)
    batches = [batch["id"].tolist() for batch in islice(loader, STOP)]
    keeper = keeper_of(loader)
    return batches, None if keeper is None else keeper.state_dict()


def the_rest(open_loader: Any, cache: str, state: Any) -> Batches:
    if (keeper := keeper_of(loader := open_loader(cache))) is not None:
        keeper.load_state_dict(state)
    return [batch["id"].tolist() for batch in islice(loader, STOP if keeper is None else 0, None)]


def keeper_of(loader: Any) -> Any:
    """Whatever has its state."""
    return next((x for x in (loader, loader.dataset) if hasattr(x, "state_dict")), None)


def wrong_rows(batches: Batches) -> int:
    counts = Counter(row for batch in batches for row in batch)
    return sum(abs(counts[row] - 1) for row in range(RECORDS.rows))


def main(store: Any) -> None:
    from benchmarks.workloads import _streaming as peers

    stored = peers.store_all(store, RECORDS)
    url, size = stored["groups"]
    for count in (2, 3, 7, 32):
        store.relay.reset()
        assert not wrong_rows(our_nodes(url, count)[0])
        fetched = {OURS: store.relay.bytes / size}
        record(f"Bytes that a server sends to {count} nodes", "× the data", fetched, at_most=1.15)

    before, state = our_nodes(url, 2, steps=STOP // 2)
    store.relay.reset()
    runs = {OURS: (before, our_nodes(url, 3, state)[0], store.relay.bytes / size)}
    for name, (by_peer, format) in peers.PEERS.items():
        open_loader, folder = partial(by_peer, stored[format].url), tempfile.TemporaryDirectory()
        with folder as cache:
            before, state = peers.apart(first_part, open_loader, cache)
        store.relay.reset()
        with folder:  # LitData needs the same path
            after = peers.apart(the_rest, open_loader, cache, state)
        runs[name] = before, after, store.relay.bytes / stored[format].size

    wrong = {name: wrong_rows(before + after) for name, (before, after, _) in runs.items()}
    record("A resume at 90%: rows lost or repeated", "rows", wrong, at_most=0)
    fetched = {name: share for name, (_, _, share) in runs.items()}
    record("A resume at 90%: bytes fetched", "× the data", fetched, at_most=0.35)
    labels = {
        name: fmean(len({row // RECORDS.each for row in batch}) for batch in before)
        for name, (before, _, _) in runs.items()
    }
    labels[OURS] = fmean(len({x // RECORDS.each for x in batch}) for batch in our_nodes(url, 1)[0])
    record("Labels in a batch of 64 (more is better)", "labels", labels, at_least=32)


if __name__ == "__main__":
    isolated(main)
