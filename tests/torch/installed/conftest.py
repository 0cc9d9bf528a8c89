import pytest
from torch.utils import data as stock

from batchline.torch import DataLoader, installed
from batchline.torch.installed import ledger


@pytest.fixture
def install(monkeypatch):
    """`install`, which is undone after the test."""
    for kind in stock.DataLoader, DataLoader:
        monkeypatch.setattr(kind, "__iter__", kind.__iter__)
    monkeypatch.setattr(stock.DataLoader, "report", None, raising=False)
    monkeypatch.setattr(installed, "_wishes", installed._Wishes())
    monkeypatch.setattr(ledger, "_by_process", {})
    monkeypatch.setattr(ledger, "Finalize", lambda *args, **options: None)
    return installed.install
