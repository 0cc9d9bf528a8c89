"""The relay and the server do what the other scenarios take them to do."""

import http.client
import urllib.error
import urllib.request

import pytest

DATA = bytes(range(256)) * 4096


@pytest.fixture
def url(store):
    store.put("data", DATA)
    return store.http("data")


def get(url, timeout=60, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), None, timeout) as x:
        return x.read()


def test_it_passes_ranges_and_signatures_and_counts_bytes(store, url):
    assert get(url) == get(store.signed("data")) == DATA
    assert get(url, Range="bytes=10-19") == DATA[10:20]
    assert [request.status for request in store.relay.log] == [200, 200, 206]
    assert store.relay.bytes == 2 * len(DATA) + 10


def test_the_server_honours_conditions(url):
    with pytest.raises(urllib.error.HTTPError, match="412"):
        get(url, **{"If-Match": '"other"'})


@pytest.mark.parametrize(
    "fault, error",
    [
        (503, urllib.error.HTTPError),
        ("drop", http.client.RemoteDisconnected),
        ("cut", http.client.IncompleteRead),
        ("silence", TimeoutError),
        ("stall", TimeoutError),
    ],
)
def test_a_fault_comes_as_often_as_asked(store, url, fault, error):
    store.relay.inject(fault, times=2)
    for _ in range(2):
        with pytest.raises(error):
            get(url, timeout=0.2 if error is TimeoutError else 60)
    assert get(url) == DATA
    assert store.relay.faults == 2
