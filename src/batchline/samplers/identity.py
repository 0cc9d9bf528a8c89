"""Batches of P identities with K rows each, for metric learning."""

from typing import Any

import numpy as np

from batchline.errors import whole_number
from batchline.kernels import Indices
from batchline.labels import label_codes
from batchline.samplers.arrays import digest, offsets_of, ranges, stable_order
from batchline.samplers.base import Batches, PlannedSampler
from batchline.seeding import derive_key, permutation


class IdentitySampler(PlannedSampler):
    """Batches of P distinct identities with K adjacent rows each, as triplet losses need.

    An identity comes up in proportion to its rows, counted as at least K, but at most once a
    batch. Its turns fall anywhere in the epoch with equal chance. Within an epoch it repeats a row
    only after using all of its rows, so a batch holds a row twice only if its identity has under K.

    Args:
        labels: The identity of each row: numbers or strings.
        identities_per_batch: P.
        samples_per_identity: K.
        num_batches: The length of an epoch. By default, `ceil(len(labels) / (P * K))`.
        seed: By default the loader's seed, else one drawn once.

    Examples:
        >>> labels = ["ant", "bee", "cat"] * 4
        >>> pairs = IdentitySampler(labels, identities_per_batch=2, samples_per_identity=2, seed=0)
        >>> [labels[row] for row in next(iter(pairs))]
        ['bee', 'bee', 'cat', 'cat']

    Pass it as `batch_sampler=`. Unless identities are equally large, an epoch may miss some rows.
    """

    def __init__(
        self,
        labels: Any,
        *,
        identities_per_batch: int,
        samples_per_identity: int,
        num_batches: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.identities_per_batch = whole_number("identities_per_batch", identities_per_batch)
        self.samples_per_identity = whole_number("samples_per_identity", samples_per_identity)
        self.batch_size = self.identities_per_batch * self.samples_per_identity
        codes = label_codes("labels", labels)
        self._sizes = np.bincount(codes)
        if len(self._sizes) < self.identities_per_batch:
            raise ValueError(
                f"identities_per_batch is {identities_per_batch}, but the labels hold only "
                f"{len(self._sizes)} distinct identities. Lower it, or pass more data."
            )
        if num_batches is None:
            num_batches = -(-len(codes) // self.batch_size)
        self.num_batches = whole_number("num_batches", num_batches)
        super().__init__(len(codes), seed)
        self._digest = digest(codes)
        self._rows = stable_order(codes)  # identity by identity

    def __len__(self) -> int:
        return self.num_batches

    def _plan(self, key: int) -> Batches:
        order = permutation(len(self._sizes), derive_key(key, "identities"))
        turns = self._share_turns(order, derive_key(key, "turns"))
        seats = self._seat(np.repeat(order, turns[order]), derive_key(key, "seats"))
        rows = np.empty((seats.size, self.samples_per_identity), np.int64)
        rows[stable_order(seats.ravel())] = self._deal(turns, derive_key(key, "rows"))
        return Batches(rows.ravel(), np.arange(len(self) + 1) * self.batch_size)

    def _share_turns(self, order: Indices, key: int) -> Indices:
        """How many batches each identity is in: its exact share, rounded up or down at random."""
        weights = np.maximum(self._sizes, self.samples_per_identity)
        turns = np.zeros_like(weights)
        places, total = self.identities_per_batch, int(weights.sum())
        # An identity whose share is a place in every batch, or more, gets just that.
        while places and weights[largest := weights.argmax()] * places >= total:
            places, total = places - 1, total - int(weights[largest])
            turns[largest], weights[largest] = len(self), 0
        if places:
            marks = offsets_of(weights[order]) * (places * len(self)) + key % total
            turns[order] += np.diff(marks // total)
        return turns

    def _seat(self, queue: Indices, key: int) -> Indices:
        """The identities of each batch, from a queue in which an identity's turns are adjacent.

        The queue is cut into P parts, and each part is spread at random over the batches. Only an
        identity that straddles a cut could meet itself, so it is kept from the batches it has.
        """
        parts = queue.reshape(self.identities_per_batch, len(self))
        seats = np.empty_like(parts)
        for place, part in enumerate(parts):
            batches = permutation(len(self), derive_key(key, place))
            if place and parts[place - 1, -1] == part[0]:
                free = np.flatnonzero(seats[place - 1, batches] != part[0])
                chosen = free[: np.count_nonzero(part == part[0])]
                others = np.delete(batches, chosen)
                others = others[permutation(len(others), derive_key(key, place, "others"))]
                batches = np.concatenate([batches[chosen], others])
            seats[place, batches] = part
        return seats.T

    def _deal(self, turns: Indices, key: int) -> Indices:
        """K rows for each turn, identity by identity.

        An identity goes round and round a shuffled deck of its rows. It takes a fresh deck whenever
        a turn ends on the last card: at any other time, that could put a row twice into one turn.
        """
        hand, sizes = self.samples_per_identity, self._sizes
        turns_per_deck = sizes // np.gcd(sizes, hand)
        decks = -(-turns // turns_per_deck)
        deck_sizes = np.repeat(sizes, decks)
        cards = self._rows[ranges(np.repeat(offsets_of(sizes)[:-1], decks), deck_sizes)]
        # No two of these keys are equal, so every sorting algorithm agrees on their order.
        keys = np.repeat(np.arange(len(deck_sizes), dtype=np.int64) * len(cards), deck_sizes)
        cards = cards[np.argsort(keys + permutation(len(cards), key))]

        turn = ranges(0, turns)
        deck = np.repeat(offsets_of(decks)[:-1], turns) + turn // np.repeat(turns_per_deck, turns)
        drawn = turn[:, None] * hand + np.arange(hand)
        drawn %= deck_sizes[deck, None]
        drawn += offsets_of(deck_sizes)[deck, None]
        hands: Indices = cards[drawn]
        return hands

    def _settings(self) -> dict[str, Any]:
        return {
            "labels": self._digest,
            "identities_per_batch": self.identities_per_batch,
            "samples_per_identity": self.samples_per_identity,
            "num_batches": self.num_batches,
        }
