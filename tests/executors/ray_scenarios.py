"""RayExecutor on a real cluster. test_ray.py runs this file, in a network namespace of its own.

The scenarios share one cluster, and the last ones take it apart.
"""

import dataclasses
import importlib
import json
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import batchline as bl
from batchline import torch as with_torch
from batchline.executors import ray as executor
from batchline.numpy import DataLoader
from tests.executors import ray_datasets as data
from tests.executors.ray_cluster import NODE, connect, eventually, two_nodes
from tests.helpers import assert_same
from tests.ordering import corpus


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes() as cluster:
        yield cluster


def on_ray(dataset, batch_size=4, num_workers=2, kind=DataLoader, ray=None, **options):
    options = {"seed": 7, "timeout": 60, "executor": ray or bl.RayExecutor(), **options}
    return kind(dataset, batch_size, num_workers=num_workers, **options)


def local(dataset, batch_size=4, epochs=1, kind=DataLoader, **options):
    loader = kind(dataset, batch_size, seed=7, **options)
    return [batch for _ in range(epochs) for batch in loader]


def test_two_nodes_give_a_local_runs_batches_from_one_shipment_and_resume():
    dataset, data.Noisy.pickled = data.Noisy(22), 0
    expected = local(dataset, epochs=2, shuffle=True)
    options = {"shuffle": True, "batch_transform": data.whereabouts, "persistent_workers": True}
    with on_ray(dataset, **options) as loader:
        states, delivered = [], []
        for _ in range(2):
            for item in loader:
                delivered.append(item)
                states.append(json.dumps(loader.state_dict()))
        batches, pids, nodes = map(list, zip(*delivered, strict=True))
        assert_same(batches, expected)
        assert len(set(pids)) == len(set(nodes)) == 2
        assert loader.report().executor == "ray"

        for step, state in enumerate(states, 1):
            next(iter(loader))  # leaves answers in flight, which must not be delivered
            elsewhere = DataLoader(dataset, 4, shuffle=True, seed=7)
            for resumed in (loader, elsewhere):
                resumed.load_state_dict(json.loads(state))
            rest = [batch for _ in range(loader.epoch, 2) for batch, _, _ in loader]
            assert_same(rest, expected[step:])
            assert_same([batch for _ in range(elsewhere.epoch, 2) for batch in elsewhere], rest)
        assert data.Noisy.pickled == 1
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_work_in_flight_is_bounded_and_dropping_the_iterator_ends_the_actors(tmp_path):
    log = tmp_path / "log"
    dataset = data.Noisy(400, log=log)
    iterator = iter(on_ray(dataset, prefetch_factor=3, batch_transform=data.whereabouts))
    pids = [next(iterator)[1] for _ in range(2)]
    rows = 4 * (2 + 2 * 3)
    eventually(lambda: len(log.read_text().split()) >= rows)
    time.sleep(0.3)  # an actor with more to do would show it now
    del iterator
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
    assert sorted(map(int, log.read_text().split())) == list(range(rows))


def test_tensors_and_local_classes_arrive_as_the_callers_own():
    @dataclasses.dataclass
    class Batch:
        images: torch.Tensor
        half: torch.Tensor
        tokens: bl.Padded

    def transform(batch):
        images = batch["images"] + torch.rand(())
        images = images.contiguous(memory_format=torch.channels_last)
        return Batch(images, images[:, 0, 0].bfloat16(), batch["tokens"])

    tokens = bl.Ragged([np.arange(1 + row % 5) for row in range(40)])
    table = bl.Table({"images": torch.randn(40, 3, 64, 64), "tokens": tokens})
    options = {"kind": with_torch.DataLoader, "shuffle": True, "batch_transform": transform}
    expected = local(table, **options)
    far = bl.RayExecutor(resources={"other": 1})
    batches = list(on_ray(table, num_workers=1, ray=far, **options))
    for number, batch in enumerate(batches):
        assert type(batch) is Batch
        assert_same(vars(batch), vars(expected[number]))
        assert batch.images.stride() == expected[number].images.stride()
        for tensor in (batch.images, batch.half, batch.tokens.values):
            tensor.zero_()  # later batches are compared after this


def test_a_random_map_gives_a_local_runs_batches_and_is_written_by_the_actors(tmp_path):
    def encode(row):
        return {"ids": bl.rng().integers(9, size=len(row["words"])), "words": row["words"]}

    mapped = bl.Table({"words": [["a"] * (n % 3) for n in range(10)]}).map(encode, rows=True)
    assert_same(list(on_ray(mapped)), expected := local(mapped))
    bl.write(on_ray(mapped), tmp_path / "ids.arrow")
    assert_same(local(bl.read(tmp_path / "ids.arrow")), expected)


@pytest.mark.parametrize("kind", corpus.KINDS)
def test_shards_and_mixtures_are_fetched_by_the_actors_and_resume(kind, tmp_path):
    corpus.write(tmp_path)
    dataset = corpus.dataset_in(tmp_path, kind)
    with on_ray(dataset, shuffle=True, shard=(1, 2), persistent_workers=True) as loader:
        batches = [next(iter(loader))]
        loader.load_state_dict(loader.state_dict())
        batches += [*loader, *loader]
        assert loader.report().transfers.blocks > 0
    assert_same(batches, local(dataset, epochs=2, shuffle=True, shard=(1, 2)))


def test_a_streams_transform_runs_on_the_cluster():
    expected = local(data.reader, batch_transform=data.jitter)
    loader = on_ray(data.reader, batch_transform=lambda rows: data.whereabouts(data.jitter(rows)))
    batches, _, nodes = map(list, zip(*loader, strict=True))
    assert_same(batches, expected)
    assert len(set(nodes)) == 2
    assert all(batch.flags.writeable for batch in batches)


def test_errors_come_in_their_turn_and_the_actor_goes_on():
    import ray

    @ray.remote(num_cpus=0)
    class Doubler:
        def double(self, number):
            return 2 * number

    stored, doubler = ray.put(15), Doubler.remote()  # a dataset may hold Ray's own objects
    faults = {
        1: lambda: {}["missing"],
        2: threading.Lock,
        3: lambda: ray.get(doubler.double.remote(stored)),
    }
    iterator = iter(on_ray(data.Faulty(5, faults), None, num_workers=1))
    assert next(iterator) == 0
    with pytest.raises(KeyError, match=r"(?s)a Ray actor on .*in __getitem__.*sample 1"):
        next(iterator)
    with pytest.raises(TypeError, match="cannot leave its actor"):
        next(iterator)
    assert list(iterator) == [30, 4]


def test_user_code_runs_on_the_main_thread_and_so_can_use_signals():
    dataset = data.Faulty(2, {1: data.give_up_on_alarm})
    assert list(on_ray(dataset, None, num_workers=1)) == [0, "gave up"]


def test_torch_has_a_thread_for_each_of_an_actors_cpus(cluster):
    node = cluster.add_node(**NODE | {"num_cpus": 2})
    options = {"num_workers": 1, "kind": with_torch.DataLoader, "ray": bl.RayExecutor(num_cpus=2)}
    loader = on_ray(range(4), batch_transform=lambda _: torch.get_num_threads(), **options)
    try:
        assert list(loader) == [2]
    finally:
        cluster.remove_node(node)


def test_skipped_samples_are_reported():
    loader = on_ray(data.Faulty(8, {5: lambda: 1 / 0}), num_workers=1, on_error="skip")
    with pytest.warns(UserWarning, match="Skipped sample 5"):
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 6, 7]]
    assert [(index, type(error)) for index, error in loader.errors] == [(5, ZeroDivisionError)]


def test_a_dataset_that_cannot_be_pickled_says_so():
    with pytest.raises(TypeError, match="worker_init_fn"):
        list(on_ray(data.Behind(threading.Lock(), range(4))))


def test_a_module_that_a_node_lacks_is_named():
    dataset = data.Behind(data.OnArrival(importlib.import_module, "only_on_the_driver"), range(4))
    with pytest.raises(ImportError, match=r"(?s)only_on_the_driver.*runtime_env"):
        list(on_ray(dataset, num_workers=1))


def test_a_mapped_file_travels_as_its_path_and_a_node_without_it_says_so(tmp_path):
    path = tmp_path / "rows.arrow"
    bl.write(bl.Table({"x": np.arange(12.0)}), path)
    table = bl.read(path)
    loader = on_ray(table, num_workers=1, batch_transform=data.with_mapped_files)
    batches, maps = map(list, zip(*loader, strict=True))
    assert_same(batches, local(table))
    assert str(path) in maps[0]

    loader = on_ray(data.Behind(data.OnArrival(os.remove, path), table), num_workers=1)
    with pytest.raises(FileNotFoundError, match=r"(?s)rows\.arrow.*Every node needs the same file"):
        list(loader)


def test_a_killed_actor_is_replaced_without_a_second_shipment():
    dataset, data.Noisy.pickled = data.Noisy(64), 0
    iterator = iter(on_ray(dataset, shuffle=True, batch_transform=data.whereabouts))
    first, pid, _ = next(iterator)
    os.kill(pid, signal.SIGKILL)
    with pytest.warns(UserWarning, match="worker 0, a Ray actor, was lost. A new worker"):
        batches = [first, *(batch for batch, _, _ in iterator)]
    assert_same(batches, local(dataset, shuffle=True))
    assert data.Noisy.pickled == 1


def test_a_sample_that_kills_every_actor_is_named():
    loader = on_ray(data.Faulty(8, {4: data.die}), num_workers=1)
    with pytest.warns(UserWarning, match="was lost"), pytest.raises(RuntimeError) as caught:
        list(loader)
    assert "died loading sample 4." in str(caught.value)


def test_a_timeout_shows_where_the_actor_is():
    loader = on_ray(data.Faulty(8, {7: data.get_stuck}), num_workers=1, persistent_workers=True)
    next(iter(loader))  # so that starting the actor does not count
    loader.timeout = 0.5
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 0\.5 s.*in get_stuck"):
        list(loader)


def test_an_actor_that_finds_no_room_says_so(monkeypatch):
    monkeypatch.setattr(executor, "_PLACEMENT_S", 0.1)
    loader = on_ray(range(8), num_workers=1, ray=bl.RayExecutor(num_cpus=3), timeout=1)
    with (
        pytest.warns(UserWarning, match="Lower num_workers or add nodes"),
        pytest.raises(RuntimeError, match=r"(?s)timed out.*has not started.*'num_cpus': 3"),
    ):
        list(loader)


def test_an_actor_that_can_never_be_placed_is_an_error():
    from ray import NodeID
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nowhere = NodeAffinitySchedulingStrategy(NodeID.from_random().hex(), soft=False)
    with pytest.raises(RuntimeError, match="Ray cannot start an actor"):
        list(on_ray(range(8), ray=bl.RayExecutor(scheduling_strategy=nowhere)))


def test_a_removed_node_is_survived_with_no_room_to_spare(cluster, monkeypatch):
    (node,) = cluster.worker_nodes
    dataset = data.Noisy(96, width=20_000)  # large enough to wait in the node's object store
    iterator = iter(on_ray(dataset, shuffle=True, batch_transform=data.whereabouts))
    delivered = [next(iterator) for _ in range(4)]
    assert node.node_id in {where for _, _, where in delivered}
    monkeypatch.setattr(executor, "_PLACEMENT_S", 1)
    cluster.remove_node(node)
    with pytest.warns(UserWarning) as warnings:
        for item in iterator:
            delivered.append(item)
    batches, pids, nodes = map(list, zip(*delivered, strict=True))
    assert_same(batches, local(dataset, shuffle=True))
    assert any("share the cluster's CPUs" in str(warning.message) for warning in warnings)
    assert len(set(pids)) == 3 and set(nodes[-2:]) == {cluster.head_node.node_id}


def test_after_a_shutdown_ray_is_not_started_again_until_the_user_connects(cluster):
    import ray

    loader = on_ray(range(40), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    next(iterator)
    ray.shutdown()
    with pytest.raises(RuntimeError, match="Ray has been shut down"):
        list(iterator)
    with pytest.raises(RuntimeError, match=r"call ray\.init\(\)"):
        list(loader)
    assert not ray.is_initialized()
    connect(cluster)
    assert np.concatenate(list(loader)).tolist() == list(range(40))
    loader.close()
