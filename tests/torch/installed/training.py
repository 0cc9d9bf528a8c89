"""A program that knows nothing of batchline: it trains with one library, and prints its weights."""

import hashlib
import os
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.x, self.y = rng.normal(size=(50, 3)).astype(np.float32), rng.integers(0, 2, 50)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return {"x": torch.from_numpy(self.x[i]) * 2, "labels": torch.tensor(self.y[i])}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 2))

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.layers(x), labels)}


def with_accelerate(net, folder):
    from accelerate import Accelerator

    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(net.parameters(), 0.1)
    net, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(Rows(), 4, True))
    for batch in [*accelerator.skip_first_batches(loader, 3), *loader, *loader]:
        accelerator.backward(net(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def with_transformers(net, folder):
    import datasets
    from transformers import Trainer, TrainingArguments

    rows = datasets.Dataset.from_dict({"x": Rows().x.tolist(), "labels": Rows().y.tolist()})
    settings = TrainingArguments(
        folder, use_cpu=True, report_to=[], save_steps=10, learning_rate=0.1, disable_tqdm=True
    )
    Trainer(net, settings, train_dataset=rows).train()
    if torch.__version__ >= "2.6":  # before which transformers refuses to resume
        Trainer(net, settings, train_dataset=rows).train(f"{folder}/checkpoint-10")


def with_lightning(net, folder):
    import lightning

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(Rows(), 4, shuffle=True)

        def val_dataloader(self):
            return DataLoader(Rows(), 8, num_workers=1, persistent_workers=True)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return self.net(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for epochs, saved in (1, None), (3, f"{folder}/saved.ckpt"):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=int(os.environ.get("WORLD_SIZE", 1)),
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Module(), Data(), ckpt_path=saved)
        trainer.save_checkpoint(f"{folder}/saved.ckpt")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        globals()[f"with_{name}"](net := Net(), f"{sys.argv[1]}/{name}")
        weights = torch.nn.utils.parameters_to_vector(net.parameters()).detach().numpy()
        print(f"weights {name} {hashlib.sha256(weights).hexdigest()}", flush=True)
