import bz2
import gzip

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
    ],
)
def test_legacy_encodings_are_recognised_however_late(read, monkeypatch, text, encoding):
    monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 64)
    assert read(("plain\n" * 100 + text).encode(encoding))["text"][-1] == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как твои дела", "cp1251"),
        ("これは日本語の文章です", "cp932"),
        ("これは日本語の文章です", "euc-jp"),
        ("이 영화는 정말 재미있어요", "cp949"),
        ("這部電影非常好看", "big5"),
        ("Zażółć gęślą jaźń", "cp1250"),
        ("çok güzel değil", "cp1254"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("café naïve Müller", "mac-roman"),
    ],
)
def test_other_encodings_are_not_guessed_at(read, text, encoding):
    content = f"plain\n{text}\n".encode(encoding)
    with pytest.raises(ValueError, match=r"data.txt, line 2: .*encoding="):
        read(content)
    assert read(content, encoding=encoding)["text"] == ["plain", text]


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
    with pytest.raises(ValueError, match="bzip2"):
        read(bz2.compress(b"one\n"))
    with pytest.raises(ValueError, match="web page"):
        read("<!DOCTYPE html>\n<html>\n</html>\n", "a.csv")
    with pytest.raises(ValueError, match="git lfs pull"):
        read("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "a.csv")


def test_how_a_file_ends(read, blocks):
    assert read("one\r\ntwo\r\n\x1a") == {"text": ["one", "two"]}
    with pytest.raises(ValueError, match="line 2: the file ends in zero bytes"):
        read("one\ntw" + "\0" * 100)
