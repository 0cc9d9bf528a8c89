"""Running the user's `transform` on one image, and noticing if it has no effect."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from batchline.errors import annotate, warn
from batchline.kernels import Array
from batchline.seeding import RngContext, rng
from batchline.tensors import is_tensor

# torchvision's steps that take an array. The others refuse it (v1) or hand it on untouched (v2).
_STEPS_FOR_ARRAYS = ("Identity", "Lambda", "ToImage", "ToPILImage", "ToTensor")
_V2 = "torchvision.transforms.v2"
_WATCHED_CALLS = 16
_PATIENCE = 64  # a transform that applies one time in ten sits out this many one time in 850


class Transform:
    """A function of one image, which is given the kind of image that it can work on."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self._needs_pillow = function, _needs_pillow(function)
        self._unchanged: int | None = 0  # images so far, or None once there is no more to say
        self._calls_to_watch = _WATCHED_CALLS

    def __call__(self, pixels: Array, context: RngContext, name: str) -> Array:
        from PIL import Image

        # The key is drawn, so that a second view of the row differs, and drawn on every executor.
        key = int(rng().random() * 2**53)
        if context.seeds_globals:
            RngContext(key).seed_globals()
        given: Any = pixels.copy()
        if self._needs_pillow:
            given = Image.fromarray(given[..., 0] if given.shape[2] == 1 else given)
        try:
            returned = self._call(given)
        except Exception as error:
            annotate(error, f"(in the transform of {name})")
            raise
        result = np.asarray(returned.numpy() if is_tensor(returned) else returned)
        if result.ndim == 2:
            result = result[..., None]
        if (result.dtype, result.shape) != (pixels.dtype, pixels.shape):
            raise ValueError(
                f"transform must return uint8 of shape {pixels.shape}, as it was given, but for "
                f"{name} it returned {type(returned).__name__} ({result.dtype}, {result.shape}). "
                "Leave resizing and normalising to the options of Images."
            )
        self._count_unchanged(pixels, result)
        return result

    def _call(self, image: Any) -> Any:
        """The first few calls are watched for a v2 step, however deep, that is given an array."""
        if self._calls_to_watch <= 0 or _V2 not in sys.modules or sys.getprofile() is not None:
            return self._function(image)
        self._calls_to_watch -= 1
        idle: list[str] = []

        def on_event(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and (name := _idle_step(frame)):
                idle.append(name)

        sys.setprofile(on_event)  # for this thread alone, unlike torch's hooks
        try:
            result = self._function(image)
        finally:
            sys.setprofile(None)
        if idle:
            self._calls_to_watch, self._unchanged = 0, None
            warn(
                f"In the transform of Images, v2.{idle[0]} is given a NumPy array, and so does "
                "nothing. Put v2.ToPILImage() before it, or give it PIL.Image.fromarray(pixels)."
            )
        return result

    def _count_unchanged(self, pixels: Array, result: Array) -> None:
        if (count := self._unchanged) is None:
            return
        if not np.array_equal(pixels, result):
            self._unchanged = None
        elif count + 1 < _PATIENCE:
            self._unchanged = count + 1
        else:
            self._unchanged = None
            warn(
                f"The transform of Images has changed none of its first {_PATIENCE} images. Unless "
                "it is meant to apply that rarely, check that it returns its result."
            )


def _idle_step(frame: FrameType) -> str | None:
    """The name of the v2 step that this frame runs, if it is about to pass over an array."""
    if frame.f_code.co_name != "forward" or not frame.f_globals.get("__name__", "").startswith(_V2):
        return None
    step, inputs = frame.f_locals.get("self"), frame.f_locals.get("inputs")
    if hasattr(step, "transforms") or not _needs_pillow(step):
        return None
    return type(step).__name__ if inputs and isinstance(inputs[0], np.ndarray) else None


def _needs_pillow(step: Any) -> bool:
    """Whether the first step to see the image is one of torchvision's that takes no array."""
    kind = type(step)
    is_torchvisions = kind.__module__.startswith("torchvision.transforms")
    if is_torchvisions and hasattr(step, "transforms"):
        return any(map(_needs_pillow, list(step.transforms)[:1]))
    if (kind.__module__, kind.__name__) == ("torch.nn.modules.container", "Sequential"):
        return any(map(_needs_pillow, list(step)[:1]))
    return is_torchvisions and kind.__name__ not in _STEPS_FOR_ARRAYS
