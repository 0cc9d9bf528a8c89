"""What the package asks for is what is tested."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDS = [*map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["torch"])]


@pytest.mark.parametrize("need", NEEDS, ids=lambda need: need.name)
def test_the_oldest_stack_has_each_floor(need):
    lines = (ROOT / "requirements-oldest.txt").read_text().splitlines()
    oldest = dict(line.split("==") for line in lines if not line.startswith("#"))
    (floor,) = need.specifier
    assert floor.operator == ">="
    assert Version(oldest[need.name]).release[:2] == (*Version(floor.version).release, 0)[:2]


@pytest.mark.parametrize(
    "machine, python, has_wheel",
    [
        ("x86_64", "3.11", True),
        ("aarch64", "3.14", True),
        ("arm64", "3.12", True),
        ("AMD64", "3.13", True),
        ("ARM64", "3.13", False),
        ("ppc64le", "3.12", False),
        ("x86_64", "3.15", False),
    ],
)
def test_simplejpeg_is_asked_for_where_it_has_wheels(machine, python, has_wheel):
    (need,) = (need for need in NEEDS if need.name == "simplejpeg")
    assert (
        need.marker.evaluate({"platform_machine": machine, "python_version": python}) == has_wheel
    )
