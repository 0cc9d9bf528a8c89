"""Running a dataset's trace for each sample, less what is read ahead and what is deferred."""

from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchline.kernels import Indices
from batchline.torch.vectorize.checks import identical
from batchline.torch.vectorize.pipeline.deferring import Deferral, Deferred
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.reading import ReadAhead
from batchline.torch.vectorize.pipeline.singly import for_one
from batchline.torch.vectorize.pipeline.trace import (
    ARGUMENT,
    Exit,
    Op,
    Variables,
    leave_unless,
)
from batchline.torch.vectorize.program import Note
from batchline.torch.vectorize.unfinished import finished
from batchline.torch.vectorize.values import Declined

Read = Callable[[Callable[[Any], Any]], list[Any]]
"""Calls a function with each key of the batch, as the loader would call `__getitem__`."""


@dataclass
class Harvest:
    """What reading a batch has yielded.

    Attributes:
        rows: The kept variables of each sample, if the program can go on from there.
        samples: Gives the real samples. It runs no operation that has run already.
        agrees: Whether each shortcut gave what the real operation then gave.
    """

    rows: list[Any] | None
    samples: Callable[[], list[Any]]
    agrees: bool = True


class Split:
    """A trace as one function that each sample calls.

    Attributes:
        notes: What that does more quickly than the real code, apart from what it defers.
        programs: Those that it runs for single samples, whose guards must hold.
    """

    def __init__(
        self, dataset: Any, guesses: Lookahead, example: Variables, deferral: Deferral | None
    ) -> None:
        trace, ahead = guesses.trace, ReadAhead(guesses)
        self._dataset, self._trace, self._ahead = dataset, trace, ahead
        self._deferred: dict[Op, Deferred] = deferral.deferred if deferral else {}
        loose = deferral.loose if deferral else trace.result
        self._kept = [name for plan in self._deferred.values() for name in plan.kept]
        self._kept += [loose] if loose else []
        self._fixed = {
            name: x for plan in self._deferred.values() for name, x in plan.fixed.items()
        }
        self._shortcuts, self.programs = dict(ahead.reads), []
        for op in trace.ops:
            if op.has_summary and not op.stand_in and op not in self._deferred:
                with suppress(Declined):
                    self._shortcuts[op], program = for_one(op, guesses, example)
                    self.programs.append(program)
        quicker = (op.stand_in for op in trace.ops if self._gains(op, example))
        self.notes = [Note(f"a quicker {each.name}") for each in quicker if each]
        self.notes += ahead.program.notes if ahead.reads else []
        self.notes += [Note(f"{x.text}, a text at a time") for p in self.programs for x in p.notes]
        lines = [
            (text, op.place) for at, op in enumerate(trace.ops) for text in self._lines(op, at)
        ]
        self._row = f"({''.join(f'{name}, ' for name in self._kept)})"
        self._step = trace.compile(
            f"ready, {ARGUMENT}", [*lines, (f"return {self._row}", trace.place)]
        )

    def _lines(self, op: Op, position: int) -> list[str]:
        if op.condition:
            return [leave_unless(op.condition, position)]
        if plan := self._deferred.get(op):
            check = (
                [leave_unless(" and ".join(plan.conditions), position)] if plan.conditions else []
            )
            return check + [f"{name} = {expression}" for name, expression in plan.kept.items()]
        if read := self._shortcuts.get(op):
            return [f"{op.left} = {read.answer} if {read.condition} else {op.expression}"]
        if op.stand_in and self._is_passed_on(op):
            return [f"{op.left} = {op.stand_in.expression}"]
        return [op.quick_text]

    def _is_passed_on(self, op: Op) -> bool:
        """Whether the only reader of its result is a stand-in that takes what is unfinished."""
        readers = [each for each in self._trace.ops if op.left in each.reads]
        if len(readers) != 1 or op.left == self._trace.result or readers[0] in self._deferred:
            return False
        return bool(readers[0].stand_in and readers[0].stand_in.takes_unfinished)

    def _gains(self, op: Op, example: Variables) -> bool:
        if not (stand_in := op.stand_in) or op in self._deferred:
            return False
        if stand_in.gives_unfinished and not stand_in.takes_unfinished:
            return self._is_passed_on(op)
        return not stand_in.needs or any(type(example.get(x)) is stand_in.needs for x in op.reads)

    def quickly(self, read: Read, rows: Indices | None) -> Harvest:
        step, ready = self._step, self._ahead(rows)
        done: list[Any] = []
        has_left = False

        def get(key: Any) -> Any:
            nonlocal has_left
            if has_left:
                return self._dataset[key]
            row = step(ready, key)
            if type(row) is not Exit:
                done.append(row)
                return row
            has_left = True
            done[:] = map(self._sample_of, done)
            return self._resume(
                {name: finished(x) for name, x in row.variables.items()}, row.position
            )

        found = read(get)
        if has_left:
            return Harvest(None, lambda: done + found[len(done) :])
        return Harvest(found, lambda: [*map(self._sample_of, found)])

    def _sample_of(self, row: tuple[Any, ...]) -> Any:
        variables = self._fixed | dict(zip(self._kept, row, strict=True))
        return self._resume(variables, len(self._trace.ops))

    def _resume(self, variables: Variables, position: int) -> Any:
        """Catches up on the deferred operations before `position`, and goes on as written."""
        trace = self._trace
        for op in trace.ops[:position]:
            if op in self._deferred:
                trace.execute(self._deferred[op].later, variables)
        trace.run(variables, position)
        return trace.evaluate(trace.result, variables)

    def carefully(self, read: Read, rows: Indices | None) -> Harvest:
        """Makes the real samples, and keeps on the way what `quickly` would have kept."""
        trace, ready = self._trace, self._ahead(rows)
        harvest = Harvest([], lambda: samples)

        def get(key: Any) -> Any:
            variables = {ARGUMENT: key, "ready": ready}
            if not trace.run(variables, before=partial(self._keep, harvest, variables)):
                harvest.rows = None
            if harvest.rows is not None:
                harvest.rows.append(trace.evaluate(self._row, variables))
            return trace.evaluate(trace.result, variables)

        samples = read(get)
        return harvest

    def _keep(self, harvest: Harvest, variables: Variables, position: int) -> None:
        ops, evaluate = self._trace.ops, partial(self._trace.evaluate, variables=variables)
        read = self._shortcuts.get(ops[position - 1]) if position else None
        if read and read.is_comparable and evaluate(read.condition):
            both = evaluate(read.answer), evaluate(ops[position - 1].left)
            harvest.agrees &= identical(*(x.data if isinstance(x, UserDict) else x for x in both))
        if position < len(ops) and (plan := self._deferred.get(ops[position])):
            if harvest.rows is not None and all(map(evaluate, plan.conditions)):
                variables.update({name: evaluate(copy) for name, copy in plan.kept.items()})
            else:
                harvest.rows = None
