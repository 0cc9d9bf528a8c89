"""Finding the padding in a batch: in `Padded`, or from the masks or lengths beside plain arrays."""

import re
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from batchline.introspection import is_array
from batchline.kernels import Array
from batchline.structure import Padded, children, is_text
from batchline.tensors import is_plain_tensor, memory_of

_LOOKS = 3  # at batches that show no padding, before the rest are taken to have none
_REST = 100  # times as long as a look took, before the next
_LONGEST_REST_S = 0.05
_MOST_FIELDS = 64  # a longer list holds rows
_MOST_DEPTH = 4
_NOT_OF_PADDING = re.compile("loss|label|target|completion|assistant|special|global")


class Padding(NamedTuple):
    """The steps of some batches.

    Attributes:
        real, padded: Without and with their padding.
        rows: The most that one of the batches has.
        width: The steps in a row, if that is the same in all the batches. Else 0.
        has_slack: Whether one of them is wider than its longest row.
        is_uneven: Whether one of them has rows of different lengths.
    """

    real: int = 0
    padded: int = 0
    rows: int = 0
    width: int = 0
    has_slack: bool = False
    is_uneven: bool = False

    @property
    def share(self) -> float:
        return 1 - self.real / self.padded if self.padded else 0.0

    def plus(self, other: "Padding", times: int = 1) -> "Padding":
        return Padding(
            self.real + times * other.real,
            self.padded + times * other.padded,
            max(self.rows, other.rows),
            other.width if not self.padded or self.width == other.width else 0,
            self.has_slack or other.has_slack,
            self.is_uneven or other.is_uneven,
        )


class Lookout:
    """Looks for padding in batch after batch, for a hundredth of the time at most."""

    def __init__(self) -> None:
        self._misses, self._has_found = 0, False
        self._latest: Padding | None = None
        self._looked_at = self._rest = 0.0

    def look(self, batch: Any, now: float) -> Padding | None:
        """The padding of `batch`, or of the one before if it is too soon to look again."""
        if self._misses < _LOOKS and not 0 <= now - self._looked_at < self._rest:
            started = perf_counter()
            self._latest = padding_of(batch, self._has_found)
            self._has_found |= self._latest is not None
            self._misses = 0 if self._latest else self._misses + 1
            self._looked_at = now
            self._rest = min(_REST * (perf_counter() - started), _LONGEST_REST_S)
        return self._latest


def padding_of(batch: Any, expected: bool) -> Padding | None:
    """The padding of `batch`, if it shows any. Nothing is read from a device.

    Args:
        expected: Whether earlier batches had padding. Until then, an array that may or may not be
            a mask counts only if it masks something.
    """
    try:
        fields = list(_fields(batch))
        found = [
            _measured(np.asarray(field.lengths), field.mask.shape[1])
            for _, field in fields
            if isinstance(field, Padded)
        ] or [
            _measured(np.count_nonzero(mask, axis=1), mask.shape[1])
            for name, field in fields
            if _is_attention_mask(name) and (mask := _integers(field, 2)) is not None
        ]
        if not found:
            return next((x for x in _guessed(fields) if expected or x.real < x.padded), None)
    except Exception:  # a batch can be anything, and the loop must get it all the same
        return None
    if len(found) == 1:
        return found[0]
    real, padded, rows, widths, slack, uneven = zip(*found, strict=True)
    return Padding(sum(real), sum(padded), max(rows), max(widths), any(slack), any(uneven))


def is_kept(padding: Padding, batch: Any) -> bool:
    """Whether `batch`, made from one with this padding, is as wide but for a step at each end."""
    try:
        return any(
            abs(width - padding.width) <= 2
            for _, field in _fields(batch)
            if is_array(field) and len(shape := field.shape) > 1 and padding.rows in shape[:2]
            for width in shape
        )
    except Exception:
        return False


def _fields(value: Any, name: object = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The leaves of a batch, each with its own name if it has one."""
    items = None if isinstance(value, Padded) or is_text(value) else children(value)
    if items is None:
        yield str(name), value
    elif len(items) <= _MOST_FIELDS and depth < _MOST_DEPTH:
        kind = type(value)  # since an instance may make up any attribute
        names = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", None)
        names = value if isinstance(value, Mapping) else names or [""] * len(items)
        for key, item in zip(names, items, strict=False):
            yield from _fields(item, key, depth + 1)


def _is_attention_mask(name: str) -> bool:
    return name.endswith("attention_mask") and not name.startswith("global")


def _guessed(fields: list[tuple[str, Any]]) -> Iterator[Padding]:
    """The padding that each field would stand for, if it looks like a mask or like lengths."""
    arrays = [(name, x) for name, x in fields if is_array(x)]
    wide = [x for _, x in arrays if x.ndim > 1]
    for name, field in arrays:
        others = [x for x in wide if x is not field]
        if not others or _NOT_OF_PADDING.search(name):
            continue
        if field.ndim == 2 and (not name or "mask" in name):
            if any(x.shape[:2] == field.shape for x in others):
                yield from _as_mask(field)
        elif field.ndim == 1 and (not name or "len" in name):
            yield from _as_lengths(field, others)


def _as_mask(field: Any) -> Iterator[Padding]:
    """Each row of a mask changes at most once, at the same end. Either value may mean real."""
    mask = _integers(field, 2)
    if mask is None or mask.shape[1] < 2 or not {*mask[:, 0].tolist()} <= {0, 1}:
        return
    if mask.dtype != bool and (mask.min() < 0 or mask.max() > 1):
        return
    width, ones = mask.shape[1], np.count_nonzero(mask, axis=1)
    # The longest row is real throughout. If there is none such, the padding is on the right.
    real = 1 if ones.max() == width else 0 if ones.min() == 0 else mask[0, 0]
    lengths = ones if real else width - ones
    if lengths.min() and (real or mask.dtype == bool):  # integers that start at 0 are type ids
        is_real, expected = mask == real, np.arange(width) < lengths[:, None]
        if (is_real == expected).all() or (is_real == expected[:, ::-1]).all():
            yield _measured(lengths, width)


def _as_lengths(field: Any, others: list[Any]) -> Iterator[Padding]:
    """Lengths reach to the end of an array whose shorter rows all end in one value."""
    lengths = _integers(field, 1)
    if lengths is None or len(sizes := lengths.tolist()) < 2 or min(sizes) < 1:
        return
    shape = len(sizes), max(sizes)
    for other in others:
        if other.shape[:2] in (shape, shape[::-1]) and (values := _array(other)) is not None:
            ends = (values[:, -1] if values.shape[:2] == shape else values[-1])[lengths < shape[1]]
            if not ends.size or (ends.size > 1 and (ends == ends.flat[0]).all()):
                yield _measured(lengths, shape[1])


def _measured(lengths: Array, width: int) -> Padding:
    sizes = lengths.tolist()
    has_slack, is_uneven = max(sizes, default=0) < width, len({*sizes}) > 1
    return Padding(sum(sizes), len(sizes) * width, len(sizes), width, has_slack, is_uneven)


def _array(field: Any) -> Array | None:
    if is_plain_tensor(field) and field.is_cpu:
        return memory_of(field)
    return field if isinstance(field, np.ndarray) else None


def _integers(field: Any, axes: int) -> Array | None:
    array = _array(field)
    fits = array is not None and array.ndim == axes and array.size and array.dtype.kind in "biu"
    return array if fits else None
