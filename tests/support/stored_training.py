"""The training jobs in `data/released/59220d1`. To store a release's data, run this module with it on the path."""

import contextlib
import hashlib
import json
import pathlib
import sys
import tempfile

import lightning
import torch
import transformers

import tensor_io
from tensor_io.integrations.lightning import CheckpointIO
from tensor_io.integrations.transformers import CheckpointCallback

from . import stored


def module_and_optimizer():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    groups = [{"params": model[0].parameters()}, {"params": [*model[1].parameters(), model[2].bias], "lr": 0.1}]
    optimizer = torch.optim.AdamW(groups)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])}


def states_of(objects):
    return stored.as_json({name: each.state_dict() for name, each in objects.items()})


class LightningModel(lightning.LightningModule):
    def __init__(self, width, data):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layer = torch.nn.Linear(3, width)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit_lightning(epochs, resume=None):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(max_epochs=epochs, plugins=[CheckpointIO()], accelerator="cpu", **quiet)
    model = LightningModel(2, pathlib.Path("data"))
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 3)), ckpt_path=resume)
    return trainer


def make_trainer(callback, steps):
    """Its first step is its best. It writes below the working directory, so that its files name no other path."""
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.arange(256).reshape(64, 4) % 7]
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments("output", max_steps=steps, save_steps=1, **best, **quiet)
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[callback])


def write(directory):
    def record(name, expected):
        (directory / name / "expected.json").write_text(json.dumps(expected) + "\n")

    transformers.set_seed(0)
    objects = module_and_optimizer()
    for _ in range(2):
        objects["model"](torch.randn(4, 3)).square().mean().backward()
        objects["optimizer"].step()
        objects["scheduler"].step()
    tensor_io.save(directory / "module/ckpt", objects)
    record("module", states_of(objects))

    trainer = fit_lightning(2)
    trainer.save_checkpoint(directory / "lightning/last.ckpt", weights_only=False)
    record("lightning", states_of({"model": trainer.model, "optimizer": trainer.optimizers[0]}))

    trainer = make_trainer(CheckpointCallback(directory / "trainer", max_to_keep=1), 3)
    trainer.train()
    folders = {step: sorted(pathlib.Path(f"output/checkpoint-{step}").iterdir()) for step in (1, 3)}
    digests = {
        step: {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
        for step, files in folders.items()
    }
    record("trainer", {"files": digests, "model": stored.as_json(trainer.model.state_dict())})


if __name__ == "__main__":
    target = pathlib.Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        stored.write(target)
        write(target)
