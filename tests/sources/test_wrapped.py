"""torch's dataset classes are gathered, and give what torch gives."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import batchline as bl
from batchline.numpy import DataLoader as NumPyLoader
from batchline.torch import DataLoader
from tests.helpers import assert_same
from tests.torch.parity import check_parity

DTYPES = [torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.uint8, torch.complex64]


def is_gathered(dataset, **options):
    loader = DataLoader(dataset, 3, **options)
    list(loader)
    return loader.report().reason is None


@st.composite
def forms(draw, depth=2):
    """What a sample looks like: a (dtype, shape) leaf, or a list or dict of forms."""
    if not depth or draw(st.booleans()):
        return draw(st.sampled_from(DTYPES)), draw(st.sampled_from([(), (2,), (3, 2), (0,)]))
    parts = draw(st.lists(forms(depth - 1), min_size=1, max_size=3))
    return parts if draw(st.booleans()) else {f"k{n}": part for n, part in enumerate(parts)}


@st.composite
def datasets(draw, form, size, depth=3):
    """Any nesting of torch's classes with `size` samples of `form`."""
    how = draw(st.sampled_from(["plain", "subset", "concat"])) if depth else "plain"
    if how == "subset":
        below = draw(st.integers(1, 8))
        rows = draw(st.lists(st.integers(-below, below - 1), min_size=size, max_size=size))
        kind = draw(st.sampled_from([list, np.array, torch.tensor])) if rows else list
        return data.Subset(draw(datasets(form, below, depth - 1)), kind(rows))
    if how == "concat":
        cut = draw(st.integers(0, size))
        return data.ConcatDataset([draw(datasets(form, n, depth - 1)) for n in (cut, size - cut)])
    if isinstance(form, dict):
        return data.StackDataset(**{k: draw(datasets(f, size, depth)) for k, f in form.items()})
    if isinstance(form, list):
        if all(isinstance(part, tuple) for part in form) and draw(st.booleans()):
            return data.TensorDataset(*(values(*part, size) for part in form))
        return data.StackDataset(*(draw(datasets(part, size, depth)) for part in form))
    tensor = values(*form, size)
    return tensor.numpy() if form[0] is not torch.bfloat16 and draw(st.booleans()) else tensor


def values(dtype, shape, size):
    return (
        (torch.rand(2 * size, *shape) * 100)
        .round()
        .remainder(3 if dtype is torch.bool else 99)
        .to(dtype)[::2]
    )


@given(st.data())
def test_any_nesting(draws):
    dataset = draws.draw(datasets(draws.draw(forms()), draws.draw(st.integers(1, 9))))
    try:
        list(data.DataLoader(dataset, len(dataset)))
        list(data.DataLoader(data.Subset(dataset, range(len(dataset))[::-1]), len(dataset)))
        check_parity(dataset, {"batch_size": 3, "shuffle": True}, epochs=1)
    except TypeError:  # torch cannot stack an array's rows onto a tensor's
        assert "ConcatDataset" in repr(_classes(dataset))
    assert is_gathered(dataset)


def _classes(dataset):
    parts = getattr(dataset, "datasets", [dataset.dataset] if hasattr(dataset, "dataset") else [])
    return type(dataset), [*map(_classes, parts.values() if isinstance(parts, dict) else parts)]


def test_random_split_runs_no_python_for_each_row(monkeypatch):
    whole = data.ConcatDataset([data.TensorDataset(torch.arange(n, n + 10)) for n in (0, 10)])
    train, _ = data.random_split(whole, [15, 5])
    for kind in (data.TensorDataset, data.ConcatDataset, data.Subset):
        monkeypatch.setattr(kind, "__getitem__", None)
    assert torch.cat([rows for (rows,) in DataLoader(train, 4)]).tolist() == train.indices


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u2", "i4", "u8", "f2", "f4", "c16", ">f4", "U2", "M8[s]", "O"]
)
@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_bare_arrays(dtype, shape):
    array = np.ones(shape, dtype)
    try:
        expected = list(data.DataLoader(array, 4))
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            list(DataLoader(array, 4))
    else:
        assert_same(list(DataLoader(array, 4)), expected)


def test_a_mapped_array(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(20.0).reshape(10, 2))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert is_gathered(mapped)
    assert_same(torch.cat(list(DataLoader(mapped, 3))), torch.arange(20.0).double().view(10, 2))


def test_subclasses_keep_their_own_indexing():
    class Doubling(data.TensorDataset):
        def __getitem__(self, index):
            return [2 * field for field in super().__getitem__(index)]

    class Renamed(bl.Table):
        def __getitem__(self, index):
            return {"z": super().__getitem__(index)["x"]}

    check_parity(data.Subset(Doubling(torch.arange(5)), [4, 1]), {"batch_size": 2})
    check_parity(Renamed({"x": [1, 2, 3]}), {"batch_size": 2})


def test_gradients_flow():
    weights = torch.ones(4, 2, requires_grad=True)
    check_parity(data.TensorDataset(weights), {"batch_size": 3})
    (batch,) = next(iter(DataLoader(data.TensorDataset(weights), 3)))
    batch.sum().backward()
    assert weights.grad[:, 0].tolist() == [1, 1, 1, 0]


def test_sparse_tensors_fail_or_collate_as_in_torch():
    dataset = data.TensorDataset(torch.eye(4).to_sparse())
    with pytest.raises(RuntimeError, match="sparse"):
        list(DataLoader(dataset, 2))
    check_parity(
        dataset, {"batch_size": 2, "collate_fn": lambda rows: [r.to_dense() for (r,) in rows]}
    )


def test_channels_last_rows_stay_so():
    videos = torch.rand(4, 2, 5, 5, 3).permute(0, 1, 4, 2, 3)
    assert (
        next(iter(DataLoader(videos, 2))).stride()
        == next(iter(data.DataLoader(videos, 2))).stride()
    )


def test_unlike_parts_are_promoted_as_in_torch():
    parts = [data.TensorDataset(torch.arange(3)), data.TensorDataset(torch.arange(3.0))]
    check_parity(data.ConcatDataset(parts), {"batch_size": 2})


def test_changes_during_an_epoch_are_seen():
    def run(kind):
        whole = data.TensorDataset(torch.arange(10))
        subset = data.Subset(whole, list(range(10)))
        changes = [
            lambda: whole.tensors[0].add_(100),
            subset.indices.reverse,
            whole.tensors[0].share_memory_,
            lambda: setattr(whole, "tensors", (torch.zeros(10),)),
            lambda: None,
        ]
        return [
            (batch, change() is None)
            for batch, change in zip(kind(subset, 2), changes, strict=True)
        ]

    assert_same(run(DataLoader), run(data.DataLoader))


def test_a_batch_is_the_callers_own():
    tensor = torch.zeros(4, 2)
    for batch in DataLoader(tensor, 4):
        batch += 1
    assert not tensor.any()


@pytest.mark.parametrize("kind", [DataLoader, NumPyLoader])
def test_sources_keep_their_padding_inside_torchs_classes(kind):
    rows = [[n] * (n % 4) for n in range(12)]
    first, second = (
        bl.Table({"x": bl.Ragged(part, pad_value=-1), "name": [str(row) for row in part]})
        for part in (rows[:5], rows[5:])
    )
    joined = data.ConcatDataset(
        [first, data.Subset(second.select(slice(None, None, -1)), [0, 1, 2])]
    )
    order = [7, 0, 3, 5, 6]
    ((batch),) = kind(data.Subset(joined, order), 5)
    expected = [(rows[:5] + rows[:8:-1])[row] for row in order]
    assert batch["x"].values.tolist() == [row + [-1] * (3 - len(row)) for row in expected]
    assert batch["name"] == [str(row) for row in expected]


def test_an_index_out_of_range_names_the_row_and_column():
    with pytest.raises(IndexError, match=r"(?s)row 5 is out of range.*column 'x'"):
        list(DataLoader(bl.Table({"x": [1, 2]}), sampler=[5]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_tensors_on_a_gpu_are_gathered_there():
    dataset = data.TensorDataset(torch.rand(9, 2, device="cuda"), torch.arange(9))
    check_parity(dataset, {"batch_size": 4, "shuffle": True})
    assert is_gathered(dataset)


def test_tensors_on_another_device_are_gathered_there():
    dataset = torch.empty(9, 2, device="meta")
    assert next(iter(DataLoader(dataset, 4))).is_meta and is_gathered(dataset)
