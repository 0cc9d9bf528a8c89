"""What is particular to each format, and files that are not what they should be."""

import gzip
import json
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import batchline as bl
from batchline.blocks import StorageError
from batchline.numpy import DataLoader
from batchline.shards import base
from tests.helpers import assert_same
from tests.shards.writers import (
    KINDS,
    everything,
    write_lines,
    write_shards,
    write_table,
    write_tar,
)

KEYS = st.lists(st.text("aé_ ", min_size=1, max_size=45), min_size=1, max_size=3).map("/".join)
FIELDS = st.dictionaries(st.sampled_from(["jpg", "seg.png"]), st.integers(0, 3000), min_size=1)


@settings(max_examples=40)
@given(st.dictionaries(KEYS, FIELDS, min_size=1), st.sampled_from(["GNU_FORMAT", "PAX_FORMAT"]))
def test_tar_members_are_those_that_tarfile_finds(tmp_path_factory, samples, format):
    path, random = tmp_path_factory.mktemp("tar") / "a.tar", np.random.default_rng(0)
    members = [(f"{k}.{e}", random.bytes(n)) for k in samples for e, n in samples[k].items()]
    write_tar(path, members, format=getattr(tarfile, format))
    with tarfile.open(path) as archive:
        expected = {member.name: archive.extractfile(member).read() for member in archive}
    rows = [*bl.Shards(path)]
    found = {f"{row['__key__']}.{e}": row[e] for row in rows for e in [*row][1:]}
    assert [row["__key__"] for row in rows] == [*samples]
    assert {name: content for name, content in found.items() if content is not None} == expected


def test_tar_fields_are_decoded_by_their_extension(data):
    members = [("./d/0.TXT", "é".encode()), ("./d/._0.txt", b""), ("./d/0.cls", b"7\n")]
    members += [("./d/0.meta.json", b'{"a": [1]}'), ("README", b""), (f"{'d' * 120}/1.bin", b"\0")]
    write_tar(data / "a.tar", members, format=tarfile.USTAR_FORMAT)
    expected = {"__key__": ["./d/0", f"{'d' * 120}/1"], "txt": ["é", None]}
    expected |= {
        "cls": np.array([7, np.nan]),
        "meta.json": [{"a": [1]}, None],
        "bin": [None, b"\0"],
    }
    assert_same(everything(bl.Shards(data)), expected)


def test_archives_within_an_archive_and_end_to_end(data, tmp_path):
    write_tar(inner := tmp_path / "inner.tar", [("x.txt", b"inner")])
    write_tar(data / "a.tar", [("0.bin", inner.read_bytes())])
    (data / "a.tar").write_bytes((data / "a.tar").read_bytes() + inner.read_bytes())
    expected = {"__key__": ["0", "x"], "bin": [inner.read_bytes(), None], "txt": [None, "inner"]}
    assert_same(everything(bl.Shards(data)), expected)


def test_names_in_a_tar_never_become_paths(data, tmp_path):
    keys = ["../../../escaped", f"{tmp_path}/escaped"]
    write_tar(data / "a.tar", [(f"{key}.txt", b"x") for key in keys])
    assert bl.Shards(data)["__key__"].tolist() == keys
    assert not [*tmp_path.parent.rglob("escaped*")]


def test_a_bad_sample_in_a_tar_can_be_skipped(data):
    write_tar(data / "a.tar", [("0.json", b"1"), ("1.json", b"{"), ("2.json", b"3")])
    with pytest.warns(UserWarning, match="sample 1"):
        (batch,) = DataLoader(bl.Shards(data), 3, on_error="skip")
    assert batch["json"] == [1, 3]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_sample_whose_members_lie_apart_is_refused(mode, data):
    write_tar(path := data / "a.tar", [(x, b"1") for x in ("0.jpg", "1.jpg", "0.cls")], mode)
    with pytest.raises(ValueError, match=r"a.tar has .* '0.jpg' and '0.cls'.*--sort=name"):
        bl.Shards(path)
    write_tar(path, [(x, b"1") for x in ("0.txt", "0.jpg", "1.jpg", "0.jpg")], mode)
    assert bl.Shards(path)["__key__"].tolist() == ["0", "1", "0"]


def test_tar_mistakes(data):
    write_tar(path := data / "a.tar", [("0.txt", b""), ("0.TXT", b"")])
    with pytest.raises(ValueError, match=r"a.tar has '0.TXT' twice"):
        bl.Shards(path)
    write_tar(path, [(f"x.{n}.txt", b"") for n in range(1001)])
    with pytest.raises(ValueError, match="over 1,000 extensions"):
        bl.Shards(path)
    write_tar(path, [("0.cls", b"cat")])
    with pytest.raises(StorageError, match=r"a.tar: '0.cls' holds b'cat'"):
        bl.Shards(path)[0]
    path.write_bytes(path.read_bytes().replace(b"0.cls", b"1.cls"))
    with pytest.raises(ValueError, match=r"a.tar is cut short, damaged.*wrong sum"):
        bl.Shards(path)
    with tarfile.open(path, "w") as archive:
        link = tarfile.TarInfo("0.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "elsewhere"
        archive.addfile(link)
    with pytest.raises(ValueError, match=r"'0.txt', a link.*--dereference"):
        bl.Shards(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_named(kind, data):
    options, path = write_shards(data, kind), data / f"part-1.{kind}"
    whole = path.read_bytes()
    for size in {"tar": [10240, 10241], "ipc": [len(whole) - 8]}.get(kind, [len(whole) // 2 | 1]):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"part-1.{kind}"):
            bl.Shards(data, **options)


def test_a_bad_line_has_its_number_in_the_file(data):
    write_lines(path := data / "a.jsonl", [{"text": "x" * 100}] * 200)
    path.write_text(path.read_text() + "{oops\n")
    with pytest.raises(ValueError, match=r"a.jsonl, line 201: '\{oops'"):
        bl.Shards(path)
    path.write_text('[{"text": "x"},\n {"text": "y"}]')
    with pytest.raises(ValueError, match="batchline convert"):
        bl.Shards(path)


def test_lines_as_other_programs_write_them(data):
    lines = [json.dumps({"n": n, "text": "é" * 50 * n}, ensure_ascii=False) for n in range(99)]
    (data / "a.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert bl.Shards(data)["text"].tolist() == ["é" * 50 * n for n in range(99)]


def test_a_file_with_only_a_byte_order_mark_is_empty(data):
    (data / "0.jsonl").write_text("", "utf-8-sig")
    (data / "1.jsonl").write_text("\r\n", "utf-8-sig")
    write_lines(data / "2.jsonl", [{"n": 1}])
    assert bl.Shards(data)["n"].tolist() == [1]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 1001), ("utf-16", 1)])
def test_lines_in_another_encoding(encoding, line, data):
    (data / "a.jsonl").write_text('{"text": "a"}\n' * 1000 + '{"text": "é"}\n', encoding)
    with pytest.raises(ValueError, match=f"a.jsonl, line {line}: this is not UTF-8.*convert"):
        bl.Shards(data)


def test_token_rows_never_cross_files(data):
    for name, count in (("0", 11), ("1", 2), ("2", 4)):
        np.save(data / name, np.arange(count, dtype="int32"))
    rows = [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert_same(everything(bl.Shards(data, length=4))["tokens"], np.array(rows))


def test_tokens_never_wrap_around(data):
    np.save(data / "0", np.array([2**63 - 1], "uint64"))
    np.save(data / "1", np.array([2**63], "uint64"))
    shards = bl.Shards(data, length=1)
    assert shards[0]["tokens"].tolist() == [2**63 - 1]
    with pytest.raises(StorageError, match=r"1.npy has tokens of 2\*\*63"):
        shards[1]


def test_two_axes_are_rows_already(data):
    np.save(data / "a", rows := np.random.default_rng(0).random((300, 7), "float32"))
    assert_same(everything(bl.Shards(data))["tokens"], rows)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.arange(8), {}, "length="),
        (np.arange(8), {"length": 9}, "not one whole row"),
        (np.arange(8), {"length": 2, "dtype": "uint16"}, "holds int64, not uint16"),
        (np.arange(8), {"length": 2, "format": "bin"}, "Pass dtype="),
        (np.arange(8), {"length": 2, "format": "tar"}, "for files of tokens"),
        (np.arange(8), {"format": "csv"}, "format= is one of"),
        (np.arange(8, dtype=">u2"), {"length": 2}, "little-endian"),
        (np.array([{}, {}]), {"length": 2}, "holds object"),
        (np.ones((2, 3), order="F"), {}, "Fortran"),
        (np.ones((2, 3)), {"length": 2}, "rows of 3 already"),
    ],
)
def test_token_mistakes(data, array, options, message):
    np.save(data / "a", array)
    with pytest.raises(ValueError, match=message):
        bl.Shards(data, **options)


def test_a_stream_with_dictionaries_is_refused(data):
    write_table(data / "a.ipc", pa.table({"a": pa.array(["x"]).dictionary_encode()}))
    with pytest.raises(ValueError, match=r"a.ipc.*batchline convert"):
        bl.Shards(data)


@pytest.mark.parametrize("name", ["numbers.parquet", "text.parquet", "a.feather", "a.jsonl.gz"])
def test_a_block_that_unpacks_past_the_limit(name, data, monkeypatch):
    files = pytest.importorskip("fsspec").filesystem("file")  # its blocks are unpacked here
    monkeypatch.setattr(base, "MAX_BLOCK_BYTES", 1 << 20)
    table = pa.table({"a": np.zeros(10**6) if name[0] == "n" else ["x" * 10_000] * 1000})
    if name.endswith("gz"):
        (data / name).write_bytes(gzip.compress(b'{"a": 1}\n' * 10**6))
    else:
        write_table(data / name, table, 10**6)
    with pytest.raises(StorageError, match=f"{name} unpacks to more than the limit of 1 MiB"):
        bl.Shards(str(data / name), filesystem=files)[0]


def test_empty_files_and_row_groups_have_no_blocks(data):
    table = pa.table({"a": [1, 2]})
    with parquet.ParquetWriter(data / "0.parquet", table.schema) as writer:
        for part in (table[:0], table, table[:0]):
            writer.write_table(part)
    parquet.write_table(table[:0], data / "1.parquet")
    assert bl.Shards(data)["a"].tolist() == [1, 2]
