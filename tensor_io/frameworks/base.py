"""Defines `Framework`, the adapter through which a library's arrays are saved and loaded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.boxes import Box, Shape
from ..core.dtypes import Array, DType
from ..core.kinds import Kind
from ..core.staging import DeviceSource

ALIGNMENT = 64  # JAX and TensorFlow copy memory that is aligned to less


class Part(NamedTuple):
    """The values of a box that this process holds."""

    box: Box | None  # None: the whole tensor
    values: Any  # a NumPy array, or a Fetcher


class Fetcher:
    """Values that are not in host memory. Slicing it brings just that much, as a NumPy array.

    With a `source`, a background save has the device copy them all at once.
    """

    def __init__(self, fetch: Callable[[Any], Array], source: DeviceSource | None = None) -> None:
        self._fetch = fetch
        self.source = source

    def __getitem__(self, index: Any) -> Array:
        return self._fetch(index)


class DeviceSink(NamedTuple):
    """Takes a tensor's bytes into a device, part by part and from any thread."""

    new_buffer: Callable[[int], Array]  # bytes on the host from which the device copies fastest
    put: Callable[[int, Array], object]  # at that offset. When it returns, the buffer is free again


class Destination(NamedTuple):
    """A box to load: straight into `memory`, or, without that, into a new array that goes to `deliver`."""

    box: Box | None
    memory: Array | None = None
    deliver: Callable[[Array], object] | None = None
    home: Hashable = None  # equal for two destinations that `deliver` to the same place
    sink: DeviceSink | None = None  # in place of `deliver`, for stored bytes that need no change


class Target(NamedTuple):
    """How to load one array: the destinations to fill, and then how to get the result."""

    destinations: list[Destination]
    result: Callable[[], Any]  # the leaf for the result, once every destination is filled


class Framework(ABC):
    """The adapter for one array library. A subclass needs `name`, `describe`, `parts` and `wrap`.

    A save calls `describe` and `parts`. A load makes new tensors by `empty` and `wrap`, or fills those of `into=` by
    `target`.
    """

    name: str
    kinds: Sequence[tuple[Callable[[Any], bool], Kind]] = ()  # its dtypes and devices: a test for each, and its kind

    @abstractmethod
    def describe(self, value: Any) -> tuple[DType, Shape]:
        """Gives the whole tensor's type and shape, even if this process holds only a part.

        Raises INVALID_ARGUMENT for what cannot be stored.
        """

    @abstractmethod
    def parts(self, value: Any) -> list[Part]:
        """Gives the boxes of the tensor that this process holds, each with its values."""

    def target(self, value: Any) -> Target:
        """Says how to load into `value`. By default it is replaced."""
        loaded: list[Array] = []
        return Target(
            [Destination(None, deliver=loaded.append)], lambda: self.wrap(loaded.pop(), self.describe(value)[0])
        )

    def identity(self, value: Any) -> Hashable:
        """Gives a key that is equal for two targets that are one and the same memory, as tied weights are.

        None for an immutable one. Where the memory has no address, only a target and itself are known to be equal.
        """
        return None

    def addresses(self, value: Any) -> tuple[range, range]:
        """Gives the addresses that an array with an `identity` spans, and those of the memory that it views."""
        own = range(id(value), id(value) + 1)  # it overlaps only itself
        return own, own

    def with_memory(self, value: Any, device: Any) -> Any:
        """Gives a tensor to fill in place of one that has no memory, as a meta tensor; any other as it is."""
        return value

    def twin(self, value: Any, dtype: DType) -> Any:
        """Gives a target of this type that is shaped and placed like `value`, for a `load_state_dict`; or None."""
        return value if self.describe(value)[0] is dtype else None

    def device(self, given: Any) -> Any:
        """Converts the user's `device=` to what `place` takes. It may raise anything for one that is not there."""
        return None

    def empty_on(self, device: Any, shape: Shape, dtype: DType) -> Any:
        """Allocates a tensor on a device, if its `target` would have a sink. Otherwise it gives None."""
        return None

    def place(self, value: Any, device: Any) -> Any:
        """Gives a loaded tensor on a device. By default it stays where it is."""
        return value

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """Allocates memory that `wrap` can share."""
        return np.empty(shape, dtype.storage)

    def empty_all(self, shapes: list[Shape], types: list[DType]) -> list[Array]:
        """Does `empty` for many tensors. An adapter may have a faster way."""
        return list(map(self.empty, shapes, types))

    def can_wrap(self, dtype: DType) -> bool:
        """Tells whether the installed packages can give tensors of this type."""
        return not dtype.needs_upgrade

    @abstractmethod
    def wrap(self, array: Array, dtype: DType) -> Any:
        """Gives the framework's tensor over the same memory. A type that it lacks stays a NumPy array."""

    def wrap_all(self, arrays: list[Array], types: list[DType]) -> list[Any]:
        """Does `wrap` for many arrays. An adapter may have a faster way."""
        return list(map(self.wrap, arrays, types))


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """Allocates an array whose memory is aligned to `ALIGNMENT`, if its type is raw."""
    if not dtype.is_raw:
        return np.empty(shape, dtype.storage)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype.storage).reshape(shape)


def as_numpy(array: Array, dtype: DType) -> Array:
    """Views an array of a storage type as its real type, such as bfloat16. Nothing is copied."""
    return array.view(dtype.numpy) if dtype.from_ml_dtypes else array
