"""Dataset classes in the styles that people write, model-written for these tests.

PURE holds classes with no side effects and one shape of sample, whether or not they can be
vectorised. IMPURE holds those that must never be.
"""

import random
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import from_numpy
from torch.utils.data import Dataset, TensorDataset, get_worker_info

N = 50
SCALE = 255.0
PURE, IMPURE = [], []


def pure(kind):
    PURE.append(kind)
    return kind


def impure(kind):
    IMPURE.append(kind)
    return kind


class Base(Dataset):
    """Holds a store of every kind, so that each class below is just its `__getitem__`."""

    transform = None
    width = 4
    horizon = 2
    train = True

    def __init__(self):
        rng = np.random.default_rng(0)
        self.x = rng.normal(size=(N, 6))
        self.x32 = self.x.astype(np.float32)
        self.y = rng.integers(0, 3, N)
        self.xt, self.yt = torch.tensor(self.x32), torch.tensor(self.y)
        self.labels, self.scores = self.y.tolist(), self.x[:, 0].tolist()
        self.names = [f"row {i}" for i in range(N)]
        self.images = rng.integers(0, 256, (N, 5, 4, 3), dtype=np.uint8)
        self.series = rng.normal(size=(N + 10, 3)).astype(np.float32)
        self.tokens = rng.integers(0, 60_000, N * 4 + 1).astype(np.uint16)
        self.stream = torch.tensor(self.tokens.astype(np.int64))
        self.ids = rng.integers(0, 99, (N, 12)).tolist()
        self.encodings = {"input_ids": self.ids, "mask": (np.array(self.ids) > 20).tolist()}
        self.columns = {"a": self.xt, "b": self.yt}
        self.records = [
            {"x": self.x32[i], "ids": self.ids[i], "label": self.labels[i], "name": self.names[i]}
            for i in range(N)
        ]
        self.pairs = list(zip(self.x32, self.labels, strict=True))
        self.runs = [rng.normal(size=(12 + i, 2)) for i in range(5)]
        self.table = [(i % 5, i % 7) for i in range(N)]
        self.mean, self.std = self.x32.mean(0), self.x32.std(0)
        self.setup()

    def setup(self):
        pass

    def __len__(self):
        return N


class Framed(Base):
    def setup(self):
        self.df = pd.DataFrame({"a": self.x[:, 0], "b": self.x32[:, 1], "label": self.y})
        self.mixed = self.df.assign(name=self.names)
        self.features = ["a", "b"]


class Sample(NamedTuple):
    x: torch.Tensor
    name: str


@dataclass
class Config:
    length: int = 5


class Halve:
    def __call__(self, x):
        return x / 2


class Jittered(np.ndarray):
    def __getitem__(self, key):
        return np.asarray(self)[key] + random.random()


def shift(label):
    return label + 1


@pure
class Tensors(Base):
    def __getitem__(self, idx):
        return self.xt[idx], self.yt[idx]


@pure
class Arrays(Base):
    def __getitem__(self, idx):
        return self.x[idx], self.y[idx]


@pure
class Lists(Base):
    def __getitem__(self, idx):
        return self.scores[idx], self.labels[idx], self.names[idx]


@pure
class OneArray(Base):
    def __getitem__(self, idx):
        return self.x32[idx]


@pure
class WithColon(Base):
    def __getitem__(self, idx):
        return self.xt[idx, :], self.x[idx, ...]


@pure
class LastColumnIsTarget(Base):
    def __getitem__(self, idx):
        return self.x[idx, :-1], self.x[idx, -1]


@pure
class ChosenColumns(Base):
    def setup(self):
        self.chosen = [4, 1, 2]

    def __getitem__(self, idx):
        return self.x[idx, self.chosen], self.xt[idx][[0, 5]]


@pure
class SamplesInColumns(Base):
    def setup(self):
        self.wide = self.xt.T

    def __getitem__(self, idx):
        return self.wide[:, idx]


@pure
class WithIndex(Base):
    def __getitem__(self, idx):
        sample, target = self.xt[idx], self.labels[idx]
        return sample, target, idx


@pure
class SeveralLabels(Base):
    def setup(self):
        self.input_ids, self.lens = torch.tensor(self.ids), self.labels
        self.mask = self.input_ids > 20
        self.tasks = {"a": self.yt, "b": self.y}

    def __getitem__(self, idx):
        ids, length = self.input_ids[idx], self.lens[idx]
        return ids, length, self.mask[idx], self.tasks["a"][idx], self.tasks["b"][idx]


@pure
class AsDict(Base):
    def __getitem__(self, idx):
        return {"x": self.xt[idx], "y": self.y[idx], "name": self.names[idx]}


@pure
class KeyByKey(Base):
    def __getitem__(self, idx):
        item = {}
        item["x"] = self.x[idx]
        if self.train:
            item["y"] = self.y[idx]
        return item


@pure
class DictCall(Base):
    def __getitem__(self, idx):
        item = dict(x=self.x[idx])  # noqa: C408
        item.update({"index": idx})
        return item


@pure
class NoTransform(Base):
    def __getitem__(self, idx):
        sample = self.xt[idx]
        if self.transform:
            sample = self.transform(sample)
        return sample, self.yt[idx]


@pure
class TensorGuard(Base):
    def __getitem__(self, idx):
        if torch.is_tensor(idx):
            idx = idx.tolist()
        return self.x[idx]


@pure
class SliceGuard(Base):
    def __getitem__(self, idx):
        if isinstance(idx, (slice, list)):
            raise TypeError(idx)
        return self.x[idx]


@pure
class BoundsCheck(Base):
    def __getitem__(self, idx):
        if idx < 0 or idx >= len(self):
            raise IndexError(idx)
        assert 0 <= idx < len(self.x), "out of range"
        return self.x[idx]


@pure
class WrapsNegatives(Base):
    def __getitem__(self, idx):
        if idx < 0:
            idx += len(self)
        return self.x[idx], idx


@pure
class OptionalLabels(Base):
    def __getitem__(self, idx):
        return (self.x[idx], self.y[idx]) if self.y is not None else self.x[idx]


@pure
class Modes(Base):
    def setup(self):
        self.mode = "valid"

    def __getitem__(self, idx):
        if self.mode == "test":
            return self.x[idx]
        elif self.mode in ("train", "valid") and hasattr(self, "y"):
            return self.x[idx], self.y[idx]
        raise ValueError(self.mode)


@pure
class Autoencoder(Base):
    def __getitem__(self, idx):
        x = self.xt[idx]
        return x, x


@pure
class Constants(Base):
    def __getitem__(self, idx):
        return self.x[idx], 0, 1.5, "train", self.mean


@pure
class Nested(Base):
    def __getitem__(self, idx):
        return (self.x[idx], [self.y[idx], self.names[idx]]), {"meta": {"name": self.names[idx]}}


@pure
class Named(Base):
    def __getitem__(self, idx):
        return Sample(self.xt[idx], name=self.names[idx])


@pure
class Indirect(Base):
    def setup(self):
        self.order = np.arange(N)[::-1]

    def __getitem__(self, idx):
        row = self.order[idx]
        return self.xt[row], self.labels[row]


@pure
class Repeats(Base):
    def __getitem__(self, idx):
        return self.x[idx % 7], self.y[idx // 2]


@pure
class Private(Base):
    def setup(self):
        self.__rows = self.x

    def __getitem__(self, idx):
        return self.__rows[idx]


@pure
class Configured(Base):
    def setup(self):
        self.config, self.args = Config(3), SimpleNamespace(data=self.x)

    def __getitem__(self, idx):
        return self.series[idx : idx + self.config.length], self.args.data[idx]


@pure
class ToTensor(Base):
    def __getitem__(self, idx):
        return torch.tensor(self.x[idx]), torch.tensor(self.y[idx])


@pure
class ToTensorWithDtype(Base):
    def __getitem__(self, idx):
        x = torch.tensor(self.x[idx], dtype=torch.float32)
        return x, torch.tensor(self.labels[idx], dtype=torch.long)


@pure
class InferredDtypes(Base):
    def __getitem__(self, idx):
        return torch.tensor(self.scores[idx]), torch.tensor(self.x[idx, 0]), self.scores[idx]


@pure
class AsTensor(Base):
    def __getitem__(self, idx):
        return torch.as_tensor(self.x32[idx]), torch.as_tensor(self.y[idx], dtype=torch.float)


@pure
class FromNumpy(Base):
    def __getitem__(self, idx):
        return from_numpy(self.x[idx]).float(), torch.from_numpy(np.array(self.y[idx])).long()


@pure
class Legacy(Base):
    def __getitem__(self, idx):
        return torch.FloatTensor(self.x[idx]), torch.LongTensor([self.labels[idx]])


@pure
class LegacyLists(Base):
    def __getitem__(self, idx):
        return torch.LongTensor(self.ids[idx]), torch.Tensor([self.scores[idx], 1])


@pure
class Astype(Base):
    def __getitem__(self, idx):
        return self.x[idx].astype(np.float32), self.y[idx].astype("int32")


@pure
class Builtins(Base):
    def __getitem__(self, idx):
        return float(self.y[idx]), int(self.x[idx, 0]), self.yt[idx].item()


@pure
class Cloned(Base):
    def __getitem__(self, idx):
        return self.xt[idx].clone().detach().to(torch.float64), self.x[idx].copy()


@pure
class Ratings(Base):
    def __getitem__(self, idx):
        return torch.tensor([self.y[idx], self.labels[idx]]), np.float32(self.scores[idx])


@pure
class ClassNames(Base):
    def setup(self):
        self.words = ["abc"[label] for label in self.labels]
        self.classes = {"a": 0, "b": 1, "c": 2}

    def __getitem__(self, idx):
        return self.x[idx], self.classes[self.words[idx]]


@pure
class StringArray(Base):
    def setup(self):
        self.paths, self.things = np.array(self.names), np.array(self.labels, dtype=object)

    def __getitem__(self, idx):
        return self.paths[idx], self.things[idx]


@pure
class Forecast(Base):
    def __getitem__(self, idx):
        return self.series[idx : idx + self.width], self.series[idx + self.width]


@pure
class Horizon(Base):
    def __getitem__(self, idx):
        begin = idx
        end = begin + self.width
        past = self.series[begin:end]
        return past, self.series[end - 1 : end + self.horizon, -1:]


@pure
class Blocks(Base):
    def __getitem__(self, idx):
        start = idx * self.width
        x = self.stream[start : start + self.width]
        return x, self.stream[start + 1 : (idx + 1) * self.width + 1]


@pure
class ShiftedChunk(Base):
    def __getitem__(self, idx):
        chunk = torch.from_numpy(self.tokens[idx : idx + self.width + 1].astype(np.int64))
        return chunk[:-1], chunk[1:]


@pure
class ShiftedRow(Base):
    def __getitem__(self, idx):
        row = self.xt[idx]
        return row[:-1], row[1:]


@pure
class ListWindows(Base):
    def setup(self):
        self.text = self.tokens.tolist()

    def __getitem__(self, idx):
        return torch.tensor(self.text[idx : idx + self.width], dtype=torch.long)


@pure
class ChannelsFirst(Base):
    def setup(self):
        self.signal = self.series.T.copy()

    def __getitem__(self, idx):
        return self.signal[:, idx : idx + self.width]


@pure
class Dilated(Base):
    def __getitem__(self, idx):
        return self.series[idx : idx + 8 : 2]


@pure
class Tokenized(Base):
    def __getitem__(self, idx):
        item = {key: torch.tensor(val[idx]) for key, val in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[idx])
        return item


@pure
class WrappedEncodings(Base):
    def setup(self):
        self.wrapped = UserDict(self.encodings)

    def __getitem__(self, idx):
        return {key: torch.tensor(self.wrapped[key][idx]) for key in self.wrapped}


@pure
class RawLists(Base):
    def __getitem__(self, idx):
        return {key: val[idx] for key, val in self.encodings.items()}


@pure
class TupleOfColumns(Base):
    def __getitem__(self, idx):
        return tuple(column[idx] for column in self.columns.values())


@pure
class Loop(Base):
    def setup(self):
        self.wanted = ["b", "a"]

    def __getitem__(self, idx):
        out = []
        for name in self.wanted:
            out.append(self.columns[name][idx])
        return out


@pure
class Records(Base):
    def __getitem__(self, idx):
        return self.records[idx]


@pure
class RecordFields(Base):
    def __getitem__(self, idx):
        record = self.records[idx]
        return torch.tensor(record["ids"]), record["x"], record["label"]


@pure
class Features(Base):
    def setup(self):
        self.examples = [SimpleNamespace(**record) for record in self.records]

    def __getitem__(self, idx):
        example = self.examples[idx]
        return torch.tensor(example.ids[: Config.length]).type(torch.FloatTensor), example.label


@pure
class Pairs(Base):
    def __getitem__(self, idx):
        x, y = self.pairs[idx]
        return torch.from_numpy(x), y


@pure
class ListOfTensors(Base):
    def setup(self):
        self.rows = list(self.xt)

    def __getitem__(self, idx):
        return self.rows[idx], len(self.ids[idx])


@pure
class Embedded(Base):
    def setup(self):
        self.vectors, self.words = self.xt, torch.tensor(self.ids) % N

    def __getitem__(self, idx):
        return self.vectors[self.words[idx]]


@pure
class Unsqueezed(Base):
    def __getitem__(self, idx):
        return self.xt[idx].unsqueeze(0), self.yt[idx].view(-1), self.x[idx][None]


@pure
class Image(Base):
    def __getitem__(self, idx):
        return torch.from_numpy(self.images[idx]).permute(2, 0, 1).float() / SCALE


@pure
class NumpyImage(Base):
    def __getitem__(self, idx):
        image = np.transpose(self.images[idx], (2, 0, 1)) / 127.5 - 1
        return image.astype(np.float32), self.images[idx].reshape(-1)


@pure
class Standardised(Base):
    def __getitem__(self, idx):
        return (self.x32[idx] - self.mean) / self.std, self.y[idx] - 1


@pure
class Transposed(Base):
    def __getitem__(self, idx):
        return self.series[idx : idx + self.width].T


@pure
class Joined(Base):
    def __getitem__(self, idx):
        return torch.cat([self.xt[idx], self.xt[idx, :2] * 2]), np.stack(
            (self.x[idx], self.x32[idx]), axis=1
        )


@pure
class Masked(Base):
    def __getitem__(self, idx):
        ids = torch.tensor(self.ids[idx])
        return ids, (ids != 0).long(), torch.ones(3)


@pure
class SeriesTable(Base):
    def __getitem__(self, idx):
        series, offset = self.table[idx]
        return self.runs[series][offset : offset + self.width]


@pure
class DenseSeriesTable(Base):
    def setup(self):
        self.places, self.cube = (
            np.array(self.table, np.int32),
            torch.randn(5, 10, 2, generator=torch.Generator()),
        )

    def __getitem__(self, idx):
        series, offset = self.places[idx]
        return self.cube[series, offset : offset + 3], self.cube[series][offset + 3]


@pure
class Helper(Base):
    @property
    def features(self):
        return self.x

    def scaled(self, x, by=2):
        return x * by

    def __getitem__(self, idx):
        return self.scaled(self.features[idx]), shift(self.y[idx])


@pure
class Inherits(Tensors):
    def __getitem__(self, idx):
        x, y = super().__getitem__(idx)
        return x, y, idx


@pure
class Wraps(Base):
    def setup(self):
        self.inner = TensorDataset(self.xt, self.yt)

    def __getitem__(self, idx):
        return *self.inner[idx], idx


@pure
class PureTransform(Base):
    def setup(self):
        self.transform = Halve()

    def __getitem__(self, idx):
        return self.transform(self.x[idx]) if self.transform is not None else self.x[idx]


@pure
class FrameRow(Framed):
    def __getitem__(self, idx):
        return self.df.iloc[idx].values


@pure
class FrameCells(Framed):
    def __getitem__(self, idx):
        return self.df.iloc[idx, 0], self.df.iloc[idx, 2], self.mixed.iloc[idx, 3]


@pure
class FrameSplit(Framed):
    def __getitem__(self, idx):
        x = torch.tensor(self.df.iloc[idx, :-1].values, dtype=torch.float32)
        return x, self.df.iloc[idx, -1]


@pure
class FrameFields(Framed):
    def __getitem__(self, idx):
        row = self.df.iloc[idx]
        return row[self.features].to_numpy(dtype=np.float32), row["label"], row.b


@pure
class MixedFrame(Framed):
    def __getitem__(self, idx):
        row = self.mixed.iloc[idx]
        return row[self.features].values.astype("float32"), row["label"], row["name"]


@pure
class FrameColumns(Framed):
    def __getitem__(self, idx):
        return self.df["b"].iloc[idx], self.df.label.values[idx], self.df.values[idx]


@pure
class FrameWindow(Framed):
    def __getitem__(self, idx):
        return torch.tensor(self.df.iloc[idx // 2 : idx // 2 + self.width].values)


@pure
class FrameAstype(Framed):
    def __getitem__(self, idx):
        return self.mixed.iloc[idx, :3].astype(float).values, np.array(self.df.iloc[idx])


@pure
class DefaultLabels(Framed):
    def __getitem__(self, idx):
        return self.df.loc[idx, "a"], self.df["label"][idx]


@pure
class ShuffledLabels(Base):
    def setup(self):
        self.column = pd.Series(self.y, index=np.arange(N)[::-1])

    def __getitem__(self, idx):
        return self.column[idx]


@pure
class Centred(Base):
    def __getitem__(self, idx):
        return self.x[idx] - self.x[idx].mean()


@pure
class Logarithm(Base):
    def __getitem__(self, idx):
        return torch.log1p(self.xt[idx].abs())


@pure
class OneHot(Base):
    def __getitem__(self, idx):
        return F.one_hot(self.yt[idx], 3)


@pure
class ByValue(Base):
    def __getitem__(self, idx):
        return self.x[idx], 1 if self.y[idx] > 0 else 0


@pure
class Formatted(Base):
    def __getitem__(self, idx):
        return self.x[idx], f"sample {idx}"


@impure
class Noisy(Base):
    def __getitem__(self, idx):
        return self.xt[idx] + torch.randn(6)


@impure
class RandomCrop(Base):
    def __getitem__(self, idx):
        start = np.random.randint(3)
        return self.x[idx, start : start + 3]


@impure
class Negatives(Base):
    def __getitem__(self, idx):
        return self.x[idx], self.x[random.randrange(N)]


@impure
class OwnGenerator(Base):
    def setup(self):
        self.rng = np.random.default_rng(1)

    def __getitem__(self, idx):
        return self.x[idx] * self.rng.random()


@impure
class RandomTransform(Base):
    def setup(self):
        self.transform = torch.nn.Dropout()

    def __getitem__(self, idx):
        return self.transform(self.xt[idx]) if self.transform else self.xt[idx]


@impure
class Counts(Base):
    def setup(self):
        self.calls = 0

    def __getitem__(self, idx):
        self.calls += 1
        return self.x[idx], self.calls


@impure
class Logs(Base):
    def setup(self):
        self.seen = []

    def __getitem__(self, idx):
        self.seen.append(idx)
        return self.x[idx], len(self.seen)


@impure
class Caches(Base):
    def setup(self):
        self.cache = {}

    def __getitem__(self, idx):
        if idx not in self.cache:
            self.cache[idx] = self.x[idx] * len(self.cache)
        return self.cache[idx]


@impure
class CountingProperty(Base):
    def setup(self):
        self.calls = 0

    @property
    def ticket(self):
        self.calls += 1
        return self.calls

    def __getitem__(self, idx):
        return self.x[idx], self.ticket


@impure
class ScalesInPlace(Base):
    def __getitem__(self, idx):
        row = self.x[idx]
        row /= 2
        return row


@impure
class EditsInPlace(Base):
    def __getitem__(self, idx):
        row = self.xt[idx]
        row[0] = row[0] + 1
        return row


@impure
class MethodInPlace(Base):
    def __getitem__(self, idx):
        return self.xt[idx].mul_(2)


@impure
class EditsRecord(Base):
    def __getitem__(self, idx):
        record = self.records[idx]
        record["label"] = record["label"] + 1
        return record


@impure
class AsksForWorker(Base):
    def __getitem__(self, idx):
        return self.x[idx], get_worker_info() is None


@impure
class OverridingStore(Base):
    def setup(self):
        self.store = self.x.view(Jittered)

    def __getitem__(self, idx):
        return self.store[idx]


@impure
class Shadows(Base):
    def __getitem__(self, idx, int=np.random.normal):
        return int(self.y[idx])  # this `int` is the parameter
