"""JAX's arrays, sharded ones and random keys included."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.experimental
import numpy as np

from filesystems.errors import InvalidArgumentError

from ..core import dtypes
from ..core.boxes import Box, Shape
from ..core.dtypes import Array, DType
from ..core.kinds import Kind
from .base import Fetcher, Framework, Part, Slot, Target, aligned_empty, as_numpy

_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # which JAX 0.8 moved


def _is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _box(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(range(size)[axis] for axis, size in zip(index, shape, strict=True))


def _put(array: Array, device: Any = None) -> Any:
    if array.dtype.itemsize < 8:
        return jax.device_put(array, device)
    with _enable_x64(True):  # or JAX would silently halve the width
        return jax.device_put(array, device)


def _host_values(data: Any) -> Any:
    if next(iter(data.devices())).platform == "cpu":
        return np.asarray(data)

    def fetch(index: Any) -> Array:
        with _enable_x64(True):
            return np.asarray(data[index].copy())  # of a copy, since an array keeps its host value for good

    return Fetcher(fetch)


def _device_named(name: str) -> Any:
    """Such as "cpu" or "gpu:1"."""
    platform, _, number = name.partition(":")
    return jax.local_devices(backend=platform)[int(number or 0)]


def _name_of_device(device: Any) -> str:
    return f"{device.platform}:{jax.local_devices(device.process_index, device.platform).index(device)}"


def _scalar_type(name: str) -> Any:
    return getattr(jax.numpy, dtypes.named(name).plain.name)


class JaxAdapter(Framework):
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
        value = jax.eval_shape(jax.random.key_data, value) if _is_key(value) else value
        return dtypes.of_numpy(np.dtype(value.dtype)), tuple(value.shape)

    def parts(self, value: Any) -> list[Part]:
        if not isinstance(value, jax.Array):
            raise InvalidArgumentError("is only a shape, and has no values")
        value = jax.random.key_data(value) if _is_key(value) else value
        distinct = {_box(shard.index, value.shape): shard for shard in value.addressable_shards}
        return [Part(box, _host_values(shard.data)) for box, shard in distinct.items()]

    def target(self, value: Any) -> Target:
        dtype, shape = self.describe(value)
        if _is_key(value):
            slots, data = super().target(jax.ShapeDtypeStruct(shape, dtype.numpy))
            impl = jax.random.key_impl(jax.numpy.zeros((), value.dtype))  # `value` may be only a shape
            return Target(slots, lambda: jax.device_put(jax.random.wrap_key_data(data(), impl=impl), value.sharding))
        if value.sharding is None or not getattr(value, "committed", True):
            return super().target(value)
        homes: dict[Box, list[Any]] = {}
        for device, index in value.sharding.addressable_devices_indices_map(shape).items():
            homes.setdefault(_box(index, shape), []).append(device)
        placed: list[Any] = []

        def place(devices: list[Any], array: Array) -> None:
            placed.extend(_put(as_numpy(array, dtype), device) for device in devices)

        def assemble() -> Any:
            with _enable_x64(True):
                return jax.make_array_from_single_device_arrays(shape, value.sharding, placed)

        return Target(
            [Slot(box, deliver=functools.partial(place, devices)) for box, devices in homes.items()], assemble
        )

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
        is_known = dtype.plain.name in dtypes.BY_NAME and hasattr(jax.numpy, dtype.plain.name)
        return _put(array) if dtype.is_raw and is_known else array


ADAPTER = JaxAdapter()
