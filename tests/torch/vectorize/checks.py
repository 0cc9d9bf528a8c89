"""Comparing vectorised batches with torch's, and making datasets from a few lines of source."""

import itertools
import linecache
import textwrap

import numpy as np
import pandas as pd
import torch
from torch.utils.data import default_collate

from batchline.torch.vectorize import vectorize
from tests.helpers import assert_same

_cells = itertools.count()


def define(source, **names):
    """Run source as a notebook runs a cell: its text is in `linecache`, and in no file."""
    source, filename = textwrap.dedent(source), f"<cell {next(_cells)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope = {"__name__": "cell", "np": np, "pd": pd, "torch": torch, **names}
    exec(compile(source, filename, "exec"), scope)
    return scope


def dataset(body, **attributes):
    """A dataset of 20 samples whose `__getitem__(self, i)` has this body, from line 3 on."""
    source = "class Made:\n    def __getitem__(self, i):\n{}\n    def __len__(self): return 20\n"
    made = define(source.format(textwrap.indent(textwrap.dedent(body).strip(), " " * 8)))["Made"]()
    vars(made).update(attributes)
    return made


def per_sample(data, indices):
    return default_collate([data[i] for i in indices])


def tensors_in(batch):
    if isinstance(batch, dict | list | tuple):
        parts = batch.values() if isinstance(batch, dict) else batch
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [batch] if isinstance(batch, torch.Tensor) else []


def assert_identical(ours, theirs):
    assert_same(ours, theirs)
    for a, b in zip(tensors_in(ours), tensors_in(theirs), strict=True):
        assert a.is_contiguous() == b.is_contiguous()
        assert a.numpy().tobytes() == b.numpy().tobytes()  # tells -0.0 from 0.0


def check(take, data, indices):
    assert_identical(take(np.array(indices)), per_sample(data, indices))


def trusted(data):
    """`vectorize(data)` after its first batch, which it compares itself. Later ones it does not."""
    take = vectorize(data)
    check(take, data, [0, 0])
    return take
