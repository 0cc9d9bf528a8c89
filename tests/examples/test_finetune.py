"""The example on a tiny GPT-2, with a tokenizer that has a token for each byte."""

import json
import re

import pytest
import tokenizers
import transformers

from examples import finetune as example
from tests.helpers import assert_same

TEMPLATE = (
    "{% for message in messages %}[{{ message.role[0] }}]{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def chat(*turns):
    roles = ("user", "assistant") * len(turns)
    return {"messages": [{"role": x, "content": y} for x, y in zip(roles, turns, strict=False)]}


@pytest.fixture
def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.ByteLevelBPETokenizer({x: id for id, x in enumerate(alphabet)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, eos_token="<end>", chat_template=TEMPLATE
    )


@pytest.fixture
def run(tmp_path, tokenizer, capsys):
    transformers.set_seed(0)
    end = tokenizer.eos_token_id
    config = transformers.GPT2Config(
        vocab_size=257, n_embd=16, n_layer=1, n_head=2, bos_token_id=end, eos_token_id=end
    )
    for part in (transformers.GPT2LMHeadModel(config), tokenizer):
        part.save_pretrained(tmp_path / "tiny")

    def run(output, *arguments):
        common = ["--model", tmp_path / "tiny", "--output", tmp_path / output, "--rate", 0.01]
        example.main([*map(str, [*common, *arguments])])
        return capsys.readouterr().out

    return run


def test_only_the_assistants_turns_have_labels(tokenizer):
    row = example.encode(tokenizer, 100, chat("Hi", "Hello", "Bye", "So long"))
    assert tokenizer.decode(row["input_ids"]) == "[u]Hi<end>[a]Hello<end>[u]Bye<end>[a]So long<end>"
    assert tokenizer.decode([x for x in row["labels"] if x != -100]) == "Hello<end>So long<end>"
    assert all(x in (id, -100) for id, x in zip(row["input_ids"], row["labels"], strict=True))


def test_a_template_that_rewrites_earlier_turns_is_refused(tokenizer):
    tokenizer.chat_template = TEMPLATE.replace("message.content", "message.content * loop.last")
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        example.encode(tokenizer, 100, chat("Hi", "Hello", "Bye", "So long"))


def test_it_learns_and_a_resumed_run_ends_with_the_same_weights(run, tmp_path):
    output = run("unbroken", "--epochs", 2)
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", output))
    assert after < 0.7 * before
    steps = int(re.search(r"step 1 of (\d+)", output)[1])
    for stop in (3, steps - 3, 2):  # the second is at an epoch's end
        assert "loss after" not in run("resumed", "--epochs", 2, "--max-steps", stop)
    assert run("resumed", "--epochs", 2).count("tokens/s") == steps - 2
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same(load(tmp_path / "resumed").state_dict(), load(tmp_path / "unbroken").state_dict())


def test_chats_that_are_cut_before_their_answer_are_counted_and_left_out(run, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps([chat("Hi", "Yes"), chat("x" * 40, "No")] * 10))
    output = run("own", "--data", tmp_path / "own.json", "--length", 20, "--batch-size", 1)
    assert "10 of 20 chats have an answer" in output and "nan" not in output
    assert "> Hi\n" in output
