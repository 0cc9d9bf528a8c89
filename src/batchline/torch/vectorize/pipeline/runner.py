"""Following a plan batch by batch: checking it, and giving it up when it no longer fits."""

import copy
from typing import Any

import numpy as np

from batchline.diagnostics.outline import Outline
from batchline.engine.spec import BatchProgram, SlowWay
from batchline.generators import global_generators, preserved_globals
from batchline.kernels import Indices
from batchline.steps import Keys, as_rows
from batchline.torch.vectorize.checks import MAX_ANALYSES, Backoff, identical, is_too_often
from batchline.torch.vectorize.pipeline.plan import Caution, Plan, Planner
from batchline.torch.vectorize.pipeline.split import Harvest
from batchline.torch.vectorize.pipeline.trace import ARGUMENT, Variables
from batchline.torch.vectorize.values import ARRAYS

_MAX_EXAMPLES, _MAX_EXAMPLE_BYTES = 8, 16 << 20
_CHANGED = (
    "While this batch was read, the dataset changed a setting of something that it calls, such as "
    "a tokenizer, and some of those calls had been put off. Pass vectorize=False."
)


class Kept:
    """What a loader knows of its pipeline from one epoch to the next.

    Attributes:
        plan: None until some samples have been read, if it cannot be made without.
    """

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.dataset, self.collate_fn, self.backoff = dataset, collate_fn, Backoff()
        self._caution = Caution.NONE
        self.renew()

    def begin_epoch(self) -> None:
        if self.is_given_up:
            if self.backoff.is_over():
                self._caution = Caution.NONE
                self.renew()
        elif self.plan and not self.plan.holds():
            self.renew()
        elif self.plan and self.plan.checks.begin_epoch():
            self.reconsider()

    def renew(self) -> None:
        self.planner = Planner(self.dataset, self.collate_fn, self._caution)
        self.plan, self.is_given_up = self.planner.pure, False

    def reconsider(self) -> None:
        """A file that is opened on first use, for one, stands in the way only until then."""
        if not (self.plan and self.plan.is_pure) and not self.planner.obstacle_stands():
            planner = Planner(self.dataset, self.collate_fn, self._caution)
            self.planner.obstacle_stands = planner.obstacle_stands
            self.plan = planner.pure or self.plan

    def note_irregular(self, plan: Plan, reason: str) -> None:
        plan.irregular += 1
        if plan is not self.plan or not is_too_often(plan.irregular, plan.checks.batches):
            return
        if self._caution is Caution.SAMPLES_VARY or self.collate_fn is None:
            self.give_up(f"too many batches are irregular: {reason}")
        else:
            self._caution = Caution(self._caution + 1)
            self.renew()

    def give_up(self, reason: str) -> None:
        self.plan, self.is_given_up = Plan(Outline(reason)), True
        self.backoff.fail()


class Pipeline(BatchProgram):
    """One epoch's use of what is `kept`."""

    def __init__(self, kept: Kept) -> None:
        self._kept, self._frozen = kept, False
        self._analyses = 0

    @property
    def outline(self) -> Outline:
        plan = self._kept.plan
        return plan.outline if plan else Outline(self._kept.planner.reason)

    @property
    def is_idle(self) -> bool:
        plan = self._kept.plan
        return plan is not None and plan.run is None and plan.split is None

    @property
    def is_light(self) -> bool:
        return bool(self._kept.plan and self._kept.plan.is_light)

    @property
    def draws(self) -> bool:
        return bool(self._kept.plan and self._kept.plan.draws)

    @property
    def is_checked(self) -> bool:
        return bool(self._kept.plan and not self._kept.plan.checks.is_due)

    @property
    def wants_trial(self) -> bool:
        plan = self._kept.plan
        return bool(plan and plan.is_costly and plan.checks.is_due)

    def freeze(self) -> None:
        self._kept, self._frozen = copy.copy(self._kept), True  # other iterators may plan anew

    def gather(self, keys: Keys) -> Any:
        plan = self._kept.plan
        if plan is None or not plan.is_light or plan.draws or plan.checks.is_due:
            return None
        assert plan.run and plan.ending
        try:
            rows = keys if type(keys) is np.ndarray and keys.dtype == np.int64 else as_rows(keys)
            outputs = None if rows is None or not len(rows) else plan.run(rows, self._frozen)
        except Exception:
            return None
        if outputs is None:
            return None
        plan.checks.count_batch()
        return plan.ending.finish(outputs, list)[0]

    def load(self, keys: Keys, slow: SlowWay) -> Any:
        plan, rows = self._kept.plan, as_rows(keys)
        if plan and not plan.is_pure and not plan.holds():
            plan = self._replan()
        if plan is None:
            return self._survey(slow)
        if plan.is_pure and (rows is None or not len(rows)):
            return slow.collate(slow.read())
        is_check = plan.checks.is_due and (not self._frozen or plan.holds())
        plan.checks.count_batch()
        if plan.draws_in_reading:
            harvest, outputs = self._run_drawing(plan, rows, slow, is_check)
        else:
            harvest = self._read(plan, rows, slow, is_check)
            outputs = self._run(plan, rows, harvest, is_check)
        if outputs is None:
            return slow.collate(harvest.samples())
        if is_check:
            return self._compare(plan, outputs, harvest.samples(), slow)
        assert plan.ending
        batch, was_used = slow.collate_with(plan.ending.finish, outputs, harvest.samples)
        if not was_used:
            self._kept.note_irregular(plan, "the collate_fn goes different ways")
        return batch

    def _run_drawing(
        self, plan: Plan, rows: Indices | None, slow: SlowWay, is_check: bool
    ) -> tuple[Harvest, Any]:
        """The draws are the only effects, so they can be undone to read the real samples."""
        generators = global_generators()
        before = generators.save()
        outputs = self._run(plan, rows, Harvest([slow], slow.read), is_check)
        if outputs is not None and not is_check:

            def read_again() -> Any:
                with preserved_globals():
                    generators.restore(before)
                    return slow.read()

            return Harvest([], read_again), outputs
        after = generators.save()
        generators.restore(before)
        samples = slow.read()
        if outputs is not None and not identical(after, generators.save()):
            self._kept.give_up("the program draws other random numbers than the real code")
            outputs = None
        return Harvest([], lambda: samples), outputs

    def _read(self, plan: Plan, rows: Indices | None, slow: SlowWay, is_check: bool) -> Harvest:
        if plan.is_pure:
            return Harvest([], slow.read)
        if plan.split:
            return (plan.split.carefully if is_check else plan.split.quickly)(slow.read, rows)
        samples = slow.read()
        is_plain = type(samples) is list and samples
        return Harvest([*zip(samples)] if is_plain else None, lambda: samples)

    def _run(self, plan: Plan, rows: Indices | None, harvest: Harvest, is_check: bool) -> Any:
        """The program's results, or None if this batch is to be finished the slow way."""
        if not harvest.agrees:
            self._kept.give_up("a quicker way to read or to tokenize differs from the real one")
            return None
        if harvest.rows is None or (not plan.is_pure and not harvest.rows):
            return self._kept.note_irregular(plan, "samples are read in different ways")
        if plan.run is None:
            plan.checks.passed(len(harvest.rows))
            return None
        try:
            if plan.is_pure and rows is not None:
                outputs = plan.run(rows, self._frozen and not is_check, harvest.rows)
            else:
                given = [*map(list, zip(*harvest.rows, strict=True))]
                outputs = plan.run(np.arange(len(harvest.rows)), False, given)
        except Exception as error:
            return self._kept.note_irregular(plan, str(error))
        if outputs is None:
            self._replan()
            if not (is_check or plan.still_deferrable()):
                raise RuntimeError(_CHANGED)
        return outputs

    def _compare(self, plan: Plan, outputs: Any, samples: list[Any], slow: SlowWay) -> Any:
        assert plan.ending
        count = len(samples)
        if self._kept.collate_fn is None:
            batch = slow.collate(samples)
            agrees: bool | None = identical(outputs[0], batch)
        else:
            batch, agrees = slow.collate_with(plan.ending.compare, outputs, samples)
        if agrees:
            plan.checks.passed(count)
        elif agrees is None:
            self._kept.note_irregular(plan, "the collate_fn goes different ways")
        else:
            self._kept.give_up("a batch differs from the one made sample by sample")
        return batch

    def _survey(self, slow: SlowWay) -> Any:
        """Makes a batch the slow way, and a plan from what that shows."""
        kept, examples = self._kept, list[Variables]()
        trace = kept.planner.trace()

        def get(key: Any) -> Any:
            assert trace
            variables = {ARGUMENT: key}
            if trace.run(variables) and _has_room(examples):
                examples.append(variables)
            return trace.evaluate(trace.result, variables)

        samples = slow.read(get if trace else None)
        kept.reconsider()
        if kept.plan is None and trace and not examples:  # the first sample has changed the way
            self._replan()
        elif kept.plan is None:
            is_plain = type(samples) is list and samples
            kept.plan = (
                kept.planner.from_examples(samples[0], examples) if is_plain else Plan(self.outline)
            )
        return slow.collate(samples)

    def _replan(self) -> Plan | None:
        self._analyses += 1
        if self._analyses < MAX_ANALYSES:
            self._kept.renew()
        else:
            self._kept.give_up("the dataset or the collate_fn keeps changing during the epoch")
        return self._kept.plan


def _has_room(examples: list[Variables]) -> bool:
    """Examples keep all that their samples were made of, which for a video is a lot."""
    arrays = (x for variables in examples for x in variables.values() if type(x) in ARRAYS)
    return len(examples) < _MAX_EXAMPLES and sum(x.nbytes for x in arrays) < _MAX_EXAMPLE_BYTES
