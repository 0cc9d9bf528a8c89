"""Spelling out a call as a trace, without running any of it.

Calls of the user's functions are entered, and branches and short loops are followed, wherever the
lookahead can guess which way they go. A guess becomes a condition, so a wrong one costs only time.
Any other statement or expression becomes a call of a function that holds nothing but it.
"""

import ast
import builtins
import copy
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from batchline.introspection import is_library_file
from batchline.torch.vectorize import analysis, libraries, loops, outside, rules, syntax
from batchline.torch.vectorize.pipeline import scopes
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.trace import Op, Place, StandIn, is_as_expected
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import Declined, Fixed, example_of, type_of

_MAX_DEPTH, _MAX_OPS, _MAX_ROUNDS = 8, 400, 16
_DISPLAYS = (ast.Tuple, ast.List, ast.Dict)
_PLAIN = (ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp, *_DISPLAYS)


class Flattener:
    """Writes the trace that `lookahead` has.

    Attributes:
        guards: That the functions which were entered are still the ones that would be called.
        is_promising: Whether it has seen a call that a program might make more quickly.
    """

    def __init__(self, lookahead: Lookahead, guards: Program) -> None:
        self.lookahead, self.trace, self.guards = lookahead, lookahead.trace, guards
        self._depth, self.is_promising = 0, False
        self._caller: Place | None = None

    def emit(self, expression: str, place: Place, count: int = 1, is_display: bool = False) -> Any:
        """Adds an operation, and gives its variable, or a tuple of `count` variables."""
        targets = tuple(self.trace.variable() for _ in range(count))
        self._add(Op(targets, expression, place, is_display=is_display))
        return targets[0] if count == 1 else targets

    def expect(self, condition: str, otherwise: str, result: str, place: Place) -> Op:
        return self._add(Op((result,), otherwise, place, condition))

    def _add(self, op: Op) -> Op:
        op.caller = self._caller if is_library_file(op.place.filename) else None
        self.trace.ops.append(op)
        self.lookahead.see(op)
        return op

    def rejoin(self, result: str, found: str, guesses: list[Op], place: Place) -> str:
        """The point up to which `guesses` matter, where `result` is to be what was `found`."""
        if not guesses:
            return found
        self._add(Op((result,), found, place, is_display=True))
        for guess in guesses:
            guess.rejoin = len(self.trace.ops)
        return result

    def index(self, store: str, key: str, place: Place) -> str:
        plain = f"{store}[{key}]"
        if self.lookahead.is_fixed(store):
            owner = self.lookahead.value(store)
            if not self.lookahead.analysis.is_data(owner):
                method = self.lookahead.guess(
                    lambda: outside.method(Program(), owner.example, "__getitem__")
                )
                if method and (
                    entered := self._enter(store, method.example, [key], {}, plain, place)
                ):
                    outside.method(self.guards, owner.example, "__getitem__")
                    return entered
        return self.emit(plain, place)  # type: ignore[no-any-return]

    def call(self, callee: str, args: list[str], options: dict[str, str], place: Place) -> str:
        listed = ", ".join([*args, *(f"{name}={value}" for name, value in options.items())])
        if self.lookahead.is_fixed(callee):
            target = example_of(self.lookahead.value(callee))
            if entered := self._enter(callee, target, args, options, f"{callee}({listed})", place):
                return entered
        return self.call_as_written(callee, listed, place)

    def call_as_written(self, callee: str, listed: str, place: Place) -> str:
        op = Op((self.trace.variable(),), f"{callee}({listed})", place)
        owner, _, method = callee.partition(".")
        kind = type_of(self.lookahead.value(owner)) if self.lookahead.knows(owner) else object
        if stand_in := libraries.stand_in_for_method(kind, method or "__call__"):
            quick = f"{self.trace.hold(stand_in)}({owner}, {listed})"
            passes = hasattr(stand_in, "passes_on")
            op.stand_in = StandIn(method or kind.__name__, quick, None, passes, passes)
            self.is_promising = True
        if self.lookahead.is_fixed(callee):
            target = example_of(self.lookahead.value(callee))
            if stand_in := libraries.stand_in_for(target):
                ours, theirs = map(self.trace.hold, (stand_in, target))
                quick = f"({ours} if {callee} is {theirs} else {callee})({listed})"
                needs, passes = getattr(stand_in, "needs", None), hasattr(stand_in, "passes_on")
                op.stand_in = StandIn(target.__name__, quick, needs, passes)
            with suppress(Declined):
                while found := analysis.callee(Program(), target):
                    target = found[0]
            op.has_summary = libraries.summary_of(target) is not None
            self.is_promising |= bool(stand_in or op.has_summary or rules.makes_arrays(target))
        return self._add(op).left

    def _enter(
        self,
        variable: str,
        target: Any,
        args: list[str],
        options: dict[str, str],
        plain: str,
        place: Place,
    ) -> str | None:
        """Spells out a call of `target`, which is right while `variable` is what it is now."""
        mark, hold = self.guards.mark(), self.trace.hold
        try:
            while found := analysis.callee(self.guards, target):
                target, first, defaults = found
                args = [*map(hold, first), *args]
                options = {name: hold(value) for name, value in defaults.items()} | options
            if not self._is_worth_entering(target):
                raise LookupError
            body = scopes.separable_body(target)
            names, defaults = outside.bind(self.guards, target, args, options)
        except Exception:
            self.guards.rewind(mark)
            return None
        self.guards.guard("{}.__code__ is {}", target, target.__code__)
        names |= {name: hold(value) for name, value in defaults.items()}
        result, guesses = self.trace.variable(), []
        if variable not in self.trace.objects:
            expected = hold(example_of(self.lookahead.value(variable)))
            guesses.append(self.expect(is_as_expected(variable, expected), plain, result, place))
        if self._depth and not is_library_file(place.filename):
            self._caller = place
        self._depth += 1
        frame = _Frame(self, target, names, result, guesses)
        entered = self.rejoin(result, frame.run(body), guesses, frame.place)
        self._depth -= 1
        return entered

    def _is_worth_entering(self, target: Any) -> bool:
        if type(target) is not FunctionType or libraries.summary_of(target):
            return False
        if self._depth >= _MAX_DEPTH or len(self.trace.ops) > _MAX_OPS:
            return False
        is_method = target.__name__ == "__getitem__" and not analysis.is_foundation(target)
        is_users = not is_library_file(target.__code__.co_filename)
        return is_users or is_method or libraries.is_transparent(target)


class _Frame:
    """One call of one function.

    Args:
        names: The variable that each of its names stands for.
        result: The variable for what it returns, if one of its `guesses` turns out wrong.
    """

    def __init__(
        self,
        flattener: Flattener,
        function: FunctionType,
        names: dict[str, str],
        result: str,
        guesses: list[Op],
    ) -> None:
        self._flattener, self._function, self._names = flattener, function, names
        self._result, self._guesses = result, guesses
        self._lookahead, self._hold = flattener.lookahead, flattener.trace.hold
        code = function.__code__
        self.place = Place(code.co_filename, code.co_firstlineno)
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._todo: deque[ast.stmt] = deque()

    def run(self, body: list[ast.stmt]) -> str:
        self._todo.extend(body)
        while self._todo:
            node = self._todo.popleft()
            self.place = self.place._replace(line=node.lineno)
            if isinstance(node, ast.Return):
                return self._value(node.value) if node.value else self._hold(None)
            if not (self._follow(node) or self._block(node)):
                return self._emit(self._excerpt([node, *self._todo]))  # type: ignore[no-any-return]
        return self._hold(None)

    def _emit(self, expression: str, count: int = 1, is_display: bool = False) -> Any:
        return self._flattener.emit(expression, self.place, count, is_display)

    def _excerpt(self, body: Sequence[ast.stmt]) -> str:
        """A call that runs these statements as they are written."""
        given = sorted(scopes.mentioned(body) & self._names.keys())
        unbound = (scopes.needed(body) & self._locals) - {*given}
        function = syntax.excerpt(self._function, given, [*body], unbound)
        return f"{self._hold(function)}({', '.join(self._names[name] for name in given)})"

    def _block(self, node: ast.stmt) -> bool:
        """Runs a statement as it is written, if it is clear what that leaves for the others."""
        assigned = scopes.assigned([node])
        wanted = sorted(assigned & scopes.needed(self._todo))
        sure = scopes.surely_assigned([node])
        if scopes.contains([node], ast.Return) or sure is None:
            return False
        if {*wanted} - sure - self._names.keys():
            return False
        tail = ast.parse(f"return {', '.join(wanted)}").body[0]
        ast.increment_lineno(tail, node.lineno - 1)
        found = self._emit(self._excerpt([node, tail]), len(wanted))
        for name in assigned:
            self._names.pop(name, None)
        self._names.update(zip(wanted, [found] if len(wanted) == 1 else found, strict=True))
        return True

    # Statements

    def _follow(self, node: ast.stmt) -> bool:
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                return True
            case ast.Expr(value=value):
                self._value(value)
                return True
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                if _is_plain_target(target):
                    self._assign(target, self._value(value))
                    return True
            case ast.If() if scopes.contains(node.body + node.orelse, ast.Call, ast.Return):
                return self._branch(node)
            case ast.For(orelse=[]) if not scopes.contains(node.body, ast.Break, ast.Continue):
                return self._unroll(node)
        return False

    def _assign(self, target: ast.expr, value: str) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for inner, part in zip(target.elts, self._emit(value, len(target.elts)), strict=True):
                self._assign(inner, part)
        else:
            is_item = isinstance(target, ast.Subscript)
            self._emit(f"{self._with_values(target)} = {value}", 0, is_display=is_item)

    def _foresee(self, node: ast.expr, ask: Any) -> Any:
        """What `ask(interpreter, node)` says, if analysis knows all the names that it needs."""
        lookahead, used = self._lookahead, scopes.mentioned([node])
        names = {name: self._names[name] for name in used & self._names.keys()}
        if scopes.contains([node], ast.Lambda) or not all(map(lookahead.knows, names.values())):
            return None
        values = {name: lookahead.value(variable) for name, variable in names.items()}
        return lookahead.guess(lambda: ask(lookahead.interpreter(self._function, values), node))

    def _branch(self, node: ast.If) -> bool:
        taken = self._foresee(node.test, lambda interpreter, test: interpreter.test(test))
        if taken is None:
            return False
        truth = ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), node.test))
        found = self._name_for(
            self._as_written(ast.fix_missing_locations(ast.copy_location(truth, node)))
        )
        self._guess(f"{self._names[found]} is {taken}", node, test=_load(found, node))
        self._todo.extendleft(reversed(node.body if taken else node.orelse))
        return True

    def _unroll(self, node: ast.For) -> bool:
        source = self._foresee(node.iter, lambda interpreter, source: interpreter.visit(source))
        if not (isinstance(source, Fixed) and type_of(source) in (list, tuple)):
            return False
        count = len(source.example)
        if count > _MAX_ROUNDS or not all(map(callable, source.example)):
            return False
        found = self._name_for(self._value(node.iter))
        kind = self._hold(type(source.example))
        condition = f"type({self._names[found]}) is {kind} and len({self._names[found]}) == {count}"
        self._guess(condition, node, iter=_load(found, node))
        rounds: list[ast.stmt] = []
        for number in range(count):
            item = ast.Subscript(_load(found, node), ast.Constant(number), ast.Load())
            first = ast.copy_location(ast.Assign([node.target], item), node)
            rounds += [ast.fix_missing_locations(first), *node.body]
        self._todo.extendleft(reversed(rounds))
        return True

    def _name_for(self, variable: str) -> str:
        self._names[name := f"_found_{variable}"] = variable
        return name

    def _guess(self, condition: str, node: ast.stmt, **evaluated: ast.expr) -> None:
        """Unless `condition` holds, the rest of the function is run as written, from `node` on."""
        node = copy.copy(node)
        vars(node).update(evaluated)
        rest = self._excerpt([node, *self._todo])
        self._guesses.append(self._flattener.expect(condition, rest, self._result, self.place))

    # Expressions

    def _value(self, node: ast.expr) -> str:
        """Adds the operations that evaluate `node`, and gives the variable of the last."""
        match node:
            case ast.Constant(value=value):
                return self._hold(value)
            case ast.Name(id=name) if name in self._names:
                loops.require_lasting(self._lookahead.values.get(self._names[name]))
                return self._names[name]
            case ast.Call():
                return self._call(node)
            case ast.Subscript(value=store, slice=key) if not scopes.contains(
                [key], ast.Slice, ast.Starred
            ):
                return self._flattener.index(self._value(store), self._value(key), self.place)
            case ast.Compare(ops=[_]):
                return self._emit(self._with_values(node))  # type: ignore[no-any-return]
        if isinstance(node, _PLAIN):
            is_display = isinstance(node, _DISPLAYS)
            return self._emit(self._with_values(node), is_display=is_display)  # type: ignore[no-any-return]
        return self._outer(node.id, node) if isinstance(node, ast.Name) else self._as_written(node)

    def _outer(self, name: str, node: ast.expr) -> str:
        scope, code = self._function.__globals__, self._function.__code__
        if (
            name in self._locals
            or name in code.co_freevars
            or not (name in scope or hasattr(builtins, name))
        ):
            return self._as_written(node)
        if name in scope:
            return self._emit(f"{self._hold(scope)}[{self._hold(name)}]")  # type: ignore[no-any-return]
        return self._hold(
            example_of(outside.variable(self._flattener.guards, self._function, name))
        )

    def _as_written(self, node: ast.expr) -> str:
        return self._emit(self._excerpt([ast.copy_location(ast.Return(node), node)]))  # type: ignore[no-any-return]

    def _with_values(self, node: ast.AST) -> str:
        """The text of one operation, whose operands have been evaluated in Python's order."""
        return ast.unparse(self._operands_replaced(node))

    def _operands_replaced(self, node: Any) -> Any:
        node = copy.copy(node)
        if isinstance(node, ast.Dict):
            pairs = [
                [*map(self._operand, pair)] for pair in zip(node.keys, node.values, strict=True)
            ]
            node.keys, node.values = [key for key, _ in pairs], [value for _, value in pairs]
            return node
        for name, part in ast.iter_fields(node):
            is_list = isinstance(part, list)
            setattr(node, name, [*map(self._operand, part)] if is_list else self._operand(part))
        return node

    def _operand(self, node: Any) -> Any:
        is_key = isinstance(node, ast.Tuple) and any(isinstance(x, ast.Slice) for x in node.elts)
        if is_key or isinstance(node, ast.Starred | ast.Slice | ast.keyword):
            return self._operands_replaced(node)
        return ast.Name(self._value(node)) if isinstance(node, ast.expr) else node

    def _call(self, node: ast.Call) -> str:
        if scopes.contains(node.args + node.keywords, ast.Lambda, ast.GeneratorExp) and all(
            map(_is_simple_or_closure, [node.func, *node.args, *(x.value for x in node.keywords)])
        ):
            return self._as_written(node)  # so that the closure and its use are analysed together
        if isinstance(node.func, ast.Attribute):
            owner, name = self._value(node.func.value), node.func.attr
            callee = f"{owner}.{name}"
            if self._lookahead.can_look_up(owner, name):
                callee = self._emit(callee)
        else:
            callee = self._value(node.func)
        args, keywords = [*map(self._operand, node.args)], [*map(self._operand, node.keywords)]
        if (
            "." in callee
            or any(isinstance(x, ast.Starred) for x in args)
            or not all(x.arg for x in keywords)
        ):
            listed = ", ".join(map(ast.unparse, args + keywords))
            return self._flattener.call_as_written(callee, listed, self.place)
        options = {keyword.arg: keyword.value.id for keyword in keywords}
        return self._flattener.call(callee, [arg.id for arg in args], options, self.place)


def _is_simple_or_closure(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return _is_simple_or_closure(node.value)
    return isinstance(node, ast.Name | ast.Constant | ast.Lambda | ast.GeneratorExp)


def _is_plain_target(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return len(node.elts) > 1 and all(map(_is_plain_target, node.elts))
    return not isinstance(node, ast.Starred)


def _load(name: str, at: ast.AST) -> ast.expr:
    return ast.copy_location(ast.Name(name, ast.Load()), at)
