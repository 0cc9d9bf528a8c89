"""`on_error="skip"`: making a batch of whichever rows can be loaded."""

import traceback
from collections.abc import Sequence
from typing import Any

from batchline.blocks import StorageError
from batchline.diagnostics.mismatch import has_none
from batchline.engine.fetch import Fetcher
from batchline.engine.result import Result, result_of
from batchline.errors import Skipped, name_samples
from batchline.steps import Keys, Task, key_list

Failures = dict[int, Exception]


class SkippingFetcher(Fetcher):
    def _load(self, task: Task) -> Any:
        return _load_skipping(self, task, self.epoch.spares)


def _load_skipping(fetcher: Fetcher, task: Task, spares: Sequence[Any]) -> Any:
    """The batch of a task's good rows. If it has none, a filler made of the first good spare."""
    given, positions, num_real = task.keys, task.positions, task.num_real
    result, failed = _load_survivors(fetcher, given, positions)
    if not failed:
        return result
    keys = key_list(given)
    kept = [row for row in range(len(keys)) if row not in failed]
    if kept:
        result, kept_keys = result_of(result), [keys[row] for row in kept]
    else:
        result, kept_keys = _filler(fetcher, spares, positions[0], failed[0])
    # A filler row is another rank's real row, and that rank reports it.
    result.skipped = [
        Skipped(keys[row], _kept(failed[row])) for row in sorted(failed) if row < num_real
    ]
    kept_positions = [positions[row] for row in kept or [0]]
    num_real -= len(result.skipped)
    result.task = task._replace(keys=kept_keys, positions=kept_positions, num_real=num_real)
    return result


def _filler(
    fetcher: Fetcher, spares: Sequence[Any], position: int, cause: Exception
) -> tuple[Result, list[Any]]:
    for key in spares:
        result, failed = _load_survivors(fetcher, [key], [position])
        if not failed:
            return result_of(result), [key]
    raise RuntimeError(
        f"Every sample of a batch failed, and so did the epoch's first {len(spares)}, which were "
        "tried in their place. This is more than on_error='skip' can hide: fix the error above."
    ) from cause


def _load_survivors(fetcher: Fetcher, keys: Keys, positions: Sequence[int]) -> tuple[Any, Failures]:
    if fetcher.reads_singly:
        return _read_each(fetcher, key_list(keys), positions)
    try:
        return fetcher.load(keys, positions), {}
    except StorageError:
        raise
    except Exception:
        keys = key_list(keys)
    failed: Failures = {}
    for row, key in enumerate(keys):
        try:
            fetcher.load([key], [positions[row]])
        except StorageError:
            raise
        except Exception as error:
            failed[row] = error
    kept = [row for row in range(len(keys)) if row not in failed]
    if failed and not kept:
        return None, failed
    return fetcher.load([keys[row] for row in kept], [positions[row] for row in kept]), failed


def _read_each(fetcher: Fetcher, keys: list[Any], positions: Sequence[int]) -> tuple[Any, Failures]:
    failed: Failures = {}
    with fetcher.context(positions) as context:
        read = fetcher.read(keys, context, failed)
        samples = dict(
            zip((row for row in range(len(keys)) if row not in failed), read, strict=True)
        )

        def collate() -> Any:
            if failed and not samples:
                return None
            return fetcher.collate([*samples.values()], [keys[row] for row in samples], context)

        try:
            return collate(), failed
        except Exception:
            empty = [row for row, sample in samples.items() if has_none(sample)]
            if not (empty and fetcher.collates_itself):
                raise
        for row in empty:
            del samples[row]
            failed[row] = TypeError(f"{name_samples([keys[row]])} is None, or has a None in it")
        return collate(), failed


def _kept(error: Exception) -> Exception:
    """`error` with its traceback as text, so that keeping it keeps no samples alive."""
    if error.__traceback__:
        error.add_note("Raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return error.with_traceback(None)
