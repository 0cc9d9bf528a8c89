"""Saying why samples do not collate: which samples, in which field, and what to do."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from batchline.errors import name_samples
from batchline.structure import leaves


def _best_effort(diagnosis: Callable[..., str | None]) -> Callable[..., str | None]:
    """Samples can be anything, and failing to describe them must not hide what happened."""

    @wraps(diagnosis)
    def guarded(*arguments: Any, **options: Any) -> str | None:
        try:
            return diagnosis(*arguments, **options)
        except Exception:
            return None

    return guarded


@_best_effort
def explain(
    samples: Sequence[Any], keys: Sequence[Any], padded: bool, field: str = ""
) -> str | None:
    """The first way in which `samples` differ that collation, `padded` or not, cannot bridge."""
    where = f"field {field} of " if field else ""
    if missing := [key for key, sample in zip(keys, samples, strict=True) if sample is None]:
        return (
            f"{where}{name_samples(missing)} {'is' if len(missing) == 1 else 'are'} None. Return "
            "a value, or pass on_error='skip' to leave such samples out."
        )
    first = samples[0]
    if padded and not isinstance(first, Mapping | tuple):
        return None
    for key, sample in zip(keys, samples, strict=True):
        if _form(sample) != _form(first):
            remedy = (
                "Give all samples the same fields, or raise for these and pass on_error='skip'."
                if isinstance(first, Mapping | tuple)
                else "To pad them, pass collate_fn=batchline.PadCollate()."
            )
            return (
                f"{where}{name_samples([key])} has {_form(sample)}, but {name_samples(keys[:1])} "
                f"has {_form(first)}. {remedy}"
            )
    for name in _fields(first):
        if found := explain(
            [sample[name] for sample in samples], keys, padded, f"{field}[{name!r}]"
        ):
            return found
    return None


@_best_effort
def dropped_keys(samples: Sequence[Any], keys: Sequence[Any], field: str = "") -> str | None:
    """A warning, if collating these samples left out keys that the first of them lacks."""
    first = samples[0]
    if type(first) is tuple:
        fields: Any = enumerate(first)
    elif isinstance(first, Mapping):
        fields = first.items()
        if max(map(len, samples)) > len(first):
            row = next(row for row, sample in enumerate(samples) if len(sample) > len(first))
            extra = [name for name in samples[row] if name not in first]
            return (
                f"{f'Field {field} of ' if field else ''}{name_samples([keys[row]])} has keys "
                f"{extra} that {name_samples(keys[:1])} lacks, so the batch leaves them out. Give "
                "every sample the same keys."
            )
    else:
        fields = enumerate(first) if isinstance(first, tuple | list) else ()
    for name, value in fields:
        if isinstance(value, (dict, tuple, list)) and _has_mapping(value):
            column = [sample[name] for sample in samples]
            if found := dropped_keys(column, keys, f"{field}[{name!r}]"):
                return found
    return None


def has_none(sample: Any) -> bool:
    return any(leaf is None for leaf in leaves(sample))


def _has_mapping(value: Any) -> bool:
    if isinstance(value, dict):
        return True
    return isinstance(value, tuple | list) and any(map(_has_mapping, value[:8]))


def _form(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return f"keys {sorted(sample, key=repr)}"
    if isinstance(sample, tuple | list):
        return f"length {len(sample)}"
    return f"shape {tuple(getattr(sample, 'shape', ()))}"


def _fields(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return list(sample)
    return range(len(sample) if isinstance(sample, tuple | list) else 0)
