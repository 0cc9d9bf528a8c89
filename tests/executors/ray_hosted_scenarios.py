"""Loaders that live in a placement group, in a Tune trial, or behind Ray Client.

test_ray.py runs this file, in a network namespace of its own. The cluster has two CPUs.
"""

import contextlib
import subprocess
import sys
import warnings

import numpy as np
import pytest

import batchline as bl
from batchline.executors import ray as executor
from batchline.numpy import DataLoader
from tests.executors import ray_datasets as data
from tests.executors.ray_cluster import eventually, two_nodes


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes() as cluster:
        yield cluster


@contextlib.contextmanager
def group_of(*cpus):
    """A strategy that puts a task in the first bundle of a group that captures its children."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    eventually(lambda: ray.available_resources().get("CPU") == 2)  # the last test's are back
    group = ray.util.placement_group([{"CPU": number} for number in cpus])
    ray.get(group.ready())
    try:
        yield PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
    finally:
        ray.util.remove_placement_group(group)


def trial(workers, epochs=1, patience=60):
    """Whether each actor is in this task's group, with the CPUs that it has; and the warnings."""
    import ray

    ours = ray.get_runtime_context().get_placement_group_id()
    executor._PLACEMENT_S = patience  # on a busy machine, starting can take the usual 15 seconds
    options = {"executor": bl.RayExecutor(), "batch_transform": data.reservation}
    loader = DataLoader(range(workers), num_workers=workers, timeout=60, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        actors = [(group == ours, cpus) for _ in range(epochs) for group, cpus in loader]
    return actors, " ".join(str(x.message) for x in caught if x.category is UserWarning)


def within(strategy, function, *arguments, **options):
    import ray

    @ray.remote(num_cpus=1, scheduling_strategy=strategy)
    class Host:
        def run(self):
            return function(*arguments, **options)

    host = Host.remote()
    return ray.get(host.run.remote())


def test_actors_take_the_groups_spare_bundles_in_every_epoch():
    with group_of(1, 1) as strategy:
        assert within(strategy, trial, 1, epochs=2) == ([(True, 1), (True, 1)], "")


def test_actors_leave_a_full_group_and_then_share_its_cpus():
    with group_of(1) as strategy:
        actors, warning = within(strategy, trial, 2)
    assert actors == [(False, 1), (True, 0)]
    assert "placement group" in warning and "1 of 2 DataLoader workers" in warning


def test_an_actor_whose_room_another_has_taken_shares_too():
    def outrun():
        executor.find_room = lambda group, options, count: [{}] * count
        return trial(1, patience=1)

    with group_of(1) as strategy:
        actors, warning = within(strategy, outrun)
    assert actors == [(True, 0)] and "will share" in warning


def test_a_strategy_of_the_users_is_followed_and_a_full_group_is_named():
    with group_of(1) as strategy:
        full = bl.RayExecutor(scheduling_strategy=strategy)
        loader = DataLoader(range(2), num_workers=1, executor=full, timeout=1)
        with pytest.raises(RuntimeError, match=r"(?s)has not started.*group with bundles.*CPU"):
            within(strategy, list, loader)


@pytest.mark.parametrize("bundles", [1, 2])
def test_tune_trials_that_fill_the_cluster_all_get_their_batches(tmp_path, bundles):
    for name in ("pydantic", "tensorboardX"):
        pytest.importorskip(name, reason="ray[tune] is not installed")
    from ray import tune

    def train(config):
        options = {"seed": config["seed"], "shuffle": True}
        loader = DataLoader(range(8), 2, num_workers=1, executor=bl.RayExecutor(), **options)
        return {"same": np.array_equal(list(loader), list(DataLoader(range(8), 2, **options)))}

    train = tune.with_resources(train, tune.PlacementGroupFactory([{"CPU": 1}] * bundles))
    run = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    results = tune.Tuner(
        train, param_space={"seed": tune.grid_search([1, 2])}, run_config=run
    ).fit()
    assert [result.metrics["same"] for result in results] == [True, True]


@pytest.fixture
def client(cluster):
    pytest.importorskip("grpc", reason="ray[client] is not installed")
    import ray

    ray.shutdown()
    options = f"--address={cluster.address}", "--host=127.0.0.1", "--port=10001", "--mode=legacy"
    with subprocess.Popen([sys.executable, "-m", "ray.util.client.server", *options]) as server:
        try:
            ray.util.connect("127.0.0.1:10001", connection_retries=10)
            yield
        finally:
            ray.util.disconnect()
            server.kill()


def test_ray_client_gives_a_local_runs_batches_and_errors(client):
    dataset, options = data.Noisy(22), {"shuffle": True, "seed": 7}
    on_ray = {"executor": bl.RayExecutor(), "persistent_workers": True}
    local = DataLoader(dataset, 4, **options)
    with DataLoader(dataset, 4, num_workers=2, **options, **on_ray) as loader:
        for _ in range(2):
            np.testing.assert_equal(list(loader), list(local))

    dataset = data.Faulty(3, {0: lambda: 1 / 0, 2: data.get_stuck})
    loader = DataLoader(dataset, None, num_workers=1, prefetch_factor=1, **on_ray)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))
    loader.timeout = 2
    iterator = iter(loader)
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 2 s.*in get_stuck"):
        list(iterator)
