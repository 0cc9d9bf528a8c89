"""Runs the files of scenarios in this folder on one server, where there is only loopback.

To run some of them: `python -m tests.stores tests/stores/relay_scenarios.py -k cut`.
"""

from pathlib import Path

import pytest

from tests.stores.server import launch

SCENARIOS = sorted(Path(__file__).parent.glob("*_scenarios.py"))


@pytest.mark.timeout(600)
def test_the_scenarios_pass_on_a_real_server():
    for module in ("boto3", "moto", "obstore"):
        pytest.importorskip(module)
    launch("-m", "pytest", "-p", "no:cacheprovider", *SCENARIOS, timeout=580)
