"""The pipelines of the benchmark give torch's batches, and those with a target are batched."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from batchline.torch import DataLoader
from benchmarks.pipelines import PIPELINES, Data
from tests.torch.pipelines.checks import as_torch, assert_same_history, history
from tests.torch.pipelines.tokenizers import texts, tokenizer

ROWS = 40


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("made_up")
    for number in range(10):
        (folder / f"class{number % 2}").mkdir(exist_ok=True)
        pixels = rng.integers(0, 256, (40 + number, 60 - number, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"class{number % 2}" / f"{number}.jpg")
    data = Data(None, tokenizer, tmp_path_factory.mktemp("scratch"), ROWS)
    vars(data).update(
        tweets=pd.DataFrame({"text": texts(ROWS), "label": rng.integers(0, 2, ROWS)}),
        sentences=texts(2 * ROWS, seed=1),
        hourly=pd.DataFrame(rng.normal(size=(7, 120 + ROWS)).T),
        vowels=[(rng.random((3 + row % 9, 12), np.float32), row % 9) for row in range(ROWS)],
        drawings=(rng.integers(0, 256, (ROWS, 28, 28), np.uint8), rng.integers(0, 9, ROWS)),
        flowers=folder,
    )
    return data


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    return Data(shared, tokenizer, tmp_path_factory.mktemp("scratch"), 96)


@pytest.fixture(params=PIPELINES)
def pipeline(request):
    pipeline = PIPELINES[request.param]
    if pipeline.needs:
        pytest.importorskip(pipeline.needs)
    return pipeline


def test_on_real_data(pipeline, real):
    report = as_torch(**pipeline.arguments(real), epochs=2)
    assert pipeline.target < 1 or report.path != "one sample at a time", report


def test_on_made_up_data(pipeline, made_up):
    report = as_torch(**pipeline.arguments(made_up) | {"batch_size": 6})
    assert pipeline.target < 1 or report.path != "one sample at a time", report


def test_with_two_workers(pipeline, made_up):
    as_torch(**pipeline.arguments(made_up) | {"batch_size": 6}, num_workers=2, epochs=2)


def test_a_seed_gives_the_numbers_that_it_gives_sample_by_sample(pipeline, made_up):
    options = pipeline.arguments(made_up) | {"batch_size": 6, "seed": 5}
    expected = history(DataLoader(**options, vectorize=False), 2)
    assert_same_history(history(DataLoader(**options), 2), expected)
    with DataLoader(**options, num_workers=2) as loader:
        assert_same_history(history(loader, 2), expected)
