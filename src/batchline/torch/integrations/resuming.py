"""Resuming under the transformers Trainer, which knows only how many updates it has made."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchline.atomic import replacing
from batchline.engine.loader import progress_of, spec_of
from batchline.errors import warn
from batchline.order import Position
from batchline.torch.loader import DataLoader

_POSITION_FILE = "batchline_position.json"


def save_position(loader: DataLoader[Any], folder: str, rows_per_update: int, sized: bool) -> None:
    """Add to a checkpoint what the Trainer cannot work out from its step."""
    saved: dict[str, Any] = {"rows_per_update": rows_per_update, "loader": loader.state_dict()}
    if not sized:  # the Trainer will assume one endless epoch
        epoch, cursor, _ = progress_of(loader).position
        saved |= {"epoch": epoch, "batches": cursor // spec_of(loader).batching.stride}
    with replacing(Path(folder, _POSITION_FILE)) as file:
        file.write(json.dumps(saved).encode())


def saved_position(folder: str | None) -> dict[str, Any]:
    """What `save_position` wrote. A stock Trainer's checkpoint has nothing."""
    if folder is None or not (path := Path(folder, _POSITION_FILE)).exists():
        return {}
    return dict(json.loads(path.read_text()))


@dataclass
class Resume:
    """Where a seeded loader is to go on.

    The Trainer names the epoch and the batches to skip in an order that depends on its release, so
    the loader seeks only when it is iterated.

    Attributes:
        first_epoch: The epoch that the Trainer calls 0.
        batches: How many batches to skip, if the checkpoint knows better than the Trainer.
        state: The saved loader's, which can check the order and restore a sampler's memory.
        asked: How many batches the Trainer has asked to skip in the next epoch.
    """

    first_epoch: int = 0
    batches: int | None = None
    state: Mapping[str, Any] = field(default_factory=dict)
    asked: int = 0

    def seek(self, loader: DataLoader[Any]) -> None:
        if not (self.asked or "passes" in self.state):
            return
        batches = self.batches if self.asked and self.batches is not None else self.asked
        progress = progress_of(loader)
        at = Position(progress.upcoming.epoch, batches * spec_of(loader).batching.stride)
        if self.asked:
            progress.load(at)
        self.asked = 0
        if (self.state.get("epoch"), self.state.get("cursor")) == (at.epoch, at.cursor):
            state, self.state = self.state, {}
            try:
                loader.load_state_dict(state)
            except ValueError as error:
                warn(
                    "The Trainer goes on from the checkpoint's step, but not with the saved run's "
                    f"batches. The loader says: {error}"
                )
