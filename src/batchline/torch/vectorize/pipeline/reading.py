"""Reading, before any sample, what the samples will ask of data that nothing can edit.

The keys are only a guess. A sample that asks for another does its own reading.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from batchline.kernels import Indices
from batchline.torch.vectorize.delivery import Delivery
from batchline.torch.vectorize.indexing import integers
from batchline.torch.vectorize.pipeline.lookahead import Lookahead
from batchline.torch.vectorize.pipeline.trace import ARGUMENT, Op, Shortcut, is_as_expected
from batchline.torch.vectorize.program import INDEX, Code, Program
from batchline.torch.vectorize.values import Declined, example_of


class ReadAhead:
    """Called with a batch's rows, it gives what the trace knows as `ready`.

    Attributes:
        reads: For each operation that can be answered from what `__call__` gives.
    """

    def __init__(self, guesses: Lookahead) -> None:
        self._trace, self.program = guesses.trace, Program(ragged=True)
        self._lookahead = Lookahead(self._trace, self.program, {ARGUMENT: INDEX})
        self.reads: dict[Op, Shortcut] = {}
        names, needed, results = set[str](), set(), []
        for op in reversed(self._trace.ops):
            if op in guesses.timeless or (op.condition is None and names.intersection(op.targets)):
                needed.add(op)
                names.update(op.reads)
        for op in filter(needed.__contains__, self._trace.ops):
            if self._lookahead.attempt(op) and op in guesses.timeless:
                with suppress(Declined):
                    results.append(self._add(op))
        self._run = self.program.finish(Code(f"[{', '.join(results)}]"), limited=False)

    def _add(self, op: Op) -> Code:
        lookahead, program, hold = self._lookahead, self.program, self._trace.hold
        keys = [name for name in op.reads if not lookahead.is_fixed(name)]
        if len(op.targets) != 1 or len(keys) > 1:
            raise Declined("it is not one read by one key")
        value, place = lookahead.value(op.targets[0]), len(self.reads)
        fixed = (name for name in op.reads if name not in keys and name[0] == "t")
        conditions = [
            "ready",
            *(is_as_expected(x, hold(example_of(lookahead.value(x)))) for x in fixed),
        ]
        if keys:
            [key], rows = keys, integers(program, lookahead.value(keys[0]))
            conditions += [f"type({key}) in {hold((int, np.int64))}", f"{key} in ready[{place}]"]
            result = program.code(
                "dict(zip({}.tolist(), {}))", rows, Delivery(program).of_each(value)
            )
        else:
            result = Delivery(program).of(value)
        answer = f"ready[{place}].pop({keys[0]})" if keys else f"ready[{place}]"
        self.reads[op] = Shortcut(" and ".join(conditions), answer, bool(keys))
        return result

    def __call__(self, rows: Indices | None) -> list[Any] | None:
        if self.reads and rows is not None:
            with suppress(Exception):
                return self._run(rows, False)  # type: ignore[no-any-return]
        return None
