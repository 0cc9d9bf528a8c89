"""The list of pipelines."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.pipelines.data import Data

Make = Callable[[Data], dict[str, Any]]


class Pipeline(NamedTuple):
    """One way to load.

    Attributes:
        make: Gives the loader's `dataset`, and any other arguments.
        target: The least speed-up over torch without workers.
        needs: A package that may not be installed.
    """

    title: str
    make: Make
    target: float
    needs: str | None

    def arguments(self, data: Data) -> dict[str, Any]:
        return {"batch_size": 32, "shuffle": True} | self.make(data)


PIPELINES: dict[str, Pipeline] = {}


def pipeline(title: str, target: float = 0.97, needs: str | None = None) -> Callable[[Make], Make]:
    def add(make: Make) -> Make:
        PIPELINES[make.__name__] = Pipeline(title, make, target, needs)
        return make

    return add
