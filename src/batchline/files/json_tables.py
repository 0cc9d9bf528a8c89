"""JSON records as columns.

Types are found from what Python's `json` reads. Once they are known, pyarrow parses JSON Lines
several times as fast, and its result is used wherever it is sure to be the same.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress, islice
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import types

from batchline.files.base import MAX_COLUMNS, Piece, Reader, excerpt, name_row
from batchline.files.casting import arrow_type, as_json
from batchline.files.json_records import ADVICE, Record, array_items, load_records
from batchline.files.opening import File
from batchline.files.text import Block, TextFile
from batchline.sources.arrow_types import JSON, holds, is_json, is_text
from batchline.sources.exact import EXACT_IN_FLOAT

MAX_CELLS = 40_000_000
"""Of a block's keys times its records. Data that is used as keys would need a column for each."""
PIECE_CELLS = 2_000_000
FIRST_RECORDS = 16

_AS_WRITTEN = pa.large_string()  # numbers that no type holds, or that are mixed with words
_WORDS: dict[type, str] = {bool: "a boolean", int: "a number", float: "a number", str: "text"}
_PYTHON = {pa.scalar(each()).type.id: each for each in (NoneType, *_WORDS, list, dict)}


class Json(Reader[Any]):
    def pieces(self, file: File) -> Iterator[Piece]:
        path, text = file.name, TextFile(file, self.options.encoding, self.warnings)
        top, field = next(chunks := text.chunks(), Block(b"", 1, path)), self.options.field
        chunks, first = chain([top], chunks), list[bool]()  # which of the first records hold rows
        blocks: Iterator[tuple[Block, Sequence[int]]]
        if is_array := field is not None or top.data.lstrip().startswith(b"["):
            blocks = array_items(chunks, field)
        else:
            blocks = ((b, range(b.line, b.line + len(b.data))) for b in text.blocks(chunks))
        for block, lines in blocks:
            load = partial(load_records, path, block.data, lines)
            if len(first) < 2:  # a few records tell the types, which pyarrow has to be given
                first += self._learn(path, [*islice(load(), FIRST_RECORDS)])
            yield from self._parse_quickly(block, lines) or self._convert(path, [*load()])
        if not (keys := self.found.get(path, ())) and self.options.columns is None:
            raise ValueError(f"{path} has no records with keys")
        named_json = not (is_array or self.options.format) and file.detected["format"] == "json"
        if named_json and first == [True]:
            raise ValueError(
                f"{path} is one JSON document, with the keys {excerpt([*keys], 200)}. {ADVICE} If "
                "it is meant as one row, pass format='jsonl'."
            )

    def settle(self) -> None:
        everywhere = {key: None for keys in self.found.values() for key in keys}
        for path, keys in self.found.items():
            found = everywhere if self.options.columns else keys
            self.check_columns(path, f"{path}, from line 1", found)

    def _learn(self, path: str, records: list[Record]) -> list[bool]:
        """Widen the types to hold `records`, and tell which of these look like whole tables."""
        list(self._convert(path, records))
        return [_holds_rows(record.values) for record in records]

    def _parse_quickly(self, block: Block, lines: Sequence[int]) -> list[Piece]:
        """Nothing, unless each line is simply one object of the types so far."""
        known, schema, data, path = self.known, pa.schema(self.known), block.data, block.path
        if any(map(is_json, schema.types)) or not known.keys() <= {*self.found[path]}:
            return []
        codes = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(codes == ord("\n"))
        starts = np.append(0, ends + 1)[:-1]
        ends -= codes[ends - 1] == ord("\r")
        filled = ends > starts
        objects = (codes[starts] == ord("{")) & (codes[ends - 1] == ord("}"))
        if (filled != objects).any() or not 0 < len(known) * filled.sum() <= PIECE_CELLS:
            return []
        # To pass over the columns that are not wanted, pyarrow passes over new keys at any depth.
        flat = not any(holds(kind, types.is_struct) for kind in schema.types)
        others = "ignore" if flat and len(self.options.columns or ()) == len(known) else "error"
        with suppress(pa.ArrowException):
            table = pyarrow.json.read_json(
                pa.py_buffer(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior=others),
            )
            table.validate()  # some releases miscount the items of [null, null]
            if len(table) == filled.sum() and all(_is_faithful(c, data) for c in table.columns):
                found = lines if filled.all() else [*compress(lines, filled)]
                return [Piece(table, partial(name_row, path, found))]
        return []

    def _convert(self, path: str, records: list[Record]) -> Iterator[Piece]:
        """These records as columns, whose number and types grow to hold them."""
        found = dict.fromkeys(chain.from_iterable(record.values for record in records))
        self.found[path] = dict.fromkeys(self.found.get(path, ())) | found
        for key in filter(self.options.wants, found):
            self.known.setdefault(key, pa.null())
        if (count := len(self.known)) > MAX_COLUMNS or count * len(records) > MAX_CELLS:
            raise ValueError(
                f"{path}, line {records[0].line} and on: the records have {count:,} different "
                "keys, too many for columns. Put such objects under one key, or pass columns=."
            )
        for start in range(0, len(records), step := PIECE_CELLS // max(count, 1)):
            part = records[start : start + step]
            table = pa.table({key: self._column(path, key, part) for key in self.known})
            yield Piece(table, partial(name_row, path, [record.line for record in part]))

    def _column(self, path: str, key: str, records: list[Record]) -> Any:
        values = [record.values.get(key) for record in records]
        if words := self.options.missing_in(key):
            values = [None if type(v) is str and v.strip() in words else v for v in values]
        kind = self.known[key] = self._type_for(path, key, values, records)
        if kind == _AS_WRITTEN:
            values = [*map(partial(_as_written, key), values, records)]
        return as_json(values) if is_json(kind) else pa.array(values, kind)

    def _type_for(self, path: str, key: str, values: list[Any], records: list[Record]) -> Any:
        known, held, wanted = self.known[key], {*map(type, values)}, self.options.type_of(key)
        wanted = None if wanted is None else arrow_type(wanted)
        if is_json(known) or is_json(wanted):
            return JSON
        if is_text(wanted) and held & {float, list, dict}:  # a cast would spell them differently
            return _AS_WRITTEN
        if not holds(kind := _shared_type(values, known), is_json):
            return kind
        if types.is_nested(known) or held & {list, dict}:
            self.warnings.pop(key, None)
            return JSON
        before = _WORDS.get(_PYTHON.get(known.id, object))
        for value, record in zip(values, records, strict=True):
            here = _WORDS.get(type(value))
            before = before or here
            if here and here != before and wanted is None and known != _AS_WRITTEN:
                name = excerpt(key)
                self.warnings[key] = (
                    f"{path}, line {record.line}: {name} is {excerpt(value)} here, but {before} "
                    "above, so the column is read as text. List a word for no value in missing=, "
                    f"or choose a type with types={{{name}: str}} or the like."
                )
                break
        return _AS_WRITTEN


def _shared_type(values: list[Any], known: Any, listed: bool = False, exact: bool = False) -> Any:
    """The type that holds `values` and those of the `known` type, with JSON where they share none.

    Numbers that will batch as an array may widen to floats. Within an object that is `listed`,
    they batch as Python values, and must be `exact`.
    """
    present = {*map(type, values)}
    held = (present | {_PYTHON.get(known.id, object)}) - {NoneType}
    if held == {list}:
        items = [*chain.from_iterable(filter(None, values))]
        return pa.list_(_shared_type(items, getattr(known, "value_type", known), True, exact))
    if held == {dict} and (listed or NoneType not in present):
        fields = {field.name: field.type for field in known} if types.is_struct(known) else None
        objects = [value for value in values if value is not None]
        keys = [*(objects[0] if fields is None else fields)]
        # Only the objects in a list stay objects, whose keys have an order.
        forms = {*map(tuple if listed else frozenset, [keys, *objects])}
        if len(forms) > 1 or len(keys) > MAX_COLUMNS:
            return JSON
        inner = partial(_shared_type, listed=listed, exact=listed)
        return pa.struct(
            (key, inner([value[key] for value in objects], fields[key] if fields else pa.null()))
            for key in keys
        )
    held = {float} if held == {int, float} and not exact else held
    if len(held) > 1 or not held <= _WORDS.keys():
        return JSON
    if int in present:
        whole = [value for value in values if type(value) is int]
        low, high = (-EXACT_IN_FLOAT, EXACT_IN_FLOAT) if float in held else (-(2**63), 2**63 - 1)
        if min(whole) < low or max(whole) > high:
            return JSON
    return pa.scalar(held.pop()()).type if held else pa.null()


def _is_faithful(column: Any, data: bytes, listed: bool = False, exact: bool = False) -> bool:
    """Whether pyarrow cannot have filled in a key, moved one, or made a float of an integer."""
    kind = column.type
    if types.is_list(kind):
        return _is_faithful(pc.list_flatten(column), data, True, exact)
    if types.is_struct(kind):
        parts, keys = column.flatten(), [field.name.encode() for field in kind]
        if any(part.null_count for part in [column, *parts]):
            return False
        pattern = rb'"(%b)"\s*:' % b"|".join(map(re.escape, keys))
        if listed and len(keys) > 1 and re.findall(pattern, data) != keys * len(column):
            return False
        return all(_is_faithful(part, data, listed, listed) for part in parts)
    if types.is_floating(kind):
        return not exact and (pc.max(pc.abs(column)).as_py() or 0) < EXACT_IN_FLOAT
    return True


def _as_written(key: str, value: Any, record: Record) -> Any:
    if type(value) is float:  # 1.10 is not 1.1
        return json.loads(record.text, parse_float=str, parse_constant=str)[key]
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _holds_rows(record: dict[str, Any]) -> bool:
    """Whether a single record looks like a whole table: all columns, or a list of records."""
    nested = [value for value in record.values() if isinstance(value, list | dict)]
    return 0 < len(nested) == len(record) or any(
        isinstance(value, list) and isinstance(next(iter(value), None), list | dict)
        for value in nested
    )
