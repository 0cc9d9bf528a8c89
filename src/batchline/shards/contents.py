"""What the columns of many files have in common.

A batch's dtypes may not depend on which blocks happen to be open, so all that decides them is
found out once, for the index.
"""

import base64
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
from pyarrow import types

from batchline.files.base import excerpt
from batchline.sources.arrow import pad_alike
from batchline.sources.arrow_types import (
    holds,
    is_coded,
    is_list,
    is_list_view,
    plain,
    plain_size,
    plain_type,
    with_items,
)
from batchline.sources.exact import EXACT_IN_FLOAT


@dataclass
class Contents:
    """The columns of some files. A struct's fields are named with dots.

    Attributes:
        schema: Their types, without dictionaries or views.
        gaps: Those that lack a value somewhere.
        huge: Those with an integer that no float holds.
        weights: The bytes that each unpacks to, roughly.
        refusals: Why some cannot be read, should they be asked for.
        is_packed: Whether blocks must be unpacked. If not, a local file is read in place.
    """

    schema: Any
    gaps: set[str] = field(default_factory=set)
    huge: set[str] = field(default_factory=set)
    weights: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, str] = field(default_factory=dict)
    is_packed: bool = True

    @classmethod
    def of(cls, url: str, schema: Any) -> Self:
        """For a file that stores this schema."""
        if len({*schema.names}) < len(schema):
            raise ValueError(f"{url} has a name twice among its columns {excerpt(schema.names)}")
        fields = [
            each.with_type(plain_type(each.type)) if holds(each.type, _is_indirect) else each
            for each in schema
        ]
        return cls(pa.schema([each.with_nullable(True) for each in fields]))

    def note(self, table: Any) -> None:
        """Look at some rows."""
        for name, column in zip(table.column_names, table.columns, strict=True):
            for chunk in getattr(column, "chunks", [column]):
                self.weights[name] += plain_size(chunk)
                for path, values in _innermost(name, chunk):
                    if values.null_count:
                        self.gaps.add(path)
                    if values.type in (pa.int64(), pa.uint64()):
                        import pyarrow.compute as pc

                        self.note_range(path, *pc.min_max(values).as_py().values())

    def note_range(self, path: str, least: int | None, most: int | None) -> None:
        if max(-(least or 0), most or 0) > EXACT_IN_FLOAT:
            self.huge.add(path)

    def add(self, other: Self, url: str, shared_type: Callable[[Any, Any], Any]) -> None:
        """Take in the file `url`, which holds `other`."""
        if not other.schema.equals(self.schema, check_metadata=True):
            schema = self._shared_schema(other, url, shared_type)
            self.widen(schema)
            other.widen(schema)
        self.gaps |= other.gaps
        self.huge |= other.huge
        self.weights.update(other.weights)
        self.is_packed |= other.is_packed

    def widen(self, schema: Any) -> None:
        """Take on `schema`. What is new in it has gaps, but for a list, which reads as empty."""
        if self.schema is not None and schema != self.schema:
            for path, kind in _unseen(self.schema, schema):
                if is_list(kind) or types.is_struct(kind):
                    self.gaps.discard(path)
                else:
                    self.gaps.add(path)
        self.schema = schema

    def _shared_schema(self, other: Self, url: str, shared_type: Callable[[Any, Any], Any]) -> Any:
        ours, theirs = ({each.name: each for each in part.schema} for part in (self, other))
        fields = []
        for name, first in (ours | theirs | ours).items():
            before, here = (part[name].type if name in part else None for part in (ours, theirs))
            kind = before if before == here else shared_type(before, here)
            if kind is None:
                problem = f"has {excerpt(name)} as {here}, but the files before it as {before}"
                if before is None or here is None:
                    verb = "lacks" if here is None else "is the first file to have"
                    problem = f"{verb} the column {excerpt(name)}"
                self.refusals.setdefault(name, f"{url} {problem}")
            elif not pad_alike(first, theirs.get(name, first), {}):
                problem = (
                    f"was written with other padding for {excerpt(name)} than the files before it"
                )
                self.refusals.setdefault(name, f"{url} {problem}")
            fields.append(first.with_type(first.type if kind is None else kind))
        return pa.schema(fields)

    def chosen(self, columns: Sequence[str] | None) -> Any:
        """The schema of these columns, or of all."""
        for name in columns or self.schema.names:
            if name not in self.schema.names:
                raise ValueError(
                    f"there is no column {name!r}, which columns= names. The columns are "
                    f"{excerpt(self.schema.names, 300)}."
                )
            if name in self.refusals:
                raise ValueError(
                    f"{self.refusals[name]}. Write the files alike, or leave it out with columns=."
                )
        return pa.schema([*map(self.schema.field, columns or self.schema.names)])

    def to_json(self) -> dict[str, Any]:
        schema = base64.b64encode(self.schema.serialize()).decode()
        return vars(self) | {"schema": schema, "gaps": sorted(self.gaps), "huge": sorted(self.huge)}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(values["schema"])))
        gaps, huge, weights = {*values["gaps"]}, {*values["huge"]}, Counter(values["weights"])
        return cls(schema, gaps, huge, weights, values["refusals"], values["is_packed"])


def promoted(ours: Any, theirs: Any) -> Any:
    """The type that holds both of these, or None."""
    schemas = [pa.schema({"column": kind}) for kind in (ours, theirs)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def conformed(table: Any, schema: Any, url: str) -> Any:
    """`table` in the columns and types of `schema`. What it lacks is missing in every row."""
    if table.schema == schema:
        return table
    columns = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        chunks = table[name].chunks if name in table.column_names else [pa.nulls(len(table))]
        try:
            columns.append(pa.chunked_array([_cast(chunk, kind) for chunk in chunks], kind))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            raise unfit(url, name, kind) from None
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(array: Any, kind: Any) -> Any:
    """Older releases of Arrow cannot reorder a struct's fields, or cast lists of nothing."""
    if array.type == kind:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), kind)
    array = plain(array)
    if types.is_struct(array.type) and types.is_struct(kind):
        known = dict(zip(array.type.names, array.flatten(), strict=True))
        parts = [_cast(known.get(each.name, pa.nulls(len(array))), each.type) for each in kind]
        return pa.StructArray.from_arrays(parts, fields=[*kind], mask=array.is_null())
    if is_list(array.type) and is_list(kind):
        lists = with_items(array, lambda items: _cast(items, kind.value_type))
        maker = pa.ListArray if types.is_list(kind) else pa.LargeListArray
        return maker.from_arrays(lists.offsets.to_numpy(), lists.values, kind, mask=lists.is_null())
    return array.cast(kind)


def unfit(url: str, name: str, kind: Any) -> ValueError:
    return ValueError(
        f"{url} has values of {excerpt(name)} that {kind} cannot hold, as the others need. Make "
        "them alike, or leave them out with columns=."
    )


def _unseen(before: Any, after: Any, above: str = "") -> Iterator[tuple[str, Any]]:
    """The path and type of each field of `after`, at any depth, that has no value in `before`."""
    known = {each.name: each.type for each in before}
    for each in after:
        path, was = above + each.name, known.get(each.name, pa.null())
        if types.is_null(was):
            yield path, each.type
        if types.is_struct(each.type):
            yield from _unseen(was if types.is_struct(was) else (), each.type, f"{path}.")


def _is_indirect(kind: Any) -> bool:
    views = types.is_string_view(kind) or types.is_binary_view(kind) or is_list_view(kind)
    return bool(views or is_coded(kind))


def _innermost(path: str, array: Any) -> Iterator[tuple[str, Any]]:
    """The values within structs and lists. A list that is missing has none, and is no gap."""
    array = plain(array) if is_coded(array.type) else getattr(array, "storage", array)
    if types.is_struct(array.type):
        for each, values in zip(array.type, array.flatten(), strict=True):
            yield from _innermost(f"{path}.{each.name}", values)
    elif is_list(array.type) or is_list_view(array.type):
        yield from _innermost(path, array.flatten())
    else:
        yield path, array
        if types.is_fixed_size_list(array.type):
            yield from _innermost(path, array.flatten())
