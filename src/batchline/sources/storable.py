"""Turning any source's rows into a table of those columns that a file can hold."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from batchline.errors import annotate, warn
from batchline.kernels import Indices
from batchline.sources.arrow_columns import Bits, Coded, Nullable, Objects
from batchline.sources.arrow_types import JSON, plain
from batchline.sources.base import ColumnView, Source, View, reads_like
from batchline.sources.columns import are_objects, column_of, first_value
from batchline.sources.computed import Mapped
from batchline.sources.dense import Dense
from batchline.sources.layout import Path, seen_padding
from batchline.sources.merging import unpadded
from batchline.sources.ragged import Ragged
from batchline.sources.results import size_of
from batchline.sources.strings import Strings
from batchline.sources.table import Table
from batchline.structure import Padded
from batchline.tensors import has_axes, is_tensor, to_array

_STORED_AS_THEY_ARE = (Bits, Coded, Dense, Nullable, Objects, Ragged, Strings)


class Storable:
    """Makes the parts of one file. A column's first part decides how all are stored."""

    def __init__(self) -> None:
        self._is_json: dict[Path, bool] = {}
        self._paddings: dict[Path, dict[str, Any]] = {}
        self._warned: set[Path] = set()
        self._bytes = 0

    def rows_of(self, source: Source, rows: Indices) -> tuple[Table, int]:
        """These rows, and about how many bytes it took to compute them."""
        self._bytes = 0
        return _named(self._rows_of(source, rows, ())), self._bytes

    def of_batch(self, batch: Any, source: Source | None) -> Table:
        """A batch's rows. Its `source`, if known, tells how it was padded."""
        return _named(self._of_batch(batch, source, (), ()))

    def _rows_of(self, source: Any, rows: Indices, path: Path) -> Source:
        if type(source) in (View, ColumnView):
            return self._rows_of(source._source, source._lookup(rows), path)
        if isinstance(source, Mapped):
            computed, size = source.computed(rows)
            self._bytes += size
            return self._rows_of(computed, np.arange(len(rows)), path)
        if isinstance(source, Table) and reads_like(source, Table):
            rows, columns = source._stored_rows(rows), source._columns.items()
            return Table({name: self._rows_of(x, rows, (*path, name)) for name, x in columns})
        if type(source) in _STORED_AS_THEY_ARE and not self._is_json.setdefault(path, False):
            return source.select(rows)  # type: ignore[no-any-return]
        batch = source.take(rows)
        self._bytes += size_of(batch)
        return self._of_batch(batch, source, (), path)

    def _of_batch(self, batch: Any, source: Source | None, within: Path, path: Path) -> Source:
        """`batch` lies at `within` in the source's batch, and at `path` in the file."""
        if isinstance(batch, Padded):  # as arrays, which take a mask many times faster
            batch = Padded(*(to_array(part) if is_tensor(part) else part for part in batch))
            return unpadded(batch, self._padding(batch, source, within, path))
        if hasattr(batch, "_asdict"):
            batch = batch._asdict()
        if isinstance(batch, Mapping):
            return Table(
                {k: self._of_batch(x, source, (*within, k), (*path, k)) for k, x in batch.items()}
            )
        if isinstance(batch, tuple) or not path:
            raise _unnamed()
        try:
            return self._of_list(batch, path) if isinstance(batch, list) else column_of(batch)
        except (TypeError, ValueError) as error:
            annotate(error, f"(in column {path[-1]!r})")
            raise

    def _padding(self, batch: Padded, source: Any, within: Path, path: Path) -> dict[str, Any]:
        layout = None if source is None else source._layout(within)
        seen = seen_padding(batch)
        options = self._paddings.setdefault(path, seen or (layout if type(layout) is dict else {}))
        stored = {"pad_value": options.get("pad_value", 0), "side": options.get("side", "right")}
        differs = seen != stored and repr(seen) != repr(stored)  # NaN is not equal to itself
        if seen and differs and path not in self._warned:
            self._warned.add(path)
            warn(
                f"The first batch did not show how column {path[-1]!r} is padded. Read the file "
                f"with ragged={{{path[-1]!r}: {seen}}}."
            )
        return stored

    def _of_list(self, rows: list[Any], path: Path) -> Source:
        if rows and has_axes(rows[0]) and not are_objects(rows):
            return Ragged(rows)
        if path not in self._is_json:
            # Arrow would give every dict the keys of all. And None and [] could precede anything.
            wants_json = isinstance(first_value(rows), dict | None)
            with suppress(TypeError, ValueError, OverflowError):
                self._is_json[path] = wants_json
                return self._of_list(rows, path)
            self._is_json[path] = not wants_json
        if not self._is_json[path]:
            return Objects([plain(pa.array(rows))])
        texts = [
            None if row is None else json.dumps(_json(row), ensure_ascii=False) for row in rows
        ]
        return Objects([pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.large_string()))])


def _json(value: Any) -> Any:
    """`value` without NumPy's types. JSON would turn a key of any other type into text."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"a stored dict needs str keys, not {key!r}")
        return {key: _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _named(source: Source) -> Table:
    if not isinstance(source, Table):
        raise _unnamed()
    return source


def _unnamed() -> TypeError:
    return TypeError(
        "write takes a Table, or anything else whose batches are dicts, since a file's columns "
        "need names. Give them with Table({'name': column}), or return a dict from the map."
    )
