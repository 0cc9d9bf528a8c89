"""Python imports this as it starts, under `batchline run`.

It imports neither torch nor NumPy, since a program may set their environment variables first. It
may be run by another Python, which has no batchline.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType


class _AfterTorch:
    """A finder that finds nothing new, and only has torch's import end with `install`."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader and find_spec("batchline"):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _install()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _install() -> None:
    wishes = os.environ.get("BATCHLINE_RUN", "").split(",")
    if "install" in wishes:
        # Not from the package above it, whose own import may be what has brought torch in.
        install = import_module("batchline.torch.installed").install
        install("check" in wishes, report="report" in wishes)


def _give_way() -> None:
    """Leaves the path as it would have been, and runs the `sitecustomize` that this one hides."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


if "torch" in sys.modules:
    _install()
sys.meta_path.insert(0, _AfterTorch())
_give_way()
