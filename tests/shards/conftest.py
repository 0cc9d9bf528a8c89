import pytest

from batchline.shards import base
from tests.storage.server import serving


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A cache for each test, and blocks so small that little data makes many."""
    monkeypatch.setenv("BATCHLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(base, "BLOCK_BYTES", 4096)
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    """The folder that `server` has at s3://bucket/data."""
    (folder := tmp_path / "bucket" / "data").mkdir(parents=True)
    return folder


@pytest.fixture
def server(tmp_path):
    pytest.importorskip("obstore")
    with serving(tmp_path) as server:
        yield server
