"""A thread that does the last of the work on workers' answers, while the caller trains."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from batchline.executors.base import Job, Outcome
from batchline.executors.threads import Threads

_FOR_EVER_S = 1 << 22  # 48 days, which every platform's locks can wait


class Finisher:
    """Opens outcomes on a thread of its own, in the order given.

    Args:
        job: Its messages are outcomes.
        timeout: How many seconds the caller waits for one, or 0 for no limit.
    """

    def __init__(self, job: Job, timeout: float) -> None:
        self._thread, self._pid = Threads(job, 1, "finisher"), os.getpid()
        self._timeout = min(timeout or _FOR_EVER_S, _FOR_EVER_S)
        self._finished: dict[int, Outcome] = {}
        self.close: Callable[[], None] = self._thread.close

    def begin(self, outcome: Outcome) -> Outcome:
        """Start on `outcome`. The one that is returned waits for the job's answer to it."""
        ticket = self._thread.ticket()
        self._thread.submit(0, ticket, outcome)
        return partial(self._await, ticket)

    def _await(self, ticket: int) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError("An iterator's threads do not follow a fork. Start a new epoch.")
        while ticket not in self._finished:
            answers: list[Any] = self._thread.receive(self._timeout)
            if not answers:
                raise RuntimeError(
                    f"DataLoader timed out after {self._timeout:g} seconds, waiting for a batch to "
                    f"be pinned. The thread that does so is here:\n{self._thread.stack(0)}"
                )
            self._finished.update(answers)
        return self._finished.pop(ticket)()
