"""Walking a function's syntax tree. Syntax that has no method here is declined."""

import ast
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from types import FunctionType
from typing import Any, Protocol

from batchline.introspection import is_library_file
from batchline.torch.vectorize import containers, loops, outside
from batchline.torch.vectorize.binary_files import opens
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.values import (
    NUMBERS,
    Call,
    Closure,
    Declined,
    Each,
    Fixed,
    Foreign,
    Lazy,
    Record,
    Spread,
    Value,
    is_constant,
    type_of,
)

_NO_FORMAT = ast.parse("''", mode="eval").body
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Semantics(Protocol):
    """What the operations in a function mean."""

    program: Program

    def spend(self) -> None: ...
    def call(self, function: Value, /, *args: Value, **options: Value) -> Value: ...
    def call_method(self, owner: Value, name: str, /, *args: Value, **options: Value) -> Value: ...
    def attribute(self, owner: Value, name: str) -> Value: ...
    def truth(self, value: Value, *, is_check: bool) -> bool: ...


class Located(Declined):
    """A refusal that already names its line, which lies in the user's code unless `in_library`."""

    reason: str
    in_library: bool


def locate(error: Exception, filename: str, line: int) -> Located:
    """`error` with the innermost line that the user can change, or failing that the innermost."""
    in_library = is_library_file(filename)
    if isinstance(error, Located):
        if in_library or not error.in_library:
            return error
        reason = f"it calls library code, in which {error.reason}"
    else:
        reason = str(error) if isinstance(error, Declined) else f"the first sample raises {error!r}"
    located = Located(f"{reason} ({filename}, line {line})")
    located.reason, located.in_library = reason, in_library
    return located


def _only_unwraps(node: ast.If) -> bool:
    """Whether this is like `if torch.is_tensor(i): i = i.item()`, and so ends alike either way."""
    match node:
        case ast.If(test=ast.Call(args=[ast.Name(id=i), *_]), body=[statement], orelse=[]):
            forms = f"{i} = {i}.tolist()", f"{i} = {i}.item()", f"{i} = int({i})"
            return ast.unparse(statement) in forms
    return False


class Interpreter:
    """One call of one function, or one comprehension within it."""

    def __init__(self, semantics: Semantics, function: FunctionType, names: ChainMap[str, Value]):
        self._semantics, self._function, self._names = semantics, function, names
        self._program = semantics.program
        code = function.__code__
        self._locals = code.co_varnames + code.co_cellvars

    def run(self, body: list[ast.stmt]) -> tuple[Value] | None:
        """Runs statements. If one returns, the result is its value in a tuple."""
        for statement in body:
            if returned := self.visit(statement):
                return returned  # type: ignore[no-any-return]
        return None

    def visit(self, node: Any) -> Value:
        try:
            self._semantics.spend()
            handle = getattr(self, f"_on_{type(node).__name__.lower()}", None)
            if handle is None:
                raise Declined(f"`{ast.unparse(node).splitlines()[0]}` is not supported")
            return loops.resolved(handle(node))
        except Exception as error:
            raise locate(error, self._function.__code__.co_filename, node.lineno) from None

    def test(self, node: ast.expr, *, is_check: bool = False) -> bool:
        """A condition. In a check, which raises on failure, it may depend on the sample."""
        if isinstance(node, ast.BoolOp):
            combine = all if isinstance(node.op, ast.And) else any
            return combine(self.test(part, is_check=is_check) for part in node.values)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not self.test(node.operand, is_check=is_check)
        if isinstance(node, ast.Compare):
            return all(self._semantics.truth(v, is_check=is_check) for v in self._comparisons(node))
        return self._semantics.truth(self.visit(node), is_check=is_check)

    def _operate(self, kind: ast.AST, *operands: Value) -> Value:
        if type(kind) not in _OPERATORS:
            raise Declined(f"the operator {type(kind).__name__} is not supported")
        return self._semantics.call(Fixed(_OPERATORS[type(kind)]), *operands)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name) and (target.id in self._locals or self._names.maps[1:]):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            parts = list(containers.iterate(self._program, value))
            for inner, part in zip(target.elts, parts, strict=True):
                self._assign(inner, part)
        elif (
            isinstance(target, ast.Subscript) and (own := self._own_dict(target.value)) is not None
        ):
            own[containers.constant_key(self.visit(target.slice))] = value
        else:
            raise Declined(f"it assigns to `{ast.unparse(target)}`, which may outlive the call")

    def _own_dict(self, node: ast.expr) -> dict[Any, Value] | None:
        value = self.visit(node)
        value = value.fields if isinstance(value, Record) else value
        return value if type(value) is dict else None

    def _inner(self) -> "Interpreter":
        return Interpreter(self._semantics, self._function, self._names.new_child())

    # Statements

    def _on_return(self, node: ast.Return) -> tuple[Value]:
        return (self.visit(node.value) if node.value else None,)

    def _on_pass(self, node: ast.Pass) -> None:
        return None

    def _on_expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _on_assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _on_annassign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self._assign(node.target, self.visit(node.value))

    def _on_augassign(self, node: ast.AugAssign) -> None:
        old = self.visit(node.target)
        if type_of(old) not in NUMBERS:
            raise Declined(f"it edits `{ast.unparse(node.target)}` in place")
        self._assign(node.target, self._operate(node.op, old, self.visit(node.value)))

    def _on_if(self, node: ast.If) -> tuple[Value] | None:
        is_check = isinstance(node.body[-1], ast.Raise)
        self._program.unwrapping = _only_unwraps(node)
        holds = self.test(node.test, is_check=is_check)
        self._program.unwrapping = False
        return self.run(node.body if holds else node.orelse)

    def _on_assert(self, node: ast.Assert) -> None:
        if not self.test(node.test, is_check=True):
            raise Declined("an assertion fails for the first sample")

    def _on_with(self, node: ast.With) -> tuple[Value] | None:
        opened = []
        for item in node.items:
            opened.append(value := self._subject(item.context_expr))
            if not isinstance(value, Foreign):
                raise Declined(f"`with {ast.unparse(item.context_expr)}` is not supported")
            if item.optional_vars:
                self._assign(item.optional_vars, value)
        returned = self.run(node.body)
        for value in reversed(opened):
            value.close(self._program)
        return returned

    def _subject(self, node: ast.expr) -> Value:
        """Only a `with` block may open a file, since its end shows whether anything has read it."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            function = self.visit(node.func)
            if isinstance(function, Fixed) and function.example is open:
                return opens(Call(open, (*self._parts(node.args),), self._options(node)))
        return self.visit(node)

    def _on_for(self, node: ast.For) -> tuple[Value] | None:
        if isinstance(source := self.visit(node.iter), Each):
            self._for_each(node, source)
            return None
        for value in containers.iterate(self._program, source):
            self._assign(node.target, value)
            if returned := self.run(node.body):
                return returned
        return self.run(node.orelse)

    def _for_each(self, node: ast.For, each: Each) -> None:
        assigned = loops.assigned_in(node)

        def forget() -> None:
            for name in assigned:
                self._names.pop(name, None)

        forget()  # so that no round can read what the one before it left
        with loops.one_round(self._program, each, self._names.values(), may_fill=True):
            self._assign(node.target, each.item)
            self.run(node.body)
        forget()

    # Expressions

    def _on_constant(self, node: ast.Constant) -> Value:
        if not is_constant(node.value):
            raise Declined(f"the constant {node.value!r} is not supported")
        return node.value

    def _on_joinedstr(self, node: ast.JoinedStr) -> Value:
        return reduce(partial(self._operate, ast.Add()), map(self.visit, node.values), "")

    def _on_formattedvalue(self, node: ast.FormattedValue) -> Value:
        if node.conversion != -1:
            raise Declined("an f-string converts a value")
        value, form = self.visit(node.value), self.visit(node.format_spec or _NO_FORMAT)
        return self._semantics.call(Fixed(format), value, form)

    def _on_name(self, node: ast.Name) -> Value:
        if node.id in self._names:
            if node.id in self._locals:
                loops.require_lasting(self._names[node.id])
            return self._names[node.id]
        if node.id in self._locals:
            raise Declined(f"{node.id} is used before it is assigned")
        return outside.variable(self._program, self._function, node.id)

    def _on_attribute(self, node: ast.Attribute) -> Value:
        return self._semantics.attribute(self.visit(node.value), node.attr)

    def _on_subscript(self, node: ast.Subscript) -> Value:
        store, key = self.visit(node.value), self.visit(node.slice)
        return self._semantics.call(Fixed(operator.getitem), store, key)

    def _on_slice(self, node: ast.Slice) -> Value:
        bounds = node.lower, node.upper, node.step
        return slice(*(self.visit(bound) if bound else None for bound in bounds))

    def _on_binop(self, node: ast.BinOp) -> Value:
        return self._operate(node.op, self.visit(node.left), self.visit(node.right))

    def _on_unaryop(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.test(node)
        return self._operate(node.op, self.visit(node.operand))

    def _on_boolop(self, node: ast.BoolOp) -> Value:
        for part in node.values[:-1]:
            value = self.visit(part)
            if self._semantics.truth(value, is_check=False) == isinstance(node.op, ast.Or):
                return value
        return self.visit(node.values[-1])

    def _on_ifexp(self, node: ast.IfExp) -> Value:
        return self.visit(node.body if self.test(node.test) else node.orelse)

    def _on_compare(self, node: ast.Compare) -> Value:
        return next(self._comparisons(node)) if len(node.ops) == 1 else self.test(node)

    def _comparisons(self, node: ast.Compare) -> Iterator[Value]:
        left = self.visit(node.left)
        for kind, operand in zip(node.ops, node.comparators, strict=True):
            right = self.visit(operand)
            if isinstance(kind, ast.Is | ast.IsNot):
                if not (right is None or (type(right) is bool and is_constant(left))):
                    raise Declined("`is` is supported only with None, True and False")
                self._program.insist_on_types(left)
                same = type_of(left) is type(None) if right is None else left is right
                yield same == isinstance(kind, ast.Is)
            elif isinstance(kind, ast.In | ast.NotIn):
                found = self._semantics.call(Fixed(operator.contains), right, left)
                yield found == isinstance(kind, ast.In)
            else:
                yield self._operate(kind, left, right)
            left = right

    def _on_call(self, node: ast.Call) -> Value:
        if not isinstance(node.func, ast.Attribute):
            function = self.visit(node.func)
            args = self._parts(node.args, in_call=True)
            return self._semantics.call(function, *args, **self._options(node))
        owner, args = self.visit(node.func.value), self._parts(node.args)
        return self._semantics.call_method(owner, node.func.attr, *args, **self._options(node))

    def _options(self, node: ast.Call) -> dict[str, Value]:
        options: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            more = {keyword.arg: value} if keyword.arg else containers.as_dict(self._program, value)
            options = dict(**options, **more)
        return options

    def _parts(self, nodes: list[ast.expr], in_call: bool = False) -> list[Value]:
        parts: list[Value] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                parts.append(self.visit(node))
            elif isinstance(source := self.visit(node.value), Each) and in_call:
                parts.append(Spread(source))
            else:
                parts.extend(containers.iterate(self._program, source))
        return parts

    def _on_tuple(self, node: ast.Tuple) -> Value:
        return tuple(self._parts(node.elts))

    def _on_list(self, node: ast.List) -> Value:
        return self._parts(node.elts)

    def _on_dict(self, node: ast.Dict) -> Value:
        made = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                made.update(containers.as_dict(self._program, self.visit(value)))
            else:
                name = containers.constant_key(self.visit(key))
                made[name] = self.visit(value)
        return made

    def _on_lambda(self, node: ast.Lambda) -> Value:
        names = [argument.arg for argument in node.args.args]
        if ast.unparse(node.args) != ", ".join(names):
            raise Declined("a lambda has more than plain arguments")

        def apply(*args: Value) -> Value:
            inner = self._inner()
            inner._names.update(zip(names, args, strict=True))
            return inner.visit(node.body)

        return Closure(apply)

    def _on_listcomp(self, node: ast.ListComp) -> Value:
        made = self._comprehend(node.generators, lambda inner: inner.visit(node.elt))
        return replace(made, kind=list) if isinstance(made, Each) else [*made]

    def _on_generatorexp(self, node: ast.GeneratorExp) -> Value:
        made = self._comprehend(node.generators, lambda inner: inner.visit(node.elt))
        return made if isinstance(made, Each) else Lazy(made)

    def _on_dictcomp(self, node: ast.DictComp) -> Value:
        def pair(inner: Interpreter) -> Value:
            return containers.constant_key(inner.visit(node.key)), inner.visit(node.value)

        if isinstance(pairs := self._comprehend(node.generators, pair), Each):
            raise Declined("it makes a dict with an item for each sample")
        return dict(pairs)

    def _comprehend(
        self, fors: list[ast.comprehension], make: Callable[["Interpreter"], Value]
    ) -> Any:
        """An iterator over the elements of a comprehension, or `Each` if it goes over samples."""
        if len(fors) > 1:
            raise Declined("a comprehension has more than one `for`")
        [loop], inner = fors, self._inner()

        def elements(values: Iterator[Value]) -> Iterator[Value]:
            for value in values:
                inner._assign(loop.target, value)
                if all(map(inner.test, loop.ifs)):
                    yield make(inner)

        if not isinstance(source := self.visit(loop.iter), Each):
            return elements(containers.iterate(self._program, source))
        with loops.one_round(self._program, source, self._names.values()):
            if not (made := [*elements(iter([source.item]))]):
                raise Declined("it leaves out every sample")
        return Each(made[0], None, source.order)
