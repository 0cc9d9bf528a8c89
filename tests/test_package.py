"""The package's public face."""

import pytest

import batchline as bl
from tests.helpers import run_python


def test_importing_it_loads_nothing_heavy():
    loaded = run_python(code="import sys, batchline; print(*sys.modules)").stdout.split()
    heavy = {"torch", "pyarrow", "PIL", "ray", "tqdm", "cloudpickle", "multiprocessing", "pandas"}
    assert heavy.isdisjoint(loaded)


@pytest.mark.parametrize("name", bl.__all__)
def test_each_public_name_is_there(name):
    assert name in dir(bl) and getattr(bl, name).__name__.rpartition(".")[2] == name


def test_the_loaders_are_one_import_away():
    with pytest.raises(AttributeError, match=r"batchline\.torch.*batchline\.numpy"):
        _ = bl.DataLoader
    with pytest.raises(AttributeError, match="no attribute 'Tabel'"):
        _ = bl.Tabel
