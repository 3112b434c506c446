"""On four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import env
import tensor_io
from tensor_io.distributed import Group, MemoryStore
from tests.support.c_calls import ok
from tests.support.checkpoints import FORMAT_NAMES
from tests.support.internals import adapters, dtypes
from tests.support.stores import on

MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
OPTIMIZER = optax.chain(optax.clip(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 10)))


def fresh(seed):
    params = {"w": jax.random.normal(jax.random.key(seed), (4, 2)), "b": jnp.zeros(2)}
    return {"params": params, "optimizer": OPTIMIZER.init(params), "key": jax.random.key(seed)}


def step(state):
    key, use = jax.random.split(state["key"])
    gradients = jax.grad(lambda p: jnp.sum((jax.random.normal(use, (3, 4)) @ p["w"] + p["b"]) ** 2))(state["params"])
    updates, optimizer = OPTIMIZER.update(gradients, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer, "key": key}


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_an_optax_run_resumes_exactly(tmp_path, name):
    tensor_io.save(tmp_path / name, state := step(step(fresh(0))))
    for template in (fresh(1), jax.eval_shape(lambda: fresh(1))):
        restored = tensor_io.load(tmp_path / name, into=template)
        assert jax.tree.structure(restored) == jax.tree.structure(state)
        assert jax.tree.all(jax.tree.map(jnp.array_equal, step(restored), step(state)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int8", "bool"])
def test_nothing_is_copied_on_the_cpu(tmp_path, dtype):
    array, adapter = jnp.arange(4096).astype(dtype), adapters.named("jax")
    assert adapter.parts(array)[0].values.ctypes.data == array.unsafe_buffer_pointer()
    memory = adapter.empty((4096,), dtypes.named(dtype))
    assert adapter.wrap(memory, dtypes.named(dtype)).unsafe_buffer_pointer() == memory.ctypes.data
    tensor_io.save(tmp_path / "c", {"x": array})
    try:
        array.__dlpack__()
    except RuntimeError:
        pytest.skip("this JAX cannot export the type")
    shared = jax.dlpack.from_dlpack(ok(env.TFE_HandleToDLPack, ok(env.TFE_HandleFromDLPack, array)))
    assert shared.unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    for found in (shared, tensor_io.load(tmp_path / "c", framework="jax")["x"]):
        assert isinstance(found, jax.Array) and found.dtype == array.dtype
        assert np.asarray(found).tobytes() == np.asarray(array).tobytes()


def test_64_bit_values_keep_their_width(tmp_path):
    tensor_io.save(tmp_path / "c", {"x": np.int64([2**40])})
    assert tensor_io.load(tmp_path / "c", framework="jax")["x"].tolist() == [2**40]


@on("local", "s3")
@pytest.mark.parametrize("as_slices", [False, True])
@pytest.mark.parametrize(("old", "new"), [(P("x", "y"), P(None, ("x", "y"))), (P("x"), P()), (P(), P("y", "x"))])
def test_sharded_arrays_restore_into_another_sharding(store, old, new, as_slices):
    values = np.arange(96).reshape(8, 12).astype(jnp.bfloat16)
    group = Group(0, 1, MemoryStore()) if as_slices else None
    tensor_io.save(store.url("c"), {"x": jax.device_put(values, NamedSharding(MESH, old))}, group=group)
    assert tensor_io.open(store.url("c")).info("x").nbytes == values.nbytes
    sharding = NamedSharding(MESH, new)
    for template in (
        jax.ShapeDtypeStruct((8, 12), jnp.bfloat16, sharding=sharding),
        jax.device_put(0 * values, sharding),
    ):
        found = tensor_io.load(store.url("c"), into={"x": template})["x"]
        assert found.sharding == sharding and np.array_equal(found, values)
