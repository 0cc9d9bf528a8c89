"""What must work on every system. `test_systems.py` runs each in a process of its own."""

import io
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import batchline as bl
from batchline.torch import DataLoader
from tests.datasets import Augmented, Calls
from tests.helpers import assert_same


def large(index):
    return torch.rand(300, 300), index


def as_numbers(rows):
    """torch's workers send tensors by descriptor on Linux, which the simulation has taken away."""
    return [[np.asarray(field) for field in row] for row in rows]


def workers(folder):
    """Both messages and batches are far larger than a socket's buffer."""
    dataset = data.ConcatDataset([Augmented(3), Calls(6, large), Calls(10**6, divmod_by_7)])
    batches = [[0, 1], [3, 4, 5], range(9, 60_009), [2, 6]]
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": as_numbers}
    runs = []
    for kind in (DataLoader, data.DataLoader):
        torch.manual_seed(0)
        loader = kind(dataset, batch_sampler=[list(rows) for rows in batches], **options)
        runs.append([batch[:3] + batch[-1:] for _ in range(2) for batch in loader])
    assert_same(*runs)


def divmod_by_7(index):
    return divmod(index, 7)


def troubled(index):
    if index == 1:
        raise KeyError("this one is broken")
    return os._exit(3) if index == 2 else wait_for_the_network() if index == 3 else index


def wait_for_the_network():
    time.sleep(200)


def faults(folder):
    iterator = iter(DataLoader(Calls(3, troubled), num_workers=1, prefetch_factor=1))
    assert next(iterator).tolist() == [0]
    with pytest.raises(KeyError, match="broken"):
        next(iterator)
    with pytest.raises(RuntimeError, match="exit code 3"):
        next(iterator)
    loader = DataLoader(Calls(4, troubled), sampler=[0], num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 1
    loader.sampler[:], loader.timeout = [3], 1
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*wait_for_the_network"):
        list(loader)
    assert not torch.multiprocessing.active_children()


class Arrays(data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index]), index


def files(folder):
    columns = {"x": np.array([1.5, 2.5]), "text": ["one\ntwo", "three"]}
    bl.write(columns, folder / "a.arrow")
    (folder / "a.csv").write_bytes(b'x,text\r\n1.5,"one\ntwo"\r\n2.5,three\r\n')
    for name in ("a.arrow", "a.csv"):
        assert_same(bl.read(folder / name).take([0, 1]), columns, name)

    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    images = bl.Images([png.getvalue()] * 2, 4, dtype="uint8", cache=True)
    assert_same(images.take([0, 1])[1], pixels.transpose(2, 0, 1))

    paths = [str(folder / f"{number}.npy") for number in range(40)]
    for number, path in enumerate(paths):
        np.save(path, np.full(3, number))
    assert_same(*(list(kind(Arrays(paths), 8)) for kind in (DataLoader, data.DataLoader)))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
