"""Pictures of bytes, whatever holds them: a Pillow image, an array or a tensor.

What moves pixels is a `Turn`, and all turns run in one step, sample after sample, so that their
draws come in torch's order. What changes each pixel alone is tried on a ramp of every level, and so
becomes a table, through which the pixels are written into the batch.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import numpy as np
import torch

from batchline import pixels as kernels
from batchline.generators import preserved_globals
from batchline.kernels import Array
from batchline.torch.vectorize import conversions, outside
from batchline.torch.vectorize.libraries import _geometry as geometry
from batchline.torch.vectorize.libraries._decoding import pixels_of
from batchline.torch.vectorize.libraries._draws import Draws, draws_for
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.runtime import require
from batchline.torch.vectorize.values import (
    ArrayRows,
    Call,
    Declined,
    Fixed,
    Foreign,
    ObjectRows,
    Value,
    dtype_of,
    example_of,
    is_constant,
    type_of,
)

Move = Callable[[Any, Draws], Any]

_CONVERSIONS = {torch.tensor, torch.as_tensor, torch.from_numpy, np.array, np.asarray}
_CONVERTING = ".float() .double() .long() .to() .type() .astype() .clone() .copy() .contiguous()"
_POINTWISE = {getattr(operator, name) for name in "add sub mul truediv eq ne lt le gt ge".split()}  # noqa: SIM905
_REORDERING = ".permute()", ".transpose()", ".unsqueeze()", ".squeeze()"


@dataclass(eq=False)
class Turn:
    """One operation on each sample's picture.

    Attributes:
        source: The turn before, or the variable that has an item for each sample.
        draws: At most how many numbers it asks `Draws` for. None if it uses the generators itself.
        replaces: One that need not be taken as well, unless something else uses it.
    """

    source: "Turn | Code"
    move: Move | None
    draws: int | None = 0
    replaces: "Turn | None" = None


@dataclass(frozen=True, eq=False)
class Picture(Foreign):
    """A picture for each sample.

    Attributes:
        axes: Of the example, such as "HWC". Empty for a Pillow image.
        ramp: What the example would be for a picture with one row, of the levels from 0 to 255.
        patches: A turn that gives a place in the finished picture and its new contents, or None.
        file: The paths, while this is what `Image.open` gave.
        memory: Is the same for all pictures that may share theirs.
    """

    turn: Turn
    axes: str = ""
    ramp: Any = None
    patches: Turn | None = None
    file: ObjectRows | None = field(default=None, kw_only=True)
    memory: object = field(default_factory=object, kw_only=True)

    def require_unedited(self, program: Program) -> None:
        if program.remembers(self.memory):
            raise Declined("a picture is used after it has been closed, or edited in place")

    def edited(self, program: Program) -> "Picture":
        """From here on, any other picture that may share its memory is out of date."""
        program.once(self.memory, object)
        return replace(self, memory=object())

    def close(self, program: Program) -> None:
        if not self.file:
            super().close(program)
        self.edited(program)

    @property
    def table(self) -> Array:
        return np.ascontiguousarray(as_hwc(self.ramp, self.axes)[0].T)

    @property
    def is_bytes(self) -> bool:
        """Whether its numbers are still the pixels."""
        if not self.axes:
            return True
        table = self.table
        return (
            not self.patches and table.dtype == np.uint8 and bool((table == np.arange(256)).all())
        )

    def moved(self, program: Program, example: Any, move: Move, draws: int | None = 0) -> "Picture":
        if self.patches:
            raise Declined("a picture is changed after a part of it has been erased")
        return replace(
            self, example=example, turn=take_turn(program, self.turn, move, draws), file=None
        )

    def changed_together(self, program: Program, change: Callable[[Any], Any]) -> "Picture":
        """After a move that draws nothing, and takes all pictures at once if they are one array."""
        if self.turn.move is not None:
            return self.moved(program, self.example, lambda picture, _: change(picture))
        return replace(self, turn=Turn(program.step("{}({})", change, self.turn.source), None))

    def mapped(self, function: Callable[[Any], Any], axes: str | None = None) -> "Picture":
        """After an operation that treats each pixel alone, and may change what holds them."""
        if self.patches:
            raise Declined("a picture is changed after a part of it has been erased")
        example, ramp = function(_copy(self.example)), function(_copy(self._ramp()))
        memory = self.memory if self.axes else object()
        made = Picture(example, self.turn, axes or self.axes, ramp, memory=memory)
        if as_hwc(ramp, made.axes).shape != (1, 256, as_hwc(example, made.axes).shape[2]):
            raise Declined("an operation on a picture does not treat each pixel alone")
        return made

    def _ramp(self) -> Any:
        if self.axes:
            return self.ramp
        if self.example.mode not in ("L", "RGB", "P"):
            raise Declined(f"an image has the mode {self.example.mode}")
        image = self.example.resize((256, 1), 0)
        image.frombytes(np.arange(256, dtype=np.uint8).repeat(len(image.getbands())).tobytes())
        return image

    def apply(self, program: Program, call: Call) -> Value | None:
        self.require_unedited(program)
        name = getattr(call.function, "__name__", "")
        if (name, self.axes) == (".repeat()", "CHW") and self._is_made_rgb(call):
            made = self.moved(program, call.example(), lambda x, _: geometry.coloured(x))
            return replace(made, ramp=self.ramp.repeat(3, 1, 1))
        is_pointwise = any(call.function is known for known in _POINTWISE | _CONVERSIONS)
        if not self.axes and call.function is not np.array and call.function is not np.asarray:
            return _pillow().method(program, call) if name.startswith(".") else None
        if not (is_pointwise or name in _CONVERTING.split() or _is_reordering(call)):
            return None
        rest = outside.settled(program, call.args[1:])
        if not _is_reordering(call) and call.function not in _POINTWISE:
            conversions.require_cpu(call)
        if not all(map(_is_plain, (*rest, *call.options.values()))) or "out" in call.options:
            return None

        def function(picture: Any) -> Any:
            return call.function(picture, *example_of(rest), **example_of(call.options))

        if is_pointwise or not _is_reordering(call):
            return self.mapped(function, self.axes or array_axes(np.asarray(self.example)))
        axes = _axes_after(function, self)
        return self.mapped(function, axes) if axes else None

    def _is_made_rgb(self, call: Call) -> bool:
        is_grey = isinstance(self.example, torch.Tensor) and len(self.table) == 1
        return is_grey and is_constant(call.args[1:]) and call.args[1:] == (3, 1, 1)

    def rows(self, program: Program) -> ArrayRows:
        self.require_unedited(program)
        if not self.axes:
            raise Declined("a Pillow image is used as an array")
        example = self.example
        example = (
            example.as_subclass(torch.Tensor) if isinstance(example, torch.Tensor) else example
        )
        dtype_of(example)
        parts = _written, _result(program, self.turn), self.table, self.axes, tuple(example.shape)
        name = program.step("{}({}, {}, {}, {})", *parts)
        if self.patches:
            name = program.step("{}({}, {})", _patched, name, _result(program, self.patches))
        return ArrayRows(example, name)


def picture_of(program: Program, value: Value, axes: str | None = None) -> Picture:
    """Any array of bytes that has these axes, or any grey or RGB Pillow image."""
    if isinstance(value, Picture):
        value.require_unedited(program)
        return value
    example = example_of(value)
    if isinstance(value, ObjectRows) and type(example).__module__ == "PIL.Image":
        if example.mode not in ("L", "RGB"):
            raise Declined(f"an image has the mode {example.mode}")

        def read(image: Any, _: Draws) -> Array:
            require(image.mode == example.mode, "the images differ in mode")
            return pixels_of(image)

        return Picture(example.copy(), take_turn(program, Code(value.name), read))
    axes = axes or array_axes(example)
    if dtype_of(example) != np.uint8 or len(axes) != example.ndim:
        raise Declined("a picture is not one of bytes")
    channels = as_hwc(example, axes).shape[2]
    if channels not in (1, 3):
        raise Declined(f"a picture has {channels} channels")
    ramp: Any = _from_hwc(np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 256, -1), axes)
    ramp = torch.from_numpy(ramp) if type_of(value) is torch.Tensor else ramp
    if isinstance(value, ObjectRows):

        def view(array: Any, _: Draws) -> Array:
            picture = as_hwc(array, axes)
            require(picture.dtype == np.uint8 and picture.shape[2] == channels, "pictures differ")
            require(min(picture.strides) >= 0 and picture.size, "pictures differ")
            return picture

        return Picture(example, take_turn(program, Code(value.name), view), axes, ramp)
    name = program.step("{}({}, {})", _batch_as_hwc, conversions.dense(program, value), axes)
    return Picture(example, Turn(name, None), axes, ramp)


def _pillow() -> Any:
    return import_module(f"{__package__}.PIL")


def array_axes(array: Any) -> str:
    return "HW" if array.ndim == 2 else "HWC"


def as_hwc(array: Any, axes: str) -> Array:
    return _batch_as_hwc(np.asarray(array)[None], axes)[0]  # type: ignore[no-any-return]


def _batch_as_hwc(arrays: Array, axes: str) -> Array:
    require(arrays.ndim == len(axes) + 1, "pictures differ")
    return (
        arrays[..., None]
        if axes == "HW"
        else arrays.transpose(0, 2, 3, 1)
        if axes == "CHW"
        else arrays
    )


def _from_hwc(picture: Array, axes: str) -> Array:
    return (
        picture[..., 0]
        if axes == "HW"
        else picture.transpose(2, 0, 1)
        if axes == "CHW"
        else picture
    )


def _copy(thing: Any) -> Any:
    return thing.clone() if isinstance(thing, torch.Tensor) else thing.copy()


def _is_plain(value: Value) -> bool:
    return is_constant(value) or (isinstance(value, Fixed) and isinstance(value.example, type))


def _is_reordering(call: Call) -> bool:
    if call.function is operator.getitem:  # a slice that cuts nothing here may cut other pictures
        parts = call.args[1] if type(call.args[1]) is tuple else call.args[1:]
        return all(is_constant(part) and part in (None, ..., slice(None)) for part in parts)
    known = np.transpose, np.expand_dims, np.moveaxis, torch.permute
    is_method = getattr(call.function, "__name__", "") in _REORDERING
    return is_method or any(call.function is function for function in known)


def _axes_after(function: Callable[[Any], Any], picture: Picture) -> str | None:
    """The axes that a function leaves, if all it does is to put them in another order."""
    channels = len(picture.table)
    numbered = np.arange(35 * channels).reshape(5, 7, channels)
    given: Any = _from_hwc(numbered, picture.axes)
    is_tensor = isinstance(picture.example, torch.Tensor)
    found = np.asarray(function(torch.from_numpy(given) if is_tensor else given))
    same_size = np.prod(function(picture.example).shape) == np.prod(picture.example.shape)
    kinds = ("CHW", "HWC", "HW")[: 3 if channels == 1 else 2]
    return next(
        (x for x in kinds if same_size and np.array_equal(found, _from_hwc(numbered, x))), None
    )


def tried(function: Callable[..., Any], *args: Any) -> Any:
    """What a library's function gives for an example. It may draw."""
    with preserved_globals():
        return function(*args)


def take_turn(program: Program, source: Turn | Code, move: Move, draws: int | None = 0) -> Turn:
    if program.in_sample:
        raise Declined("a picture is worked on in the collate_fn")
    if draws != 0:
        program.require_draws()
    if any(isinstance(entry, _Turns) for entry in program.turns):
        raise Declined("a picture is worked on after another has been finished")
    if isinstance(source, Turn) and source.move is None:
        source = source.source
    program.turns.append(turn := Turn(source, move, draws))
    return turn


def _result(program: Program, turn: Turn) -> Code:
    """The variable that has what `turn` gave for each sample."""
    if turn.move is None:
        return turn.source  # type: ignore[return-value]
    if not isinstance(program.turns[-1], _Turns):
        used = [turn, *(x.source for x in program.turns)]
        replaced = [x.replaces for x in program.turns if x.replaces not in used]
        program.turns.append(_Turns([x for x in program.turns if x not in replaced]))
    turns = program.turns[-1]
    slow = Code("given[0]" if turns.draws != 0 else "None")
    done = program.step("{}({}, {})", turns, slow, Code(", ".join(turns.inputs)))
    return program.step(f"{{}}[{turns.want(turn)}]", done)


class _Turns:
    """Takes all turns for the first sample, then all for the second, and so on."""

    def __init__(self, turns: list[Turn]) -> None:
        self.inputs = [*dict.fromkeys(x.source for x in turns if isinstance(x.source, Code))]
        self._slots: list[Any] = [*self.inputs, *turns]
        self._moves = [(turn.move, self._slots.index(turn.source)) for turn in turns]
        # Even a picture that goes unused is computed, since a damaged file would raise.
        sources = [turn.source for turn in turns]
        self._wanted = [self._slots.index(turn) for turn in turns if turn not in sources]
        counts = [turn.draws for turn in turns]
        self.draws = None if None in counts else sum(filter(None, counts))

    def want(self, turn: Turn) -> int:
        if (slot := self._slots.index(turn)) not in self._wanted:
            self._wanted.append(slot)
        return self._wanted.index(slot)

    def __call__(self, slow: Any, *columns: Any) -> list[Any]:
        moves, wanted, whole = self._moves, self._wanted, geometry.whole
        is_seeded = slow is not None and slow.seeds_each
        draws = draws_for(None if is_seeded else self.draws and self.draws * len(columns[0]))

        def one(inputs: Any) -> Any:
            slots = [*inputs]
            for move, source in moves:
                slots.append(move(slots[source], draws))  # type: ignore[misc]
            return [slots[slot] for slot in wanted]

        samples = zip(*columns, strict=True)
        done = slow.read(lambda _: one(next(samples))) if is_seeded else [*map(one, samples)]
        draws.settle()
        for number, pictures in enumerate(done):  # which lets each file's pixels go at once
            done[number] = [*map(whole, pictures)]
        return [*map(list, zip(*done, strict=True))]


def _written(pictures: Any, table: Array, axes: str, shape: tuple[int, ...]) -> Array:
    planes = kernels.write(pictures, table)
    out = np.ascontiguousarray(planes.transpose(0, 2, 3, 1)) if axes == "HWC" else planes
    out = out[:, 0] if axes == "HW" else out
    require(out.shape[1:] == shape, "the pictures differ in size")
    return out


def _patched(batch: Array, patches: list[Any]) -> Array:
    for picture, patch in zip(batch, patches, strict=True):
        if patch:
            top, left, height, width, contents = patch
            picture[:, top : top + height, left : left + width] = contents.numpy()
    return batch
