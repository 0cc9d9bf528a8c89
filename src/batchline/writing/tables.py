"""From a source, a loader or a stream of tables to a file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from batchline.engine.iterator import END, LoaderIterator
from batchline.engine.loader import Loader, spec_of
from batchline.files.exporting import arrow_tables
from batchline.files.formats import Path
from batchline.files.saving import save
from batchline.kernels import Indices
from batchline.sources.arrow import is_arrow
from batchline.sources.base import Source, Work, batch_source
from batchline.sources.computed import PIECE_ROWS, in_pieces
from batchline.sources.storable import Storable
from batchline.sources.table import Table
from batchline.sources.wrapped import parts_of
from batchline.steps import Task
from batchline.structure import leaves
from batchline.tensors import is_tensor

_SINGLE = (str, bytes, np.ndarray)  # iterable, but no stream of parts
_COPIED_ROWS = 1 << 16
_SMALL_BYTES, _MOST_SMALL = 1 << 14, 256


def save_rows(table: Any, path: Path) -> None:
    total = len(table) if isinstance(table, Source) else None
    if isinstance(table, Loader) and isinstance(table.dataset, Source):
        total = len(table.dataset)
    with (
        tqdm(total=total, unit=" rows", unit_scale=True, leave=False, disable=None) as bar,
        closing(_counted(_tables(table, Storable()), bar)) as tables,
    ):
        save(_gathered(tables), path)


def _tables(data: Any, storable: Storable) -> Iterator[Any]:
    """The rows of `data`, as pyarrow tables."""
    if isinstance(data, Mapping):
        data = Table(data)
    if isinstance(data, Source):
        yield from _of_source(batch_source(data), storable)
    elif isinstance(data, Loader):
        yield from _of_loader(data, storable)
    elif is_arrow(data) or not isinstance(data, Iterable) or isinstance(data, _SINGLE):
        yield from arrow_tables(data)
    else:
        for part in data:  # as one of several, a pyarrow table is copied
            yield from arrow_tables([part]) if is_arrow(part) else _tables(part, storable)


def _of_source(source: Source, storable: Storable) -> Iterator[Any]:
    def piece(rows: Indices) -> tuple[list[Any], int]:
        part, size = storable.rows_of(source, rows)
        tables = list(arrow_tables(part))
        return tables, size + sum(table.nbytes for table in tables)

    if not len(source) and isinstance(source, Table):
        yield from arrow_tables(source)
    is_table = isinstance(source, Table) and source._work() is Work.GATHER
    for tables in in_pieces(source, piece, _COPIED_ROWS if is_table else PIECE_ROWS):
        yield from tables


def _of_loader(loader: Loader, storable: Storable) -> Iterator[Any]:
    spec = spec_of(loader)
    dataset, is_changed = loader.dataset, bool(spec.recipe.collate_fn or spec.recipe.transform)
    if isinstance(dataset, Source) and not spec.recipe.batched:
        raise ValueError("write needs batches of this source: give the loader a batch_size")
    source = dataset if isinstance(dataset, Source) and not is_changed else None
    is_collated = spec.recipe.batched and not is_changed
    may_transpose = is_collated and not any(isinstance(x, Source) for x in parts_of(dataset))
    for task, batch in _steps(loader):
        batch = batch[0] if spec.options.return_step else batch
        if may_transpose:
            _check_not_transposed(batch)
        part = storable.of_batch(batch, source)
        if task.num_real < len(task.positions):  # the rest are fillers, for other ranks or skips
            if task.num_real and len(part) != len(task.positions):
                raise ValueError(
                    "a batch has filler rows, which cannot be found once its number of rows has "
                    "been changed. Write from a loader without shard=."
                )
            part = part.select(np.arange(task.num_real))
        yield from arrow_tables(part)


def _steps(loader: Loader) -> Iterator[tuple[Task, Any]]:
    """An epoch's batches, each after its task."""
    batches = iter(loader)
    if not isinstance(batches, LoaderIterator):  # a subclass's own
        yield from ((Task(), batch) for batch in batches)
        return
    with closing(batches):
        while True:
            try:
                task, batch = batches.read()
            except StopIteration:
                return batches.deliver(END)
            batches.deliver(task)
            yield task, batch


def _check_not_transposed(batch: Any) -> None:
    for column in leaves(batch, list):
        first = column[0] if isinstance(column, list) and column else None
        if is_tensor(first) or isinstance(first, tuple | dict):
            raise TypeError(
                "torch's collation has turned the samples' lists into a list of columns. Return "
                "arrays from the dataset, or give the loader collate_fn=batchline.PadCollate()."
            )


def _counted(tables: Iterator[Any], bar: Any) -> Any:
    for table in tables:
        yield table
        bar.update(len(table))


def _gathered(tables: Iterator[Any]) -> Iterator[Any]:
    """Joins small tables, since each takes more memory than its rows while it waits."""
    small: list[Any] = []
    for table in tables:
        is_small = table.get_total_buffer_size() < _SMALL_BYTES
        if small and not (
            is_small and table.schema == small[0].schema and len(small) < _MOST_SMALL
        ):
            yield pa.concat_tables(small).combine_chunks()
            small = []
        if is_small:
            small.append(table)
        else:
            yield table
    if small:
        yield pa.concat_tables(small).combine_chunks()
