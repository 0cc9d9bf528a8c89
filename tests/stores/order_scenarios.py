"""What is built on `Shards` keeps their order, and has their blocks fetched ahead."""

import io
import time

import numpy as np
import pytest
from PIL import Image

import batchline as bl
from batchline.shards import base
from tests.stores.data import loader_of, tar_of

ROWS = 512


@pytest.fixture
def shards(store, tmp_path, monkeypatch):
    """Row `n` is a picture of the grey `n % 256`. There are 256 blocks."""
    monkeypatch.setattr(base, "BLOCK_BYTES", 4096)
    members = []
    for number in range(ROWS):
        Image.new("L", (8, 8), number % 256).save(file := io.BytesIO(), "PNG")
        members += [(f"{number}.png", file.getvalue()), (f"{number}.cls", b"%d" % number)]
    store.put("a.tar", tar_of(members))
    shards = bl.Shards(store.s3("a.tar"), cache=tmp_path, storage_options=store.options)
    store.relay.reset()
    return shards


def with_images(shards):
    return shards.with_columns({"image": bl.Images(shards["png"], 4, mode="L", dtype="uint8")})


BUILT = {
    "images": lambda shards: bl.Images(shards["png"], 4, mode="L", dtype="uint8"),
    "with_columns": with_images,
    "map": lambda shards: with_images(shards).map(lambda batch: batch["image"]),
    "mix": lambda shards: bl.Mix({"": with_images(shards)}, {"": 1}),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("build", BUILT.values(), ids=BUILT)
def test_the_next_windows_come_before_they_are_read(store, shards, build, workers):
    options = {"num_workers": workers, "prefetch_factor": 1} if workers else {}
    with loader_of(build(shards), 16, **options) as loader:
        assert len(store.relay.log) <= 1  # Images looks at its first row
        batches = iter(loader)
        first = [next(batches) for _ in range(4)]  # each of the 64 runs has opened a block
        deadline = time.monotonic() + 60
        while len(store.relay.log) < 128:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        batches = [*first, *batches]
    assert len(store.relay.log) == 256
    for batch, step in batches:
        images = batch["image"] if isinstance(batch, dict) else batch
        np.testing.assert_array_equal(images[:, 0, 0, 0], step.indices % 256)
    rows = [row for _, step in batches for row in step.indices]
    assert rows == [row for batch, _ in loader_of(shards) for row in batch["cls"]]
