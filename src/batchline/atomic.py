"""Saving a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"{path} is a folder or a device. Name a file to write.")
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    draft = os.path.join(folder, f".batchline-{secrets.token_hex(8)}.tmp")
    try:
        try:  # a file without a name vanishes by itself if this process is killed
            descriptor = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):
            descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not os.path.exists(draft):  # any src_dir_fd makes Python follow the link
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        error.add_note(f"{path} was not written, and is as it was.")
        raise
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
