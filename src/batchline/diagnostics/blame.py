"""Making an error in the user's code name the samples that it came from."""

from collections.abc import Callable
from typing import Any

from batchline.errors import annotate, name_samples
from batchline.sources.wrapped import Declined


def blaming(stage: str, keys: Any, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose error is `blamed`."""
    try:
        return function(*args)
    except Declined:
        raise
    except Exception as error:
        raise blamed(error, stage, keys)  # noqa: B904


def blamed(error: Exception, stage: str, keys: Any, reason: str = "") -> Exception:
    """`error`, naming the samples that it came from."""
    samples = "a batch of the stream" if keys is None else name_samples(keys)
    if isinstance(error, StopIteration):  # raised as it is, it would end the epoch without a word
        replacement = RuntimeError(
            f"{stage} raised StopIteration for {samples}. Catch it where next() is called."
        )
        replacement.__cause__ = error
        return replacement
    annotate(error, f"In {stage}: {reason}" if reason else f"In {stage}, for {samples}.")
    return error
