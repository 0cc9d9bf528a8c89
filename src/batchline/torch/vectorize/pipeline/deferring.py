"""Choosing the operations of `__getitem__` that can wait until every sample has been read.

Such an operation is pure, and no operation that runs for each sample needs its result. It reads
only what `keeping` has kept for it, and objects that are checked to be the same for each sample.
"""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from batchline.torch.vectorize import syntax
from batchline.torch.vectorize.conversions import objects
from batchline.torch.vectorize.delivery import memory_of
from batchline.torch.vectorize.pipeline.keeping import IMMUTABLE, keeper_for
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.trace import Op, Variables, is_as_expected, same
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    INT64,
    NUMBERS,
    Fixed,
    Value,
    Varying,
    dtype_of,
    example_of,
    parts_in,
)


@dataclass
class Deferred:
    """One operation, and what each sample does in its place.

    Attributes:
        later: The operation, reading what has been kept.
        conditions: That its arguments are like those analysed.
        kept: The expression that gives each variable that is kept.
        fixed: The other variables of the trace that it reads.
    """

    later: Op
    conditions: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)
    fixed: Variables = field(default_factory=dict)


class Deferral:
    """Writes the deferred operations into `program`, which reads the kept variables in order.

    Args:
        guesses: The lookahead with which the trace was written.
        examples: The variables of a few samples that have been read.

    Attributes:
        deferred: By operation, in order.
        result: What a sample is. The variable `loose` is kept for it, if no operation makes it.
    """

    def __init__(self, guesses: Lookahead, examples: list[Variables], program: Program) -> None:
        self._trace, self._guesses = guesses.trace, guesses
        self._examples, self._program = examples, program
        start, real = program.mark(), set[Op]()
        while True:
            self._lookahead = Lookahead(self._trace, program, {})
            self.deferred: dict[Op, Deferred] = {}
            self._made: set[str] = set()
            self._live: list[Value] = []
            for op in self._trace.ops:
                if op.condition is None and op not in real:
                    self._defer(op)
            if not (needed := self._needed_at_once()):
                break
            real |= needed
            program.rewind(start)
        name = self._trace.result
        self.loose = None if name in self._made else name
        self.result = (
            self._given(self._example(name)) if self.loose else self._lookahead.value(name)
        )

    def _needed_at_once(self) -> set[Op]:
        needed, names = set(), set[str]()
        for op in reversed(self._trace.ops):
            if op in self.deferred and names.intersection(op.targets):
                needed.add(op)
            if op not in self.deferred or op in needed:
                names.update(op.reads)
        return needed

    def _example(self, name: str, of: int = 0) -> Any:
        return self._trace.objects[name] if name[0] == "k" else self._examples[of][name]

    def _given(self, example: Any, offset: int = 0) -> Value:
        place = sum(len(each.kept) for each in self.deferred.values()) + offset
        return objects(self._program, example, f"given[{place}]")

    def _is_fixed(self, name: str) -> bool:
        if not self._guesses.is_fixed(name) or type(self._example(name)) in ARRAYS:
            return False
        expected = example_of(self._guesses.value(name))
        return all(same(self._example(name, of), expected) for of in range(len(self._examples)))

    def _defer(self, op: Op) -> None:
        program, values = self._program, self._lookahead.values
        mark, notes, live = program.mark(), len(program.notes), len(self._live)
        plan, renamed = Deferred(op), dict[str, str]()
        follows = [name for name in op.reads if name in self._made]
        if not (follows or op.is_display or op.expression.endswith(")")):
            return

        def accept(made: dict[str, Value]) -> bool:
            new = program.notes[notes:]
            arguments = [values[name] for name in plan.kept]
            is_sound = not any(note.timeless for note in new) and not _has_view(made, arguments)
            return bool(follows or new) and is_sound and not _may_not_fit(made, arguments)

        reached = [*parts_in([values[name] for name in follows])]
        if (op.is_display or not any(part is x for part in reached for x in self._live)) and all(
            self._pass(name, plan, renamed) for name in op.reads if name not in follows
        ):
            plan.later = op.reading(renamed)
            if self._lookahead.attempt(plan.later, None if op.is_display else accept):
                self.deferred[op] = plan
                self._made.update(op.targets)
                return
        program.rewind(mark)
        del self._live[live:]

    def _pass(self, name: str, plan: Deferred, renamed: dict[str, str]) -> bool:
        """Arranges for the operation to get a variable that each sample has computed."""
        op, hold, example = plan.later, self._trace.hold, self._example(name)
        if self._is_fixed(name):
            value = self._guesses.value(name)
            if name[0] == "t":
                self._lookahead.values[name], plan.fixed[name] = value, example
                plan.conditions.append(is_as_expected(name, hold(example)))
            # Code in an excerpt would read the object's attributes late.
            is_argument = name != op.reads[0] and syntax.is_excerpt(
                self._trace.objects.get(op.reads[0])
            )
            return not (
                is_argument and isinstance(value, Fixed) and type(example) is not ModuleType
            )
        renamed[name] = kept = self._trace.variable()
        value = self._lookahead.values[kept] = self._given(example, len(plan.kept))
        if op.is_display and type(example) not in IMMUTABLE:  # the batch gets it as it is by then
            plan.kept[kept] = name
            self._live.append(value)
            return True
        keeper = keeper_for([self._example(name, of) for of in range(len(self._examples))])
        if keeper is None:
            return False
        plan.kept[kept] = keeper.copy.format(name)
        plan.conditions.append(f"type({name}) is {hold(type(example))}")
        if keeper.is_like:
            plan.conditions.append(f"{hold(keeper.is_like)}({name})")
        return True


def _has_view(made: dict[str, Value], arguments: list[Value]) -> bool:
    """Whether a result shares memory with an argument, which could still be edited through it."""
    ours, theirs = (
        [
            memory_of(x.example)
            for x in parts_in(values)
            if isinstance(x, Varying) and type(x.example) in ARRAYS
        ]
        for values in (made, arguments)
    )
    return any(np.may_share_memory(result, argument) for result in ours for argument in theirs)


def _may_not_fit(made: dict[str, Value], arguments: list[Value]) -> bool:
    """Whether single numbers become integers in a way that fails for some, as for NaN or 300."""
    given = [x.example[0] if type(x.example) is list else x.example for x in arguments]
    kinds = {dtype_of(x).kind for x in given if type(x) in NUMBERS}
    results = (x.example for x in parts_in(made) if isinstance(x, Varying))
    dtypes = [dtype_of(x) for x in results if type(x) in ARRAYS | NUMBERS] if kinds else []
    return any(x.kind in "iu" and (x != INT64 or "f" in kinds) for x in dtypes)
