"""Finding the blocks of a loader's dataset, and saying when they cannot be made use of."""

from collections.abc import Collection
from typing import Any

import numpy as np

from batchline.blocks import Blocks, Chained, aligned, chained, selected
from batchline.errors import warn
from batchline.introspection import attributes_of
from batchline.kernels import checked_rows
from batchline.sources.base import Source, blocks_in
from batchline.sources.mix import Mix, misplaced
from batchline.sources.wrapped import parts_of, torch_class
from batchline.structure import children

_MOST_VISITS = 4  # to the average block, in a view that still keeps its rows together


def blocks_of(dataset: Any) -> Blocks | None:
    """How the dataset's rows lie in blocks. A mixture's are those of its sources, chained."""
    for part in parts_of(dataset):
        _check_hides_nothing(part)
    blocks = (
        _chained(dataset.sources.values()) if isinstance(dataset, Mix) else _blocks_under(dataset)
    )
    if blocks and _is_scattered(blocks):
        warn(
            "This view's rows jump between the blocks of its files, so each block may be fetched "
            "many times. Select rows in rising order, as split and filter do, and leave shuffling "
            "to the loader."
        )
    return blocks


def _blocks_under(dataset: Any) -> Blocks | None:
    if isinstance(dataset, Source):
        return blocks_in(dataset)
    match torch_class(dataset):
        case "Subset" if whole := _blocks_under(dataset.dataset):
            return selected(whole, checked_rows(dataset.indices, len(dataset.dataset)))
        case "StackDataset":
            return aligned(map(_blocks_under, children(dataset.datasets) or ()))
        case "ConcatDataset":
            return _chained(dataset.datasets)
    return None


def _chained(datasets: Collection[Any]) -> Blocks | None:
    return chained([*map(_blocks_under, datasets)], datasets)


def _is_scattered(blocks: Blocks) -> bool:
    if isinstance(blocks, Chained):  # one dataset may well be in it many times
        return any(map(_is_scattered, filter(None, blocks.parts)))
    stored = sum(len(origin.counts) for origin in blocks.origins())
    return bool(np.count_nonzero(blocks.sizes) > _MOST_VISITS * stored)


def _check_hides_nothing(part: Any) -> None:
    """A class of the user's own may read any row of a source that it holds for any index."""
    kind = type(part)
    if str(kind.__module__).startswith("batchline.") or issubclass(kind, Mix) or torch_class(part):
        return
    for name, held in attributes_of(part).items():
        if issubclass(type(held), Mix):
            raise misplaced(f"this one is {kind.__name__}.{name}. Use its map in place of that")
        blocks = held._stored_blocks() if issubclass(type(held), Source) else None
        if blocks and blocks.sizes.any() and not _blocks_under(part):
            warn(
                f"The loader cannot tell which rows of {kind.__name__}.{name} it will read. So no "
                "block is fetched ahead, and a shuffle makes every machine fetch all of them. In "
                "place of that class, use the source's map(function, rows=True)."
            )
            return
