"""A fast tokenizer of `transformers`, called for one text at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from batchline.introspection import is_unpatched
from batchline.torch.vectorize import outside, runs, runtime
from batchline.torch.vectorize.checks import identical
from batchline.torch.vectorize.conversions import reshaped
from batchline.torch.vectorize.libraries._encoding import encoder_for, parts_of
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    INT64,
    ArrayRows,
    Call,
    Declined,
    Fixed,
    ObjectRows,
    OneRow,
    RaggedRows,
    Record,
    Value,
    dtype_of,
    example_of,
    is_constant,
    type_of,
)

_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "special_tokens_mask": "special_tokens_mask",
}
_OPTIONS = {
    *("add_special_tokens", "padding", "truncation", "max_length", "pad_to_max_length"),
    *("return_tensors", "return_token_type_ids", "return_attention_mask"),
    *("return_special_tokens_mask", "padding_side", "pad_to_multiple_of", "verbose"),
}
_METHODS = (
    "__call__ encode encode_plus _call_one _encode_plus _batch_encode_plus _convert_encoding "
    "set_truncation_and_padding _get_padding_truncation_strategies _switch_to_input_mode "
    "_switch_to_target_mode"
)
# Before version 5, these models' classes wrap the methods in nothing but an assertion.
_PLAIN_MODELS = {"bart", "bloom", "codegen", "deberta", "gpt2", "longformer", "roberta"}
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_PROBES = "", " Über  the 3.5 wörds,\tof\na probe! 字 ", "long " * 40


def require_plain(program: Program, tokenizer: Any, methods: str) -> None:
    """Shows that these methods, where it has them, are those that all tokenizers share."""
    kind = type(tokenizer)
    for name in methods.split():
        if (method := getattr(kind, name, None)) is None:
            continue
        path = str(method.__module__).split(".")
        is_shared = path[0] == "transformers" and (len(path) == 2 or path[2] in _PLAIN_MODELS)
        if not (is_shared and is_unpatched(kind, name)) or name in vars(tokenizer):
            raise Declined(f"{kind.__name__} has its own {name}")
        program.binding(f"{{}}.{name} == {{}}", tokenizer, getattr(tokenizer, name))


def setting(program: Program, tokenizer: Any, name: str) -> Any:
    """An attribute, which the tokenizer may compute."""
    value = getattr(tokenizer, name)
    program.binding(
        f"{{}}.{name} == {{}}", tokenizer, value.copy() if type(value) is list else value
    )
    return value


def special_token(program: Program, call: Call) -> Value:
    """The rule for such attributes as `pad_token_id`."""
    tokenizer, name = example_of(call.args)
    if not name.endswith(("_token", "_token_id")) or not is_constant(getattr(tokenizer, name)):
        raise Declined(f"a tokenizer would have to compute {name}")
    return setting(program, tokenizer, name)


def _with_target(program: Program, call: Call) -> Record:
    """`tokenizer(text, text_target=...)` is two calls."""
    options = dict(call.options)
    target = {"text_target": options.pop("text_target")}
    source = tokenize(program, replace(call, options=options))
    others = {name: value for name, value in options.items() if name not in ("text", "text_pair")}
    labels = tokenize(program, Call(call.function, call.args[:1], others | target))
    example = call.example()
    if not identical(example.data, source.example.data | {"labels": labels.example["input_ids"]}):
        raise Declined("a tokenizer treats a target in a way of its own")
    return Record(example, source.fields | {"labels": labels.fields["input_ids"]}, source.first)


def _encode_with(tokenizer: Any, keys: list[str], options: dict[str, Any], has_pairs: bool) -> Any:
    """A function from texts, and perhaps their pairs, to the `Runs` of each key."""
    backend, wanted = tokenizer.backend_tokenizer, [key for key in keys if key != "attention_mask"]
    fields, adds_special = [_FIELDS[key] for key in wanted], options.get("add_special_tokens", True)
    encoder, is_cut = encoder_for(backend, fields, adds_special, has_pairs), backend.truncation

    def encode(*texts: list[str]) -> list[runs.Runs]:
        found = {key: runs.of_lists(x, int) for key, x in zip(wanted, encoder(*texts), strict=True)}
        ids = found["input_ids"]
        if not is_cut and ids.width > tokenizer.model_max_length:
            warning = options.get("max_length"), options.get("verbose", True)
            tokenizer._eventual_warn_about_too_long_sequence(range(ids.width), *warning)
        return [found.get(key) or ids.filled(1) for key in keys]

    return encode


@contextmanager
def _without_threads() -> Iterator[None]:
    """Once the library has started threads, it complains in every worker that is forked."""
    is_set = _PARALLELISM in os.environ
    os.environ.setdefault(_PARALLELISM, "false")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(_PARALLELISM, None)


@_without_threads()
def tokenize(program: Program, call: Call) -> Value:
    """The rule for `tokenizer(text)`, `.encode_plus()` and `.encode()`."""
    if "text_target" in call.options and (call.args[1:] or "text" in call.options):
        return _with_target(program, call)
    owner, texts, options = _arguments(program, call)
    tokenizer = owner.example
    if not getattr(tokenizer, "is_fast", False):
        raise Declined("a tokenizer is not a fast one")
    require_plain(program, tokenizer, _METHODS)
    for name in ("padding_side", "truncation_side", "model_max_length", "split_special_tokens"):
        program.guard(f"{{}}.{name} == {{}}", tokenizer, getattr(tokenizer, name))
    setting(program, tokenizer, "model_input_names")
    backend = outside.attribute(program, tokenizer, "_tokenizer").example
    program.binding("{}({}) == {}", parts_of, backend, parts_of(backend))

    def real(texts: list[str]) -> Any:
        if "text_target" in call.options:
            return call.function(tokenizer, text_target=texts[0], **options)
        return call.function(tokenizer, *texts, **options)

    example = real(example_of(texts))  # which leaves the backend set as these options set it
    is_bare = not hasattr(example, "keys")
    examples = {"input_ids": example} if is_bare else dict(example)
    encoder = _encode_with(tokenizer, [*examples], options, len(texts) == 2)
    padding = backend.padding or {}
    width, multiple = padding.get("length"), padding.get("pad_to_multiple_of")
    if multiple and (not width or width % multiple):
        raise Declined("each text is padded to a multiple of some length")
    fills = {"attention_mask": 0, "special_tokens_mask": 1}
    if width:
        fills["input_ids"] = setting(program, tokenizer, "pad_token_id")
        fills["token_type_ids"] = setting(program, tokenizer, "pad_token_type_id")
    left = padding.get("direction") == "left"

    for probe in ([text, *_PROBES[1 : len(texts)]] for text in _PROBES):
        theirs = {"input_ids": real(probe)} if is_bare else real(probe)
        for key, ours in zip(examples, encoder(*([text] for text in probe)), strict=True):
            row = ours.padded(fills.get(key, 0), max(width or 0, ours.width), left)
            if row.ravel().tolist() != np.ravel(np.asarray(theirs[key])).tolist():
                raise Declined("a tokenizer gives other tokens for a batch than for one text")

    found = program.step("{}(" + "{}, " * len(texts) + ")", encoder, *texts)
    fields = {}
    for place, (key, one) in enumerate(examples.items()):
        name = program.step(f"{{}}[{place}]", found, optional=True)
        if width:
            name = program.step("{}.padded({}, {}, {})", name, fills[key], width, left)
        fields[key] = _field(program, one, name, is_padded=bool(width))
    program.note("the tokenizer", heavy=True)
    if is_bare:
        return fields["input_ids"]
    first = program.step("{}([" + "{}[0], " * len(texts) + "])", real, *texts, optional=True)
    return Record(example, fields, first)


def _arguments(program: Program, call: Call) -> tuple[Fixed, list[Value], dict[str, Any]]:
    (owner, *texts), options = call.args, dict(call.options)
    for name in ("text", "text_pair") if texts or "text" in options else ("text_target",):
        texts += [options.pop(name)] if name in options else []
    texts = texts[:1] if texts[1:] == [None] else texts
    if not isinstance(owner, Fixed) or len(texts) not in (1, 2):
        raise Declined("a tokenizer is given more than a text or a pair")
    if not all(isinstance(text, ObjectRows) and type_of(text) is str for text in texts):
        raise Declined("a tokenizer is given something other than each sample's text")
    if options.keys() - _OPTIONS or not is_constant([*options.values()]):
        raise Declined("a tokenizer is given an option that is not supported, or that varies")
    return owner, texts, options


def _field(program: Program, example: Any, name: Code, is_padded: bool) -> Value:
    if type(example) is list:
        return RaggedRows(
            example, program.step("{}({})", runs.of_rows, name) if is_padded else name, INT64
        )
    if dtype_of(example) != INT64 or example.ndim != 2:
        raise Declined("a tokenizer gives no tokens for the first text")
    if is_padded:
        return reshaped(program, ArrayRows(example[0], name), example)
    program.step("{}({}.lengths.all(), {})", runtime.require, name, "a text has no tokens")
    return OneRow(example, RaggedRows(example[0], name, INT64))
