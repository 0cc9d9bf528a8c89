"""Tables, series and files of arrays."""

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, random_split

from benchmarks.pipelines.catalogue import pipeline
from benchmarks.pipelines.text import numbered


@pipeline("random_split of a TensorDataset")
def tensors(data):
    values = torch.tensor(data.hourly.to_numpy(), dtype=torch.float32)
    whole = TensorDataset(values[:, :-1], values[:, -1])
    return {"dataset": random_split(whole, [0.8, 0.2], torch.Generator().manual_seed(0))[0]}


class Tabular(Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, idx):
        features = torch.tensor(self.frame.iloc[idx, :-1].values, dtype=torch.float32)
        return features, torch.tensor(self.frame.iloc[idx, -1], dtype=torch.float32)


@pipeline("Rows of a DataFrame")
def frame_rows(data):
    return {"dataset": Tabular(data.hourly)}


class Forecast(Dataset):
    def __init__(self, frame, seq_len=96, label_len=48, pred_len=24):
        self.seq_len, self.label_len, self.pred_len = seq_len, label_len, pred_len
        self.data = ((frame - frame.mean()) / frame.std()).values

    def __len__(self):
        return len(self.data) - self.seq_len - self.pred_len + 1

    def __getitem__(self, index):
        s_end = index + self.seq_len
        r_begin = s_end - self.label_len
        return self.data[index:s_end], self.data[r_begin : s_end + self.pred_len]


@pipeline("Windows over a column-major array", 10)
def column_major(data):
    dataset = Forecast(data.hourly)
    assert dataset.data.flags.f_contiguous
    return {"dataset": dataset}


class Blocks(Dataset):
    def __init__(self, path, block_size):
        self.data, self.block_size = np.memmap(path, np.uint16, "r"), block_size

    def __len__(self):
        return (len(self.data) - 1) // 8 - self.block_size

    def __getitem__(self, idx):
        chunk = torch.from_numpy(self.data[idx : idx + self.block_size + 1].astype(np.int64))
        return chunk[:-1], chunk[1:]


@pipeline("Blocks of a memory-mapped token file")
def token_blocks(data):
    np.concatenate(numbered(data.sentences)).astype(np.uint16).tofile(data.scratch / "train.bin")
    return {"dataset": Blocks(data.scratch / "train.bin", 64)}


def hdf5_file(data):
    path = data.scratch / "drawings.h5"
    if not path.exists():
        with h5py.File(path, "w") as file:
            file["images"], file["labels"] = data.drawings
    return path


class Hdf5(Dataset):
    def __init__(self, path):
        file = h5py.File(path, "r")
        self.images, self.labels = file["images"], file["labels"]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.from_numpy(self.images[index]).float(), torch.tensor(self.labels[index])


@pipeline("h5py: rows of an open file", 6)
def hdf5_rows(data):
    return {"dataset": Hdf5(hdf5_file(data))}


class LazyHdf5(Dataset):
    def __init__(self, path):
        self.path, self.file = path, None
        with h5py.File(path, "r") as file:
            self.length = len(file["labels"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.file["images"][index], self.file["labels"][index]


@pipeline("h5py: a file opened on first use", 6)
def hdf5_lazily(data):
    return {"dataset": LazyHdf5(hdf5_file(data))}


class NpyFiles(Dataset):
    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, idx):
        return torch.from_numpy(np.load(self.paths[idx])).float(), self.labels[idx]


@pipeline("An .npy file for each sample", 3)
def npy_files(data):
    images, labels = data.drawings
    paths = [str(data.scratch / f"{number}.npy") for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        np.save(path, image)
    return {"dataset": NpyFiles(paths, labels.tolist())}


class Interactions(Dataset):
    def __init__(self, lines):
        self.pairs = [(user, item) for user, line in enumerate(lines[::16]) for item in line]
        self.seen, self.num_items = set(self.pairs), max(map(max, lines)) + 1

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, idx):
        user, positive = self.pairs[idx]
        negative = np.random.randint(self.num_items)
        while (user, negative) in self.seen:
            negative = np.random.randint(self.num_items)
        return user, positive, negative


@pipeline("Negative sampling in a loop")
def negative_sampling(data):
    return {"dataset": Interactions(numbered(data.sentences))}


class Noisy(Forecast):
    def __getitem__(self, index):
        past, future = super().__getitem__(index)
        past = past + np.random.normal(0, 0.01, past.shape)
        return torch.tensor(past, dtype=torch.float32), torch.tensor(future, dtype=torch.float32)


@pipeline("Windows with random noise")
def noisy_windows(data):
    return {"dataset": Noisy(data.hourly)}
