"""Looking at what users' datasets, samplers and rows hold, without running their code."""

import os
import random
import sys
import types
from collections import UserDict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from batchline.kernels import Fingerprint
from batchline.tensors import is_plain_tensor, is_tensor, loaded_torch, memory_of

ATOMS = frozenset({int, float, complex, bool, str, bytes, range, type(None)})

_MAX_OBJECTS, _MAX_ITEMS, _MAX_DEPTH = 1000, 16, 5
_PRINTED_IN_FULL = ("builtins", "datetime", "decimal", "fractions", "uuid")
_LIBRARIES = (*(os.path.dirname(file) + os.sep for file in (os.__file__, __file__)), "<frozen")
_PLUMBING = (
    *("logging", "threading", "tqdm", "multiprocessing", "_weakrefset"),
    *("batchline.audience", "batchline.engine", "batchline.diagnostics", "batchline.torch.proxy"),
)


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
    return [(f".{name}", item) for name, item in attributes_of(value).items()]


def attributes_of(value: object) -> dict[str, Any]:
    """An instance's own `__dict__`, or an empty one. Classes and modules count as having none."""
    if issubclass(type(value), type | types.ModuleType):
        return {}
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def slots_of(value: object) -> dict[str, Any]:
    """What an instance holds in its `__slots__`, with None for an empty one."""
    names = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return {name: getattr(value, name, None) for name in names if not name.startswith("__")}


def is_unpatched(kind: type, *names: str) -> bool:
    """Whether no other code has been put in the place of these methods of `kind`."""
    return all(_is_as_written(kind, name, getattr(kind, name, None)) for name in names)


@lru_cache(maxsize=64)
def _is_as_written(kind: type, name: str, method: Hashable) -> bool:
    if not isinstance(method, types.FunctionType):
        return method is None
    owner = next(base for base in kind.__mro__ if name in vars(base))
    written = method.__globals__.get("__name__"), method.__code__.co_qualname
    return written == (owner.__module__, f"{owner.__qualname__}.{name}")


def is_library_file(path: str) -> bool:
    """Whether this file of code belongs to Python, to an installed package or to batchline."""
    return path.startswith(_LIBRARIES) or "site-packages" in path or "dist-packages" in path


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_plumbing(value: object) -> bool:
    """Whether `value` is a class, a module, or something that changes by itself, as a log does."""
    module = str(type(value).__module__)
    return module.startswith(_PLUMBING) or issubclass(type(value), type | types.ModuleType)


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


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def seed_generator(generator: Any, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(key >> 32)
    else:
        generator.manual_seed(key)


@contextmanager
def preserved(generators: Iterable[Any]) -> Iterator[None]:
    """On leaving, put these generators back as they were."""
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_generator_state(generator, state)


def fingerprint(max_items: int = 1 << 62) -> Fingerprint:
    """A running hash of values, which is alike in every process. States hold these."""
    return Fingerprint(_plain, max_items)


def digest_of(value: object) -> int:
    running = fingerprint()
    running.add(value)
    return running.value


def _plain(value: Any) -> object:
    """What can be told of `value`, in the types that a `Fingerprint` reads."""
    if is_plain_tensor(value):
        return memory_of(value) if value.is_cpu else tuple(value.shape)
    if isinstance(value, Mapping):
        data = value.data if isinstance(value, UserDict) else value
        return data if isinstance(data, dict) else sorted(map(digest_of, value))
    if isinstance(value, set | frozenset):
        return sorted(map(digest_of, value))
    if issubclass(type(value), getattr(sys.modules.get("PIL.Image"), "Image", ())):
        unread = attributes_of(value).get("tile")  # reading its pixels would decode it
        return value.size, value.filename if unread else value.resize((4, 4), 0).tobytes()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value).__module__.partition(".")[0] in _PRINTED_IN_FULL and not callable(value):
        text = repr(value)
        return type(value).__name__ if " at 0x" in text else text
    fields = slots_of(value) | attributes_of(value)
    return {name: item for name, item in fields.items() if not name.startswith("__")}
