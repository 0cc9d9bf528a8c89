"""Which files `urls` stand for, and where their index comes from."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import batchline as bl
from batchline.blocks import StorageError
from batchline.cli import main
from batchline.shards import indexing
from batchline.shards.formats import data_in
from batchline.storage import index as stored
from batchline.storage.listing import absolute
from batchline.storage.stores import Entry
from tests.helpers import assert_same
from tests.shards.writers import batch_of, everything, write_lines, write_rows, write_shards

NAMES = ["a-2.jsonl", "a-10.jsonl", "b 100%.jsonl", "in/a-01.jsonl", "in/deep/a-3.jsonl"]
PATTERNS = [
    ([""], [0, 1, 2, 3, 4]),
    (["in"], [3, 4]),
    (["*.jsonl"], [0, 1, 2]),
    (["**/a-?.jsonl"], [0, 4]),
    (["*/*.jsonl"], [3]),
    (["a-{10,2}.jsonl"], [1, 0]),
    (["in/a-{01..01}.jsonl", "[b-m]*", "a-{2..2}*"], [3, 2, 0]),
    (["b 100%.jsonl"], [2]),
]


def write_tree(folder):
    (folder / "in/deep").mkdir(parents=True)
    for n, name in enumerate([*NAMES, "_hidden.jsonl", ".hidden.jsonl", "notes.json", "README"]):
        write_lines(folder / name, [{"n": n}])


@pytest.mark.parametrize(("urls", "expected"), PATTERNS)
def test_patterns(urls, expected, data):
    write_tree(data)
    assert bl.Shards([f"{data}/{url}" for url in urls])["n"].tolist() == expected


@pytest.mark.parametrize("kind", ["parquet", "arrow", "tar", "npy"])
def test_a_file_of_no_bytes_in_a_folder_is_cut_short(kind, data):
    options = write_shards(data, kind)
    (data / f"part-1.{kind}").write_bytes(b"")
    with pytest.raises(ValueError, match=f"part-1.{kind} is cut short"):
        bl.Shards(data, **options)


def test_an_object_that_marks_a_folder_is_no_file():
    sizes = {"a.parquet": 0, "a.parquet/0.parquet": 9, "done": 0, "notes.json": 0}
    entries = [Entry(f"s3://bucket/{name}", size, "") for name, size in sizes.items()]
    assert data_in("s3://bucket/", entries, None) == entries[1:2]


def test_a_local_name_that_looks_like_a_pattern(data):
    (folder := data / "run[1]{a,b}").mkdir()
    write_lines(folder / "a.jsonl", [{"n": 1}])
    assert len(bl.Shards(folder)) == len(bl.Shards((folder / "a.jsonl").as_uri())) == 1


@pytest.mark.parametrize(
    ("names", "urls", "message"),
    [
        ([], "{}/*.tar", "no file that matches"),
        (["0.tar"], "{}/{{0..1}}.tar", r"no file that matches .*1\.tar"),
        (["0.tar"], "{}/{{0,0}}.tar", "named 2 times"),
        (["0.tar", "0.parquet"], "{}", "one format"),
        (["0.csv"], "{}", "does not tell its format"),
        (["train-0.tar", "validation-0.tar"], "{}", r"splits \['train', 'val'\]"),
        ([], "hf://datasets/a/b", "needs filesystem="),
    ],
)
def test_mistakes(names, urls, message, data):
    for name in names:
        (data / name).write_text("x")
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        bl.Shards(urls.format(data))


@pytest.mark.parametrize(
    "login", ["s3://ID:SECRET/SECRET@", "s3://ID:/SECRET@", "https://SECRET@", "http://ID:SECRET@"]
)
def test_a_url_with_a_login_is_refused_without_showing_it(login):
    with pytest.raises(ValueError, match=r"^\w+://host/a.tar comes with a password") as caught:
        absolute(f"{login}host/a.tar", True)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "start", ["abfs://box@account/", "http://host:80/a@b/", "http://[::1]/a@b/", "hf://a/b@main/"]
)
def test_not_every_at_sign_is_a_login(start):
    assert absolute(f"{start}12:00@2x.tar", True) == f"{start}12:00@2x.tar"


@pytest.fixture
def surveyed(monkeypatch):
    """The names of the local files that are read for an index."""
    names, survey = [], indexing._survey

    def watched(store, format, entry):
        names.append(os.path.basename(entry.url))
        return survey(store, format, entry)

    monkeypatch.setattr(indexing, "_survey", watched)
    return names


def test_indexing_goes_on_where_it_stopped(data, surveyed):
    write_shards(data, "tar")
    (data / "part-2.tar").write_text("unfinished")
    with pytest.raises(ValueError, match=r"part-2\.tar"):
        bl.Shards(data)
    write_rows(data / "part-2.tar", "tar", range(100, 150))
    assert len(bl.Shards(data)) == len(bl.Shards(data)) == 150
    assert sorted(surveyed) == ["part-0.tar", "part-1.tar", "part-2.tar", "part-2.tar"]


def test_a_saved_index_serves_a_copy_of_the_data(data, tmp_path, surveyed, capsys):
    write_shards(data, "tar")
    assert main(["index", str(data)]) == 0
    assert "150 rows in 73 blocks of 3 files" in capsys.readouterr().out
    copy = shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copy)
    surveyed.clear()
    shards = bl.Shards(copy / "*.tar", cache=tmp_path / "other")
    assert_same(everything(shards), batch_of("tar", range(150)))
    assert (
        not surveyed and shards._stored_blocks().digest == bl.Shards(data)._stored_blocks().digest
    )


def test_a_saved_index_that_is_out_of_date(data, tmp_path):
    write_shards(data, "tar")
    main(["index", str(data)])
    main(["index", str(data), "--output", index := str(tmp_path / "saved")])
    write_rows(data / "part-2.tar", "tar", range(100, 151))
    with pytest.warns(UserWarning, match="Run `batchline index` again"):
        assert len(bl.Shards(data)) == 151
    with pytest.raises(StorageError, match=r"part-2.tar has changed.*batchline index"):
        bl.Shards(data, index=index)[149]
    with pytest.raises(ValueError, match="is not the index of the files"):
        bl.Shards(data / "*.tar", index=index)
    with pytest.raises(FileNotFoundError, match="no index at"):
        bl.Shards(data, index=tmp_path / "absent")


def test_a_damaged_index_is_refused_or_harmless(data, tmp_path):
    options = write_shards(data, "bin")
    main(["index", str(data), "--dtype=uint16", "--length=50", f"--output={tmp_path}/i"])
    whole = (tmp_path / "i").read_bytes()
    for place in range(0, len(whole), 7):
        (tmp_path / "i").write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        try:
            shards = bl.Shards(data, index=tmp_path / "i", **options)
        except ValueError as error:
            assert "batchline" in str(error)
        else:
            assert_same(everything(shards), batch_of("bin", range(150)))


def test_an_index_of_a_later_version(data, monkeypatch):
    write_shards(data, "tar")
    with monkeypatch.context() as later:
        later.setattr(stored, "VERSION", 2)
        main(["index", str(data)])
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        bl.Shards(data)


def test_an_index_cannot_name_a_file_outside_its_folder():
    entry = stored.Entry("/data/in/../../secret", 1, "")
    index = stored.Index.of("/data/", [entry], [0], [[]], {})
    with pytest.raises(ValueError, match="damaged"):
        stored.Index.from_bytes(index.to_bytes(), "index")


def test_version_1(data, surveyed):
    for number in range(2):
        lines = (f'{{"n": {row}, "text": "{"x" * 500}"}}\n' for row in range(10 + number))
        (data / f"{number}.jsonl").write_text("".join(lines))
    shutil.copy(Path(__file__).with_name("version_1.index"), data / "_batchline-192ec9ec6d6a.index")
    shards = bl.Shards(data)
    assert not surveyed and shards["n"].tolist() == [*range(10), *range(11)]
    assert shards._stored_blocks().counts.tolist() == [8, 2, 8, 3]
    assert shards._stored_blocks().digest == "1fe9e0a03de23b3c8a252a6283a1b18a"


def test_ten_billion_rows(data):
    with open(data / "a.bin", "wb") as file:
        file.seek(10**10 - 1)
        file.write(b"\7")
    shards = bl.Shards(data, dtype="uint8", length=1)
    assert len(shards) == 10**10
    assert shards.take(np.array([10**10 - 1, 2**32]))["tokens"].tolist() == [[7], [0]]
