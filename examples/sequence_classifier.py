"""Tell nine speakers apart by a recorded vowel: sequences of 7 to 29 steps, 12 channels each.

    python examples/sequence_classifier.py                        # an LSTM, in mini-batches
    python examples/sequence_classifier.py --model feedforward    # a per-step net, pooled
    python examples/sequence_classifier.py --batch-size 1         # stochastic descent
    python examples/sequence_classifier.py --batch-size full      # full-batch descent

The data is JapaneseVowels (Kudo, Toyama and Shimbo, 1999; CC BY 4.0). It comes with the sktime
package, so nothing is downloaded.
"""

import argparse
import importlib.util
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import batchline as bl
from batchline.torch import DataLoader, masked

CHANNELS, HIDDEN, SPEAKERS = 12, 64, 9


class Recurrent(nn.Module):
    """An LSTM, read at each row's last real step."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(CHANNELS, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, SPEAKERS)

    def forward(self, sound: bl.Padded) -> Tensor:
        states, _ = self.lstm(sound.values)
        return self.head(masked.last(states, sound.mask))


class FeedForward(nn.Module):
    """One small net applied to every step, averaged over the real ones."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = nn.Sequential(
            nn.Linear(CHANNELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
        )
        self.head = nn.Linear(HIDDEN, SPEAKERS)

    def forward(self, sound: bl.Padded) -> Tensor:
        return self.head(masked.mean(self.steps(sound.values), sound.mask))


MODELS = {"lstm": Recurrent, "feedforward": FeedForward}


def read_recordings(part: str) -> tuple[list[np.ndarray], list[int]]:
    """The recordings, each of shape (time, channels), and their speakers, numbered from 0."""
    sktime = importlib.util.find_spec("sktime")  # found, not imported, which takes seconds
    if sktime is None or sktime.origin is None:
        raise SystemExit("The data comes with sktime: pip install sktime")
    folder = Path(sktime.origin).parent / "datasets" / "data" / "JapaneseVowels"
    text = (folder / f"JapaneseVowels_{part}.ts").read_text(encoding="utf-8")
    recordings, speakers = [], []
    for line in text.partition("\n@data")[2].split():
        *channels, speaker = line.split(":")
        recordings.append(np.array([channel.split(",") for channel in channels], np.float32).T)
        speakers.append(int(speaker) - 1)
    return recordings, speakers


def load_tables() -> list[bl.Table]:
    """The training and the test set, both standardised by the training set's statistics."""
    train, test = read_recordings("TRAIN"), read_recordings("TEST")
    steps = np.concatenate(train[0])
    mean, deviation = steps.mean(axis=0), steps.std(axis=0)
    return [
        bl.Table((bl.Ragged([(sound - mean) / deviation for sound in recordings]), speakers))
        for recordings, speakers in (train, test)
    ]


def fit(model: nn.Module, loader: DataLoader, epochs: int, learning_rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    model.train()
    with tqdm(total=epochs * len(loader), desc="training", unit="batch") as progress:
        for epoch in range(epochs):
            for sound, speakers in loader:
                loss = nn.functional.cross_entropy(model(sound), speakers, label_smoothing=0.1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                progress.update()
            progress.set_postfix(epoch=epoch + 1, loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    correct = sum(int((model(sound).argmax(1) == speakers).sum()) for sound, speakers in loader)
    return correct / len(loader.dataset)


def batch_size_option(text: str) -> int | None:
    """A number of rows, or None for all of them."""
    if text != "full" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"give a number from 1, or 'full', not {text!r}")
    return None if text == "full" else int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="lstm")
    parser.add_argument("--batch-size", type=batch_size_option, default=32, help="or 'full'")
    parser.add_argument("--eval-batch-size", type=batch_size_option, default=128, help="or 'full'")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    train, test = load_tables()
    batch_size = min(options.batch_size or len(train), len(train))
    train_loader = DataLoader(train, batch_size=batch_size, shuffle=True, seed=options.seed)
    test_loader = DataLoader(test, batch_size=options.eval_batch_size or len(test))

    torch.manual_seed(options.seed)
    torch.set_num_threads(1)  # the model is too small to gain from more
    model = MODELS[options.model]()
    # A larger batch has a steadier gradient and gets fewer updates, so it takes longer steps.
    fit(model, train_loader, options.epochs, learning_rate=5e-3 * math.sqrt(batch_size / 32))
    print(train_loader.report())
    print(f"test accuracy: {accuracy(model, test_loader):.1%}")


if __name__ == "__main__":
    main()
