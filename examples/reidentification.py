"""Learn to recognise handwritten characters again, in alphabets that training never saw.

    python examples/reidentification.py --data omniglot
    python examples/reidentification.py --data omniglot --picture batch.png

The folder holds images_background_small1.zip and images_background_small2.zip of Omniglot (Lake,
Salakhutdinov and Tenenbaum, 2015; MIT licence; github.com/brendenlake/omniglot). Each character is
an identity with 20 drawings. Training uses the first archive. The test uses the second, without
the alphabets that the two share: drawings 1 to 5 are queries, and the rest are the gallery.
"""

import argparse
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

import batchline as bl
from batchline.torch import DataLoader

IDENTITIES, DRAWINGS = 16, 4  # of a batch, and of each identity in it
SIDE, WIDTH, MARGIN, LAST_QUERY = 28, 64, 0.2, 5


def read_drawings(archive: Path) -> bl.Table:
    """An archive's PNG files, still encoded, each with its alphabet, identity and number."""
    with zipfile.ZipFile(archive) as files:
        paths = sorted(map(PurePosixPath, files.namelist()))
        paths = [path for path in paths if path.match("character*/[!.]*.png")]
        return bl.Table(
            {
                "file": [files.read(str(path)) for path in paths],
                "alphabet": [path.parts[-3] for path in paths],
                "identity": np.unique([str(path.parent) for path in paths], return_inverse=True)[1],
                "number": [int(path.stem.partition("_")[2]) for path in paths],
            }
        )


def load_tables(folder: Path) -> tuple[bl.Table, bl.Table]:
    """The drawings to train on, and those of other alphabets to test on."""
    train, test = (read_drawings(folder / f"images_background_small{part}.zip") for part in (1, 2))
    return train, test.select(~np.isin(test["alphabet"], train["alphabet"]))


def training_loader(train: bl.Table, seed: int) -> DataLoader:
    # A drawing is decoded once, and cropped anew each time. A flip would make another character.
    images = bl.Images(train["file"], SIDE, mode="L", crop="random", scale=(0.7, 1), cache=True)
    sampler = bl.IdentitySampler(
        train["identity"], identities_per_batch=IDENTITIES, samples_per_identity=DRAWINGS
    )
    return DataLoader(bl.Table((images, train["identity"])), batch_sampler=sampler, seed=seed)


class Embedder(nn.Module):
    """Three convolution blocks, from a drawing to a point on the unit sphere."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, outputs in (1, WIDTH // 2), (WIDTH // 2, WIDTH), (WIDTH, WIDTH):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            self.layers.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.layers.extend([nn.Flatten(), nn.Linear(WIDTH * (SIDE // 8) ** 2, 128)])
        self.to(memory_format=torch.channels_last)  # faster on a CPU

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.normalize(self.layers(1 - images))  # ink is 1, and paper 0


def batch_hard_triplet_loss(points: Tensor, identities: Tensor) -> Tensor:
    """Each point's farthest match should be nearer, by a margin, than its nearest stranger."""
    distances = (2 - 2 * points @ points.T).clamp(min=1e-8).sqrt()
    same = identities[:, None] == identities
    farthest_match = distances.masked_fill(~same, 0).amax(dim=1)
    nearest_stranger = distances.masked_fill(same, torch.inf).amin(dim=1)
    return (farthest_match - nearest_stranger + MARGIN).relu().mean()


def fit(model: nn.Module, loader: DataLoader, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    model.train()
    with tqdm(total=steps, desc="training", unit="batch") as progress:
        for epoch in range(epochs):
            for images, identities in loader:
                loss = batch_hard_triplet_loss(model(images), identities)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.update()
            progress.set_postfix(epoch=epoch + 1, loss=f"{loss.item():.3f}", refresh=False)


def retrieval_scores(points: Tensor, identities: Tensor, is_query: Tensor) -> tuple[float, float]:
    """Rank-1 and mean average precision, when each query ranks all the other points."""
    ranking = (points[is_query] @ points[~is_query].T).argsort(dim=1, descending=True)
    hits = (identities[~is_query][ranking] == identities[is_query, None]).float()
    precision = hits.cumsum(dim=1) / torch.arange(1, hits.shape[1] + 1)
    return float(hits[:, 0].mean()), float(((precision * hits).sum(1) / hits.sum(1)).mean())


@torch.no_grad()
def evaluate(model: nn.Module, test: bl.Table) -> tuple[float, float]:
    model.eval()
    images = bl.Images(test["file"], SIDE, mode="L", center_fraction=0.9)
    points = torch.cat([model(batch) for batch in DataLoader(images, batch_size=256)])
    identities, numbers = (torch.tensor(test[name].tolist()) for name in ("identity", "number"))
    return retrieval_scores(points, identities, numbers <= LAST_QUERY)


def save_picture(images: Tensor, path: Path) -> None:
    """One batch, with a column for each identity."""
    grid = images.reshape(IDENTITIES, DRAWINGS, SIDE, SIDE).permute(1, 2, 0, 3)
    pixels = (grid.reshape(DRAWINGS * SIDE, IDENTITIES * SIDE) * 255).round().byte()
    Image.fromarray(pixels.numpy()).save(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default="omniglot", help="the archives' folder")
    parser.add_argument("--picture", type=Path, help="save the first batch here")
    parser.add_argument("--epochs", type=int, default=15, help="0 tests the untrained model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    try:
        train, test = load_tables(options.data)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: --help says where to get it")

    loader = training_loader(train, options.seed)
    if options.picture:
        save_picture(loader.peek()[0], options.picture)
    torch.manual_seed(options.seed)
    model = Embedder()
    if options.epochs > 0:
        fit(model, loader, options.epochs)
        print(loader.report())
    rank_1, mean_precision = evaluate(model, test)
    print(f"unseen alphabets: rank-1 {rank_1:.1%}, mAP {mean_precision:.1%}")


if __name__ == "__main__":
    main()
