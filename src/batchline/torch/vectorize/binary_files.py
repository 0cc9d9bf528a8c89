"""`open(path, "rb")` for each sample, where the file is then given to one library's summary."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ArrayRows,
    Call,
    Declined,
    Foreign,
    ObjectRows,
    is_constant,
)

Contents = TypeVar("Contents", bound=Foreign)
_UNSUPPORTED = "a file is opened for something other than one call of a library's reader"


@dataclass(frozen=True, eq=False)
class BinaryFile(Foreign):
    """It adds no step: what reads it opens the paths."""

    paths: ObjectRows
    _contents: list[Foreign] = field(default_factory=list)

    def read_by(self, read: Callable[[ObjectRows], Contents]) -> Contents:
        if self._contents:
            raise Declined(_UNSUPPORTED)
        self._contents.append(contents := read(self.paths))
        return contents

    def close(self, program: Program) -> None:
        if not self._contents:
            raise Declined(_UNSUPPORTED)
        self._contents[0].close(program)

    def apply(self, program: Program, call: Call) -> None:
        raise Declined(_UNSUPPORTED)

    def rows(self, program: Any) -> ArrayRows:
        raise Declined(_UNSUPPORTED)


def opens(call: Call) -> BinaryFile:
    paths, *rest = *call.args, *call.options.values()
    if not (isinstance(paths, ObjectRows) and is_constant(rest) and rest == ["rb"]):
        raise Declined("it calls open, which is not known to be pure")
    return BinaryFile(object(), paths)
