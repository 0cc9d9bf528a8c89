"""Naming the lines of the user's code that a program leaves as they are."""

import linecache

from batchline.diagnostics.outline import Line
from batchline.introspection import is_library_file
from batchline.torch.vectorize.pipeline.trace import Op


def opaque_lines(reasons: dict[Op, str]) -> tuple[Line, ...]:
    """One for each line, with the first reason that it has."""
    lines: dict[tuple[str, int], Line] = {}
    for op, reason in reasons.items():
        place = op.caller or op.place
        if place not in lines or not lines[place].reason:
            lines[place] = Line(*place, linecache.getline(*place).strip(), reason)
    own = [line for line in lines.values() if not is_library_file(line.filename)]
    return tuple(own or lines.values())
