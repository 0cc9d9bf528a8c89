"""Running torch's loader and ours from the same generator states."""

import random
from itertools import islice

import numpy as np
import torch
import torch.nested._internal.nested_tensor  # or each of torch 2.4's workers takes seconds to do it
from torch.utils.data import DataLoader as StockLoader

from batchline.torch import DataLoader
from tests.helpers import assert_same, generator_states


def trace(kind, dataset, options, epochs, stop_after):
    """Every batch, and the state of every generator after every call."""
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    options = options() if callable(options) else dict(options)
    own = [options.get("generator"), getattr(options.get("sampler"), "generator", None)]

    def states():
        return generator_states(), [g.get_state() for g in own if g is not None]

    loader = kind(dataset, **options)
    events = [states()]
    for _ in range(epochs):
        iterator = iter(loader)
        events.append(states())
        for batch in islice(iterator, stop_after):
            events.append((batch, states()))
            torch.rand(1)  # dropout
        events.append(states())
    return events


def check_parity(dataset, options, epochs=2, stop_after=None):
    """`options` may be a function, to make samplers and generators afresh for each loader."""
    expected = trace(StockLoader, dataset, options, epochs, stop_after)
    actual = trace(DataLoader, dataset, options, epochs, stop_after)
    assert len(actual) == len(expected)
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*pair, f"event {number}")
