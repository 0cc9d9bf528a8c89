"""The small LSTM language model of Zaremba, Sutskever and Vinyals (2014), on the Penn Treebank.

    python examples/language_model.py --data ptb --checkpoint ptb.pt

Each row of a batch continues the same row of the batch before, so the LSTM's state is carried
through an epoch. Stop the run at any time: the same command continues from the last checkpoint, and
ends with the same weights as an unbroken run.
"""

import argparse
import math
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import batchline as bl
from batchline.torch import DataLoader

LANES = 20
LENGTH = 20
MAX_GRADIENT_NORM = 5.0
EPOCHS_AT_FULL_RATE = 4

State = tuple[Tensor, Tensor]


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.output = nn.Linear(width, words)
        for name, parameter in self.named_parameters():
            if "bias_hh" in name:  # torch gives each gate two biases; the published model has one
                nn.init.zeros_(parameter).requires_grad_(False)
            else:
                nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(self, inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Logits of shape (lanes * length, words), and the state for the next batch."""
        outputs, (hidden, cell) = self.lstm(self.embedding(inputs), state)
        return self.output(outputs.flatten(0, 1)), (hidden.detach(), cell.detach())


@dataclass
class Progress:
    """What the running epoch has built up, and a checkpoint must therefore hold."""

    state: State | None = None
    loss: float = 0.0
    words: int = 0
    seconds: float = 0.0


def backpropagate(logits: Tensor, targets: Tensor, scale: float) -> float:
    """Backpropagate `scale` times the summed cross-entropy, and return that sum.

    The gradient of the logits is their softmax, less 1 at the target. Writing it out spares
    autograd several passes over the largest tensor of the step.
    """
    gradient = logits.detach().softmax(dim=1)
    at_targets = torch.arange(len(targets)), targets
    loss = -gradient[at_targets].log().sum()
    gradient[at_targets] -= 1
    logits.backward(gradient.mul_(scale))
    return loss.item()


def train_step(
    model: LanguageModel,
    optimizer: torch.optim.Optimizer,
    batch: tuple[Tensor, Tensor],
    progress: Progress,
) -> None:
    inputs, targets = batch
    logits, progress.state = model(inputs, progress.state)
    optimizer.zero_grad()
    # The recipe's rate assumes a loss that is summed over time and averaged over lanes.
    progress.loss += backpropagate(logits, targets.flatten(), scale=1 / len(inputs))
    nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
    progress.words += targets.numel()


@torch.no_grad()
def perplexity(model: LanguageModel, tokens: np.ndarray, lanes: int) -> float:
    """Over every token but the first. One lane gives each word its whole history."""
    source = bl.Lanes(tokens, lanes=lanes, length=LANES * LENGTH // lanes, keep_tail=True)
    total, words, state = 0.0, 0, None
    for inputs, targets in DataLoader(source, batch_size=lanes):
        logits, state = model(inputs, state)
        total += cross_entropy(logits, targets.flatten(), reduction="sum").item()
        words += int((targets != -100).sum())
    return math.exp(total / words)


def save(path: Path, model: LanguageModel, loader: DataLoader, progress: Progress) -> None:
    """Plain SGD has no state, and its rate follows from the loader's epoch."""
    draft = path.with_name(path.name + ".draft")
    parts = {"model": model.state_dict(), "loader": loader.state_dict()}
    torch.save({**parts, "progress": asdict(progress)}, draft)
    draft.replace(path)


def restore(path: Path, model: LanguageModel, loader: DataLoader) -> Progress:
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    progress = Progress(**saved["progress"])
    print(f"resuming epoch {loader.epoch + 1} after {progress.words:,} words", flush=True)
    return progress


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="ptb", help="the folder of ptb.train.txt")
    parser.add_argument("--epochs", type=int, default=13)
    parser.add_argument("--width", type=int, default=200, help="of the embedding and the LSTM")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
    parser.add_argument("--max-steps", type=int, help="save and stop after this many more steps")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    try:
        train, valid, test, vocabulary = bl.read_ptb(options.data)
    except FileNotFoundError as error:
        sys.exit(f"{error}\nDownload them, and name their folder with --data.")

    torch.set_flush_denormal(True)  # tiny gradients would otherwise slow a CPU down
    torch.manual_seed(options.seed)
    model = LanguageModel(len(vocabulary), options.width)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    source = bl.Lanes(train, lanes=LANES, length=LENGTH)
    loader = DataLoader(source, batch_size=LANES, seed=options.seed)
    progress, steps = Progress(), 0
    if options.checkpoint and options.checkpoint.exists():
        progress = restore(options.checkpoint, model, loader)

    for epoch in range(loader.epoch + 1, options.epochs + 1):
        rate = optimizer.param_groups[0]["lr"] = 0.5 ** max(epoch - EPOCHS_AT_FULL_RATE, 0)
        started = time.perf_counter() - progress.seconds
        for batch in loader:
            train_step(model, optimizer, batch, progress)
            progress.seconds = time.perf_counter() - started
            steps += 1
            finished, stopping = progress.words == len(source) * LENGTH, steps == options.max_steps
            if finished or stopping:
                print(
                    f"epoch {epoch}: rate {rate:.4g}, {progress.words / progress.seconds:,.0f} "
                    f"words/s, train perplexity {math.exp(progress.loss / progress.words):.2f}",
                    flush=True,
                )
            if finished:
                print(f"  valid perplexity {perplexity(model, valid, LANES):.2f}", flush=True)
                progress = Progress()  # the next epoch starts from a zero state
            if options.checkpoint and (finished or stopping or steps % options.save_every == 0):
                save(options.checkpoint, model, loader, progress)
            if stopping:
                return
    print(f"test perplexity {perplexity(model, test, lanes=1):.2f}")


if __name__ == "__main__":
    main()
