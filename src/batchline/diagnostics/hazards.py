"""Noticing datasets that go wrong when several workers each have a copy.

The evidence is behaviour, not appearance, so correct code raises no alarm: each worker watches its
first batches, and the loader compares what they saw.
"""

import copy
import hashlib
import io
import os
import random
from collections.abc import Hashable, Iterator
from contextlib import suppress
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np
from numpy.random import mtrand

from batchline.introspection import attributes_of, held_objects, is_generator
from batchline.structure import leaves
from batchline.tensors import is_plain_tensor, loaded_torch, memory_of

WATCHED_BATCHES = 4
_SEARCHED_WORDS = 1 << 19
_REPEATED = (
    "Each worker reads the whole of this IterableDataset, so every sample arrives once per worker. "
    "Divide it by torch.utils.data.get_worker_info(), or pass seed= to have it read once."
)


class Concern(NamedTuple):
    """A warning for the user. With a `sign`, only if another worker shows the same one."""

    topic: str
    message: str
    sign: Hashable = None


class Watch:
    """One worker's eye on its copy of a dataset."""

    def __init__(self, dataset: Any, *, forked_with_others: bool) -> None:
        """Call this before `worker_init_fn`, and `begin` after it."""
        self._dataset = dataset
        self._attributes = dict(getattr(dataset, "__dict__", {}))
        self._files: list[tuple[str, Any, int]] = []
        self._generators: list[tuple[str, Any, Any]] = []
        held = list(held_objects(dataset))
        self._inherited = {_next_words(value, 8) for _, value in held if _is_watched(value)}
        locked = any(type(value).__module__ == "multiprocessing.synchronize" for _, value in held)
        if forked_with_others and not locked:
            self._files = [(path, file, _offset(file)) for path, file in held if _is_input(file)]

    def begin(self) -> None:
        torch = loaded_torch()
        reseeded = (random._inst, mtrand._rand, torch and torch.default_generator)
        self._generators = [
            (path, value, copy.deepcopy(value))
            for path, value in held_objects(self._dataset)
            if _is_watched(value)
            and not any(value is other for other in reseeded)
            and _next_words(value, 8) in self._inherited
        ]
        self._was_divided = any(
            isinstance(value, int | range | slice | list)
            and value is not self._attributes.get(name)
            for name, value in getattr(self._dataset, "__dict__", {}).items()
        )

    def divided_stream(self) -> Iterator[Concern]:
        """For a stream's only reader, if `worker_init_fn` never asked how many there are."""
        if self._was_divided:
            yield Concern(
                "divided",
                "With seed= a stream is read once, by worker 0, and worker_init_fn has changed the "
                "dataset. If that gives each worker a share, the other shares are never read: "
                "divide by get_worker_info().num_workers, which is 1 here.",
            )

    def shared_files(self) -> Iterator[Concern]:
        for path, file, offset in self._files:
            if not file.closed and _offset(file) != offset:
                yield Concern(
                    "file",
                    f"{path} was opened before the workers started, so they share one position in "
                    "it and will read each other's bytes. Open it in worker_init_fn or at the "
                    "first __getitem__, or read it with os.pread.",
                )

    def shared_generators(self) -> Iterator[Concern]:
        for path, generator, original in self._generators:
            start, now = _next_words(original, 8), _next_words(generator, 8)
            # It was drawn from, not reseeded, if it stands further along the same stream.
            if start != now and now in _next_words(original, _SEARCHED_WORDS):
                yield Concern(
                    "generator",
                    f"Every worker starts from the same copy of {path}, so its random numbers "
                    "repeat across workers and epochs. Draw from batchline.rng() instead, or seed "
                    "it in worker_init_fn.",
                    start,
                )
                self._generators = []


def whole_stream(dataset: Any, rows: int, epoch_key: int) -> Iterator[Concern]:
    """For a worker whose IterableDataset has ended without asking which worker it is in."""
    with suppress(Exception):
        if 0 < rows == len(dataset):
            yield Concern("stream", _REPEATED, (epoch_key, rows))


def repeated_stream(first_batch: Any, epoch_key: int) -> Iterator[Concern]:
    """For a worker whose IterableDataset has not asked which worker it is in."""
    digest = hashlib.blake2b(digest_size=16)
    for leaf in leaves(first_batch):
        if is_plain_tensor(leaf):
            leaf = memory_of(leaf.cpu())
        if isinstance(leaf, np.ndarray | np.generic):
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | None):
            digest.update(repr(leaf).encode())
        else:
            return  # no telling whether two of these are equal
    yield Concern("stream", _REPEATED, (epoch_key, digest.digest()))


def sign_of_ranks(stream: Any) -> str | None:
    """What suggests that a stream has been divided among ranks already, if anything does."""
    for path, value in held_objects(stream):
        attributes = attributes_of(value)
        sizes = [attributes.get(name) for name in ("world_size", "num_replicas")]
        if "rank" in attributes and any(type(size) is int and size > 1 for size in sizes):
            return f"{path} has a rank of its own"
        if isfunction(value) and value.__name__ == "split_by_node":
            return f"{path} is split_by_node"
    reader = stream if isfunction(stream) else getattr(type(stream), "__iter__", None)
    if isfunction(reader):
        words = {
            *reader.__code__.co_names,
            *(x for x in reader.__code__.co_consts if type(x) is str),
        }
        if found := words & {"get_rank", "RANK", "process_index"}:
            return f"{reader.__qualname__} asks for {min(found)}"
    return None


def _is_watched(value: Any) -> bool:
    """Whether it is a generator of the CPU. Drawing from a GPU's would start CUDA in the worker."""
    return is_generator(value) and (not hasattr(value, "device") or value.device.type == "cpu")


def _is_input(value: Any) -> bool:
    if type(value) not in (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper):
        return False
    try:
        return not {"a", "w"} & set(value.mode) and _offset(value) >= 0
    except (AttributeError, OSError, TypeError, ValueError):
        return False


def _offset(file: Any) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)


def _next_words(generator: Any, count: int) -> bytes:
    """What `generator` would produce next, leaving it where it is."""
    clone = copy.deepcopy(generator)
    if isinstance(clone, random.Random):
        return clone.randbytes(4 * count)
    if isinstance(clone, np.random.RandomState):
        return clone.bytes(4 * count)
    if isinstance(clone, np.random.Generator):
        return clone.bit_generator.random_raw(count).tobytes()
    torch = loaded_torch()
    words = torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=clone)
    return bytes(words.numpy())
