"""What an expression stands for while a method is analysed.

An immutable constant stands for itself, and so does a tuple, list, dict or slice that the method
builds, whose parts are values again. Everything else is one of the classes here.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from batchline.sources.wrapped import Declined as Declined

Value: TypeAlias = Any

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 float16 float32 float64".split()  # noqa: SIM905
DTYPES: dict[torch.dtype, np.dtype[Any]] = {getattr(torch, name): np.dtype(name) for name in _NAMES}
INT64 = np.dtype(np.int64)

# Types are matched exactly: a subclass may do anything.
PYTHON_NUMBERS = frozenset({bool, int, float})
NUMPY_NUMBERS = frozenset(dtype.type for dtype in DTYPES.values())
NUMBERS = PYTHON_NUMBERS | NUMPY_NUMBERS
TEXTS = frozenset({str, bytes, np.str_, np.bytes_})
NUMPY_ARRAYS = frozenset({np.ndarray, np.memmap})
ARRAYS = NUMPY_ARRAYS | {torch.Tensor}
TENSOR_CLASSES = [
    getattr(torch, f"{name}Tensor")
    for name in ("", "Float", "Double", "Long", "Int", "Short", "Char", "Byte", "Bool")
]
_ATOMS = NUMBERS | TEXTS | {type(None), type(...), range, torch.dtype, torch.device}


@dataclass(frozen=True, eq=False)
class Fixed:
    """An object that is the same for every sample, though its contents may be edited."""

    example: Any


@dataclass(frozen=True, eq=False)
class Varying:
    """Something that differs between samples. `example` is what it is for sample 0."""

    example: Any


@dataclass(frozen=True, eq=False)
class ObjectRows(Varying):
    """Objects of the example's exact type, which the program holds in the list `name`.

    For ints from a stored list, `packed` is an array of them that is quicker to get. It lets
    `np.int64` pass for `int`, so a rule that can tell them apart calls `insist_on_types`.
    """

    name: str
    packed: str | None = None


@dataclass(frozen=True, eq=False)
class ArrayRows(Varying):
    """Numbers or arrays of the example's type, dtype and shape, stacked in the NumPy array `name`.

    Attributes:
        name: The program's variable. It is always C-contiguous, and never part of a store.
        owner: The variable whose memory it shares, if any.
        terms: For an integer, a sum that equals it: {variable, or "" for 1: factor}.
        origin: For `store[integers]`, the store and the integers.
        is_index: Whether it takes its type from the index. Analysis sees an `int`, but a sampler or
            a `Subset` may hand the real method an `np.int64` or a tensor.
    """

    name: str
    owner: str | None = None
    terms: dict[str, int] | None = None
    origin: tuple[Fixed, tuple[Value, ...]] | None = None
    is_index: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.example)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.example)


@dataclass(frozen=True, eq=False)
class RaggedRows(Varying):
    """Flat lists of numbers, or arrays whose first axis may differ, held in the `Runs` `name`."""

    name: str
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class OneRow(Varying):
    """Arrays of shape (1, length), as tokenizers give them, whose only row is `row`."""

    row: RaggedRows


@dataclass(frozen=True, eq=False)
class Record(Varying):
    """A `UserDict` of the example's class, made for each sample, that has these `fields`.

    Attributes:
        first: The variable for the first sample's, as it was made.
    """

    fields: dict[str, Value]
    first: str


@dataclass(frozen=True, eq=False)
class Unread(Varying):
    """Something that the program cannot read, which is no obstacle until it is used.

    Attributes:
        is_typed: Whether it is known to have the example's type.
    """

    is_typed: bool = False


@dataclass(frozen=True, eq=False)
class Foreign(Varying):
    """A value that a library's summaries define, and that is computed only once it is needed."""

    def apply(self, program: Any, call: "Call") -> Value | None:
        """The result of an operation of which it is the first argument. None leaves it to rules."""
        raise NotImplementedError

    def rows(self, program: Any) -> ArrayRows:
        raise NotImplementedError

    def close(self, program: Any) -> None:
        """What the end of a `with` block does to it."""
        raise Declined("it is the subject of a `with` block")


@dataclass(eq=False)
class Each:
    """A sequence that has one item for each sample, as a `collate_fn` is given.

    Attributes:
        kind: `list`, `tuple`, or None for an iterator.
        order: The variable that says which sample is at each place, once they have been sorted.
    """

    item: Value
    kind: type | None = list
    order: str | None = None


@dataclass(frozen=True, eq=False)
class Spread:
    """`*each`, among the arguments of a call."""

    each: Each


@dataclass(frozen=True, eq=False)
class Whole:
    """What the batch has one of, such as a padded tensor. The variable `name` is the real thing.

    Attributes:
        draw: A function that has yet to be applied to it, and takes numbers from the global
            generators. That is left until the point at which the real code would take them.
    """

    name: str
    draw: Callable[[Any], Any] | None = None


@dataclass(frozen=True, eq=False)
class Closure:
    """A `lambda` in the method. Calling `apply` analyses a call of it."""

    apply: Callable[..., Value]


@dataclass(frozen=True, eq=False)
class Super:
    """`super(after, owner)`."""

    after: type
    owner: Any


@dataclass(frozen=True, eq=False)
class Lazy:
    """A generator, `zip` or the like, of values. It is as lazy as the real one."""

    values: Iterable[Value]


@dataclass(frozen=True)
class Call:
    """One operation in the method. A method's receiver is the first of `args`."""

    function: Callable[..., Any]
    args: tuple[Value, ...]
    options: dict[str, Value] = field(default_factory=dict)

    def example(self) -> Any:
        """What the real operation gives for sample 0. The caller has vetted the arguments."""
        return self.function(*example_of(self.args), **example_of(self.options))


def wrap(thing: Any) -> Value:
    """The value that stands for an object from outside the method."""
    return thing if _is_atom(thing) else Fixed(thing)


def _is_atom(thing: Any) -> bool:
    return type(thing) in _ATOMS or issubclass(type(thing), np.dtype)


def is_constant(value: Value) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_constant, value))
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    return _is_atom(value)


def is_namedtuple(kind: Any) -> bool:
    """Whether `kind` is a class as `namedtuple` or `NamedTuple` makes it."""
    if type(kind) is not type or kind.__bases__ != (tuple,):
        return False
    made_in = getattr(kind.__new__, "__globals__", {}).get("__name__", "")
    overridden = vars(kind).keys() & {"__getitem__", "__iter__", "__len__", "__getattribute__"}
    return made_in.startswith("namedtuple_") and not overridden


def example_of(value: Value) -> Any:
    """What `value` is for sample 0."""
    if isinstance(value, Fixed | Varying):
        return value.example
    if type(value) in (tuple, list):
        return type(value)(map(example_of, value))
    if type(value) is dict:
        return {key: example_of(part) for key, part in value.items()}
    if type(value) is slice:
        return slice(*example_of((value.start, value.stop, value.step)))
    if isinstance(value, Lazy):
        raise Declined("an iterator is used for something other than a loop")
    if isinstance(value, Each | Spread | Whole | Closure | Super):
        raise Declined(f"{describe(value)} is used in a way that is not supported")
    return value


def type_of(value: Value) -> type:
    return type(value.example if isinstance(value, Fixed | Varying) else value)


def describe(value: Value) -> str:
    return _DESCRIPTIONS.get(type(value)) or f"an object of type {type_of(value).__name__}"


_DESCRIPTIONS = {Each: "a list of the samples", Whole: "the batch", Closure: "a lambda"}


def parts_in(value: Value, seen: set[int] | None = None) -> Iterator[Value]:
    """`value`, and every value inside it."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inner: Iterable[Value] = ()
    if type(value) is dict:
        inner = value.values()
    elif type(value) in (list, tuple) or is_namedtuple(type(value)):
        inner = value
    elif isinstance(value, Record | Each | Spread):
        inner = vars(value).values() if type(value) is not Record else [value.fields]
    for part in inner:
        yield from parts_in(part, seen)


def shape_of(example: Any) -> tuple[int, ...]:
    return tuple(getattr(example, "shape", ()))


def dtype_of(example: Any) -> np.dtype[Any]:
    """The NumPy dtype that holds a number, an array or a tensor without loss."""
    kind = type(example)
    if kind in NUMBERS:
        return np.dtype(kind)
    if kind not in ARRAYS:
        raise Declined(f"{describe(example)} is not a number, a plain array or a plain tensor")
    dtype = DTYPES.get(example.dtype) if kind is torch.Tensor else example.dtype
    if dtype is None or dtype.type not in NUMPY_NUMBERS or not dtype.isnative:
        raise Declined(f"the dtype {example.dtype} is not supported")
    return dtype
