"""batchline turns datasets into training batches.

The loaders are `batchline.torch.DataLoader` and `batchline.numpy.DataLoader`. This module holds
what goes into them, and imports nothing heavier than NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from batchline import released as _released  # noqa: F401
from batchline.samplers.bucket import BucketSampler
from batchline.samplers.identity import IdentitySampler
from batchline.samplers.weighted import WeightedSampler
from batchline.seeding import rng
from batchline.sources.base import Source
from batchline.sources.joined import concat
from batchline.sources.lanes import Lanes
from batchline.sources.mix import Mix
from batchline.sources.packed import Packed, Packs
from batchline.sources.pad_collate import PadCollate
from batchline.sources.ragged import Ragged
from batchline.sources.table import Table
from batchline.sources.windows import Windows
from batchline.steps import Step
from batchline.structure import Padded

if TYPE_CHECKING:
    from batchline import readers
    from batchline.executors.ray import RayExecutor
    from batchline.files.corpora import read_ptb
    from batchline.files.reading import read
    from batchline.shards.source import Shards
    from batchline.sources.images import Images
    from batchline.vocabulary import Vocabulary
    from batchline.writing import write

# Imported on first use. Most programs need few of them, and together they double the import time.
_LATER = {
    "Images": "sources.images",
    "RayExecutor": "executors.ray",
    "Shards": "shards.source",
    "Vocabulary": "vocabulary",
    "read": "files.reading",
    "read_ptb": "files.corpora",
    "write": "writing",
}

__all__ = [
    "BucketSampler",
    "IdentitySampler",
    "Images",
    "Lanes",
    "Mix",
    "Packed",
    "Packs",
    "PadCollate",
    "Padded",
    "Ragged",
    "RayExecutor",
    "Shards",
    "Source",
    "Step",
    "Table",
    "Vocabulary",
    "WeightedSampler",
    "Windows",
    "concat",
    "read",
    "read_ptb",
    "readers",
    "rng",
    "write",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name == "readers":
        return import_module("batchline.readers")
    if name in _LATER:
        return getattr(import_module(f"batchline.{_LATER[name]}"), name)
    if name == "DataLoader":
        raise AttributeError(
            "batchline has two loaders. For tensors: `from batchline.torch import DataLoader`. "
            "For NumPy arrays: `from batchline.numpy import DataLoader`."
        )
    raise AttributeError(f"module 'batchline' has no attribute {name!r}")
