"""device=. Tests that take `gpu` run on a simulated GPU, and on any real one."""

import dataclasses
import gc
import io
import threading
import weakref
from collections import OrderedDict, UserString, deque, namedtuple
from collections.abc import Sequence
from contextlib import nullcontext
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode
from torch.utils import data as stock

import batchline as bl
from batchline.structure import leaves, map_leaves
from batchline.torch import DataLoader, transfer
from tests.helpers import assert_same, generator_states, run_python
from tests.torch import simulated_cuda
from tests.torch.simulated_cuda import needs_cuda, needs_two_gpus

THREADS = {"num_workers": 2, "executor": "threads"}
Pair = namedtuple("Pair", "left to")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


class Fixed(Sequence):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Pinnable:
    pinned = False

    def pin_memory(self):
        self.pinned = True
        return self


def back(gpu, batch):
    """`batch` on the CPU again. Fails if a tensor is on the wrong side."""

    def leaf(value):
        if isinstance(value, bl.Padded):
            assert not gpu.holds(value.lengths)
            return bl.Padded(gpu.read(value.values), value.lengths, gpu.read(value.mask))
        return gpu.read(value) if isinstance(value, torch.Tensor) else value

    return map_leaves(leaf, batch, whole=bl.Padded)


def delivered(batch, **options):
    """What becomes of `batch`."""
    (result,) = DataLoader([0], collate_fn=lambda _: batch, **options)
    return result


def table(rows=40):
    tokens = bl.Ragged([torch.arange(1 + row * 7 % 23) for row in range(rows)])
    x = torch.arange(rows * 5.0).view(rows, 5)
    return bl.Table({"x": x, "tokens": tokens, "name": [f"row {row}" for row in range(rows)]})


class Logged(stock.Dataset):
    def __init__(self, rows=6, bad=()):
        self.rows, self.bad, self.asked = rows, bad, []

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.asked.append(index)
        if index in self.bad:
            raise OSError(f"row {index} is bad")
        return index + torch.rand(2)


# Values and structures.


@pytest.mark.parametrize("options", [{}, {"seed": 3}, THREADS, {"seed": 3, **THREADS}], ids=str)
@pytest.mark.parametrize("keep", [False, True], ids=["used at once", "kept"])
def test_batches_equal_those_on_the_cpu(gpu, options, keep):
    torch.manual_seed(0)
    expected = list(DataLoader(table(), 3, shuffle=True, **options))
    torch.manual_seed(0)
    loader = DataLoader(table(), 3, shuffle=True, device="cuda", **options)
    assert_same([back(gpu, batch) for batch in (list(loader) if keep else loader)], expected)


DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    tensor = (values.abs() * 50).floor().to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    view = draw(st.sampled_from(["whole", "stepped", "expanded"]))
    if view == "stepped" and shape:
        return tensor[..., ::2]
    return tensor.expand(2, *tensor.shape) if view == "expanded" else tensor


@settings(suppress_health_check=list(HealthCheck), max_examples=60)
@given(batches=st.lists(st.lists(tensors(), min_size=1, max_size=4), min_size=1, max_size=5))
def test_any_dtypes_shapes_and_strides_survive_sharing_a_buffer(gpu, batches):
    arrived = list(DataLoader(batches, None, collate_fn=list, seed=0, device="cuda"))
    assert_same(back(gpu, arrived), batches)
    for copy, tensor in zip(leaves(arrived), leaves(batches), strict=True):
        plain = tensor.to("cpu", copy=True)
        steps = zip(copy.stride(), plain.stride(), plain.shape, strict=True)
        assert all(ours == theirs for ours, theirs, size in steps if size > 1)


def test_containers_keep_their_types(gpu):
    x = torch.arange(3)
    batch = OrderedDict(a=Pair(x, ["name", x + 1]), b=(Record(x + 2, "r"), None, 1.5), to=x + 3)
    moved = delivered(batch, device="cuda")
    assert_same(back(gpu, moved["a"]), batch["a"])
    assert_same(vars(back(gpu, moved["b"][0])), vars(batch["b"][0]))
    assert type(moved) is OrderedDict and moved["b"][1:] == (None, 1.5) and gpu.holds(moved["to"])
    assert batch["a"].left is x  # the original is as it was

    proxy, queue = delivered([MappingProxyType({"x": x}), deque([x], 5)], device="cuda")
    assert (type(proxy), type(queue), queue.maxlen) == (MappingProxyType, deque, 5)
    assert_same([gpu.read(proxy["x"]), gpu.read(queue[0])], [x, x])


def test_objects_with_their_own_to_move_themselves(gpu):
    class InPlace:
        x = torch.arange(4)

        def to(self, device):
            self.x = self.x.to(device)

    @dataclasses.dataclass
    class Partly:
        x: torch.Tensor
        index: torch.Tensor

        def to(self, device):
            return Partly(self.x.to(device), self.index)

    x = torch.arange(4)
    in_place, partly = delivered([InPlace(), Partly(x, x)], device="cuda")
    assert_same([gpu.read(in_place.x), gpu.read(partly.x), partly.index], [x, x, x])
    assert not gpu.holds(partly.index)


def test_sequences_of_other_types_are_entered(gpu):
    x = torch.arange(3)
    fixed, span, text = delivered([Fixed([x, "name"]), range(3), UserString("ab")], device="cuda")
    assert (type(fixed), fixed[1], span, text) == (Fixed, "name", range(3), "ab")
    assert_same(gpu.read(fixed[0]), x)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_what_cannot_be_moved_is_pinned_if_asked(gpu, pin_memory):
    assert delivered(Pinnable(), device="cuda", pin_memory=pin_memory).pinned == pin_memory


def test_what_pinning_returns_does_not_take_another_tensors_place(gpu):
    x = torch.arange(3)
    batch = [SimpleNamespace(pin_memory=lambda: {"x": x}), x + 1]
    assert_same(back(gpu, delivered(batch, device="cuda", pin_memory=True)), [{"x": x}, x + 1])


def test_a_collate_fn_may_reuse_its_output(gpu):
    reused = {"x": torch.zeros(1, dtype=torch.int64)}

    def collate(rows):
        reused["x"].fill_(rows[0])
        reused["row"] = rows[0]
        return reused

    batches = list(DataLoader(range(6), collate_fn=collate, seed=0, device="cuda"))
    assert_same(back(gpu, batches), [{"x": torch.tensor([row]), "row": row} for row in range(6)])


def test_each_tensor_belongs_to_the_caller(gpu):
    x, y = delivered([torch.ones(1000), torch.arange(3)], device="cuda")
    assert_same(back(gpu, [x, y]), [torch.ones(1000), torch.arange(3)])
    assert y.untyped_storage().nbytes() == y.nbytes
    weight = torch.ones(1000, device=x.device, requires_grad=True)
    loss = (weight * x).sum()
    y += 1  # would spoil the saved x, if they were views of one tensor
    loss.backward()
    torch.save([x, y], io.BytesIO())


def test_an_epoch_may_begin_in_inference_mode_and_go_on_outside_it(gpu):
    iterator = iter(DataLoader(torch.arange(12), 2, device="cuda"))
    with torch.inference_mode():
        batches = [next(iterator) for _ in range(3)]
    assert_same(back(gpu, [*batches, *iterator]), list(torch.arange(12).split(2)))


def test_a_batch_sent_ahead_in_inference_mode_can_be_trained_on(gpu):
    iterator = iter(DataLoader(torch.ones(4), 2, seed=0, device="cuda"))
    with torch.inference_mode():
        next(iterator)
    assert not next(iterator).is_inference()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices(device):
    x = torch.arange(6.0).view(2, 3)
    padded = bl.Padded(x, torch.tensor([3, 2]), x > 0)
    batch = {"r": Record(x, "r"), "p": padded, "empty": x[:0], "packed": pack_sequence(list(x))}
    moved = delivered(batch, device=device)
    there = [moved["r"].x, moved["p"].values, moved["p"].mask, moved["empty"], moved["packed"].data]
    assert {tensor.device.type for tensor in there} == {device}
    assert_same([moved["p"].lengths, moved["packed"][1]], [padded.lengths, batch["packed"][1]])


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a CUDA device")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(RuntimeError, match="device='cuda:1' needs CUDA"):
        list(DataLoader(range(4), device="cuda:1", **THREADS))


# Running ahead changes nothing else.


def test_an_unseeded_loader_without_workers_draws_when_torchs_does(gpu):
    def run(loader, read):
        torch.manual_seed(0)
        return [(read(batch), torch.rand(1)) for batch in loader], generator_states()

    ours, our_states = run(DataLoader(Logged(), 2, shuffle=True, device="cuda"), gpu.read)
    theirs, their_states = run(stock.DataLoader(Logged(), 2, shuffle=True), lambda batch: batch)
    assert_same(ours, theirs)
    assert our_states == their_states


@pytest.mark.parametrize("options", [{}, THREADS], ids=str)
@pytest.mark.parametrize("dataset", [table(10), lambda: iter(range(10))], ids=["table", "stream"])
@pytest.mark.filterwarnings("ignore:A stream cannot seek")
def test_the_state_counts_only_delivered_batches(gpu, dataset, options):
    def run(loader):
        return [(batch, loader.state_dict()) for _ in range(loader.epoch, 2) for batch in loader]

    expected = run(DataLoader(dataset, 3, seed=1))
    assert_same(back(gpu, run(DataLoader(dataset, 3, seed=1, device="cuda", **options))), expected)
    for step, (_, state) in enumerate(expected, 1):
        resumed = DataLoader(dataset, 3, seed=1, device="cuda", **options)
        resumed.load_state_dict(state)
        assert_same(back(gpu, run(resumed)), expected[step:])


@pytest.mark.parametrize("options", [{}, {"seed": 0}, THREADS], ids=str)
def test_errors_come_in_their_turn(gpu, options):
    iterator, seen = iter(DataLoader(Logged(bad={1, 2, 5}), device="cuda", **options)), []
    for _ in range(6):
        try:
            seen.append(int(gpu.read(next(iterator))[0, 0]))
        except OSError as error:
            seen.append(str(error)[:12])
    assert seen == [0, "row 1 is bad", "row 2 is bad", 3, 4, "row 5 is bad"]
    assert list(iterator) == []


@pytest.mark.filterwarnings("ignore:Skipped sample")
def test_skipped_samples_are_reported_with_their_batch(gpu):
    loader = DataLoader(Logged(bad={2}), 2, seed=0, on_error="skip", device="cuda")
    assert [(len(gpu.read(batch)), len(loader.errors)) for batch in loader] == [
        (2, 0),
        (1, 1),
        (2, 1),
    ]


def test_an_iterator_dropped_at_its_last_batch_is_freed_at_once(gpu):
    iterator = iter(DataLoader(torch.arange(2), device="cuda", **THREADS))
    gc.disable()
    try:
        next(iterator), next(iterator)
        reference = weakref.ref(iterator)
        del iterator
        assert reference() is None
    finally:
        gc.enable()


# Transfers and their order, as the simulation sees them.


@pytest.mark.parametrize(
    ("options", "ahead", "in_flight"), [({}, 0, 0), ({"seed": 0}, 1, 0), (THREADS, 1, 4)], ids=str
)
def test_each_batch_takes_one_transfer_and_buffers_are_reused(simulated, options, ahead, in_flight):
    dataset = stock.TensorDataset(torch.rand(80, 3), torch.arange(80), torch.rand(80) > 0.5)
    for number, _ in enumerate(DataLoader(dataset, 2, device="cuda", **options), 1):
        assert len(simulated.transfers) == min(number + ahead, 40)
    assert 2 <= len(simulated.pinned) <= 2 + in_flight
    assert (threading.current_thread() in simulated.pinners) == (not in_flight)


def test_packs_take_one_transfer(simulated):
    packed = bl.Packed([[1, 2, 3], [4]], 4)
    assert_same(back(simulated, list(DataLoader(packed, device="cuda"))), list(DataLoader(packed)))
    assert len(simulated.transfers) == 1


def test_buffers_grow_seldom(simulated):
    batches = [torch.arange(size) for size in range(1, 300)]
    assert_same(back(simulated, list(DataLoader(batches, None, device="cuda"))), batches)
    assert len(simulated.pinned) <= 2 * 7  # doublings from 64 bytes to 4096


def test_a_batch_is_ordered_on_the_stream_that_asks_for_it(simulated):
    iterator = iter(DataLoader(torch.arange(4), device="cuda", **THREADS))
    for row in range(4):
        with simulated.using(simulated_cuda.Stream()):
            assert simulated.read(next(iterator)).tolist() == [row]


@pytest.mark.parametrize(
    "wait", [(simulated_cuda.Stream, "wait_event"), (simulated_cuda.Event, "synchronize")], ids=str
)
def test_the_simulation_notices_a_missing_wait(simulated, monkeypatch, wait):
    monkeypatch.setattr(*wait, lambda *arguments: None)
    batches = list(DataLoader(torch.arange(6), device="cuda"))
    assert torch.cat(back(simulated, batches)).tolist() != list(range(6))


@pytest.mark.parametrize("options", [{}, THREADS], ids=str)
def test_no_context_is_opened_on_a_device_that_was_not_named(simulated, options):
    batches = list(DataLoader(torch.arange(6), 2, device="cuda:3", **options))
    assert_same(back(simulated, batches), list(torch.arange(6).split(2)))
    assert (simulated.contexts, torch.cuda.current_device()) == ({3}, 0)


def test_the_simulation_notices_a_context_that_a_stream_opens(simulated):
    with torch.cuda.stream(simulated_cuda.Stream(3)):
        pass
    assert simulated.contexts == {0, 3}


# Worker threads.


def current(batch):
    return torch.cuda.current_device(), torch.cuda.current_stream()


def test_threads_follow_the_callers_device_and_stream(simulated):
    started_on = []
    loader = DataLoader(
        range(4),
        batch_transform=current,
        worker_init_fn=lambda _: started_on.append(torch.cuda.current_device()),
        persistent_workers=True,
        **THREADS,
    )
    for index in (2, 1):
        torch.cuda.set_device(index)
        assert list(loader) == [current(None)] * 4
    with torch.cuda.stream(simulated_cuda.Stream(1)):
        assert list(loader) == [current(None)] * 4
    assert (started_on, simulated.contexts) == ([2, 2], {1, 2})


def test_a_device_that_worker_init_fn_sets_stands(simulated):
    torch.cuda.set_device(3)
    options = {"batch_transform": current, "worker_init_fn": torch.cuda.set_device, **THREADS}
    assert [index for index, _ in DataLoader(range(4), **options)] == [0, 1, 0, 1]


def test_threads_do_not_start_cuda(simulated, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", pytest.fail)
    assert len(list(DataLoader(range(4), **THREADS))) == 4
    assert not simulated.contexts


# MPS, for which "meta" stands in.


class SimulatedMps(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and arguments[-1] == torch.device("mps"):
            if arguments[0].dtype in (torch.float64, torch.complex128):
                raise TypeError("MPS has no float64")
            return arguments[0].to("meta")
        return function(*arguments, **options or {})


def test_mps_gets_float32_for_float64_and_a_warning():
    real = torch.backends.mps.is_available()
    columns = {"x": np.ones(2), "z": np.ones(2, complex), "n": np.arange(2)}
    table = bl.Table({**columns, "steps": bl.Ragged([[0.5], [1.5, 2.5]])})
    with nullcontext() if real else SimulatedMps(), pytest.warns(UserWarning, match="MPS has no"):
        (batch,) = DataLoader(table, 2, device="mps")
    there = [batch["x"], batch["z"], batch["n"], batch["steps"].values]
    assert [x.dtype for x in there] == [torch.float32, torch.complex64, torch.int64, torch.float32]
    assert {x.device.type for x in there} == {"mps" if real else "meta"}


# What only a real GPU can show.


@needs_cuda
def test_unusual_tensors_arrive():
    x = torch.eye(3)
    batch = [x[:0], x.to_sparse(), x.clone().requires_grad_(), (x * 1j).conj(), x.cuda()]
    for moved, tensor in zip(delivered(batch, device="cuda"), batch, strict=True):
        assert_same(moved, tensor.cuda())


@needs_cuda
@pytest.mark.parametrize("slow", ["training", "copying"])
def test_batches_are_whole_when_one_stream_falls_far_behind(slow):
    rows = torch.arange(64, dtype=torch.int32)[:, None].expand(64, 1 << 18).contiguous()
    training, extremes = torch.cuda.Stream(), []
    copying = transfer.side_stream(torch.device("cuda", torch.cuda.current_device()))
    with torch.cuda.stream(training):
        for batch in DataLoader(rows, seed=0, device="cuda"):
            with torch.cuda.stream(training if slow == "training" else copying):
                torch.cuda._sleep(10_000_000)
            extremes.append(torch.stack(batch.aminmax()))
        assert torch.stack(extremes).tolist() == [[row, row] for row in range(64)]


@needs_two_gpus
def test_a_threads_cuda_call_goes_to_the_callers_device():
    with torch.cuda.device(1):
        batches = list(DataLoader(range(4), batch_transform=torch.Tensor.cuda, **THREADS))
    assert {batch.device.index for batch in batches} == {1}


@needs_two_gpus
def test_the_first_gpu_is_left_alone():
    run_python(
        code="""
        import torch
        from batchline.torch import DataLoader

        for workers in ({}, {"num_workers": 2, "executor": "threads"}):
            list(DataLoader(torch.arange(6), 2, device="cuda:1", **workers))
        assert not torch._C._cuda_hasPrimaryContext(0)
        """
    )


@needs_two_gpus
def test_a_device_that_is_not_the_current_one():
    batches = list(DataLoader(torch.arange(6), 2, seed=0, device="cuda:1"))
    assert_same(batches, list(torch.arange(6, device="cuda:1").split(2)))
    assert torch.cuda.current_device() == 0
