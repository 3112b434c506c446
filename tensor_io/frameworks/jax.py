"""Adapts JAX's arrays, sharded ones and random keys included."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.experimental
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

from filesystems.errors import InvalidArgumentError

from ..core import dtypes
from ..core.boxes import Box, Shape
from ..core.dtypes import Array, DType
from ..core.kinds import Kind
from .base import Destination, Fetcher, Framework, Part, Target, aligned_empty, as_numpy

T = TypeVar("T")

_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # which JAX 0.8 moved
# JAX 0.4 cannot set a mesh, and before 0.8 no public function gives the one that is set.
_concrete_mesh = getattr(sys.modules.get("jax._src.mesh"), "get_concrete_mesh", None) or getattr(
    jax.sharding, "get_mesh", lambda: None
)


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _has_type(dtype: DType) -> bool:
    return dtype.is_raw and dtype.plain.name in dtypes.BY_NAME and hasattr(jax.numpy, dtype.plain.name)


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(range(size)[axis] for axis, size in zip(index, shape, strict=True))


def _put(array: Array, device: Any = None) -> Any:
    if array.dtype.itemsize < 8:
        return jax.device_put(array, device)
    with _enable_x64(True):  # or JAX would silently halve the width
        return jax.device_put(array, device)


def _current_mesh() -> Any:
    """The mesh that `jax.set_mesh` has set, or None."""
    mesh = _concrete_mesh()
    return mesh if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty else None


def _outside_mesh(work: Callable[..., T], *arguments: Any) -> T:
    """Does work on one shard, which JAX refuses while a mesh of several devices is set.

    The mesh is set for one thread. Not every JAX can unset it, so the work then goes to another.
    """
    if _current_mesh() is None:
        return work(*arguments)
    with ThreadPoolExecutor(1, "tensorenv-worker") as thread:
        return thread.submit(work, *arguments).result()


def _fetch(data: Any, index: Any) -> Array:
    with _enable_x64(True), jax.transfer_guard("allow"):
        return np.asarray(data[index].copy())  # of a copy, since an array keeps its host value for good


def _host_values(data: Any) -> Any:
    """Of one shard."""
    [device] = data.devices()
    if device.platform == "cpu":
        return np.asarray(data)
    is_offloaded = data.sharding.memory_kind not in (None, device.default_memory().kind)
    if is_offloaded:  # JAX cannot slice it there, so it comes whole, through a second array over the same memory
        with _enable_x64(True):
            return np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))
    return Fetcher(functools.partial(_outside_mesh, _fetch, data))


def _sharding_for(template: Any) -> Any:
    """The template's sharding, over real devices. An abstract one takes the mesh that is set. None if there is none."""
    mesh = _current_mesh()
    try:
        sharding = template.sharding
    except (TypeError, ValueError) as error:  # it has a bare PartitionSpec
        raise InvalidArgumentError(f"has no devices: load it under jax.set_mesh ({error})") from error
    if sharding is None:
        return None if mesh is None else NamedSharding(mesh, PartitionSpec())
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding
    axes = dict(sharding.mesh.shape)
    mesh_has_its_axes = mesh is not None and axes.items() <= dict(mesh.shape).items()
    if mesh_has_its_axes:
        return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    if axes:
        advice = "load it under jax.set_mesh with a mesh of those axes"
        raise InvalidArgumentError(f"is sharded over the abstract mesh {axes}, which has no devices: {advice}")
    return None


def _typed_like(template: Any, array: Any) -> Any:
    """The same memory as keys, or with a weak type (one that yields to any other operand's), if the template is so."""
    if _is_key(template):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(jax.numpy.zeros((), template.dtype)))
    if not template.weak_type:
        return array
    shards = [shard.data for shard in array.addressable_shards]  # no public function makes an array's type weak
    return type(array)(array.aval.update(weak_type=True), array.sharding, shards, array.committed)


def _uncommitted_target(template: Any, dtype: DType, device: Any) -> Target:
    """For an array that JAX may move to wherever it is used. It starts on `device`, or else on the default one."""
    loaded: list[Array] = []

    def result() -> Any:
        with contextlib.nullcontext() if device is None else jax.default_device(device):
            return _typed_like(template, _put(as_numpy(loaded.pop(), dtype)))

    return Target([Destination(None, deliver=loaded.append)], functools.partial(_outside_mesh, result))


def _sharded_target(template: Any, dtype: DType, shape: Shape, sharding: Any) -> Target:
    """Each distinct shard is read once, and put on every device that holds it. A key's words are never cut."""
    try:
        sharding.shard_shape(template.shape)
        indices = sharding.addressable_devices_indices_map(template.shape)
    except (ValueError, IndexError) as error:
        raise InvalidArgumentError(f"has a sharding that does not fit its shape: {error}") from error
    holders: dict[Box, list[Any]] = {}
    for device, index in indices.items():
        holders.setdefault((*_box(index, template.shape), *map(range, shape[template.ndim :])), []).append(device)
    shards: list[Any] = []

    def place(devices: list[Any], array: Array) -> None:
        for device in devices:
            shard = _put(as_numpy(array, dtype), SingleDeviceSharding(device, memory_kind=sharding.memory_kind))
            shards.append(_typed_like(template, shard) if _is_key(template) else shard)

    def assemble() -> Any:
        with _enable_x64(True):
            array = jax.make_array_from_single_device_arrays(template.shape, sharding, shards)
            return array if _is_key(template) else _typed_like(template, array)

    destinations = [
        Destination(box, deliver=functools.partial(_outside_mesh, place, devices)) for box, devices in holders.items()
    ]
    return Target(destinations, functools.partial(_outside_mesh, assemble))


def _device_named(name: str) -> Any:
    """Such as "cpu" or "gpu:1"."""
    platform, _, number = name.partition(":")
    return jax.local_devices(backend=platform)[int(number or 0)]


def _name_of_device(device: Any) -> str:
    return f"{device.platform}:{jax.local_devices(device.process_index, device.platform).index(device)}"


def _scalar_type(name: str) -> Any:
    return getattr(jax.numpy, dtypes.named(name).plain.name)


class JaxAdapter(Framework):
    """JAX's arrays are immutable, so a load makes new ones like those of the template."""

    name = "jax"
    kinds = (
        (lambda value: isinstance(value, jax.Device), Kind("jax.Device", _name_of_device, _device_named)),
        (
            lambda value: isinstance(value, type(jax.numpy.float32)),
            Kind("jax.type", lambda cls: cls.dtype.name, _scalar_type),
        ),
    )

    def describe(self, value: Any) -> tuple[DType, Shape]:
        if not isinstance(value, jax.Array | jax.ShapeDtypeStruct) or isinstance(value, jax.core.Tracer):
            raise InvalidArgumentError(f"is a {type(value).__name__}, not a concrete array")
        if not _is_key(value):
            return dtypes.of_numpy(np.dtype(value.dtype)), tuple(value.shape)
        words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), value.dtype))
        return dtypes.of_numpy(np.dtype(words.dtype)), (*value.shape, *words.shape)

    def parts(self, value: Any) -> list[Part]:
        if not isinstance(value, jax.Array):
            raise InvalidArgumentError("is only a shape, and has no values")
        if value.is_deleted():
            advice = "save the array that the function returned in its place"
            raise InvalidArgumentError(f"was donated to a jitted function, or deleted, and has no values: {advice}")
        value = _outside_mesh(jax.random.key_data, value) if _is_key(value) else value
        distinct = {_box(shard.index, value.shape): shard for shard in value.addressable_shards}
        return [Part(box, _host_values(shard.data)) for box, shard in distinct.items()]

    def target(self, value: Any) -> Target:
        """Loads into a new array with the sharding, memory kind, commitment to a device and weak type of `value`."""
        dtype, shape = self.describe(value)
        if not _has_type(dtype):
            return super().target(value)
        sharding = _sharding_for(value)
        if sharding is None:
            return _uncommitted_target(value, dtype, None)
        if isinstance(sharding, SingleDeviceSharding) and not getattr(value, "committed", True):
            return _uncommitted_target(value, dtype, *sharding.device_set)
        return _sharded_target(value, dtype, shape, sharding)

    def device(self, given: Any) -> Any:
        device = _device_named(given) if isinstance(given, str) else given
        if not isinstance(device, jax.Device | jax.sharding.Sharding):
            raise TypeError("it is neither a name, a jax.Device nor a sharding")
        return device

    def place(self, value: Any, device: Any) -> Any:
        return _put(value, device) if isinstance(value, jax.Array) else value

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return aligned_empty(shape, dtype)

    def wrap(self, array: Array, dtype: DType) -> Any:
        array = as_numpy(array, dtype)
        return _put(array) if _has_type(dtype) else array


ADAPTER = JaxAdapter()
