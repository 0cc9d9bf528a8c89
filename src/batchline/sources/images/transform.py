"""Running the user's `transform` on one image, and noticing if it has no effect."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchline.errors import annotate, warn
from batchline.kernels import Array
from batchline.seeding import RngContext, rng
from batchline.tensors import is_tensor

# torchvision's steps that take an array. The others refuse it (v1) or hand it on untouched (v2).
_STEPS_FOR_ARRAYS = ("Identity", "Lambda", "ToImage", "ToPILImage", "ToTensor")
_PATIENCE = 64  # a transform that applies one time in ten sits out this many one time in 850


class Transform:
    """A function of one image, which is given the kind of image that it can work on."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self._needs_pillow = function, _needs_pillow(function)
        self._unchanged: int | None = 0  # images so far, or None once there is no more to say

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
            returned = self._function(given)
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
        self._watch(pixels, result)
        return result

    def _watch(self, pixels: Array, result: Array) -> None:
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
                "it is meant to apply that rarely, check that it returns its result. torchvision's "
                "v2 transforms ignore NumPy arrays: inside a function, give them "
                "PIL.Image.fromarray(pixels)."
            )


def _needs_pillow(step: Any) -> bool:
    """Whether the first step to see the image is one of torchvision's that takes no array."""
    kind = type(step)
    is_torchvisions = kind.__module__.startswith("torchvision.transforms")
    if is_torchvisions and hasattr(step, "transforms"):
        return any(map(_needs_pillow, list(step.transforms)[:1]))
    if (kind.__module__, kind.__name__) == ("torch.nn.modules.container", "Sequential"):
        return any(map(_needs_pillow, list(step)[:1]))
    return is_torchvisions and kind.__name__ not in _STEPS_FOR_ARRAYS
