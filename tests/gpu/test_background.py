"""Background saves from a device, while its streams are busy."""

import contextlib

import pytest
import torch

import tensor_io
from tests.support.devices import assert_equal, mixed_state
from tests.support.internals import torch_staging

pytestmark = pytest.mark.filterwarnings("error::tensor_io.CheckpointWarning")  # such as that nothing was pinned


def on_a_side_stream(device):
    """A side stream waits for no other, and no other for it."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def delay(device):
    """Holds the current stream up for about a tenth of a second, so that a copy on any other would come too early."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("options", [{}, {"format": "safetensors"}, {"dedupe": True}], ids=str)
def test_each_step_has_its_own_values(tmp_path, device, options):
    with tensor_io.CheckpointManager(tmp_path, **options) as manager:
        for step in range(3):
            manager.save(step, state := mixed_state(device, step), blocking=False)
            for tensor in state.values():
                tensor.zero_()
    for step in range(3):
        assert_equal(manager.restore(step, framework="torch")[1], mixed_state(device, step), "cpu")


@pytest.mark.parametrize("blocking", [False, True])
def test_a_save_has_the_updates_before_it_and_none_after(tmp_path, device, blocking):
    state = {"plain": torch.zeros(8 << 20, device=device), "turned": torch.zeros(3000, 1001, device=device).T}
    state |= {"half": torch.zeros(9, dtype=torch.bfloat16, device=device), "host": torch.zeros(1 << 20)}
    with on_a_side_stream(device), tensor_io.CheckpointManager(tmp_path) as manager:
        for step in range(1, 5):
            synchronize(device)
            delay(device)
            for tensor in state.values():
                tensor.fill_(step)
            manager.save(step, state, blocking=blocking)
            with on_a_side_stream(device):  # which would overtake a copy that is still queued
                for tensor in state.values():
                    tensor.fill_(-1)
    for step in range(1, 5):
        assert all((array == step).all() for array in manager.restore(step)[1].values())


def test_a_load_comes_after_the_updates_before_it(tmp_path, device):
    tensor_io.save(tmp_path / "c", state := {"w": torch.randn(8 << 20)})
    into = {"w": torch.zeros(8 << 20, device=device)}
    synchronize(device)
    with on_a_side_stream(device):
        delay(device)
        into["w"].fill_(-1)
        tensor_io.load(tmp_path / "c", into=into)
        seen = {"w": into["w"].clone()}
    synchronize(device)
    assert_equal(seen, state, device)


def test_the_buffer_is_pinned_once_and_until_close(tmp_path, cuda, monkeypatch):
    def noting(device, address, size):
        pinned.append((address, size))
        return register(device, address, size)

    pinned, register = [], torch_staging._register
    monkeypatch.setattr(torch_staging, "_register", noting)
    state = {"w": torch.randn(33 << 18, device=cuda)}  # just above a power of two
    unpinned, unregister = [], torch_staging._unregister
    monkeypatch.setattr(torch_staging, "_unregister", lambda *given: unpinned.append(given[1]) or unregister(*given))
    with tensor_io.CheckpointManager(tmp_path) as manager:
        for step in range(3):
            manager.save(step, state, blocking=False)
        manager.wait()
        [(address, size)] = pinned
        assert torch.from_numpy(manager._saver.staging._spare["device"]).is_pinned() and size < 1.05 * state["w"].nbytes
    assert unpinned == [address]


def test_a_refusal_to_pin_harms_neither_the_save_nor_the_next_kernel(tmp_path, cuda, monkeypatch):
    register = torch_staging._register
    monkeypatch.setattr(torch_staging, "_register", lambda device, address, size: register(device, 0, 0))
    with tensor_io.CheckpointManager(tmp_path) as manager:
        with pytest.warns(tensor_io.CheckpointWarning, match="could not pin"):
            manager.save(1, state := mixed_state(cuda), blocking=False)
        assert (torch.ones(3, device=cuda) + 1).sum().item() == 6
        assert_equal(manager.restore(framework="torch")[1], state, "cpu")


def test_a_loaders_workers_may_be_forked_between_saves(tmp_path, device):
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
    state = {"w": torch.zeros(1 << 20, device=device)}
    with tensor_io.CheckpointManager(tmp_path) as manager:
        for epoch in range(2):
            for batch in loader:
                state["w"].fill_(step := 3 * epoch + int(batch))
                manager.save(step, state, blocking=False)
    assert all((manager.restore(step)[1]["w"] == step).all() for step in range(6))
