"""The orders over real files and a real cache, on each kind of worker."""

import pickle
from functools import partial

import pytest

import batchline as bl
from batchline.numpy import DataLoader
from tests.helpers import assert_same, check_resume
from tests.ordering import corpus
from tests.ordering.corpus import KINDS, columns_of, numbers_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=KINDS)
def dataset(request, tmp_path):
    corpus.write(tmp_path)
    return corpus.dataset_in(tmp_path, request.param)


WORKERS = {
    "threads": {"executor": "threads"},
    "forked": {"executor": "processes"},
    "persistent": {"executor": "processes", "persistent_workers": True},
    "spawned": {
        "executor": "processes",
        "persistent_workers": True,
        "multiprocessing_context": "spawn",
    },
}


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_workers_give_the_same_batches_and_fetch_each_block_once(dataset, workers, tmp_path):
    make = partial(DataLoader, dataset, 4, True, seed=0)
    with make(num_workers=2, **workers) as loader:
        batches = [batch for _ in range(4) for batch in loader]
    alone = make()
    assert_same(batches, [batch for _ in range(4) for batch in alone])
    stored = 50 if isinstance(dataset, bl.Mix) else 25
    assert 0 < loader.report().transfers.blocks <= stored - alone.report().transfers.blocks


@pytest.mark.parametrize("size", [1, 2, 7])
def test_rows_are_padded_as_in_one_table_whichever_sources_meet(dataset, size):
    for batch in DataLoader(dataset, size, True, seed=0):
        expected = columns_of(numbers_in(batch["input_ids"]))
        assert batch["label"].tolist() == expected["label"]
        padded = bl.Ragged(expected["input_ids"]).take(range(len(batch["label"])))
        assert [x.tolist() for x in batch["input_ids"]] == [x.tolist() for x in padded]


def test_it_resumes_at_every_step_and_survives_pickling(dataset):
    make = partial(DataLoader, dataset, 4, True, seed=0, shard=(1, 3))
    batches = check_resume(make)
    assert_same(list(pickle.loads(pickle.dumps(make()))), batches[:5])


def test_a_mixture_of_other_columns_is_refused_at_once(tmp_path):
    corpus.write(tmp_path)
    sources = {"a": bl.Shards(tmp_path / "web-*"), "b": bl.Shards(tmp_path, columns=["label"])}
    with pytest.raises(TypeError, match="the sources differ"):
        bl.Mix(sources, {0: {"a": 1}, 10**9: {"b": 1}})
