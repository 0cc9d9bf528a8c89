"""The loader for tensors: change one import, and get torch's batches sooner."""

from torch.utils.data import get_worker_info

from batchline.torch import masked
from batchline.torch.backend import collate
from batchline.torch.installed import install
from batchline.torch.loader import DataLoader

__all__ = ["DataLoader", "collate", "get_worker_info", "install", "masked"]
