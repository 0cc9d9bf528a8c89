"""Running one pipeline through torch's loader and through ours, and comparing all that shows."""

import random
from collections import UserDict
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils import data as stock

from batchline.torch import DataLoader
from tests.helpers import generator_states


def facts(batch):
    """All that can be told of a batch, in a form that == compares."""
    if isinstance(batch, torch.Tensor):
        strides = [step for step, size in zip(batch.stride(), batch.shape, strict=True) if size > 1]
        data = batch.numpy().tobytes()
        return type(batch), batch.dtype, batch.shape, batch.numel() and strides, data
    if isinstance(batch, np.ndarray | np.generic):
        data = repr(batch) if batch.dtype == object else batch.tobytes()
        return type(batch), batch.dtype, batch.shape, batch.flags.c_contiguous, data
    if isinstance(batch, UserDict):
        encodings = getattr(batch, "encodings", None)
        return type(batch), facts(batch.data), encodings and [x.offsets for x in encodings]
    if isinstance(batch, Mapping):
        return type(batch), [(key, facts(part)) for key, part in batch.items()]
    if isinstance(batch, list | tuple):
        return type(batch), [*map(facts, batch)]
    return type(batch), repr(batch)


def history(loader, epochs=3, watch=tuple):
    """Each batch or error, with the generators' states and what `watch()` gives after it."""
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    events = []
    for _ in range(epochs):
        batches = iter(loader)
        for _ in range(len(loader)):
            try:
                outcome = facts(next(batches))
            except Exception as error:
                outcome = type(error)
            events.append((outcome, hash(repr(generator_states())), watch()))
        assert next(batches, None) is None
    return events


def assert_same_history(ours, theirs):
    assert len(ours) == len(theirs) > 0
    for number, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        assert our == their, f"batch {number}"


def as_torch(dataset, collate_fn=None, *, epochs=3, fails=False, **options):
    """Checks that both loaders do the same, and gives our report."""
    options = {"batch_size": 4, "shuffle": True, "collate_fn": collate_fn} | options
    expected = history(stock.DataLoader(dataset, **options), epochs)
    assert fails is None or fails == any(isinstance(event[0], type) for event in expected)
    with DataLoader(dataset, **options) as loader:
        assert_same_history(history(loader, epochs), expected)
        return loader.report()


def assert_batched(report):
    """A program that disagrees with a spot check is dropped, so right batches prove little."""
    assert report.path == "one batch program" or report.reason is None, report
    assert "each " not in (report.program or ""), report
