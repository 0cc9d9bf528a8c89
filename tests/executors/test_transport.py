"""Any picklable batch arrives whole, and stays the caller's own."""

import dataclasses
import gc
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from batchline.executors.processes.segments import Segment
from batchline.executors.processes.transport import Unpacker
from batchline.torch import DataLoader
from tests.datasets import Calls
from tests.helpers import ROOT, assert_same, run_python
from tests.isolation import no_namespace

LARGE = 80_000  # floats: enough to be lent, not copied


def filled(size, floats=LARGE):
    return Calls(size, lambda index: torch.full((floats,), float(index)))


def assert_filled(batches):
    assert [(b.min().item(), b.max().item()) for b in batches] == [
        (n, n) for n in range(len(batches))
    ]


def mappings():
    with open("/proc/self/maps") as maps:
        return [line for line in maps if "memfd:batchline" in line]


@dataclasses.dataclass
class Record:
    values: object
    note: str


@pytest.mark.parametrize("size", [3, 300], ids=["socket", "shared memory"])
def test_everything_survives(size):
    square = torch.rand(size, size)
    values = [
        *(square.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.int8)),
        square.T,
        square[::2, 1:],
        square.expand(2, size, size),
        square.clone().requires_grad_(),
        torch.nn.Parameter(square),
        square.to_sparse(),
        torch.empty(0, size),
        torch.tensor(1.5),
        *(square.numpy().astype(dtype) for dtype in (">f8", "U3", "O", "f2", [("a", "f4")])),
        np.arange(size * size).astype("M8[s]"),
        np.asfortranarray(square.numpy()),
        np.broadcast_to(np.float32(1), (size, size)),
        np.array(2),
        "text" * size * size,
        {"nested": [None, (1, b"2")]},
    ]
    for _ in DataLoader(Calls(3), num_workers=1, collate_fn=lambda _: Record(values, "note")):
        assert _.note == "note"
        assert_same(_.values, values)
        assert _.values[4].stride() == square.T.stride()


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from([1, 9_000, 70_000, 200_000]), st.booleans()), max_size=30)
)
def test_batches_of_any_sizes_kept_or_dropped(plan):
    def load(index):
        return torch.full((plan[index][0],), index), np.full(plan[-index][0], index), index

    kept = []
    for index, batch in enumerate(DataLoader(Calls(len(plan), load), num_workers=2)):
        assert_same(batch, default_collate([load(index)]))
        if plan[index][1]:
            kept.append((index, batch[0][0, -1:].detach().numpy(), batch[1]))
    assert all((view == index).all() and (other == index).all() for index, view, other in kept)


class Picture(torch.Tensor):
    pass


def test_a_view_travels_without_the_rest_of_its_storage():
    whole = torch.rand(1000, 8)

    def load(index):
        picture = whole[index].as_subclass(Picture)
        picture.number = index
        return picture

    picture = next(iter(DataLoader(Calls(9, load), None, sampler=[3], num_workers=1)))
    assert (type(picture), picture.number, picture.tolist()) == (Picture, 3, whole[3].tolist())
    assert picture.untyped_storage().nbytes() == 32


def test_stacked_batches_are_contiguous_as_from_torchs_workers():
    dataset = Calls(12, lambda _: torch.zeros(4, 32, 32, 3).permute(0, 3, 1, 2))
    assert all(batch.is_contiguous() for batch in DataLoader(dataset, 2, num_workers=1))


def test_slots_are_reused_and_bounded():
    gc.collect()
    before, addresses = len(mappings()), set()
    for index, batch in enumerate(DataLoader(filled(60), num_workers=2)):
        assert batch[0, -1] == index and len(mappings()) - before <= 10
        batch.fill_(-1)
        addresses.add(batch.data_ptr())
    assert len(addresses) <= 10
    del batch
    assert len(mappings()) == before


def test_default_collation_writes_straight_into_shared_memory(monkeypatch):
    stack = torch.stack
    monkeypatch.setattr(
        torch, "stack", lambda rows, out: stack(rows, out=out).fill_(out is not None)
    )
    direct = [batch[0, 0].item() for batch in DataLoader(filled(30), num_workers=1)]
    assert sum(direct) >= 25  # a slot is made to measure for its first batch


def test_a_transform_may_keep_earlier_batches():
    previous = []

    def add_the_first(batch):
        previous.append(batch)
        return batch + previous[min(8, len(previous) - 1)] - min(8, len(previous) - 1)

    assert_filled(
        [b.clone() for b in DataLoader(filled(30), num_workers=1, batch_transform=add_the_first)]
    )


def test_ten_thousand_batches_with_few_descriptors():
    run_python(
        code="""
        import resource, numpy as np
        from batchline.numpy import DataLoader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        class Filled:
            def __len__(self): return 100
            def __getitem__(self, i): return np.full(70_000 if i < 8 else 9_000, i, np.float32)
        loader = DataLoader(Filled(), num_workers=2)
        kept = [batch for _ in range(100) for batch in loader]
        for batch in kept:
            batch += 1
        assert len(kept) == 10_000
        assert all((batch == n % 100 + 1).all() for n, batch in enumerate(kept))
    """
    )


def test_a_fork_shares_no_batch_with_its_parent():
    iterator = iter(DataLoader(filled(30), num_workers=1))
    inherited, overwritten = next(iterator), next(iterator)
    read, write = os.pipe()
    child = os.fork()
    if not child:
        overwritten.numpy().fill(-1)
        os.read(read, 1)
        os._exit(int(inherited.numpy().any()))
    del inherited
    assert [batch[0, -1].item() for batch in iterator] == list(range(2, 30))
    os.write(write, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert (overwritten == 1).all()
    os.close(read), os.close(write)


def test_a_fork_waits_for_a_thread_that_is_taking_a_batch(monkeypatch):
    inside, forked, collect = threading.Event(), threading.Event(), Unpacker._collect
    iterator, overlapped = iter(DataLoader(filled(9), num_workers=1)), []

    def pausing(unpacker):
        if threading.current_thread() is reader and not inside.is_set():
            inside.set()
            overlapped.append(forked.wait(0.3))
        collect(unpacker)

    batches = []
    reader = threading.Thread(target=batches.extend, args=[iterator])
    monkeypatch.setattr(Unpacker, "_collect", pausing)
    reader.start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(0)
    forked.set()
    os.waitpid(child, 0), reader.join()
    assert overlapped == [False] and [batch.max() for batch in batches] == list(range(9))


def test_abandoned_epochs_give_their_slots_back():
    loader = DataLoader(filled(9), num_workers=1, persistent_workers=True)
    for _ in range(10):
        assert next(iter(loader)).max() == 0
    shared = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in mappings()]
    assert all(any(batch.data_ptr() in span for span in shared) for batch in loader)


def test_the_portable_fallback(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    before, batches = len(mappings()), []
    for batch in DataLoader(filled(12), num_workers=2):
        batches.append(batch)
        assert len(mappings()) <= before
    assert_filled(batches)


def test_without_any_shared_memory(monkeypatch):
    def refuse(size):
        raise OSError("no space left")

    monkeypatch.setattr(Segment, "create", refuse)
    assert_filled(list(DataLoader(filled(12), num_workers=2)))


def test_a_tiny_dev_shm():
    mount = "mount -t tmpfs -o size=64k tmpfs /dev/shm"
    unshare = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare, mount], capture_output=True).returncode
    ):
        no_namespace("cannot make a private mount namespace")
    code = """if True:
        import torch
        from batchline.torch import DataLoader
        images = torch.arange(8.0).view(8, 1).expand(8, 500_000).clone()
        for method in ("fork", "spawn"):
            loader = DataLoader(images, 2, num_workers=1, multiprocessing_context=method,
                                collate_fn=lambda rows: torch.utils.data.default_collate(rows))
            assert torch.cat(list(loader)).equal(images)
    """
    command = [*unshare, f'{mount} && exec "$0" -c "$1"', sys.executable, code]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
