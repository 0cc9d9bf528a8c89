"""Sending the job to a worker that was not forked."""

import io
import os
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from batchline.executors.base import Job


class Shipment:
    """Pickles a job while its worker is being started, and stands in for it as None.

    Locks, queues and shared values can be pickled only then. The bytes are sent afterwards, as
    multiprocessing would wait for ever to hand them to a child that has died.

    Attributes:
        by_value: Whether cloudpickle was needed, as it is for lambdas and in notebooks.
    """

    def __init__(self, job: Job) -> None:
        self._job, self.pickled, self.by_value = job, b"", False

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = self._dumps()
        return type(None), ()

    def _dumps(self) -> bytes:
        if os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or ""):
            try:
                return bytes(ForkingPickler.dumps(self._job, 5))
            except Exception:
                pass  # cloudpickle may manage, and its error is the one to show
        self.by_value = True
        sharing = ForkingPickler(io.BytesIO()).dispatch_table
        try:
            return _cloudpickled(self._job, dict(sharing))
        except RuntimeError:  # torch moves tensors to /dev/shm, which may have no room
            copying = {
                kind: fn for kind, fn in sharing.items() if not kind.__module__.startswith("torch")
            }
            return _cloudpickled(self._job, copying)
        except Exception as error:
            error.add_note(
                "Workers that are not forked get the dataset and the loader's functions by "
                "pickling. Open files and connections in worker_init_fn, not in __init__."
            )
            raise


def _cloudpickled(job: Job, reducers: dict[type, Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = {**reducers, **cloudpickle.Pickler.dispatch_table}  # noqa: RUF012

    file = io.BytesIO()
    Pickler(file, 5).dump(job)
    return file.getvalue()
