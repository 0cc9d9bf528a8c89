"""Making a batch to look at, and leaving no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from batchline.audience import restored
from batchline.engine.fetch import Place
from batchline.engine.progress import Progress
from batchline.engine.result import result_of
from batchline.engine.schedule import Lineage, Schedule
from batchline.engine.spec import Recipe, Spec
from batchline.engine.streams import is_running
from batchline.engine.worker import open_fetcher
from batchline.generators import preserved_globals
from batchline.introspection import held_objects, is_generator, preserved


def first_batch(spec: Spec, schedule: Schedule, progress: Progress) -> Any:
    recipe = spec.recipe
    if recipe.stream and is_running(recipe.dataset):
        raise TypeError("cannot peek at an iterator without using up its rows: pass a reader")
    trial = Progress(*progress.position)
    trial.resumed = progress.resumed
    with without_trace(recipe):
        schedule.announce(spec, trial, Lineage())
        agenda = schedule.preview(spec, trial.upcoming)
        task = next(agenda.tasks, None)
        result = task and result_of(open_fetcher(recipe, agenda.epoch, Place.CALLER).fetch(task))
    if result is None or result.ended:
        raise ValueError("there is no batch to peek at: the epoch is empty")
    return result.batch


@contextmanager
def without_trace(recipe: Recipe) -> Iterator[None]:
    """On leaving, put back the random generators, and whatever has been told an epoch."""
    held = held_objects((recipe.dataset, recipe.collate_fn, recipe.transform))
    own = [value for _, value in held if is_generator(value)]
    with preserved_globals(), preserved(own), restored(recipe.audience):
        for listener in recipe.audience.listeners:
            listener.teller = None  # nobody else sees what it is told here
        yield
