import json
import os
import pty
import subprocess
import termios

import numpy as np
import pytest

import batchline as bl
from batchline.cli import main
from tests.files.helpers import plain
from tests.helpers import run_python


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_inspect_says_what_was_detected(run, tmp_path):
    text = "Regen;;\n\nOrt;Wert;Tag\nKöln am Rhein;1,5;2024-01-02\nZürich;;2024-01-03\n"
    (tmp_path / "a.csv").write_bytes(text.encode("cp1252"))
    status, out, _ = run("inspect", "a.csv", "--json")
    report = json.loads(out)
    assert status == 0 and report["rows"] == 2
    detected = {"encoding": "cp1252", "delimiter": ";", "header_line": 3, "decimal": ","}
    assert detected.items() <= report["files"][0].items()
    columns = [(column["name"], column["type"], column["missing"]) for column in report["columns"]]
    assert columns == [("Ort", "text", 0), ("Wert", "float64", 1), ("Tag", "date32[day]", 0)]
    assert report["first_rows"][1] == {"Ort": "Zürich", "Wert": None, "Tag": "2024-01-03"}
    out = run("inspect", "a.csv")[1]
    assert "encoding 'cp1252'" in out and "Ort: 1 to 3 words" in out and "BucketSampler" in out


def test_inspect_measures_lengths_and_padding(run, tmp_path):
    lengths = np.random.default_rng(0).integers(1, 81, 4000)
    ids = bl.Ragged([[1] * length for length in lengths])
    bl.write({"ids": ids}, tmp_path / "a.arrow")
    (column,) = json.loads(run("inspect", "a.arrow", "--json", "--batch-size", "16")[1])["columns"]
    histogram, padding = column["lengths"]["histogram"], column["lengths"]["padding"]
    assert [part["rows"] for part in histogram] == np.histogram(lengths, range(1, 82, 10))[
        0
    ].tolist()
    for name, batches in {
        "shuffled": np.arange(4000).reshape(-1, 16),
        "bucketed": bl.BucketSampler(lengths, max_batch_size=16, seed=1),
    }.items():
        masks = [ids.take(rows).mask.ravel() for rows in batches]
        assert padding[name] == pytest.approx(1 - np.concatenate(masks).mean(), abs=0.01)


def test_convert_joins_files_whose_types_change(run, tmp_path):
    (tmp_path / "1.csv").write_text("7|1|NA|1 2\n")
    (tmp_path / "2.csv").write_text("8|2.5|3|3\n")
    options = "--names id,x,y,ids --type id=str --type ids=list[int16] --missing NA --fill y=-1"
    assert run("convert", "*.csv", "out.arrow", *options.split())[:2] == (
        0,
        "wrote 2 rows to out.arrow\n",
    )
    expected = {"id": ["7", "8"], "x": [1, 2.5], "y": [-1, 3], "ids": [[1, 2], [3]]}
    assert plain(bl.read(tmp_path / "out.arrow")) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert long.csv old.arrow", "long.csv, line 3"),
        ("convert long.csv bare.csv", "must end in .arrow"),
        ("convert first.arrow old.arrow", "pass --overwrite"),
        ("convert *.arrow old.arrow", "pass --overwrite"),
        ("inspect bare.csv", "with --names, or pass --header if"),
        ("inspect nothing.csv", "no file that matches"),
        ("inspect long.csv --encoding klingon", "unknown encoding"),
        ("inspect long.csv --type x", "equals sign"),
        ("", "required"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, tmp_path, arguments, message):
    (tmp_path / "long.csv").write_text("x,y\n1,2\n1,2,3\n")
    (tmp_path / "bare.csv").write_text("1,2\n3,4\n")
    bl.write({"n": [0]}, tmp_path / "first.arrow")
    bl.write({"n": [1]}, tmp_path / "old.arrow")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, error = run(*arguments.split())
    assert status and not out and error.count("\n") == 1 and message in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("rest", ["", "1,2,3,4\x1b[2J\n", "a,n/a\x1b[2J\n"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_control_characters_do_not_reach_the_terminal(run, tmp_path, rest, flags):
    (tmp_path / "\x1b[1m.csv").write_text(f"a\x1b[31m,n\x07\nb \x9b\x7f\u202e,1\nc,2\n{rest}")
    output = "".join(run("inspect", "*.csv", *flags)[1:])
    assert "1b[1m.csv" in output and output.replace("\n", "").isprintable()


def test_a_terminal_gets_a_progress_bar(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    streams = {"capture_output": False, "stdout": subprocess.DEVNULL, "stderr": theirs}
    run_python(
        "-m", "batchline.cli", "convert", tmp_path / "a.txt", tmp_path / "a.arrow", **streams
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"%|" in terminal.read(4096)
    assert plain(bl.read(tmp_path / "a.arrow")) == {"text": ["one", "two"]}


def test_convert_replaces_an_arrow_file_in_place_or_when_told_to(run, tmp_path):
    bl.write({"n": [1], "m": [2]}, tmp_path / "a.arrow")
    bl.write({"n": [3]}, tmp_path / "b.arrow")
    assert run("convert", "a.arrow", "a.arrow", "--columns", "n")[0] == 0
    assert run("convert", "*.arrow", "b.arrow", "--overwrite")[0] == 0
    assert plain(bl.read(tmp_path / "b.arrow")) == {"n": [1, 3]}


def test_a_warning_names_the_flag_that_settles_it(run, tmp_path):
    (tmp_path / "a.csv").write_text("x\n1\n\n3\n")
    assert "Pass --empty-rows if" in run("inspect", "a.csv")[2]
    _, out, error = run("inspect", "a.csv", "--empty-rows")
    assert "3 rows" in out and not error


def test_inspect_shows_times_that_python_cannot_hold(run, tmp_path):
    bl.write({"at": np.array(["12000-01-01"], "M8[s]")}, tmp_path / "a.arrow")
    assert "12000-01-01" in run("inspect", "a.arrow")[1]


@pytest.mark.parametrize(
    "text", ["see header=True and names=x", "it's names=", "a types={'x': str} " + "b " * 40]
)
def test_an_error_leaves_the_files_own_text_alone(run, tmp_path, text):
    (tmp_path / "a.csv").write_text(f"a,b\n1,2\n{text},3,4\n")
    error = run("inspect", "a.csv")[2]
    assert text[:40] in error and "pass --delimiter, --skip-rows or --quoted." in error


def test_convert_an_array_under_a_key(run, tmp_path):
    rows = [{"x": [1, "a"]}, {"x": {"b": 2}}]
    (tmp_path / "a.json").write_text(json.dumps({"data": rows}))
    assert "with --field," in run("inspect", "a.json")[2]
    assert "JSON" in run("inspect", "a.json", "--field", "data")[1]
    assert run("convert", "a.json", "a.arrow", "--field", "data")[0] == 0
    assert list(bl.read(tmp_path / "a.arrow")) == rows
