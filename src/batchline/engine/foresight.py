"""Having blocks fetched before their rows are read, and counting what that costs."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from batchline.blocks import Blocks, Transfers, check_room
from batchline.diagnostics.report import Report
from batchline.engine.feeds import Feed
from batchline.engine.result import Result
from batchline.engine.spec import Spec
from batchline.errors import warn
from batchline.kernels import Indices
from batchline.ordering.laps import InOrder, Spread, typical_size
from batchline.ranks import ranks_here
from batchline.samplers.foreign import ForeignOrder
from batchline.steps import Task, as_rows

_TELLING_JUMPS = 8  # back to an earlier block: at least so many, and one in so many rows


def check_cache(spec: Spec) -> None:
    """Raise unless the cache can hold all the blocks that this machine needs at one time."""
    if spec.order.foresees:
        spec.order.check_room(ranks_here() / spec.batching.shard.world_size)
    elif blocks := spec.recipe.blocks:
        check_room([(blocks, 2 * typical_size(blocks))])


def fetching_ahead(tasks: Iterator[Task], spec: Spec, processes: int) -> Iterator[Task]:
    """`tasks`, which tell whoever reads them of the blocks to come.

    Args:
        processes: How many workers take them in turn, perhaps on other machines. 0 if this
            process does the reading.
    """
    if (blocks := spec.recipe.blocks) is None:
        return tasks
    if not spec.order.foresees:
        tasks = map(_Follower(blocks, _remedy(spec)), tasks)
    if processes:
        return map(partial(_telling_each, deque(maxlen=processes)), tasks)
    return map(partial(_expecting, blocks), tasks)


def _expecting(blocks: Blocks, task: Task) -> Task:
    if task.expected is None:
        return task
    blocks.expect(task.expected)
    return task._replace(expected=None)


def _telling_each(recent: deque[Indices | None], task: Task) -> Task:
    """The task, with all that has been expected since its worker's last."""
    recent.append(task.expected)
    news = [numbers for numbers in recent if numbers is not None]
    return task._replace(expected=np.concatenate(news)) if news else task


class _Follower:
    """For an order that knows no blocks. It reads ahead while rows rise, and warns if they jump."""

    def __init__(self, blocks: Blocks, remedy: str) -> None:
        self._ahead, self._edges = InOrder(blocks), np.append(0, blocks.counts.cumsum())
        is_harmless = not blocks.sizes.any() or Spread.of(blocks).runs == 1  # all would be open
        self._remedy = None if is_harmless else remedy
        self._open, self._number, self._rows, self._jumps = range(0), 0, 0, 0

    def __call__(self, task: Task) -> Task:
        if (rows := as_rows(task.keys)) is None or not len(rows):
            return task
        self._rows += len(rows)
        if rows.item(0) in self._open and rows.item(-1) in self._open:
            return task
        numbers = self._edges[1:-1].searchsorted(rows, "right")
        self._jumps += int((np.diff(numbers, prepend=self._number) < 0).sum())
        self._number = numbers.item(-1)
        self._open = range(*self._edges[self._number : self._number + 2])
        if not self._jumps and rows.min() >= 0 and rows.max() < self._edges[-1]:
            hints = [hint.numbers for hint in self._ahead.read(np.sort(rows))[1]]
            return task._replace(expected=np.concatenate(hints)) if hints else task
        if self._remedy and self._jumps >= max(_TELLING_JUMPS, self._rows / _TELLING_JUMPS):
            remedy, self._remedy = self._remedy, None
            warn(
                "This loader's rows jump between the blocks of its files. So none is fetched "
                "ahead, every machine fetches all of them, and data that is larger than the cache "
                f"is fetched again and again. {remedy}"
            )
        return task


def _remedy(spec: Spec) -> str:
    if not (isinstance(spec.order, ForeignOrder) or spec.order.whole_batches):
        return "Pass seed=, and shuffle=True goes by blocks."
    return (
        "In place of the sampler, pass shuffle=True and seed=, with shard=True on several ranks. "
        "To weight sources, use batchline.Mix."
    )


class Tally:
    """Follows what this process fetches of some blocks."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._known = blocks, blocks.transfers()

    def news(self) -> Transfers | None:
        """What has been added since the last call."""
        before, self._known = self._known, self._blocks.transfers()
        return None if self._known == before else self._known.minus(before)


class Counted:
    """A feed that adds to the report what this process and its workers have fetched."""

    def __init__(self, feed: Feed, tally: Tally, report: Report) -> None:
        self._feed, self._tally, self._report = feed, tally, report
        self.can_run_ahead, self.finish_aside = feed.can_run_ahead, feed.finish_aside

    def next(self) -> tuple[Task, Any]:
        task, result = self._feed.next()
        self._add(self._tally.news())
        if type(result) is Result:
            self._add(result.transfers)
        return task, result

    def close(self) -> None:
        self._add(self._tally.news())
        self._feed.close()

    def _add(self, transfers: Transfers | None) -> None:
        if transfers:
            self._report.transfers = self._report.transfers.plus(transfers)
