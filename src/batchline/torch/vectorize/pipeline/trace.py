"""A function as a list of single operations, which can be run from any one of them on.

Variables are named `t0`, `t1` and so on, and each is assigned once. `t0` is the argument. Objects
that a trace holds are named `k0`, `k1` and so on.
"""

import ast
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

from batchline.torch.vectorize.unfinished import finished

Variables: TypeAlias = dict[str, Any]

ARGUMENT = "t0"
_NAME = re.compile(r"(?<![\w.])[tk]\d+\b(?!=)")
_COMPARED = (int, float, str, bytes, MethodType)


class Place(NamedTuple):
    filename: str
    line: int


class StandIn(NamedTuple):
    """A quicker expression for a call of the function `name`.

    Attributes:
        needs: The type of first argument for which it is quicker, if there is only one.
        gives_unfinished: Whether its result may be `Unfinished`.
        takes_unfinished: Whether an argument may be.
    """

    name: str
    expression: str
    needs: type | None = None
    gives_unfinished: bool = False
    takes_unfinished: bool = False


@dataclass(eq=False)
class Op:
    """One statement: `targets = expression`, or only the expression, or an assignment to a part.

    Attributes:
        condition: If given, the operations that follow count on it. The statement is what is done
            in their place where it does not hold, after which the trace goes on from `rejoin`.
        caller: The user's line that led here, if this is in a library.
        is_display: Whether it only puts objects in a tuple, a list or a dict.
    """

    targets: tuple[str, ...]
    expression: str
    place: Place
    condition: str | None = None
    rejoin: int = 0
    is_display: bool = False
    caller: Place | None = None
    has_summary: bool = False
    stand_in: StandIn | None = None

    @cached_property
    def text(self) -> str:
        return f"{self.left} = {self.expression}" if self.left else self.expression

    @property
    def quick_text(self) -> str:
        if not self.stand_in:
            return self.text
        quick = self.stand_in.expression
        return f"{self.left} = " + (
            f"finished({quick})" if self.stand_in.gives_unfinished else quick
        )

    @property
    def left(self) -> str:
        return ", ".join(self.targets)

    @cached_property
    def reads(self) -> list[str]:
        """The names that it needs while every condition holds."""
        return [*dict.fromkeys(_NAME.findall(self.condition or self.expression))]

    @property
    def node(self) -> ast.stmt:
        return _parsed(self.text)

    def reading(self, others: dict[str, str]) -> "Op":
        """The same operation on other variables."""
        return replace(
            self, expression=_NAME.sub(lambda x: others.get(x[0], x[0]), self.expression)
        )


class Shortcut(NamedTuple):
    """Under `condition`, `answer` is what an operation would give.

    Attributes:
        is_comparable: Whether it is data, which a spot check can compare.
    """

    condition: str
    answer: str
    is_comparable: bool = True


@dataclass(frozen=True)
class Exit:
    """A quick run has stopped before the operation at `position`, since a condition failed."""

    position: int
    variables: Variables


@dataclass
class Trace:
    """The operations of the function that is defined at `place`."""

    place: Place
    ops: list[Op] = field(default_factory=list)
    objects: dict[str, Any] = field(
        default_factory=lambda: {"Exit": Exit, "same": same, "finished": finished}
    )
    result: str = ARGUMENT
    _count: int = 0

    def variable(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def hold(self, thing: Any) -> str:
        name = f"k{len(self.objects)}"
        self.objects[name] = thing
        return name

    def execute(self, op: Op, variables: Variables) -> None:
        exec(_compiled(op.text, "exec", op.place), self.objects, variables)

    def evaluate(self, expression: str, variables: Variables) -> Any:
        return eval(_compiled(expression, "eval", None), self.objects, variables)

    def run(
        self, variables: Variables, start: int = 0, before: Callable[[int], None] | None = None
    ) -> bool:
        """Does just what the function does, slowly. Returns whether every condition held.

        Until one fails, `before` is called with each position, and with that after the last.
        """
        position, all_held = start, True
        while True:
            if before and all_held:
                before(position)
            if position == len(self.ops):
                return all_held
            op, position = self.ops[position], position + 1
            if op.condition is None:
                self.execute(op, variables)
            elif not self.evaluate(op.condition, variables):
                self.execute(op, variables)
                position, all_held = op.rejoin, False

    def compile(self, arguments: str, lines: Iterable[tuple[str, Place]]) -> Callable[..., Any]:
        """A function of these lines, which a traceback shows as the lines that they came from."""
        texts, places = zip(*lines, strict=True)
        tree: Any = ast.parse("\n ".join([f"def step({arguments}):", *texts]))
        filename, line = self.place
        for statement, place in zip(tree.body[0].body, places, strict=True):
            _move(statement, place.line if place.filename == filename else line)
        _move(tree.body[0], line, deep=False)
        scope: dict[str, Any] = {}
        exec(compile(tree, filename, "exec"), self.objects, scope)
        return scope["step"]  # type: ignore[no-any-return]


def place_of(function: Any) -> Place:
    """Where the code of a function, a method, a partial or a callable object starts."""
    while isinstance(function, partial):
        function = function.func
    for candidate in (function, type(function).__call__):
        if type(candidate) in (FunctionType, MethodType) and hasattr(candidate, "__code__"):
            return Place(candidate.__code__.co_filename, candidate.__code__.co_firstlineno)
    return Place("<batch program>", 1)


def leave_unless(condition: str, position: int) -> str:
    return f"if not ({condition}): return Exit({position}, locals())"


def same(found: Any, expected: Any) -> bool:
    """Whether an object will do for one that analysis saw."""
    kind = type(expected)
    return found is expected or (kind in _COMPARED and type(found) is kind and found == expected)


def is_as_expected(variable: str, held: str) -> str:
    return f"({variable} is {held} or same({variable}, {held}))"


@lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.stmt:
    return ast.parse(text).body[0]


@lru_cache(maxsize=4096)
def _compiled(text: str, mode: str, place: Place | None) -> CodeType:
    code: CodeType = compile(text, place.filename if place else "<batch program>", mode)
    return code.replace(co_firstlineno=place.line, co_name="step") if place else code


def _move(node: ast.AST, line: int, deep: bool = True) -> None:
    for inner in ast.walk(node) if deep else [node]:
        if hasattr(inner, "lineno"):
            vars(inner).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
