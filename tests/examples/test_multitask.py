import re

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from examples import multitask as example

KINDS = {
    "lovely": ("NOT", "NULL", "NULL"),
    "darn": ("OFF", "UNT", "NULL"),
    "you": ("OFF", "TIN", "IND"),
    "they": ("OFF", "TIN", "GRP"),
    "it": ("OFF", "TIN", "OTH"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files laid out as OLID's are, in which one word of each tweet decides its labels."""
    folder, rng = tmp_path_factory.mktemp("olid"), np.random.default_rng(0)
    rows = [
        (str(number), "so " * rng.integers(4) + word + " NULL" * rng.integers(4), *KINDS[word])
        for number, word in enumerate(rng.choice(list(KINDS), 700))
    ]

    def save(name, rows, delimiter="\t"):
        (folder / name).write_text("".join(delimiter.join(row) + "\n" for row in rows))

    header = ("id", "tweet", "subtask_a", "subtask_b", "subtask_c")
    save("olid-training-v1.0.tsv", [header, *rows[:600]])
    for column, task in enumerate("abc", 2):
        test = [row for row in rows[600:] if row[column] != "NULL"]
        save(f"testset-level{task}.tsv", [row[:2] for row in [header, *test]])
        save(f"labels-level{task}.csv", [(row[0], row[column]) for row in test[::-1]], ",")
    return folder


def scores_in(output):
    return np.array(re.findall(r"macro-F1 (\S+) \(majority class: (\S+)\)", output), float).T


def test_all_three_heads_learn(folder, capsys):
    example.main(["--data", str(folder), "--epochs", "4"])
    scores, majority = scores_in(capsys.readouterr().out)
    assert len(scores) == 3 and scores.min() > 0.95 and majority.max() < 0.5


def test_olid(shared, capsys):
    example.main(["--data", str(shared("data/olid")), "--epochs", "1"])
    scores, majority = scores_in(capsys.readouterr().out)
    assert majority.round(2).tolist() == [0.42, 0.47, 0.21]
    assert scores[0] >= 0.68 and scores[2] > majority[2]


def test_missing_data_says_where_to_get_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"olid-training-v1.0.tsv\n.*malmasi/olid.*--data"):
        example.main([])


def test_padding_and_missing_labels_have_no_say(folder):
    train, _, _, vocabulary = example.load_tables(folder)
    model = example.Tagger(len(vocabulary)).eval()
    harmless = train.select(np.flatnonzero(np.asarray(train["a"]) == 0)[:20])
    (batch,) = example.DataLoader(harmless, batch_size=20)
    scores = model(batch["tokens"])
    alone = torch.cat([model(row["tokens"])["a"] for row in example.DataLoader(harmless)])
    torch.testing.assert_close(scores["a"], alone)
    loss = example.total_loss(scores, batch, example.class_weights(train))
    loss.backward()
    assert loss.isfinite() and model.heads["a"].weight.grad.any()
    assert not model.heads["b"].weight.grad.any() and not model.heads["c"].weight.grad.any()


def test_macro_f1():
    truth, guesses = np.random.default_rng(0).integers(3, size=(2, 50))
    expected = f1_score(truth[5:], guesses[5:], average="macro")
    truth[:5] = example.NO_LABEL
    assert example.macro_f1(truth, guesses) == pytest.approx(expected)
