"""Columns for what Arrow stores and a NumPy array cannot: bits, gaps, codes and nested values."""

import bisect
import json
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchline.kernels import Array, Indices, checked_rows
from batchline.sources.arrow_types import holds, is_json
from batchline.sources.base import Column, Source, Work
from batchline.sources.buffer import Buffer
from batchline.sources.mapped import by_reference
from batchline.sources.strings import Strings


class Mappings:
    """Files that `map_file` has mapped, and that Arrow buffers may point into."""

    def __init__(self, files: Iterable[Array] = ()) -> None:
        self._files = sorted(files, key=lambda file: file.ctypes.data)
        self._starts = [file.ctypes.data for file in self._files]

    def __bool__(self) -> bool:
        return bool(self._files)

    def view(self, buffer: Any, dtype: Any = np.uint8) -> Array:
        """An Arrow buffer as an array. Within a mapped file, it can be pickled `by_reference`."""
        dtype = np.dtype(dtype)
        if buffer is None or not buffer.size:
            return np.empty(0, dtype)
        count = buffer.size // dtype.itemsize
        if place := bisect.bisect_right(self._starts, buffer.address):
            file, start = self._files[place - 1], buffer.address - self._starts[place - 1]
            if start + buffer.size <= len(file):
                return np.ndarray(count, dtype, file, start)
        return np.frombuffer(buffer, dtype, count)


class Bits(Column):
    """Booleans, eight to a byte. Chunk `i` holds `lengths[i]` of them, from bit `offsets[i]`."""

    def __init__(self, packed: Buffer, offsets: Sequence[int], lengths: Sequence[int]) -> None:
        self._packed, self._ends = packed, np.cumsum(lengths)
        sizes = np.array([len(chunk) for chunk in packed.chunks])
        self._shifts = 8 * (np.cumsum(sizes) - sizes) + offsets - (self._ends - lengths)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def take(self, indices: Indices) -> Any:
        rows = checked_rows(indices, len(self))
        bits = rows + self._shifts[self._ends.searchsorted(rows, "right")]
        return (self._packed.store.take(bits >> 3) >> (bits & 7) & 1).astype(bool)

    def _work(self) -> Work:
        return Work.GATHER


class Nullable(Column):
    """Numbers or times with gaps, which batch as NaN or NaT. Integers and bools become float64."""

    def __init__(self, values: Source, present: Column) -> None:
        self.values, self.present = values, present

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: Indices) -> Any:
        batch = self.values.take(indices)
        if batch.dtype.kind in "biu":
            batch = batch.astype(np.float64)
        batch[~self.present.take(indices)] = "NaT" if batch.dtype.kind in "mM" else np.nan
        return batch

    def _work(self) -> Work:
        return Work.GATHER


class Coded(Column):
    """Text as codes into a dictionary. Those of chunk `i` count within `spans[i]` of `entries`."""

    def __init__(self, entries: Strings, codes: Buffer, spans: Array, present: Bits | None) -> None:
        self._entries, self._codes, self._spans, self._present = entries, codes, spans, present
        self._ends = np.cumsum([*map(len, codes.chunks)])
        self.binary = entries.binary

    def __len__(self) -> int:
        return len(self._codes)

    def take(self, indices: Indices) -> list[Any]:
        rows = checked_rows(indices, len(self))
        if self._present is None:
            return self._decode(rows)
        present = self._present.take(rows)
        texts = iter(self._decode(rows[present]))
        return [next(texts) if here else None for here in present.tolist()]

    def _decode(self, rows: Indices) -> list[Any]:
        first, end = self._spans[self._ends.searchsorted(rows, "right")].T
        codes = first + self._codes.store.take(rows).astype(np.int64)
        if ((codes < first) | (codes >= end)).any():
            raise ValueError("a code lies outside its dictionary: the Arrow data is damaged")
        return self._entries.take(codes)

    def _work(self) -> Work:
        return Work.GATHER


class Objects(Column):
    """Arrow values of any type, batched as a list of Python values."""

    def __init__(self, chunks: list[Any], mappings: Mappings | None = None) -> None:
        self._chunks, self._mappings = chunks, mappings or Mappings()
        self._starts = np.cumsum([0, *map(len, chunks)])
        self._checked: set[int] = set()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: Indices) -> Any:
        kind, runs = self._chunks[0].type, self.runs(indices)
        values = [value for run in runs for value in _python_values(run)]
        return [_decoded(value, kind) for value in values] if holds(kind, _is_packed) else values

    def runs(self, indices: Any) -> list[Any]:
        """These rows, as slices of chunks. Arrow's own `take` would first join all the chunks."""
        rows = checked_rows(indices, len(self))
        numbers = self._starts.searchsorted(rows, "right") - 1
        for number in set(numbers.tolist()) - self._checked:
            self._chunks[number].validate(full=True)  # Arrow trusts offsets; a file may be damaged
            self._checked.add(number)
        rows = rows - self._starts[numbers]
        firsts = np.flatnonzero(
            (np.diff(rows, prepend=-2) != 1) | (np.diff(numbers, prepend=0) != 0)
        )
        runs = np.column_stack([numbers[firsts], rows[firsts], np.diff(firsts, append=len(rows))])
        slices = [self._chunks[number].slice(row, count) for number, row, count in runs.tolist()]
        return slices or [self._chunks[0].slice(0, 0)]

    def _work(self) -> Work:
        return Work.GATHER

    def __reduce__(self) -> tuple[Any, ...]:
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(self._chunks, 5, buffer_callback=buffers.append)
        views = [self._mappings.view(pa.py_buffer(buffer)) for buffer in buffers]
        return _objects_from, (outline, by_reference(views))


def _python_values(array: Any) -> Any:
    return (array.storage if is_json(array.type) else array).to_pylist()


def _is_packed(kind: Any) -> bool:
    """Whether pyarrow gives values of this type as they are stored: as text, or flat."""
    return is_json(kind) or isinstance(kind, pa.FixedShapeTensorType)


def _decoded(value: Any, kind: Any) -> Any:
    if value is None or not (kind.num_fields or _is_packed(kind)):
        return value
    if is_json(kind):
        return json.loads(value)
    if _is_packed(kind):
        return np.array(value, object).reshape(kind.shape).tolist()
    if pa.types.is_map(kind):
        return [(key, _decoded(item, kind.item_type)) for key, item in value]
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return [_decoded(item, kind.value_type) for item in value]


def _objects_from(outline: bytes, views: list[Array]) -> Objects:
    files = {id(view.base): view.base for view in views if isinstance(view.base, np.memmap)}
    return Objects(pickle.loads(outline, buffers=views), Mappings(files.values()))
