"""Trainers that are too old, newer than any we know, or without a name that we rely on."""

import importlib
import runpy
import sys
from functools import partial
from operator import attrgetter

import accelerate
import pytest
import torch
import transformers
from torch.utils import data as stock

from batchline.torch import DataLoader
from batchline.torch.accelerate import prepare
from batchline.torch.integrations import transformers as integration
from tests.torch.ranks import epochs_of
from tests.torch.test_accelerate import leave_no_state, new_accelerator  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
seeded = partial(DataLoader, range(6), 2, True, seed=0)


@pytest.fixture
def pretend(monkeypatch):
    return lambda name, version: monkeypatch.setattr(sys.modules[name], "__version__", version)


@pytest.fixture
def import_trainer(monkeypatch):
    """Runs the module afresh, and then undoes what that does to transformers."""
    module = sys.modules["transformers.trainer"]
    monkeypatch.setattr(module, "skip_first_batches", module.skip_first_batches)
    return partial(runpy.run_path, integration.__file__)


@pytest.mark.parametrize("version", ["4.47.1", "4.56.2", "4.9.0", "3.99.0.dev0"])
def test_an_old_transformers_is_refused_on_import(pretend, import_trainer, version):
    pretend("transformers", version)
    with pytest.raises(ImportError) as caught:
        import_trainer()
    assert str(caught.value) == (
        f"transformers {version} is too old. batchline supports transformers 4.57 to 5.27: "
        "pip install 'transformers>=4.57,<5.28'"
    )


@pytest.mark.parametrize("version", ["4.57.0.dev0", "4.100.0", "10.0.0rc1"])
def test_any_later_transformers_is_accepted(pretend, import_trainer, version):
    pretend("transformers", version)
    assert issubclass(import_trainer()["Trainer"], transformers.Trainer)


@pytest.mark.parametrize("name", ["_get_dataloader", "_save_rng_state", "_remove_unused_columns"])
def test_a_transformers_without_a_hook_is_refused(monkeypatch, import_trainer, name):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(ImportError, match=f"has no Trainer.{name}, .* 4.57 to 5.27"):
        import_trainer()


def test_an_old_accelerate_is_refused_only_by_what_relies_on_it(pretend, import_trainer):
    accelerator = new_accelerator()
    pretend("accelerate", "1.2.1")
    for call in (partial(prepare, accelerator, seeded()), import_trainer):
        with pytest.raises(ImportError, match=r"accelerate 1\.2\.1 is too old.* pip install"):
            call()
    assert epochs_of(accelerator.prepare(DataLoader(range(3), 2)), 1) == [[0, 1], [2]]


def test_a_later_accelerate_is_accepted(pretend):
    pretend("accelerate", "7.0.0")
    assert epochs_of(prepare(new_accelerator(), seeded()), 2) == epochs_of(seeded(), 2)


@pytest.mark.parametrize(
    "path",
    [
        "Accelerator._prepare_device_mesh",
        "data_loader.DataLoaderAdapter._update_state_dict",
        "data_loader.DataLoaderStateMixin.begin",
    ],
)
def test_an_accelerate_without_a_name_is_refused(monkeypatch, path):
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(attrgetter(owner)(accelerate), name)
    with pytest.raises(ImportError, match=f"has no {name}, which batchline relies on"):
        prepare(new_accelerator(), seeded())


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=["lightning.fabric", "lightning_fabric"])
def fabric_package(request):
    return importlib.import_module(request.param)


def top(package):
    return package.__name__.partition(".")[0]


def fit(package, loader, seen, folder=None, step=None, at_start=None):
    """Notes three epochs' batches in `seen`. Saves at every step, or resumes from `step`."""

    class Model(package.LightningModule):
        def on_fit_start(self):
            if at_start:
                at_start(self.trainer)

        def training_step(self, batch):
            seen.append(batch.tolist())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

    keep = -1 if folder and not step else 0
    saving = package.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_top_k=keep
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(accelerator="cpu", max_epochs=3, callbacks=saving, **quiet)
    trainer.fit(Model(), loader, ckpt_path=step and folder / f"step={step}.ckpt")
    return seen


@pytest.mark.parametrize("version", [None, "3.0.0"])
def test_both_lightnings_resume_at_every_step(pretend, package, tmp_path, version):
    if version:
        pretend(top(package), version)
    expected = epochs_of(seeded(), 3)
    assert fit(package, seeded(), [], tmp_path) == expected
    for step in range(1, 7):
        assert fit(package, seeded(), [], tmp_path, step) == expected[step:], step


def test_an_old_lightning_is_refused_before_a_seeded_loaders_first_batch(pretend, package):
    pretend(top(package), "2.4.0")
    seen = []
    with pytest.raises(ImportError, match=rf"^{top(package)} 2\.4\.0 is too old.* 2\.5 to 2\.6"):
        fit(package, seeded(), seen)
    assert not seen


def test_an_old_lightning_does_not_stop_what_does_not_rely_on_it(pretend, package, tmp_path):
    def by_hand(_):
        loader = seeded()
        loader.load_state_dict(loader.state_dict())
        loader.sampler.set_epoch(2)
        assert epochs_of(loader, 1) == epochs_of(seeded(), 3)[6:]

    pretend(top(package), "2.4.0")
    expected = fit(package, stock.DataLoader(range(4), 2), [])
    assert fit(package, DataLoader(range(4), 2), [], tmp_path, at_start=by_hand) == expected
    assert fit(package, DataLoader(range(4), 2), [], tmp_path, 2) == expected[2:]


def test_a_lightning_without_a_name_is_refused_before_the_first_batch(package):
    seen = []
    with pytest.raises(ImportError, match=r"has no fit_loop\._restarting, which batchline"):
        fit(package, seeded(), seen, at_start=lambda trainer: rename_flag(trainer.fit_loop))
    assert not seen


def rename_flag(loop):
    del loop._restarting
    loop.__class__ = type("Renamed", (type(loop),), {"restarting": False})


def test_both_fabrics_go_by_the_loaders_epoch(fabric_package):
    loader = seeded()
    wrapper = fabric_package.Fabric(accelerator="cpu").setup_dataloaders(loader)
    state, first = loader.state_dict(), epochs_of(wrapper, 2)
    loader.load_state_dict(state)
    assert epochs_of(wrapper, 2) == first == epochs_of(seeded(), 2)


def test_an_old_fabric_refuses_only_a_seeded_loader(pretend, fabric_package):
    fabric = fabric_package.Fabric(accelerator="cpu")
    pretend(top(fabric_package), "2.4.0")
    assert epochs_of(fabric.setup_dataloaders(DataLoader(range(3), 2)), 1) == [[0, 1], [2]]
    with pytest.raises(ImportError, match=r"2\.4\.0 is too old.* '(pytorch_)?lightning>=2\.5,"):
        list(fabric.setup_dataloaders(seeded()))
