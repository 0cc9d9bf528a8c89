import re
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from examples import reidentification as example
from tests.helpers import run_python
from tests.sources.images.pictures import encode, photo


def rank_1_in(output):
    return float(re.search(r"rank-1 (\d+\.\d)%", output.splitlines()[-1])[1])


@pytest.fixture
def tiny_omniglot(tmp_path):
    """Two archives that share an alphabet. All drawings of a character are one picture."""
    alphabets = ["Old", "Shared", "New"]
    for part in 1, 2:
        with zipfile.ZipFile(tmp_path / f"images_background_small{part}.zip", "w") as archive:
            for alphabet, character, number in np.ndindex(2, 8, 6):
                alphabet += part - 1
                name = f"all/{alphabets[alphabet]}/character{character:02}/1_{number + 1:02}.png"
                archive.writestr(name, encode(photo(30, 30, seed=8 * alphabet + character)))
    return tmp_path


def test_it_trains_and_saves_a_batch(tiny_omniglot, capsys):
    picture = tiny_omniglot / "batch.png"
    example.main(["--data", str(tiny_omniglot), "--epochs", "2", "--picture", str(picture)])
    assert rank_1_in(capsys.readouterr().out) == 100

    train, test = example.load_tables(tiny_omniglot)
    assert set(test["alphabet"].tolist()) == {"New"}
    images, identities = next(iter(example.training_loader(train, seed=0)))
    assert identities.unique_consecutive(return_counts=True)[1].tolist() == [4] * 16
    third_identity = np.asarray(Image.open(picture))[:, 56:84]
    np.testing.assert_allclose(third_identity, images[8:12].reshape(112, 28) * 255, atol=0.01)


def test_the_loss_picks_the_hardest_triplets():
    points = torch.nn.functional.normalize(torch.arange(36.0).reshape(9, 4).square().sin())
    losses = []
    for row, anchor in enumerate(points):
        distances = [float((anchor - point).norm()) for point in points]
        matches = [distances.pop(row // 3 * 3) for _ in range(3)]
        losses.append(max(max(matches) - min(distances) + example.MARGIN, 0))
    loss = example.batch_hard_triplet_loss(points, torch.arange(9) // 3)
    assert float(loss) == pytest.approx(np.mean(losses), abs=1e-5)


def test_scores_of_a_known_ranking():
    angles = torch.tensor([0.0, 0.45, 0.1, 0.2, 0.3])
    points = torch.stack([angles.cos(), angles.sin()], dim=1)
    scores = example.retrieval_scores(points, torch.tensor([0, 1, 0, 1, 0]), torch.arange(5) < 2)
    assert scores == pytest.approx((1 / 2, ((1 + 2 / 3) / 2 + 1 / 2) / 2))


def test_missing_archives_are_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        example.main(["--data", str(tmp_path)])
    assert "images_background_small1.zip is missing" in capsys.readouterr().err


def test_omniglot(shared):
    result = run_python(
        "examples/reidentification.py", "--data", shared("data/omniglot"), "--epochs", 10
    )
    assert rank_1_in(result.stdout) >= 75
