"""torch's own ways to collate."""

from dataclasses import replace

import torch

from batchline.torch.vectorize import columns, outside
from batchline.torch.vectorize.collation import Collation
from batchline.torch.vectorize.conversions import ragged, size_in_bytes
from batchline.torch.vectorize.delivery import Delivery
from batchline.torch.vectorize.program import Code, Program
from batchline.torch.vectorize.values import (
    PYTHON_NUMBERS,
    Call,
    Declined,
    ObjectRows,
    Whole,
    example_of,
    type_of,
)

_LARGE_BYTES = 2048  # of a tensor that torch pads as quickly as we do


def _default_collate(program: Program, call: Call) -> Whole:
    [samples] = *call.args, *call.options.values()
    each = columns.samples_of(samples)
    if each.order or each.kind is not list:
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


SUMMARIES = {"default_collate": _default_collate, "pad_sequence": _pad_sequence}
TRANSPARENT = {"Subset.__getitem__"}
