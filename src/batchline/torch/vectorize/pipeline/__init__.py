"""A dataset and its `collate_fn` together, opaque steps included.

`flatten` spells a function out as a `trace` of single operations, which `lookahead` analyses one by
one. Of `__getitem__`'s, `split` leaves some to run for each sample and gives the others to the
program; `ending` does the like for the `collate_fn`. `plan` picks among the ways to make a batch,
and `runner` follows the plan and checks it.
"""

from batchline.torch.vectorize.pipeline.runner import Kept, Pipeline

__all__ = ["Kept", "Pipeline"]
