"""Finding what a dataset holds that has a state of its own: random generators and open files."""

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
