"""What is said about each loader when the process ends."""

import os
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any

from batchline.diagnostics.report import Report
from batchline.engine.loader import reporter_of
from batchline.introspection import is_library_file
from batchline.torch.loader import DataLoader


@dataclass
class Entry:
    """The loaders that one line of a program starts over one kind of data. Often there is one.

    Attributes:
        report: Gives that of the latest, if it is wanted.
        compared: How many batches have been found to be torch's.
        unchecked: Why an epoch could not be compared.
    """

    title: str
    loaders: int = 0
    report: Callable[[], Report] | None = None
    compared: int = 0
    unchecked: str = ""
    has_differed: bool = False

    def __str__(self) -> str:
        lines = [f"batchline: {self.title}" + f" (the last of {self.loaders})" * (self.loaders > 1)]
        if self.compared or self.has_differed:
            verdict = "before one differed" if self.has_differed else "identical to torch's"
            lines.append(f"checked  {self.compared:,} batches, {verdict}")
        if self.unchecked:
            lines.append(f"not checked, since {self.unchecked}")
        return "\n".join([*lines, *([str(self.report())] if self.report else [])])


_by_process: dict[int, dict[str, Entry]] = {}
_by_loader: dict[tuple[int, int], Entry] = {}


def entry_for(loader: DataLoader[Any], with_report: bool) -> Entry:
    process = os.getpid()
    if process not in _by_process:
        _by_process[process] = {}
        # Unlike atexit, this also runs in a process that multiprocessing has forked.
        Finalize(None, _print, [_by_process[process]], exitpriority=0)
    if (key := (process, id(loader))) not in _by_loader:
        title = f"the loader of {_describe(loader.dataset)}, first read at {_users_line()}"
        _by_loader[key] = _by_process[process].setdefault(title, Entry(title))
        _by_loader[key].loaders += 1
        weakref.finalize(loader, _by_loader.pop, key)
    entry = _by_loader[key]
    entry.report = reporter_of(loader) if with_report else None
    return entry


def _describe(dataset: Any) -> str:
    name = type(dataset).__name__
    is_indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__next__")
    try:
        return f"{name} ({len(dataset):,} samples)" if is_indexed else name
    except (NotImplementedError, TypeError):
        return name


def _users_line() -> str:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    own = (each for each in lines if not is_library_file(each[0]) and each[0][0] != "<")
    return "{}, line {}".format(*next(own, lines[-1]))


def _print(entries: dict[str, Entry]) -> None:
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK"))
    text = "".join(f"\n{entry}\n" for entry in entries.values())
    sys.stderr.write(text.replace("\nbatchline:", f"\nbatchline, rank {rank}:") if rank else text)
    sys.stderr.flush()
