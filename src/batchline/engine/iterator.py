"""One pass over a loader: delivering batches, and keeping count of them."""

from collections.abc import Callable, Mapping
from sys import is_finalizing
from typing import Any, NamedTuple, NoReturn, Self

from batchline.diagnostics.meter import Meter
from batchline.diagnostics.monitor import Monitor
from batchline.engine.feeds import Feed
from batchline.engine.options import LoaderOptions
from batchline.engine.progress import Claim, Progress
from batchline.engine.result import Result
from batchline.errors import Skipped, name_samples
from batchline.steps import Task

END = Task(cursor=None)
"""Delivering this ends the epoch."""

_CLOSED = (
    "This iterator is closed: its loader was closed, or a newer iterator has taken over the "
    "persistent workers. Start a new epoch."
)
_INTERRUPTED = (
    "This iterator was interrupted while it made a batch, and its workers have been stopped. Start "
    "a new epoch, or go on from here with loader.load_state_dict(loader.state_dict())."
)


class Opened(NamedTuple):
    """An epoch that has begun: its batches, and the marks that a state from inside it holds."""

    feed: Feed
    options: LoaderOptions
    marks: Mapping[str, Any]


class LoaderIterator:
    """An epoch's batches. It stays usable after one of them has raised.

    Args:
        open_epoch: Begins the epoch. It is called by `open`, or else at the first `next`.
        length: Gives the number of steps.
    """

    def __init__(
        self,
        open_epoch: Callable[[], Opened],
        length: Callable[[], int],
        progress: Progress,
        monitor: Monitor,
    ) -> None:
        self._open_epoch, self._length = open_epoch, length
        self._progress, self._monitor = progress, monitor
        self._reset()

    def _reset(self) -> None:
        self._opened: Opened | None = None
        self._claim: Claim = None  # type: ignore[assignment]
        self._meter, self._errors = Meter(self._monitor.report), list[Skipped]()
        self._unmeasured = 0  # how many more batches may pass before the meter wants to see one
        self._over, self._closed = False, ""

    def open(self) -> Self:
        """Begin an epoch now. An iterator that has served one becomes a new one."""
        self.close()
        self._reset()
        with self._meter.setting_up():
            self._opened = self._open_epoch()
        return self

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    @property
    def uncounted(self) -> int:
        """How many of the batches that it has delivered are not in the report yet."""
        return 0 if self._closed else self._meter.uncounted(self._unmeasured)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        try:
            if self._unmeasured and not self._claim.revoked:
                task, batch = self._next()
                if type(batch) is Result or self._returns_step:
                    task, batch = self._unwrap(task, batch)
                self._unmeasured -= 1
            else:
                task, batch = self.read()
        except BaseException as error:
            self._note_failure(error)
            raise
        # Nothing is called after this, so Ctrl-C cannot come between it and the loop's batch.
        self._claim.last = task
        return batch

    def read(self) -> tuple[Task, Any]:
        """The next batch, which the position counts only once its task is given to `deliver`."""
        if self._over:
            raise StopIteration
        if self._closed:
            raise RuntimeError(self._closed)
        self._meter.start()
        if self._claim is None:
            self._claim_epoch()
        if self._claim.revoked:
            raise RuntimeError(
                "A state was loaded after this iterator had started. Iterate over the loader again."
            )
        task, batch = self._unwrap(*self._next())
        self._unmeasured = self._meter.record(batch, self._unmeasured)
        return task, batch

    def deliver(self, task: Task) -> None:
        if task is END:
            self._over = True
            self.close()
        self._claim.last = task

    def _claim_epoch(self) -> None:
        opened = self._opened = self._opened or self._open_epoch()
        self._next, self._options = opened.feed.next, opened.options
        self._returns_step = opened.options.return_step
        self._monitor.errors = self._errors
        self._claim = self._progress.claim(opened.marks)

    def _unwrap(self, task: Task, batch: Any) -> tuple[Task, Any]:
        """What the loop gets of a fetched batch, and the task that it turned out to be."""
        if type(batch) is Result:
            result, task, batch = batch, batch.task or task, batch.batch
            self._monitor.note_concerns(result.concerns)
            if result.outline:
                self._monitor.note_outline(result.outline)
            if result.ended:
                raise StopIteration
            if result.making:
                self._meter.note(result.making)
            if result.skipped:
                self._count(result.skipped)
        if not self._returns_step:
            return task, batch
        return task, (batch, task.step(self._claim.epoch))

    def _count(self, skipped: list[Skipped]) -> None:
        errors, limit = self._errors, self._options.max_errors
        errors += skipped
        self._monitor.note_skipped(skipped, quietly=len(errors) > limit)
        if len(errors) > limit:
            raise RuntimeError(
                f"{len(errors)} samples have failed in this epoch, more than max_errors={limit}: "
                f"{name_samples([error.index for error in errors])}. loader.errors has each one's "
                "exception."
            ) from errors[-1].error

    def _note_failure(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            if self._claim is None:
                raise RuntimeError(
                    "StopIteration was raised while the epoch was starting"
                ) from error
            self.deliver(END)
        elif not isinstance(error, Exception) and self._opened and self._opened.feed.can_run_ahead:
            # A batch is lost. Without a seed or workers it goes on all the same, as in torch.
            self.close(_INTERRUPTED)

    def close(self, reason: str = _CLOSED) -> None:
        """Stop early, and let go of the workers."""
        if self._claim is not None and not self._closed:
            self._claim.held = False
            self._meter.stop(self._unmeasured, self._over)
        self._closed, self._unmeasured = self._closed or reason, 0
        opened, self._opened = self._opened, None
        if opened is not None:
            self._next = None  # type: ignore[assignment]
            opened.feed.close()

    _shutdown_workers = close  # torch's name, which many programs call

    def __del__(self, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if not is_finalizing():  # by then the executors have stopped their own workers
            self.close()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(
            "An iterator cannot be pickled. Save loader.state_dict() instead."
        )
