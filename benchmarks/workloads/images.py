"""JPEG files to normalised float tensors of 224 × 224, in batches of 32.

The files are 150 photographs of about 500 px, all baseline 4:4:4, and 1,500 px 4:2:0 enlargements
of a third of them; both are read from the page cache, several times an epoch. Every contender
stretches the whole picture with a bilinear, antialiasing filter, and has two workers or threads.
torch's workers are persistent and already started. "Decoding alone" is simplejpeg on two threads,
on bytes in memory, at the smallest of 1, 1/2, 1/4 and 1/8 that still covers 224 × 224; batchline
decodes larger than that where accuracy needs it. SPDL's own decoder needs FFmpeg's libraries, and
is left out, with a note, where they are missing.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import simplejpeg
import spdl.io
import spdl.io.utils
import torch
from PIL import Image
from spdl.pipeline import PipelineBuilder
from torch import Tensor
from torchvision import transforms
from torchvision.io import decode_image
from torchvision.transforms import v2

import batchline as bl
from batchline.torch import DataLoader
from benchmarks.harness import race, record, shared

SIDE, BATCH, WORKERS = 224, 32, 2
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MEANS, STDS = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

RESIZE = v2.Resize((SIDE, SIDE))
PILLOW_STEPS = transforms.Compose(
    [transforms.Resize((SIDE, SIDE)), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
)
V2_STEPS = v2.Compose(
    [RESIZE, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, True)]
)


def with_pillow(path: str) -> Tensor:
    return PILLOW_STEPS(Image.open(path).convert("RGB"))


def with_torchvision(path: str) -> Tensor:
    return V2_STEPS(decode_image(path, "RGB"))


def batch_with_ffmpeg(paths: list[str]) -> Tensor:
    steps = spdl.io.get_video_filter_desc(
        scale_width=SIDE, scale_height=SIDE, scale_algo="bilinear", scale_mode=None
    )
    pixels = spdl.io.load_image_batch(paths, width=None, height=None, filter_desc=steps)
    return normalised(spdl.io.to_torch(pixels).permute(0, 3, 1, 2))


@cache
def has_ffmpeg() -> bool:
    try:
        spdl.io.utils.get_ffmpeg_versions()
    except (ImportError, RuntimeError):
        print("SPDL's own decoder is left out: it cannot load FFmpeg's libraries")
        return False
    return True


def batch_with_torchvision(paths: list[str]) -> Tensor:
    return normalised(torch.stack([RESIZE(decode_image(path, "RGB")) for path in paths]))


def normalised(pixels: Tensor) -> Tensor:
    return pixels.contiguous().float().sub_(MEANS * 255).div_(STDS * 255)


class Files(torch.utils.data.Dataset[Tensor]):
    def __init__(self, paths: list[str], load: Callable[[str], Tensor]) -> None:
        self.paths, self.load = paths, load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.load(self.paths[index])


class Spdl:
    def __init__(self, paths: list[str], load_batch: Callable[[list[str]], Tensor]) -> None:
        self.paths, self.load_batch = paths, load_batch

    def __iter__(self) -> Iterator[Tensor]:
        builder = PipelineBuilder().add_source(self.paths).aggregate(BATCH)
        builder = builder.pipe(self.load_batch, concurrency=WORKERS, output_order="input")
        pipeline = builder.add_sink(4).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline


def loaders(paths: list[str]) -> dict[str, Iterable[Tensor]]:
    images = partial(bl.Images, paths, SIDE, crop=None, mean=MEAN, std=STD)
    stock = partial(
        torch.utils.data.DataLoader, batch_size=BATCH, num_workers=WORKERS, persistent_workers=True
    )
    return {
        "torch with Pillow": stock(Files(paths, with_pillow)),
        "torch with torchvision": stock(Files(paths, with_torchvision)),
        **({"SPDL: FFmpeg": Spdl(paths, batch_with_ffmpeg)} if has_ffmpeg() else {}),
        "SPDL: torchvision's decoder": Spdl(paths, batch_with_torchvision),
        "batchline: 0 workers": DataLoader(images(threads=WORKERS), BATCH),
        "batchline: 2 workers": DataLoader(images(threads=1), BATCH, num_workers=WORKERS),
    }


def check_agreement(contenders: dict[str, Iterable[Tensor]]) -> None:
    """Ours must be within 3/255 of Pillow's on every image. FFmpeg's colours are less exact."""
    expected = None
    for name, loader in contenders.items():
        batches = [batch[::4] * STDS * 255 for batch in loader]
        expected = torch.cat(batches) if expected is None else expected
        worst = (torch.cat(batches) - expected).abs().mean(dim=(1, 2, 3)).max()
        assert worst <= (6 if "FFmpeg" in name else 3), f"{name} is off by {worst:.1f}/255"


def decode(data: bytes) -> int:
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    factor = next((factor for factor in (8, 4, 2) if min(height, width) >= factor * SIDE), 1)
    least = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
    return len(simplejpeg.decode_jpeg(data, **least))


def count_images(loader: Iterable[Tensor]) -> int:
    return sum(map(len, loader))


def compare(work: str, files: list[Path], count: int) -> None:
    paths = [str(files[number % len(files)]) for number in range(count)]
    contenders = loaders(paths)
    check_agreement(contenders)
    encoded = [Path(path).read_bytes() for path in paths]
    with ThreadPoolExecutor(WORKERS) as pool:
        runs = {name: partial(count_images, loader) for name, loader in contenders.items()}
        runs["decoding alone"] = lambda: len(list(pool.map(decode, encoded)))
        figures = race(runs, "µs", rounds=5)
    speedups = {
        "torch with Pillow": 2,
        "torch with torchvision": 1.4,
        "SPDL": 1.4,
        "decoding alone": 0.7,
    }
    note = "" if has_ffmpeg() else ", without SPDL's FFmpeg decoder"
    record(work + note, "µs an image", figures, speedups=speedups)


def enlarge(path: Path, folder: Path) -> Path:
    image = Image.open(path)
    size = [round(side * 1500 / max(image.size)) for side in image.size]
    image.resize(size).save(folder / path.name, quality=90, subsampling="4:2:0")
    return folder / path.name


def main() -> None:
    torch.set_num_threads(1)  # each contender has its two threads already
    photos = sorted(shared("data/flower_photos").glob("*/*.jpg"))
    compare("JPEGs of 500 px (4:4:4) to 224 × 224 floats", photos, 12 * BATCH)
    with tempfile.TemporaryDirectory() as folder:
        large = [enlarge(path, Path(folder)) for path in photos[::3]]
        compare("JPEGs of 1,500 px (4:2:0) to 224 × 224 floats", large, 6 * BATCH)


if __name__ == "__main__":
    main()
