"""Readers, and functions that make one reader of another, under PaddlePaddle's names.

A reader is a function of no arguments that returns a fresh iterator of samples. Either
`DataLoader` takes one as its dataset.

Examples:
    >>> reader = batch(firstn(chain(lambda: "abc", lambda: "def"), 5), 2)
    >>> list(reader())
    [['a', 'b'], ['c', 'd'], ['e']]

An error on a background thread is raised in the loop that reads, and an iterator that is closed or
dropped stops its threads. A reader that had samples once, and has none later, is an error.
"""

import itertools
import math
import random
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeAlias

from batchline.errors import annotate, whole_number
from batchline.readers.background import in_background
from batchline.readers.fields import Field, columns_of

__all__ = [
    "ComposeNotAligned",
    "Reader",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "feed",
    "firstn",
    "map_readers",
    "shuffle",
    "xmap_readers",
]

Reader: TypeAlias = Callable[[], Iterable[Any]]
_Samples: TypeAlias = Generator[Any, None, None]

_END = object()


class ComposeNotAligned(ValueError):
    """The readers given to `compose` differ in length."""


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Reader:
    """Lists of `batch_size` samples. They are not collated: `feed` or a `DataLoader` does that."""
    size, source = whole_number("batch_size", int(batch_size)), _Checked(reader)

    def batches() -> _Samples:
        for block in _blocks(source(), size):
            if len(block) == size or not drop_last:
                yield block

    return batches


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """Samples shuffled within consecutive blocks of `buf_size`, by Python's global `random`.

    No sample leaves its block. A loader's `shuffle_buffer` mixes better, and follows its seed.
    """
    size, source = max(math.ceil(buf_size), 1), _Checked(reader)

    def shuffled() -> _Samples:
        for block in _blocks(source(), size):
            random.shuffle(block)
            yield from block

    return shuffled


def buffered(reader: Reader, size: int) -> Reader:
    """The same samples, read on a thread up to `size` ahead of use. 0 sets no limit."""
    size, source = whole_number("size", size, minimum=0), _Checked(reader)

    def read_ahead() -> _Samples:
        yield from in_background(source(), lambda sample: sample, 1, size, order=True)

    return read_ahead


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    """`func` applied to one sample from each reader, until the shortest ends."""
    sources = list(map(_Checked, readers))

    def mapped() -> _Samples:
        with ExitStack() as stack:
            for samples in zip(*_open_all(sources, stack), strict=False):
                yield func(*samples)

    return mapped


def xmap_readers(
    mapper: Callable[[Any], Any],
    reader: Reader,
    process_num: int,
    buffer_size: int,
    order: bool = False,
) -> Reader:
    """`mapper` applied to each sample on `process_num` threads, up to `buffer_size` ahead of use.

    Results come as they finish, unless `order` is true. Threads help only a mapper that waits or
    releases the GIL: for processes, use a loader's `num_workers`.
    """
    threads = whole_number("process_num", process_num)
    size = whole_number("buffer_size", buffer_size, minimum=0)
    source = _Checked(buffered(reader, size))  # so that `reader` itself stays on one thread

    def mapped() -> _Samples:
        yield from in_background(source(), mapper, threads, size, order)

    return mapped


def chain(*readers: Reader) -> Reader:
    """All of the first reader's samples, then all of the next one's."""
    sources = list(map(_Checked, readers))

    def chained() -> _Samples:
        with ExitStack() as stack:
            yield from itertools.chain(*_open_all(sources, stack))

    return chained


def compose(*readers: Reader, check_alignment: bool = True) -> Reader:
    """One flat tuple from a sample of each reader. Tuples are spliced in; lists are not.

    Readers of unequal length raise `ComposeNotAligned`, or without the check stop at the shortest.
    """
    sources = list(map(_Checked, readers))

    def composed() -> _Samples:
        with ExitStack() as stack:
            opened = _open_all(sources, stack)
            for row in _aligned(opened) if check_alignment else zip(*opened, strict=False):
                yield sum((part if isinstance(part, tuple) else (part,) for part in row), ())

    return composed


def firstn(reader: Reader, n: int) -> Reader:
    """The first `n` samples, or all of them if `n` is negative."""
    n, source = whole_number("n", n, minimum=-sys.maxsize), _Checked(reader)

    def first() -> _Samples:
        yield from itertools.islice(source(), None if n < 0 else n)

    return first


def cache(reader: Reader) -> Reader:
    """Read every sample now, and replay the same objects from memory."""
    samples = tuple(_Checked(reader)())

    def replay() -> _Samples:
        yield from samples

    return replay


def feed(batched_reader: Reader, fields: Mapping[str, tuple[Any, Sequence[int | None]]]) -> Reader:
    """Each list of samples as a dict of arrays, with the dtypes and shapes that a model declares.

    Args:
        batched_reader: Yields lists of samples, as `batch` does. A sample is a tuple with a value
            for each field, or a dict.
        fields: `{name: (dtype, shape)}`. A leading -1 or None in a shape is the batch axis, and may
            be left out. A second one is a length that varies, and makes the field a `Padded`.

    Examples:
        >>> samples = lambda: [([1, 2], 0), ([3, 4], 1)]
        >>> fed = feed(batch(samples, 2), {"x": ("float32", [2]), "y": ("int64", [-1, 1])})
        >>> next(fed())["y"].tolist()
        [[0], [1]]

    A value with another number of axes is reshaped. Any other mismatch of shape is an error, and so
    is a number that an integer dtype would change.
    """
    declared = [Field(name, description) for name, description in fields.items()]
    names, source = list(fields), _Checked(batched_reader)

    def fed() -> _Samples:
        with closing(source()) as batches:
            for number, samples in enumerate(batches):
                try:
                    columns = columns_of(samples, names)
                    arrays = [field.stack(columns[field.name]) for field in declared]
                except (TypeError, ValueError) as error:
                    annotate(error, f"(in batch {number})")
                    raise
                yield dict(zip(names, arrays, strict=True))

    return fed


class _Checked:
    """A reader that notices when it has run dry.

    Closing one of its iterators only lets go of the user's, which may be in use elsewhere.
    """

    def __init__(self, reader: Reader) -> None:
        if not callable(reader):
            raise TypeError(
                f"a reader is a function that returns an iterator, not a {type(reader).__name__}. "
                "Pass the function without calling it, or `lambda: samples` for a list."
            )
        self._reader, self._had_samples = reader, False

    def __call__(self) -> _Samples:
        return self._pass(iter(self._reader()))

    def _pass(self, samples: Iterator[Any]) -> _Samples:
        empty = True
        for sample in samples:
            empty, self._had_samples = False, True
            yield sample
        if empty and self._had_samples:
            raise RuntimeError(
                f"the reader {getattr(self._reader, '__qualname__', self._reader)} had samples "
                "before, but now returns an exhausted iterator. Make a new one in each call."
            )


def _open_all(sources: list[_Checked], stack: ExitStack) -> list[_Samples]:
    """An iterator of each, closed with `stack`: a traceback would keep its threads alive."""
    return [stack.enter_context(closing(source())) for source in sources]


def _blocks(samples: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while block := list(itertools.islice(samples, size)):
        yield block


def _aligned(iterators: list[_Samples]) -> Iterator[tuple[Any, ...]]:
    for count, row in enumerate(itertools.zip_longest(*iterators, fillvalue=_END)):
        if ended := [number for number, sample in enumerate(row) if sample is _END]:
            raise ComposeNotAligned(
                f"reader {ended[0]} ended after {count:,} samples, but another has more. Pass "
                "check_alignment=False to stop at the shortest."
            )
        yield row
