"""The command line: `batchline run`, `batchline inspect` and `batchline convert`."""

import argparse
import dataclasses
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from batchline.errors import whole_number
from batchline.files.base import QUOTED, Options, excerpt, printable
from batchline.files.formats import FORMATS, find_files, format_by_name
from batchline.running import run

BAR_WIDTH = 30
FILES_SHOWN = 5


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Each error and warning is one line."""
    given = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            lines = list(given.command(given))
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            _complain("warning", message)
        text = "".join(f"{printable(line)}\n" for line in lines)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except KeyboardInterrupt:
        _complain("error", "interrupted")
        return 130
    except BrokenPipeError:  # the reader has seen enough, so leave nothing to flush at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (LookupError, MemoryError, NotImplementedError, OSError, TypeError, ValueError) as error:
        _complain("error", ". ".join([str(error) or repr(error), *getattr(error, "__notes__", ())]))
        return 1
    return 0


def _run_program(given: argparse.Namespace) -> NoReturn:
    program = given.program[given.program[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script to run, or a module after -m")
    run(["-m"] * given.module + program, check=given.check, report=given.report)


def _inspect(given: argparse.Namespace) -> Iterator[str]:
    from batchline.files.summary import summarise

    batch_size = whole_number("--batch-size", given.batch_size)
    scan, summary = _run(given, lambda tables: summarise(tables, batch_size))
    files = [{"path": file.name, **file.detected} for file in scan.files]
    if given.json:
        yield from json.dumps(_jsonable({"files": files, **summary}), indent=2).splitlines()
        return
    for file in files[:FILES_SHOWN]:
        facts = (f"{key.replace('_', ' ')} {value!r}" for key, value in [*file.items()][2:])
        yield f"{file['path']}: {', '.join([file['format'], *facts])}"
    if len(files) > FILES_SHOWN:
        yield f"and {len(files) - FILES_SHOWN:,} more files"
    yield f"{summary['rows']:,} rows"
    yield ""
    yield from _column_lines(summary)
    for column in summary["columns"]:
        if column.get("lengths", {}).get("max", 0) > 1:
            yield from _length_lines(column["name"], column["lengths"])


def _convert(given: argparse.Namespace) -> Iterator[str]:
    from batchline.files.saving import save

    if format_by_name(given.output) != "arrow":  # or a forgotten output would replace an input
        raise ValueError(f"the last path is the output, and must end in .arrow: {given.output}")
    inputs, output = find_files(given.files), os.path.expanduser(given.output)
    # The shell turns a lone *.arrow into inputs and an output, and a second run reads the first's.
    joins_arrow = any(
        format_by_name(path) == "arrow" and os.path.realpath(path) != os.path.realpath(output)
        for path, _ in inputs
    )
    if joins_arrow and os.path.exists(output) and not given.overwrite:
        raise ValueError(
            f"the output {given.output} exists, and may be one of the Arrow files to join. Name "
            "a new file last, or pass --overwrite."
        )
    _, rows = _run(given, lambda tables: save(tables, output))
    yield f"wrote {rows:,} rows to {given.output}"


def _run(given: argparse.Namespace, consume: Callable[[Iterator[Any]], Any]) -> tuple[Any, Any]:
    """The scan of the files, and what `consume` makes of them. A terminal gets a progress bar."""
    from tqdm import tqdm

    from batchline.files.scanning import Scan

    options = {field.name: getattr(given, field.name) for field in dataclasses.fields(Options)}
    options["types"] = {name: _type(text) for name, text in given.types} or None
    options["fill"] = {name: _value(text) for name, text in given.fill}
    scan = Scan.of_paths(given.files, Options(**options))
    total = sum(file.size for file in scan.files)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        return scan, scan.run(consume, lambda done: bar.update(done - bar.n))


def _column_lines(summary: dict[str, Any]) -> Iterator[str]:
    cells = [["column", "type", "missing", "first rows"]]
    for column in summary["columns"]:
        name = column["name"]
        values = ", ".join(excerpt(_jsonable(row[name]), 28) for row in summary["first_rows"])
        cells.append([printable(name), printable(column["type"]), f"{column['missing']:,}", values])
    widths = [min(40, max(len(row[number]) for row in cells)) for number in range(3)]
    for name, kind, missing, values in cells:
        yield f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {missing:>{widths[2]}}  {values}"


def _length_lines(name: str, lengths: dict[str, Any]) -> Iterator[str]:
    yield ""
    yield "{name}: {min} to {max} {unit}, median {median}".format(name=name, **lengths)
    most, digits = max(part["rows"] for part in lengths["histogram"]), len(str(lengths["max"]))
    for part in lengths["histogram"]:
        bar = "#" * math.ceil(BAR_WIDTH * part["rows"] / most)
        span = f"{part['from']:>{digits}} - {part['to']:>{digits}}"
        yield f"  {span}  {bar:<{BAR_WIDTH}}  {part['rows']:,}"
    padding = lengths["padding"]
    yield (
        f"  padding in batches of {padding['batch_size']}: {padding['shuffled']:.0%} shuffled, "
        f"{padding['bucketed']:.0%} with a BucketSampler"
    )


def _jsonable(value: Any) -> Any:
    """`value` with text for what JSON lacks, such as NaN, times and bytes."""
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _complain(level: str, message: object) -> None:
    """Print a message of `read`'s, with its options spelled as on the command line."""
    names = "|".join(field.name for field in dataclasses.fields(Options))
    typed = rf"types=\{{(?P<column>{QUOTED}): (?P<type>\w+)\}}"
    option = rf"(?<![^ ])(?P<name>{names})=(?P<value>True|False|r(?=')|(?=[\d'])|(?![^ .,]))"
    text = re.sub(f"{QUOTED}|{typed}|{option}", _as_flag, str(message))
    print(f"batchline: {level}: {printable(text)}", file=sys.stderr)


def _as_flag(match: re.Match[str]) -> str:
    if match["column"]:
        return f"--type {match['column']}={match['type']}"
    if not match["name"]:
        return match[0]  # a file's own text
    flag = match["name"].replace("_", "-").replace("types", "type")
    space = " " * bool(re.match(r"[\d']", match.string[match.end() :]))
    return f"--{'no-' * (match['value'] == 'False')}{flag}{space}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"batchline: error: {printable(message)}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    about = "Speed up a training program, look into data files, and convert them."
    parser = _Parser(prog="batchline", description=about)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "run a Python program, with batchline in the place of torch's DataLoader"
    usage = "%(prog)s [--check] [--report] (SCRIPT | -m MODULE) [ARGS ...]"
    program = commands.add_parser(
        "run", help=about, description=about, usage=usage, allow_abbrev=False
    )
    add = program.add_argument
    add("--check", action="store_true", help="make batches torch's way too; stop if one differs")
    add("--report", action="store_true", help="print each loader's report at exit")
    add("-m", dest="module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    program.set_defaults(command=_run_program)

    about = "show what was detected, the columns, missing values, lengths and padding"
    inspect = commands.add_parser("inspect", help=about, description=about)
    inspect.add_argument("files", nargs="+", metavar="FILE", help="paths, folders or glob patterns")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("--batch-size", type=int, default=32, help="for the padding (default: 32)")
    inspect.set_defaults(command=_inspect)

    about = "write files of any size as one Arrow file, which batchline.read maps into memory"
    convert = commands.add_parser("convert", help=about, description=about)
    convert.add_argument("files", nargs="+", metavar="IN", help="paths, folders or glob patterns")
    convert.add_argument("output", metavar="OUT.arrow")
    convert.add_argument(
        "--overwrite", action="store_true", help="replace OUT even if the inputs are Arrow files"
    )
    convert.set_defaults(command=_convert)

    for command in (inspect, convert):
        _add_reading_options(command.add_argument_group("how to read").add_argument)
    return parser


def _add_reading_options(add: Callable[..., object]) -> None:
    def names(text: str) -> list[str]:
        return text.split(",")

    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--columns", type=names, metavar="A,B", help="the columns to keep")
    add(
        "--type", dest="types", type=_pair, metavar="COLUMN=TYPE", help="such as id=str", **repeated
    )
    add("--missing", metavar="WORD", help="a word that stands for no value", **repeated)
    add("--fill", type=_pair, metavar="COLUMN=VALUE", help="replaces missing values", **repeated)
    add("--names", type=names, metavar="A,B", help="for a file that has no header")
    add("--format", choices=[*FORMATS])
    add("--field", metavar="KEY", help="the key of a JSON document that holds the records")
    add("--encoding", help="such as cp1251")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="such as ::, \\t or \\s+")
    add("--decimal", metavar="MARK", help="a point or a comma")
    add("--quoted", action=argparse.BooleanOptionalAction, help="whether quotes enclose fields")
    add("--header", action="store_const", const=True, help="the first row holds the names")
    add("--skip-rows", type=int, metavar="N", help="the lines above the header")
    add("--empty-rows", action=argparse.BooleanOptionalAction, help="keep rows of empty cells")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} needs a column's name and an equals sign")
    return name, value


def _type(text: str) -> Any:
    if match := re.fullmatch(r"list\[(.+)\]", text):
        return list[_type(match[1])]  # type: ignore[misc]
    return text


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


if __name__ == "__main__":
    sys.exit(main())
