"""Our default collation of samples that were read singly, against torch's."""

from collections import namedtuple

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as stock

from batchline.torch import DataLoader
from tests.torch.pipelines.checks import assert_same_history, history

Pair = namedtuple("Pair", "first second")
ITEMS = [1, 2**63, True, 0.5, np.int32(2), np.int64(3), np.float32(0.1), np.float64(0.1), "a"]
ITEMS += [(1, 0.5), (1,), (), [2, 0.5], Pair(1, 0.5), ((1, 2), {"x": 3}), torch.Size([1, 2])]


@given(st.sampled_from(ITEMS), st.sampled_from(ITEMS))
def test_alike_and_mixed_samples(first, second):
    samples = [first, first, first, second, second, second]
    ours = DataLoader(samples, 2, vectorize=False)
    assert_same_history(history(ours, 1), history(stock.DataLoader(samples, 2), 1))
