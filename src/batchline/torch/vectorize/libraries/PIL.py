"""Pillow: opening files, wrapping arrays, and the methods that only move pixels."""

from dataclasses import replace
from functools import partial
from pathlib import PosixPath
from typing import Any

import numpy as np
from PIL import Image

from batchline import pixels as kernels
from batchline.introspection import is_unpatched
from batchline.pixels import BICUBIC, BILINEAR, NEAREST
from batchline.torch.vectorize import outside
from batchline.torch.vectorize.binary_files import BinaryFile
from batchline.torch.vectorize.libraries import _geometry as geometry
from batchline.torch.vectorize.libraries._decoding import decode
from batchline.torch.vectorize.libraries._passing import convert_one, open_one, resize_one
from batchline.torch.vectorize.libraries._pictures import Picture, picture_of, take_turn
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    NUMPY_ARRAYS,
    Call,
    Declined,
    ObjectRows,
    Value,
    example_of,
    is_constant,
    type_of,
)

_TRANSPOSES: dict[int, Any] = {
    0: lambda x: x[:, ::-1],
    1: lambda x: x[::-1],
    2: lambda x: x.swapaxes(0, 1)[::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x.swapaxes(0, 1)[:, ::-1],
    5: lambda x: x.swapaxes(0, 1),
}


def opened(program: Program, paths: Value, mode: str | None = None) -> Picture:
    """The files as they are, or converted to `mode`."""
    outside.require_open(program)  # or a broken file would fail after later samples' effects
    if not isinstance(paths, ObjectRows) or type_of(paths) not in (str, np.str_, PosixPath):
        raise Declined("an image is opened from something other than each sample's path")
    program.binding("{}.open is {}", Image, Image.open)
    with Image.open(paths.example) as file:
        example = file.convert(mode) if mode else file.copy()
    if mode not in (None, "L", "RGB"):
        raise Declined(f"an image is converted to the mode {mode}")
    read = partial(decode, mode=example.mode, converts=bool(mode))
    turn = take_turn(program, Code(paths.name), lambda path, _: read(path))
    program.note("decoding images", heavy=True, costly=True)
    return Picture(example, turn, file=None if mode else paths)


def _open(program: Program, call: Call) -> Picture:
    if len(call.args) != 1 or call.options:
        raise Declined("an image is opened with options")
    if not isinstance(file := call.args[0], BinaryFile):
        return opened(program, file)
    return file.read_by(partial(opened, program))


def from_array(program: Program, call: Call) -> Picture:
    """For a function that wraps bytes in an image, of the mode that their shape implies."""
    source, *rest = call.args
    if not is_constant((*rest, *call.options.values())) or type_of(source) not in NUMPY_ARRAYS:
        raise Declined("an image is made of something other than an array")
    return as_image(program, picture_of(program, source), call.example())


def as_image(program: Program, picture: Picture, example: Any) -> Picture:
    mode = "L" if len(picture.table) == 1 else "RGB"
    if not picture.is_bytes or getattr(example, "mode", None) != mode:
        raise Declined("an image is made of numbers that are not its grey or RGB bytes")
    program.note("images")
    return Picture(example, picture.turn)


def require_exact_resize(resample: Any) -> int:
    if resample not in (NEAREST, BILINEAR, BICUBIC) or not kernels.resize_is_exact():
        raise Declined("an image is resized with a filter that is not supported")
    return int(resample)


def method(program: Program, call: Call) -> Picture:
    """The rule for a method of an image."""
    picture, name = call.args[0], call.function.__name__.strip(".()")
    if name not in _METHODS or not is_unpatched(Image.Image, name):
        raise Declined(f"it calls an image's .{name}(), which is not supported")
    program.binding(f"{{}}.{name} is {{}}", Image.Image, getattr(Image.Image, name))
    args = [_number(outside.settled(program, arg)) for arg in call.args[1:]]
    options = {key: _number(outside.settled(program, arg)) for key, arg in call.options.items()}
    if not is_constant([*args, *options.values()]):
        raise Declined(f"an image's .{name}() is given something that is not a constant")
    if name == "convert" and picture.file:
        [mode] = *args, *options.values()
        converted = opened(program, picture.file, mode)
        converted.turn.replaces = picture.turn
        return converted
    require_plain_mode(picture, allows_palette=name != "convert")
    example = getattr(picture.example, name)(*args, **options)
    move = _METHODS[name](picture.example, *args, **options)
    made: Picture = picture.moved(program, example, lambda pixels, _: move(pixels))
    return replace(made, memory=object())  # which outlives the file


def require_plain_mode(picture: Picture, allows_palette: bool = False) -> None:
    if not picture.axes and picture.example.mode not in ("L", "RGB", "P")[: 2 + allows_palette]:
        raise Declined(f"an image has the mode {picture.example.mode}")


def _number(value: Value) -> Value:
    is_member = type_of(value) in (Image.Resampling, Image.Transpose)
    return int(example_of(value)) if is_member and not isinstance(value, ObjectRows) else value


def _convert(image: Any, mode: str) -> Any:
    if mode not in ("L", "RGB"):
        raise Declined(f"an image is converted to the mode {mode}")
    return geometry.grey if mode == "L" else geometry.coloured


def _resize(image: Any, size: Any, resample: int = BICUBIC) -> Any:
    resample = require_exact_resize(NEAREST if image.mode == "P" else resample)
    return partial(geometry.resized, height=size[1], width=size[0], resample=resample)


def _crop(image: Any, box: Any) -> Any:
    left, top, right, bottom = map(round, box)
    return partial(geometry.cut, top=top, left=left, height=bottom - top, width=right - left)


def _transpose(image: Any, method: int) -> Any:
    turn = _TRANSPOSES[method]
    return lambda pixels: turn(geometry.whole(pixels))


def _keeper(examples: list[Any]) -> tuple[Any, str]:
    mode = examples[0].mode
    return lambda image: image.mode == mode and all(image.size), "{}.copy()"


_METHODS: dict[str, Any] = {
    "convert": _convert,
    "resize": _resize,
    "crop": _crop,
    "transpose": _transpose,
    "copy": lambda image: lambda pixels: pixels,
}
SUMMARIES = {"open": _open, "fromarray": from_array}
STAND_INS = {"open": open_one, "Image.convert": convert_one, "Image.resize": resize_one}
KEEPERS = {"Image": _keeper}
