import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.files.helpers import reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TREEBANK = """\
# sent_id = 1
# text = Im "Haus
1-2|Im|_|_|_|_|_|_|_|_
1|In|in|ADP|_|_|4|case|_|_
2|dem|der|DET|_|_|4|det|_|_
3|"|"|PUNCT|_|_|4|punct|_|SpaceAfter=No
4|Haus|Haus|NOUN|_|Case=Dat|0|root|_|_

# newpar
1|10 000|10 000|NUM|_|_|0|root|_|_
1.1|ist|sein|AUX|_|_|_|_|_|_
2|#|#|SYM|_|_|1|dep|_|_

""".replace("|", "\t")


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path, "data.conll")


WORD = st.tuples(
    st.sampled_from(['"', "#", "#tag", "007", "é", "NA", "a,b"]), st.sampled_from("OB")
)


@settings(max_examples=50)
@given(
    sentences=st.lists(st.lists(WORD, min_size=1, max_size=4), max_size=4),
    mark=st.sampled_from(["\t", " ", "   "]),
    gap=st.sampled_from(["\n", "\n\n", "\t\n"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    size=st.sampled_from([9, 1 << 20]),
)
def test_a_row_for_each_sentence(tmp_path_factory, sentences, mark, gap, end, encoding, size):
    sentences = [*sentences, [("last", "O")]]
    text = gap.join("".join(mark.join(word) + "\n" for word in words) for words in sentences)
    read = reader(tmp_path_factory.mktemp("conll"), "data.conll")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchline.files.text.BLOCK_BYTES", size)
        found = read(text.replace("\n", end).encode(encoding))
    assert [[*zip(*row, strict=True)] for row in zip(*found.values(), strict=True)] == sentences
    assert [*found] == ["words", "tags"]


def test_conll_2003(read, blocks):
    text = "-DOCSTART- -X- -X- O\n\n# id = 1\nAnn NNP B-NP B-PER\nran VBD B-VP O\n\n# # I-NP O"
    names = ["words", "pos", "chunks", "ner"]
    found = read(text, "eng.train", format="conll", names=names, columns=["words", "ner"])
    assert found == {"words": [["Ann", "ran"], ["#"]], "ner": [["B-PER", "O"], ["O"]]}
    assert [*read(text)] == ["words", "column_2", "column_3", "tags"]


def test_conll_u(read, blocks):
    found = read(TREEBANK, "a.conllu")
    assert found["form"] == [["In", "dem", '"', "Haus"], ["10 000", "#"]]
    assert (found["id"], found["head"]) == ([[1, 2, 3, 4], [1, 2]], [[4, 4, 4, 0], [0, 1]])


def test_conll_u_against_the_conllu_package(read):
    sentences = pytest.importorskip("conllu").parse(TREEBANK)
    found = read(TREEBANK, "a.conllu")
    for name in ("id", "form", "lemma", "upos", "head", "deprel"):
        assert found[name] == [[w[name] for w in s if type(w["id"]) is int] for s in sentences]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a O\n\nb O\nc\n", {}, "line 4: 'c' has 1 fields"),
        ("a O\n", {"names": ["x"]}, "names= has 1"),
        ("a 1\n\n\nb x\n", {"types": {"tags": list[int]}}, "line 4: .*'x'"),
        ("# a comment\n\n", {}, "no words"),
    ],
)
def test_bad_input(read, blocks, text, options, message):
    with pytest.raises(ValueError, match=f"data.conll.*{message}"):
        read(text, **options)


def test_a_file_without_blank_lines_is_refused(read):
    with pytest.raises(ValueError, match="line 3: this sentence is over the limit of 4 MiB"):
        read("a O\n\n" + "word O\n" * 1_000_000)
