"""Images, with torchvision's transforms."""

from importlib import import_module

import pandas as pd
import torch
from PIL import Image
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


@pipeline("MNIST: ToTensor, Normalize", needs="torchvision")
def mnist(data):
    t = vision("transforms")
    transform = t.Compose([t.ToTensor(), t.Normalize((0.1307,), (0.3081,))])
    return {"dataset": built_in("MNIST", *map(torch.from_numpy, data.drawings), transform)}


@pipeline("CIFAR: crop, flip, normalise", needs="torchvision")
def cifar(data):
    t = vision("transforms")
    steps = t.RandomCrop(32, padding=4), t.RandomHorizontalFlip(), t.ToTensor()
    transform = t.Compose([*steps, t.Normalize(MEAN, STD)])
    return {"dataset": built_in("CIFAR10", *data.thumbnails, transform)}


@pipeline("ImageFolder: the training recipe", needs="torchvision")
def folder_training(data):
    t = vision("transforms")
    steps = t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor()
    transform = t.Compose([*steps, t.Normalize(MEAN, STD)])
    return {"dataset": vision("datasets").ImageFolder(data.flowers, transform)}


class Listed(Dataset):
    def __init__(self, frame, transform):
        self.frame, self.transform = frame, transform

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, idx):
        image = Image.open(self.frame.iloc[idx, 0]).convert("RGB")
        return self.transform(image), self.frame.iloc[idx, 1]


@pipeline("A CSV of image paths, with rotation and ColorJitter", needs="torchvision")
def listed_paths(data):
    t, paths = vision("transforms"), sorted(map(str, data.flowers.glob("*/*.jpg")))
    steps = t.Resize((128, 128)), t.RandomRotation(15), t.ColorJitter(0.2, 0.2), t.ToTensor()
    frame = pd.DataFrame({"path": paths, "label": [row // 30 for row in range(len(paths))]})
    return {"dataset": Listed(frame, t.Compose([*steps, t.Normalize(MEAN, STD)]))}
