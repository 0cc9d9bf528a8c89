"""JSON Lines. pyarrow parses blocks, and one that it cannot take as it is goes line by line."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import types

from batchline.files.base import Options, Piece, Reader, excerpt, printable
from batchline.files.casting import arrow_type, blank_out, is_text
from batchline.files.text import Block, TextFile, count_lines
from batchline.sources.exact import EXACT_IN_FLOAT

MAX_DEPTH = 32
MAX_CELLS = 40_000_000
"""Of a block's keys times its lines. Objects that use data as keys would need a column for each."""

_STRING = re.compile(rb'"[^"\\]*+(?>\\.[^"\\]*+)*+"?')
_KEY = re.compile(rb'"([^"\n]*+)" *:')
_SHAPES = {bool: "a boolean", int: "a number", float: "a number", str: "text", list: "a list"}
_SCALARS = {"a boolean", "a number", "text"}
_DOCUMENT = "From pandas, save it with to_json(orient='records', lines=True)."


class JsonLines(Reader):
    accepts = ("encoding",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._schema = pa.schema([])
        self._as_text: set[str] = set()  # keys whose values are kept as they were written
        self._keys: dict[str, set[str]] = {}  # for each file
        self._spellings: set[bytes] = set()  # of the keys at every depth

    def pieces(self, path: str) -> Iterator[Piece]:
        file, keys = TextFile(path, self.options.encoding), self._keys.setdefault(path, set())
        rows, last = 0, None
        for block in file.blocks():
            table = self._parse_plain(path, block)
            if table is None:
                table = self._parse_by_line(path, block)
            for name in {*table.column_names} - keys:
                spelled = {json.dumps(name, ensure_ascii=ascii) for ascii in (True, False)}
                if table[name].null_count < len(table) or any(
                    key.encode() in block.data for key in spelled
                ):
                    keys.add(name)
            rows += len(table)
            last = table if len(table) else last
            yield Piece(table, partial(_where, path, block), block.position)
        named_json = path.lower().removesuffix(".gz").endswith(".json")
        if rows == 1 and named_json and not self.options.format and _holds_rows(last):
            raise ValueError(
                f"{path} is one JSON document, and not a record on each line. {_DOCUMENT} If it "
                "is meant as one row, pass format='jsonl'."
            )
        if not keys and self.options.columns is None:
            raise ValueError(f"{path} has no records with keys")
        self.detected[path] = file.detected()

    def verdict(self) -> object:
        return self._schema

    def settle(self) -> None:
        for path, keys in self._keys.items():
            found = [name for name in self._schema.names if name in keys or self.options.columns]
            self.check_columns(path, f"{path}, from line 1", found)

    def _parse_plain(self, path: str, block: Block) -> Any:
        """The block as a table, or None if it is not simply one well-typed object on each line."""
        codes = np.frombuffer(block.data, np.uint8)
        ends = np.flatnonzero(codes == ord("\n"))
        starts = np.concatenate([[0], ends[:-1] + 1])
        brackets = np.flatnonzero(codes | 0x20 == ord("{"))  # [ and { differ in that bit
        for number in np.flatnonzero(np.diff(brackets.searchsorted(ends), prepend=0) > MAX_DEPTH):
            if _depth(block.data[starts[number] : ends[number]]) > MAX_DEPTH:
                raise ValueError(
                    f"{path}, line {block.line + number}: this is nested deeper than the limit "
                    f"of {MAX_DEPTH} levels. Flatten it."
                )
        ends -= codes[ends - 1] == ord("\r")
        filled = ends > starts
        objects = (codes[starts] == ord("{")) & (codes[ends - 1] == ord("}"))
        if not filled.any() or (filled != objects).any():
            return None
        try:
            table, schema = self._parse(path, block.line, block.data)
        except pa.ArrowException:
            return None
        if len(table) != filled.sum() or any(map(_may_be_rounded, table.columns)):
            return None
        for field in schema:  # a float or an object would not be spelled as it was written
            loose = types.is_floating(field.type) or types.is_nested(field.type)
            if loose and self._wants_text(field.name):
                return None
        for field in schema if self.options.missing and schema != self._schema else ():
            words = self.options.missing_in(field.name)  # which must not make a column text
            if is_text(field.type) and blank_out(table[field.name], words) != table[field.name]:
                return None
        self._schema = schema
        return table

    def _parse(self, path: str, line: int, data: bytes) -> tuple[Any, Any]:
        """A table, and its schema: the one so far, widened if `data` needs it."""
        self._check_cells(path, line, data)
        try:
            return _read(data, self._schema, "error"), self._schema
        except pa.ArrowInvalid:
            self._spellings.update(_KEY.findall(data))
        self._check_cells(path, line, data)
        found = [
            field.with_type(_untimed(field.type)) for field in _read(data, None, "infer").schema
        ]
        schema = pa.unify_schemas([self._schema, pa.schema(found)], promote_options="permissive")
        return _read(data, schema, "error"), schema

    def _check_cells(self, path: str, line: int, data: bytes) -> None:
        if len(self._spellings) * count_lines(data) > MAX_CELLS:
            raise ValueError(
                f"{path}, line {line} and on: the records have {len(self._spellings):,} different "
                "keys, too many for columns. Store such objects as lists, or as text."
            )

    def _parse_by_line(self, path: str, block: Block) -> Any:
        """Mend what can be mended, and name the line of what cannot."""
        records, texts = {}, dict(_lines(block))
        for line, text in texts.items():
            record = _load(text, f"{path}, line {line}")
            records[line] = {
                key: None if isinstance(value, str) and self._is_missing(key, value) else value
                for key, value in record.items()
                if self.options.wants(key)
            }
        self._find_text_keys(path, records)
        rows = [
            {key: self._stored(key, value, texts[line]) for key, value in record.items()}
            for line, record in records.items()
        ]
        # pyarrow finds the types. It refuses the NaN and Infinity that Python writes.
        lines = [json.dumps(row) for row in rows]
        lines = [_finite(line) if "NaN" in line or "Infinity" in line else line for line in lines]
        try:
            table, self._schema = self._parse(path, block.line, "\n".join(lines or ["{}"]).encode())
        except pa.ArrowException:
            raise self._conflict(path, [*records], lines) from None
        for name in table.column_names:
            for line, record in records.items() if _may_be_rounded(table[name]) else ():
                if _has_huge_integer(record.get(name)):
                    raise ValueError(
                        f"{path}, line {line}: {excerpt(name)} holds an integer that a float would "
                        f"round. Keep it as text with types={{{excerpt(name)}: str}}."
                    )
        return pa.Table.from_pylist(rows, self._schema)

    def _find_text_keys(self, path: str, records: dict[int, dict[str, Any]]) -> None:
        """Mark the keys that mix numbers with words, or whose integers fit no type."""
        shapes = {field.name: _shape(field.type) for field in self._schema}
        floats = {field.name for field in self._schema if types.is_floating(field.type)}
        floats |= {key for row in records.values() for key in row if type(row[key]) is float}
        for line, record in records.items():
            for key, value in record.items():
                if isinstance(value, float | list | dict) and self._wants_text(key):
                    self._keep_as_text(key)
                if value is None or key in self._as_text:
                    continue
                shape = _SHAPES.get(type(value), "an object")
                shapes[key] = before = shapes.get(key) or shape
                limit = EXACT_IN_FLOAT if key in floats else 2**63 - 1
                if shape == before and not (type(value) is int and abs(value) > limit):
                    continue
                wanted, name = self.options.type_of(key), excerpt(key)
                problem = (
                    f"{path}, line {line}: {name} is {excerpt(value)} here, but {before} above"
                )
                if {shape, before} - _SCALARS:
                    raise ValueError(f"{problem}. Mend it, or pass types={{{name}: str}}.")
                if shape != before and wanted is None:
                    self.warnings[key] = (
                        f"{problem}, so the column is read as text. List a word for no value in "
                        f"missing=, or choose a type with types={{{name}: str}} or the like."
                    )
                self._keep_as_text(key)

    def _wants_text(self, key: str) -> bool:
        wanted = self.options.type_of(key)
        return wanted is not None and self.options.wants(key) and is_text(arrow_type(wanted))

    def _keep_as_text(self, key: str) -> None:
        if key in self._as_text:
            return
        self._as_text.add(key)
        if (number := self._schema.get_field_index(key)) >= 0:
            self._schema = self._schema.set(number, pa.field(key, pa.string()))

    def _is_missing(self, key: str, value: str) -> bool:
        return bool(self.options.missing) and value.strip() in self.options.missing_in(key)

    def _stored(self, key: str, value: Any, line: bytes) -> Any:
        if key in self._as_text and isinstance(value, float):  # 1.10 is not 1.1
            return json.loads(line, parse_float=str, parse_constant=str)[key]
        if key in self._as_text and not isinstance(value, str | None):
            return json.dumps(value, ensure_ascii=False)
        return value

    def _conflict(self, path: str, numbers: list[int], lines: list[str]) -> ValueError:
        """The error for the first of `lines` that Arrow cannot put with those before it."""
        low, high, reason = 0, len(lines) + 1, ""
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self._parse(path, numbers[0], "\n".join(lines[:middle]).encode())
                low = middle
            except pa.ArrowException as error:
                high, reason = (
                    middle,
                    re.sub(r"^JSON parse error: |\.? in row \d+$", "", str(error)),
                )
        return ValueError(
            f"{path}, line {numbers[min(low, len(numbers) - 1)]}: {printable(reason)[:200]}. Mend "
            "the record, keep the key as text with types=, or leave it out with columns=."
        )


def _read(data: bytes, schema: Any, other_keys: str) -> Any:
    return pyarrow.json.read_json(
        pa.py_buffer(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_keys),
    )


def _holds_rows(table: Any) -> bool:
    """Whether a single record looks like a whole table: all columns, or a list of records."""
    kinds = table.schema.types
    return (bool(kinds) and all(map(types.is_nested, kinds))) or any(
        types.is_list(kind) and types.is_nested(kind.value_type) for kind in kinds
    )


def _lines(block: Block) -> Iterator[tuple[int, bytes]]:
    return (pair for pair in enumerate(block.data.split(b"\n"), block.line) if pair[1].strip())


def _where(path: str, block: Block, row: int) -> str:
    return f"{path}, line {next(islice(_lines(block), row, None), [block.line])[0]}"


def _load(text: bytes, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text.decode(), object_pairs_hook=_without_repeats)
        if b"\\ud" in text.lower():
            json.dumps(record, ensure_ascii=False).encode()  # raises for half a surrogate pair
    except ValueError as error:
        record = error
    if isinstance(record, dict):
        return record
    reason = "not an object"
    if isinstance(record, ValueError):
        reason = getattr(record, "msg", None) or getattr(record, "reason", str(record))
    if text.lstrip().startswith(b"["):
        reason = "an array, not an object"
    raise ValueError(
        f"{where}: {excerpt(text[:200].decode(errors='replace').strip())} is not a JSON Lines "
        f"record ({reason}). Each line must hold one whole object. {_DOCUMENT}"
    )


def _finite(line: str) -> str:
    return re.sub(rf"({_STRING.pattern.decode()})|NaN|Infinity", lambda m: m[1] or "0.5", line)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return record


def _depth(line: bytes) -> int:
    codes = np.frombuffer(_STRING.sub(b"", line), np.uint8) | 0x20
    opens = codes[(codes == ord("{")) | (codes == ord("}"))] == ord("{")
    return int(np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0))


def _untimed(kind: Any) -> Any:
    """`kind` with text wherever pyarrow took a string for a time."""
    if types.is_list(kind):
        return pa.list_(_untimed(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([field.with_type(_untimed(field.type)) for field in kind])
    return pa.string() if types.is_timestamp(kind) else kind


def _shape(kind: Any) -> str | None:
    if types.is_nested(kind):
        return "a list" if types.is_list(kind) else "an object"
    names = {"bool": "a boolean", "int64": "a number", "double": "a number", "string": "text"}
    return names.get(str(kind))


def _may_be_rounded(column: Any) -> bool:
    if types.is_list(column.type):
        return _may_be_rounded(pc.list_flatten(column))
    if types.is_struct(column.type):
        return any(map(_may_be_rounded, column.flatten()))
    return (
        types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= EXACT_IN_FLOAT
    )


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT_IN_FLOAT
