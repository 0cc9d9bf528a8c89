"""Making errors say where they came from, and checking options."""

import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any


def annotate(error: BaseException, text: str) -> None:
    """Add `text` to an error: to its message if that is plain text, else as a note."""
    if type(error).__str__ is BaseException.__str__ and (
        not error.args or (len(error.args) == 1 and isinstance(error.args[0], str))
    ):
        error.args = ("\n".join([*error.args, text]),)
    else:
        error.add_note(text)


def name_samples(keys: Sequence[Any] | Any, limit: int = 8) -> str:
    """Samples as an error names them: 'sample 3', or 'samples 3, 1, 4 and 29 more'."""
    keys = keys.tolist() if hasattr(keys, "tolist") else list(keys)
    shown = ", ".join(str(key) if hasattr(key, "__index__") else repr(key) for key in keys[:limit])
    more = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return f"sample{'' if len(keys) == 1 else 's'} {shown}{more}"


def whole_number(name: str, value: Any, *, minimum: int = 1) -> int:
    """An option's `value` as an int, or an error that names the option."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return operator.index(value)


def warn(message: str) -> None:
    """Issue a UserWarning at the nearest line of the user's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "batchline":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
