"""Generated method bodies: a batch is torch's to the bit, or else there is no batch."""

import random
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.torch.vectorize import Declined, vectorize
from tests.torch.vectorize.checks import assert_identical, dataset, per_sample

ROWS = 20
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
AWKWARD = [0.0, -0.0, np.inf, np.nan, 1e-42, 1e39, 300.5, -1.5, 2.0**31, 2.0**63]


def make_stores():
    """The first 12 rows are tame. The rest hold values that libraries treat differently."""
    rng, stores = np.random.default_rng(0), {}
    for name in DTYPES:
        values = rng.uniform(0 if name == "uint8" else -9, 9, (ROWS, 3, 4))
        array = values > 0 if name == "bool" else values.astype(name)
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                array[12:] = rng.choice(AWKWARD, (8, 3, 4))
        elif array.dtype.kind != "b":
            limits = np.iinfo(name)
            extremes = [limits.min, limits.max, 0, limits.max // 2 + 2**36 % limits.max]
            array[12:] = rng.choice([min(x, limits.max) for x in extremes], (8, 3, 4))
        for axes, part in (("3", array), ("2", array[:, 0].copy()), ("1", array[:, 0, 0].copy())):
            stores[f"array{axes}_{name}"] = part
            stores[f"tensor{axes}_{name}"] = torch.tensor(part)
            if name in ("bool", "int64", "float64"):
                stores[f"lists{axes}_{name}"] = part.tolist()
            if name in ("int32", "float32"):
                stores[f"arrays{axes}_{name}"] = list(part)
                stores[f"tensors{axes}_{name}"] = list(torch.tensor(part))
    stores["mixed"] = [1] * 12 + [2.5, True, np.int64(3), 2**70, np.float32(1), 4, None, 5]
    columns = {name[0] + name[-2:]: stores[f"array1_{name}"] for name in DTYPES[3:]}
    frame = pd.DataFrame(columns)
    return stores, {"frame": frame, "texts": frame.assign(flag=stores["array1_bool"], text="t")}


STORES, FRAMES = make_stores()
KEYS = """
i|i|i|i|i|i|i|i|i, :|i, 1|i, -1, 1:|i, ..., 0|i, None|i - 1|-i|i * 2|i // 2|i % 3|19 - i|
i : i + 2|i - 1 : i + 1|i * 2 : (i + 1) * 2|i : i + 3, 1|i : i + 4 : 2|i : 2 * i + 1|i, [2, 0]|
:, i % 3|i, i % 3|i, i % 2 : i % 2 + 2|i : i + 2, :, i % 4|0|0, 1|i, ::2|i, ::-1|i, :, [1, 0]|
i, True|self.array1_int32[i]|self.tensor1_int64[i]|self.lists1_int64[i]|self.array2_int8[i]|
self.tensor2_int64[i]|self.tensor1_uint8[i]|self.array1_uint8[i] : self.array1_uint8[i] + 2
"""
CELLS = """
.iloc[i].values|.iloc[i, 1]|.iloc[i, :2].values|.iloc[i]["i32"]|.iloc[i].f32|.values[i]|
.iloc[i, [3, 0]].to_numpy()|.iloc[i][["i64", "f32"]].to_numpy(dtype="float32")|.loc[i, "f64"]|
.iloc[i : i + 2, :4].values|["i64"].iloc[i]|["f32"].values[i : i + 2]|.iloc[i].iloc[-1]|
.iat[i, 0]|.iloc[i, :2].astype("float32").values|[["i32", "f16"]].iloc[i].values|
.iloc[i].values[1:3]|.iloc[i, :2].values.astype("int32")|.iloc[i].values[0]|.values[i, 3]|
["i32"][i - 1]|.to_numpy()[i][1]|.iloc[i, 3:].astype(float).iloc[0]|
.iloc[i, :4].astype(int).values|.iloc[i]["flag"]
"""
STEPS = """
torch.tensor(x)|torch.as_tensor(x)|torch.from_numpy(x)|np.array(x)|np.asarray(x, "N")|
torch.tensor(x, dtype=torch.N)|torch.tensor([x, y])|np.array([x, y])|
torch.tensor([x], dtype=torch.N)|torch.FloatTensor(x)|torch.LongTensor(x)|torch.Tensor([x])|
torch.LongTensor([x, 1])|x.float()|x.long()|x.half()|x.bool()|x.to(torch.N)|x.astype("N")|
np.N(x)|int(x)|float(x)|bool(x)|x.item()|x.numpy()|x.clone()|x[0]|x[-1]|x[1:]|x[:-1]|
x[..., None]|x[::-1]|x[[1, 0]]|x[:, 1]|x[i % 2]|x.T|x.unsqueeze(-1)|x.squeeze()|x.reshape(-1)|
x.view(-1)|x.flatten()|x.permute(1, 0)|x.transpose(0, 1)|x.flip(0)|x.repeat(2)|
np.expand_dims(x, 0)|torch.cat([x, y])|torch.stack((x, y))|np.concatenate([x, y])|
np.stack([x, y], -1)|np.hstack((x, y))|-x|x O K|K O x|x O K|K O x|x O y|y O x|x O y|x O x|x O i|
len(x)|x.shape[0]|x.sum()|x ** 2|(x, y)|[x, "a"]|{"k": x}|[v for v in x]|
x if isinstance(x, int) else y
"""
NUMBERS = [2, 3, 255, -1, 0, 0.1, 255.0, 1e-3, 300.5, True]
FILLERS = {
    "N": DTYPES,
    "O": ["+", "-", "*", "/", "+", "-", "*", "/", "//", "%", ">", "==", "<="],
    "K": [*map(str, NUMBERS), "np.float32(0.3)", "np.float64(0.7)", "np.int64(3)"],
}


def choose(rng, options):
    text = rng.choice(options.split("|")).strip()
    for mark in "NOK":
        if mark in text.replace("None", ""):
            text = text.replace(mark, rng.choice(FILLERS[mark]))
    return text


def generate(rng):
    """A body of a few lines, each of which runs for the first sample."""

    def read():
        if rng.random() < 0.15:
            return f"self.{rng.choice(list(FRAMES))}{choose(rng, CELLS)}"
        return f"self.{rng.choice(list(STORES))}[{choose(rng, KEYS)}]"

    holder, lines = dataset("pass", **STORES, **FRAMES), []
    scope = {"self": holder, "i": 0, "np": np, "torch": torch}
    makers = [lambda: f"x = {read()}", lambda: f"y = {read()}"]
    makers += [lambda: f"x = {choose(rng, STEPS)}"] * rng.randint(0, 3)
    for make in makers:
        while True:
            line = make()
            if line.endswith("Tensor(x)") and not hasattr(scope["x"], "__len__"):
                continue  # a size: the result would be uninitialised memory
            try:
                exec(line, scope)
            except Exception:
                continue
            lines.append(line)
            break
    return "\n".join([*lines, rng.choice(["return x", "return x, y", "return {'x': x}, x"])])


def compare(rng):
    """How many batches of one generated dataset were vectorised."""
    body, delivered = generate(rng), 0
    data = dataset(body, **STORES, **FRAMES)
    try:
        take = vectorize(data)
    except Declined:
        return 0
    tame = [[rng.randrange(9) for _ in range(size)] for size in (2, 3, 37)]
    wild = [[rng.randrange(-2, ROWS + 1) for _ in range(size)] for size in (1, 1, 1, 2, 2)]
    for indices in ([0, 0], *tame, *wild):
        try:
            batch = take(np.array(indices))
        except Declined as declined:
            assert "differs" not in str(declined), body
            break
        except Exception:
            continue
        try:
            assert_identical(batch, per_sample(data, indices))
        except Exception as error:
            error.add_note(f"for {indices} of\n{body}")
            raise
        delivered += 1
    return delivered


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_a_delivered_batch_is_torchs(seed):
    compare(random.Random(seed))


def test_generated_bodies_are_often_vectorised():
    assert sum(compare(random.Random(seed)) >= 4 for seed in range(200)) >= 70
