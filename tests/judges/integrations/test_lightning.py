import dataclasses
import pathlib
import threading

import lightning
import numpy as np
import omegaconf
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tensor_io
from filesystems import errors
from tensor_io.integrations.lightning import CheckpointIO, load_from_checkpoint
from tests.support.helpers import flip_bit, names, python
from tests.support.internals import saving
from tests.support.stores import on

pytestmark = pytest.mark.filterwarnings("error::tensor_io.CheckpointWarning")


@dataclasses.dataclass
class Settings:
    rate: float


class Model(lightning.LightningModule):
    def __init__(self, width=2, config=None, make_optimizer=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layer = torch.nn.Linear(3, width)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(directory, model, plugin, epochs, resume=None):
    saver = ModelCheckpoint(directory, "{epoch}", monitor="loss", save_top_k=2, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, plugins=plugin and [plugin], callbacks=[saver], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 3)), ckpt_path=resume)
    return model


@pytest.mark.parametrize("blocking", [True, False])
def test_it_takes_over_a_run_of_lightnings_own(tmp_path, blocking):
    torch.manual_seed(0)
    whole = fit(tmp_path / "whole", Model(), None, 4)
    torch.manual_seed(0)
    fit(tmp_path / "run", Model(), None, 2)
    fit(tmp_path / "run", Model(), CheckpointIO(blocking=blocking), 4, tmp_path / "run/last.ckpt")
    assert names(tmp_path / "run") == names(tmp_path / "whole") == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert load_from_checkpoint(Model, tmp_path / "run/last.ckpt").layer.weight.equal(whole.layer.weight)
    flip_bit(tmp_path / "run/last.ckpt", -1)
    with pytest.raises(errors.DataLossError):
        load_from_checkpoint(Model, tmp_path / "run/last.ckpt")


@pytest.mark.parametrize("maker", [abs, torch.nn.ReLU(), Settings(1)])
def test_hyperparameters(tmp_path, maker):
    own = {"first": "${sizes.0}", "data": pathlib.Path("d")}
    config = omegaconf.OmegaConf.create({"sizes": [1, 2], "own": own}).own
    with pytest.warns(tensor_io.CheckpointWarning, match="left out the hyperparameters 'make_optimizer'"):
        fit(tmp_path, Model(5, config, maker), CheckpointIO(), 1)
    with pytest.raises(errors.InvalidArgumentError, match="'make_optimizer' could not be stored"):
        load_from_checkpoint(Model, tmp_path / "last.ckpt")
    loaded = load_from_checkpoint(Model, tmp_path / "last.ckpt", make_optimizer=maker).hparams
    assert (loaded.width, loaded.config.first, loaded.config.data) == (5, 1, own["data"])


class Configured(Model):
    def __init__(self, config):
        super(Model, self).__init__()
        self.save_hyperparameters(config)
        self.layer = torch.nn.Linear(3, config.width)


def test_a_configuration_as_the_hyperparameters(tmp_path):
    written = {"width": 5, "logs": {"unused": "${oc.env:NOT_SET_ANYWHERE}"}, "text": r"\${width}"}
    fit(tmp_path, Configured(omegaconf.OmegaConf.create(written)), CheckpointIO(), 1)
    assert load_from_checkpoint(Configured, tmp_path / "last.ckpt").layer.out_features == 5
    stored = CheckpointIO().load_checkpoint(tmp_path / "last.ckpt")["hyper_parameters"]
    assert omegaconf.OmegaConf.to_container(stored) == written


@on("s3")
def test_pytorch_lightning_sees_each_file_on_an_object_store(store):
    code = """
        import sys, torch
        from tensor_io.integrations.lightning import CheckpointIO
        import pytorch_lightning as pl

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def training_step(self, batch):
                self.log("loss", float(self.current_epoch))
                return self.weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        saver = pl.callbacks.ModelCheckpoint(sys.argv[1], "best", monitor="loss", save_top_k=2)
        pl.Trainer(max_epochs=3, plugins=[CheckpointIO()], callbacks=[saver], logger=False).fit(Model(), [0])
    """
    store.fill({"notes": b"so that there is a listing to cache"})
    python(code, store.root, env=store.environment, cwd=store.disk)
    assert [tensor_io.load(store.url(name))["epoch"] for name in ("best.ckpt", "best-v1.ckpt")] == [0, 1]


def test_a_link_to_the_last_never_leads_nowhere(tmp_path, monkeypatch):
    (tmp_path / "last.ckpt").symlink_to("old.ckpt")
    monkeypatch.setattr(saving, "write", lambda *_: threads.append(threading.current_thread()))
    threads = []
    CheckpointIO(blocking=False).save_checkpoint({"step": 1}, tmp_path / "new.ckpt")
    assert threads == [threading.current_thread()]


def test_a_file_names_nothing_to_import(tmp_path):
    checkpoint = {"state_dict": Model().state_dict(), "pytorch-lightning_version": lightning.__version__}
    CheckpointIO().save_checkpoint(checkpoint | {"hyper_parameters": {"_instantiator": "this.s"}}, tmp_path / "a.ckpt")
    assert type(load_from_checkpoint(Model, tmp_path / "a.ckpt")) is Model


def test_arrays_come_back_as_what_they_were(tmp_path):
    plugin = CheckpointIO(blocking=False)
    for checkpoint in ({"weight": torch.ones(1)}, {"weight": torch.ones(1), "numpy": [np.ones(1)]}):
        plugin.save_checkpoint(checkpoint, tmp_path / "a.ckpt")
        assert repr(plugin.load_checkpoint(tmp_path / "a.ckpt")) == repr(checkpoint)


@pytest.mark.parametrize("fails", [False, True])
def test_the_old_checkpoint_stays_until_the_new_one_is_committed(tmp_path, monkeypatch, fails):
    plugin, may_write, write = CheckpointIO(blocking=False), threading.Event(), saving.write
    CheckpointIO().save_checkpoint({"step": 1}, tmp_path / "old.ckpt")
    new = tmp_path / ("old.ckpt/new.ckpt" if fails else "new.ckpt")
    monkeypatch.setattr(saving, "write", lambda *arguments: may_write.wait() and write(*arguments))
    plugin.save_checkpoint({"weight": (weight := torch.ones(1))}, new)
    plugin.remove_checkpoint(tmp_path / "old.ckpt")
    weight.zero_()
    assert "old.ckpt" in names(tmp_path)
    may_write.set()
    if fails:
        with pytest.raises(errors.FailedPreconditionError, match="directory"):
            plugin.teardown()
    else:
        assert plugin.load_checkpoint(new)["weight"] == 1
    assert ("old.ckpt" in names(tmp_path)) == fails
