"""Putting back what making a batch changes, so that it can be made a second time."""

import gc
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from batchline.generators import preserved_globals
from batchline.introspection import (
    ATOMS,
    attributes_of,
    is_generator,
    is_library_file,
    is_plumbing,
    preserved,
)
from batchline.snapshots import Snapshot

_MAX_OBJECTS, _MAX_ITEMS = 5000, 256


def reachable(*roots: object) -> list[Any]:
    """The objects nearest to these, also by way of the variables that the user's code names."""
    found, queue = {id(root): root for root in roots}, deque(roots)
    while queue and len(found) < _MAX_OBJECTS:
        for item in _held_by(queue.popleft()):
            if type(item) not in ATOMS and id(item) not in found:
                found[id(item)] = item
                queue.append(item)
    return [*found.values()]


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return [*islice(value.values() if kind is dict else value, _MAX_ITEMS)]
    if kind in (MethodType, partial):
        return gc.get_referents(value)
    if kind is FunctionType:
        if is_library_file(value.__code__.co_filename):
            return []
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*named, *gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())]
    if isinstance(value, type):
        members = (x for x in vars(value).values() if type(x) is FunctionType or not callable(x))
        return [*members, *value.__bases__]
    return [] if is_plumbing(value) else [*attributes_of(value).values(), kind]


@contextmanager
def rewinding(objects: list[Any], samplers: Snapshot) -> Iterator[None]:
    """Puts back the samplers, the global generators, and these objects' attributes or states."""
    owners = (attributes_of(x) for x in objects if not is_plumbing(x))
    saved = [(attributes, attributes.copy()) for attributes in owners if attributes]
    try:
        with preserved_globals(), preserved(filter(is_generator, objects)):
            yield
    finally:
        samplers.restore()
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)
