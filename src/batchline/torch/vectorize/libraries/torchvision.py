"""torchvision's transforms, of both versions, and the loaders of its datasets."""

import copy
import sys
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from batchline.generators import global_generators, preserved_globals
from batchline.introspection import is_unpatched
from batchline.kernels import Array
from batchline.torch.vectorize import outside
from batchline.torch.vectorize.checks import identical
from batchline.torch.vectorize.libraries import PIL, summary_of
from batchline.torch.vectorize.libraries import _geometry as geometry
from batchline.torch.vectorize.libraries import _transforms as moves
from batchline.torch.vectorize.libraries._decoding import image_of, pixels_of
from batchline.torch.vectorize.libraries._draws import Draws
from batchline.torch.vectorize.libraries._passing import load_one, transform_one
from batchline.torch.vectorize.libraries._pictures import (
    Move,
    Picture,
    as_hwc,
    picture_of,
    take_turn,
    tried,
)
from batchline.torch.vectorize.program import Program
from batchline.torch.vectorize.unfinished import passes_on
from batchline.torch.vectorize.values import (
    Call,
    Declined,
    Fixed,
    Value,
    example_of,
    is_constant,
    type_of,
)

_MOVES = {
    "RandomHorizontalFlip": moves.flip,
    "RandomVerticalFlip": moves.flip,
    "CenterCrop": moves.center_crop,
    "RandomCrop": moves.random_crop,
    "Pad": moves.pad,
}
_PILLOW_MOVES = {  # for a tensor, these calculate in another way
    "Resize": moves.resize,
    "RandomResizedCrop": moves.random_resized_crop,
    "Grayscale": moves.grayscale,
}
_TO_TENSOR = {"ToTensor", "PILToTensor", "ToImage"}
_POINTWISE = {"Normalize", "ToDtype", "ConvertImageDtype", "ToPureTensor"}
# These have no effect but their draws, so the program can call them as they are.
_REPEATABLE = {
    *("ColorJitter", "RandomRotation", "RandomAffine", "RandomPerspective", "RandomGrayscale"),
    *("GaussianBlur", "RandAugment", "AutoAugment", "TrivialAugmentWide", "AugMix", "RandomInvert"),
    *("RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    *("RandomEqualize", "RandomApply", "RandomChoice", "Compose", *_MOVES, *_PILLOW_MOVES),
}
_FUNCTIONS = {
    "to_tensor": "ToTensor",
    "pil_to_tensor": "PILToTensor",
    "convert_image_dtype": "ConvertImageDtype",
    "normalize": "Normalize",
    "resize": "Resize",
    "center_crop": "CenterCrop",
}
_METHODS = "forward", "make_params", "transform", "get_params", "_get_params", "_transform"
_PROBE_SIZES = (23, 38), (41, 30)
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def _transform(program: Program, call: Call) -> Value:
    if len(call.args) != 2 or call.options or not isinstance(call.args[0], Fixed):
        raise Declined("a transform is given more than one picture")
    if type_of(call.args[0]).__name__.startswith("Random"):
        program.require_draws()
    transform, given = _settled(program, call.args[0].example), call.args[1]
    name, is_tensor = type(transform).__name__, issubclass(type_of(given), torch.Tensor)
    picture = picture_of(program, given, "CHW" if is_tensor and given.example.ndim > 2 else None)
    PIL.require_plain_mode(picture)
    if getattr(transform, "inplace", False):
        picture = picture.edited(program)
    if picture.axes and (picture.axes == "CHW") != is_tensor and name != "ToPILImage":
        raise Declined("a picture's axes are not in the order that a transform expects")
    if name in _TO_TENSOR or (name in _POINTWISE and is_tensor):
        program.note(name)
        return picture.mapped(transform, "CHW")
    if name == "ToPILImage":
        return PIL.as_image(program, picture, transform(picture.example))
    if picture.axes and not is_tensor:
        raise Declined(f"{name} is given an array")
    if name == "RandomErasing" and is_tensor:
        return _erased(program, picture, transform)
    return _moved(program, picture, transform)


def _settled(program: Program, transform: Any) -> Any:
    """A copy of a transform that is the library's own, with guards on its settings."""
    kind = type(transform)
    if not kind.__module__.startswith("torchvision.transforms."):
        raise Declined(f"{kind.__name__} is not one of torchvision's own transforms")
    for name in (name for name in _METHODS if hasattr(kind, name)):
        is_inherited = name == "get_params" and moves.is_v2(transform)
        if not (is_inherited or is_unpatched(kind, name)) or name in vars(transform):
            raise Declined(f"{kind.__name__}.{name} has been replaced")
        program.binding(f"{{}}.{name} == {{}}", transform, getattr(transform, name))
    for name in vars(transform).keys() - _MODULE_ATTRIBUTES:
        value = example_of(outside.attribute(program, transform, name))
        if isinstance(value, torch.Tensor | np.ndarray):
            program.guard("{}.tolist() == {}", value, value.tolist())
        elif isinstance(value, list | dict):
            program.guard("{} == {}", value, copy.copy(value))
    if inners := [*getattr(transform, "transforms", ())]:
        program.guard("[*{}.transforms] == {}", transform, inners)
    for inner in inners:
        if type(inner).__name__ not in _REPEATABLE:
            raise Declined(f"{kind.__name__} holds {type(inner).__name__}")
        outside.callee(program, inner)
        _settled(program, inner)
    return copy.deepcopy(transform)


def _moved(program: Program, picture: Picture, transform: Any) -> Picture:
    name, is_tensor = type(transform).__name__, bool(picture.axes)
    if name not in _REPEATABLE:
        raise Declined(f"it calls {name}, which is not supported")
    example = tried(transform, picture.example)
    keeps_black = is_tensor and not vars(transform).get("fill") and not picture.table[:, 0].any()
    is_blind = name.endswith("Flip") or (name == "RandomCrop" and not _pads(transform))
    if not (picture.is_bytes or is_blind or (keeps_black and name in _MOVES)):
        raise Declined(f"{name} follows a change of the pixels' values")
    try:
        move, draws = (_MOVES if is_tensor else _MOVES | _PILLOW_MOVES)[name](transform)
        if name == "RandomCrop" and transform.padding:
            pad = moves.pad_before_crop(transform)
            _probe(lambda x, drawn: move(pad(x), drawn), transform, picture)
            picture = picture.changed_together(program, pad)
        else:
            _probe(move, transform, picture)
        program.note(name, draws=draws != 0, heavy=name in _PILLOW_MOVES)
    except (Declined, KeyError, TypeError):
        if not picture.is_bytes or (is_tensor and name not in ("Resize", "RandomResizedCrop")):
            raise Declined(f"{name} is not supported for a tensor") from None
        move, draws = _as_it_is(transform, is_tensor), None
        program.note(f"{name}, a picture at a time", draws=True, heavy=True)
    return picture.moved(program, example, move, draws)


def _pads(transform: Any) -> bool:
    return bool(transform.padding or transform.pad_if_needed)


def _as_it_is(transform: Any, is_tensor: bool) -> Move:
    def move(picture: Any, _: Draws) -> Array:
        pixels = geometry.whole(picture)
        if is_tensor:
            return as_hwc(transform(torch.from_numpy(pixels.copy()).permute(2, 0, 1)), "CHW")
        return pixels_of(transform(image_of(pixels)))

    return move


def _probe(move: Move, transform: Any, picture: Picture) -> None:
    """Shows that the installed torchvision draws the same numbers, and gives the same pixels."""
    channels = len(picture.table) if picture.axes else len(picture.example.getbands())
    sizes = [*_PROBE_SIZES]
    if type(transform).__name__ == "RandomCrop":
        height, width = transform.size
        sizes = [(height + 3, width + 5), (height, width + 2), (height, width)]
    real, generators = _as_it_is(transform, bool(picture.axes)), global_generators()
    for seed, size in enumerate(sizes):
        pixels = np.random.default_rng(seed).integers(0, 256, (*size, channels), np.uint8)
        outcomes: list[Any] = []
        for way in (real, move):
            with preserved_globals():
                torch.default_generator.manual_seed(seed * 3)  # so that one flips, and one does not
                try:
                    outcomes.append(
                        (geometry.whole(way(pixels, Draws())).copy(), generators.save())
                    )
                except Exception:
                    outcomes.append(None)
        if outcomes[1] is not None and not identical(*outcomes):
            raise Declined("this version of torchvision transforms in another way")


def _erased(program: Program, picture: Picture, transform: Any) -> Picture:
    values = transform.value if type(transform.value) in (list, tuple) else [0]
    if picture.patches or picture.example.dtype != torch.float32:
        raise Declined("RandomErasing is used twice, or on something other than float32")
    if len(values) not in (1, len(picture.table)):
        raise Declined("RandomErasing has the wrong number of values")
    example = tried(transform, picture.example.clone())
    program.note("RandomErasing", draws=True)
    return replace(
        picture,
        example=example,
        patches=take_turn(program, picture.turn, *moves.erasing(transform)),
    )


def _functional(program: Program, call: Call) -> Value:
    """Each of these functions takes the arguments of a transform's constructor."""
    picture, *args = call.args
    settings = outside.settled(program, [args, [*call.options.values()]])
    is_plain = all(
        is_constant(x) or (type(x) is Fixed and isinstance(x.example, Enum))
        for x in chain(*settings)
    )
    if call.function.__module__ != "torchvision.transforms.functional" or not is_plain:
        raise Declined(f"{call.function.__name__} is v2's, or is given a setting that varies")
    kind = getattr(sys.modules["torchvision.transforms"], _FUNCTIONS[call.function.__name__])
    args, options = example_of(settings)
    transform = kind(*args, **dict(zip(call.options, options, strict=True)))
    return _transform(program, Call(kind, (Fixed(transform), picture)))


def _load(program: Program, call: Call) -> Picture:
    [path] = *call.args, *call.options.values()
    backend = sys.modules["torchvision"].get_image_backend
    program.guard("{}() == 'PIL'", backend)
    if backend() != "PIL":
        raise Declined("torchvision's image backend is not Pillow")
    module = sys.modules[call.function.__module__]
    if call.function.__name__ != "pil_loader" and not _is_own(
        outside.attribute(program, module, "pil_loader")
    ):
        raise Declined("torchvision's pil_loader has been replaced")
    return PIL.opened(program, path, "RGB")


def _is_own(function: Value) -> bool:
    return summary_of(example_of(function)) is _load


def _standing_in_for(name: str) -> Any:
    @passes_on
    def load(path: Any) -> Any:
        folder = sys.modules["torchvision.datasets.folder"]
        is_pillows = sys.modules["torchvision"].get_image_backend() == "PIL"
        if is_pillows and summary_of(folder.pil_loader) is _load and summary_of(Image.open):
            with suppress(Exception):  # the real one raises in its own words
                if image := load_one(path):
                    return image
        return getattr(folder, name)(path)

    return load


def _compose(self: Any, picture: Any) -> Any:
    for transform in self.transforms:
        picture = transform(picture)
    return picture


SUMMARIES = {
    **{f"{name}.forward": _transform for name in {*_REPEATABLE, *_POINTWISE} - {"Compose"}},
    **{
        f"{name}.forward": _transform
        for name in ("RandomErasing", "Transform", "_RandomApplyTransform")
    },
    **{f"{name}.__call__": _transform for name in (*_TO_TENSOR, "ToPILImage", "RandomChoice")},
    **dict.fromkeys(_FUNCTIONS, _functional),
    "_Image_fromarray": PIL.from_array,
    "default_loader": _load,
    "pil_loader": _load,
}
STAND_INS = {
    "Resize.__call__": transform_one,
    "RandomResizedCrop.__call__": transform_one,
    "default_loader": _standing_in_for("default_loader"),
    "pil_loader": _standing_in_for("pil_loader"),
}
PLAIN_VERSIONS = {"Compose.forward": _compose}
TRANSPARENT = {"Compose.__call__", "Lambda.__call__"}
