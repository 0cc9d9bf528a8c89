"""The loaders that stock libraries make, before and after `install()`, as under `batchline run`.

The transformers `Trainer` makes its own training loader, Accelerate prepares one, and Lightning's
is what a `LightningDataModule` returns. Each figure is CPU time without workers, and includes what the
library does to each batch, but no model. The pipelines are from the workload of that name.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from time import process_time
from typing import Any
from unittest.mock import patch

import datasets
import torch
from accelerate import Accelerator
from lightning import LightningDataModule
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, Trainer, TrainingArguments

from batchline.torch import install
from batchline.torch.installed.differences import difference
from benchmarks.harness import epoch, race, record, shared
from benchmarks.pipelines import PIPELINES, Data
from benchmarks.workloads.pipelines import MODELS, ROWS

TORCHS = DataLoader.__iter__


class Classifier(torch.nn.Linear):
    def forward(self, input_ids, token_type_ids=None, attention_mask=None, labels=None):
        """Its arguments tell `Trainer` which columns to keep."""


def by_trainer(arguments: dict[str, Any], scratch: Path) -> Any:
    settings = TrainingArguments(
        scratch, use_cpu=True, per_device_train_batch_size=32, dataloader_pin_memory=False
    )
    trainer = Trainer(Classifier(1, 1), settings, arguments["collate_fn"], arguments["dataset"])
    return trainer.get_train_dataloader()


def by_accelerate(arguments: dict[str, Any], scratch: Path) -> Any:
    return Accelerator(cpu=True).prepare(DataLoader(**arguments))


def by_lightning(arguments: dict[str, Any], scratch: Path) -> Any:
    module = LightningDataModule.from_datasets(arguments["dataset"], batch_size=32)
    return module.train_dataloader()


def in_torch(run: Callable[[], Any]) -> Any:
    with patch.object(DataLoader, "__iter__", TORCHS):
        return run()


def first_epoch(loader: Any) -> list[Any]:
    torch.manual_seed(0)
    return list(loader)


def main(scratch: Path) -> None:
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    install()
    data = Data(shared, lambda name: AutoTokenizer.from_pretrained(MODELS[name]), scratch, ROWS)
    for library, make, name in [
        ("Trainer", by_trainer, "with_padding"),
        ("Trainer", by_trainer, "tokenizer_and_collator"),
        ("Accelerate", by_accelerate, "with_padding"),
        ("Accelerate", by_accelerate, "cifar"),
        ("Lightning", by_lightning, "cifar"),
    ]:
        ours, theirs = (make(PIPELINES[name].arguments(data), scratch) for _ in range(2))
        expected = in_torch(lambda loader=theirs: first_epoch(loader))
        assert difference(first_epoch(ours), expected, "epoch") is None
        contenders = {"batchline": epoch(ours), "torch": lambda x=theirs: in_torch(epoch(x))}
        figures = race(contenders, rounds=5, clock=process_time)
        record(f"{library}, with {PIPELINES[name].title}", "µs of CPU a batch", figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
