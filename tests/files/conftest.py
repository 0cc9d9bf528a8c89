import pytest


@pytest.fixture(params=["one block", "tiny blocks"])
def blocks(request, monkeypatch):
    """Runs a test twice: the second time, rows and even characters straddle blocks."""
    if request.param == "tiny blocks":
        monkeypatch.setattr("batchline.files.text.BLOCK_BYTES", 7)
