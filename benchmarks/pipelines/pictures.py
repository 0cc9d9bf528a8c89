"""Images, with torchvision's transforms."""

import random
from importlib import import_module

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter
from torch.utils.data import Dataset

from benchmarks.pipelines.catalogue import pipeline

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def vision(name):
    return import_module(f"torchvision.{name}")


def built_in(name, data, targets, transform):
    """One of torchvision's datasets, holding other pictures than those that it would download."""
    kind = getattr(vision("datasets"), name)
    dataset = kind.__new__(kind)
    vars(dataset).update(data=data, targets=targets, transform=transform, target_transform=None)
    return dataset


@pipeline("MNIST: ToTensor, Normalize", 30, "torchvision")
def mnist(data):
    t = vision("transforms")
    transform = t.Compose([t.ToTensor(), t.Normalize((0.1307,), (0.3081,))])
    return {"dataset": built_in("MNIST", *map(torch.from_numpy, data.drawings), transform)}


@pipeline("CIFAR: crop, flip, normalise", 20, "torchvision")
def cifar(data):
    t = vision("transforms")
    steps = t.RandomCrop(32, padding=4), t.RandomHorizontalFlip(), t.ToTensor()
    transform = t.Compose([*steps, t.Normalize(MEAN, STD)])
    return {"dataset": built_in("CIFAR10", *data.thumbnails, transform)}


@pipeline("CIFAR: crop, flip, normalise, with v2", 20, "torchvision")
def cifar_v2(data):
    t = vision("transforms.v2")
    steps = t.ToImage(), t.RandomCrop(32, padding=4), t.RandomHorizontalFlip()
    transform = t.Compose([*steps, t.ToDtype(torch.float32, scale=True), t.Normalize(MEAN, STD)])
    return {"dataset": built_in("CIFAR10", *data.thumbnails, transform)}


class Arrays(Dataset):
    def __init__(self, images, labels, transform=None):
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, idx):
        image = self.images[idx]
        if self.transform:
            image = self.transform(image)
        return image, self.labels[idx]


@pipeline("A class over an array of images, from ToPILImage on", 20, "torchvision")
def own_arrays(data):
    t = vision("transforms")
    steps = t.ToPILImage(), t.RandomCrop(32, padding=4), t.RandomHorizontalFlip(), t.ToTensor()
    return {"dataset": Arrays(*data.thumbnails, t.Compose([*steps, t.Normalize(MEAN, STD)]))}


def training():
    t = vision("transforms")
    steps = t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor()
    return t.Compose([*steps, t.Normalize(MEAN, STD)])


def evaluation():
    t = vision("transforms")
    return t.Compose([t.Resize(256), t.CenterCrop(224), t.ToTensor(), t.Normalize(MEAN, STD)])


def subsampled(data):
    """The flowers as most cameras and programs save them."""
    root = data.scratch / "subsampled"
    for path in () if root.exists() else data.flowers.glob("*/*.jpg"):
        (root / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(root / path.parent.name / path.name, quality=90, subsampling="4:2:0")
    return root


@pipeline("ImageFolder: the training recipe", 2.4, "torchvision")
def folder_training(data):
    return {"dataset": vision("datasets").ImageFolder(data.flowers, training())}


@pipeline("ImageFolder: the evaluation recipe", 2.4, "torchvision")
def folder_evaluation(data):
    return {"dataset": vision("datasets").ImageFolder(data.flowers, evaluation())}


@pipeline("ImageFolder: the training recipe, 4:2:0", 2.4, "torchvision")
def subsampled_training(data):
    return {"dataset": vision("datasets").ImageFolder(subsampled(data), training())}


@pipeline("ImageFolder: the evaluation recipe, 4:2:0", 2.4, "torchvision")
def subsampled_evaluation(data):
    return {"dataset": vision("datasets").ImageFolder(subsampled(data), evaluation())}


@pipeline("ImageFolder: small PNGs", 1.3, "torchvision")
def small_pngs(data):
    t, (images, labels) = vision("transforms"), data.drawings
    for number, image in enumerate(images[:640]):
        (folder := data.scratch / "pngs" / str(labels[number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    transform = t.Compose([t.Grayscale(), t.ToTensor(), t.Normalize([0.5], [0.5])])
    return {"dataset": vision("datasets").ImageFolder(data.scratch / "pngs", transform)}


def add_noise(image):
    pixels = np.asarray(image).astype(np.int16) + np.random.randint(-20, 20)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pipeline("ImageFolder: a step of the user's own in the middle", 1.3, "torchvision")
def own_step(data):
    transform = evaluation()
    transform.transforms.insert(2, add_noise)
    return {"dataset": vision("datasets").ImageFolder(data.flowers, transform)}


class Segments(Dataset):
    def __init__(self, photos, masks, transform):
        self.photos, self.masks, self.transform = photos, masks, transform

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, idx):
        image = Image.open(self.photos[idx]).convert("RGB").resize((256, 256), Image.BILINEAR)
        mask = Image.open(self.masks[idx]).resize((256, 256), Image.NEAREST)
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
            mask = mask.transpose(Image.FLIP_LEFT_RIGHT)
        return self.transform(image), torch.from_numpy(np.array(mask)).long()


@pipeline("Image and mask, flipped together", 1.3, "torchvision")
def image_and_mask(data):
    t, photos = vision("transforms"), sorted(data.flowers.glob("*/*.jpg"))
    masks = [data.scratch / f"{photo.stem}.png" for photo in photos]
    for photo, mask in zip(photos, masks, strict=True):
        if not mask.exists():
            coarse = Image.open(photo).convert("L").filter(ImageFilter.BoxBlur(9))
            coarse.point(lambda level: level // 64).save(mask)
    return {"dataset": Segments(photos, masks, t.Compose([t.ToTensor(), t.Normalize(MEAN, STD)]))}


class Listed(Dataset):
    def __init__(self, frame, transform):
        self.frame, self.transform = frame, transform

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, idx):
        image = Image.open(self.frame.iloc[idx, 0]).convert("RGB")
        return self.transform(image), self.frame.iloc[idx, 1]


@pipeline("A CSV of image paths, with rotation and ColorJitter", 1.3, "torchvision")
def listed_paths(data):
    t, paths = vision("transforms"), sorted(map(str, data.flowers.glob("*/*.jpg")))
    steps = t.Resize((128, 128)), t.RandomRotation(15), t.ColorJitter(0.2, 0.2), t.ToTensor()
    frame = pd.DataFrame({"path": paths, "label": [row // 30 for row in range(len(paths))]})
    return {"dataset": Listed(frame, t.Compose([*steps, t.Normalize(MEAN, STD)]))}
