"""Dealing whole groups to parts, so that each part has its share of the rows and of every label.

Splits rely on the results, which may never change.
"""

import numpy as np

from batchline.kernels import Array, Indices

_MOVABLE = 256  # the largest groups. Where there are more, the first deal is close already.
_MOST_STEPS = 200
_CLOSE_ENOUGH = 0.02  # of a share. Going on would lead every seed to the same parts.


def interleaved(sizes: Indices) -> Array:
    """Part numbers, spread so evenly that any run of them holds each part's share."""
    places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    return np.repeat(np.arange(len(sizes)), sizes)[np.argsort(places, kind="stable")]


def balanced(groups: Indices, labels: Indices | None, shares: Array, order: Indices) -> Array:
    """Each group's part. Every part gets a group, so there must be as many groups as parts.

    Args:
        groups, labels: A number for each row.
        shares: Positive, and add up to 1.
        order: The groups, shuffled.
    """
    labels = np.zeros_like(groups) if labels is None else labels
    kinds = int(labels.max()) + 1
    pairs, counts = np.unique(groups * kinds + labels, return_counts=True)
    group, label = np.divmod(pairs, kinds)

    # Deal in turn, among the groups whose commonest label is the same.
    by_count = np.lexsort((counts, group))
    commonest = label[by_count][np.cumsum(np.bincount(group)) - 1]
    order = order[np.argsort(commonest[order], kind="stable")]
    part_of = np.empty(len(order), np.int64)
    part_of[order] = interleaved(_at_least_one(len(order), shares))

    # Then mend that, counting each label, and in a last column all rows.
    sizes = np.bincount(groups)
    movable = order[np.argsort(-sizes[order], kind="stable")[:_MOVABLE]]
    place = np.full(len(order), -1)
    place[movable] = np.arange(len(movable))
    held = np.zeros((len(shares), kinds + 1))
    np.add.at(held, (part_of[group], label), counts)
    moved, is_movable = np.zeros((len(movable), kinds + 1)), place[group] >= 0
    moved[place[group[is_movable]], label[is_movable]] = counts[is_movable]
    held[:, -1], moved[:, -1] = held.sum(axis=1), sizes[movable]
    part_of[movable] = _mended(part_of[movable], moved, held, shares, np.bincount(part_of))
    return part_of


def _at_least_one(count: int, shares: Array) -> Indices:
    sizes: Indices = np.diff(np.rint(np.cumsum(shares) * count).astype(np.int64), prepend=0)
    for part in np.flatnonzero(sizes == 0):
        sizes[sizes.argmax()] -= 1
        sizes[part] = 1
    return sizes


def _mended(parts: Indices, groups: Array, held: Array, shares: Array, members: Indices) -> Indices:
    """`parts`, after making the move or swap that most lowers chi-squared, while there is one.

    Args:
        parts: Where each group is.
        groups, held: The count of each label, in each of these groups and in each part.
        members: How many groups each part has.
    """
    totals, numbers, weights = held.sum(axis=0), np.arange(len(parts)), 1 / shares
    wanted = shares[:, None] * totals
    scaled = groups / (totals * totals[-1])
    overlap = scaled @ groups.T
    for _ in range(_MOST_STEPS):
        if (np.abs(held - wanted) <= _CLOSE_ENOUGH * wanted).all():
            break
        pull, own = 2 * scaled @ (held - wanted).T, overlap.diagonal()
        leaving = weights[parts] * (own - pull[numbers, parts])
        moves = leaving[:, None] + weights * (own[:, None] + pull)
        swaps = moves[:, parts] + moves[:, parts].T
        swaps -= 2 * overlap * (weights[parts] + weights[parts, None])
        swaps[parts == parts[:, None]] = moves[numbers, parts] = moves[members[parts] == 1] = 0
        # Rounded, so that the last bits, which depend on the processor, break no tie.
        changes = np.hstack([moves, swaps]).round(10)
        group, choice = np.unravel_index(changes.argmin(), changes.shape)
        if changes[group, choice] >= 0:
            break
        other = choice - len(shares)
        steps = [(group, choice)] if other < 0 else [(group, parts[other]), (other, parts[group])]
        for number, part in steps:
            held[parts[number]] -= groups[number]
            held[part] += groups[number]
            members[parts[number]] -= 1
            members[part] += 1
            parts[number] = part
    return parts
