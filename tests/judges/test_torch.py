import numpy as np
import pytest
import torch

import env
import tensor_io
from filesystems import errors, gfile
from tests.support.c_calls import fails, ok
from tests.support.checkpoints import FORMAT_NAMES
from tests.support.internals import adapters
from tests.support.stores import on

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool, torch.complex64]


def trainer(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    return {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 2)}


def train(parts, steps):
    for _ in range(steps):
        parts["optimizer"].zero_grad()
        parts["model"](torch.randn(16, 4)).square().mean().backward()
        parts["optimizer"].step()
        parts["schedule"].step()


def state_of(parts):
    return {name: part.state_dict() for name, part in parts.items()} | {"random": torch.get_rng_state()}


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("in_place", [False, True])
def test_training_resumes_exactly(tmp_path, name, in_place):
    train(first := trainer(0), 3)
    tensor_io.save(tmp_path / name, state_of(first))
    train(first, 3)
    second = trainer(1)
    state = tensor_io.load(tmp_path / name, **{"into": state_of(second)} if in_place else {"framework": "torch"})
    for key in ("optimizer", "schedule") if in_place else second:
        second[key].load_state_dict(state[key])
    torch.set_rng_state(state["random"])
    train(second, 3)
    torch.testing.assert_close(second["model"].state_dict(), first["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_layouts(tmp_path, dtype):
    tensor = (torch.arange(24.0) % 5).reshape(4, 6).to(dtype)
    state = {"plain": tensor, "transposed": tensor.T, "strided": tensor[:, ::2], "expanded": tensor[:1].expand(3, 6)}
    tensor_io.save(tmp_path / "c", state)
    into = {name: torch.zeros(each.shape[::-1]).to(dtype).T for name, each in state.items()}
    for options in ({"framework": "torch"}, {"framework": "torch", "mmap": True}, {"into": into}):
        loaded = tensor_io.load(tmp_path / "c", **options)
        assert all(same_bits(loaded[name], state[name]) for name in state)
    assert loaded["plain"] is into["plain"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nothing_is_copied_on_the_cpu(dtype):
    tensor, adapter = torch.ones(8).to(dtype), adapters.named("torch")
    [part] = adapter.parts(tensor)
    assert adapter.wrap(part.values, adapter.describe(tensor)[0]).data_ptr() == tensor.data_ptr()
    try:
        tensor.__dlpack__()
    except RuntimeError:
        pytest.skip("this torch cannot export the type")
    back = torch.from_dlpack(ok(env.TFE_HandleToDLPack, ok(env.TFE_HandleFromDLPack, tensor)))
    assert back.data_ptr() == tensor.data_ptr() and same_bits(back, tensor)


def test_parameters_lazy_views_and_what_is_refused(tmp_path):
    number = torch.tensor([1 + 2j])
    tensor_io.save(tmp_path / "c", {"p": torch.nn.Parameter(torch.ones(2)), "conjugate": number.conj()})
    loaded = tensor_io.load(tmp_path / "c", into={"p": torch.nn.Parameter(torch.zeros(2)), "conjugate": number.conj()})
    assert loaded["p"].tolist() == [1, 1] and loaded["p"].requires_grad and loaded["conjugate"].tolist() == [1 - 2j]
    for leaf, cause in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(1, device="meta"), "meta"),
        (torch.nn.MSELoss, "cannot be stored"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=f"'a/0' .*{cause}"):
            tensor_io.save(tmp_path / "c", {"a": [leaf]})
    fails(env.TF_INVALID_ARGUMENT, env.TFE_HandleFromDLPack, torch.ones(1, device="meta"))


def test_a_background_save_has_its_own_copy(tmp_path):
    tensor = torch.ones(1 << 20, dtype=torch.bfloat16)
    with tensor_io.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"x": tensor}, metrics={"loss": torch.tensor(0.5, requires_grad=True)}, blocking=False)
        tensor.zero_()
        assert np.all(manager.restore()[1]["x"] == 1) and manager.metrics() == {1: {"loss": 0.5}}


@on("local", "s3")
def test_torch_save_takes_a_gfile(store):
    with gfile.GFile(store.url("m.pt"), "wb") as file:
        torch.save({"x": torch.arange(5)}, file)
    with gfile.GFile(store.url("m.pt"), "rb") as file:
        assert torch.load(file)["x"].tolist() == [0, 1, 2, 3, 4]
    assert tensor_io.load(store.url("m.pt"))["x"].tolist() == [0, 1, 2, 3, 4]


def test_each_fresh_tensor_comes_in_the_kind_that_it_was_saved_from(tmp_path):
    train(parts := trainer(0), 1)
    tensor_io.save(tmp_path / "c", {"optimizer": parts["optimizer"].state_dict(), "random": np.random.get_state()})
    for random in (np.random.get_state(), None):
        restored = tensor_io.load(
            tmp_path / "c", into={"optimizer": trainer(1)["optimizer"].state_dict(), "random": random}
        )
        assert type(restored["optimizer"]["state"][0]["exp_avg"]) is torch.Tensor
        assert type(restored["random"][1]) is np.ndarray


@pytest.mark.parametrize("view", [lambda x: x, torch.conj], ids=["in place", "staged, as on a GPU"])
def test_differing_tensors_do_not_go_into_tied_weights(tmp_path, view):
    stored, tied = torch.ones(3, dtype=torch.complex64), view(torch.zeros(3, dtype=torch.complex64))
    tensor_io.save(tmp_path / "c", {"embedding": stored, "head": -stored})
    with pytest.raises(errors.InvalidArgumentError, match="'head' shares its memory with 'embedding'"):
        tensor_io.load(tmp_path / "c", into={"embedding": tied, "head": tied.detach()})
    assert not tied.any()


def test_a_key_in_torchs_store_is_inserted_once():
    keys = tensor_io.distributed.TorchStore(torch.distributed.HashStore())
    keys.insert("key", b"first")
    with pytest.raises(errors.AlreadyExistsError):
        keys.insert("key", b"first")
    assert keys.peek("key") == b"first"
