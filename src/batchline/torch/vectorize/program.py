"""The straight-line function that analysis writes: guards, then one step for each operation."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, Protocol

import numpy as np

from batchline.kernels import Indices
from batchline.torch.vectorize.values import (
    ArrayRows,
    Declined,
    ObjectRows,
    RaggedRows,
    Unread,
    Whole,
)

# Past this, whole batches fall out of the cache between steps, while single samples stay in it.
MAX_WORK_BYTES = 48 << 10


class Run(Protocol):
    def __call__(self, indices: Indices, frozen: bool, given: Any = (), /) -> Any:
        """Gives a batch, or None once a guard no longer holds.

        Args:
            frozen: Leave out the `binding` guards.
            given: Lists with an item for each sample, which steps read under that name. A program
                that reads the samples itself is given the batch's `SlowWay`, if it draws.
        """


INDEX = ArrayRows(0, "v0", is_index=True)

_NO_ROWS = np.empty(0, np.int64)
_VARIABLE = re.compile(r"\bv\d+\b")
_FUNCTION = """\
def run(v0, frozen, given=()):
    try:
        if not ((frozen or ({bindings})) and {guards}):
            return None
    except Exception:
        return None
    {steps}
    return {result}
"""


class Code(str):
    """Text of the program, as opposed to a string that the program uses."""


@dataclass(frozen=True)
class Note:
    """Work that a program does for the whole batch, and that would be slow sample by sample.

    Attributes:
        heavy: It takes long all the same, so workers help.
        draws: It takes random numbers.
        timeless: It reads data that nothing can change.
        costly: It takes so long that a spot check is made on a few samples only.
    """

    text: str
    heavy: bool = False
    draws: bool = False
    timeless: bool = False
    costly: bool = False


@dataclass
class _Step:
    text: str
    optional: bool
    work: int


class Program:
    """Collects guards and steps, given as templates whose `{}` stand for values or any objects.

    Attributes:
        traps: Whether a step could overflow or divide by zero. Python, NumPy and torch each deal
            with that in their own way, so the program raises and leaves the batch to them.
        unwrapping: Whether the condition at hand only guards the unwrapping of a tensor index.
        stacked: The lists of arrays or tensors that steps stack, whatever their layout.
        ragged: Whether a `collate_fn` follows, so that samples may rightly differ in length.
        uneven: Whether they have been seen to, so that no step may count on one length.
        closed: Whether opaque steps run between the real code's reading and the program's. It
            then must not look into stores, which they may edit.
        may_draw: Whether whoever runs it can undo random draws, if it is not closed.
        in_sample: Whether the code at hand is in a loop over the samples.
        stores: Arrays and tensors that outlive the batch, and that an example may be a view of.
        turns: What one step does for each sample in turn, as random numbers must be drawn. The
            last is the function that does it.
        notes: What the steps do, for the report. A program with none saves little.
    """

    def __init__(self, *, ragged: bool = False, uneven: bool = False, closed: bool = False) -> None:
        self.ragged, self.uneven, self.closed = ragged, uneven, closed
        self.may_draw = True
        self.traps = self.unwrapping = self.in_sample = False
        self.stacked: list[ObjectRows] = []
        self.stores: list[Any] = []
        self.notes: list[Note] = []
        self.turns: list[Any] = []
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._guards: dict[str, None] = {}
        self._bindings: dict[str, None] = {"True": None}
        self._steps: dict[str, _Step] = {}
        self._variables: dict[str, Code] = {}
        self._remembered: dict[Any, Any] = {}

    def code(self, template: str, *parts: Any) -> Code:
        return Code(template.format(*map(self._name, parts)))

    def guard(self, template: str, *parts: Any) -> None:
        """Record a fact that analysis relied on. It is tested again before every batch."""
        self._guards[self.code(template, *parts)] = None

    def binding(self, template: str, *parts: Any) -> None:
        """A guard that a name still stands for the same object, which the program itself holds."""
        self._bindings[self.code(template, *parts)] = None

    def step(self, template: str, *parts: Any, optional: bool = False, work: int = 0) -> Code:
        """Add a step, unless it is there already, and return its variable.

        Args:
            template: An expression.
            *parts: What its `{}` stand for.
            optional: The real operation cannot fail, so the step may go if nothing uses it.
            work: The bytes that it writes for each sample, beyond reading them from a store.
        """
        text = self.code(template, *parts)
        if text not in self._variables:
            self._variables[text] = name = Code(f"v{len(self._steps) + 1}")
            self._steps[name] = _Step(text, optional, work)
        name = self._variables[text]
        self._steps[name].optional &= optional
        return name

    def whole(self, template: str, *parts: Any) -> Whole:
        """A step that makes an object for the caller, and so is not shared with a like one."""
        return Whole(self.step(f"{template}  # {len(self._steps)}", *parts))

    def require_draws(self) -> None:
        if self.closed or not self.may_draw:
            raise Declined("it draws random numbers")

    def note(self, text: str, **qualities: bool) -> None:
        self.notes.append(Note(text, **qualities))

    def mark(self) -> tuple[int, ...]:
        """Where the program stands, for `rewind`."""
        return tuple(map(len, self._collections()))

    def rewind(self, mark: tuple[int, ...]) -> None:
        """Forget what has been added since `mark`."""
        for collection, length in zip(self._collections(), mark, strict=True):
            while len(collection) > length:
                collection.popitem() if isinstance(collection, dict) else collection.pop()
        self.unwrapping = self.in_sample = False

    def _collections(self) -> tuple[Any, ...]:
        facts = self._guards, self._bindings, self._remembered
        return *facts, self._steps, self._variables, self.stacked, self.notes, self.turns

    def count_guards(self) -> int:
        return len(self._guards) + len(self._bindings)

    def relies_on(self, attribute: str) -> bool:
        """Whether a guard reads an attribute of this name."""
        pattern = re.compile(rf"\.{attribute}\b")
        return any(map(pattern.search, (*self._guards, *self._bindings)))

    def supersede(self, name: str) -> None:
        """Make a step optional, because a later one fails wherever it would."""
        self._steps[name].optional = True

    def insist_on_types(self, *values: Any) -> None:
        """Keep the steps that check the exact types of these values, even if nothing uses them."""
        for value in values:
            if isinstance(value, ObjectRows):
                self.step("{}", value)
            elif isinstance(value, Unread) and not value.is_typed:
                raise Declined("it asks about a value that cannot be read for a whole batch")

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, or what it gave the last time for this key."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def remembers(self, key: Any) -> bool:
        return key in self._remembered

    def finish(self, result: Code, *, limited: bool = True) -> Run:
        """The function that computes `result`, unless it is `limited` and does too much."""
        if self.turns and not callable(self.turns[-1]):
            raise Declined("it works on a picture that it does not use")
        needed, lines, work = set(_VARIABLE.findall(result)), [], 0
        for name, step in reversed(self._steps.items()):
            if name in needed or not step.optional:
                needed.update(_VARIABLE.findall(step.text))
                lines.append(f"{name} = {step.text}")
                work += step.work
        if limited and work > MAX_WORK_BYTES:
            raise Declined(f"it computes {work:,} bytes a sample, which is faster sample by sample")
        return self._compile(reversed(lines), result, self.traps)

    def checker(self) -> Callable[[], bool]:
        """A function that says whether every guard so far still holds."""
        run = self._compile([], Code("True"), traps=False)
        return lambda: run(_NO_ROWS, False) is not None

    def _compile(self, lines: Iterable[str], result: Code, traps: bool) -> Run:
        text = _FUNCTION.format(
            bindings=" and ".join(self._bindings),
            guards=" and ".join(self._guards) or True,
            steps="\n    ".join(lines),
            result=result,
        )
        exec(_compiled(text), self._objects)
        run: Run = self._objects.pop("run")  # no cycle keeps stores alive
        return np.errstate(divide="raise", over="raise", invalid="raise")(run) if traps else run

    def _name(self, part: Any) -> str:
        kind = type(part)
        if kind is Code:
            return str(part)
        if kind is Whole and part.draw:
            raise Declined("it goes on to use a batch that is made with random numbers")
        if kind in (ArrayRows, ObjectRows, RaggedRows, Whole):
            return str(part.name)
        name = self._names.setdefault(id(part), f"c{len(self._names)}")
        self._objects[name] = part
        return name


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<batch program>", "exec")
