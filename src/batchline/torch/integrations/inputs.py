"""From a loader's batch to the keyword arguments of a transformers model."""

import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import BatchEncoding

from batchline.errors import warn
from batchline.seeding import rng
from batchline.sources.packed import Packs
from batchline.sources.series import IGNORED
from batchline.structure import Padded, to_tensors
from batchline.torch.integrations.packing import BOUNDARIES, packed_inputs, suited_to


def model_inputs(batch: Any, *, model: Any = None) -> dict[str, Any]:
    """A batch as the keyword arguments of a transformers model. It can be a `batch_transform`.

    A dict's padded columns become their values, with an `attention_mask` and with -100 in the
    padding of `labels`. Columns of text are left out. A lone `Padded` is the `input_ids`.

    `Packs` are for causal language models. They become `input_ids`, `labels` and the arguments that
    keep each document from attending to the others.

    Args:
        batch: `Packs`, `Padded` or a dict of columns.
        model: The model that `Packs` are for, on their device. It is tried once on eight tokens,
            and gets the arguments under which it keeps documents apart. Without it, they are those
            for a model that finds documents by their positions, as Llama and GPT-2 do.

    Raises:
        ValueError: If nothing keeps `model`'s documents apart.

    Examples:
        >>> from batchline import Packed
        >>> inputs = model_inputs(Packed([[1, 2, 3], [4, 5]], 6).take([0]))
        >>> inputs["labels"].tolist(), inputs["position_ids"].tolist()
        ([[-100, 2, 3, -100, 5, -100]], [[0, 1, 2, 0, 1, 0]])
    """
    inputs = _arguments(to_tensors(batch), wants=lambda name: True)
    if isinstance(batch, Mapping):
        _check_not_left_out(batch, inputs)
    return inputs if model is None else suited_to(model, inputs)


def _check_not_left_out(batch: Mapping[str, Any], inputs: dict[str, Any]) -> None:
    for name, argument in ("input_ids", "input_ids"), ("labels", "labels"), ("label", "labels"):
        if name in batch and argument not in inputs:
            raise TypeError(
                f"column {name!r} is a list, which a model cannot take: {batch[name]!r:.60}. Turn "
                "words into ids with a Vocabulary, wrap sequences in Ragged, or drop the column."
            )


class TokenizerPadding(NamedTuple):
    """How a tokenizer pads."""

    token: int
    side: str


@dataclass
class ModelInputs:
    """Turns a source's batch into a model's keyword arguments, after the user's own transform.

    Attributes:
        wanted: The model's arguments, or None to keep every column.
        padding: That of the Trainer's tokenizer, if it has one. Where the source has `input_ids`,
            this then stands for the tokenizer's collator, and so comes before the transform.
    """

    transform: Callable[[Any], Any] | None
    wanted: Collection[str] | None
    padding: TokenizerPadding | None

    def __call__(self, batch: Any) -> Any:
        if self.transform is None:
            return self._arguments(batch)
        if self.padding is not None and isinstance(batch, Mapping) and "input_ids" in batch:
            return self.transform(BatchEncoding(self._arguments(batch)))
        return self._arguments(self.transform(batch))

    def _arguments(self, batch: Any) -> dict[str, Any]:
        if self.padding is not None and isinstance(batch, Mapping):
            batch = _as_tokenizer_would(batch, self.padding)
        return _arguments(batch, self._wants)

    def _wants(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted or name in BOUNDARIES


def _arguments(batch: Any, wants: Callable[[str], bool]) -> dict[str, Any]:
    if isinstance(batch, Packs):
        return packed_inputs(batch)
    if isinstance(batch, Padded):
        batch = {"input_ids": batch}
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a transformers model needs a dict of its arguments, not a {type(batch).__name__}. "
            "Name the columns, as in Table({'input_ids': ...}), or return a dict from a "
            "batch_transform."
        )
    inputs: dict[str, Any] = {}
    masks: dict[str, Any] = {}
    for name, column in batch.items():
        if isinstance(column, Packs):
            raise TypeError(
                f"column {name!r} is packed. Use the Packed itself as the dataset, outside any "
                "Table, and give it the labels: Packed(documents, length, labels=labels)."
            )
        if isinstance(column, list) or not wants(name):  # a list holds strings
            continue
        if name.endswith("_ids"):
            column = _widened(column)
        if name in ("label", "label_ids", "labels"):
            inputs["labels"] = _labels(column)
        elif not isinstance(column, Padded):
            inputs[name] = column
        elif name.endswith("attention_mask"):
            inputs[name] = column.values.masked_fill(column.padding_mask, 0)
        else:
            inputs[name] = column.values
            prefix = "decoder_" if name.startswith("decoder_") else ""
            if name == f"{prefix}input_ids" or f"{prefix}input_ids" not in batch:
                masks.setdefault(f"{prefix}attention_mask", column.mask)
    for name, mask in masks.items():
        if wants(name):
            inputs.setdefault(name, mask.long())
    return inputs


def _labels(column: Any) -> torch.Tensor:
    values: torch.Tensor = column.values if isinstance(column, Padded) else column
    values = values.float() if values.is_floating_point() else values.long()
    if not isinstance(column, Padded):
        return values
    padding = column.padding_mask.view(*column.mask.shape, *[1] * (values.ndim - 2))
    return values.masked_fill(padding, IGNORED)


def _as_tokenizer_would(batch: Mapping[str, Any], padding: TokenizerPadding) -> dict[str, Any]:
    """Integers as int64, and the tokenizer's padding where `input_ids` has only the default one."""
    batch = {name: _widened(column) for name, column in batch.items()}
    ids = batch.get("input_ids")
    if not (isinstance(ids, Padded) and _ends_in_padding(ids)) or ids.values[~ids.mask].any():
        return batch
    batch["input_ids"] = ids._replace(values=ids.values.where(ids.mask, padding.token))
    if padding.side == "left":
        for name, column in batch.items():
            if isinstance(column, Padded) and _ends_in_padding(column):
                batch[name] = _padded_on_the_left(column)
    return batch


def _widened(column: Any) -> Any:
    if isinstance(column, Padded):
        return column._replace(values=_widened(column.values))
    whole = torch.is_tensor(column) and not (column.is_floating_point() or column.is_complex())
    return column.long() if whole and column.dtype != torch.bool else column


def _ends_in_padding(column: Padded) -> bool:
    return not (column.mask[:, 1:] > column.mask[:, :-1]).any()


def _padded_on_the_left(column: Padded) -> Padded:
    mask, values = column.mask.flip(1), torch.empty_like(column.values)
    values[mask], values[~mask] = column.values[column.mask], column.values[column.padding_mask]
    return Padded(values, column.lengths, mask)


@dataclass
class Inherited:
    """Training's transform in evaluation, which says so if its first batch is a random one."""

    transform: Callable[[Any], Any]
    tried: bool = False

    def __call__(self, batch: Any) -> Any:
        if self.tried:
            return self.transform(batch)
        self.tried, before = True, _generator_states()
        batch = self.transform(batch)
        if _generator_states() != before:
            warn(
                "Evaluation uses the batch_transform of loader_options, which draws random "
                "numbers. Name one in eval_loader_options: None for no transform, or this one if "
                "that is meant."
            )
        return batch


def _generator_states() -> tuple[Any, ...]:
    _, words, *rest = np.random.get_state()
    of_numpy = np.asarray(words).tobytes(), rest
    return random.getstate(), of_numpy, torch.get_rng_state().tolist(), rng().bit_generator.state
