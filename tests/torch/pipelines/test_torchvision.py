"""torchvision's transforms, in generated chains, against torchvision itself."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data as stock

from batchline.torch import DataLoader
from tests.helpers import check_resume
from tests.torch.pipelines.checks import (
    as_torch,
    assert_batched,
    assert_same_history,
    facts,
    history,
)
from tests.torch.vectorize.checks import dataset

torchvision = pytest.importorskip("torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (20, 3, 14, 17), np.uint8).transpose(0, 2, 3, 1)
GREY = COLOUR[..., 0].copy()
versions = st.sampled_from([v1, v2])
sizes = st.integers(6, 20) | st.tuples(st.integers(6, 20), st.integers(6, 20))
filters = st.sampled_from([v1.InterpolationMode[x] for x in ("NEAREST", "BILINEAR", "BICUBIC")])
paddings = st.integers(0, 3) | st.sampled_from([(1, 2), (0, 1, 2, 3)])
ways_to_pad = st.fixed_dictionaries(
    {},
    optional={
        "fill": st.sampled_from([0, 77]),
        "padding_mode": st.sampled_from(["constant", "reflect", "edge", "symmetric"]),
    },
)


def step(name, *args, **options):
    return st.tuples(st.just(name), st.tuples(*args), st.fixed_dictionaries(options))


MOVES = st.one_of(
    step("RandomHorizontalFlip", st.sampled_from([0.0, 0.3, 0.5, 1.0])),
    step("RandomVerticalFlip"),
    step("CenterCrop", sizes),
    step("RandomCrop", sizes, padding=st.none() | paddings, pad_if_needed=st.just(True)),
    st.tuples(st.just("RandomCrop"), st.tuples(st.just(6), paddings), ways_to_pad),
    st.tuples(st.just("Pad"), st.tuples(paddings), ways_to_pad),
)
PILLOW_MOVES = st.one_of(
    step("Resize", sizes, interpolation=filters),
    step("Resize", st.just(10), max_size=st.just(11)),
    step("RandomResizedCrop", sizes, interpolation=filters),
    step("Grayscale", st.sampled_from([1, 3])),
)


def made(version, steps):
    return [getattr(version, name)(*args, **options) for name, args, options in steps]


def over(pixels, transforms, version=v1, wrap="self.Image.fromarray(self.x[i])"):
    return dataset(
        f"return self.t({wrap}), i", x=pixels, t=version.Compose(transforms), Image=Image
    )


def assert_ours(report):
    assert_batched(report)
    assert "at a time" not in (report.program or "")


@settings(max_examples=150)
@given(versions, st.lists(MOVES | PILLOW_MOVES, max_size=4), st.booleans(), st.booleans())
def test_chains_on_images(version, steps, is_grey, normalises):
    end = (
        [version.ToTensor(), version.Normalize([0.4], [0.3])]
        if normalises
        else [version.PILToTensor()]
    )
    data = over(GREY if is_grey else COLOUR, [*made(version, steps), *end], version)
    assert_ours(as_torch(data, epochs=1))


@settings(max_examples=60)
@given(st.lists(MOVES, max_size=3), st.sampled_from([torch.float32, torch.float64, torch.float16]))
def test_chains_on_tensors(steps, dtype):
    end = v2.ToDtype(dtype, scale=True), v2.Normalize([0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    data = over(COLOUR, [v2.ToImage(), *made(v2, steps), *end, v2.RandomHorizontalFlip()], v2)
    assert_ours(as_torch(data, epochs=1))


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("value", [0, (0.1, 0.2, 0.3), "random"])
def test_erasing(version, value):
    steps = version.RandomCrop(12), version.ToTensor(), version.RandomErasing(value=value)
    assert_ours(as_torch(over(COLOUR, steps, version)))


OTHERS = {
    "jitter": lambda t: t.ColorJitter(0.3, 0.3, 0.3, 0.1),
    "rotation": lambda t: t.RandomRotation(20),
    "augment": lambda t: t.RandAugment(),
    "apply": lambda t: t.RandomApply([t.GaussianBlur(3)]),
    "choice": lambda t: t.RandomChoice([t.RandomInvert(), t.RandomVerticalFlip()]),
    "lanczos": lambda t: t.Resize(13, v1.InterpolationMode.LANCZOS),
    "cutting pad": lambda t: t.Pad(-1),
}


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("name", OTHERS)
def test_other_transforms_of_the_library_run_inside_the_program(version, name):
    steps = version.RandomCrop(12), OTHERS[name](version), version.RandomHorizontalFlip()
    assert_batched(as_torch(over(COLOUR, [*steps, version.ToTensor()], version)))


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [v1.ToTensor(), v1.RandomCrop(14, 2)],
        lambda: [v1.ToTensor(), v1.Resize(8), v1.Normalize([0.5], [0.5])],
        lambda: [v1.ToTensor(), v1.RandomErasing(), v1.Normalize([0.5], [0.5], inplace=True)],
        lambda: [v1.ToTensor(), v1.ToPILImage(), v1.ToTensor()],
        lambda: [v1.ToTensor(), v1.Lambda(lambda x: x.view(-1))],
        lambda: [v1.ToTensor(), lambda x: x * 2 - 1],
        lambda: [v1.RandomCrop(9), v1.ToTensor(), lambda x: x + torch.randn_like(x)],
        lambda: [v1.PILToTensor(), v1.RandomResizedCrop(9), v1.ConvertImageDtype(torch.float)],
        lambda: [v1.RandomCrop(15), v1.ToTensor()],
        lambda: [v1.Normalize([0.5], [0.5])],
        lambda: [v1.RandomCrop(9)],
        lambda: [v1.FiveCrop(9), lambda crops: torch.stack([*map(v1.ToTensor(), crops)])],
        lambda: [v1.RandomRotation(30, expand=True), v1.ToTensor()],
    ],
)
def test_anything_else_is_right_without_the_help_of_a_spot_check(steps):
    reason = as_torch(over(COLOUR, steps()), fails=None).reason or ""
    assert "differs" not in reason and "other random" not in reason


def augment(version=v1):
    return [version.RandomCrop(14, 2), version.RandomHorizontalFlip(), version.ToTensor()]


def test_two_views_draw_in_turn():
    body = "image = self.Image.fromarray(self.x[i])\nreturn self.t(image), self.t(image)"
    assert_ours(as_torch(dataset(body, x=COLOUR, t=v1.Compose(augment()), Image=Image)))


@pytest.mark.parametrize("pixels", [COLOUR, GREY, torch.tensor(GREY), [*COLOUR]])
def test_from_to_pil_image_on(pixels):
    assert_ours(as_torch(over(pixels, [v1.ToPILImage(), *augment()], wrap="self.x[i]")))


def test_a_users_step_in_the_middle_leaves_the_end_batched():
    seen = []

    def note(image):
        seen.append(image.size)
        return image

    steps = v1.RandomCrop(9), note, v1.ToTensor(), v1.Normalize([0.5], [0.2])
    assert "batched      Normalize" in as_torch(over(COLOUR, steps), epochs=2).program
    assert len(seen) == 2 * 2 * 20


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}])
def test_the_draws_of_workers(options):
    as_torch(over(COLOUR, augment()), num_workers=2, **options)


def test_a_collate_fn_that_goes_another_way_later():
    def collate(batch):
        images = torch.stack([image for image, _ in batch])
        return images.flip(0) if torch.rand(()) < 0.5 else images

    data = dataset(
        "return self.t(self.x[i]), 0", x=COLOUR, t=v1.Compose([v1.ToPILImage(), *augment()])
    )
    as_torch(data, collate)


def test_a_seed_gives_the_numbers_that_it_gives_sample_by_sample():
    def loader(**options):
        return DataLoader(over(COLOUR, augment()), 6, True, seed=4, **options)

    assert_same_history(history(ours := loader()), history(loader(vectorize=False)))
    assert_ours(ours.report())
    check_resume(loader)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t.transforms[0], "size", (9, 9)),
        lambda t: setattr(t.transforms[1], "p", 1.0),
        lambda t: t.transforms[3].mean.__setitem__(0, 0.9),
        lambda t: t.transforms.insert(0, v1.Grayscale(3)),
        lambda t: t.transforms[3].register_forward_hook(lambda _, given, out: out + 1),
        lambda t: setattr(t.transforms[1], "forward", lambda image: image),
    ],
)
def test_a_change_shows_in_the_next_batch(change):
    batches = []
    for kind in (DataLoader, stock.DataLoader):
        torch.manual_seed(0)
        data = over(COLOUR, [*augment(), v1.Normalize([0.5], [0.5])])
        loader = iter(kind(data, 4))
        first = [next(loader), next(loader)]
        change(data.t)
        batches.append(facts([*first, *loader]))
    assert batches[0] == batches[1]


def test_an_image_folder_with_a_broken_file(tmp_path):
    for number, pixels in enumerate(COLOUR):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        image = Image.fromarray(pixels[: 8 + number % 6]).convert(["RGB", "L", "CMYK"][number % 3])
        image.save(tmp_path / str(number % 2) / f"{number}.jpg")
    steps = v1.Compose([v1.RandomResizedCrop(9), v1.RandomHorizontalFlip(), v1.ToTensor()])
    folder = torchvision.datasets.ImageFolder(tmp_path, steps)
    assert_ours(as_torch(folder, batch_size=7))
    seeded = [DataLoader(folder, 7, True, seed=1, vectorize=x) for x in (True, False)]
    assert_same_history(*map(history, seeded))
    assert_ours(as_torch(stock.Subset(folder, range(3, 19))))
    (tmp_path / "1" / "13.jpg").write_bytes((tmp_path / "1" / "13.jpg").read_bytes()[:-40])
    as_torch(folder, batch_size=7, fails=True)


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("first", ["Resize", "RandomResizedCrop"])
def test_resizing_before_a_users_step_stays_quick(version, first):
    def shade(image):
        assert type(image) is Image.Image
        image.putpixel((0, 0), (1, 2, 3))
        return image

    steps = getattr(version, first)((30, 20)), shade, version.PILToTensor()
    report = as_torch(over(COLOUR.repeat(12, 1).repeat(12, 2), steps, version))
    assert f"a quicker {first}" in report.program


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomErasing(0.1, inplace=True)],
        [v1.RandomVerticalFlip(0.9), v1.Normalize([0.5], [0.5], inplace=True)],
    ],
)
def test_an_edit_in_place_shows_in_what_shares_the_memory(steps):
    body = "a = self.convert(self.x[i])\nreturn a, self.t(a)"
    data = dataset(body, x=COLOUR, convert=v1.ToTensor(), t=v1.Compose(steps))
    as_torch(data, batch_size=2, epochs=4)


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [v1.ToTensor(), v1.RandomCrop(14, 2), v1.Normalize([0.5], [0.5], inplace=True)],
        lambda: [v1.Grayscale(), v1.ToTensor(), lambda x: x.repeat(3, 1, 1), v1.RandomCrop(9)],
        lambda: [torchvision.models.ResNet18_Weights.DEFAULT.transforms()],
        lambda: [lambda x: v1.functional.to_tensor(v1.functional.resize(x, [9, 8]))],
    ],
)
def test_other_common_spellings(steps):
    assert_ours(as_torch(over(COLOUR, steps()), epochs=1))


def test_a_change_inside_a_setting():
    batches = []
    for kind in (DataLoader, stock.DataLoader):
        torch.manual_seed(0)
        some = v2.RandomApply(torch.nn.ModuleList([v2.RandomInvert()]))
        convert = v2.ToDtype({"others": torch.float32})
        loader = iter(kind(over(COLOUR, [some, v2.PILToTensor(), convert], v2), 2))
        first = [next(loader), next(loader)]
        some.transforms.append(v2.RandomVerticalFlip())
        first += [next(loader) for _ in range(4)]
        convert.dtype["others"] = torch.float64
        batches.append(facts([*first, *loader]))
    assert batches[0] == batches[1]


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("first", ["Resize", "RandomResizedCrop", "CenterCrop"])
def test_files_before_a_users_step(tmp_path, version, first):
    (tmp_path / "a").mkdir()
    for number, pixels in enumerate(COLOUR[:12].repeat(4, 1).repeat(4, 2)):
        image = Image.fromarray(pixels).resize((20, 30) if number % 4 == 3 else (50, 40))
        image.save(tmp_path / "a" / f"{number}.{'png' if number == 5 else 'jpg'}")
    seen = []

    def look(image):
        seen.append((type(image), image.info, image.readonly))
        return image

    steps = version.Compose([getattr(version, first)((30, 20)), look, version.PILToTensor()])
    folder = torchvision.datasets.ImageFolder(tmp_path, steps)
    report = as_torch(folder)
    assert seen[:36] == seen[36:]
    assert first == "CenterCrop" or "a quicker default_loader" in report.program
    (tmp_path / "a" / "7.jpg").write_bytes((tmp_path / "a" / "7.jpg").read_bytes()[:-40])
    as_torch(folder, fails=True)


def test_a_hook_on_a_resize_sees_a_real_image():
    seen, resize = set(), v1.Resize((30, 20))
    resize.register_forward_pre_hook(lambda _, inputs: seen.add(type(inputs[0])))
    as_torch(over(COLOUR.repeat(12, 1).repeat(12, 2), (resize, v1.PILToTensor()), v1))
    assert seen == {Image.Image}
