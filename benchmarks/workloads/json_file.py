"""Reading JSON files of about 50 MB into a table, against Python's `json` and pyarrow's reader.

Flat records have an id, a sentence and a label. They are read as JSON Lines, and as one indented
array. Chats are JSON Lines in which every other conversation calls a tool, so no Arrow type holds
them, and pyarrow would change them. `json` only parses, into Python objects. Growth is the time for
a byte of the whole file over that for a byte of a tenth of it, so 1 is linear.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.json

import batchline as bl
from benchmarks.harness import race, record
from benchmarks.workloads.csv_file import reading, tables


def chat(number: int, text: str) -> dict[str, Any]:
    call = {"name": "find", "arguments": {f"key{number % 50}": number}}
    reply = {"tool_calls": [call]} if number % 2 else {"content": text * 8}
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", **reply}]}


def save(records: list[Any], path: Path) -> None:
    with path.open("w") as file:
        if path.suffix == ".json":
            file.write(json.dumps(records, indent=2))
        else:
            file.writelines(f"{json.dumps(item)}\n" for item in records)


def parse(path: Path) -> Any:
    with path.open() as file:
        return json.load(file) if path.suffix == ".json" else [*map(json.loads, file)]


def main() -> None:
    flat = tables()["text"].to_pylist()
    chats = [chat(number, item["text"]) for number, item in enumerate(flat[:10_000])]
    with tempfile.TemporaryDirectory() as folder:
        for kind, suffix, records in [
            ("flat JSON Lines", "jsonl", flat[:40_000]),
            ("an array of flat records", "json", flat[:40_000]),
            ("irregular chats", "jsonl", chats),
        ]:
            small, large = Path(folder, f"small.{suffix}"), Path(folder, f"large.{suffix}")
            save(records, small)
            save(records * 10, large)
            assert list(bl.read(small)) == parse(small)
            contenders = {"batchline": reading(bl.read, large), "json": reading(parse, large)}
            if kind == "flat JSON Lines":
                contenders["pyarrow"] = reading(pyarrow.json.read_json, large)
            times = race({**contenders, "tenth": reading(bl.read, small)}, "ms", 3)
            growth = times["batchline"] / times.pop("tenth") / 10
            work = f"Reading {kind}, {large.stat().st_size / 1e6:.0f} MB"
            record(work, "ms", times)
            record(f"{work}: growth from a tenth", "× linear", {"batchline": growth}, at_most=1.5)


if __name__ == "__main__":
    main()
