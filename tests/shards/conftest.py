import pytest

from batchline.shards import base


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A cache for each test, and blocks so small that little data makes many."""
    monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(base, "BLOCK_BYTES", 4096)
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    return folder
