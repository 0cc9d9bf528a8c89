"""Sequences of varying length, padded as they are batched."""

import operator
import sys
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Array, Gather, Indices, Sequences, Store
from batchline.sources.base import (
    Source,
    Work,
    narrowed,
    not_comparable,
    of_rows,
    reads_like,
    selected_rows,
)
from batchline.sources.buffer import Buffer, encode_item
from batchline.sources.exact import exact_array
from batchline.sources.flattening import (
    cast_steps,
    checked_offsets,
    concatenate,
    is_torch_dtype,
    offsets_of,
    plain,
)
from batchline.sources.layout import Path
from batchline.sources.mapped import by_reference
from batchline.structure import Padded
from batchline.tensors import is_tensor, loaded_torch

Side = Literal["right", "left"]


class Ragged(Source):
    """Sequences in one flat buffer, batched as `Padded(values, lengths, mask)`.

    Args:
        sequences: Lists, arrays or tensors of shape (time,) or (time, features...). They are
            copied once; `from_flat` copies nothing.
        pad_value: What fills the rest of a short row.
        dtype: The dtype of a batch. By default the data's: int64 for Python ints, float64 for
            Python floats.
        max_length: Keep only the first `max_length` steps of each row.
        side: Where the padding goes.
        pad_to_multiple_of: Round a batch's width up to a multiple of this, even past `max_length`.

    Examples:
        >>> batch = Ragged([[1, 2, 3], [4]]).take([0, 1])
        >>> batch.values.tolist(), batch.lengths.tolist()
        ([[1, 2, 3], [4, 0, 0]], [3, 1])
    """

    _multiple = 1  # in pickles of the first release
    _indices: Indices | None = None  # set in a view
    __eq__, __hash__ = not_comparable, object.__hash__

    def __init__(
        self,
        sequences: Iterable[Any],
        *,
        pad_value: Any = 0,
        dtype: Any = None,
        max_length: int | None = None,
        side: Side = "right",
        pad_to_multiple_of: int = 1,
    ) -> None:
        rows = list(sequences)
        offsets = offsets_of(rows)
        values = concatenate(rows, offsets)
        if is_tensor(values):
            values = plain(values)
        if dtype is not None:
            values = cast_steps(values, dtype, offsets)
        self._set_up(Buffer([values]), [offsets], pad_value, max_length, side, pad_to_multiple_of)

    @classmethod
    def from_flat(
        cls,
        values: Any,
        offsets: Any,
        *,
        pad_value: Any = 0,
        dtype: Any = None,
        max_length: int | None = None,
        side: Side = "right",
        pad_to_multiple_of: int = 1,
    ) -> Self:
        """Sequences whose row `i` is `values[offsets[i] : offsets[i + 1]]`.

        `values` may be memory-mapped. It is copied only for a `dtype` that could lose information.
        The options are those of `Ragged`.
        """
        values = plain(values) if is_tensor(values) else exact_array(values)
        if values.ndim == 0:
            raise ValueError("values must be an array of steps, not a single number")
        offsets = checked_offsets(offsets, len(values))
        if dtype is not None and (
            is_tensor(values) or is_torch_dtype(dtype) or not np.can_cast(values.dtype, dtype)
        ):
            values, dtype = cast_steps(values, dtype, offsets), None
        padding = pad_value, max_length, side, pad_to_multiple_of
        return cls._from_chunks(Buffer([values], dtype), [offsets], *padding)

    @classmethod
    def _from_chunks(
        cls,
        values: Buffer,
        offsets: list[Array],
        pad_value: Any = 0,
        max_length: int | None = None,
        side: Side = "right",
        pad_to_multiple_of: int = 1,
    ) -> Self:
        """Sequences with one array of offsets for each chunk of `values`. Reads neither."""
        self = cls.__new__(cls)
        self._set_up(values, offsets, pad_value, max_length, side, pad_to_multiple_of)
        return self

    def _set_up(
        self,
        values: Buffer,
        offsets: list[Array],
        pad_value: Any,
        max_length: Any,
        side: Side,
        multiple: Any,
    ) -> None:
        if side not in ("right", "left"):
            raise ValueError(f"side must be 'right' or 'left', not {side!r}")
        if values.dtype.kind not in "biufc":
            raise TypeError(
                f"Ragged holds numbers, not {values.dtype}. Turn words into ids with a Vocabulary."
            )
        self._values, self._offsets = values, offsets
        self._sequences = Sequences(values.store, offsets)
        self._rows: Indices | None = None  # set in a view
        self._fill = encode_item("pad_value", pad_value, values.tensor_dtype or values.dtype)
        self._casts = values.gathered_dtype != values.dtype
        limit = sys.maxsize if max_length is None else whole_number("max_length", max_length)
        self._limit = min(limit, sys.maxsize)
        self._left = side == "left"
        self._multiple = whole_number("pad_to_multiple_of", multiple)

    def __len__(self) -> int:
        return len(self._sequences if self._rows is None else self._rows)

    @property
    def lengths(self) -> Indices:
        """The length of each row, after `max_length`."""
        return self._spans(np.arange(len(self)))[1]

    def take(self, indices: Indices) -> Padded:
        if self._rows is not None:
            indices = self._stored_rows(indices)
        pad = self._pad_and_cast if self._casts else self._pad
        values, lengths, mask = pad(indices, self._fill)
        if self._values.tensor_dtype is not None:
            from_numpy = loaded_torch().from_numpy
            lengths, mask = from_numpy(lengths), from_numpy(mask)
        return tuple.__new__(Padded, (self._values.finish(values), lengths, mask))

    def select(self, indices: Any) -> Self:
        if not reads_like(self, Ragged):
            # The override may keep data of its own, so it must go on seeing its own row numbers.
            return super().select(indices)  # type: ignore[return-value]
        view: Self = narrowed(self, selected_rows(indices, len(self)))
        return view

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int and (several := self._several(index)) is not None:
            return several
        starts, lengths = self._spans([operator.index(index)])
        return self._values.finish(self._values.store.windows(starts, lengths[0])[0])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} rows, {self._values.dtype}>"

    def _gather(self, tensors: bool) -> Gather | None:
        if (finish := self._values.finisher(tensors)) is None or self._casts or self._multiple > 1:
            return None
        rest = loaded_torch().from_numpy if tensors or self._values.tensor_dtype else None
        settings = self._fill, self._limit, self._left
        return of_rows(Gather.padded(self._sequences, *settings, finish, rest, Padded), self._rows)

    def _pad(self, indices: Any, fill: bytes) -> tuple[Any, ...]:
        """The values, lengths and mask of these stored rows."""
        if self._multiple == 1:
            return self._sequences.pad(indices, fill, self._limit, self._left)
        starts, lengths = self._sequences.spans(indices)
        np.minimum(lengths, self._limit, out=lengths)
        count, longest, steps = len(lengths), int(lengths.max(initial=0)), self._values
        width = longest + -longest % self._multiple
        values = np.full(
            (count * width, *steps.row_shape), np.frombuffer(fill, steps.gathered_dtype)[0]
        )
        places = np.arange(count) * width + (width - lengths if self._left else 0)
        steps.store.copy_spans(starts, lengths, places, values)
        mask = np.arange(width)[:: -1 if self._left else 1] < lengths[:, None]
        return values.reshape(count, width, *steps.row_shape), lengths, mask

    def _pad_and_cast(self, indices: Any, fill: bytes) -> tuple[Any, ...]:
        """Fills after the cast, since the stored dtype may not hold the pad value."""
        zero = bytes(self._values.gathered_dtype.itemsize)
        values, lengths, mask = self._pad(indices, zero)
        values = values.astype(self._values.dtype)
        values[~mask] = np.frombuffer(fill, values.dtype)[0]
        return values, lengths, mask

    def _spans(self, indices: Any) -> tuple[Indices, Indices]:
        """Where these rows start in `_values`, and their lengths."""
        starts, lengths = self._sequences.spans(self._stored_rows(indices))
        return starts, np.minimum(lengths, self._limit, out=lengths)

    def _stored_rows(self, indices: Any) -> Any:
        return indices if self._rows is None else Store([self._rows]).take(indices)

    def _layout(self, path: Path) -> dict[str, Any]:
        fill = self._values.finish(np.frombuffer(self._fill, self._values.dtype).copy())
        options = {"pad_value": fill.item(), "side": "left" if self._left else "right"}
        return options | ({"pad_to_multiple_of": self._multiple} if self._multiple > 1 else {})

    def _origin(self) -> Indices | None:
        return self._indices

    def _work(self) -> Work:
        return Work.GATHER

    def __copy__(self) -> Self:
        clone = type(self).__new__(type(self))
        vars(clone).update(vars(self))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_offsets": by_reference(self._offsets), "_sequences": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._sequences = Sequences(self._values.store, self._offsets)
