"""One pass over a loader: delivering batches, and keeping count of them."""

from collections.abc import Hashable
from sys import is_finalizing
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

from batchline.engine.feeds import Feed
from batchline.engine.fetch import Noted, Skipped
from batchline.engine.plans import Step, Task, as_rows, key_list
from batchline.engine.progress import Claim
from batchline.errors import name_samples, warn

if TYPE_CHECKING:
    from batchline.engine.loader import Loader

_MEASURE_EVERY_S = 2e-3
_MAX_STRIDE = 499


class LoaderIterator:
    """An epoch's batches. It stays usable after one of them has raised.

    Without a `feed` it opens one at its first `next`, when it knows which epoch it has claimed.
    """

    def __init__(self, loader: "Loader", feed: Feed | None, setup_seconds: float = 0.0) -> None:
        self._loader, self._feed = loader, feed
        self._return_step = loader.return_step
        self._claim: Claim = None  # type: ignore[assignment]
        self._errors: list[Skipped] = []
        self._over = self._closed = False
        # Only every `stride`th batch is measured, so that a tight loop does not pay for the clock.
        self._stride, self._countdown, self._padded = 1, 0, True
        self._measured_at = -setup_seconds

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._countdown or self._claim.revoked:
            return self._measured_next()
        try:
            task, batch = self._next()
            if type(batch) is Noted:
                task, batch = self._take_notes(task, batch)
        except StopIteration:
            self._finish()
            raise
        self._countdown -= 1
        self._claim.cursor = task[4]
        return (batch, self._step(task)) if self._return_step else batch

    def _measured_next(self) -> Any:
        if self._over:
            raise StopIteration
        if self._closed:
            raise RuntimeError("This iterator's loader has been closed. Start a new epoch.")
        started = perf_counter()
        if self._claim is None:
            started += self._measured_at
            self._begin()
            self._measured_at = started
        if self._claim.revoked:
            raise RuntimeError(
                "A state was loaded after this iterator had started. Iterate over the loader again."
            )
        weight, self._stride, self._countdown = self._stride, self._stride + 1, 1
        try:
            batch = self.__next__()
        except Exception:
            if not self._over:
                self._stride, self._countdown = weight, 0
            raise
        now, report = perf_counter(), self._loader._report
        report.waiting_seconds += (now - started) * weight
        if self._padded:
            self._padded = report._count_padding(batch, weight)
        period = (now - self._measured_at) / weight
        self._stride = weight
        self._settle(now)
        # An odd stride does not fall into step with workers that take turns.
        self._stride = min(int(_MEASURE_EVERY_S / max(period, 1e-9)), 2 * weight, _MAX_STRIDE) | 1
        self._countdown = self._stride - 1
        return batch

    def _settle(self, now: float) -> None:
        """Add the batches and the time since the last measurement to the report."""
        report = self._loader._report
        report.batches += self._stride - self._countdown
        report.loop_seconds += now - self._measured_at
        self._measured_at = now

    def _begin(self) -> None:
        loader = self._loader
        if self._feed is None:
            self._feed = loader._seeded_feed(*loader._progress.upcoming)
        self._next = self._feed.next
        self._claim = loader._progress.claim()
        loader.errors = self._errors

    def _step(self, task: Task) -> Step:
        keys, _, num_real, number, _ = task
        if keys is None:  # workers that each read a stream cannot know their batch's number
            number = number if self._loader.seed is not None else self._delivered
        elif (rows := as_rows(keys)) is not None:
            keys = rows.copy()
        else:
            keys = key_list(keys)
        self._delivered += 1
        return Step(self._claim.epoch, number, keys, num_real)

    _delivered = 0

    def _take_notes(self, task: Task, result: Noted) -> tuple[Task, Any]:
        loader = self._loader
        task = result.task or task
        for topic, message, sign in result.concerns:
            if topic not in loader._warned and _is_confirmed(sign, loader._signs):
                loader._warned.add(topic)
                warn(message)
        if result.declined:
            loader._note_path(None, result.declined)
        if loader._is_stream:
            loader._note_stream(task, result.ended)
        if result.ended:
            raise StopIteration
        if result.skipped:
            self._record(result.skipped)
        return task, result.batch

    def _record(self, skipped: list[Skipped]) -> None:
        loader, errors = self._loader, self._errors
        errors += skipped
        loader._report.skipped += len(skipped)
        if len(errors) > loader.max_errors:
            raise RuntimeError(
                f"{len(errors)} samples have failed in this epoch, more than max_errors="
                f"{loader.max_errors}: {name_samples([error.index for error in errors])}. "
                "loader.errors has each one's exception."
            ) from errors[-1].error
        if "skipped" not in loader._warned:
            loader._warned.add("skipped")
            index, error = skipped[0]
            warn(
                f"Skipped {name_samples([index])}: {type(error).__name__}: "
                f"{str(error).partition(chr(10))[0]}. loader.errors lists the samples skipped."
            )

    def _finish(self) -> None:
        self._claim.cursor = None
        self._over = True
        self.close()

    def close(self) -> None:
        """Stop early, and let go of the workers."""
        if self._claim is not None and not self._closed:
            self._claim.held = False
            self._countdown += 1  # the batch that would have been measured never came
            self._settle(perf_counter() if self._over else self._measured_at)
        self._closed, self._countdown = True, 0
        if self._feed is not None:
            self._feed.close()
            self._feed = self._next = None  # type: ignore[assignment]

    def __del__(self, is_finalizing: Any = is_finalizing) -> None:
        if not is_finalizing():  # by then the executors have stopped their own workers
            self.close()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(
            "An iterator cannot be pickled. Save loader.state_dict() instead."
        )


def _is_confirmed(sign: Hashable, seen: set[Hashable]) -> bool:
    if sign is None or sign in seen:
        return True
    if len(seen) < 1024:
        seen.add(sign)
    return False
