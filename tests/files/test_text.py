import bz2
import gzip
import lzma
from functools import partial

import pyarrow as pa
import pytest

from tests.files.helpers import reader


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "data.txt")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_row_for_each_line(read, blocks, end, encoding):
    lines = ["007", "", " ", 'a, "b"\tc ', "one\u2028two\x85three\x0c", "👩‍🔬"]
    content = end.join([*lines, "", " ", ""]).encode(encoding)
    assert read(content) == {"text": lines}
    assert read(gzip.compress(content), "data.TXT.GZ", names=["line"]) == {"line": lines}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Größe: 5 €, à côté “so” ¿qué? São João", "cp1252"),
        ("it’s", "cp1252"),  # noqa: RUF001
        ("这部电影非常好看，我很喜欢", "gbk"),  # noqa: RUF001
        ("北京 and 上海", "gbk"),
        ("ÖL", "cp1252"),
        ("déjà vu, José, £5", "cp1252"),
        ("la variabile del cursore è nulla, e non è questa", "cp1252"),
        ("à la, à la, à la", "cp1252"),
        ("Привет, как твои дела", "cp1251"),
        ("Nie można otworzyć pliku, ponieważ ścieżka jest błędna. Spróbuj później", "cp1250"),
        ("Dosya açılamadı, çünkü bağlantı başarısız oldu. Kullanıcı adı yanlış", "cp1254"),  # noqa: RUF001
        ("これは日本語の文章です", "cp932"),
        ("これは日本語の文章です", "euc-jp"),
        ("이 영화는 정말 재미있어요", "cp949"),
    ],
)
def test_legacy_encodings_are_recognised_however_late(read, monkeypatch, text, encoding):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 64)
    with pytest.warns(UserWarning, match="data.txt, line 101: .*encoding="):
        assert read(("plain\n" * 100 + text).encode(encoding))["text"][-1] == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("這部電影非常好看", "big5"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("çok güzel değil", "cp1254"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("café naïve Müller", "mac-roman"),
    ],
)
def test_a_wrong_guess_is_never_silent(read, recwarn, text, encoding):
    content = f"plain\n{text}\n".encode(encoding)
    assert read(content, encoding=encoding)["text"] == ["plain", text] and not recwarn
    with pytest.warns(UserWarning, match=r"data.txt, line 2: .*encoding="):
        read(content)


def test_utf8_below_a_legacy_encoding_is_refused(read, monkeypatch):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 1)
    with pytest.raises(ValueError, match="line 2: this is not valid cp1252"):
        read("café\n".encode("cp1252") + "café\n".encode())


def test_a_zero_byte_does_not_make_utf16(read):
    assert read("one\0two and more\ncafé\n")["text"] == ["one\0two and more", "café"]


@pytest.mark.parametrize(("codec", "suffix"), [("gzip", "gz"), ("bz2", "bz2"), ("zstd", "zst")])
def test_compressed_text_in_several_members(read, blocks, codec, suffix):
    pack = {"gzip": gzip.compress, "bz2": bz2.compress}.get(codec)
    packed = (pack or partial(pa.compress, codec=codec, asbytes=True))("één\ntwo\n".encode())
    assert read(packed * 2, f"a.txt.{suffix}")["text"] == ["één", "two"] * 2
    with pytest.raises(ValueError, match=f"line .*{codec} data is cut short"):
        read(packed[:-3])


def test_gzip_that_is_padded_with_zeros(read, blocks):
    assert read(gzip.compress(b"one\ntwo\n") + bytes(500)) == {"text": ["one", "two"]}


def test_endless_blank_lines_are_refused(read):
    with pytest.raises(ValueError, match="line 2: this run of blank lines is over the limit"):
        read(gzip.compress(b"one\n" + b"\n" * (9 << 20) + b"two\n", 1))


def test_damaged_utf8_is_not_taken_for_another_encoding(read, blocks):
    with pytest.raises(ValueError, match="line 4: this is not valid utf-8"):
        read("café\nnaïve\nplain\nMü".encode()[:-1])


def test_files_cut_short(read):
    with pytest.raises(ValueError, match=r"data.txt, line .*cut short"):
        read(gzip.compress(b"line\n" * 1000)[:-6])
    with pytest.raises(ValueError, match=r"data.txt, line .*not valid utf-16"):
        read("one\ntwo".encode("utf-16")[:-1])
    with pytest.raises(ValueError, match=r"data.txt is empty"):
        read("")


def test_files_that_only_pass_for_text(read):
    with pytest.raises(ValueError, match="workbook"):
        read(b"PK\x03\x04\x14\x00", "book.csv")
    with pytest.raises(ValueError, match="xz"):
        read(lzma.compress(b"one\n"))
    with pytest.raises(ValueError, match="web page"):
        read("<!DOCTYPE html>\n<html>\n</html>\n", "a.csv")
    with pytest.raises(ValueError, match="git lfs pull"):
        read("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "a.csv")


def test_how_a_file_ends(read, blocks):
    assert read("one\r\ntwo\r\n\x1a") == {"text": ["one", "two"]}
    with pytest.raises(ValueError, match="line 2: the file ends in zero bytes"):
        read("one\ntw" + "\0" * 100)
