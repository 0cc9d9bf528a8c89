"""Rows of HDF5 files, and an .npy file for each sample."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils import data as stock

from batchline.torch import DataLoader
from batchline.torch.vectorize.libraries.numpy import load
from tests.torch.pipelines.checks import as_torch, facts
from tests.torch.vectorize.checks import dataset

LAYOUTS = [{}, {"chunks": True}, {"compression": "gzip"}, {"track_times": True}]


@settings(max_examples=60)
@given(
    st.sampled_from(["u1", "i2", "i8", "f4", "f8", "?"]),
    st.sampled_from([(), (3,), (2, 3)]),
    st.sampled_from(LAYOUTS),
    st.sampled_from([{}, {"userblock_size": 512}, {"libver": "latest"}]),
    st.sampled_from(["self.x[i]", "self.file['group/x'][i]", "self.x[i, ...]", "self.x[-1 - i]"]),
    st.sampled_from([None, "core"]),
)
def test_hdf5_rows(tmp_path_factory, dtype, shape, layout, options, read, driver):
    path = tmp_path_factory.mktemp("hdf5") / "data.h5"
    values = np.random.default_rng(0).integers(0, 5, (20, *shape)).astype(dtype)
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("group/x", data=values, **layout)
    with h5py.File(path, driver=driver) as file:
        data = dataset(f"return {read}", file=file, x=file["group/x"])
        sampler = [3, 3, 19, 0, 7, 2, 2, 11, 5, 1]
        assert "h5py rows" in as_torch(data, shuffle=False, sampler=sampler).program


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(120, dtype="f4").reshape(20, 2, 3)
        file["swapped"] = np.arange(60, dtype=">i4").reshape(20, 3)
        file["text"] = [f"row {row}" for row in range(20)]
        file["short"] = np.arange(15)
        file.create_dataset("unwritten", (20, 2), "i4", fillvalue=7)
        for row in range(20):
            file[f"groups/{row}"] = np.full(2, row)
    return tmp_path / "data.h5"


@pytest.mark.parametrize(
    "read",
    [
        *("['x'][i, 1]", "['x'][i, :, 1:]", "['x'][i : i + 1]", "['x'][i][0, 0]", "['x'][()][i]"),
        *("['swapped'][i]", "['text'][i]", "['short'][i]", "['unwritten'][i]"),
        *("['groups'][str(i)][:]", "['x'][i] + np.random.rand()", "['x'][np.random.randint(20)]"),
    ],
)
def test_other_ways_to_read(path, read):
    with h5py.File(path) as file:
        as_torch(dataset(f"return self.file{read}", file=file), fails=None)


def test_rows_are_read_ahead_of_an_unknown_step(path):
    with h5py.File(path) as file:
        data = dataset("x = self.x[i]\nx += np.random.rand()\nreturn x", x=file["x"])
        report = as_torch(data, shuffle=False, sampler=[1, 2, 3, 4, 5, 5, 5, 6, 7, 7])
    assert "h5py rows" in report.program


def test_a_file_that_is_written_to_and_then_closed(path):
    with h5py.File(path, "r+") as file:
        data = dataset("return self.x[i]", x=file["x"])
        loaders = [iter(kind(data, 2)) for kind in (DataLoader, stock.DataLoader)]
        for number in range(4):
            file["x"][2 * number] = -number
            assert facts(next(loaders[0])) == facts(next(loaders[1]))
    with pytest.raises(Exception) as theirs:
        next(loaders[1])
    with pytest.raises(theirs.type):
        next(loaders[0])


def test_a_file_that_is_opened_for_each_sample(path):
    data = dataset(
        "with self.open(self.path) as f:\n    return f['x'][i]", open=h5py.File, path=path
    )
    as_torch(data)


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from("CF"),
)
def test_load_gives_what_numpy_gives(tmp_path_factory, array, order):
    path = tmp_path_factory.getbasetemp() / "array.npy"
    np.save(path, np.asarray(array, order=order))
    ours, theirs = load(path), np.load(path)
    assert facts(ours) == facts(theirs)
    assert (ours.strides, ours.flags.writeable) == (theirs.strides, True) or not ours.size


@pytest.mark.parametrize("damage", [lambda x: x[:-3], lambda x: x[:40], lambda x: b"", None])
def test_a_damaged_or_missing_file_raises_what_numpy_raises(tmp_path, damage):
    paths = [tmp_path / f"{row}.npy" for row in range(20)]
    for row, path in enumerate(paths):
        np.save(path, np.full(4, row))
    paths[13].write_bytes(damage(paths[13].read_bytes())) if damage else paths[13].unlink()
    data = dataset("return np.load(self.paths[i])", paths=paths)
    assert "a quicker load" in as_torch(data, shuffle=False, fails=True).program
