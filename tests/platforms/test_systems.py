"""The same scenarios with this system's defaults, and without the names that Windows lacks."""

import os
import sys
from pathlib import Path

import pytest

from tests.helpers import run_python

SIMULATED = pytest.param(
    Path(__file__).with_name("windows"),
    marks=pytest.mark.skipif(sys.platform != "linux", reason="the simulation is made for Linux"),
)


@pytest.mark.parametrize("scenario", ["workers", "faults", "files"])
@pytest.mark.parametrize("site", [None, SIMULATED], ids=["here", "simulated Windows"])
def test_scenario(site, scenario, tmp_path):
    folders = filter(None, [site, os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    run_python("-m", "tests.platforms.scenarios", scenario, tmp_path, env=environment)
