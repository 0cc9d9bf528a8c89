"""RayExecutor. Whatever needs Ray itself is in the files of scenarios, each on one cluster."""

import importlib.util
import pickle

import numpy as np
import pytest

import batchline as bl
from batchline.numpy import DataLoader
from tests.executors.ray_cluster import launch
from tests.helpers import run_python


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
@pytest.mark.parametrize("name", ["ray_scenarios", "ray_hosted_scenarios"])
def test_the_scenarios_pass_on_a_two_node_cluster(name):
    launch("-m", "pytest", "-p", "no:cacheprovider", f"tests/executors/{name}.py")


def test_it_is_a_description_that_can_be_pickled():
    executor = bl.RayExecutor(num_cpus=2, resources={"disk": 1}, label_selector={"pool": "cpu"})
    assert pickle.loads(pickle.dumps(executor)) == executor != bl.RayExecutor()
    loader = DataLoader(np.arange(4), num_workers=2, executor=executor)
    assert pickle.loads(pickle.dumps(loader)).executor == executor


def test_options_that_would_repeat_or_reorder_work_are_refused():
    with pytest.raises(TypeError, match="max_task_retries"):
        bl.RayExecutor(max_task_retries=3)


def test_it_needs_a_number_of_actors():
    with pytest.raises(ValueError, match="num_workers"):
        DataLoader(np.arange(4), executor=bl.RayExecutor())


def test_without_a_cluster_it_is_an_error_and_ray_is_not_even_imported():
    code = """
        import sys

        sys.modules["ray"] = None  # importing it would raise
        import batchline as bl
        from batchline.numpy import DataLoader

        loader = DataLoader(range(4), num_workers=2, executor=bl.RayExecutor())
        print(loader.peek())
        list(loader)
    """
    result = run_python(code=code, check=False)
    assert result.stdout == "[0]\n"
    assert "RuntimeError: A RayExecutor needs a Ray cluster" in result.stderr
    assert "ray.init()" in result.stderr
