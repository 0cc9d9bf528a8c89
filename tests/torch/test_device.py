"""device= and pin_memory. Tests that take `gpu` run on a simulated GPU, and on any real one."""

import dataclasses
import gc
import io
import weakref
from collections import OrderedDict, deque, namedtuple
from types import MappingProxyType

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data as stock

import batchline as bl
from batchline.structure import leaves, map_leaves
from batchline.torch import DataLoader
from batchline.torch import device as delivery
from tests.helpers import assert_same, generator_states
from tests.torch import simulated_cuda
from tests.torch.simulated_cuda import SimulatedCuda

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_no_accelerator = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="this machine has an accelerator"
)
THREADS = {"num_workers": 2, "executor": "threads"}
Pair = namedtuple("Pair", "left to")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


class RealCuda:
    holds = staticmethod(lambda tensor: tensor.is_cuda)

    def read(self, tensor):
        assert tensor.is_cuda
        return tensor.cpu()


@pytest.fixture
def simulated(monkeypatch):
    delivery._side_stream.cache_clear()
    with SimulatedCuda(monkeypatch) as cuda:
        yield cuda
    delivery._side_stream.cache_clear()


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_cuda)])
def gpu(request):
    return RealCuda() if request.param == "real" else request.getfixturevalue("simulated")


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


@pytest.mark.parametrize(("options", "ahead"), [({}, 0), ({"seed": 0}, 1), (THREADS, 1)], ids=str)
def test_each_batch_takes_one_transfer_and_two_buffers_serve_them_all(simulated, options, ahead):
    dataset = stock.TensorDataset(torch.rand(20, 3), torch.arange(20), torch.rand(20) > 0.5)
    for number, _ in enumerate(DataLoader(dataset, 2, device="cuda", **options), 1):
        assert len(simulated.transfers) == min(number + ahead, 10)
    assert len(simulated.pinned) == 2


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


# Pinning.


class Pinnable:
    pinned = False

    def pin_memory(self):
        self.pinned = True
        return self


@needs_no_accelerator
def test_pinning_without_an_accelerator_warns_and_changes_nothing():
    with pytest.warns(UserWarning, match="pin_memory=True has no effect"):
        assert not delivered(Pinnable(), pin_memory=True).pinned


def test_pinning_reaches_every_tensor_and_every_object_that_can(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: -tensor)  # leaves a mark
    x = torch.ones(2, 2)
    padded = bl.Padded(x, x[0], x)
    batch = {"r": Record(x, "r"), "p": padded, "list": ["name", x], "own": Pinnable()}
    with pytest.warns(UserWarning, match="pin_memory_device is deprecated"):
        pinned = delivered(batch, pin_memory=True, pin_memory_device="cuda")
    assert_same([pinned["r"].x, pinned["p"]], [-x, bl.Padded(-x, -x[0], -x)])
    assert_same(pinned["list"], ["name", -x])
    assert pinned["own"].pinned


@pytest.mark.parametrize("pin_memory", [False, True])
def test_what_cannot_be_moved_is_pinned_if_asked(gpu, pin_memory):
    assert delivered(Pinnable(), device="cuda", pin_memory=pin_memory).pinned == pin_memory


# What only a real GPU can show.


@needs_cuda
def test_pinned_batches_equal_torchs_and_can_be_kept():
    dataset = stock.TensorDataset(torch.rand(50, 300), torch.arange(50))
    batches = list(DataLoader(dataset, 4, pin_memory=True))
    assert all(tensor.is_pinned() for tensor in leaves(batches))
    assert_same(batches, list(stock.DataLoader(dataset, 4, pin_memory=True)))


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
    copying = delivery._side_stream(torch.device("cuda", torch.cuda.current_device()))
    with torch.cuda.stream(training):
        for batch in DataLoader(rows, seed=0, device="cuda"):
            with torch.cuda.stream(training if slow == "training" else copying):
                torch.cuda._sleep(10_000_000)
            extremes.append(torch.stack(batch.aminmax()))
        assert torch.stack(extremes).tolist() == [[row, row] for row in range(64)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    batches = list(DataLoader(torch.arange(6), 2, seed=0, device="cuda:1"))
    assert_same(batches, list(torch.arange(6, device="cuda:1").split(2)))
    assert torch.cuda.current_device() == 0
