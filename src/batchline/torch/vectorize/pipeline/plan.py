"""Choosing how a pipeline's batches are made: the more the program can do, the better."""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch.utils.data import default_collate

from batchline.diagnostics.outline import Outline
from batchline.sources.wrapped import fetches_batches
from batchline.torch.vectorize import outside
from batchline.torch.vectorize.analysis import Analysis, explained
from batchline.torch.vectorize.checks import Checks
from batchline.torch.vectorize.conversions import objects
from batchline.torch.vectorize.pipeline.assignments import attributes_set
from batchline.torch.vectorize.pipeline.deferring import Deferral
from batchline.torch.vectorize.pipeline.ending import Ending
from batchline.torch.vectorize.pipeline.flatten import Flattener
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.outlining import opaque_lines
from batchline.torch.vectorize.pipeline.split import Split
from batchline.torch.vectorize.pipeline.trace import ARGUMENT, Trace, Variables, place_of
from batchline.torch.vectorize.program import INDEX, Note, Program, Run
from batchline.torch.vectorize.values import Declined, Each, Fixed, Value, Varying, parts_in

_LARGE_SAMPLE_BYTES = 16 << 10  # from which a batch is worth making beside the training loop


class Caution(IntEnum):
    """How little a plan takes for granted. It is raised when many batches prove irregular."""

    NONE = 0
    LENGTHS_VARY = 1
    SAMPLES_VARY = 2


def _always() -> bool:
    return True


@dataclass
class Plan:
    """One way to make batches. With neither a `split` nor a `run`, it is the slow way.

    Attributes:
        is_pure: The program reads the samples itself. Otherwise it is given what was read.
        holds: Whether its guards still do. Before a batch, a pure one leaves that to `run`.
        still_deferrable: Whether what the deferred operations rely on is as it was.
        draws_in_reading: `run` takes the random numbers that reading the samples would.
        is_costly: It has no effects but draws, and is best checked on a few samples beforehand.
        is_light: Nothing but the program's own quick steps is run, so that workers would not help.
        irregular: How many of its batches have been finished the slow way.
    """

    outline: Outline
    is_pure: bool = False
    split: Split | None = None
    run: Run | None = None
    ending: Ending | None = None
    holds: Callable[[], bool] = _always
    still_deferrable: Callable[[], bool] = _always
    is_light: bool = False
    draws: bool = False
    draws_in_reading: bool = False
    is_costly: bool = False
    checks: Checks = field(default_factory=Checks)
    irregular: int = 0


class Planner:
    """Plans for one dataset and `collate_fn`, as they are now. It runs none of their code.

    Attributes:
        pure: The plan in which the program does all the reading, if there is one. Otherwise, one
            has to be made `from_examples`.
        obstacle_stands: Whether what stood in the way of a pure plan is still as it was.
    """

    def __init__(self, dataset: Any, collate_fn: Any, caution: Caution) -> None:
        self._dataset, self._collate_fn, self._caution = dataset, collate_fn, caution
        self._guards = Program()
        self._guesses: Lookahead | None = None
        self.reason: str | None = None
        self.pure: Plan | None = None
        program = self._program()
        try:
            self.pure = self._pure_plan(program, self._sample(program))
        except Exception as error:
            self.reason = explained(error, dataset)
        self.obstacle_stands = program.checker()

    def _program(self, *, closed: bool = False) -> Program:
        is_ragged, is_uneven = self._collate_fn is not None, self._caution >= Caution.LENGTHS_VARY
        return Program(ragged=is_ragged, uneven=is_uneven, closed=closed)

    def _sample(self, program: Program) -> Value:
        if self._caution is Caution.SAMPLES_VARY:
            raise Declined("too many batches are irregular")
        outside.guard_modes(program)
        analysis = Analysis(program)
        if not fetches_batches(self._dataset):
            return analysis.call(Fixed(operator.getitem), Fixed(self._dataset), INDEX)
        samples = analysis.call(
            outside.attribute(program, self._dataset, "__getitems__"), Each(INDEX)
        )
        if not (isinstance(samples, Each) and samples.kind is list and samples.order is None):
            raise Declined("__getitems__ does not return a list of the samples")
        return samples.item

    def _end(self, program: Program, sample: Value) -> tuple[Ending, Run]:
        ending = Ending(self._collate_fn or default_collate, Each(sample), program)
        if ending.opaque and not (self._collate_fn and program.notes):
            reasons = filter(None, ending.opaque.values())
            raise Declined(f"in collation, {next(reasons, 'no step is known')}")
        return ending, program.finish(ending.result)

    def _pure_plan(self, program: Program, sample: Value) -> Plan:
        parts = (part.example for part in parts_in(sample) if isinstance(part, Varying))
        is_large = sum(getattr(part, "nbytes", 0) for part in parts) > _LARGE_SAMPLE_BYTES
        draws_in_reading = any(note.draws for note in program.notes)
        if draws_in_reading and fetches_batches(self._dataset):
            raise Declined("__getitems__ draws random numbers")
        ending, run = self._end(program, sample)
        notes = program.notes
        return Plan(
            self._outline(notes or [Note("indexing and collation")], ending),
            is_pure=True,
            run=run,
            ending=ending,
            holds=program.checker(),
            is_light=bool(notes)
            and ending.is_whole
            and not (is_large or any(x.heavy for x in notes)),
            draws=any(note.draws for note in notes),
            draws_in_reading=draws_in_reading,
            is_costly=self._collate_fn is None and any(note.costly for note in notes),
        )

    def trace(self) -> Trace | None:
        """`dataset[key]` spelled out, to read the examples with, if that may lead to a gain."""
        if fetches_batches(self._dataset) or self._caution is Caution.SAMPLES_VARY:
            return None
        self._guards = Program()
        trace = Trace(place_of(outside.in_class(type(self._dataset), "__getitem__")))
        guesses = Lookahead(trace, Program(ragged=True), {ARGUMENT: INDEX})
        try:
            flattener = Flattener(guesses, self._guards)
            trace.result = flattener.index(trace.hold(self._dataset), ARGUMENT, trace.place)
        except Exception:
            return None
        self._guesses = guesses
        is_promising = flattener.is_promising or guesses.timeless
        return trace if len(trace.ops) > 1 and is_promising else None

    def from_examples(self, sample: Any, examples: list[Variables]) -> Plan:
        """The best plan for samples like this one, and for traces that ran like these."""
        plan = Plan(self._outline([], None))
        if self._guesses and examples:
            with suppress(Exception):
                return self._deferring_plan(self._guesses, examples)
            with suppress(Exception):
                split, holds = self._split(self._guesses, examples, None)
                if split.notes:
                    plan = Plan(self._outline(split.notes, None), split=split, holds=holds)
        with suppress(Exception):
            outside.guard_modes(program := self._program())
            ending, run = self._end(program, objects(program, sample, "given[0]"))
            if program.notes:
                notes = [*(plan.split.notes if plan.split else ()), *program.notes]
                plan.outline, plan.run, plan.ending = self._outline(notes, ending), run, ending
        return plan

    def _deferring_plan(self, guesses: Lookahead, examples: list[Variables]) -> Plan:
        outside.guard_modes(program := self._program(closed=True))
        deferral = Deferral(guesses, examples, program)
        if not program.notes:
            raise Declined("nothing is worth putting off")
        if any(map(program.relies_on, attributes_set(guesses.trace, self._dataset))):
            raise Declined("a step that is put off depends on what the samples set")
        is_deferrable = program.checker()
        ending, run = self._end(program, deferral.result)
        split, holds = self._split(guesses, examples, deferral)
        return Plan(
            self._outline(split.notes + program.notes, ending),
            split=split,
            run=run,
            ending=ending,
            holds=lambda: holds() and is_deferrable(),
            still_deferrable=is_deferrable,
        )

    def _split(
        self, guesses: Lookahead, examples: list[Variables], deferral: Deferral | None
    ) -> tuple[Split, Callable[[], bool]]:
        split = Split(self._dataset, guesses, examples[0], deferral)
        names = attributes_set(guesses.trace, self._dataset) if split.programs else ()
        if any(program.relies_on(name) for program in split.programs for name in names):
            raise Declined("a summary depends on what the samples set")
        checkers = [program.checker() for program in (self._guards, *split.programs)]
        return split, lambda: all(holds() for holds in checkers)

    def _outline(self, notes: list[Note], ending: Ending | None) -> Outline:
        each_sample = opaque_lines(self._guesses.reasons) if self._guesses else ()
        each_batch = opaque_lines(ending.opaque) if ending else ()
        batched = tuple(dict.fromkeys(note.text for note in notes))
        return Outline(self.reason, batched, each_sample, each_batch)
