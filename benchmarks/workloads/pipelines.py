"""Ordinary pipelines, with only the import changed, on real data and published tokenizers.

Each is read for whole shuffled epochs at batch 32, after a check that both loaders give the same
batches, which also pays for analysis. Without workers the figure is the process's CPU time, of all
its threads. With two workers on each side it is wall time, and torch counts at the better of
persistent workers and new ones. "First epoch" is how much longer a new loader takes for its first
five batches than with `vectorize=False`.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils import data as stock
from transformers import AutoTokenizer

from batchline.torch import DataLoader
from batchline.torch.vectorize.checks import identical
from benchmarks.harness import epoch, race, record, shared
from benchmarks.pipelines import PIPELINES, Data

MODELS = {
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
}
