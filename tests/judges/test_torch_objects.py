"""torch's modules, optimizers and the rest, saved and loaded as they are."""

import collections
import copy
import tracemalloc

import pytest
import torch
from torch import nn

import tensor_io
from filesystems import errors
from tests.support.checkpoints import FORMAT_NAMES
from tests.support.helpers import flip_bit

pytestmark = pytest.mark.filterwarnings("error::tensor_io.CheckpointWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c"


def assert_equal(found, wanted):
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def trainer(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    return {
        "rng": tensor_io.RandomState(),
        "optimizer": optimizer,
        "model": model,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2 + seed, 5.0]),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0 + seed, growth_interval=2),
        "noise": torch.Generator().manual_seed(seed),
    }


def train(parts, steps=3):
    for _ in range(steps):
        parts["optimizer"].zero_grad()
        parts["scaler"].scale(parts["model"](torch.randn(16, 4, generator=parts["noise"])).square().mean()).backward()
        parts["scaler"].step(parts["optimizer"])
        parts["scaler"].update()
        parts["schedule"].step()


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_training_resumes_exactly(tmp_path, name, steps_before):
    train(first := trainer(0))
    tensor_io.save(tmp_path / name, first)
    train(first)
    train(second := trainer(1), steps_before)
    assert tensor_io.load(tmp_path / name, into=second) == second
    train(second)
    assert_equal(second["model"], first["model"])
    assert type(second["schedule"].milestones) is collections.Counter
    assert second["scaler"].get_scale() == first["scaler"].get_scale()


def test_a_damaged_step_leaves_no_trace(tmp_path):
    manager, first = tensor_io.CheckpointManager(tmp_path), trainer(0)
    manager.save(0, first)
    train(first)
    manager.save(3, first)
    flip_bit(tmp_path / "ckpt-3.data-00000-of-00001", -5100)
    with pytest.warns(tensor_io.CheckpointWarning, match="restored step 0"):
        manager.restore(into=(second := trainer(1)))
    train(second)
    assert_equal(second["model"], first["model"])


def test_a_module_is_filled_with_no_second_copy(path):
    tensor_io.save(path, first := nn.Linear(4096, 4096))
    second = nn.Linear(4096, 4096)
    address = second.weight.data_ptr()
    tracemalloc.start()  # which sees NumPy's memory, as the profiler does torch's
    with torch.profiler.profile(profile_memory=True) as profile:
        tensor_io.load(path, into=second)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + sum(max(event.cpu_memory_usage, 0) for event in profile.events()) < second.weight.nbytes / 4
    assert second.weight.data_ptr() == address
    assert_equal(second, first)


class Gain(nn.Module):
    _version = 2  # version 1 stored percentages

    def __init__(self, gain):
        super().__init__()
        self.register_buffer("gain", torch.tensor(gain))

    def _load_from_state_dict(self, state, prefix, local_metadata, *rest):
        if local_metadata.get("version", 1) < 2:
            state[prefix + "gain"] = state[prefix + "gain"] / 100
        super()._load_from_state_dict(state, prefix, local_metadata, *rest)


@pytest.mark.parametrize(("version", "gain"), [(1, 50.0), (2, 0.5)])
@pytest.mark.parametrize(
    ("save", "name"), [(lambda state, path: tensor_io.save(path, state), "c"), (torch.save, "c.pt")]
)
def test_a_module_upgrades_old_weights_alone(tmp_path, version, gain, save, name):
    (old := Gain(gain))._version = version
    save({"model": nn.Sequential(old).state_dict(), "milestones": collections.Counter({2: 1})}, tmp_path / name)
    tensor_io.load(tmp_path / name, subtree="model/0", into=(in_place := Gain(0.0)))
    loaded = tensor_io.load(tmp_path / name, framework="torch")
    (by_hand := nn.Sequential(Gain(0.0))).load_state_dict(loaded["model"])
    assert in_place.gain == by_hand[0].gain == 0.5 and type(loaded["milestones"]) is collections.Counter


def test_extra_state_and_lazy_layers(path):
    class Noting(nn.Sequential):
        note = torch.zeros(1)

        def get_extra_state(self):
            return {"note": self.note}

        def set_extra_state(self, state):
            self.note = state["note"]

    with pytest.raises(errors.InvalidArgumentError, match="'model/weight' is not initialised"):
        tensor_io.save(path, {"model": nn.LazyLinear(2)})
    (first := Noting(nn.LazyLinear(2)))(torch.ones(3))
    first.note = torch.arange(5.0)
    tensor_io.save(path, first)
    assert_equal(tensor_io.load(path, into=Noting(nn.LazyLinear(2))), first)
    with pytest.raises(errors.InvalidArgumentError, match="'value' in into is not initialised"):
        tensor_io.load(path, subtree="0.weight", into=nn.UninitializedParameter())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantization_aware_training(path):
    def make():
        (model := nn.Sequential(nn.Linear(3, 4))).qconfig = torch.ao.quantization.get_default_qat_qconfig()
        return torch.ao.quantization.prepare_qat(model)

    (first := make())(torch.randn(5, 3))
    tensor_io.save(path, first)
    assert_equal(tensor_io.load(path, into=make()), first)


def tied(device="cpu"):
    model = nn.Sequential(nn.Embedding(5, 3, device=device), nn.Linear(3, 5, device=device))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("left_out", ["0.weight", "1.weight", None])
def test_ties_and_an_optimizers_references_hold(path, device, left_out):
    first, second = tied(), tied(device)
    parameters = list(second.parameters())
    tensor_io.save(path, {name: value for name, value in first.state_dict().items() if name != left_out})
    tensor_io.load(path, into=second)
    assert_equal(second, first)
    assert second[1].weight is second[0].weight is parameters[0] and parameters[0].requires_grad


def test_what_stays_on_the_meta_device_is_named(path):
    tensor_io.save(path, nn.Linear(2, 2))
    (model := nn.Linear(2, 2, device="meta")).register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(tensor_io.CheckpointWarning, match="'table' of the Linear are still on the meta device"):
        tensor_io.load(path, into=model)
    with pytest.raises(errors.InvalidArgumentError, match="'weight' is on the meta device"):
        tensor_io.save(path, nn.Linear(2, 2, device="meta"))


def test_fine_tuning_with_a_new_head(path):
    train(first := trainer(0))
    tensor_io.save(path, first)
    model = trainer(1)["model"].bfloat16()
    head = copy.deepcopy(model.add_module("3", nn.Linear(8, 5)) or model[3])
    with pytest.raises(errors.InvalidArgumentError, match="give subtree='model', cast=True, strict=False"):
        tensor_io.load(path, into=model)
    with pytest.warns(tensor_io.CheckpointWarning, match="'3.weight' is stored as"):
        tensor_io.load(path, into=model, subtree="model", cast=True, strict=False)
    assert_equal(model[:3], first["model"][:3].bfloat16())
    assert_equal(model[3], head)


def test_a_device(path):
    """The meta device stands in for a GPU."""
    tensor_io.save(path, {"model": nn.Linear(2, 2), "rng": tensor_io.RandomState(), "scale": torch.ones(1)})
    weight = tensor_io.load(path, framework="torch", device="meta", cast=torch.bfloat16)["model"]["weight"]
    assert weight.is_meta and weight.dtype == torch.bfloat16
    into = {"model": nn.Linear(2, 2), "rng": tensor_io.RandomState(), "scale": None}
    assert tensor_io.load(path, into=into, device="meta")["scale"].is_meta and into["model"].weight.is_meta
    before = copy.deepcopy(model := nn.Linear(2, 2))
    with pytest.raises(errors.InvalidArgumentError, match="torch cannot use device='cuda:99'"):
        tensor_io.load(path, subtree="model", into=model, device="cuda:99")
    assert_equal(model, before)


def test_subclasses_dtypes_and_devices(path):
    class Plain(torch.Tensor):
        pass

    class Boxed(torch.Tensor):
        def __new__(cls, inner):
            boxed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            boxed.inner = inner
            return boxed

        @classmethod
        def __torch_dispatch__(cls, *arguments, **options):
            raise NotImplementedError

    settings = {"dtype": torch.bfloat16, "device": torch.device("cuda", 1)}
    tensor_io.save(path, {"x": torch.ones(2).as_subclass(Plain), **settings})
    loaded = tensor_io.load(path)
    assert loaded.pop("x").tolist() == [1, 1] and loaded == settings
    with pytest.raises(errors.InvalidArgumentError, match="'x' in into is a Boxed"):
        tensor_io.load(path, into={"x": Boxed(torch.ones(2))})
    with pytest.raises(errors.InvalidArgumentError, match="'x' is a Boxed.*register_type"):
        tensor_io.save(path, {"x": Boxed(torch.ones(2))})
    tensor_io.register_type(Boxed, "tests.Boxed", lambda boxed: boxed.inner, Boxed)
    tensor_io.save(path, {"x": Boxed(torch.ones(2))})
    assert tensor_io.load(path, framework="torch")["x"].inner.tolist() == [1, 1]
