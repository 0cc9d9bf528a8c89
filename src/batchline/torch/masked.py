"""Operations that ignore padding.

A mask is True, or not zero, where a step is real. Padding may be anywhere: at the end, at the start
or in between. The mask lines up with the *leading* axes of the data, so one of shape (batch, time)
serves data of shape (batch, time, features...); its axes of size 1 broadcast.

Whatever the padding holds, NaN included, reaches neither a result nor a gradient. A row with no
real step gives 0.

Examples:
    >>> x, mask = torch.tensor([[1.0, 3.0], [5.0, torch.nan]]), from_lengths([2, 1])
    >>> mean(x, mask), last(x, mask)
    (tensor([2., 5.]), tensor([3., 5.]))
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchline.errors import whole_number

__all__ = ["from_lengths", "last", "loss", "max", "mean", "reverse", "softmax", "sum"]


def from_lengths(lengths: Tensor | Sequence[int], max_length: int | None = None) -> Tensor:
    """The bool mask of rows that are padded on the right, on the device of `lengths`.

    It has `max_length` steps, by default as many as the longest row. Longer rows are cut there.
    """
    lengths = torch.as_tensor(lengths)
    if lengths.numel() and (lengths.is_floating_point() or lengths.dtype is torch.bool):
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if lengths.is_cpu and (lengths < 0).any():  # elsewhere, looking would stall the device
        raise ValueError(f"lengths must not be negative, but one is {int(lengths.min())}")
    if max_length is None:
        max_length = int(lengths.max()) if lengths.numel() else 0
    steps = torch.arange(whole_number("max_length", max_length, minimum=0), device=lengths.device)
    return steps < lengths.unsqueeze(-1)


def sum(x: Tensor, mask: Tensor, dim: int = 1) -> Tensor:
    """The sum of the real steps along `dim`."""
    return _zeroed(x, _aligned(mask, x)).sum(dim)


def mean(x: Tensor, mask: Tensor, dim: int = 1) -> Tensor:
    """The mean of the real steps along `dim`."""
    mask = _aligned(mask, x)
    shape = list(mask.shape)
    shape[dim] = x.shape[dim]
    return _average(_zeroed(x, mask), dim, mask.expand(shape).sum(dim))


def max(x: Tensor, mask: Tensor, dim: int = 1) -> Tensor:
    """The largest of the real steps along `dim`: the values alone, without their indices."""
    if x.shape[dim] == 0:
        return sum(x, mask, dim).to(x.dtype)
    mask = _aligned(mask, x)
    if x.dtype is torch.bool:
        return (x & mask).any(dim)
    lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return _zeroed(x.where(mask, lowest).max(dim).values, mask.any(dim))


def softmax(x: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """A softmax over the real steps along `dim`, and 0 at the padding.

    For attention scores of shape (batch, queries, keys), mask the keys with `mask[:, None, :]`.
    """
    mask = _aligned(mask, x)
    # An empty row is given zeros to work on: nothing but -inf would make NaN.
    scores = _zeroed(x.where(mask, -torch.inf), mask.any(dim, keepdim=True))
    return _zeroed(scores.softmax(dim), mask)


def last(x: Tensor, mask: Tensor) -> Tensor:
    """Each row's last real step: (batch, time, features...) becomes (batch, features...)."""
    mask = _over_time(mask, x)
    if x.shape[1] == 0:
        return x.sum(1, dtype=x.dtype)
    steps = (mask * torch.arange(x.shape[1], device=x.device)).amax(1)
    picked = x[torch.arange(len(x), device=x.device), steps]
    return _zeroed(picked, _aligned(mask.any(1), picked))


def reverse(x: Tensor, mask: Tensor) -> Tensor:
    """Each row with its real steps in the opposite order. Padding keeps its place and its values.

    Reversing, running a recurrent layer and reversing again makes the backward half of a
    bidirectional network, without packing.
    """
    mask = _over_time(mask, x)
    real_steps = (~mask).argsort(dim=1, stable=True)  # these come first, in order
    mirrored = real_steps.gather(1, mask.sum(1, keepdim=True) - mask.cumsum(1))
    steps = mirrored.where(mask, torch.arange(x.shape[1], device=x.device))
    return x[torch.arange(len(x), device=x.device).unsqueeze(1), steps]


def loss(unreduced: Tensor, mask: Tensor, *, count: Tensor | float | None = None) -> Tensor:
    """The mean of a loss over its real elements.

    Args:
        unreduced: A loss computed with `reduction="none"`.
        mask: Which of its steps are real. Each element of such a step counts.
        count: Divide by this instead: say, the real elements in all the batches whose gradients
            are accumulated into one update.

    This cannot undo a NaN that the model or the loss function has already computed with: their
    gradients multiply it by 0, which is NaN. Pad their inputs and targets with finite values.
    """
    mask = _aligned(mask, unreduced)
    divisor = mask.expand_as(unreduced).sum() if count is None else torch.as_tensor(count)
    return _average(_zeroed(unreduced, mask), None, divisor)


def _aligned(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as bools, with an axis of size 1 for each further axis of `x`."""
    if not (isinstance(x, Tensor) and isinstance(mask, Tensor)):
        raise TypeError(
            f"masked operations take two tensors, not {type(x).__name__} and "
            f"{type(mask).__name__}. Of a Padded batch, pass .values and .mask."
        )
    sizes = zip(mask.shape, x.shape, strict=False)
    if mask.ndim > x.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"a mask of shape {tuple(mask.shape)} does not match the leading axes of shape "
            f"{tuple(x.shape)}. Put both in the same order, such as (batch, time, features)."
        )
    return mask.bool().reshape(mask.shape + (1,) * (x.ndim - mask.ndim))


def _over_time(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as bools of shape (batch, time)."""
    _aligned(mask, x)
    if mask.ndim != 2:
        raise ValueError(f"the mask must have shape (batch, time), not {tuple(mask.shape)}")
    return mask.bool().expand(x.shape[:2])


def _zeroed(x: Tensor, mask: Tensor) -> Tensor:
    return x.where(mask, x.new_zeros(()))


def _average(x: Tensor, dim: int | None, count: Tensor) -> Tensor:
    """Adds up in at least 32 bits, since a sum of float16 overflows long before its mean does."""
    total = x.sum(dim, dtype=torch.promote_types(x.dtype, torch.float32))
    average = total / count.where(count != 0, 1)
    return average.to(x.dtype) if x.is_floating_point() else average
