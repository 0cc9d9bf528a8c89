"""Tokenizers of the common kinds, trained on the spot."""

import random
from functools import cache

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

WORDS = "the a of cat dog runs Quickly über naïve 3.5 don't , . ! 字 👊 unbelievable loader".split()  # noqa: SIM905


def texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 24))) for _ in range(count)]


def _bert():
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {
        f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")
    }
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return backend, trainers.WordPieceTrainer, special, names


def _gpt2():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.ByteLevel()
    return backend, trainers.BpeTrainer, {"eos_token": "<|end|>"}, ["input_ids", "attention_mask"]


def _t5(*first):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Metaspace()])
    backend.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B </s>", [("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return backend, trainers.BpeTrainer, special, ["input_ids", "attention_mask"]


KINDS = {
    "bert": _bert,
    "gpt2": _gpt2,
    "t5": lambda: _t5(pre_tokenizers.WhitespaceSplit()),
    "sentencepiece": _t5,
}


@cache
def _trained(kind):
    backend, trainer, special, names = KINDS[kind]()
    settings = trainer(vocab_size=70, special_tokens=[*special.values()], show_progress=False)
    backend.train_from_iterator(texts(50), settings)
    return backend.to_str(), special | {"model_input_names": names, "model_max_length": 200}


def tokenizer(kind="bert", **options):
    saved, settings = _trained(kind)
    backend = Tokenizer.from_str(saved)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings | options)
