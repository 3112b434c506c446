"""What `Accelerator.prepare` gives, saved and restored as it is."""

import os
import sys

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import tensor_io
from filesystems import errors
from tests.support import servers
from tests.support.helpers import environment, run

pytestmark = pytest.mark.filterwarnings("error::tensor_io.CheckpointWarning")
EPOCHS = 3


class Waves(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin()


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (Waves()[index + self.epoch] for index in range(20))


def seeded():
    return torch.Generator().manual_seed(1)


def weighted():
    return WeightedRandomSampler(range(20), 20, generator=seeded())


# Each loader, and how its configuration differs from the recipe's.
LOADERS = {
    "shuffled": (lambda: DataLoader(Waves(), 2, shuffle=True), {}),
    "in order": (lambda: DataLoader(Waves(), 2), {}),
    "with a generator": (lambda: DataLoader(Waves(), 2, shuffle=True, generator=seeded()), {}),
    "dispatched": (lambda: DataLoader(Waves(), 2, shuffle=True), {"dispatch_batches": True}),
    "stream": (lambda: DataLoader(Stream(), 2), {}),
    "workers": (lambda: DataLoader(Waves(), 2, shuffle=True, num_workers=1), {}),
    "split": (lambda: DataLoader(Waves(), 2), {"dispatch_batches": True, "split_batches": True}),
    "torchdata's": (lambda: StatefulDataLoader(Waves(), 2, shuffle=True), {}),
    "torchdata's, with a generator": (lambda: StatefulDataLoader(Waves(), 2, shuffle=True, generator=seeded()), {}),
    "weighted": (lambda: DataLoader(Waves(), 2, sampler=weighted()), {}),
    "torchdata's, weighted": (lambda: StatefulDataLoader(Waves(), 2, sampler=weighted()), {}),
    "unseeded": (lambda: DataLoader(Waves(), 2, shuffle=True), {"use_seedable_sampler": False}),
    "unseeded, with a generator": (
        lambda: DataLoader(Waves(), 2, shuffle=True, generator=seeded()),
        {"use_seedable_sampler": False},
    ),
}


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 4))


def prepared(kind, seed=0, **configuration):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    make_loader, own = LOADERS[kind]
    configuration = {"use_stateful_dataloader": True, "use_seedable_sampler": True} | own | configuration
    accelerator = Accelerator(
        cpu=True, gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(**configuration)
    )
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)  # as fp16 gives it on a GPU
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW((model := make_model()).parameters(), 0.01)
    objects = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), make_loader())
    torch.manual_seed(seed + accelerator.process_index)
    return accelerator, *objects


def train(kind, directory, resume=None, *, between_epochs=False):
    """Gives each update's losses and scale. Without `resume`, it saves every update, or every epoch's last."""
    accelerator, model, optimizer, scheduler, loader = prepared(kind, seed=0 if resume is None else 7)
    if kind == "workers":
        loader.load_state_dict({})
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": accelerator.scaler}
    state |= {"loader": tensor_io.PerRank(loader), "rng": tensor_io.RandomState()}
    manager = tensor_io.CheckpointManager(directory, group=torch.distributed.group.WORLD)
    step, updates, losses = resume or 0, {}, []
    if resume is not None:
        manager.restore(resume, into=state)
        manager.save(1000, state, durable=False)  # which must be as good as what it came from
        manager.restore(1000, into=state)
    for _ in range(loader.iteration, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = (model(batch) - batch).square().mean()
                accelerator.backward(loss * (float("inf") if step == 3 else 1))  # the scaler skips that update
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            if accelerator.sync_gradients:
                step += 1
                updates[step], losses = (losses, accelerator.scaler.get_scale()), []
                if resume is None and not between_epochs:
                    manager.save(step, state, durable=False)
        if resume is None and between_epochs:
            manager.save(step, state, durable=False)
    return updates


def check_resumes(kind, directory, steps, **options):
    whole = train(kind, directory, **options)
    for step in steps:
        assert train(kind, directory, step) == {n: each for n, each in whole.items() if n > step}, (kind, step)


@pytest.fixture(autouse=True)
def no_state_is_left():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if "unseeded" not in kind])
def test_a_loop_resumes_within_an_epoch_and_at_its_last_batch(tmp_path, kind):
    check_resumes(kind, tmp_path, [2, 5, 7, 10])


@pytest.mark.parametrize("kind", LOADERS)
def test_any_order_resumes_between_epochs(tmp_path, kind):
    check_resumes(kind, tmp_path, [5, 10], between_epochs=True)


@pytest.mark.parametrize(
    ("kind", "configuration", "advice"),
    [
        ("unseeded", {}, "use_seedable_sampler=True"),
        ("workers", {}, r"load_state_dict\({}\)"),
        ("shuffled", {"use_stateful_dataloader": False}, "use_stateful_dataloader=True"),
    ],
)
def test_a_loader_that_would_give_other_batches_is_refused(tmp_path, kind, configuration, advice):
    loader = prepared(kind, **configuration)[-1]
    next(batches := iter(loader))
    with pytest.raises(errors.InvalidArgumentError, match=f"'loader' .*{advice}"):
        tensor_io.save(tmp_path / "ckpt", {"loader": loader})
    batches.close()
    assert not os.listdir(tmp_path)


def test_a_sampler_that_may_shuffle_by_itself_is_refused(tmp_path):
    class Shuffling(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(8).tolist())

        def __len__(self):
            return 8

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True))
    loader = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(8), 2, sampler=Shuffling()))
    next(batches := iter(loader))
    with pytest.raises(errors.InvalidArgumentError, match="Shuffling may not give that order again"):
        tensor_io.save(tmp_path / "ckpt", {"loader": loader})
    batches.close()


@pytest.mark.parametrize("kind", ["shuffled", "stream", "weighted"])
def test_one_epoch_is_resumed_again_and_again(tmp_path, kind):
    for turn, expected in enumerate(list(prepared(kind)[-1])[:4]):
        loader = prepared(kind)[-1]
        if turn:
            tensor_io.load(tmp_path / "ckpt", into={"loader": loader})
        assert next(iter(loader)).equal(expected)
        tensor_io.save(tmp_path / "ckpt", {"loader": loader}, durable=False)


def test_a_loaders_own_state_dict_still_loads(tmp_path):
    loader = prepared("in order")[-1]
    next(batches := iter(loader))
    tensor_io.save(tmp_path / "ckpt", {"loader": loader.state_dict()})
    rest = torch.cat(list(batches))
    with pytest.raises(errors.InvalidArgumentError, match="use_stateful_dataloader=True"):
        tensor_io.load(tmp_path / "ckpt", into={"loader": prepared("in order", use_stateful_dataloader=False)[-1]})
    tensor_io.load(tmp_path / "ckpt", into={"loader": (loader := prepared("in order")[-1])})
    assert torch.cat(list(loader)).equal(rest)


JOB = """
import os, pytest, torch
from tests.judges.integrations.test_accelerate import check_resumes, errors, train

for kind in ("shuffled", "dispatched", "stream", "workers", "torchdata's", "unseeded"):
    check_resumes(kind, kind, [2, 3, 4, 8])
check_resumes(kind := "unseeded, with a generator", kind, [3, 6], between_epochs=True)
with pytest.raises(errors.InvalidArgumentError, match="cannot draw that order again"):
    train(kind, "refused")
with pytest.raises(errors.InvalidArgumentError, match="dispatch_batches=False"):
    train("split", "refused")
torch.distributed.barrier()
os._exit(0)  # gloo's threads can abort a Python that is shutting down
"""


def test_two_processes_resume_and_export_the_plain_model(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    address = ["--master-addr", "127.0.0.1", "--master-port", servers.free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, "job.py"]
    run(*command, cwd=tmp_path, env=environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"))
    stored = tensor_io.load(tmp_path / "shuffled", framework="torch")["model"]
    tensor_io.export(tmp_path / "shuffled", tmp_path / "exported")
    weights = tensor_io.load(tmp_path / "exported/model.safetensors", framework="torch")
    assert weights.keys() == make_model().state_dict().keys()
    assert all(weight.equal(stored[f"module.{name}"]) for name, weight in weights.items())
