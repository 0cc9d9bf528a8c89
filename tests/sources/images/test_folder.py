"""`Images.from_folder`."""

import os
import pickle

import numpy as np
import pytest
from PIL import Image

from batchline import Images
from batchline.torch import DataLoader
from tests.sources.images.pictures import encode


def fill(root, names):
    """A plain picture for each name, whose grey is its place in the list."""
    for grey, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode(Image.new("L", (4, 4), grey)))


def contents(root, **options):
    table = Images.from_folder(root, 4, dtype="uint8", **options)
    batch = table.take(np.arange(len(table)))
    return batch["image"][:, 0, 0, 0].tolist(), batch["label"].tolist(), table.classes


def test_classes_and_files_come_in_image_folder_order(tmp_path):
    names = ["10/a.png", "9/a.png", "B/10.png", "B/9.PNG", "B/z.jpg", "B/a/1.png", "B/a-b/1.png"]
    fill(tmp_path, [*names, "B/a/b/1.png", "a/1.png"])
    assert contents(tmp_path) == ([*range(9)], [0, 1, 2, 2, 2, 2, 2, 2, 3], ["10", "9", "B", "a"])


def test_hidden_and_other_files_are_passed_over(tmp_path):
    hidden = ["cat/._1.png", "cat/.cache/1.png", ".ipynb_checkpoints/1.png", "__MACOSX/cat/1.png"]
    fill(tmp_path, ["cat/1.png", "cat/no suffix", *hidden, "cover.png"])
    for name in "cat/notes.txt", "cat/Thumbs.db", "README":
        (tmp_path / name).write_text("BMW is no bitmap")
    os.mkfifo(tmp_path / "cat/pipe")
    assert contents(tmp_path) == ([0, 1], [0, 0], ["cat"])


def test_a_damaged_image_is_not_passed_over(tmp_path):
    fill(tmp_path, ["cat/1.png"])
    (tmp_path / "cat/2.jpg").touch()
    with pytest.raises(OSError, match=r"2\.jpg: it is empty"):
        contents(tmp_path)


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, ["root/cat/1.png", "elsewhere/1.png"])
    (tmp_path / "root/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/cat/again").symlink_to(tmp_path / "root/cat")
    assert contents(tmp_path / "root") == ([0, 1], [0, 1], ["cat", "dog"])


def test_given_classes_fix_the_labels(tmp_path):
    fill(tmp_path, ["dog/1.png", "cat/1.png"])
    assert contents(tmp_path, classes=["ant", "dog", "cat"])[:2] == ([0, 1], [1, 2])
    with pytest.raises(ValueError, match=r"does not name: \['dog'\]"):
        contents(tmp_path, classes=["cat"])
    with pytest.raises(ValueError, match="twice"):
        contents(tmp_path, classes=["cat", "dog", "cat"])
    for unordered in {"cat", "dog"}, {"cat": 1, "dog": 0}:
        with pytest.raises(TypeError, match="in label order"):
            contents(tmp_path, classes=unordered)


def test_folders_without_images_are_reported(tmp_path):
    fill(tmp_path, ["dog/1.png"])
    (tmp_path / "cat").mkdir()
    with pytest.warns(UserWarning, match="cat"):
        assert contents(tmp_path) == ([0], [1], ["cat", "dog"])
    with pytest.raises(FileNotFoundError, match="a subfolder for each class"):
        contents(tmp_path / "dog")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        contents(tmp_path / "nowhere")


def test_it_is_a_table_that_splits_pickles_and_outlives_a_change_of_folder(tmp_path, monkeypatch):
    fill(
        tmp_path, [f"photos/{name}/{number}.png" for name in ("cat", "dog") for number in range(4)]
    )
    monkeypatch.chdir(tmp_path)
    train, _ = Images.from_folder("photos", 4, dtype="uint8").split([0.5, 0.5], stratify="label")
    monkeypatch.chdir(tmp_path / "photos")
    train = pickle.loads(pickle.dumps(train))
    assert train.class_to_idx == {"cat": 0, "dog": 1}
    (batch,) = DataLoader(train, batch_size=4, num_workers=1)
    assert sorted(batch["label"].tolist()) == [0, 0, 1, 1]
    assert (batch["image"][:, 0, 0, 0] // 4).tolist() == batch["label"].tolist()


def test_classes_and_paths_stay_with_the_rows(tmp_path):
    names = [f"{name}/{number}.png" for name in ("cat", "dog") for number in range(4)]
    fill(tmp_path, names)
    whole = Images.from_folder(tmp_path, 4, dtype="uint8")
    part = whole.with_columns({"row": np.arange(8)}).split([0.75, 0.25])[0]
    other = part.with_columns({"image": np.zeros(6)}).select([4, 1, 2]).drop("label")
    for table in part, other, pickle.loads(pickle.dumps(other)):
        assert table.class_to_idx == {"cat": 0, "dog": 1}
        assert table.paths == [str(tmp_path / names[row]) for row in table["row"].tolist()]
    assert part["image"].items.tolist() == part.paths
    assert np.asarray(part["image"])[:, 0, 0, 0].tolist() == part["row"].tolist()
    assert (whole.column_names, other.column_names) == (["image", "label"], ["image", "row"])
