"""Writing the steps that turn values into the real objects that they stand for."""

from typing import Any

import numpy as np
import torch

from batchline.torch.vectorize.indexing import listed
from batchline.torch.vectorize.loops import resolved
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    PYTHON_NUMBERS,
    ArrayRows,
    Declined,
    Each,
    Fixed,
    Foreign,
    ObjectRows,
    OneRow,
    RaggedRows,
    Value,
    Whole,
    describe,
    is_constant,
    is_namedtuple,
    type_of,
)


class Delivery:
    """What is one object in the real code is one object here, however often it is asked for."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._made: dict[tuple[int, bool], tuple[Value, Code]] = {}
        self._arrays: list[Any] = []

    def has(self, value: Value) -> bool:
        return (id(value), False) in self._made or (id(value), True) in self._made

    def of(self, value: Value) -> Code:
        """Something that the batch has one of."""
        value = resolved(value)
        if (id(value), False) not in self._made:
            self._made[id(value), False] = value, self._one(value)
        return self._made[id(value), False][1]

    def of_each(self, value: Value) -> Code:
        """A list of what `value` is for each sample."""
        if (id(value), True) not in self._made:
            self._made[id(value), True] = value, self._many(value)
        return self._made[id(value), True][1]

    def _new(self, template: str, *parts: Any) -> Code:
        return Code(self._program.whole(template, *parts).name)

    def _one(self, value: Value) -> Code:
        program, kind = self._program, type(value)
        if isinstance(value, Whole):
            return program.code("{}", value)
        if isinstance(value, Each) and value.kind:
            items = self.of_each(value.item)
            if value.order:
                items = program.code("[{}[e] for e in {}.tolist()]", items, Code(value.order))
            return self._new("{}({})", value.kind, items)
        if kind is dict:
            pairs = (program.code("{}: {}", key, self.of(part)) for key, part in value.items())
            return self._new("{{{}}}", Code(", ".join(pairs)))
        if kind in (list, tuple) or is_namedtuple(kind):
            parts = Code(", ".join(map(self.of, value)))
            return self._new("{}({})" if is_namedtuple(kind) else "{}([{}])", kind, parts)
        return program.code("{}", _as_it_is(value))

    def _many(self, value: Value) -> Code:
        program, kind = self._program, type(value)
        if isinstance(value, ObjectRows):
            return Code(value.name)
        if isinstance(value, Foreign) and type_of(value) in ARRAYS:
            return self._numbers(value.rows(program))
        if isinstance(value, OneRow):
            return self._new("[e[None] for e in {}]", self._numbers(value.row))
        if isinstance(value, ArrayRows | RaggedRows):
            return self._numbers(value)
        if kind in (dict, list, tuple) or is_namedtuple(kind):
            columns = [*map(self.of_each, value.values() if kind is dict else value)]
            rows = Code(f"zip({', '.join(columns)})" if columns else "[()] * len(v0)")
            if kind is dict:
                return self._new("[dict(zip({}, e)) for e in {}]", tuple(value), rows)
            return self._new("[*map({}, {})]", getattr(kind, "_make", kind), rows)
        return program.code("[{}] * len(v0)", _as_it_is(value))

    def _numbers(self, rows: ArrayRows | RaggedRows) -> Code:
        kind = type_of(rows)
        if isinstance(rows, ArrayRows) and kind not in ARRAYS:
            if rows.is_index:
                raise Declined("the index is passed on, whose type depends on the sampler")
            return self._new("{}.tolist()" if kind in PYTHON_NUMBERS else "[*{}]", rows)
        if isinstance(rows, RaggedRows) and kind is list:
            return self._new("[*map(list, {})]", listed(self._program, rows))
        self._require_own_memory(rows.example)
        if isinstance(rows, RaggedRows):
            arrays = self._program.code("{}.arrays()", rows)
        else:
            arrays = self._program.code("map({}, {})", np.array, rows)
        if kind is torch.Tensor:
            return self._new("[*map({}, {})]", torch.from_numpy, arrays)
        return self._new("[*{}]", arrays)

    def _require_own_memory(self, example: Any) -> None:
        """Edits to a view would show in its base, and edits to our copy would not."""
        ours = memory_of(example)
        others = [store for store in self._program.stores if type(store) in ARRAYS] + self._arrays
        is_plain = type(example) is not np.memmap and ours.flags.c_contiguous
        if not is_plain or any(np.may_share_memory(ours, memory_of(other)) for other in others):
            raise Declined("a view of other data is passed on")
        self._arrays.append(example)


def memory_of(array: Any) -> Any:
    return np.from_dlpack(array) if type(array) is torch.Tensor else array


def _as_it_is(value: Value) -> Any:
    if is_constant(value):
        return value
    if isinstance(value, Fixed) and type_of(value) not in ARRAYS:  # the method may have made those
        return value.example
    raise Declined(f"it passes on {describe(value)}")
