"""Reaching all that a batch holds, to pin or move it, through every container that torch enters."""

import array
import copy
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from functools import cache
from operator import is_
from typing import Any

from torch.utils.data._utils import pin_memory as stock

from batchline.introspection import attributes_of
from batchline.sources.packed import Packs
from batchline.structure import Padded, children, rebuild

_FLAT = str, bytes, bytearray, memoryview, array.array, UserString  # sequences with no objects


def pinned(batch: Any) -> Any:
    """`batch` with `pin_memory()` called on everything that has it."""
    return mapped(_pinned_leaf, "pin_memory", batch)


def _pinned_leaf(leaf: Any) -> Any:
    return leaf.pin_memory() if has(leaf, "pin_memory") else leaf


def has(leaf: Any, method: str) -> bool:
    try:
        return callable(getattr(leaf, method))
    except Exception:  # a __getattr__ may raise KeyError
        return False


def mapped(function: Callable[[Any], Any], method: str, value: Any) -> Any:
    """`value` with `function` applied to each leaf. A container that has `method` counts as one."""
    if type(value) is Padded and method == "to":
        values, mask = mapped(function, method, (value.values, value.mask))
        return Padded(values, value.lengths, mask)
    if type(value) is Packs:  # its own `to` would move each field alone, and unpinned
        return Packs(*mapped(function, method, tuple(value)))
    # Not `has`: a mapping's __getattr__ may make up a key.
    if callable(getattr(type(value), method, None) or attributes_of(value).get(method)):
        return function(value)
    items = children(value)
    is_other_sequence = items is None and isinstance(value, Sequence)
    if is_other_sequence and not isinstance(value, _FLAT):
        items = list(value)
    if items is None:
        return function(value)
    results = [mapped(function, method, item) for item in items]
    if method == "pin_memory" and type(value) is tuple and _tuples_become_lists():
        return results
    if method == "to" and is_other_sequence and all(map(is_, items, results)):
        return copy.copy(value) if isinstance(value, MutableSequence) else value  # keeps its type
    if is_other_sequence or (isinstance(value, list) and type(value) is not list):
        return _sequence_like(value, results)
    return _mapping_like(value, results) if isinstance(value, Mapping) else rebuild(value, results)


@cache
def _tuples_become_lists() -> bool:
    """As they do when an older torch pins them."""
    return type(stock.pin_memory(())) is list  # type: ignore[no-untyped-call]


def _sequence_like(model: Any, items: list[Any]) -> Any:
    """Of the model's type if that can be made, and else a list, as in torch."""
    with suppress(TypeError):
        if not isinstance(model, MutableSequence):
            return type(model)(items)
        clone = copy.copy(model)
        for place, item in enumerate(items):
            clone[place] = item
        return clone
    return items


def _mapping_like(model: Any, items: list[Any]) -> Any:
    """Of the model's type if that can be made, and else a dict, as in torch."""
    with suppress(TypeError):
        rebuilt = rebuild(model, items)
        return rebuilt if isinstance(model, MutableMapping) else type(model)(rebuilt)
    return dict(zip(model, items, strict=True))
