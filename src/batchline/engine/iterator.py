"""One pass over a loader: delivering batches, and keeping count of them."""

from collections.abc import Hashable
from sys import is_finalizing
from typing import TYPE_CHECKING, Any, NoReturn, Self

from batchline.engine.feeds import Feed
from batchline.engine.fetch import Noted, Skipped
from batchline.engine.meter import Meter
from batchline.engine.plans import Step, Task, as_rows, key_list
from batchline.engine.progress import Claim
from batchline.errors import name_samples, warn

if TYPE_CHECKING:
    from batchline.engine.loader import Loader


class LoaderIterator:
    """An epoch's batches. It stays usable after one of them has raised.

    Without a `feed` it opens one at its first `next`, when it knows which epoch it has claimed.
    """

    def __init__(self, loader: "Loader", feed: Feed | None, setup_seconds: float = 0.0) -> None:
        self._loader = loader
        self.restart(feed, setup_seconds)

    def restart(self, feed: Feed | None, setup_seconds: float) -> None:
        """Become a new iterator, which took `setup_seconds` to prepare."""
        self._feed, self._return_step = feed, self._loader._options.return_step
        self._claim: Claim = None  # type: ignore[assignment]
        self._errors: list[Skipped] = []
        self._over = self._closed = False
        self._meter = Meter(self._loader._report, setup_seconds)
        self._unmeasured = 0  # how many more batches may pass before the meter wants to see one
        self._delivered = 0

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._unmeasured or self._claim.revoked:
            return self._measured_next()
        try:
            task, batch = self._next()
            if type(batch) is Noted:
                task, batch = self._take_notes(task, batch)
        except StopIteration:
            self._finish()
            raise
        self._unmeasured -= 1
        self._claim.cursor = task[4]
        return (batch, self._step(task)) if self._return_step else batch

    def _measured_next(self) -> Any:
        if self._over:
            raise StopIteration
        if self._closed:
            raise RuntimeError(
                "This iterator is closed: its loader was closed, or a newer iterator has taken "
                "over the persistent workers. Start a new epoch."
            )
        self._meter.start()
        if self._claim is None:
            self._begin()
        if self._claim.revoked:
            raise RuntimeError(
                "A state was loaded after this iterator had started. Iterate over the loader again."
            )
        self._unmeasured = -1  # lets this one batch take the quick way
        try:
            batch = self.__next__()
        finally:
            self._unmeasured = 0
        self._unmeasured = self._meter.record(batch)
        return batch

    def _begin(self) -> None:
        loader = self._loader
        if self._feed is None:
            self._feed = loader._seeded_feed()
        self._next = self._feed.next
        self._claim = loader._progress.claim()
        loader._errors = self._errors

    def _step(self, task: Task) -> Step:
        keys, _, num_real, number, _ = task
        if keys is None:  # workers that each read a stream cannot know their batch's number
            number = number if self._loader._options.seed is not None else self._delivered
        elif (rows := as_rows(keys)) is not None:
            keys = rows.copy()
        else:
            keys = key_list(keys)
        self._delivered += 1
        return Step(self._claim.epoch, number, keys, num_real)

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
        if len(errors) > loader._options.max_errors:
            raise RuntimeError(
                f"{len(errors)} samples have failed in this epoch, more than max_errors="
                f"{loader._options.max_errors}: {name_samples([error.index for error in errors])}. "
                "loader.errors has each one's exception."
            ) from errors[-1].error
        if "skipped" not in loader._warned:
            loader._warned.add("skipped")
            index, error = skipped[0]
            warn(
                f"Skipped {name_samples([index])}: {type(error).__name__}: "
                f"{str(error).partition(chr(10))[0]}. loader.errors lists the samples skipped. "
                "A batch that loses all its samples repeats another row, with Step.num_real == 0."
            )

    def _finish(self) -> None:
        self._claim.cursor = None
        self._over = True
        self.close()

    def close(self) -> None:
        """Stop early, and let go of the workers."""
        if self._claim is not None and not self._closed:
            self._claim.held = False
            self._meter.stop(max(self._unmeasured, 0), self._over)
        self._closed, self._unmeasured = True, 0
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
