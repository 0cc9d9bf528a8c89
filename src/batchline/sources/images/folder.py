"""Listing a folder that has one subfolder of images for each class."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from batchline.errors import warn
from batchline.sources.base import Source
from batchline.sources.table import Table

_SUFFIXES = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|jfif|jp2|jpe?g|png|p[bgnp]m|tga|tiff?|webp)$", re.IGNORECASE
)
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftypavif",
    re.DOTALL,
)


class LabelledImages(Table):
    """A table with the columns "image" and "label".

    Attributes:
        classes: The name of each label. Like `paths`, it stays with the views that `select` and
            `split` give, and with the tables that `with_columns` and `drop` give.
    """

    _work = Table._work
    _paths: Source | None = None  # of the stored rows; None while the images are the folder's

    def __init__(self, images: Any, labels: Any, classes: list[str]) -> None:
        super().__init__({"image": images, "label": labels})
        self.classes = classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The label of each name."""
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def paths(self) -> list[str]:
        """The file of each row."""
        return list(self._path_column().take(np.arange(len(self))))

    def with_columns(self, columns: Mapping[Any, Any]) -> "LabelledImages":
        return self._with(super().with_columns(columns))

    def drop(self, *names: Any) -> "LabelledImages":
        return self._with(super().drop(*names))

    def _with(self, table: Table) -> "LabelledImages":
        """Other columns for the same rows."""
        other = copy.copy(self)
        vars(other).update(vars(table), _paths=self._path_column())
        return other

    def _path_column(self) -> Source:
        paths = self._paths
        if paths is None:
            paths = self._columns["image"].items  # type: ignore[attr-defined]
        return paths if self._rows is None else paths.select(self._rows)


def list_folder(root: str, classes: Sequence[str] | None) -> tuple[list[str], list[int], list[str]]:
    """Paths, their labels and the classes' names, in the order of torchvision's `ImageFolder`."""
    if isinstance(classes, Set | Mapping):  # the labels would not be the intended ones
        raise TypeError(
            f"classes must be a list of names in label order, not a {type(classes).__name__}"
        )
    with os.scandir(root) as entries:
        found = sorted(entry.name for entry in entries if entry.is_dir() and _visible(entry.name))
    names = found if classes is None else list(classes)
    if len(set(names)) < len(names):
        raise ValueError("classes names a class twice")
    if unknown := sorted(set(found) - set(names)):
        raise ValueError(f"{root} has folders that classes does not name: {unknown}")
    files = {name: list(_images_under(os.path.join(root, name))) for name in found}
    if not any(files.values()):
        raise FileNotFoundError(
            f"found no images in subfolders of {root}. from_folder needs a subfolder for each "
            "class; for images without classes, pass their paths to Images."
        )
    if empty := [name for name in found if not files[name]]:
        warn(f"These folders of {root} hold no images, but each takes up a label: {empty}")
    paths = [path for name in names for path in files.get(name, ())]
    labels = [label for label, name in enumerate(names) for _ in files.get(name, ())]
    return paths, labels, names


def _images_under(top: str) -> Iterator[str]:
    for folder, names in sorted(_walk(top, frozenset())):
        paths = (os.path.join(folder, name) for name in sorted(names))
        yield from filter(_is_image, paths)


def _walk(folder: str, ancestors: frozenset[str]) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files' names. Links are followed, unless they lead in a circle."""
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if _visible(entry.name)]
    yield folder, [entry.name for entry in entries if not entry.is_dir()]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, ancestors | {real})


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _is_image(path: str) -> bool:
    """A file that is named like an image counts unread, so that a damaged one is reported later."""
    if _SUFFIXES.search(path):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _SIGNATURES.match(file.read(16)) is not None
