"""The orders that saved states rely on. Nothing in `states_v1.json` may ever change."""

import hashlib
import json
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest

import batchline as bl
from tests.ordering.stored import Stored, rows_of, shuffled

PINNED = Path(__file__).with_name("states_v1.json")


def _uneven(blocks, **options):
    return Stored([number * 7 % 11 for number in range(blocks)], **options)


def _mixture():
    sources = {
        "web": _uneven(600),
        "code": _uneven(300, first=10_000),
        "chat": np.arange(20_000, 20_050),
    }
    schedule = {0: {"web": 0.9, "code": 0.03, "chat": 0.07}, 101: {"web": 1, "code": 2}}
    return bl.Mix(sources, schedule | {1234: dict.fromkeys(sources, 1)}, num_samples=1000)


LOADERS = {
    "many blocks": lambda: shuffled(_uneven(700), 8, seed=1),
    "many blocks, a rank": lambda: shuffled(_uneven(700), 8, seed=1, shard=(1, 3)),
    "some blocks": lambda: shuffled(_uneven(100), 8, seed=2),
    "few blocks": lambda: shuffled(_uneven(8), 2, seed=3),
    "huge blocks": lambda: shuffled(_uneven(100, size=10**8), 8, seed=4),
    "in order": lambda: shuffled(_uneven(20), 8, seed=5, shuffle=False),
    "a view": lambda: shuffled(_uneven(100).select(slice(9, None, 2)), 8, seed=6),
    "end to end": lambda: shuffled(bl.concat([_uneven(50), np.arange(-9, 0)]), 8, seed=7),
    "side by side": lambda: shuffled(
        bl.Table({"a": Stored([len(_uneven(100))]), "b": _uneven(100)}).map(itemgetter("a")), 8
    ),
    "a mixture": lambda: shuffled(_mixture(), 8, seed=8),
    "a mixture, a rank": lambda: shuffled(_mixture(), 8, seed=8, shard=(2, 3)),
    "a mixture in order": lambda: shuffled(_mixture(), 8, seed=9, shuffle=False),
}


def what_follows(loader):
    """The next rows, and a digest of all up to the end of the next epoch."""
    rows = rows_of(loader) + rows_of(loader)
    return {"next": rows[:8], "digest": hashlib.sha256(str(rows).encode()).hexdigest()[:16]}


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_of_version_1_resumes_with_the_same_rows(name):
    pinned, loader = json.loads(PINNED.read_text())[name], LOADERS[name]()
    loader.load_state_dict(state := pinned.pop("state"))
    assert loader.state_dict() == state
    assert what_follows(loader) == pinned
