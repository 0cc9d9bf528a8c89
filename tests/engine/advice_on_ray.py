"""The report with a real cluster. test_advice.py runs this in a network namespace of its own."""

from itertools import islice

import pytest

import batchline as bl
from batchline.numpy import DataLoader
from tests.engine.machine import Computing, Machine, options_in, pace, simulate_clocks
from tests.executors.ray_cluster import two_nodes


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes():
        yield


def test_a_full_machine_goes_to_a_cluster_and_then_takes_more_of_it(monkeypatch):
    Machine(monkeypatch, cores=1)
    paces = [pace(loader := DataLoader(Computing(8, 0.2)))]
    assert "batchline.RayExecutor" in loader.report().advice
    options = {"num_workers": 2}
    for rows in (16, 48):
        options |= {"executor": bl.RayExecutor(num_cpus=0.5), "persistent_workers": True}
        data = Computing(rows, 0.2)
        with DataLoader(data, worker_init_fn=lambda _: simulate_clocks(), **options) as loader:
            assert len(list(islice(loader, 4))) == 4  # by then every actor is up
            paces.append(pace(loader))
        report = loader.report()
        assert report.stages["reading"].computing >= 0.19 and "Ray actors" in str(report)
        assert "if the cluster has room" in report.advice
        options = options_in(report.advice)
    assert paces[1] < paces[0] / 1.4 and paces[2] < paces[1] / 1.4
