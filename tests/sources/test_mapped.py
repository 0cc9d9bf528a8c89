import os
import pickle

import numpy as np
import pytest

from batchline import Ragged, Table
from batchline.sources.mapped import by_reference, map_file
from tests.helpers import assert_same, run_python

DATA = np.arange(20_000).reshape(5000, 4)
SMALL = 2000  # bytes of pickle, far too few for the data


@pytest.fixture(params=["with /proc", "without"])
def path(tmp_path, request, monkeypatch):
    if request.param == "without":  # as on macOS
        monkeypatch.setattr("batchline.sources.mapped._MAPS", tmp_path / "none")
        monkeypatch.setattr("batchline.sources.mapped._COMPARED_BYTES", 999)
    np.save(tmp_path / "my data.npy", DATA)
    return tmp_path / "my data.npy"


def by_numpy(path):
    return np.load(path, mmap_mode="r")


def by_map_file(path):
    return map_file(path)[-DATA.nbytes :].view(DATA.dtype).reshape(DATA.shape)


def replace(path):
    """Put other data there, of the same size and date."""
    status, other = path.stat(), path.with_name("other.npy")
    np.save(other, -DATA)
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)


@pytest.mark.parametrize("load", [by_numpy, by_map_file])
@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[::-3, 1:], lambda a: np.asarray(a)[7:, 2], lambda a: a[:0]]
)
def test_a_mapped_file_travels_as_its_path_again_and_again(path, load, view):
    table = Table({"x": view(load(path))})
    for _ in range(3):
        pickled = pickle.dumps(table)
        assert len(pickled) < SMALL
        table = pickle.loads(pickled)
        assert_same(np.asarray(table["x"]), view(DATA))


def test_mapped_sequences_reach_another_process(path, tmp_path):
    np.save(tmp_path / "offsets.npy", np.arange(0, 5001, 2))
    pickled = pickle.dumps(Ragged.from_flat(by_numpy(path), by_numpy(tmp_path / "offsets.npy")))
    assert len(pickled) < SMALL
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[-1].tolist())"
    assert run_python(code=code, input=pickled, text=False).stdout.decode().strip() == str(
        DATA[-2:].tolist()
    )


def test_columns_of_one_file_share_one_mapping(path):
    mapped = by_numpy(path)
    first, second = (pickle.loads(pickle.dumps(by_reference([mapped[n:]])))[0] for n in (0, 1))
    assert np.shares_memory(first, second)


@pytest.mark.parametrize("load", [by_numpy, by_map_file])
@pytest.mark.parametrize("change", [replace, os.remove])
def test_after_the_file_is_gone_the_data_itself_travels(path, load, change):
    mapped = load(path)
    change(path)
    assert_same(np.asarray(pickle.loads(pickle.dumps(Table({"x": mapped})))["x"]), DATA)


@pytest.mark.parametrize("load", [by_numpy, by_map_file])
@pytest.mark.parametrize("change", [replace, os.remove, lambda path: path.write_bytes(b"")])
def test_a_file_that_changes_after_pickling_is_refused(path, load, change):
    pickled = pickle.dumps(Table({"x": load(path)}))
    earlier = pickle.loads(pickled)
    change(path)
    with pytest.raises(OSError, match=r"my data\.npy"):
        pickle.loads(pickled)
    assert len(earlier) == len(DATA)


def test_private_changes_to_a_mapping_travel(path):
    mapped = np.load(path, mmap_mode="c")
    mapped[0] = -1
    assert pickle.loads(pickle.dumps(Table({"x": mapped})))[0]["x"].tolist() == [-1] * 4


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_of_columns_travels_until_one_byte_of_it_differs(path, mode):
    np.save(path, np.asfortranarray(DATA))
    kept, replaced = (Table({"x": np.load(path, mmap_mode=mode)}) for _ in range(2))
    assert len(pickle.dumps(kept)) < SMALL
    (other := path.with_name("other.npy")).write_bytes(path.read_bytes()[:-1] + b"\1")
    other.replace(path)
    for table in (kept, replaced):
        assert_same(np.asarray(pickle.loads(pickle.dumps(table))["x"]), DATA)
