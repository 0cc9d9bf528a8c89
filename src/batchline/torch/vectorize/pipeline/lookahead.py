"""Analysing a trace's operations one at a time, and going on past those that cannot be."""

from collections import ChainMap
from collections.abc import Callable
from types import FunctionType
from typing import Any

from batchline.torch.vectorize import loops
from batchline.torch.vectorize.analysis import Analysis
from batchline.torch.vectorize.interpreter import Interpreter, Located
from batchline.torch.vectorize.pipeline.trace import Op, Trace
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import Declined, Fixed, Value, is_constant, wrap

_NOWHERE = FunctionType(compile("", "<batch program>", "exec"), {})


class Lookahead:
    """One program's view of one trace.

    Attributes:
        values: Of those variables that analysis has been able to follow.
        reasons: Why it could not follow an operation whose arguments it knew.
        timeless: The subscripts of data that nothing can edit.
    """

    def __init__(self, trace: Trace, program: Program, values: dict[str, Value]) -> None:
        self.trace, self.program, self.values = trace, program, values
        self.analysis = Analysis(program)
        self.reasons: dict[Op, str] = {}
        self.timeless: set[Op] = set()

    def see(self, op: Op) -> None:
        """Called for each operation as the trace is written."""
        notes = len(self.program.notes)
        if op.condition is None and self.attempt(op):
            new = self.program.notes[notes:]
            if len(new) == 1 and new[0].timeless and op.expression.endswith("]"):
                self.timeless.add(op)

    def knows(self, name: str) -> bool:
        return name in self.values or name in self.trace.objects

    def value(self, name: str) -> Value:
        if name in self.values:
            return loops.resolved(self.values[name])
        return wrap(self.trace.objects[name])

    def is_fixed(self, name: str) -> bool:
        """Whether it stands for one object, which analysis has in hand."""
        if not self.knows(name):
            return False
        value = self.value(name)
        return isinstance(value, Fixed) or (is_constant(value) and type(value) not in (list, tuple))

    def guess(self, find: Callable[[], Any]) -> Any:
        """What `find` gives, or None if it fails. It leaves nothing in the program."""
        mark, before = self.program.mark(), loops.Contents(self.values.values())
        try:
            return find()
        except Exception:
            return None
        finally:
            self.program.rewind(mark)
            before.restore()

    def interpreter(self, function: FunctionType, names: dict[str, Value]) -> Interpreter:
        return Interpreter(self.analysis, function, ChainMap(names))

    def can_look_up(self, owner: str, name: str) -> bool:
        """Whether `owner.name` is a value of its own, and not a method that only a rule knows."""
        if not self.knows(owner) or self.analysis.is_data(value := self.value(owner)):
            return False
        return self.guess(lambda: self.analysis.attribute(value, name)) is not None

    def attempt(self, op: Op, accept: Callable[[dict[str, Value]], bool] | None = None) -> bool:
        """Adds the operation to the program, if it can and its results are accepted."""
        if not all(map(self.knows, op.reads)):
            return False
        names = {name: self.value(name) for name in op.reads}
        mark, before = self.program.mark(), loops.Contents(names.values())
        made: dict[str, Value] = {}
        try:
            Interpreter(self.analysis, _NOWHERE, ChainMap(made, names)).run([op.node])
            if accept is None or accept(made):
                self.values.update(made)
                return True
        except Declined as error:
            self.reasons[op] = error.reason if isinstance(error, Located) else str(error)
        self.program.rewind(mark)
        before.restore()
        return False
