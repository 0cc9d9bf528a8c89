import functools
import subprocess

import pytest

from tests.stores.server import serve


@pytest.fixture(scope="session")
def server():
    with serve() as server:
        yield server


@pytest.fixture
def store(server):
    with server.store() as store:
        yield store


@pytest.fixture
def upload(store, tmp_path):
    """Makes a `Corpus` on the store, with an empty cache."""
    from tests.stores.data import Corpus

    return functools.partial(Corpus, store, tmp_path / "cache")


@pytest.fixture
def disk(server, tmp_path):
    """Makes a real disk of so many bytes, which only this namespace sees."""

    def mount(size):
        folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
        return folder

    folder = tmp_path / "disk"
    yield mount
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)
