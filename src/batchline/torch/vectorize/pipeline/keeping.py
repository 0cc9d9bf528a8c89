"""Keeping an operation's argument as it is now, for a program that runs after later samples.

An argument is kept only if it is like the examples, so that the operation will not fail on it. If
it would, it must do so before any later sample has had its effects.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from batchline.tensors import is_plain_tensor
from batchline.torch.vectorize import libraries
from batchline.torch.vectorize.values import NUMBERS, TEXTS

IMMUTABLE = NUMBERS | TEXTS | {type(None)}
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_COPIED_BYTES = 4096  # past this, copying costs what batching saves


class Keeper(NamedTuple):
    """How to keep objects of one exact type.

    Attributes:
        is_like: None if the type says it all.
        copy: A template for the expression that copies one.
    """

    is_like: Callable[[Any], bool] | None
    copy: str


def keeper_for(examples: list[Any]) -> Keeper | None:
    first = examples[0]
    kind = type(first)
    if kind is str:
        return Keeper(_is_unicode, "{}")
    if kind in IMMUTABLE:
        return Keeper(None, "{}")
    if {*map(type, examples)} != {kind}:
        return None
    if keeper := libraries.keeper_of(kind):
        return Keeper(*keeper(examples))
    if kind is list and len(kinds := {*map(type, first)}) == 1 and kinds <= NUMBERS:
        length = len(first) if len({*map(len, examples)}) == 1 else None
        return Keeper(lambda x: {*map(type, x)} == kinds and length in (None, len(x)), "{}[:]")
    is_tensor = kind is torch.Tensor and is_plain_tensor(first) and first.is_cpu
    if not (is_tensor or kind is np.ndarray):
        return None
    is_picture = kind is np.ndarray and first.dtype == np.uint8 and first.shape[2:] == (3,)
    if first.nbytes > _MAX_COPIED_BYTES and not is_picture:
        return None
    dtype, skipped = first.dtype, len({each.shape for each in examples}) > 1
    axes, shape = first.ndim, first.shape[skipped:]
    return Keeper(
        lambda x: x.dtype == dtype and x.ndim == axes and x.shape[skipped:] == shape,
        "{}.clone()" if is_tensor else "{}.copy('K')",
    )


def _is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)
