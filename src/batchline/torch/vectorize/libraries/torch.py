"""torch's own ways to collate, and to make tensors of lists."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import has_torch_function

from batchline.sources.exact import EXACT_IN_FLOAT
from batchline.torch.vectorize import columns, outside, runs
from batchline.torch.vectorize.collation import Collation
from batchline.torch.vectorize.conversions import ragged, size_in_bytes
from batchline.torch.vectorize.delivery import Delivery
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    ARRAYS,
    NUMBERS,
    PYTHON_NUMBERS,
    Call,
    Declined,
    ObjectRows,
    Whole,
    example_of,
    type_of,
)

_FEW = 16  # ints or tensors, for which torch's own functions are quicker
_LARGE_BYTES = 2048  # of a tensor that torch pads as quickly as we do


def _default_collate(program: Program, call: Call) -> Whole:
    [samples] = *call.args, *call.options.values()
    each = columns.samples_of(samples)
    if each.order or not (each.kind is list or type_of(each.item) in ARRAYS | NUMBERS):
        raise Declined("default_collate is given a tuple, or samples that have been sorted")
    return program.whole("{}", Collation(program).of(each.item))


def _pad_sequence(program: Program, call: Call) -> Whole:
    given, options = outside.bind(program, call.function, call.args, call.options)  # type: ignore[arg-type]
    each = columns.samples_of(given.pop("sequences"))
    options |= given
    if (
        type_of(each.item) is not torch.Tensor
        or type(options["padding_value"]) not in PYTHON_NUMBERS
    ):
        raise Declined("pad_sequence is given something other than tensors and a number")
    side, batch_first = options.get("padding_side", "right"), options["batch_first"]
    if type(side) is not str or type(batch_first) is not bool:
        raise Declined("an option of pad_sequence is not a constant")
    example = example_of(each.item)
    if isinstance(each.item, ObjectRows) and size_in_bytes(example) > _LARGE_BYTES:
        samples = Whole(Delivery(program).of(each))
        return columns.really(program, replace(call, args=(samples,), options=options))
    runs = columns.runs_in_order(program, ragged(program, each.item), each)
    empty, one = example.new_zeros(0), example.new_zeros(1)
    fill = call.function([empty, one], **options | {"batch_first": True})[0, 0].item()
    padded = program.code("{}.padded({}, None, {})", runs, fill, side == "left")
    program.note("pad_sequence")
    return program.whole(
        "{}({})",
        torch.from_numpy,
        padded if batch_first else Code(f"{padded}.swapaxes(0, 1).copy()"),
    )


def _from_ints(real: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for `torch.tensor`, which takes twenty times as long to read a list of ints."""

    def make(*args: Any, **options: Any) -> Any:
        data = args[0] if len(args) == 1 and (not options or options == longs) else None
        if type(data) is list and data and not has_torch_function((None,)):
            is_flat = type(data[0]) is int
            if type(data[0]) is list or (is_flat and len(data) >= _FEW):
                with suppress(Exception):
                    rows = runs.of_lists([data] if is_flat else data, int).even()
                    if rows.size:
                        return torch.from_numpy(rows[0] if is_flat else rows).clone()
        return real(*args, **options)

    longs = {"dtype": torch.int64} if real is not torch.LongTensor else None
    make.needs = list  # type: ignore[attr-defined]
    return make


def _padded(*args: Any, **options: Any) -> Any:
    """A stand-in for `pad_sequence`, for short, flat tensors of ids."""
    with suppress(Exception):
        if (padded := _padded_ids(*args, **options)) is not None:
            return padded
    return pad_sequence(*args, **options)


def _padded_ids(sequences: Any, batch_first: bool = False, padding_value: Any = 0) -> Any:
    kinds = {*map(type, sequences)} if type(sequences) in (list, tuple) else ()
    if kinds != {torch.Tensor} or type(batch_first) is not bool or has_torch_function((None,)):
        return None
    if type(padding_value) is not int or abs(padding_value) > EXACT_IN_FLOAT:
        return None
    if len(sequences) < _FEW or sequences[0].nbytes > _LARGE_BYTES:
        return None
    rows = runs.of_tensors(sequences, torch.int64, ()).padded(padding_value)
    return torch.from_numpy(rows if batch_first else rows.T).clone(
        memory_format=torch.contiguous_format
    )


STAND_INS: dict[Any, Callable[..., Any]] = {
    pad_sequence: _padded,
    **{real: _from_ints(real) for real in (torch.tensor, torch.as_tensor, torch.LongTensor)},
}
SUMMARIES = {"default_collate": _default_collate, "pad_sequence": _pad_sequence}
TRANSPARENT = {"Subset.__getitem__"}
