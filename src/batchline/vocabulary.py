"""Tokens to ids, and back."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from batchline.atomic import replacing
from batchline.errors import whole_number
from batchline.kernels import Indices
from batchline.sources.ragged import Ragged
from batchline.structure import Padded

Token: TypeAlias = str | int

_FORMAT = "batchline.Vocabulary"
_VERSION = 1


class Vocabulary:
    """A fixed numbering of words, characters or labels.

    Args:
        tokens: Distinct strings or ints. A token's id is its place among them.
        unknown: The one of `tokens` that stands for any other. Without it, an unseen token is a
            KeyError. No token is ever dropped.

    Examples:
        >>> vocabulary = Vocabulary.build([["b", "a", "b"]], specials=["<pad>"], unknown="<unk>")
        >>> vocabulary.tokens
        ('<pad>', '<unk>', 'b', 'a')
        >>> vocabulary.encode([["a", "z"], []])[0].tolist()
        [3, 1]

    It does not split text: pass lists of tokens.
    """

    def __init__(self, tokens: Iterable[Token], *, unknown: Token | None = None) -> None:
        if isinstance(tokens, set | frozenset):
            raise TypeError("a set's order changes from run to run: pass sorted(tokens)")
        if isinstance(tokens, Mapping) and list(tokens.values()) != list(range(len(tokens))):
            raise ValueError(
                "a dict's ids would be lost: pass its tokens as a list, in order of id"
            )
        self._tokens = tuple(map(_checked_token, _listed("tokens", tokens)))
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        if len(self._ids) != len(self._tokens):
            token, count = Counter(self._tokens).most_common(1)[0]
            raise ValueError(
                f"tokens holds {token!r} {count} times. List each once, or count them with "
                "Vocabulary.build."
            )
        self._unknown = None if unknown is None else _checked_token(unknown)
        if unknown is not None and unknown not in self._ids:
            raise ValueError(f"unknown={unknown!r} must be one of the tokens: add it to them")

    @classmethod
    def build(
        cls,
        sequences: Iterable[Iterable[Token | None]],
        *,
        specials: Iterable[Token] = (),
        unknown: Token | None = None,
        min_count: int = 1,
        max_size: int | None = None,
    ) -> Self:
        """Count tokens, and number them: specials, then by falling count, then in string order.

        Args:
            sequences: Lists of tokens, read once. For a column of labels, pass `[labels]`. Missing
                values (None and NaN) are not counted.
            specials: Tokens that take the first ids, whether or not they occur.
            unknown: As in `Vocabulary`. If neither `specials` nor its count earn it a place, it
                comes straight after the specials.
            min_count: Rarer tokens are left out.
            max_size: The most tokens to keep, specials and `unknown` included.
        """
        min_count = whole_number("min_count", min_count)
        limit = None if max_size is None else whole_number("max_size", max_size)
        first = _listed("specials", specials)
        counts = Counter(chain.from_iterable(map(_as_tokens, _from_arrow(sequences))))
        common = [
            _checked_token(token)
            for token, count in counts.items()
            if count >= min_count and not _is_missing(token) and token not in first
        ]
        common.sort(key=lambda token: (-counts[token], isinstance(token, str), token))
        if unknown is not None and unknown not in [*first, *common][:limit] + first:
            first, common = [*first, unknown], [token for token in common if token != unknown]
        if limit is not None and limit < len(first):
            raise ValueError(f"max_size={limit} leaves no room for all of {first}")
        return cls([*first, *common][:limit], unknown=unknown)

    @property
    def tokens(self) -> tuple[Token, ...]:
        """Every token, in order of id."""
        return self._tokens

    @property
    def unknown(self) -> Token | None:
        """The token that stands for unseen ones, if there is one."""
        return self._unknown

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Token]:
        return iter(self._tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __getitem__(self, token: Token) -> int:
        """The id of one token."""
        _check_comparable(token)
        try:
            return next(self._look_up([token]))
        except KeyError:
            raise _unseen(token, "") from None

    def encode(self, sequences: Iterable[Iterable[Token]], **options: Any) -> Ragged:
        """Lists of tokens as a `Ragged` of int64 ids. `options` are those of `Ragged`."""
        rows: list[Any] = list(_from_arrow(sequences))
        if not set(map(type, rows)) <= {list, tuple}:
            rows = [list(_as_tokens(row)) for row in rows]
        _check_comparable(next(chain.from_iterable(rows), None))  # each would cost a second pass
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)), out=offsets[1:])
        try:
            ids = np.fromiter(self._look_up(chain.from_iterable(rows)), np.int64, offsets[-1])
        except KeyError as error:
            number = next(number for number, row in enumerate(rows) if error.args[0] in row)
            raise _unseen(error.args[0], f" (in sequence {number})") from None
        return Ragged.from_flat(ids, offsets, **options)

    def ids(
        self, labels: Iterable[Token | None], missing: int | Literal["unknown"] = -100
    ) -> Indices:
        """One flat list of tokens or labels as an int64 array.

        Args:
            missing: The id of None and NaN. The default is one that torch's losses ignore. For a
                model's input, "unknown" gives them the id of the `unknown` token.
        """
        missing = self._missing_id(missing)
        items = _listed("labels", labels)
        ids = np.fromiter(map(self._ids.get, items, repeat(-1)), np.int64, len(items))
        for row in np.flatnonzero(ids < 0).tolist():
            _check_comparable(items[row])
            if _is_missing(items[row]):
                ids[row] = missing
            elif self._unknown is not None:
                ids[row] = self._ids[self._unknown]
            else:
                raise _unseen(items[row], f" (in row {row})")
        return ids

    def decode(self, ids: Any) -> Any:
        """The tokens of one id, or of an array, a tensor or lists of ids, nested alike.

        A `Padded` gives each row without its padding.
        """
        if isinstance(ids, Padded):
            return [self.decode(row[real]) for row, real in zip(ids.values, ids.mask, strict=True)]
        ids = _unboxed(ids)
        if isinstance(ids, Iterable) and not isinstance(ids, str):
            return [self.decode(item) for item in ids]
        if type(ids) is not int:
            raise TypeError(f"ids are integers, not {ids!r}")
        if not 0 <= ids < len(self._tokens):
            raise IndexError(
                f"no token has id {ids}: there are {len(self):,}. Mask out padding and ignored "
                "targets before decoding."
            )
        return self._tokens[ids]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that this and every later release can `load`."""
        saved = {"format": _FORMAT, "version": _VERSION, "unknown": self._unknown}
        text = json.dumps({**saved, "tokens": self._tokens}, ensure_ascii=False, indent=1)
        with replacing(path) as file:  # ranks may all save at once
            file.write(f"{text}\n".encode("utf-8", "backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        advice = "For a plain list of tokens, read it and call Vocabulary(tokens)."
        try:
            saved = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not a saved Vocabulary: {error}. {advice}") from None
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise ValueError(f"{path} was not written by Vocabulary.save. {advice}")
        if not (isinstance(saved.get("version"), int) and isinstance(saved.get("tokens"), list)):
            raise ValueError(f"{path} is damaged: it has no version number or no list of tokens")
        if saved["version"] != _VERSION:
            raise ValueError(
                f"{path} has format version {saved['version']}, but this release reads "
                f"version {_VERSION}. Upgrade batchline."
            )
        try:
            return cls(saved["tokens"], unknown=saved.get("unknown"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return (self._tokens, self._unknown) == (other._tokens, other._unknown)

    def __hash__(self) -> int:
        return hash((self._tokens, self._unknown))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} tokens, unknown={self._unknown!r}>"

    def _missing_id(self, missing: int | str) -> int:
        if not isinstance(missing, str):
            return missing
        if missing != "unknown":
            raise ValueError(
                f"missing must be an id or 'unknown', not {missing!r}. For that token's id, pass "
                f"missing=vocabulary[{missing!r}]."
            )
        if self._unknown is None:
            raise ValueError(
                "missing='unknown' needs a vocabulary that has such a token: make it with "
                "unknown='<unk>'"
            )
        return self._ids[self._unknown]

    def _look_up(self, tokens: Iterable[Token]) -> Iterator[int]:
        if self._unknown is None:
            return map(self._ids.__getitem__, tokens)
        return map(self._ids.get, tokens, repeat(self._ids[self._unknown]))


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes):
        raise TypeError(f"{name} must be a list, not the string {items[:40]!r}")
    return list(_unboxed(items))


def _unboxed(items: Any) -> Any:
    """An array, a tensor or a column as Python values, which hash as tokens do."""
    return items.tolist() if hasattr(items, "tolist") else _from_arrow(items)


def _from_arrow(items: Any) -> Any:
    return items.to_pylist() if hasattr(items, "to_pylist") else items


def _as_tokens(sequence: Any) -> Any:
    if isinstance(sequence, str | bytes) or not isinstance(sequence, Iterable):
        raise TypeError(
            f"each sequence must be a list of tokens, not {sequence!r:.40}. Use text.split() for "
            "words, list(text) for characters, or [labels] for one column of labels."
        )
    return _unboxed(sequence)


def _check_comparable(token: Any) -> None:
    """Refuse what can equal no token, and so would pass for an unknown word."""
    if not (isinstance(token, str | int | float | np.number | np.bool_) or _is_missing(token)):
        raise TypeError(
            f"a token is a string or an int, not {token!r:.60}. Decode bytes, and call .tolist() "
            "on a tensor."
        )


def _checked_token(token: Any) -> Token:
    token = token.item() if isinstance(token, np.generic) else token
    if not isinstance(token, str | int):
        raise TypeError(f"a token is a string or an int, not {token!r}")
    return token


def _is_missing(label: Any) -> bool:
    if isinstance(label, float | np.floating):
        return bool(np.isnan(label))
    return label is None or type(label).__name__ == "NAType"  # pandas' own missing value


def _unseen(token: Any, where: str) -> KeyError:
    return KeyError(
        f"{token!r}{where} is not in the vocabulary. Add it, or make the vocabulary with "
        "unknown='<unk>' to give all unseen tokens one id."
    )
