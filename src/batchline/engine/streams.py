"""Datasets without indices: readers and iterables, as the loader sees them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from batchline.diagnostics.hazards import Concern, sign_of_ranks
from batchline.engine.feeds import Feed
from batchline.engine.options import LoaderOptions
from batchline.engine.result import Result
from batchline.engine.spec import Epoch, Recipe
from batchline.errors import warn
from batchline.order import Order, Plan, Position, refusal
from batchline.ranks import process_count
from batchline.steps import Batching, Shard, Task

NO_INDICES = "a stream has no indices"
_USED_UP = (
    "This stream is an iterator that an earlier epoch has used up, or read ahead in. Pass a "
    "function that makes a new iterator at each call, or keep one iter(loader) for the whole run."
)


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` is read from start to end, and not by index."""
    if _is_torch_stream(dataset):
        return True
    if hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"):
        return False
    return callable(dataset) or isinstance(dataset, Iterable)


class StreamAdapter:
    """Stands for a reader or a plain iterable, where a front end needs a class around it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return open_stream(self.stream)

    def __len__(self) -> int:
        return len(self.stream)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)


def plain_stream(dataset: Any) -> Any:
    """What the user gave, if `dataset` is an adapter around that."""
    return dataset.stream if isinstance(dataset, StreamAdapter) else dataset


def is_running(dataset: Any) -> bool:
    """Whether `dataset` is an iterator, which reading uses up. A torch dataset starts afresh."""
    stream = plain_stream(dataset)
    return isinstance(stream, Iterator) and not _is_torch_stream(stream)


def _is_torch_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))


def open_stream(dataset: Any) -> Iterator[Any]:
    """A pass over an iterable, or over what a reader returns."""
    try:
        return iter(dataset if isinstance(dataset, Iterable) else dataset())
    except StopIteration as error:  # raised as it is, it would end the epoch without a word
        raise RuntimeError(
            "The stream raised StopIteration while it was being opened, as next() does on an empty "
            "file. Catch it where next() is called."
        ) from error


class StreamLog:
    """What a loader has learnt of its stream.

    Attributes:
        rows: How many have been read in the latest epoch.
        promised: The length that torch's loader was told, if it has asked.
    """

    def __init__(self, dataset: Any) -> None:
        self.had_rows, self.rows = False, 0
        self.promised: int | None = None
        self._stream = plain_stream(dataset)

    @cached_property
    def sign_of_ranks(self) -> str | None:
        return sign_of_ranks(self._stream)


@dataclass
class StreamOrder(Order):
    """A stream's own order. Its tasks only ask for the next rows, and say from where."""

    dataset: Any
    options: LoaderOptions
    log: StreamLog

    def __len__(self) -> int:
        return len(self.dataset)

    def describe(self) -> str:
        return f"a stream with shuffle_buffer={self.options.shuffle_buffer}"

    def plan(self, seed: int, at: Position) -> Plan:
        return _Requests()

    def settings(self) -> str | None:
        ranks = process_count()
        own = ranks > 1 and self.options.shard in ((0, 1), [0, 1])
        return f"a stream for each of {ranks} ranks" if own else None

    def marks(self, seed: int, at: Position) -> Mapping[str, Any]:
        return {"digest": at.marks.get("digest")}  # even as None: some formats load only known keys

    def is_alike_on_all_ranks(self, shard: Shard) -> bool:
        """Whether one rank's digest of the rows holds for the others, as far as can be told."""
        return not self.log.sign_of_ranks and (shard.world_size > 1 or process_count() == 1)

    def resume(self, seed: int, at: Position) -> None:
        if at.cursor:
            warn(
                f"A stream cannot seek: resuming will read and discard its first {at.cursor:,} "
                "rows. That is exact if its order does not depend on earlier epochs or outside "
                "events."
            )

    def can_look_ahead(self) -> bool:
        return False  # what it will hold cannot be known, and opening it early may be felt

    def check(self) -> None:
        if self.log.had_rows and is_running(self.dataset):
            raise RuntimeError(_USED_UP)


class _Requests(Plan):
    count = 0

    def tasks(self, cursor: int, batching: Batching) -> Iterator[Task]:
        return (Task(cursor=start) for start in count(cursor, batching.stride))


class StreamFeed:
    """Sees that each batch goes on where the last one stopped, whichever reader made it."""

    def __init__(
        self, feed: Feed, order: StreamOrder, recipe: Recipe, epoch: Epoch, start: Position
    ) -> None:
        self._feed, self.close, self.can_run_ahead = feed, feed.close, feed.can_run_ahead
        self.finish_aside = feed.finish_aside
        self._log, self._recipe, self._epoch, self._start = order.log, recipe, epoch, start
        self._expected: tuple[int, str | None] | None = start.cursor, start.marks.get("digest")
        self._saves_digest = epoch.seeded and order.is_alike_on_all_ranks(epoch.batching.shard)
        self._batches, self._over, self._refusal = 0, False, list[Exception]()

    def next(self) -> tuple[Task, Any]:
        if self._refusal:
            raise self._refusal[0]
        if self._over:
            raise StopIteration
        expected, self._expected = self._expected, None  # after an error it is not known
        request, result = self._feed.next()
        if result.reading is None:  # a worker that could not open its copy
            return request, result
        if not self._batches:
            self._note_first(result)
        self._log.rows = result.reading.stop
        if self._epoch.seeded and expected:
            self._check(result, *expected)
        if result.ended:
            return request, result
        self._batches += 1
        if self._epoch.seeded:
            self._expected = result.reading.stop, result.task.digest
            self._over = result.task.cursor is None
            if not self._saves_digest:
                result.task = result.task._replace(digest=None)
        else:  # workers that each read a stream cannot know their batch's number
            result.task = result.task._replace(number=self._batches - 1, cursor=self._batches)
        if self._log.promised is not None and self._batches > self._log.promised:
            warn(
                f"Length of IterableDataset was reported to be {self._log.promised}, but "
                f"{self._batches} batches have come from it. Each worker must take only its own "
                "share."
            )
        return request, result

    def _note_first(self, result: Result) -> None:
        assert result.reading is not None
        log, recipe = self._log, self._recipe
        if not result.reading.stop and log.had_rows and recipe.read_once:
            raise RuntimeError(_USED_UP)
        log.had_rows |= result.reading.stop > 0
        recipe.audience.hear(self._epoch.announcement)  # now that the reader's copy has
        if self._epoch.batching.shard.world_size > 1 and log.sign_of_ranks:
            message = (
                f"This stream seems to be split by rank already: {log.sign_of_ranks}. If so, the "
                "loader's shard= splits it again, and most rows are never seen. Pass shard=(0, 1), "
                "or give every rank the whole stream."
            )
            result.concerns.append(Concern("split", message))

    def _check(self, result: Result, cursor: int, digest: str | None) -> None:
        assert result.reading is not None
        start, _, before = result.reading
        if start == cursor and digest in (None, before):
            return
        found = f"has {start:,}" if start < cursor else "now gives other rows up to there"
        if self._batches:
            error: Exception = RuntimeError(
                f"The stream's reader died after {cursor:,} rows, and for a new one the stream "
                f"{found}, so it cannot go on. Make the stream's order follow from the seed."
            )
        else:
            error = refusal(
                self._start.epoch, f"after {cursor:,} rows, but the stream {found}", "data"
            )
            if start == cursor:
                error.add_note(
                    "The stream must shuffle and augment with the global generators or "
                    "batchline.rng(), and some streams also follow num_workers. To go on from the "
                    "same row number all the same, set the state's digest to None."
                )
        self._refusal.append(error)
        self.close()
        raise error
