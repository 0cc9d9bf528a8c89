"""What the pipelines read."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image


@dataclass
class Data:
    """The first `rows` of each real data set.

    Attributes:
        find: Gives the folder of one, such as "data/ptb".
        tokenizer: Gives a new tokenizer for "bert", "gpt2" or "t5".
        scratch: A folder for files that a pipeline wants.
    """

    find: Callable[[str], Path]
    tokenizer: Callable[[str], Any]
    scratch: Path
    rows: int

    @cached_property
    def tweets(self) -> pd.DataFrame:
        """OLID, as `text` and `label`."""
        frame = pd.read_csv(self.find("data/olid") / "olid-training-v1.0.tsv", sep="\t")
        labels = (frame["subtask_a"] == "OFF").astype(int)
        return pd.DataFrame({"text": frame["tweet"], "label": labels})[: self.rows]

    @cached_property
    def sentences(self) -> list[str]:
        """The Penn Treebank."""
        lines = (self.find("data/ptb") / "ptb.train.txt").read_text().splitlines()
        return [line.strip() for line in lines[: self.rows]]

    @cached_property
    def hourly(self) -> pd.DataFrame:
        """ETTh1, without its dates."""
        frame = pd.read_csv(self.find("data/etth1") / "ETTh1.csv")
        return frame.drop(columns="date")[: self.rows + 200]

    @cached_property
    def vowels(self) -> list[tuple[np.ndarray, int]]:
        """Japanese Vowels: each series, of shape (steps, 12), with its speaker."""
        series = []
        for path in sorted(self.find("data/japanese_vowels").glob("*.ts")):
            for line in path.read_text().partition("@data")[2].split():
                *channels, speaker = line.split(":")
                steps = np.array([channel.split(",") for channel in channels], np.float32).T
                series.append((steps.copy(), int(speaker) - 1))
        return [series[row % len(series)] for row in range(self.rows)]

    @cached_property
    def drawings(self) -> tuple[np.ndarray, np.ndarray]:
        """Omniglot at MNIST's size, with a number for each character."""
        with zipfile.ZipFile(
            self.find("data/omniglot") / "images_background_small2.zip"
        ) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".png"))
            files = [io.BytesIO(archive.read(name)) for name in names[: self.rows]]
        pixels = np.stack([Image.open(file).convert("L").resize((28, 28)) for file in files])
        return 255 - pixels, np.arange(len(pixels)) // 20

    @cached_property
    def flowers(self) -> Path:
        """A folder of JPEGs for each class."""
        return self.find("data/flower_photos")

    @cached_property
    def thumbnails(self) -> tuple[np.ndarray, list[int]]:
        """Patches of the flowers at CIFAR's size, with their classes."""
        paths = sorted(self.flowers.glob("*/*.jpg"))
        classes = sorted({path.parent for path in paths})
        small = [np.array(Image.open(path).convert("RGB").resize((64, 64))) for path in paths]
        rows = [divmod(row, len(paths)) for row in range(self.rows)]
        patches = [small[photo][shift % 32 :, shift % 29 :][:32, :32] for shift, photo in rows]
        return np.stack(patches), [classes.index(paths[photo].parent) for _, photo in rows]
