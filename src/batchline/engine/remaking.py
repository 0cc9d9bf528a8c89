"""Making any one batch of a seeded run again."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from batchline.engine.feeds import Feed, Inline
from batchline.engine.fetch import Place
from batchline.engine.peeking import without_trace
from batchline.engine.progress import Progress
from batchline.engine.result import result_of
from batchline.engine.schedule import SeededSchedule
from batchline.engine.spec import Spec
from batchline.engine.streams import is_running
from batchline.engine.worker import open_fetcher
from batchline.errors import whole_number
from batchline.order import Position
from batchline.ranks import resolve_shard
from batchline.steps import Step


def with_shard(spec: Spec, shard: tuple[int, int] | None) -> Spec:
    """`spec` as another rank has it."""
    if shard is None:
        return spec
    if spec.order.ranks is not None:
        raise ValueError(
            "this loader's sampler deals the rows to the ranks, so shard= cannot choose one. Make "
            "a loader whose sampler has that rank."
        )
    return replace(spec, batching=spec.batching._replace(shard=resolve_shard(shard)))


def remade(
    spec: Spec, progress: Progress, epoch: int, number: int, delivering: Callable[[Feed], Feed]
) -> tuple[Any, Step]:
    epoch = whole_number("epoch", epoch, minimum=0)
    number = whole_number("number", number, minimum=0)
    if (seed := spec.options.seed) is None:
        raise ValueError(
            "remake needs seed=: without one, a batch depends on all that was drawn before it. "
            "To learn each batch's rows as it comes, pass return_step=True."
        )
    _check_disturbs_nothing(spec, progress, epoch)
    at = Position(epoch, _cursor(progress, epoch, number, spec.batching.stride))
    with without_trace(spec.recipe):
        agenda = SeededSchedule(seed).recall(spec, at)
        if agenda and (task := next(agenda.tasks, None)):
            fetcher = open_fetcher(spec.recipe, agenda.epoch, Place.CALLER)
            with closing(delivering(Inline(iter([task]), fetcher))) as feed:
                result = result_of(feed.next()[1])
            if not result.ended:
                return result.batch, (result.task or task).step(epoch)
    raise IndexError(
        f"epoch {epoch} ends before step {number:,}. Steps count from 0 in each epoch: for a "
        "count over the whole run, pass *divmod(count, len(loader))."
    )


def _cursor(progress: Progress, epoch: int, number: int, stride: int) -> int:
    """Where a step starts. A resume with another stride can have shifted the steps after it."""
    resumes = progress.upcoming.epoch == epoch and progress.upcoming.cursor
    start = resumes or progress.starts.get(epoch, 0)
    first = -(-start // stride)
    if number < first and start % stride:
        raise ValueError(
            f"epoch {epoch} was resumed at step {first:,} with another batch size or world size. "
            "Remake the steps before that with a loader like the one that made them."
        )
    return start + (number - first) * stride


def _check_disturbs_nothing(spec: Spec, progress: Progress, epoch: int) -> None:
    recipe = spec.recipe
    if recipe.stream and is_running(recipe.dataset):
        raise TypeError("cannot remake a batch of an iterator, which is read once: pass a reader")
    retells = recipe.audience.listeners and epoch != progress.epoch
    if progress.is_running and (recipe.stream or (retells and spec.workers.number)):
        why = (
            "its stream is being read" if recipe.stream else "workers may share the dataset's epoch"
        )
        raise RuntimeError(
            f"cannot remake this batch while epoch {progress.epoch} runs, since {why}. Leave the "
            "loop first."
        )
