"""Training jobs resume from what a release has written."""

import pathlib

import pytest
import torch

import tensor_io
from tensor_io.integrations.lightning import load_from_checkpoint
from tensor_io.integrations.transformers import CheckpointCallback
from tests.support import stored_training as jobs
from tests.support.helpers import copy_tree
from tests.support.stored import STORED, as_json, recorded

pytestmark = pytest.mark.filterwarnings("error::tensor_io.CheckpointWarning")


def test_a_module_with_its_optimizer():
    tensor_io.load(STORED / "module/ckpt", into=(objects := jobs.module_and_optimizer()))
    assert jobs.states_of(objects) == recorded("module")
    assert objects["model"][2].weight is objects["model"][0].weight


def test_a_lightning_file():
    trainer = jobs.fit_lightning(2, resume=STORED / "lightning/last.ckpt")
    assert jobs.states_of({"model": trainer.model, "optimizer": trainer.optimizers[0]}) == recorded("lightning")
    model = load_from_checkpoint(jobs.LightningModel, STORED / "lightning/last.ckpt")
    assert as_json(model.state_dict()) == recorded("lightning")["model"]
    assert model.hparams.data == pathlib.Path("data")


def test_a_trainers_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_tree(STORED / "trainer", "run")
    trainer = jobs.make_trainer(callback := CheckpointCallback("run", max_to_keep=1), 4)
    weights = []
    trainer.model.register_forward_pre_hook(lambda model, _: weights.append(as_json(model.state_dict())))
    trainer.train(resume_from_checkpoint=callback.fetch_latest())
    assert weights[0] == recorded("trainer")["model"]
    assert [state["step"] for state in trainer.optimizer.state.values()] == [4] * len(trainer.optimizer.state)
    assert tensor_io.CheckpointManager("run").steps() == [1, 4]


def test_a_ranks_torch_generator():
    torch.manual_seed(1)
    tensor_io.load(STORED / "group", subtree="rng", into=tensor_io.RandomState(1))
    assert torch.get_rng_state().equal(tensor_io.open(STORED / "group", framework="torch")["rng/1/torch/cpu"])
