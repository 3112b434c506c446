"""Real models as publishers and followers, and TensorFlow as the judge of what a patch must not pass for."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensor_io
from tests.support.internals import torch_adapter


def language_model(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=500, n_positions=16)
    return transformers.GPT2LMHeadModel(config).bfloat16()


def without_the_whole_one(directory):
    """From here on, only patches can serve a follower."""
    for file in directory.glob("ckpt-0.data*"):
        file.unlink()


@pytest.mark.parametrize("is_on_a_device", [False, True])
def test_a_torch_model_with_tied_weights_follows_its_training(tmp_path, monkeypatch, is_on_a_device):
    if is_on_a_device:  # the CPU stands in
        monkeypatch.setattr(torch_adapter, "_is_plain_memory", lambda tensor: False)
    model, served = language_model(0), language_model(1)
    optimizer, follower = torch.optim.AdamW(model.parameters(), 3e-6), tensor_io.Follower(tmp_path / "w", into=served)
    addresses = [each.data_ptr() for each in served.parameters()]
    with tensor_io.Publisher(tmp_path / "w") as publisher:
        for step in range(4):
            model(tokens := torch.randint(500, (2, 16)), labels=tokens).loss.backward()
            optimizer.step()
            publisher.publish(step, model)
            publisher.wait()
            if step == 1:
                tensor_io.export(tmp_path / "w", tmp_path / "folder")
                exported = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "folder")
                torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
                without_the_whole_one(tmp_path / "w")
            assert follower.poll() == step
            torch.testing.assert_close(served.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert addresses == [each.data_ptr() for each in served.parameters()]


def test_jax_arrays_keep_their_sharding_and_nnx_modules_change_in_place(tmp_path):
    def state(seed, *axes):
        sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec(*axes))
        weights = jax.device_put(jax.random.normal(jax.random.key(seed), (64, 32), "bfloat16"), sharding)
        return {"nested": {"w": weights, "frozen": weights + 1}, "layer": nnx.Linear(32, 32, rngs=nnx.Rngs(seed))}

    model, served = state(0, "x"), state(1, None, "x")
    follower, (nested, layer) = tensor_io.Follower(tmp_path, into=served), served.values()
    sharding = nested["w"].sharding
    with tensor_io.Publisher(tmp_path) as publisher:
        for step in range(3):
            model["nested"]["w"] = model["nested"]["w"].at[step::9, 3].add(1)
            model["layer"].kernel[...] = model["layer"].kernel[...].at[step].add(1)
            publisher.publish(step, model)
            publisher.wait()
            assert follower.poll() == step and nested["w"].sharding == sharding
            assert all((nested[name] == model["nested"][name]).all() for name in nested)
            assert (layer.kernel[...] == model["layer"].kernel[...]).all()
            without_the_whole_one(tmp_path)


def test_tensorflow_reads_a_whole_version_and_refuses_a_patch(tmp_path):
    model, served = {"w": tf.Variable(tf.zeros(1000))}, {"w": tf.Variable(tf.ones(1000))}
    follower = tensor_io.Follower(tmp_path, into=served)
    with tensor_io.Publisher(tmp_path) as publisher:
        for step in range(2):
            model["w"][step].assign(5)
            publisher.publish(step, model)
            publisher.wait()
            assert follower.poll() == step and served["w"].numpy().tolist() == model["w"].numpy().tolist()
    assert tf.train.load_variable(str(tmp_path / "ckpt-0"), "w")[:2].tolist() == [5, 0]
    with pytest.raises(Exception, match="min consumer version 2026"):
        tf.train.load_variable(str(tmp_path), "w")
