"""The state that users' datasets and samplers hold: finding it, and putting it back."""

import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from batchline.tensors import loaded_torch

_MAX_OBJECTS, _MAX_ITEMS, _MAX_DEPTH = 1000, 16, 5


def held_objects(root: object, name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """What can be reached from `root`, with the path to each. Runs none of the user's code."""
    queue, seen = deque([(name, root, 0)]), {id(root)}
    while queue and len(seen) < _MAX_OBJECTS:
        path, value, depth = queue.popleft()
        yield path, value
        for step, item in _contents(value) if depth < _MAX_DEPTH else ():
            if id(item) not in seen and type(item) not in (int, float, str):
                seen.add(id(item))
                queue.append((path + step, item, depth + 1))


def _contents(value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) in (list, tuple):
        return [(f"[{number}]", item) for number, item in enumerate(value[:_MAX_ITEMS])]
    if type(value) is dict:
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), _MAX_ITEMS)]
    if issubclass(type(value), type | types.ModuleType):
        return ()
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return [(f".{name}", item) for name, item in attributes.items()]


def is_generator(value: object) -> bool:
    """Whether `value` is a random generator whose state can be read."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    return type(value) in kinds or type(value) is getattr(loaded_torch(), "Generator", None)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


@contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    """On leaving, put these generators back as they were."""
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            if isinstance(generator, random.Random):
                generator.setstate(state)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                generator.set_state(state)


@contextmanager
def keyed(sampler: Any, key: int) -> Iterator[None]:
    """Make a pass over a foreign sampler depend on `key`, and not on the passes before it.

    Its own generators are seeded, and lists and arrays that it shuffles in place are put back.
    """
    values = list(getattr(sampler, "__dict__", {}).values())
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    generators = [value for value in values if is_generator(value)]
    orders = [(value, value.copy()) for value in values if _can_be_shuffled(value)]
    with preserved(generators):
        for generator in generators:
            _seed(generator, key)
        yield
    for order, before in orders:
        if len(order) == len(before):
            order[:] = before


def _can_be_shuffled(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable
    return type(value) is list


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(key >> 32)
    else:
        generator.manual_seed(key)
