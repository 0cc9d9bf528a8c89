"""The `collate_fn`: the program does what it can, first, and the rest is run as it is written."""

from collections.abc import Callable
from typing import Any

from batchline.generators import States, global_generators
from batchline.torch.vectorize.checks import identical
from batchline.torch.vectorize.delivery import Delivery
from batchline.torch.vectorize.pipeline.flatten import Flattener
from batchline.torch.vectorize.pipeline.keeping import IMMUTABLE
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.trace import (
    ARGUMENT,
    Exit,
    Op,
    Place,
    Trace,
    is_as_expected,
    leave_unless,
    place_of,
)
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    Each,
    Super,
    Value,
    Varying,
    Whole,
    example_of,
    is_constant,
    parts_in,
    type_of,
)


class _Sorter(Lookahead):
    """Decides for each operation, as it is written, whether the program does it.

    Attributes:
        lines: What is left to be run after the program, whose results it knows as `outputs`.
        outputs: By position, the variables that get a result there, and which one.
        draws: By position, the function that is to be applied to the result that it gives.
        opaque: The operations that run as written, and may do anything.
    """

    def __init__(self, trace: Trace, program: Program, samples: Each) -> None:
        super().__init__(trace, program, {ARGUMENT: samples})
        self.lines: list[tuple[str, Place]] = []
        self.results: list[Code] = []
        self.outputs: dict[int, dict[str, int]] = {}
        self.draws: dict[int, tuple[Callable[[Any], Any], int]] = {}
        self.batched: list[Op] = []
        self.opaque: list[Op] = []
        self._pending, self._delivery, self._is_exposed = {ARGUMENT}, Delivery(program), False

    def see(self, op: Op) -> None:
        position = len(self.trace.ops) - 1
        if op.condition is None and self._may_batch(op) and self.batch(op, position):
            return
        self.deliver(op.reads, position, op.place)
        self.lines.append(
            (leave_unless(op.condition, position) if op.condition else op.quick_text, op.place)
        )
        if op.stand_in:
            self.program.note(f"a quicker {op.stand_in.name}", heavy=True)
        if op.condition is None:
            self._foresee(op)

    def _may_batch(self, op: Op) -> bool:
        pending = [self.value(name) for name in op.reads if name in self._pending]
        if not pending:
            return op.is_display and all(
                self.is_fixed(x) and is_constant(self.value(x)) for x in op.reads
            )
        # What an earlier operation has been given, it may have edited.
        return not any(
            _can_be_edited(part)
            and (self._delivery.has(part) or (self._is_exposed and isinstance(part, Varying)))
            for part in parts_in(pending)
        )

    def batch(self, op: Op, position: int) -> bool:
        program, hold = self.program, self.trace.hold
        notes, guards = len(program.notes), program.count_guards()

        def accept(made: dict[str, Value]) -> bool:
            """Numbers are drawn at this very position, so only for the operation's own result."""
            draws = sum(note.draws for note in program.notes[notes:])
            return not draws or (
                draws == len(made) == 1 and getattr(made[op.left], "draw", None) is not None
            )

        if not self.attempt(op, accept):
            return False
        real = (name for name in op.reads if name not in self._pending and name[0] == "t")
        conditions = [is_as_expected(name, hold(example_of(self.value(name)))) for name in real]
        if self.opaque and program.count_guards() > guards:
            conditions.append(f"{hold(program.checker())}()")
        if conditions:
            self.lines.append((leave_unless(" and ".join(conditions), position), op.place))
        if isinstance(value := self.values.get(op.left), Whole) and value.draw:
            self.draws[position] = value.draw, len(self.results)
            self.lines.append(
                (f"{op.left} = {hold(value.draw)}(outputs[{len(self.results)}])", op.place)
            )
            self.results.append(Code(self.values.pop(op.left).name))
        else:
            self.batched.append(op)
            self._pending.update(op.targets)
        return True

    def deliver(self, names: list[str], position: int, place: Place) -> None:
        """Gives these variables their real values, before the operation at `position`."""
        if any(map(self._holds_whole, names)):  # the others may be views of it
            names = [*names, *filter(self._holds_whole, sorted(self._pending))]
        for name in filter(self._pending.__contains__, names):
            value = self.value(name)
            self.outputs.setdefault(position, {})[name] = len(self.results)
            self.lines.append((f"{name} = outputs[{len(self.results)}]", place))
            self.results.append(self._delivery.of(value))
            self._is_exposed |= any(
                isinstance(x, Varying) and _can_be_edited(x) for x in parts_in(value)
            )
            self._pending.remove(name)
            if not self.is_fixed(name):
                del self.values[name]

    def _holds_whole(self, name: str) -> bool:
        parts = parts_in(self.value(name)) if name in self._pending else ()
        return any(isinstance(part, Whole) for part in parts)

    def _foresee(self, op: Op) -> None:
        """Notes the object that an operation is likely to give, so that later ones can use it."""
        mark = self.program.mark()
        if not (self.attempt(op) or (op.is_display and op.targets)):
            self.opaque.append(op)
            self.program.closed = True
        self.program.rewind(mark)
        for name in filter(self.values.__contains__, op.targets):
            value = self.values[name]
            if not (
                isinstance(value, Super) or (self.is_fixed(name) and type_of(value) not in ARRAYS)
            ):
                del self.values[name]


def _can_be_edited(value: Value) -> bool:
    return type_of(value) not in IMMUTABLE and type(value) is not tuple


class Ending:
    """Writes the steps of `collate_fn(samples)` into `program`, and finishes what they make.

    Attributes:
        result: What the program is to return.
        is_whole: Whether none of the `collate_fn` is left to run, not even a look at an attribute.
        opaque: The operations that run as they are written, with the reason where there is one.
    """

    def __init__(self, collate_fn: Any, samples: Each, program: Program) -> None:
        trace = self._trace = Trace(place_of(collate_fn))
        sorter = _Sorter(trace, program, samples)
        callee, trace.result = trace.hold(collate_fn), trace.variable()
        trace.ops.append(Op((trace.result,), f"{callee}({ARGUMENT})", trace.place))
        self.is_whole = sorter.batch(trace.ops[0], 0)
        if not self.is_whole:
            trace.ops.pop()
            trace.result = Flattener(sorter, program).call(callee, [ARGUMENT], {}, trace.place)
        sorter.deliver([trace.result], len(trace.ops), trace.place)
        self.result = Code(f"[{', '.join(sorter.results)}]")
        self.opaque = {op: sorter.reasons.get(op, "") for op in sorter.opaque}
        self._step = trace.compile(
            "outputs", [*sorter.lines, (f"return {trace.result}", trace.place)]
        )
        self._batched, self._outputs, self._draws = sorter.batched, sorter.outputs, sorter.draws

    def finish(self, outputs: list[Any], samples: Callable[[], list[Any]]) -> tuple[Any, bool]:
        """The batch, and whether the program's results were of use to the end."""
        batch, trace = self._step(outputs), self._trace
        if type(batch) is not Exit:
            return batch, True
        variables = batch.variables | {ARGUMENT: samples()}
        for op in filter(self._batched.__contains__, trace.ops[: batch.position]):
            trace.execute(op, variables)
        variables |= batch.variables
        trace.run(variables, batch.position)
        return trace.evaluate(trace.result, variables), False

    def compare(self, outputs: list[Any], samples: list[Any]) -> tuple[Any, bool | None]:
        """The real batch, and whether the program agrees. None if they went different ways."""
        trace, generators, variables = self._trace, global_generators(), {ARGUMENT: samples}
        verdicts, states = list[bool](), list[States]()

        def before(position: int) -> None:
            if position - 1 in self._draws:
                draw, place = self._draws[position - 1]
                after = generators.save()
                generators.restore(states.pop())
                try:
                    ours, theirs = draw(outputs[place]), variables[trace.ops[position - 1].left]
                    verdicts.append(identical([ours, generators.save()], [theirs, after]))
                finally:
                    generators.restore(after)
            for name, place in self._outputs.get(position, {}).items():
                verdicts.append(identical(outputs[place], variables[name]))
            if position in self._draws:
                states.append(generators.save())

        all_held = trace.run(variables, before=before)
        return trace.evaluate(trace.result, variables), all(verdicts) if all_held else None
