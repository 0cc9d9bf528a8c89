"""batchline turns datasets into training batches.

The loaders are `batchline.torch.DataLoader` and `batchline.numpy.DataLoader`. This module holds
what goes into them, and imports nothing heavier than NumPy.
"""

import importlib

_HOMES = {
    "BucketSampler": "samplers.bucket",
    "IdentitySampler": "samplers.identity",
    "Images": "sources.images",
    "Lanes": "sources.lanes",
    "Packed": "sources.packed",
    "Packs": "sources.packed",
    "PadCollate": "sources.pad_collate",
    "Padded": "structure",
    "Ragged": "sources.ragged",
    "RayExecutor": "executors.ray",
    "Source": "sources.base",
    "Step": "engine.plans",
    "Table": "sources.table",
    "Vocabulary": "vocabulary",
    "WeightedSampler": "samplers.weighted",
    "Windows": "sources.windows",
    "read": "files.reading",
    "read_ptb": "files.corpora",
    "rng": "seeding",
    "write": "files.writing",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"batchline.{_HOMES[name]}"), name)
    if name == "DataLoader":
        raise AttributeError(
            "batchline has two loaders. For tensors: `from batchline.torch import DataLoader`. "
            "For NumPy arrays: `from batchline.numpy import DataLoader`."
        )
    raise AttributeError(f"module 'batchline' has no attribute {name!r}")
