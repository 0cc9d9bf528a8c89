"""One stream of tokens, read in parallel lanes by a model that carries its state."""

from typing import Any, NoReturn

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Indices, checked_rows
from batchline.sources.base import Source, Work
from batchline.sources.ragged import Ragged
from batchline.sources.series import IGNORED, as_ids, fill_spans, steps_of


class Lanes(Source):
    """A token stream cut into `lanes` consecutive parts, batched as `(inputs, targets)`.

    Each row of a batch continues where the same row of the batch before it stopped, so a recurrent
    model can carry its state. The targets are the inputs one token later, and both are int64. Row
    `k * lanes + j` of the source is window `k` of lane `j`.

    Args:
        tokens: A flat array, tensor or list of ids. Arrays are not copied, and may be mapped.
        lanes: The batch size, times the number of ranks if the loader shards.
        length: Tokens in each row of a batch.
        keep_tail: False makes `(len(tokens) // lanes - 1) // length` full steps and leaves the
            rest out. True makes every token but the first a target exactly once, and pads the last
            step: inputs with 0, targets with -100.

    Examples:
        >>> lanes = Lanes(range(14), lanes=2, length=3)
        >>> inputs, targets = lanes.take([2, 3])  # the second step
        >>> inputs.tolist(), targets.tolist()
        ([[3, 4, 5], [10, 11, 12]], [[4, 5, 6], [11, 12, 13]])

    A loader that shuffles, skips rows or has another batch size would break the lanes, and raises.
    """

    def __init__(self, tokens: Any, *, lanes: int, length: int, keep_tail: bool = False) -> None:
        if isinstance(tokens, Ragged):
            raise TypeError(
                "Lanes reads one flat stream. Join these sequences with np.concatenate(list(...)), "
                "or keep them apart with Packed."
            )
        self._tokens = as_ids("tokens", steps_of("tokens", tokens))
        self.lanes = lanes = whole_number("lanes", lanes)
        self.length = length = whole_number("length", length)
        self.keep_tail = bool(keep_tail)
        size = len(self._tokens)
        needed = 2 if keep_tail else lanes * (length + 1)
        if size < needed:
            advice = "" if keep_tail else " Use fewer lanes, a shorter length or keep_tail=True."
            raise ValueError(
                f"{size:,} tokens are too few for one step of lanes={lanes} and length={length}, "
                f"which needs {needed:,}.{advice}"
            )
        # Lane j's inputs lie between bounds j and j + 1.
        if keep_tail:
            self._bounds = np.arange(lanes + 1, dtype=np.int64) * (size - 1) // lanes
            self.steps = -(-int(np.diff(self._bounds).max()) // length)
        else:
            self._bounds = np.arange(lanes + 1, dtype=np.int64) * (size // lanes)
            self.steps = (size // lanes - 1) // length

    def __len__(self) -> int:
        return self.steps * self.lanes

    def take(self, indices: Indices) -> tuple[Any, Any]:
        steps, lanes = np.divmod(checked_rows(indices, len(self)), self.lanes)
        starts = self._bounds[lanes] + steps * self.length
        tokens, finish = self._tokens.store, self._tokens.finish
        if self.keep_tail:
            sizes = np.minimum(self._bounds[lanes + 1] - starts, self.length)
            places, shape = np.arange(len(starts)) * self.length, (len(starts), self.length)
            inputs = fill_spans(tokens, starts, sizes, places, shape, 0)
            targets = fill_spans(tokens, starts + 1, sizes, places, shape, IGNORED)
        else:
            inputs = tokens.windows(starts, self.length)
            targets = tokens.windows(starts + 1, self.length)
        return finish(inputs), finish(targets)

    def select(self, indices: Any) -> NoReturn:
        """Refused: a lane's rows only make sense together, and in order."""
        raise TypeError(
            "selecting or splitting rows would break the lanes. Slice the tokens instead, and "
            "make a Lanes of each part."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.steps:,} steps, {self.lanes} × {self.length}>"

    def _row_settings(self) -> list[str]:
        return [f"Lanes(lanes={self.lanes}, length={self.length}, keep_tail={self.keep_tail})"]

    def _work(self) -> Work:
        return Work.GATHER

    def _check_loader(self, *, rows_per_step: int | None, sequential: bool, skipping: bool) -> None:
        if not sequential:
            raise ValueError(
                "Lanes must be read in order, since each batch continues the one before it. Do not "
                "shuffle, sample or select its rows. For shuffled text, use Windows."
            )
        if rows_per_step != self.lanes:
            raise ValueError(
                f"this Lanes has lanes={self.lanes}, but batch_size * world_size is "
                f"{rows_per_step}. Make them equal, so that each row continues its own lane."
            )
        if skipping:
            raise ValueError(
                "a skipped row would shift the lanes after it: use on_error='raise' with Lanes"
            )
