"""Turning what a method returns into what `default_collate` would make of it."""

import copy
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from batchline.torch.vectorize import containers, outside
from batchline.torch.vectorize.conversions import dense, from_lists
from batchline.torch.vectorize.program import INDEX, Code, Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    NUMBERS,
    TEXTS,
    Declined,
    Foreign,
    ObjectRows,
    RaggedRows,
    Record,
    Unread,
    Value,
    describe,
    is_namedtuple,
    type_of,
)

_SMALL_ARRAY_BYTES = 4096


class Collation:
    """Writes the expression for one batch, in which no two tensors share memory."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._taken: set[str] = program.once(Collation, lambda: {INDEX.name})

    def of(self, value: Value, *, in_sequence: bool = False) -> Code:
        program, kind = self._program, type_of(value)
        if (
            isinstance(value, ObjectRows)
            and (program.closed or program.ragged)
            and _is_bulky(value)
        ):
            return Code(program.whole("{}({})", default_collate, value).name)
        if isinstance(value, RaggedRows) and kind is list:
            return program.code("[{}(e.copy()) for e in {}.even().T]", torch.from_numpy, value)
        if isinstance(value, RaggedRows):
            return program.code("{}({}.even())", torch.from_numpy, value)
        if kind in ARRAYS | NUMBERS or isinstance(value, Foreign):
            rows = dense(program, value)
            owner = rows.owner or rows.name
            template = "{}({}.copy())" if owner in self._taken else "{}({})"
            self._taken.add(owner)
            return program.code(template, torch.from_numpy, rows)
        if kind in TEXTS and not isinstance(value, Unread):
            is_list = isinstance(value, ObjectRows)
            texts = program.code("{}" if is_list else "[{}] * len(v0)", value)
            return program.code("tuple({})" if in_sequence else "list({})", texts)
        if isinstance(value, Record):  # torch makes a copy of the first, with all its attributes
            return program.code("{}({}, {})", _refilled, Code(value.first), self.of(value.fields))
        if kind is dict:
            fields = containers.as_dict(program, value).items()
            pairs = [program.code("{}: {}", key, self.of(part)) for key, part in fields]
            return Code(f"{{{', '.join(pairs)}}}")
        if kind is list and isinstance(value, ObjectRows) and _are_many_numbers(value.example):
            rows = from_lists(program, value)
            return program.code("[{}(e.copy()) for e in {}.T]", torch.from_numpy, rows)
        if outside.is_sequence(value):
            parts = [self.of(part, in_sequence=True) for part in containers.iterate(program, value)]
            joined = Code(", ".join(parts))
            return (
                program.code("{}({})", kind, joined) if is_namedtuple(kind) else Code(f"[{joined}]")
            )
        raise Declined(f"it returns {describe(value)}")


def _refilled(record: Any, fields: dict[str, Any]) -> Any:
    record = copy.copy(record)
    record.data = fields
    return record


def _is_bulky(rows: ObjectRows) -> bool:
    """Whether these are objects that `default_collate` itself is quickest at."""
    kind = type(rows.example)
    if kind is np.ndarray:
        return bool(rows.example.nbytes > _SMALL_ARRAY_BYTES)
    return kind not in NUMBERS | TEXTS and kind not in (list, tuple, dict)


def _are_many_numbers(example: list[Any]) -> bool:
    return len(example) > 8 and len(kinds := set(map(type, example))) == 1 and kinds <= NUMBERS
