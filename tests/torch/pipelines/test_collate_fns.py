"""Functions that users write to collate, over each way to hold sequences."""

import functools
import operator
import random
import textwrap

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn
from torch.utils.data import Subset, default_collate

from tests.torch.pipelines.checks import as_torch, assert_batched
from tests.torch.vectorize.checks import dataset, define

NAMES = {"pad_sequence": rnn.pad_sequence, "rnn": rnn, "nn": torch.nn, "F": torch.nn.functional}
NAMES |= {"default_collate": default_collate, "random": random, "operator": operator}
RNG = np.random.default_rng(0)
IDS = [RNG.integers(1, 50, length).tolist() for length in RNG.integers(1, 9, 20)]
LABELS = RNG.integers(0, 3, 20).tolist()

DATASETS = {
    "pairs": lambda: [*zip(map(torch.tensor, IDS), LABELS, strict=True)],
    "lists": lambda: dataset("return torch.tensor(self.x[i]), self.y[i]", x=IDS, y=LABELS),
    "LongTensor": lambda: dataset("return torch.LongTensor(self.x[i]), self.y[i]", x=IDS, y=LABELS),
    "cut": lambda: dataset("return torch.tensor(self.x[i][:5]), self.y[i]", x=IDS, y=LABELS),
    "framed": lambda: dataset(
        "return torch.tensor([1] + self.x[i] + [2]), self.y[i]", x=IDS, y=LABELS
    ),
    "arrays": lambda: dataset(
        "return torch.from_numpy(self.x[i]).long(), int(self.y[i])",
        x=[np.array(ids, np.int32) for ids in IDS],
        y=np.array(LABELS),
    ),
    "subset": lambda: Subset(DATASETS["lists"](), [*range(19, 2, -1)]),
}

BATCHED = [
    """xs, ys = zip(*batch)
    return pad_sequence(xs, batch_first=True), torch.tensor(ys)""",
    """(xx, yy) = zip(*batch)
    lens = [len(x) for x in xx]
    return pad_sequence(xx, batch_first=True, padding_value=0), yy, lens""",
    """xs = [item[0] for item in batch]
    ys = torch.LongTensor([item[1] for item in batch])
    return {"x": nn.utils.rnn.pad_sequence(xs, padding_value=-1), "y": ys}""",
    """batch.sort(key=lambda x: len(x[0]), reverse=True)
    xs, ys = zip(*batch)
    return pad_sequence(xs, True), torch.tensor([len(x) for x in xs]), torch.tensor(ys).float()""",
    """batch = sorted(batch, key=lambda x: x[0].size(0))
    xs, ys = map(list, zip(*batch))
    return rnn.pad_sequence(xs, True, 7.0), torch.as_tensor(ys, dtype=torch.float32)""",
    """batch = sorted(batch, key=lambda x: -x[0].shape[0])
    return pad_sequence([x for x, _ in batch], True), np.array([y for _, y in batch])""",
    """xs, ys, lengths = [], [], []
    for x, y in batch:
        xs.append(x)
        ys.append(y)
        lengths.append(x.size(0))
    return pad_sequence(xs, True), torch.tensor(ys, dtype=torch.int64), torch.tensor(lengths)""",
    """xs, ys = zip(*batch)
    padded = pad_sequence(xs, batch_first=True)
    return padded, (padded != 0).long(), torch.tensor(ys).unsqueeze(1)""",
    """xs, ys = zip(*batch)
    masks = [torch.ones_like(x) for x in xs]
    return pad_sequence(xs, True, padding_side="left"), pad_sequence(masks, True)""",
    """xs, ys = zip(*batch)
    return pad_sequence([x[:-1] for x in xs]), pad_sequence([x[1:] for x in xs], True, -100)""",
    """xs, ys = list(zip(*batch))
    lengths = torch.tensor(list(map(len, xs)))
    padded = pad_sequence(list(xs), True)
    return padded, torch.arange(padded.size(1))[None, :] < lengths[:, None]""",
    """xs, ys = zip(*batch)
    return pad_sequence(xs, True), default_collate(ys), max(len(x) for x in xs), len(batch)""",
    """xs, ys = zip(*batch)
    return pad_sequence(xs, True), torch.stack([torch.tensor(y) for y in ys])""",
    """xs, ys = zip(*batch)
    xs = [torch.cat([torch.tensor([1]), x, torch.tensor([2])]) for x in xs]
    return pad_sequence(xs, True)""",
    """out = {}
    out["x"] = pad_sequence([b[0] for b in batch], batch_first=True)
    out["mask"] = out["x"].ne(0)
    return out""",
]

PARTLY_BATCHED = [
    """xs, ys = zip(*batch)
    padded = pad_sequence(xs, True)
    return rnn.pack_padded_sequence(padded, [len(x) for x in xs], True, False).data""",
    """xs, ys = zip(*batch)
    padded = pad_sequence(xs, True)
    padded[torch.rand(padded.shape) < 0.3] = 99
    return padded, torch.tensor(ys)""",
    """xs, ys = zip(*batch)
    lengths, order = torch.tensor([len(x) for x in xs]).sort(descending=True, stable=True)
    return pad_sequence(xs, True)[order], lengths, torch.tensor(ys)[order]""",
    """xs, ys = zip(*batch)
    padded = pad_sequence(xs, True)
    if padded.size(1) > 6:
        padded = padded[:, :6]
    return padded.to("cpu"), torch.tensor(ys)""",
    """xs, ys = zip(*batch)
    padded = pad_sequence(xs, True)
    labels = padded.clone()
    labels[labels == 0] = -100
    return {"x": padded, "labels": labels}""",
]

AS_WRITTEN = [
    """xs, ys = [], []
    for i in range(len(batch)):
        xs.append(batch[i][0])
        ys.append(batch[i][1])
    return pad_sequence(xs, True), torch.tensor(ys)""",
    """xs = [x for i, (x, y) in enumerate(batch)]
    return pad_sequence(xs, True)""",
    """xs, ys = zip(*batch)
    masks = [torch.ones(len(x), dtype=torch.long) for x in xs]
    return pad_sequence(xs, True), pad_sequence(masks, True)""",
    "return batch",
    "return tuple(zip(*batch))",
    """random.shuffle(batch)
    return pad_sequence([x for x, _ in batch], True)""",
    """batch = [pair for pair in batch if pair[1] != 1] or batch
    return pad_sequence([x for x, _ in batch], True)""",
    """xs, ys = zip(*batch)
    out = torch.zeros(len(xs), max(map(len, xs)), dtype=torch.long)
    for i, x in enumerate(xs):
        out[i, : len(x)] = x
    return out""",
    """offsets, xs = [0], []
    for x, _ in batch:
        xs.append(x)
        offsets.append(x.size(0))
    return torch.cat(xs), torch.tensor(offsets[:-1]).cumsum(dim=0)""",
    """xs, ys = zip(*batch)
    longest = max(len(x) for x in xs)
    return torch.stack([F.pad(x, (0, longest - len(x))) for x in xs])""",
    """xs = [x.clone() for x, _ in batch]
    for x in xs:
        x[0] = 77
    return pad_sequence(xs, True)""",
    """xs = [x for x, _ in batch]
    same = xs
    same.reverse()
    return pad_sequence(xs, True)""",
    """rows = (x for x, _ in batch)
    first, second = list(rows), list(rows)
    return pad_sequence(first, True), second""",
    """rows = zip(*batch)
    xs, ys = rows
    return pad_sequence(xs, True), list(rows)""",
    """xs = [x for x, _ in batch]
    ys = [y for _, y in batch]
    rows = (x for x in xs)
    xs.sort(key=len)
    return pad_sequence(list(rows), True), torch.tensor(ys)""",
    """total, sums = 0, []
    for x, y in batch:
        total = total + y
        sums.append(total)
    return pad_sequence([x for x, _ in batch], True), torch.tensor(sums)""",
    """for x, y in batch:
        pass
    return pad_sequence([x for x, _ in batch], True), y""",
    "return pad_sequence([x for x, _ in batch], True), batch[0][1], batch[-1][0]",
    """xs = [x for x, _ in batch]
    a = pad_sequence(xs, True)
    b = a.t()
    a += 1
    return a, b, pad_sequence(xs, True)""",
    """xs = [x for x, _ in batch]
    a = pad_sequence(xs, True)
    a.mul_(2)
    return a + 1, a.sum()""",
    """out = {"x": pad_sequence([x for x, _ in batch], True)}
    for x, y in batch:
        out["last"] = y
    return out""",
]


def collate(body):
    body = textwrap.indent(textwrap.dedent(f"    {body}"), "    ")
    return define(f"def collate(batch):\n{body}", **NAMES)["collate"]


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("body", BATCHED, ids=range(len(BATCHED)))
def test_batched(body, kind):
    if "padding_side" in body:
        pytest.importorskip("torch", "2.5", "torch's own pad_sequence has no padding_side")
    assert_batched(as_torch(DATASETS[kind](), collate(body), batch_size=3))


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("body", PARTLY_BATCHED, ids=range(len(PARTLY_BATCHED)))
def test_padding_stays_batched_beside_unknown_steps(body, kind):
    assert "batched      pad_sequence" in as_torch(DATASETS[kind](), collate(body)).program


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("body", AS_WRITTEN, ids=range(len(AS_WRITTEN)))
def test_anything_else_is_right_without_the_help_of_a_spot_check(body, kind):
    assert "differs" not in (as_torch(DATASETS[kind](), collate(body)).reason or "")


def padded(batch, fill=0):
    return rnn.pad_sequence([x for x, _ in batch], batch_first=True, padding_value=fill)


class Padder:
    def __init__(self, fill):
        self.fill = fill

    def __call__(self, batch):
        return padded(batch, self.fill)

    def method(self, batch):
        return padded(batch, fill=self.fill)

    @staticmethod
    def static(batch):
        return padded(batch)

    @classmethod
    def of_class(cls, batch):
        return padded(batch)


def closure(fill):
    return lambda batch: padded(batch, fill)


@pytest.mark.parametrize(
    "function",
    [
        *(functools.partial(padded, fill=3), Padder(4), Padder(5).method, closure(6)),
        *(Padder.static, Padder.of_class, lambda batch: padded(batch, 7)),
    ],
)
def test_every_kind_of_callable(function):
    assert_batched(as_torch(DATASETS["lists"](), function))


@pytest.mark.parametrize("odd", [[], [1.5, 2], [True, False], [2**70], None, [[1, 2]], (4, 5)])
@pytest.mark.parametrize("place", [0, 13])
def test_an_odd_row_gives_what_torch_gives(odd, place):
    rows = [*IDS[:place], odd, *IDS[place + 1 :]]
    data = dataset("return torch.tensor(self.x[i]), 0", x=rows)
    as_torch(data, padded, shuffle=False, fails=None)


@pytest.mark.parametrize(
    "odd",
    [
        *(torch.zeros(0), torch.ones(2), torch.ones(2, 2).long(), torch.tensor(1)),
        *(torch.arange(8)[::2], np.arange(3), torch.ones(3).int()),
    ],
)
@pytest.mark.parametrize("place", [0, 12, 13])
def test_an_odd_tensor_gives_what_torch_gives(odd, place):
    pairs = DATASETS["pairs"]()
    pairs[place] = odd, 0
    as_torch(pairs, padded, shuffle=False, fails=None)
