"""Doing for many texts what the backend of a fast tokenizer, as it is set now, does for each."""

import json
import re
from itertools import chain
from typing import Any

from batchline.torch.vectorize.values import Declined

Lists = list[list[int]]

_STAGES = "normalizer", "pre_tokenizer", "post_processor"
# Up to a space that follows no other white space.
_WORD = re.compile(r"(?s).[^ ]*(?:(?<![\w!-~]) [^ ]*)*")
_MANY_WORDS = 256  # for which it pays to wake the library's threads
_MAX_WORDS, _MAX_WORD_LENGTH = 100_000, 64


def parts_of(backend: Any) -> list[Any]:
    """What decides how a backend splits a text. Of its vocabulary, only the size."""
    stages = (getattr(backend, stage) for stage in _STAGES)
    model = backend.get_vocab_size(False), getattr(backend.model, "dropout", None)
    return [*map(_state, stages), *model, backend.get_added_tokens_decoder()]


def _state(stage: Any) -> Any:
    kind = type(stage).__name__
    # A precompiled normalizer has no settings, and a table that takes long to write out.
    return kind if kind in ("NoneType", "Precompiled") else stage.__getstate__()


def encoder_for(backend: Any, fields: list[str], adds_special: bool, has_pairs: bool) -> "Encoder":
    is_wordwise = not has_pairs and _goes_word_by_word(backend)
    return (_WordEncoder if is_wordwise else Encoder)(backend, fields, adds_special)


class Encoder:
    """Gives these fields of the texts' `Encoding`s, without padding.

    It shares the backend's vocabulary and stages, but not the settings, which every call changes.
    """

    def __init__(self, backend: Any, fields: list[str], adds_special: bool) -> None:
        self._fields, self._adds_special = fields, adds_special
        self._own = own = type(backend)(backend.model)
        for stage in _STAGES:
            if (part := getattr(backend, stage)) is not None:
                setattr(own, stage, part)
        own.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
        own.encode_special_tokens = backend.encode_special_tokens
        if backend.truncation:
            own.enable_truncation(**backend.truncation)
        if parts_of(own) != parts_of(backend) or getattr(backend.model, "dropout", None):
            raise Declined("a tokenizer is random, or cannot be copied")

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> list[Lists]:
        inputs: Any = texts
        if pairs is not None:  # alone, a text with an empty pair counts as having none
            inputs = [(x, pair) if pair else x for x, pair in zip(texts, pairs, strict=True)]
        found = self._own.encode_batch_fast(inputs, add_special_tokens=self._adds_special)
        return [[getattr(each, field) for each in found] for field in self._fields]


def _goes_word_by_word(backend: Any) -> bool:
    """Whether, as for BERT, GPT-2 and T5, no token depends on what lies beyond a space."""
    normalizer, splitter = backend.normalizer, backend.pre_tokenizer
    match type(normalizer).__name__, type(splitter).__name__:
        case "BertNormalizer" | "NoneType", "BertPreTokenizer":
            pass
        case "NoneType", "ByteLevel" if splitter.use_regex:
            pass
        case "Precompiled" | "NoneType", "Sequence" if _is_t5s(json.loads(_state(splitter))):
            pass
        case _:
            return False
    added, cut = backend.get_added_tokens_decoder().values(), backend.truncation
    forms = [token.content for token in added]
    forms += [normalizer.normalize_str(x.content) for x in added if normalizer and x.normalized]
    if any(token.rstrip for token in added) or any(" " in form for form in forms):
        return False
    return not cut or (cut["strategy"] != "only_second" and not cut["stride"])


def _is_t5s(splitter: dict[str, Any]) -> bool:
    steps = [(step["type"], step.get("prepend_scheme")) for step in splitter["pretokenizers"]]
    return steps == [("WhitespaceSplit", None), ("Metaspace", "always")]


class _WordEncoder(Encoder):
    """Asks the backend only about words that it has not met, which after a while are few."""

    def __init__(self, backend: Any, fields: list[str], adds_special: bool) -> None:
        super().__init__(backend, fields, adds_special)
        self._own.no_truncation()
        self._known: dict[str, list[int]] = {}
        one = self._own.encode("a", add_special_tokens=adds_special)
        inside = [place for place, flag in enumerate(one.special_tokens_mask) if not flag]
        start, stop = inside[0], inside[-1] + 1
        rows = [getattr(one, field) for field in fields]
        self._frames = [(row[:start], row[start], row[stop:]) for row in rows]
        self._kept = slice(None)
        if cut := backend.truncation:
            room = cut["max_length"] - (len(one) - len(inside))
            if room < 1:
                raise Declined("max_length leaves no room for the text")
            self._kept = slice(room) if cut["direction"] == "right" else slice(-room, None)

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> list[Lists]:
        split, known = [*map(_WORD.findall, texts)], self._known
        new = [*{*chain.from_iterable(split)}.difference(known)]
        if len(new) < _MANY_WORDS:
            found = [self._own.encode(word, add_special_tokens=False) for word in new]
        else:
            found = self._own.encode_batch_fast(new, add_special_tokens=False)
        known.update(zip(new, [each.ids for each in found], strict=True))
        bodies = [[*chain.from_iterable(map(known.__getitem__, x))][self._kept] for x in split]
        for word in new:
            if len(known) > _MAX_WORDS or len(word) > _MAX_WORD_LENGTH:
                known.pop(word, None)
        return [
            [before + (ids if field == "ids" else [each] * len(ids)) + after for ids in bodies]
            for field, (before, each, after) in zip(self._fields, self._frames, strict=True)
        ]
