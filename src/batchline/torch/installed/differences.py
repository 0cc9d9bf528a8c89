"""Saying where two batches differ, whatever they are made of."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from batchline.introspection import ATOMS

_Pair = tuple[Any, Any, str]


def difference(ours: Any, theirs: Any, name: str) -> str | None:
    """The first difference in type, layout or any bit, in words, or None."""
    pairs, seen = [(ours, theirs, name)], {}
    while pairs:
        ours, theirs, name = pair = pairs.pop()
        if ours is theirs or (id(ours), id(theirs)) in seen:
            continue
        seen[id(ours), id(theirs)] = pair  # which keeps those ids in use
        for what, our, their in _facts(ours, theirs):
            if our != their:
                return f"{name}{what} is {reprlib.repr(our)}, and not {reprlib.repr(their)}"
        pairs += reversed([*_parts(ours, theirs, name)])
    return None


def _facts(ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each is asked for only if those before it agree."""
    yield "'s type", type(ours).__name__, type(theirs).__name__
    if isinstance(ours, torch.Tensor):
        yield ".dtype", str(ours.dtype), str(theirs.dtype)
        yield ".device", str(ours.device), str(theirs.device)
        yield ".requires_grad", ours.requires_grad, theirs.requires_grad
        yield ".layout", str(ours.layout), str(theirs.layout)
        if _is_dense(ours):
            yield ".shape", tuple(ours.shape), tuple(theirs.shape)
            if not (ours.is_contiguous() and theirs.is_contiguous()):
                yield ".stride()", ours.stride(), theirs.stride()
            yield from _first_unlike(ours, theirs, _bytes(ours), _bytes(theirs))
    elif isinstance(ours, np.ndarray | np.generic):
        yield ".dtype", str(ours.dtype), str(theirs.dtype)
        yield ".shape", ours.shape, theirs.shape
        if not ours.dtype.hasobject:
            raw = (np.frombuffer(each.tobytes(), np.uint8) for each in (ours, theirs))
            yield from _first_unlike(ours, theirs, *raw)
    elif isinstance(ours, dict):
        yield "'s keys", [*ours], [*theirs]
    elif isinstance(ours, list | tuple):
        yield "'s length", len(ours), len(theirs)
    elif isinstance(ours, float | complex):
        yield "", repr(ours), repr(theirs)
    elif type(ours) in ATOMS or isinstance(ours, set | frozenset | bytearray):
        yield "", ours, theirs


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _bytes(tensor: torch.Tensor) -> Any:
    flat = tensor.detach().as_subclass(torch.Tensor).flatten()
    return (
        torch.empty(len(flat), dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8).numpy()
    )


def _first_unlike(ours: Any, theirs: Any, our_bytes: Any, their_bytes: Any) -> Iterator[Any]:
    if (unlike := our_bytes != their_bytes).any():
        place = [*map(int, np.unravel_index(unlike.argmax() // ours.itemsize, ours.shape))]
        shown = [repr(each[(*place,)].item()) for each in (ours, theirs)]
        yield str(place), shown[0], shown[1] if shown[0] != shown[1] else "one of other bits"


def _parts(ours: Any, theirs: Any, name: str) -> Iterable[_Pair]:
    if isinstance(ours, torch.Tensor):
        return () if _is_dense(ours) else [(_unpacked(ours), _unpacked(theirs), name)]
    if isinstance(ours, np.ndarray | np.generic):
        return [(ours.tolist(), theirs.tolist(), name)] if ours.dtype.hasobject else ()
    if isinstance(ours, dict):
        return ((ours[key], theirs[key], f"{name}[{key!r}]") for key in ours)
    if isinstance(ours, list | tuple):
        return ((item, theirs[at], f"{name}[{at}]") for at, item in enumerate(ours))
    if type(ours) in ATOMS or isinstance(ours, complex | set | frozenset | bytearray):
        return ()
    if _keeps_all_in_attributes(ours) and vars(ours).keys() == vars(theirs).keys():
        return ((item, vars(theirs)[key], f"{name}.{key}") for key, item in vars(ours).items())
    with suppress(Exception):  # else it has no contents that can be seen, as a lock has none
        return [(_pickled(ours), _pickled(theirs), f"{name}'s state")]
    return ()


def _unpacked(tensor: torch.Tensor) -> Any:
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_quantized:
        return tensor.dequantize()
    sparse = tensor.to_sparse_coo().coalesce()  # type: ignore[no-untyped-call]
    return tuple(sparse.shape), sparse.indices(), sparse.values()


def _keeps_all_in_attributes(value: object) -> bool:
    kind, names = type(value), ("__reduce_ex__", "__reduce__", "__getstate__")
    is_plain = all(getattr(kind, name) is getattr(object, name) for name in names)
    return is_plain and hasattr(value, "__dict__") and kind.__new__ is object.__new__


def _pickled(value: object) -> list[Any]:
    parts = value.__reduce_ex__(4)[1:]
    return [[*part] if isinstance(part, Iterator) else part for part in parts]
