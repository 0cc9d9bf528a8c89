"""Keeping the documents of a packed row apart inside a transformers model.

No one set of arguments does that for every model. Recent ones find the documents by their
positions, older ones need a mask, and recurrent ones cannot be told at all. None of them says which
it is, so a model is tried before it is trusted.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from batchline.sources.packed import Packs
from batchline.sources.series import IGNORED

BOUNDARIES = ("use_cache", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""What goes with `position_ids`. Most models take these only through `**kwargs`."""

_POSITIONS_SUFFICE = torch.__version__ >= "2.6" or not transformers.__version__.startswith("4.")

Separation = Callable[[Tensor, torch.dtype], dict[str, Any]]
"""From positions and the model's dtype, to the arguments that keep documents apart."""

_trusted: WeakKeyDictionary[Any, dict[str | None, Separation]] = WeakKeyDictionary()


def packed_inputs(packs: Packs) -> dict[str, Any]:
    """The arguments of a causal model that finds documents by their positions."""
    labels = torch.full_like(packs.targets, IGNORED)
    labels[:, 1:] = packs.targets[:, :-1]  # the model shifts them back
    inputs = {"input_ids": packs.values, "labels": labels, "position_ids": packs.positions}
    inputs |= _by_positions(packs.positions, torch.float32)
    return inputs if _POSITIONS_SUFFICE else inputs | _by_mask(packs.positions, torch.float32)


def suited_to(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """`inputs`, which if they are packed get what `model` needs to keep their documents apart."""
    if not all(name in inputs for name in ("input_ids", "position_ids", *BOUNDARIES)):
        return inputs
    model = transformers.modeling_utils.unwrap_model(model)
    config, positions = getattr(model, "config", None), inputs["position_ids"]
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    attention, known = getattr(config, "_attn_implementation", None), _trusted.setdefault(model, {})
    if attention not in known:
        known[attention] = _find_separation(model, attention, inputs["input_ids"], dtype)
    if known[attention] is _by_mask:
        _check_window(config, positions)
    rest = {name: x for name, x in inputs.items() if name not in ("attention_mask", *BOUNDARIES)}
    return rest | known[attention](positions, dtype)


def _by_positions(positions: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """A cache would hide the positions. FlashAttention reads them only in a batch of one row."""
    starts = torch.cat([positions.flatten(), positions.new_zeros(1)]) == 0
    bounds, length = starts.nonzero().flatten().int(), positions.shape[1]
    return dict(zip(BOUNDARIES, (False, bounds, bounds, length, length), strict=True))


def _by_mask(positions: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """Eager attention adds its mask to the scores, so a boolean one would hide nothing."""
    documents = (positions == 0).cumsum(1)
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    mask = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype)
    return {"attention_mask": mask.masked_fill_(visible, 0)}


def _find_separation(
    model: Any, attention: str | None, ids: Tensor, dtype: torch.dtype
) -> Separation:
    """The first that gives each of two documents the logits that it has at the start of a row."""
    tokens = torch.tensor([[1, 2, 3, 4], [3, 4, 1, 2]], device=ids.device)
    tokens = tokens * max(int(ids.max()), 4) // 4  # spread over the vocabulary
    positions = torch.tensor([[0, 1, 0, 1]] * 2, device=ids.device)

    def logits(**inputs: Any) -> Tensor:
        output = model(input_ids=tokens, **inputs)
        scores: Tensor = output["logits"] if isinstance(output, Mapping) else output[0]
        return scores.float()

    failure = None
    takes_masks = attention in (None, "eager", "sdpa")
    for separation in (_by_positions, _by_mask) if takes_masks else (_by_positions,):
        try:
            with _evaluating(model):
                joined = logits(attention_mask=torch.ones_like(tokens))
                apart = logits(position_ids=positions, **separation(positions, dtype))
            alone = torch.cat([joined[:, :2], joined.flip(0)[:, :2]], dim=1)
            # Rounding differs by dtype and kernel, so the yardstick is the harm of not separating.
            if (apart - alone).norm() <= 0.05 * (joined - alone).norm():
                return separation
        except (AssertionError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            failure = error
    raise ValueError(
        f"{type(model).__name__} did not keep two packed documents apart in a trial. Packed rows "
        "need a causal language model whose tokens meet only in attention. Pad the documents "
        "instead: use a Table of input_ids and labels, with a BucketSampler."
    ) from failure


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _check_window(config: Any, positions: Tensor) -> None:
    """A mask that we give replaces the model's own, and with it any limit on how far it looks."""
    window = getattr(config, "sliding_window", None)
    if window and (longest := int(positions.max()) + 1) > window:
        raise ValueError(
            f"a packed document has {longest:,} tokens, but this model looks back only {window:,}, "
            f"which the mask that it needs would undo. Pack rows of at most {window:,} tokens, or "
            "upgrade torch and transformers."
        )
