"""The collators of `transformers`.

Each rule first has the real collator make a batch of two. That says which keys there are, in which
order and of which dtypes, and is what the rule's own steps must give for the same two.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from batchline.generators import preserved_globals
from batchline.introspection import is_unpatched
from batchline.kernels import Array
from batchline.torch.vectorize import columns, containers, outside, runtime
from batchline.torch.vectorize.checks import identical
from batchline.torch.vectorize.conversions import cast_runs, ragged
from batchline.torch.vectorize.libraries.tokenizers import (
    require_plain,
    setting,
    special_token,
    tokenize,
)
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.runs import Runs
from batchline.torch.vectorize.values import (
    Call,
    Declined,
    Each,
    Fixed,
    ObjectRows,
    Value,
    Whole,
    dtype_of,
    example_of,
    is_constant,
    type_of,
)

_PADDED = "input_ids", "attention_mask", "token_type_ids", "special_tokens_mask"
_IGNORED = -100
_SHIFT = "prepare_decoder_input_ids_from_labels"


@dataclass
class _Batch:
    """The steps for a batch that is to be like `example`, key by key."""

    program: Program
    each: Each
    fields: dict[str, Value]
    example: Any
    made: dict[str, Any] = field(default_factory=dict)

    def runs(self, source: str, key: str | None = None) -> Value:
        rows = ragged(self.program, self.fields[source])
        if np.ndim(rows.example) != 1:
            raise Declined(f"{source} has more than one axis")
        dtype = (
            dtype_of(self.example[key or source]) if (key or source) in self.example else rows.dtype
        )
        rows = cast_runs(self.program, rows, dtype, singly=True)
        return columns.runs_in_order(self.program, rows, self.each)

    def put(self, key: str, template: str, *parts: Any) -> None:
        array = self.program.code(template, *parts)
        self.made[key] = self.program.whole("{}({})", torch.from_numpy, array)

    def stack(self, key: str, source: str) -> None:
        each = replace(self.each, item=self.fields[source])
        self.made[key] = columns.stacked(self.program, each, self.example[key])

    def pad(self, tokenizer: Any, padding: Any, length: Any, multiple: Any) -> Code:
        """Does the work of `tokenizer.pad` for the keys that it pads, and gives their width."""
        program = self.program
        require_plain(program, tokenizer, "pad _pad _get_padding_truncation_strategies")
        names = setting(program, tokenizer, "model_input_names")
        if names[0] != "input_ids":
            raise Declined("a tokenizer pads something other than input_ids")
        ids, left = self.runs("input_ids"), setting(program, tokenizer, "padding_side") == "left"
        strategy = getattr(padding, "value", padding)
        if strategy in (False, "do_not_pad"):
            return program.step("{}.even().shape[1]", ids)
        if strategy == "max_length" and length is None:
            length = setting(program, tokenizer, "model_max_length")
        width = program.step(
            "{}({}, {}, {})", _width, ids, length if strategy == "max_length" else None, multiple
        )
        fills = [setting(program, tokenizer, "pad_token_id"), 0]
        fills += [setting(program, tokenizer, "pad_token_type_id"), 1]
        for key, fill in zip(_PADDED, fills, strict=True):
            if key == "attention_mask" and key not in names:
                continue
            if key in self.fields:
                parts = _pad_like, self.runs(key), ids, fill, width, left
                self.put(key, "{}({}, {}, {}, {}, {})", *parts)
            elif key == "attention_mask":
                self.put(key, "{}({}, {}, {})", _mask, ids, width, left)
        return width

    def finish(self, **sources: str) -> Whole:
        """The batch. Keys that are not made yet are stacked from the fields of the same names."""
        for key, value in self.example.items():
            if value is None:
                self.made[key] = None
            elif key not in self.made:
                self.stack(key, sources.get(key, key))
        pairs = (self.program.code("{}: {}", key, self.made[key]) for key in self.example)
        return self.program.whole("{}({{{}}})", type(self.example), Code(", ".join(pairs)))

    def label(self, *names: str) -> str:
        """The first of these fields that there is, or else "labels"."""
        return next((name for name in names if name in self.fields), "labels")


def _width(runs: Runs, length: int | None, multiple: int | None) -> int:
    width = runs.width if length is None else length
    runtime.require(0 < width < 1 << 31, "there is no length to pad to")
    return -(-width // multiple) * multiple if multiple else width


def _mask(ids: Runs, width: int, left: bool) -> Array:
    return ids.filled(1).padded(0, width, left).astype(np.int64, copy=False)


def _pad_like(runs: Runs, ids: Runs, fill: int, width: int, left: bool) -> Array:
    is_alike = runs is ids or runs.lengths.tobytes() == ids.lengths.tobytes()
    runtime.require(is_alike, "a sample's fields differ in length")
    return runs.padded(fill, width, left)


def _collator(build: Callable[..., Whole]) -> Callable[[Program, Call], Whole]:
    """The rule for a call of which `build(batch, *owner, **other arguments)` writes the steps."""

    def rule(program: Program, call: Call) -> Whole:
        given, defaults = outside.bind(program, call.function, call.args, call.options)  # type: ignore[arg-type]
        [name] = [name for name, value in given.items() if isinstance(value, Each)]
        each = columns.samples_of(given.pop(name))
        options = defaults | example_of(given)
        if not all(is_constant(x) or isinstance(x, Fixed) for x in given.values()):
            raise Declined("a collator's option varies")
        fields = containers.as_dict(program, each.item)
        program.insist_on_types(*fields.values())

        def real(samples: list[Any]) -> Any:
            with preserved_globals(), warnings.catch_warnings(action="ignore"):
                return call.function(**options, **{name: copy.deepcopy(samples)})

        def write(program: Program, each: Each, example: Any) -> Whole:
            batch = _Batch(program, each, containers.as_dict(program, each.item), example)
            others = dict(options)
            owner = [others.pop("self")] if "self" in others else []
            return build(batch, *owner, **others)

        samples, example = _two_samples(example_of(fields), real)
        probe = Program(ragged=True)
        whole = write(probe, Each(ObjectRows(samples[1], probe.step("given"))), example)
        ours = probe.finish(Code(whole.name), limited=False)(np.arange(2), False, samples)
        with preserved_globals():
            if not identical(whole.draw(ours) if whole.draw else ours, example):
                raise Declined("this version of transformers collates in another way")
        title = call.function.__qualname__.partition(".")[0].removeprefix("torch_")
        program.note(
            title.replace("PreTrainedTokenizerBase", "tokenizer.pad"), draws=bool(whole.draw)
        )
        return write(program, each, example)

    return rule


def _two_samples(sample: dict[str, Any], real: Callable[[Any], Any]) -> tuple[list[Any], Any]:
    """Two that the collator takes, and their batch. They differ in length, if it allows that."""
    for keys in ((*_PADDED, "label", "labels"), _PADDED):
        with suppress(Exception):
            shorter = {key: sample[key][:-1] for key in keys if key in sample}
            if len(shorter["input_ids"]):
                return [sample | shorter, sample], real([sample | shorter, sample])
    return [sample, sample], real([sample, sample])


def _settings(program: Program, collator: Any, names: str) -> list[Any]:
    return [example_of(outside.attribute(program, collator, name)) for name in names.split()]


def _require_tensors(kind: Any) -> None:
    if kind != "pt":
        raise Declined("a collator is asked for something other than torch's tensors")


@_collator
def _default(batch: _Batch) -> Whole:
    for key, value in batch.fields.items():  # where the samples are tensors, so is the real code
        if (
            isinstance(value, ObjectRows)
            and type_of(value) is torch.Tensor
            and key in batch.example
        ):
            call = Call(torch.stack, (replace(batch.each, item=value),))
            batch.made[key] = columns.as_written(batch.program, call)
    label = batch.label("label", "label_ids")
    if label != "labels" and (
        "labels" in batch.fields or type_of(batch.fields[label]) is type(None)
    ):
        raise Declined("samples have two kinds of label, or a label is None")
    return batch.finish(labels=label)


@_collator
def _pad(batch: _Batch, tokenizer: Any, **options: Any) -> Whole:
    _require_tensors(options["return_tensors"])
    if options.get("padding_side") or options["return_attention_mask"] is not None:
        raise Declined("pad is given a side, or told about the attention mask")
    batch.pad(tokenizer, options["padding"], options["max_length"], options["pad_to_multiple_of"])
    return batch.finish()


def _pad_for(batch: _Batch, collator: Any) -> Code:
    names = "return_tensors tokenizer padding max_length pad_to_multiple_of"
    kind, *settings = _settings(batch.program, collator, names)
    _require_tensors(kind)
    return batch.pad(*settings)


@_collator
def _with_padding(batch: _Batch, collator: Any) -> Whole:
    _pad_for(batch, collator)
    if len(batch.fields.keys() & {"label", "labels", "label_ids"}) > 1:
        raise Declined("samples have two kinds of label")
    return batch.finish(labels=batch.label("label", "label_ids"))


def _pad_labels(batch: _Batch, collator: Any, key: str, width: Callable[[Value], Code]) -> None:
    tokenizer, fill = _settings(batch.program, collator, "tokenizer label_pad_token_id")
    labels = batch.runs(batch.label("label"), key)
    left = setting(batch.program, tokenizer, "padding_side") == "left"
    batch.put(key, "{}.padded({}, {}, {})", labels, fill, width(labels), left)


@_collator
def _token_classification(batch: _Batch, collator: Any) -> Whole:
    width, label = _pad_for(batch, collator), batch.label("label")
    if label in batch.fields:
        _pad_labels(batch, collator, label, lambda _: width)
    return batch.finish()


@_collator
def _seq2seq(batch: _Batch, collator: Any, return_tensors: Any) -> Whole:
    program = batch.program
    names = "model padding max_length pad_to_multiple_of"
    model, padding, length, multiple = _settings(program, collator, names)
    strategy = getattr(padding, "value", padding)
    if (
        return_tensors is not None
        or strategy in (False, "do_not_pad")
        or {"label", "labels"} <= batch.fields.keys()
    ):
        raise Declined("the seq2seq collator is used without padding, or with two kinds of label")
    _pad_for(batch, collator)
    if batch.example["labels"] is not None:
        length = length if strategy == "max_length" else None
        measure = partial(program.step, "{}({}, {}, {})", _width)
        _pad_labels(batch, collator, "labels", lambda labels: measure(labels, length, multiple))
        if hasattr(model, _SHIFT):
            batch.made["decoder_input_ids"] = _decoder_inputs(program, model, batch.made["labels"])
    return batch.finish()


def _decoder_inputs(program: Program, model: Any, labels: Whole) -> Whole:
    """Most models only shift the labels, which is quicker in NumPy. Others do it themselves."""
    probe = np.array([[5, 9, 4, 2], [7, 2, _IGNORED, _IGNORED], [_IGNORED, _IGNORED, 8, 2]])
    with suppress(Exception):
        config = model.config
        ids = [setting(program, config, f"{name}_token_id") for name in ("decoder_start", "pad")]
        theirs = getattr(model, _SHIFT)(labels=torch.tensor(probe))
        if identical(_shifted(torch.tensor(probe), *ids), theirs):
            program.binding("{}.config is {}", model, config)
            return program.whole("{}({}, {}, {})", _shifted, labels, *ids)
    return program.whole(f"{{}}.{_SHIFT}(labels={{}})", model, labels)


def _shifted(labels: torch.Tensor, start: int, pad: int) -> torch.Tensor:
    given = labels.numpy()
    out = np.empty_like(given)
    out[:, 0], out[:, 1:] = start, given[:, :-1]
    out[out == _IGNORED] = pad
    return torch.from_numpy(out)


def _seq2seq_of_known_model(program: Program, call: Call) -> Whole:
    """Looks at the model before the collator is tried, since that would run the model's code."""
    [model] = _settings(program, call.args[0].example, "model")
    for name in (_SHIFT, "_shift_right"):
        if hasattr(model, name):
            _require_as_written(program, model, name)
    return _seq2seq(program, call)


def _require_as_written(program: Program, owner: Any, name: str) -> None:
    method = getattr(owner, name)
    is_theirs = str(method.__module__).startswith("transformers.") and name not in vars(owner)
    if not (is_theirs and is_unpatched(type(getattr(method, "__self__", owner)), name)):
        raise Declined(f"{type(owner).__name__} has its own {name}")
    program.binding(f"{{}}.{name} == {{}}", owner, method)


@_collator
def _language_modelling(batch: _Batch, collator: Any) -> Whole:
    program = batch.program
    tokenizer, multiple, mlm = _settings(program, collator, "tokenizer pad_to_multiple_of mlm")
    if "offset_mapping" in batch.fields:
        raise Declined("samples have offsets")
    if "labels" in batch.fields:  # they are replaced, but must first make a tensor
        program.step("{}.even()", ragged(program, batch.fields["labels"]))
    batch.pad(tokenizer, True, None, multiple)
    ids = batch.made["input_ids"]
    if not mlm:
        parts = np.where, ids, setting(program, tokenizer, "pad_token_id"), _IGNORED
        batch.put("labels", "{0}({1}.numpy() == {2}, {3}, {1}.numpy())", *parts)
        return batch.finish()
    batch.made["labels"] = batch.made.get("special_tokens_mask")  # until they are drawn
    if batch.made["labels"] is None:
        require_plain(program, tokenizer, "get_special_tokens_mask")
        special = np.array(setting(program, tokenizer, "all_special_ids"))
        is_special = np.zeros(special.max() + 3, bool)  # with a place at each end for all others
        is_special[special + 1] = True
        batch.put("labels", "{}.take({}.numpy() + 1, mode='clip')", is_special, ids)
    for name in vars(collator):
        outside.attribute(program, collator, name)
    return replace(batch.finish(), draw=partial(_mask_tokens, copy.copy(collator)))


def _mask_tokens(collator: Any, batch: Any) -> Any:
    drawn = collator.torch_mask_tokens(batch["input_ids"], special_tokens_mask=batch["labels"])
    batch["input_ids"], batch["labels"] = drawn
    return batch


def _language_modelling_by_global_draws(program: Program, call: Call) -> Whole:
    """Looks at the collator before it is tried, since a generator of its own would move on."""
    collator = call.args[0].example
    _require_as_written(program, collator, "torch_mask_tokens")
    for name in ("seed", "generator", "whole_word_mask"):
        value = example_of(outside.attribute(program, collator, name))
        if value is not None and value is not False and value is not outside.MISSING:
            raise Declined(f"the language-modelling collator has a {name}")
    return _language_modelling(program, call)


def _remove_columns(program: Program, call: Call) -> Value:
    """`Trainer` wraps its collator in this. Its one message is logged by the first spot check."""
    collator, sample = call.args
    if not issubclass(type_of(sample), dict):
        return sample
    wanted = outside.attribute(program, collator.example, "signature_columns")
    wanted = outside.settled(program, wanted)
    return {
        key: value for key, value in containers.as_dict(program, sample).items() if key in wanted
    }


SUMMARIES = {
    "torch_default_data_collator": _default,
    "DataCollatorWithPadding.__call__": _with_padding,
    "DataCollatorForTokenClassification.torch_call": _token_classification,
    "DataCollatorForSeq2Seq.__call__": _seq2seq_of_known_model,
    "DataCollatorForLanguageModeling.torch_call": _language_modelling_by_global_draws,
    "RemoveColumnsCollator._remove_columns": _remove_columns,
    "PreTrainedTokenizerBase.__getattr__": special_token,
    "SpecialTokensMixin.__getattr__": special_token,
    "PreTrainedTokenizerBase.pad": _pad,
    "PreTrainedTokenizerBase.__call__": tokenize,
    "PreTrainedTokenizerBase.encode": tokenize,
    "PreTrainedTokenizerBase.encode_plus": tokenize,
}
TRANSPARENT = {"RemoveColumnsCollator.__call__"}
